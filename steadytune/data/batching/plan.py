"""Which examples make up a step, which rank takes each, and in which micro-batch.

Every rank works the whole step out for itself, so that they agree without communication. The work for all ranks is
done at once, on arrays with a row for each rank.
"""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from ..examples import Examples, Groups
from .pack import MIN_SHARED_FRACTION, Pack, dummy_pack, make_pack, needed_tokens, shared_length

# A shared prefix is computed once, but its keys and values are copied for each example. This bounds those copies.
KEYS_PER_TOKEN = 4
# Assigning by prefix has every rank read every example of the step. Past this many, they go by length alone.
MAX_TO_COMPARE = 2048
# Sharing copies every key and value of a pack, which a step that saves less than this of its tokens does not repay.
_MIN_SAVING = 1 / 25

# A step's indices, their lengths, the tokens that each shares with the one before, and whether packs share prefixes.
Ordered = tuple[np.ndarray, np.ndarray, np.ndarray, bool]


@lru_cache(maxsize=1)
def _epoch_order(count: int, seed: int, epoch: int, groups: Groups | None) -> np.ndarray:
    """Return the indices of `count` examples, shuffled for `epoch` with each group kept together."""
    # PCG64's raw stream is fixed across NumPy versions, which its shuffles are not.
    keys = np.random.PCG64([seed, epoch]).random_raw(count)
    return np.argsort(keys[groups.numbers] if groups else keys, kind="stable")


def step_examples(count: int, global_batch: int, seed: int, step: int, groups: Groups | None = None) -> np.ndarray:
    """Return the indices of the examples of update `step`, counted from 0. Nothing about the hardware enters.

    The examples of a group follow each other, so that an update computes the prefix that they share once.
    """
    epoch, index = divmod(step, math.ceil(count / global_batch))
    return _epoch_order(count, seed, epoch, groups)[index * global_batch : (index + 1) * global_batch]


class Sizes(NamedTuple):
    """A rank's micro-batches of one step. Each field has a value for each budget."""

    micro_batches: np.ndarray
    tokens: np.ndarray  # That they compute in all.
    most_tokens: np.ndarray  # In any one of them.
    most_keys: np.ndarray


