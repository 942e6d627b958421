"""Matrix products on CPUs, for the cases where torch's own choice of kernel is slow."""

import threading
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .replacing import Forwards

_BLOCK = 1 << 22  # Elements of a 16-bit weight to widen at a time.
_scratch = threading.local()


@cache
def has_native(dtype: torch.dtype) -> bool:
    """Without the instructions, torch multiplies 16-bit matrices up to a hundred times slower than fp32 ones."""
    checks = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}
    return dtype not in checks or (torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, checks[dtype])())


def product(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """`left @ right` for two matrices of one dtype. Emulated 16-bit products sum in fp32, as the hardware does."""
    if left.device.type != "cpu" or has_native(left.dtype):
        return torch.mm(left, right, out=out)
    wide = left.float()
    result = left.new_empty(len(left), right.shape[1]) if out is None else out
    columns = max(_BLOCK // max(len(right), len(left)), 256)
    for block, target in zip(right.split(columns, dim=1), result.split(columns, dim=1), strict=True):
        target.copy_(wide @ _widened(block))
    return result


def _widened(block: torch.Tensor) -> torch.Tensor:
    """Valid until the next call. A new tensor each time fragments glibc's heap, by 9 GB in a step of a 7B model."""
    if block.stride(0) < block.stride(1):
        return _widened(block.t()).t()  # Copy in the order of memory.
    if len(getattr(_scratch, "values", ())) < block.numel():
        _scratch.values = torch.empty(block.numel())
    return _scratch.values[: block.numel()].view(block.shape).copy_(block)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return product(inputs, weight.t())

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        inputs, weight = ctx.saved_tensors
        return (
            product(gradients[0], weight) if ctx.needs_input_grad[0] else None,
            product(gradients[0].t(), inputs) if ctx.needs_input_grad[1] else None,
        )


def compute_dtype(weight: torch.Tensor) -> torch.dtype:
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def _forward(layer: nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    dtype = compute_dtype(layer.weight)
    if has_native(dtype):
        return F.linear(inputs, layer.weight, layer.bias)
    with torch.autocast("cpu", enabled=False):
        outputs = _Linear.apply(inputs.to(dtype).reshape(-1, inputs.shape[-1]), layer.weight.to(dtype))
    outputs = outputs.view(*inputs.shape[:-1], -1)
    return outputs if layer.bias is None else outputs + layer.bias.to(dtype)


def forwards(model: nn.Module) -> Forwards:
    return {module: partial(_forward, module) for module in model.modules() if type(module) is nn.Linear}
