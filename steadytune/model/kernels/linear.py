"""One linear layer for every base (16-bit, 4-bit or FP8), with or without a LoRA adapter, and its embedding twin.

Only matmuls pass over its output. Where an engine keeps fp32 sums of the gradients, they go straight into those.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from ..parameters import gradient_sum, is_resident
from . import plain_kernels
from .matmul import compute_dtype, matmul

FP8_ALIGNMENT = 16  # FP8 matmuls need both sides of a weight to be a multiple of this.


class LowRank(NamedTuple):
    """An adapter's share of a product: `scale * left @ right`."""

    left: torch.Tensor
    right: torch.Tensor
    scale: float


class Dense:
    """A layer's weight as it is stored. It is read anew for each product, since a sharded engine frees it between."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def matrix(self, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """The weight in `dtype`, as (outputs, inputs). transformers' Conv1D stores it the other way round."""
        matrix = dequantized(weight, dtype)
        return matrix if isinstance(self.layer, nn.Linear) else matrix.t()

    def forward(
        self, weight: torch.Tensor, rows: torch.Tensor, out: torch.Tensor, bias: Any, adapter: LowRank | None
    ) -> None:
        """Write `rows @ weight.T + bias`, with the adapter's share, into `out`."""
        _add_both(rows, self.matrix(weight, rows.dtype).t(), out, bias, adapter)

    def backward(
        self, weight: torch.Tensor, upstream: torch.Tensor, out: torch.Tensor, adapter: LowRank | None
    ) -> None:
        """Write `upstream @ weight`, with the adapter's share, into `out`."""
        _add_both(upstream, self.matrix(weight, upstream.dtype), out, None, adapter)


def dequantized(weight: Any, dtype: torch.dtype) -> torch.Tensor:
    """A weight's values in `dtype`, whether or not bitsandbytes holds it in 4 bits."""
    if not hasattr(weight, "quant_state"):
        return weight.to(dtype)
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight.data, weight.quant_state).to(dtype)


def _add_both(rows: torch.Tensor, matrix: torch.Tensor, out: torch.Tensor, bias: Any, adapter: LowRank | None) -> None:
    """The adapter's small product goes first, and the large one adds onto it in fp32 before it rounds."""
    if adapter is None:
        matmul(rows, matrix, out, add=bias)
    else:
        matmul(adapter.left, adapter.right, out, add=bias, scale=adapter.scale)
        matmul(rows, matrix, out, add=out)


