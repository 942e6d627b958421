"""From the indices of a step's examples to this rank's packs."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, pairwise

import numpy as np

from ..examples import Examples
from .pack import Pack, dummy_pack, make_pack, needed_tokens, shared_length
from .plan import RankBalancer, Sizes

# Assigning by prefix has every rank read every example of the step. Past this many, they go by length alone.
_MAX_TO_COMPARE = 2048
# Sharing copies every key and value of a pack, which a step that saves less than this of its tokens does not repay.
_MIN_SAVING = 1 / 25


@dataclass(frozen=True)
class Batch:
    packs: list[Pack]  # This rank's.
    tokens: int  # Of all ranks, as are the supervised ones.
    supervised: int


@dataclass(frozen=True)
class Batcher:
    """Makes one rank's batches. With `share`, examples in a pack share their common prefixes."""

    examples: Examples
    balancer: RankBalancer
    rank: int
    share: bool

    @property
    def packs_examples(self) -> bool:
        """Return whether a micro-batch may hold several examples. A model that cannot keep them apart has budget 0."""
        return self.balancer.budget > 0

    def resized(self, tokens: int) -> "Batcher":
        """Return a batcher whose micro-batches hold up to `tokens`, or this one if it does not pack examples."""
        return replace(self, balancer=replace(self.balancer, budget=tokens)) if self.packs_examples else self

    def batch(self, indices: np.ndarray) -> Batch:
        """Return this rank's packs for the step that trains on the examples at `indices`, and the step's totals."""
        indices, lengths, shared, share = self._ordered(indices)
        packs = [self._pack(indices[own], share) for own in self.balancer.micro_batches(lengths, shared, self.rank)]
        return Batch(packs, int(self.examples.lengths[indices].sum()), int(self.examples.supervised[indices].sum()))

    def sizes(self, indices: np.ndarray, budgets: Sequence[int]) -> Sizes:
        """Return the sizes of this rank's micro-batches of a step under each of `budgets`, without packing them."""
        _, lengths, shared, _ = self._ordered(indices)
        return self.balancer.sizes(lengths, shared, self.rank, np.array(budgets) * self.packs_examples)

    def batches(self, steps: Iterable[np.ndarray]) -> Iterator[Batch]:
        """Yield the batch of each step, while a thread prefetches the next."""
        with ThreadPoolExecutor(1) as worker:
            submitted = (worker.submit(self.batch, indices) for indices in steps)
            for current, _ in pairwise(chain(submitted, [Future()])):  # `pairwise` draws one ahead.
                yield current.result()

    def _ordered(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool]:
        """Sort a step's examples for the balancer: by prefix if sharing pays, and else longest first.

        Returns their indices, their lengths, the tokens that each shares with the one before, and whether packs share.
        """
        share = self.share
        if share and len(indices) <= _MAX_TO_COMPARE:
            indices, tokens = self._sorted_by_prefix(indices)
            lengths = np.array([len(each) for each in tokens])
            shared = np.array([0, *(shared_length(first, second) for first, second in pairwise(tokens))])
            if shared.sum() >= _MIN_SAVING * lengths.sum():
                return indices, lengths, shared, True
            share = False
        indices = indices[np.argsort(-self.examples.lengths[indices], kind="stable")]
        return indices, self.examples.lengths[indices], np.zeros_like(indices), share

    def _sorted_by_prefix(self, indices: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the indices and their tokens sorted by the tokens, so that common prefixes are neighbours."""
        tokens = [needed_tokens(self.examples[index]) for index in indices]
        order = sorted(range(len(tokens)), key=lambda index: tokens[index].tobytes())
        return indices[order], [tokens[index] for index in order]

    def _pack(self, indices: np.ndarray, share: bool) -> Pack:
        if not len(indices):
            return dummy_pack()
        if share:
            indices = self._sorted_by_prefix(indices)[0]
        return make_pack([self.examples[index] for index in indices], share)
