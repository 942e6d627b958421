"""The matmul that all kernels use. It covers the dtypes that torch is slow at on a CPU, or lacks there."""

from functools import cache
from typing import Any

import torch


@cache
def cpu_has_native_matmul(dtype: torch.dtype) -> bool:
    """Return whether the CPU has instructions for `dtype`. Without them, torch's matmul is up to 100 times slower."""
    checks = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}
    return dtype not in checks or (torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, checks[dtype])())


@cache
def _gpu_has_fp32_output(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the GPU can multiply `dtype` matrices into fp32. torch refuses that for bf16 before the A100."""
    return dtype != torch.bfloat16 or torch.cuda.get_device_capability(device) >= (8, 0)


def matmul(
    left: torch.Tensor,
    right: torch.Tensor,
    out: torch.Tensor | None = None,
    add: torch.Tensor | None = None,
    scale: float = 1.0,
) -> torch.Tensor:
    """Return `add + scale * left @ right` for matrices of one dtype, summed in fp32 and rounded once, into `out`.

    `out` may be fp32 for 16-bit matrices. `add` is a bias, or `out` itself.
    """
    out = left.new_empty(len(left), right.shape[1]) if out is None else out
    if left.device.type == "cpu":
        upcast = out.dtype != left.dtype or not cpu_has_native_matmul(left.dtype)
    else:
        upcast = out.dtype != left.dtype and not _gpu_has_fp32_output(left.device, left.dtype)
    if upcast:
        left, right, add = left.float(), right.float(), None if add is None else add.float()
        if out.dtype != torch.float32:
            return out.copy_(matmul(left, right, None, add, scale))
    out_dtype: dict[str, Any] = {} if out.dtype == left.dtype else {"out_dtype": out.dtype}
    if add is None and scale == 1:
        return torch.mm(left, right, **out_dtype, out=out)
    start, beta = (out, 0) if add is None else (add, 1)
    return torch.addmm(start, left, right, **out_dtype, beta=beta, alpha=scale, out=out)


def compute_dtype(weight: torch.Tensor) -> torch.dtype:
    """Return autocast's dtype if it is on for the tensor's device, and else the tensor's own."""
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
