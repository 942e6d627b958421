"""One linear layer for every base (16-bit, 4-bit or FP8), with or without a LoRA adapter, and the embedding.

Only matmuls pass over the output. Where an engine keeps fp32 gradient accumulators, gradients go straight into those.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from ..parameters import gradient_accumulator, is_resident
from . import plain_kernels
from .matmul import compute_dtype, matmul

FP8_ALIGNMENT = 16  # FP8 matmuls need both sides of a weight to be a multiple of this.


class LowRank(NamedTuple):
    """An adapter's term of a layer's output or input gradient: `scale * left @ right`."""

    left: torch.Tensor  # (tokens, rank)
    right: torch.Tensor  # (rank, width of the result)
    scale: float


class Dense:
    """The matmuls by a layer's 16-bit, fp32 or 4-bit weight, which is read anew for each, since sharding frees it."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def matrix(self, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Return the weight in `dtype`, as (outputs, inputs). transformers' Conv1D stores it the other way round."""
        matrix = dequantized(weight, dtype)
        return matrix if isinstance(self.layer, nn.Linear) else matrix.t()

    def forward(
        self, weight: torch.Tensor, rows: torch.Tensor, out: torch.Tensor, bias: Any, adapter: LowRank | None
    ) -> None:
        """Write `rows @ weight.T + bias`, plus the adapter's term, into `out`."""
        _matmul_with_adapter(rows, self.matrix(weight, rows.dtype).t(), out, bias, adapter)

    def backward(
        self, weight: torch.Tensor, upstream: torch.Tensor, out: torch.Tensor, adapter: LowRank | None
    ) -> None:
        """Write the input's gradient `upstream @ weight`, plus the adapter's term, into `out`."""
        _matmul_with_adapter(upstream, self.matrix(weight, upstream.dtype), out, None, adapter)


def dequantized(weight: Any, dtype: torch.dtype) -> torch.Tensor:
    """Return a weight's values in `dtype`, dequantizing it if bitsandbytes holds it in 4 bits."""
    if not hasattr(weight, "quant_state"):
        return weight.to(dtype)
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight.data, weight.quant_state).to(dtype)


def _matmul_with_adapter(
    rows: torch.Tensor, matrix: torch.Tensor, out: torch.Tensor, bias: Any, adapter: LowRank | None
) -> None:
    """Write `rows @ matrix + bias`, plus the adapter's term, into `out`."""
    if adapter is None:
        matmul(rows, matrix, out, add=bias)
    else:  # The small matmul goes first, and the large one adds onto it in fp32 before it rounds.
        matmul(adapter.left, adapter.right, out, add=bias, scale=adapter.scale)
        matmul(rows, matrix, out, add=out)


