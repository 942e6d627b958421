"""A frozen weight whose products run in FP8 during training. Evaluation and samples use the 16-bit weight."""

from typing import Any, NamedTuple

import torch

from ..parameters import is_resident
from . import fused, plain_kernels
from .linear import Dense, LowRank
from .matmul import matmul

ALIGNMENT = 16  # FP8 matmuls need both sides of a weight to be a multiple of this.


def _quantized(rows: torch.Tensor, column_scales: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """Round to FP8 with a scale for each row, so that a token's result does not depend on its micro-batch."""
    kernels = fused.kernels_for(rows.device) if fused.uses_triton(rows.device) else plain_kernels
    return kernels.quantize_rows(rows.contiguous(), column_scales)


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
