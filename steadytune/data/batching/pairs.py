"""Batches of preference pairs. A pair stays in one micro-batch, where its answers share their prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np
import torch

from ..examples import Examples
from .pack import MIN_SHARED_FRACTION, Pack, PairPack, dummy_pack, make_pack, shared_length
from .plan import MAX_TO_COMPARE, Batcher, Ordered, RankBalancer, Sizes

# The reference model's log-probabilities of each pair's answers, (pairs, 2), by the fingerprint of the examples.
References = Mapping[str, torch.Tensor]


class _Pairs:
    """Which examples make up each pair, and its size. An answer of several turns may have several examples."""

    def __init__(self, examples: Examples) -> None:
        numbers = examples.groups.numbers
        self._order = np.argsort(numbers, kind="stable")
        self._bounds = np.append(0, np.bincount(numbers).cumsum())
        self.firsts = self._order[self._bounds[:-1]]
        self.tokens = np.bincount(numbers, examples.lengths).astype(np.int64)
        # The first example of each answer follows the pair's prompt, which is shared if it is long enough.
        prompts = examples.prompt_lengths[self.firsts]
        self.computed = self.tokens - np.where(prompts >= MIN_SHARED_FRACTION * (self.tokens - prompts), prompts, 0)

    def __getitem__(self, pair: int) -> np.ndarray:
        return self._order[self._bounds[pair] : self._bounds[pair + 1]]


_pairs_of = lru_cache(maxsize=2)(_Pairs)  # Of the training and the evaluation data. A batcher is made for each step.


@dataclass(frozen=True)
class PairBatcher(Batcher):
    """A `Batcher` whose items are preference pairs."""

    references: References

    @property
    def _pairs(self) -> _Pairs:
        return _pairs_of(self.examples)

    @property
    def lengths(self) -> np.ndarray:
        return self._pairs.computed if self.share else self._pairs.tokens

    @property
    def groups(self) -> None:
        return None

    def row_of(self, index: int) -> int:
        return super().row_of(self._pairs.firsts[index])

    def sizes(self, indices: np.ndarray, budgets: Sequence[int]) -> Sizes:
        """Return the sizes of a step's micro-batches, with the keys of a prompt counted for each answer."""
        sizes = super().sizes(indices, budgets)
        keys_per_token = (self._pairs.tokens[indices] / self.lengths[indices]).max()
        return sizes._replace(most_keys=(sizes.most_keys * keys_per_token).astype(np.int64))

    def _totals(self, indices: np.ndarray) -> tuple[int, int]:
        return int(self._pairs.tokens[indices].sum()), len(indices)

    def _ordered(self, indices: np.ndarray) -> Ordered:
        """Sort a step's pairs for the balancer: by their prompts if prefixes are shared, and else longest first."""
        if not self.share or len(indices) > MAX_TO_COMPARE:
            return self._longest_first(indices, self.share)
        examples = self.examples
        prompts = [examples[first].input_ids[: examples.prompt_lengths[first]] for first in self._pairs.firsts[indices]]
        order = sorted(range(len(indices)), key=lambda index: prompts[index].tobytes())
        shared = [0, *(shared_length(prompts[first], prompts[second]) for first, second in pairwise(order))]
        return indices[order], self.lengths[indices[order]], np.array(shared), True

    def _pack(self, indices: np.ndarray, share: bool) -> Pack:
        if not len(indices):
            return dummy_pack()
        members = [
            (self.examples[index], 2 * place + int(self.examples.rejected[index]))
            for place, pair in enumerate(indices)
            for index in self._pairs[pair]
        ]
        members.sort(key=lambda member: member[0].input_ids.tobytes())  # Common prefixes become neighbours.
        examples, answers = zip(*members, strict=True)
        pack = make_pack(examples, share, merge=False)
        return PairPack(
            **vars(pack),
            pairs=indices.tolist(),
            answers=torch.from_numpy(np.repeat(answers, pack.supervised)),
            reference=self.references[self.examples.fingerprint][indices],
            weights=torch.ones(len(indices)),
        )


def new_batcher(examples: Examples, balancer: RankBalancer, rank: int, share: bool, references: References) -> Batcher:
    """Return the batcher for examples or for pairs. `references` may be filled later, before the first batch."""
    if examples.are_pairs:
        return PairBatcher(examples, balancer, rank, share, references)
    return Batcher(examples, balancer, rank, share)
