"""`plain_kernels` for a CPU, saving only their inputs for the backward pass as Triton's do.

The memory estimate counts on that. torch's `checkpoint` would do it too, but slows a test's tiny model by half.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from . import plain_kernels


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, weight: torch.Tensor, epsilon: float, dtype: torch.dtype) -> torch.Tensor:
        length = torch.linalg.vector_norm(rows, dim=-1, keepdim=True, dtype=torch.float32)
        scale = (length.square() / rows.shape[-1] + epsilon).rsqrt()
        ctx.save_for_backward(rows, weight, scale)
        return (rows * scale).mul_(weight).to(dtype)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, weight, scale = ctx.saved_tensors
        weight, normalized = weight.float(), rows * scale
        weight_terms = normalized * upstream[0]
        d_weight = weight_terms.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        projection = weight_terms.matmul(weight).unsqueeze(-1) / len(weight)
        return normalized.mul_(-projection).addcmul_(upstream[0], weight).mul_(scale), d_weight, None, None


def rms_norm(inputs: torch.Tensor, weight: torch.Tensor, epsilon: float, dtype: torch.dtype) -> torch.Tensor:
    return _Norm.apply(inputs, weight, epsilon, dtype)


def rotary(heads: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor) -> torch.Tensor:
    return plain_kernels.rotary(heads, cosines.float(), sines.float())  # Autograd saves only the angles for this.


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor, activation: Any, backward: Any) -> torch.Tensor:
        ctx.save_for_backward(gate, up)
        ctx.functions = activation, backward
        return activation(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (gate, up), (activation, backward) = ctx.saved_tensors, ctx.functions
        return backward(upstream[0], gate).mul_(up), activation(gate).mul_(upstream[0]), None, None


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return _Gated.apply(gate, up, F.silu, torch.ops.aten.silu_backward)


def geglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    functions = (partial(each, approximate="tanh") for each in (F.gelu, torch.ops.aten.gelu_backward))
    return _Gated.apply(gate, up, *functions)
