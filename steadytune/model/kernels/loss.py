"""Cross-entropy through the output head, a chunk of positions at a time, so that no full table of logits exists."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..parameters import gradient_accumulator
from .matmul import compute_dtype, matmul

CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 27}
_ALIGNMENT = 8  # cuBLAS takes its fastest kernels only for rows whose length is a multiple of this.

# An adapter on the head adds `first @ second.T` to the logits: (positions, rank) and (vocabulary, rank).
_HeadAdapter = tuple[torch.Tensor, torch.Tensor]


class LogitTransform(NamedTuple):
    """The scaling and soft-capping that a model applies to its head's output."""

    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def from_config(cls, config: Any) -> "LogitTransform":
        factor = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1.0
        scale = factor / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def __call__(self, raw: torch.Tensor) -> torch.Tensor:
        """Return the head's raw output scaled, then soft-capped."""
        scaled = raw if self.scale == 1 else raw * self.scale
        return torch.tanh(scaled / self.softcap) * self.softcap if self.softcap else scaled


def plain_loss(logits: torch.Tensor, targets: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Return the sum of each row's cross-entropy times its count, for logits of (positions, vocabulary)."""
    return (F.cross_entropy(logits.float(), targets, reduction="none") * counts).sum()


class WholeLogits(NamedTuple):
    """A whole table of logits, (positions, vocabulary), with the methods of `ChunkedLogits`."""

    table: torch.Tensor

    def cross_entropy(self, targets: torch.Tensor, weights: torch.Tensor, expected: float) -> torch.Tensor:
        return plain_loss(self.table, targets, weights)

    def token_losses(self, targets: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.table.detach().float(), targets, reduction="none")

    def scores(self, targets: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        correct = (self.table.argmax(dim=1) == targets) * counts
        return torch.stack([plain_loss(self.table, targets, counts), correct.sum()])


class ChunkedLogits(NamedTuple):
    """The logits of `hidden`, (positions, width), under the head. Each method makes them a chunk at a time."""

    hidden: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    transform: LogitTransform
    triton: bool = False
    adapter: _HeadAdapter | None = None

    def cross_entropy(self, targets: torch.Tensor, weights: torch.Tensor, expected: float) -> torch.Tensor:
        """Return the sum of each position's cross-entropy times its weight. See `chunked_loss`."""
        hidden, weight, bias, transform, triton, adapter = self
        return chunked_loss(hidden, weight, bias, targets, weights, transform, expected, triton, adapter=adapter)

    def token_losses(self, targets: torch.Tensor) -> torch.Tensor:
        """Return each position's cross-entropy, without gradients."""

        def losses(raw: torch.Tensor, chunk: slice) -> torch.Tensor:
            if kernel := _triton_kernel(self.triton, self.bias, self.transform):
                return kernel(raw, targets[chunk], raw.new_zeros(len(raw), dtype=torch.float32))
            return _cross_entropy(raw, self.bias, targets[chunk], None, self.transform)[0]

        return torch.cat(self._map(losses))

    def scores(self, targets: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        """Return the summed loss, and the number of targets that the logits rank first, in one tensor."""

        def scores(raw: torch.Tensor, chunk: slice) -> torch.Tensor:
            logits = self.transform(raw.float() if self.bias is None else raw.float() + self.bias)
            return WholeLogits(logits).scores(targets[chunk], counts[chunk])

        return sum(self._map(scores), counts.new_zeros(2))

    def _map(self, function: Callable[[torch.Tensor, slice], torch.Tensor]) -> list[torch.Tensor]:
        """Return `function` of each chunk's output of the head, before the bias, and of the chunk's positions."""
        hidden, weight = self.hidden.to(compute_dtype(self.weight)), self.weight
        with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
            terms, chunks = _terms(hidden, weight, self.adapter), _chunks(len(hidden), weight)
            return [function(_chunk_logits(terms, chunk)[:, : len(weight)], chunk) for chunk in chunks]


Logits = WholeLogits | ChunkedLogits


def _triton_kernel(
    wanted: bool, bias: torch.Tensor | None, transform: LogitTransform
) -> Callable[..., torch.Tensor] | None:
    """Return Triton's cross-entropy if it is `wanted` and the logits are the head's plain product, or else None."""
    if not (wanted and bias is None and transform == LogitTransform()):
        return None
    from .triton_kernels import cross_entropy_

    return cross_entropy_


def _chunks(positions: int, weight: torch.Tensor, rows: int | None = None) -> list[slice]:
    """Split the positions into slices of `rows`, or by default of as many as give CHUNK_LOGITS logits."""
    rows = rows or max(CHUNK_LOGITS[weight.device.type] // len(weight), 1)
    return [slice(start, start + rows) for start in range(0, positions, rows)]


class _Term:
    """One term `inputs @ weight.T` of the logits: the head's, or its adapter's.

    It computes as if the vocabulary were padded with rows of zeros to a multiple of `_ALIGNMENT`. Only the last few
    rows are copied for that, since a padded copy of a large head would take a gigabyte.
    """

    def __init__(self, inputs: torch.Tensor, weight: torch.Tensor, dtype: torch.dtype) -> None:
        self._inputs, self._weight = inputs.to(dtype), weight  # (positions, width), (vocabulary, width)
        self._inputs_need_gradient = inputs.requires_grad
        matrix = weight.to(dtype)
        self._parts = [matrix]
        if odd := len(matrix) % _ALIGNMENT:
            self._parts = [matrix[:-odd], F.pad(matrix[-odd:], (0, 0, 0, _ALIGNMENT - odd))]
        self._sizes = [len(part) for part in self._parts]
        self.d_inputs: torch.Tensor | None = None
        self.d_weight: torch.Tensor | None = None  # Stays None where the weight has its own fp32 accumulator.
        self._accumulator: torch.Tensor | None = None

    def logits(self, chunk: slice, onto: torch.Tensor | None) -> torch.Tensor:
        """Return this term for a chunk as (positions, padded vocabulary): a new table, or added into `onto`."""
        inputs = self._inputs[chunk]
        table = inputs.new_empty(len(inputs), sum(self._sizes)) if onto is None else onto
        for part, columns in zip(self._parts, table.split(self._sizes, dim=1), strict=True):
            matmul(inputs, part.t(), columns, add=None if onto is None else columns)
        return table

    def allocate_gradients(self) -> None:
        """Allocate the gradients of whichever of inputs and weight need one. The weight's is in fp32."""
        if self._inputs_need_gradient:
            self.d_inputs = torch.empty_like(self._inputs)
        if self._weight.requires_grad:
            self._accumulator = gradient_accumulator(self._weight)
            if self._accumulator is None:
                self._accumulator = self.d_weight = torch.zeros_like(self._weight, dtype=torch.float32)

    def add_gradients(self, d_logits: torch.Tensor, chunk: slice) -> None:
        """Backpropagate a chunk's `d_logits` into the gradients that have been allocated."""
        if self.d_inputs is not None:
            first, *rest = map(matmul, d_logits.split(self._sizes, dim=1), self._parts)
            self.d_inputs[chunk] = sum(rest, first)
        if self._accumulator is not None:
            matmul(d_logits[:, : len(self._weight)].t(), self._inputs[chunk], self._accumulator, add=self._accumulator)


def _terms(hidden: torch.Tensor, weight: torch.Tensor, adapter: _HeadAdapter | None) -> list[_Term]:
    """Return the terms that sum to the logits, in `hidden`'s dtype. The adapter's small one goes first."""
    pairs = [adapter, (hidden, weight)] if adapter else [(hidden, weight)]
    return [_Term(inputs, matrix, hidden.dtype) for inputs, matrix in pairs]


def _chunk_logits(terms: list[_Term], chunk: slice) -> torch.Tensor:
    """Return the sum of the terms for a chunk, as (positions, padded vocabulary)."""
    table: Any = None
    for term in terms:
        table = term.logits(chunk, table)
    return table


def chunked_loss(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    counts: torch.Tensor,
    transform: LogitTransform,
    expected: float,
    triton: bool = False,
    rows: int | None = None,
    adapter: _HeadAdapter | None = None,
) -> torch.Tensor:
    """Return the summed cross-entropy, applying the head to `hidden` of (positions, width) a chunk at a time.

    The gradients are taken in the same pass, while each chunk's logits are at hand. `expected` is the factor that the
    backward pass will bring, applied here already so that fp16 neither underflows nor overflows on the way. A weight
    that has an fp32 accumulator gets its gradient at once, so the backward pass must then bring exactly that factor.
    """
    hidden = hidden.to(compute_dtype(weight))
    inputs = (bias, hidden, weight, *(adapter or ()))
    trains = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in inputs)
    with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
        terms, total, d_bias = _terms(hidden, weight, adapter), counts.new_zeros(()), None
        backward_terms = terms[::-1] if trains else []  # In the order of `inputs`.
        for term in backward_terms:
            term.allocate_gradients()
        for chunk in _chunks(len(hidden), weight, rows):
            table, weights = _chunk_logits(terms, chunk), counts[chunk] * expected
            logits = table[:, : len(weight)]  # These become their own gradient, and the padding stays zero.
            if kernel := _triton_kernel(triton, bias, transform):
                losses = kernel(logits, targets[chunk], weights)
            else:
                losses, d_logits = _cross_entropy(logits, bias, targets[chunk], weights if trains else None, transform)
                if trains and bias is not None and bias.requires_grad:
                    d_bias = d_logits.sum(dim=0) + (0 if d_bias is None else d_bias)
                if trains:
                    logits.copy_(d_logits)
                del d_logits
            total += (losses * counts[chunk]).sum()
            for term in backward_terms:
                term.add_gradients(table, chunk)
            del table, logits  # Before the next chunk's are made.
    gradients = [d_bias, *(each for term in backward_terms for each in (term.d_inputs, term.d_weight))]
    return _PrecomputedGradients.apply((total, gradients, expected), *inputs)


class _PrecomputedGradients(torch.autograd.Function):
    """Joins a loss to autograd, with the gradients of `inputs` that were taken for an `expected` upstream factor."""

    @staticmethod
    def forward(ctx: Any, results: tuple[torch.Tensor, list[Any], float], *inputs: torch.Tensor | None) -> torch.Tensor:
        loss, ctx.gradients, ctx.expected = results
        return loss

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        factor = upstream[0] / ctx.expected
        return None, *(None if each is None else each.mul_(factor) for each in gradients)


def _cross_entropy(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    weights: torch.Tensor | None,
    transform: LogitTransform,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each row's loss and, given `weights`, the logits' gradient of their weighted sum. Overwrites `logits`."""
    logits = logits.float()
    logits = transform(logits if bias is None else logits.add_(bias))
    slope = 1 - (logits / transform.softcap).square() if transform.softcap else None
    logits.sub_(logits.amax(dim=1, keepdim=True))
    chosen = logits.gather(1, targets[:, None])
    sums = logits.exp_().sum(dim=1, keepdim=True)
    losses = (sums.log() - chosen).squeeze(1)
    if weights is None:
        return losses, logits
    # The softmax less the one-hot target, in the logits' own memory.
    logits.scatter_add_(1, targets[:, None], -sums)
    logits.mul_(weights[:, None] * transform.scale / sums)
    return losses, logits if slope is None else logits.mul_(slope)
