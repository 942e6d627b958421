"""Cross-entropy through the output head, a chunk of positions at a time, so that no full table of logits exists."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..parameters import gradient_sum
from .matmul import compute_dtype, matmul

CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 27}
_ALIGNMENT = 8  # cuBLAS takes its fastest kernels only for rows whose length is a multiple of this.

# An adapter on the head adds `first @ second.T` to the logits: (positions, rank) and (vocabulary, rank).
HeadAdapter = tuple[torch.Tensor, torch.Tensor]


class Logits(NamedTuple):
    """What a model does to the head's output."""

    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "Logits":
        factor = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1.0
        scale = factor / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def __call__(self, raw: torch.Tensor) -> torch.Tensor:
        scaled = raw if self.scale == 1 else raw * self.scale
        return torch.tanh(scaled / self.softcap) * self.softcap if self.softcap else scaled


def plain_loss(logits: torch.Tensor, targets: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    return (F.cross_entropy(logits.float(), targets, reduction="none") * counts).sum()


def plain_scores(logits: torch.Tensor, targets: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """The summed loss, and the number of targets that the logits rank first."""
    correct = (logits.argmax(dim=1) == targets) * counts
    return torch.stack([plain_loss(logits, targets, counts), correct.sum()])


def _chunks(positions: int, weight: torch.Tensor, rows: int | None = None) -> list[slice]:
    rows = rows or max(CHUNK_LOGITS[weight.device.type] // len(weight), 1)
    return [slice(start, start + rows) for start in range(0, positions, rows)]


class _PaddedHead:
    """The head's products, as if its vocabulary were filled up with rows of zeros to a multiple of `_ALIGNMENT`.

    Only the last few rows are copied for that, since a padded copy of a large head would take a gigabyte.
    """

    def __init__(self, weight: torch.Tensor) -> None:
        self._parts = [weight]
        if odd := len(weight) % _ALIGNMENT:
            self._parts = [weight[:-odd], F.pad(weight[-odd:], (0, 0, 0, _ALIGNMENT - odd))]
        self._sizes = [len(part) for part in self._parts]

    def logits(self, hidden: torch.Tensor, onto: torch.Tensor | None = None) -> torch.Tensor:
        """A new table, or `onto` with these logits added in."""
        table = hidden.new_empty(len(hidden), sum(self._sizes)) if onto is None else onto
        for part, columns in zip(self._parts, table.split(self._sizes, dim=1), strict=True):
            matmul(hidden, part.t(), columns, add=None if onto is None else columns)
        return table

    def hidden_gradient(self, table: torch.Tensor) -> torch.Tensor:
        first, *rest = map(matmul, table.split(self._sizes, dim=1), self._parts)
        return sum(rest, first)


class _Term(NamedTuple):
    """The logits are the sum of `inputs @ weight.T` over the terms: that of the head, and that of any adapter."""

    inputs: torch.Tensor
    weight: torch.Tensor
    head: _PaddedHead


def _terms(hidden: torch.Tensor, weight: torch.Tensor, adapter: Sequence[torch.Tensor]) -> list[_Term]:
    """In `hidden`'s dtype. The adapter's small product goes first, so that the large one adds onto it."""
    pairs = [*([adapter] if adapter else []), (hidden, weight)]
    return [_Term(inputs.to(hidden.dtype), own, _PaddedHead(own.to(hidden.dtype))) for inputs, own in pairs]


def _table(terms: list[_Term], part: slice) -> torch.Tensor:
    table: Any = None
    for term in terms:
        table = term.head.logits(term.inputs[part], table)
    return table


@torch.no_grad()
def chunked_scores(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    counts: torch.Tensor,
    transform: Logits,
    adapter: HeadAdapter | None = None,
) -> torch.Tensor:
    """`plain_scores` of the head's logits."""
    terms, totals = _terms(hidden.to(compute_dtype(weight)), weight, adapter or ()), counts.new_zeros(2)
    with torch.autocast(hidden.device.type, enabled=False):
        for part in _chunks(len(hidden), weight):
            logits = _table(terms, part)[:, : len(weight)].float()
            totals += plain_scores(transform(logits if bias is None else logits + bias), targets[part], counts[part])
    return totals


def chunked_loss(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    counts: torch.Tensor,
    transform: Logits,
    expected: float,
    triton: bool = False,
    rows: int | None = None,
    adapter: HeadAdapter | None = None,
) -> torch.Tensor:
    """`plain_loss` of the head's logits, in chunks of `rows` positions, or of as many as CHUNK_LOGITS allows.

    The gradients are taken in the same pass, while each chunk's logits are at hand. `expected` is the factor that the
    backward pass will bring, applied here already so that fp16 neither underflows nor overflows on the way. A
    weight that has an fp32 sum gets its gradient at once, so the backward pass must then bring exactly that factor.
    """
    dtype, enabled = compute_dtype(weight), torch.is_grad_enabled()
    chunks = _chunks(len(hidden), weight, rows)
    with torch.autocast(hidden.device.type, enabled=False):
        settings = _Settings(targets, counts, transform, expected, enabled, triton, chunks)
        return _ChunkedLoss.apply(settings, bias, hidden.to(dtype), weight, *adapter or ())


def _softmax(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    weights: torch.Tensor | None,
    transform: Logits,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's loss and, given weights, the gradient of their weighted sum. The logits are overwritten."""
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


class _Settings(NamedTuple):
    targets: torch.Tensor
    counts: torch.Tensor
    transform: Logits
    expected: float
    grad_enabled: bool
    triton: bool
    chunks: list[slice]


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        settings: _Settings,
        bias: torch.Tensor | None,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        *adapter: torch.Tensor,
    ) -> torch.Tensor:
        targets, counts, transform, expected, grad_enabled, triton, chunks = settings
        wanted = [grad_enabled and needed for needed in ctx.needs_input_grad[1:]]
        for_bias, for_any = wanted[0], any(wanted)
        terms, total, d_bias = _terms(hidden, weight, adapter), counts.new_zeros(()), None
        # Each term's two gradients, in the order of the arguments.
        gradients = [_TermGradients(term, *wanted[1 + 2 * at : 3 + 2 * at]) for at, term in enumerate(terms[::-1])]
        for part in chunks:
            table, weights = _table(terms, part), counts[part] * expected
            logits = table[:, : len(weight)]  # These become their own gradient, and the padding stays zero.
            if triton and bias is None and transform == Logits():
                from .triton_kernels import cross_entropy_

                losses = cross_entropy_(logits, targets[part], weights)
            else:
                losses, gradient = _softmax(logits, bias, targets[part], weights if for_any else None, transform)
                if for_bias:
                    d_bias = gradient.sum(dim=0) + (0 if d_bias is None else d_bias)
                if for_any:
                    logits.copy_(gradient)
                del gradient
            total += (losses * counts[part]).sum()
            for of_term in gradients:
                of_term.add(table, part)
            del table, logits  # Before the next chunk's are made.
        ctx.gradients = [d_bias, *(each for of_term in gradients for each in of_term.for_autograd())]
        ctx.expected = expected
        return total

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        factor = upstream[0] / ctx.expected
        return None, *(None if each is None else each.mul_(factor) for each in gradients)


class _TermGradients:
    """The gradients of a term's inputs and weight, filled in a chunk at a time. The weight's is summed in fp32."""

    def __init__(self, term: _Term, for_inputs: bool, for_weight: bool) -> None:
        self._term = term
        self._inputs = torch.empty_like(term.inputs) if for_inputs else None
        self._weight = gradient_sum(term.weight) if for_weight else None
        self._in_place = self._weight is not None
        if for_weight and not self._in_place:
            self._weight = torch.zeros_like(term.weight, dtype=torch.float32)

    def add(self, table: torch.Tensor, part: slice) -> None:
        """`table` is the gradient of a chunk's logits."""
        if self._inputs is not None:
            self._inputs[part] = self._term.head.hidden_gradient(table)
        if self._weight is not None:
            matmul(table[:, : len(self._weight)].t(), self._term.inputs[part], self._weight, add=self._weight)

    def for_autograd(self) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        return self._inputs, None if self._in_place else self._weight