def _quantize_rows(rows: torch.Tensor, column_scales: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize to FP8 with a scale for each row, so that a token's result does not depend on its micro-batch."""
    if not rows.is_cuda:
        return plain_kernels.quantize_rows(rows.contiguous(), column_scales)
    from .triton_kernels import quantize_rows

    return quantize_rows(rows.contiguous(), column_scales)


class _Fp8Weight(NamedTuple):
    """A quantized weight. FP8 matmuls want the inner dimension contiguous, so the backward pass has its own copy."""

    values: torch.Tensor  # (outputs, inputs)
    transposed: torch.Tensor  # (inputs, outputs)
    scales: torch.Tensor  # (1, outputs)
    ones: torch.Tensor  # (1, inputs)


class Fp8(Dense):
    """The matmuls by a frozen weight, in FP8 during training. Evaluation and samples use the 16-bit weight."""

    _cached: _Fp8Weight | None = None

    def forward(
        self, weight: torch.Tensor, rows: torch.Tensor, out: torch.Tensor, bias: Any, adapter: LowRank | None
    ) -> None:
        if not self.layer.training:
            return super().forward(weight, rows, out, bias, adapter)
        quantized = self._quantized_weight(weight, rows.dtype)
        rows, scales = _quantize_rows(rows)
        _fp8_matmul(rows, scales, quantized.values.t(), quantized.scales, out, bias, adapter)

    def backward(
        self, weight: torch.Tensor, upstream: torch.Tensor, out: torch.Tensor, adapter: LowRank | None
    ) -> None:
        quantized = self._quantized_weight(weight, upstream.dtype)
        rows, scales = _quantize_rows(upstream, quantized.scales)
        _fp8_matmul(rows, scales, quantized.transposed.t(), quantized.ones, out, None, adapter)

    def _quantized_weight(self, weight: torch.Tensor, dtype: torch.dtype) -> _Fp8Weight:
        """Return the weight in FP8. It is cached, unless an engine shards the weight."""
        if self._cached:
            return self._cached
        values, scales = _quantize_rows(self.matrix(weight, dtype))
        quantized = _Fp8Weight(values, values.t().contiguous(), scales.view(1, -1), scales.new_ones(1, values.shape[1]))
        if is_resident(weight):
            self._cached = quantized
        return quantized


def _fp8_matmul(
    rows: torch.Tensor,
    row_scales: torch.Tensor,
    matrix: torch.Tensor,
    column_scales: torch.Tensor,
    out: torch.Tensor,
    bias: torch.Tensor | None,
    adapter: LowRank | None,
) -> None:
    """Write the scaled matmul of two FP8 matrices, plus bias and adapter, into `out`. A CPU emulates it in fp32."""
    if rows.is_cuda:
        torch._scaled_mm(rows, matrix, row_scales, column_scales, bias, None, out.dtype, True, out=out)
    else:
        matmul(rows.float() * row_scales, matrix.float() * column_scales, out, add=bias)
    if adapter:
        matmul(adapter.left, adapter.right, out, add=out, scale=adapter.scale)


def recomputable(function: Callable[..., torch.Tensor], *sources: torch.Tensor) -> torch.Tensor:
    """Return `function(*sources)`, marked so that `linear` recomputes it in the backward pass and does not save it.

    This saves memory where the sources are kept anyway, as an activation's inputs are.
    """
    result: Any = function(*sources)
    result.recipe = partial(function, *sources)
    return result


def linear(base: Dense, inputs: torch.Tensor, a: Any = None, b: Any = None, scale: float = 1.0) -> torch.Tensor:
    """Return `inputs @ (weight + scale * b @ a).T + bias` for `base`'s layer, where `a` is (rank, inputs)."""
    weight, bias = base.layer.weight, base.layer.bias
    dtype = compute_dtype(weight if weight.is_floating_point() else inputs)
    rows = inputs.to(dtype).reshape(-1, inputs.shape[-1])
    adapter = None
    if a is not None:
        with torch.no_grad():
            down = a.to(dtype)
            adapter = LowRank(matmul(rows, down.t()), b.to(dtype).t(), scale)
    kept = (down, *adapter[:2]) if adapter else ()
    outputs = _Linear.apply(rows, weight, bias, a, b, base, scale, kept, getattr(inputs, "recipe", None))
    # A recomputed block stops once its last tensor is saved, which a Function does only after its forward. With the
    # matmul out here, the block's last and largest one is not computed again.
    with torch.no_grad():
        base.forward(weight, rows, outputs, None if bias is None else bias.to(dtype), adapter)
    return outputs.view(*inputs.shape[:-1], outputs.shape[1])


class _Linear(torch.autograd.Function):
    """The backward pass of `linear`."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        a: torch.Tensor | None,
        b: torch.Tensor | None,
        base: Dense,
        scale: float,
        adapter_tensors: tuple[torch.Tensor, ...],
        recipe: partial[torch.Tensor] | None,
    ) -> torch.Tensor:
        """Save what the backward pass needs, and return an uninitialized output for `linear` to fill."""
        needs_rows = ctx.needs_input_grad[1] or ctx.needs_input_grad[3]
        sources = (recipe.args if recipe else (rows,)) if needs_rows else ()
        ctx.save_for_backward(*adapter_tensors, *sources)
        ctx.recompute, ctx.width = recipe and recipe.func, rows.shape[1]
        ctx.parameters, ctx.base, ctx.scale = (weight, a, b), base, scale
        layer = base.layer
        return rows.new_empty(len(rows), layer.out_features if isinstance(layer, nn.Linear) else layer.nf)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        upstream, sources, (weight, a, b) = gradients[0], ctx.saved_tensors, ctx.parameters
        for_rows, for_weight, for_bias, for_a, for_b = ctx.needs_input_grad[:5]
        d_rows = d_weight = d_bias = d_a = d_b = adapter = None
        if a is not None:
            down, low, up, *sources = sources
            adapter = LowRank(matmul(upstream, up.t()), down, ctx.scale)
            d_b = weight_gradient(b, upstream.t(), low, ctx.scale) if for_b else None
        if sources:
            rows = ctx.recompute(*sources).to(upstream.dtype).reshape(-1, ctx.width) if ctx.recompute else sources[0]
            if for_weight:
                factors = (upstream.t(), rows) if isinstance(ctx.base.layer, nn.Linear) else (rows.t(), upstream)
                d_weight = weight_gradient(weight, *factors)
            if for_a and adapter:
                d_a = weight_gradient(a, adapter.left.t(), rows, ctx.scale)
            del rows
        if for_bias:
            d_bias = upstream.sum(0, dtype=torch.float32)
        if for_rows:
            d_rows = upstream.new_empty(len(upstream), ctx.width)
            ctx.base.backward(weight, upstream, d_rows, adapter)
        return d_rows, d_weight, d_bias, d_a, d_b, None, None, None, None


def weight_gradient(
    weight: torch.Tensor, left: torch.Tensor, right: torch.Tensor, scale: float = 1.0
) -> torch.Tensor | None:
    """Add `scale * left @ right` to the weight's fp32 accumulator. If it has none, return that for autograd."""
    accumulator = gradient_accumulator(weight)
    if accumulator is None:
        return matmul(left, right, left.new_empty(len(left), right.shape[1], dtype=weight.dtype), scale=scale)
    matmul(left, right, accumulator, add=accumulator, scale=scale)
    return None


def embedding_forward(layer: nn.Embedding, *positional: Any, **named: Any) -> Any:
    """Run the embedding's own forward, with the rows' gradients going straight into the weight's fp32 accumulator.

    torch would make a gradient of the whole table for each micro-batch. Subclasses scale the rows or shift the ids.
    """
    with _AccumulatingLookups():
        return type(layer).forward(layer, *positional, **named)


class _AccumulatingLookups(TorchFunctionMode):
    """Routes `F.embedding` to `_Lookup`, for weights that have an accumulator."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_lookup = function is F.embedding and kwargs["max_norm"] is None and not kwargs["scale_grad_by_freq"]
        if is_lookup and gradient_accumulator(args[1]) is not None:
            return _Lookup.apply(*args, kwargs["padding_idx"])
        return function(*args, **kwargs)


class _Lookup(torch.autograd.Function):
    """An embedding lookup whose backward pass adds into `weight.grad` in place."""

    @staticmethod
    def forward(ctx: Any, ids: torch.Tensor, weight: torch.Tensor, padding: int | None) -> torch.Tensor:
        ctx.save_for_backward(ids)
        ctx.weight, ctx.padding = weight, padding
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[None, None, None]:
        ids, accumulator = ctx.saved_tensors[0].flatten(), ctx.weight.grad
        rows = upstream[0].reshape(len(ids), -1).float()
        if ctx.padding is not None:  # Its row does not train.
            rows = rows * (ids != ctx.padding)[:, None]
        # Each of the two adds in a fixed order on one kind of device only.
        if accumulator.is_cuda:
            accumulator.index_put_((ids,), rows, accumulate=True)
        else:
            accumulator.index_add_(0, ids, rows)
        return None, None, None
