"""The matmul that all kernels use. It covers the dtypes that torch is slow at on a CPU, or lacks there."""

import threading
from functools import cache
from typing import Any

import torch

_UPCAST_BLOCK = 1 << 22  # Elements of a 16-bit weight that a CPU upcasts at a time.
_scratch = threading.local()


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
    if left.device.type == "cpu" and (out.dtype != left.dtype or not cpu_has_native_matmul(left.dtype)):
        return _emulated_matmul(left, right, out, add, scale)
    if out.dtype != left.dtype and not _gpu_has_fp32_output(left.device, left.dtype):
        left, right = left.float(), right.float()
    out_dtype: dict[str, Any] = {} if out.dtype == left.dtype else {"out_dtype": out.dtype}
    if add is None and scale == 1:
        return torch.mm(left, right, **out_dtype, out=out)
    start, beta = (out, 0) if add is None else (add, 1)
    return torch.addmm(start, left, right, **out_dtype, beta=beta, alpha=scale, out=out)


def _emulated_matmul(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor, add: Any, scale: float) -> Any:
    """Run a 16-bit `matmul` in fp32, by blocks of columns. The memory estimate has no room for a whole fp32 head."""
    left, columns = left.float(), max(_UPCAST_BLOCK // max(len(right), len(left), 1), 256)
    for first in range(0, right.shape[1], columns):
        block = slice(first, first + columns)
        target, addend = out[:, block], None if add is None else add[..., block].float()
        if out.dtype == torch.float32:
            matmul(left, _upcast_into_scratch(right[:, block]), target, addend, scale)
        else:
            target.copy_(matmul(left, _upcast_into_scratch(right[:, block]), None, addend, scale))
    return out


def _upcast_into_scratch(block: torch.Tensor) -> torch.Tensor:
    """Return an fp32 copy, valid until the next call. New tensors would fragment glibc's heap by 9 GB in a 7B step."""
    if block.stride(0) < block.stride(1):
        return _upcast_into_scratch(block.t()).t()  # Copy in the order of memory.
    if len(getattr(_scratch, "values", ())) < block.numel():
        _scratch.values = torch.empty(block.numel())
    return _scratch.values[: block.numel()].view(block.shape).copy_(block)


def compute_dtype(weight: torch.Tensor) -> torch.dtype:
    """Return autocast's dtype if it is on for the tensor's device, and else the tensor's own."""
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
