"""Triton kernels that do in one pass over memory what torch does in several. Each computes in fp32.

Importing this needs Triton, which comes with torch's GPU builds. Counts of positions are not specialised on, so a
kernel compiles once and serves every pack.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from .plain_kernels import FP8_MAX

_TILE = 4096  # Elements that one program takes at a time.
_NORM_PROGRAMS = 512  # Each sums the weight's gradient over its own rows.


def _tiling(width: int) -> dict[str, int]:
    """Return the launch arguments of a kernel over rows of `width`: its rows and columns a program, and its warps."""
    columns = triton.next_power_of_2(width)
    return {"WIDTH": width, "ROWS": max(_TILE // columns, 1), "COLUMNS": columns, "num_warps": 8}


@triton.jit(do_not_specialize=["count"])
def _norm_forward(
    inputs: tl.tensor,
    weight: tl.tensor,
    outputs: tl.tensor,
    count: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write the RMSNorm of `count` rows into `outputs`."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    offset, mask = row * WIDTH + column, (row < count) & (column < WIDTH)
    x = tl.load(inputs + offset, mask, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + epsilon)
    tl.store(outputs + offset, x * scale * tl.load(weight + column, column < WIDTH).to(tl.float32), mask)


@triton.jit(do_not_specialize=["count"])
def _norm_backward(
    inputs: tl.tensor,
    weight: tl.tensor,
    upstream: tl.tensor,
    d_inputs: tl.tensor,
    d_weight: tl.tensor,
    count: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write RMSNorm's input gradient, and each program's partial sum of the weight's gradient."""
    column = tl.arange(0, COLUMNS)[None, :]
    w = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    first = tl.program_id(0).to(tl.int64) * ROWS
    while first < count:
        row = first + tl.arange(0, ROWS)[:, None]
        offset, mask = row * WIDTH + column, (row < count) & (column < WIDTH)
        x = tl.load(inputs + offset, mask, 0.0).to(tl.float32)
        dy = tl.load(upstream + offset, mask, 0.0).to(tl.float32)
        scale = tl.where(row < count, tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + epsilon), 0.0)
        x_hat, d_x_hat = x * scale, dy * w
        tl.store(d_inputs + offset, (d_x_hat - x_hat * (tl.sum(d_x_hat * x_hat, 1)[:, None] / WIDTH)) * scale, mask)
        total += dy * x_hat
        first += tl.num_programs(0) * ROWS
    tl.store(d_weight + tl.program_id(0) * WIDTH + column, tl.sum(total, 0)[None, :], column < WIDTH)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, epsilon: float, dtype: torch.dtype
    ) -> torch.Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.epsilon = epsilon
        outputs, tiling = torch.empty_like(inputs, dtype=dtype), _tiling(inputs.shape[-1])
        count = inputs.numel() // inputs.shape[-1]
        _norm_forward[(triton.cdiv(count, tiling["ROWS"]),)](inputs, weight, outputs, count, epsilon, **tiling)
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        d_inputs, tiling = torch.empty_like(inputs), _tiling(inputs.shape[-1])
        count = inputs.numel() // inputs.shape[-1]
        programs = min(triton.cdiv(count, tiling["ROWS"]), _NORM_PROGRAMS)
        parts = inputs.new_empty(programs, inputs.shape[-1], dtype=torch.float32)
        _norm_backward[(programs,)](
            inputs, weight, upstream[0].contiguous(), d_inputs, parts, count, ctx.epsilon, **tiling
        )
        return d_inputs, parts.sum(0) if ctx.needs_input_grad[1] else None, None, None


def rms_norm(inputs: torch.Tensor, weight: torch.Tensor, epsilon: float, dtype: torch.dtype) -> torch.Tensor:
    return _Norm.apply(inputs.contiguous(), weight, epsilon, dtype)