@dataclass(frozen=True)
class RankBalancer:
    """Assigns a step's examples to ranks and micro-batches.

    The methods take the examples' `lengths`, and the prefix length that each has `shared` with the one before it.
    """

    ranks: int
    budget: int  # Tokens in a micro-batch.
    attention_parity: float  # The length at which an example's attention costs as much as the rest of it.

    @classmethod
    def for_model(cls, ranks: int, budget: int, hidden_size: int) -> "RankBalancer":
        """Return a balancer for a model of width h, whose blocks cost 24 h^2 a token and 2 h a pair of tokens."""
        return cls(ranks, budget, 12 * hidden_size)

    def micro_batches(self, lengths: np.ndarray, shared: np.ndarray, rank: int) -> list[np.ndarray]:
        """Return the examples of each of `rank`'s micro-batches. All ranks get equally many, and some may be empty."""
        indices, lengths, shared = self._split_by_rank(self.assign_ranks(lengths, shared), lengths, shared)
        bins, _ = _first_fit(lengths, shared, self.budget)
        count, own_bins = int(bins.max()) + 1, bins[rank]
        # Sharded ranks wait for each other at every layer, so even micro-batches are faster than full ones.
        mean_tokens = (lengths[rank] - shared[rank]).sum() / count
        even_budget = max(lengths[rank].max(), mean_tokens, 1) * 1.02
        if count > 1 and even_budget < self.budget:
            for budget in np.geomspace(even_budget, self.budget, 6)[:-1]:
                tighter_bins, _ = _first_fit(lengths[[rank]], shared[[rank]], int(budget))
                if tighter_bins.max() < count:
                    own_bins = tighter_bins[0]
                    break
        return [indices[rank, own_bins == number] for number in range(count)]

    def sizes(self, lengths: np.ndarray, shared: np.ndarray, rank: int, budgets: np.ndarray) -> Sizes:
        """Return the sizes of `rank`'s micro-batches under each of `budgets`, as they are before being evened out."""
        _, lengths, shared = self._split_by_rank(self.assign_ranks(lengths, shared), lengths, shared)
        copies = (len(budgets), 1)  # Each budget gets its own copy of the ranks' rows.
        fitted = _first_fit(np.tile(lengths, copies), np.tile(shared, copies), budgets.repeat(self.ranks)[:, None])
        bins, added = (each.reshape(len(budgets), self.ranks, -1) for each in fitted)  # (budgets, ranks, examples)
        tokens, keys = np.zeros((2, *added[:, rank].shape), np.int64)  # (budgets, micro-batches)
        places = (np.arange(len(budgets))[:, None], bins[:, rank])
        np.add.at(tokens, places, added[:, rank])
        np.add.at(keys, places, np.where(added[:, rank] > 0, lengths[rank], 0))  # A repeated example has none.
        return Sizes(bins.max(axis=(1, 2)) + 1, tokens.sum(axis=1), tokens.max(axis=1), keys.max(axis=1))

    def assign_ranks(self, lengths: np.ndarray, shared: np.ndarray) -> np.ndarray:
        """Return the rank that takes each example, chosen so that the busiest rank has little work."""
        # Each rank pays once for a prefix that most examples have, so only what follows it needs balancing.
        shared_with_next = np.append(shared[1:], 0)
        common_prefix = np.minimum(np.maximum(shared, shared_with_next), np.median(shared))
        greedy = _assign_largest_first(self._cost(lengths) - self._cost(common_prefix), self.ranks)
        if not shared.any():
            return greedy
        # Where examples share with a few others only, it is cheaper to keep neighbours together.
        contiguous = _assign_contiguously(self._cost(lengths) - self._cost(shared), self.ranks)
        return min(greedy, contiguous, key=lambda owners: self.loads(owners, lengths, shared).max())

    def loads(self, owners: np.ndarray, lengths: np.ndarray, shared: np.ndarray) -> np.ndarray:
        """Return each rank's compute cost, given the rank that takes each example."""
        _, lengths, shared = self._split_by_rank(owners, lengths, shared)
        return (self._cost(lengths) - self._cost(shared)).sum(axis=1)

    def _cost(self, length: np.ndarray) -> np.ndarray:
        """Return the compute cost of an example of each length, attention included, in units of one token's."""
        return length * (1 + length / self.attention_parity)

    def _split_by_rank(self, owners: np.ndarray, lengths: np.ndarray, shared: np.ndarray) -> np.ndarray:
        """Return each example's index, length, and prefix length shared with its own rank's previous example.

        The shape is (3, ranks, most examples on a rank), padded with 0.
        """
        order = np.argsort(owners, kind="stable")
        counts = np.bincount(owners, minlength=self.ranks)
        rank_starts = np.cumsum(counts) - counts
        rows = owners[order]
        columns = np.arange(len(order)) - rank_starts[rows]
        table = np.zeros((3, self.ranks, counts.max()), np.int64)
        table[:2, rows, columns] = order, lengths[order]
        if shared.any():
            table[2, rows[1:], columns[1:]] = _shared_between(shared, order)
            table[2, :, 0] = 0  # A rank's first example follows none of its own.
        return table


