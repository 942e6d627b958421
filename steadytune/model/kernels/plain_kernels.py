"""What each fused kernel computes, in plain torch."""

import torch
import torch.nn.functional as F

FP8_MAX = 448.0  # Of float8_e4m3fn.


def rms_norm(inputs: torch.Tensor, weight: torch.Tensor, epsilon: float, dtype: torch.dtype) -> torch.Tensor:
    return (inputs * (inputs.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight).to(dtype)


def rotary(heads: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor) -> torch.Tensor:
    """Apply RoPE to the first `width` columns of (positions, heads, head size), with angles of (positions, width)."""
    rotated, rest = heads.tensor_split([cosines.shape[1]], dim=-1)
    low, high = rotated.chunk(2, dim=-1)
    rotated = rotated * cosines[:, None] + torch.cat([-high, low], dim=-1) * sines[:, None]
    return torch.cat([rotated.to(heads.dtype), rest], dim=-1)


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return F.silu(gate) * up


def geglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return F.gelu(gate, approximate="tanh") * up


def quantize_rows(rows: torch.Tensor, column_scales: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize `rows * column_scales` to FP8 with a scale for each row. Return the values and (rows, 1) scales."""
    rows = rows.float() if column_scales is None else rows.float() * column_scales
    scales = rows.abs().amax(dim=1, keepdim=True).clamp(min=1e-30) / FP8_MAX
    return (rows / scales).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn), scales