@triton.jit(do_not_specialize=["count"])
def _rotate(
    inputs: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    outputs: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write the inputs with RoPE applied. A row is one head of SIZE, and WIDTH is half of its rotated part."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    offset, angle = row * SIZE + column, row // HEADS * (2 * WIDTH) + column
    mask = (row < count) & (column < WIDTH)
    low, high = tl.load(inputs + offset, mask).to(tl.float32), tl.load(inputs + offset + WIDTH, mask).to(tl.float32)
    cosine, sine = tl.load(cosines + angle, mask), tl.load(sines + angle, mask)
    tl.store(outputs + offset, low * cosine.to(tl.float32) - high * sine.to(tl.float32), mask)
    cosine, sine = tl.load(cosines + angle + WIDTH, mask), tl.load(sines + angle + WIDTH, mask)
    tl.store(outputs + offset + WIDTH, high * cosine.to(tl.float32) + low * sine.to(tl.float32), mask)


def _apply_rope(heads: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor) -> torch.Tensor:
    """Return (positions, heads, head size) with RoPE applied by the Triton kernel, outside autograd."""
    heads, width = heads.contiguous(), cosines.shape[1]
    outputs = torch.empty_like(heads) if width == heads.shape[2] else heads.clone()
    tiling, count = _tiling(width // 2), heads.shape[0] * heads.shape[1]
    _rotate[(triton.cdiv(count, tiling["ROWS"]),)](
        heads, cosines, sines, outputs, count, HEADS=heads.shape[1], SIZE=heads.shape[2], **tiling
    )
    return outputs


class _Rotary(torch.autograd.Function):
    """The gradient of a rotation is the opposite rotation, so one kernel serves both passes."""

    @staticmethod
    def forward(ctx: Any, heads: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(cosines, sines)
        return _apply_rope(heads, cosines, sines)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        cosines, sines = ctx.saved_tensors
        return _apply_rope(upstream[0], cosines, -sines.roll(sines.shape[-1] // 2, -1)), None, None


def rotary(heads: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor) -> torch.Tensor:
    return _Rotary.apply(heads, cosines.contiguous(), sines.contiguous())


@triton.jit
def _gated_forward(
    gate: tl.tensor, up: tl.tensor, outputs: tl.tensor, count: tl.tensor, GELU: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Write `activation(gate) * up`. That is g * sigmoid(s), where s is g for SiLU and a cubic of g for GELU."""
    offset = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    mask = offset < count
    g = tl.load(gate + offset, mask).to(tl.float32)
    s = g * (1.5957691216 + 0.0713548163 * g * g) if GELU else g
    tl.store(outputs + offset, g * tl.sigmoid(s) * tl.load(up + offset, mask).to(tl.float32), mask)


@triton.jit
def _gated_backward(
    gate: tl.tensor,
    up: tl.tensor,
    upstream: tl.tensor,
    d_gate: tl.tensor,
    d_up: tl.tensor,
    count: tl.tensor,
    GELU: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write the gradients of `activation(gate) * up` for `gate` and `up`."""
    offset = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    mask = offset < count
    g, u = tl.load(gate + offset, mask).to(tl.float32), tl.load(up + offset, mask).to(tl.float32)
    s = g * (1.5957691216 + 0.0713548163 * g * g) if GELU else g
    g_times_slope = 3 * s - 2 * 1.5957691216 * g if GELU else g
    dy, sigmoid = tl.load(upstream + offset, mask).to(tl.float32), tl.sigmoid(s)
    tl.store(d_gate + offset, dy * u * sigmoid * (1 + g_times_slope * (1 - sigmoid)), mask)
    tl.store(d_up + offset, dy * g * sigmoid, mask)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor, gelu: bool) -> torch.Tensor:
        ctx.save_for_backward(gate, up)
        ctx.gelu = gelu
        outputs, count = torch.empty_like(gate), gate.numel()
        _gated_forward[(triton.cdiv(count, _TILE),)](gate, up, outputs, count, gelu, _TILE, num_warps=8)
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        d_gate, d_up, count = torch.empty_like(gate), torch.empty_like(up), gate.numel()
        _gated_backward[(triton.cdiv(count, _TILE),)](
            gate, up, upstream[0].contiguous(), d_gate, d_up, count, ctx.gelu, _TILE, num_warps=8
        )
        return d_gate, d_up, None


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return _Gated.apply(gate.contiguous(), up.contiguous(), False)


def geglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return _Gated.apply(gate.contiguous(), up.contiguous(), True)


@triton.jit
def _cross_entropy(
    logits: tl.tensor,
    targets: tl.tensor,
    weights: tl.tensor,
    losses: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write one row's loss, and overwrite its logits with their gradient times the row's weight."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * STRIDE
    target, weight = tl.load(targets + row), tl.load(weights + row)
    largest, total, chosen = tl.full((), -1e30, tl.float32), tl.zeros((), tl.float32), tl.zeros((TILE,), tl.float32)
    for start in range(0, WIDTH, TILE):
        column = start + tl.arange(0, TILE)
        x = tl.load(logits + column, column < WIDTH, float("-inf")).to(tl.float32)
        higher = tl.maximum(largest, tl.max(x, 0))
        total = total * tl.exp(largest - higher) + tl.sum(tl.exp(x - higher), 0)
        largest = higher
        chosen = tl.where(column == target, x, chosen)
    tl.store(losses + row, tl.log(total) + (largest - tl.sum(chosen, 0)))
    for start in range(0, WIDTH, TILE):
        column = start + tl.arange(0, TILE)
        probability = tl.exp(tl.load(logits + column, column < WIDTH).to(tl.float32) - largest) / total
        tl.store(logits + column, tl.where(column == target, probability - 1, probability) * weight, column < WIDTH)


def cross_entropy_(logits: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Return each row's loss, and overwrite the logits with the gradient of the losses' weighted sum."""
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    width, stride = logits.shape[1], logits.stride(0)
    _cross_entropy[(len(logits),)](logits, targets, weights, losses, width, stride, 2 * _TILE, num_warps=16)
    return losses


@triton.jit
def _quantize_rows(
    rows: tl.tensor,
    column_scales: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    LARGEST: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write one row in FP8, and its scale."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    x = tl.load(rows + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    if column_scales is not None:
        x *= tl.load(column_scales + column, column < WIDTH, 0.0)
    scale = tl.maximum(tl.max(tl.abs(x), 0), 1e-30) / LARGEST
    tl.store(scales + row, scale)
    tl.store(values + row * WIDTH + column, (x / scale).to(tl.float8e4nv), column < WIDTH)  # The cast saturates.


def quantize_rows(rows: torch.Tensor, column_scales: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize each row to FP8, and return the values and the scales. torch.compile would read a wide row twice."""
    values = torch.empty_like(rows, dtype=torch.float8_e4m3fn)
    scales = rows.new_empty(len(rows), 1, dtype=torch.float32)
    width, columns = rows.shape[1], triton.next_power_of_2(rows.shape[1])
    warps = min(max(columns // 1024, 4), 32)
    _quantize_rows[(len(rows),)](rows, column_scales, values, scales, FP8_MAX, width, columns, num_warps=warps)
    return values, scales