def _quantized(rows: torch.Tensor, column_scales: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """Round to FP8 with a scale for each row, so that a token's result does not depend on its micro-batch."""
    if not rows.is_cuda:
        return plain_kernels.quantize_rows(rows.contiguous(), column_scales)
    from .triton_kernels import quantize_rows

    return quantize_rows(rows.contiguous(), column_scales)


class _Rounded(NamedTuple):
    """FP8 matmuls want each operand's inner dimension contiguous, so the backward pass needs a transposed copy."""

    values: torch.Tensor  # (outputs, inputs)
    transposed: torch.Tensor
    scales: torch.Tensor  # (1, outputs)
    ones: torch.Tensor  # (1, inputs)


class Fp8(Dense):
    """Both passes use the same rounded values. A weight that an engine shards is rounded again for each product."""

    _kept: _Rounded | None = None

    def forward(
        self, weight: torch.Tensor, rows: torch.Tensor, out: torch.Tensor, bias: Any, adapter: LowRank | None
    ) -> None:
        if not self.layer.training:
            return super().forward(weight, rows, out, bias, adapter)
        rounded = self._rounded(weight, rows.dtype)
        rows, scales = _quantized(rows)
        _scaled_product(rows, scales, rounded.values.t(), rounded.scales, out, bias, adapter)

    def backward(
        self, weight: torch.Tensor, upstream: torch.Tensor, out: torch.Tensor, adapter: LowRank | None
    ) -> None:
        rounded = self._rounded(weight, upstream.dtype)
        rows, scales = _quantized(upstream, rounded.scales)
        _scaled_product(rows, scales, rounded.transposed.t(), rounded.ones, out, None, adapter)

    def _rounded(self, weight: torch.Tensor, dtype: torch.dtype) -> _Rounded:
        if self._kept:
            return self._kept
        values, scales = _quantized(self.matrix(weight, dtype))
        rounded = _Rounded(values, values.t().contiguous(), scales.view(1, -1), scales.new_ones(1, values.shape[1]))
        if is_resident(weight):
            self._kept = rounded
        return rounded


def _scaled_product(
    rows: torch.Tensor,
    row_scales: torch.Tensor,
    matrix: torch.Tensor,
    column_scales: torch.Tensor,
    out: torch.Tensor,
    bias: torch.Tensor | None,
    adapter: LowRank | None,
) -> None:
    """Write the product of two FP8 matrices into `out`, and add the adapter's share. A CPU computes it in fp32."""
    if rows.is_cuda:
        torch._scaled_mm(rows, matrix, row_scales, column_scales, bias, None, out.dtype, True, out=out)
    else:
        matmul(rows.float() * row_scales, matrix.float() * column_scales, out, add=bias)
    if adapter:
        matmul(adapter.left, adapter.right, out, add=out, scale=adapter.scale)


class _Recipe(NamedTuple):
    function: Callable[..., torch.Tensor]
    sources: tuple[torch.Tensor, ...]


def rebuildable(function: Callable[..., torch.Tensor], *sources: torch.Tensor) -> torch.Tensor:
    """`function(*sources)`, marked so that a linear layer does not keep it, and computes it again for its gradients.

    This saves memory where the sources are kept anyway, as an activation's inputs are.
    """
    result: Any = function(*sources)
    result.recipe = _Recipe(function, sources)
    return result


def linear(base: Dense, inputs: torch.Tensor, a: Any = None, b: Any = None, scale: float = 1.0) -> torch.Tensor:
    """`inputs @ (weight + scale * b @ a).T + bias`, for the weight and bias of `base`'s layer."""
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
    # product out here, the block's last and largest one is not computed again.
    with torch.no_grad():
        base.forward(weight, rows, outputs, None if bias is None else bias.to(dtype), adapter)
    return outputs.view(*inputs.shape[:-1], outputs.shape[1])


class _Linear(torch.autograd.Function):
    """The backward pass of `linear`. Its forward pass only saves, and allocates the output."""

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
        of_adapter: tuple[torch.Tensor, ...],
        recipe: _Recipe | None,
    ) -> torch.Tensor:
        needs_rows = ctx.needs_input_grad[1] or ctx.needs_input_grad[3]
        sources = (recipe.sources if recipe else (rows,)) if needs_rows else ()
        ctx.save_for_backward(*of_adapter, *sources)
        ctx.rebuild, ctx.width = recipe and recipe.function, rows.shape[1]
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
            rows = ctx.rebuild(*sources).to(upstream.dtype).reshape(-1, ctx.width) if ctx.rebuild else sources[0]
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
    """Add `scale * left @ right` to the weight's fp32 sum. If it has none, return that product for autograd."""
    total = gradient_sum(weight)
    if total is None:
        return matmul(left, right, left.new_empty(len(left), right.shape[1], dtype=weight.dtype), scale=scale)
    matmul(left, right, total, add=total, scale=scale)
    return None


def embedding_forward(layer: nn.Embedding, *positional: Any, **named: Any) -> Any:
    """The layer's own forward, in which the rows' gradients go straight into the weight's fp32 sum.

    torch would make a gradient of the whole table for each micro-batch. Subclasses scale the rows or shift the ids.
    """
    with _SummingLookups():
        return type(layer).forward(layer, *positional, **named)


class _SummingLookups(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_lookup = function is F.embedding and kwargs["max_norm"] is None and not kwargs["scale_grad_by_freq"]
        if is_lookup and gradient_sum(args[1]) is not None:
            return _Lookup.apply(*args, kwargs["padding_idx"])
        return function(*args, **kwargs)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: torch.Tensor, weight: torch.Tensor, padding: int | None) -> torch.Tensor:
        ctx.save_for_backward(ids)
        ctx.weight, ctx.padding = weight, padding
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[None, None, None]:
        ids, total = ctx.saved_tensors[0].flatten(), ctx.weight.grad
        rows = upstream[0].reshape(len(ids), -1).float()
        if ctx.padding is not None:  # Its row does not train.
            rows = rows * (ids != ctx.padding)[:, None]
        # Each of the two adds in a fixed order on one kind of device only.
        if total.is_cuda:
            total.index_put_((ids,), rows, accumulate=True)
        else:
            total.index_add_(0, ids, rows)
        return None, None, None
