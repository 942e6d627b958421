"""What triton_kernels.py does, in torch's own operations for CPUs. They work in place, and keep only their inputs."""

from typing import Any

import torch
import torch.nn.functional as F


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
        weight, unit = weight.float(), rows * scale
        both = unit * upstream[0]
        d_weight = both.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        along = both.matmul(weight).unsqueeze(-1) / len(weight)
        return unit.mul_(-along).addcmul_(upstream[0], weight).mul_(scale), d_weight, None, None


def rms_norm(inputs: torch.Tensor, weight: torch.Tensor, epsilon: float, dtype: torch.dtype) -> torch.Tensor:
    return _Norm.apply(inputs, weight, epsilon, dtype)


def _rotated(heads: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor, sign: int) -> torch.Tensor:
    outputs, half = heads * cosines, heads.shape[-1] // 2
    outputs[..., :half].addcmul_(heads[..., half:], sines[..., :half], value=-sign)
    outputs[..., half:].addcmul_(heads[..., :half], sines[..., half:], value=sign)
    return outputs.to(heads.dtype)


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(cosines, sines)
        return _rotated(heads, cosines, sines, 1)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        cosines, sines = ctx.saved_tensors
        return _rotated(upstream[0], cosines, sines, -1), None, None


def rotary(
    query: torch.Tensor, key: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    angles = cosines[:, None].float(), sines[:, None].float()
    return _Rotary.apply(query, *angles), _Rotary.apply(key, *angles)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(upstream[0], gate).mul_(up), F.silu(gate).mul_(upstream[0])


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return _SwiGLU.apply(gate, up)