def _shared_between(shared: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Return the length of the prefix that each `chosen` example shares with the next one that is chosen.

    Two sorted examples share the least of what the neighbours between them share, so no tokens need be compared. Where
    `chosen` goes down, the value means nothing. Of "abcde", "abcdf", "abx" and "abxyz", without the third:

    >>> _shared_between(shared=np.array([0, 4, 2, 3]), chosen=np.array([0, 1, 3])).tolist()
    [4, 2]
    """
    starts = chosen + 1  # `reduceat` takes the minimum from each of these up to the next.
    return np.minimum.reduceat(np.append(shared, 0), starts)[:-1]


def _assign_largest_first(costs: np.ndarray, ranks: int) -> np.ndarray:
    """Return a rank for each example, by giving the costliest that is left to the least loaded rank."""
    order = np.argsort(-costs, kind="stable")
    loads, chosen = [(0.0, rank) for rank in range(ranks)], []
    for cost in costs[order].tolist():
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + cost, rank))
        chosen.append(rank)
    owners = np.empty(len(costs), np.int64)
    owners[order] = chosen
    return owners


def _assign_contiguously(costs: np.ndarray, ranks: int) -> np.ndarray:
    """Return a rank for each example, by cutting the sequence of examples into runs of about equal cost."""
    midpoints = np.cumsum(costs) - costs / 2
    return np.minimum(midpoints * ranks // costs.sum(), ranks - 1).astype(np.int64)


def _first_fit(lengths: np.ndarray, shared: np.ndarray, budget: int | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bin-pack each rank's examples. Return each example's micro-batch (-1 for padding), and the tokens it adds there.

    An example goes where it shares most, and among equals to the first micro-batch with room. All arrays are
    (ranks, examples), but `budget`, which may be (ranks, 1).
    """
    ranks = np.arange(len(lengths))
    bins, added = np.zeros((2, *lengths.shape), np.int64)
    # For each micro-batch: its tokens, its keys, and the prefix that its last example shares with the one at hand.
    totals = np.zeros((3, *lengths.shape), np.int64)
    open_bins = 1  # Those in use on any rank, and an empty one.
    for example in range(lengths.shape[1]):
        tokens, keys, prefix = totals[:, :, :open_bins]  # Views of (ranks, open_bins).
        length = lengths[:, example, None]
        prefix[:] = np.minimum(prefix, shared[:, example, None])
        new_tokens = length - np.where(prefix >= MIN_SHARED_FRACTION * length, prefix, 0)
        has_room = (tokens + new_tokens <= budget) & (keys + length <= KEYS_PER_TOKEN * budget)
        chosen = np.where(has_room | (tokens == 0), new_tokens, np.iinfo(np.int64).max).argmin(axis=1)
        bins[:, example], added[:, example] = chosen, new_tokens[ranks, chosen]
        tokens[ranks, chosen] += added[:, example]
        keys[ranks, chosen] += lengths[:, example]
        prefix[ranks, chosen] = lengths[:, example]
        open_bins = max(open_bins, int(chosen.max()) + 2)
    bins[lengths == 0] = -1
    return bins, added


@dataclass(frozen=True)
class Batch:
    packs: list[Pack]  # This rank's.
    tokens: int  # Of all ranks, as are the terms.
    terms: int  # That the step's loss is the mean of: supervised tokens, or preference pairs.


@dataclass(frozen=True)
class Batcher:
    """Makes one rank's batches. With `share`, examples in a pack share their common prefixes."""

    examples: Examples
    balancer: RankBalancer
    rank: int
    share: bool

    @property
    def lengths(self) -> np.ndarray:
        """Return the tokens that each item of a batch takes in a micro-batch of its own. Here an item is an example."""
        return self.examples.lengths

    @property
    def groups(self) -> Groups | None:
        """Return the items that stay together in the data order."""
        return self.examples.groups

    def row_of(self, index: int) -> int:
        return self.examples[index].row

    @property
    def packs_examples(self) -> bool:
        """Return whether a micro-batch may hold several examples. A model that cannot keep them apart has budget 0."""
        return self.balancer.budget > 0

    def resized(self, tokens: int) -> Self:
        """Return a batcher whose micro-batches hold up to `tokens`, or this one if it does not pack examples."""
        return replace(self, balancer=replace(self.balancer, budget=tokens)) if self.packs_examples else self

    def batch(self, indices: np.ndarray) -> Batch:
        """Return this rank's packs for the step that trains on the examples at `indices`, and the step's totals."""
        indices, lengths, shared, share = self._ordered(indices)
        packs = [self._pack(indices[own], share) for own in self.balancer.micro_batches(lengths, shared, self.rank)]
        return Batch(packs, *self._totals(indices))

    def _totals(self, indices: np.ndarray) -> tuple[int, int]:
        """Return the `tokens` and the `terms` of a step's `Batch`."""
        return int(self.examples.lengths[indices].sum()), int(self.examples.supervised[indices].sum())

    def sizes(self, indices: np.ndarray, budgets: Sequence[int]) -> Sizes:
        """Return the sizes of this rank's micro-batches of a step under each of `budgets`, without packing them."""
        _, lengths, shared, _ = self._ordered(indices)
        return self.balancer.sizes(lengths, shared, self.rank, np.array(budgets) * self.packs_examples)

    def batches(self, steps: Iterable[np.ndarray]) -> Iterator[Batch]:
        """Yield the batch of each step, while a thread prefetches the next."""
        with ThreadPoolExecutor(1) as worker:
            ready = None
            for indices in steps:
                coming = worker.submit(self.batch, indices)
                if ready is not None:
                    yield ready.result()
                ready = coming
            if ready is not None:
                yield ready.result()

    def _ordered(self, indices: np.ndarray) -> Ordered:
        """Sort a step's examples for the balancer: by prefix if sharing pays, and else longest first."""
        share = self.share
        if share and len(indices) <= MAX_TO_COMPARE:
            indices, tokens = self._sorted_by_prefix(indices)
            lengths = np.array([len(each) for each in tokens])
            shared = np.array([0, *(shared_length(first, second) for first, second in pairwise(tokens))])
            if shared.sum() >= _MIN_SAVING * lengths.sum():
                return indices, lengths, shared, True
            share = False
        return self._longest_first(indices, share)

    def _longest_first(self, indices: np.ndarray, share: bool) -> Ordered:
        indices = indices[np.argsort(-self.lengths[indices], kind="stable")]
        return indices, self.lengths[indices], np.zeros_like(indices), share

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
