"""Which examples make up a step, which rank takes each, and in which micro-batch.

Every rank works the whole step out for itself, so that they agree without talking.
"""

import heapq
import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..examples import Groups

# A shared prefix is computed once, but its keys and values are copied for each example. This bounds those copies.
KEYS_PER_TOKEN = 4
# Sharing also costs a mask, which a prefix below this share of its example, such as a BOS alone, does not repay.
LEAST_SHARE = 1 / 16


@lru_cache(maxsize=1)
def _epoch_order(count: int, seed: int, epoch: int, groups: Groups | None) -> np.ndarray:
    # PCG64's raw stream is fixed across NumPy versions, which its shuffles are not.
    keys = np.random.PCG64([seed, epoch]).random_raw(count)
    return np.argsort(keys[groups.numbers] if groups else keys, kind="stable")


def step_examples(count: int, global_batch: int, seed: int, step: int, groups: Groups | None = None) -> np.ndarray:
    """The indices of the examples of update `step`, counted from 0. Nothing about the hardware enters.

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


class _Fitted(NamedTuple):
    """Each field has a row for each rank, and a column for each of its examples."""

    bins: np.ndarray  # The example's micro-batch, and -1 for padding.
    added: np.ndarray  # The tokens that it adds there.


@dataclass(frozen=True)
class RankBalancer:
    """Assigns a step's examples, given as their `lengths` and the tokens `shared` by each with the one before it."""

    ranks: int
    budget: int  # Tokens in a micro-batch.
    attention_parity: float  # The length at which an example's attention costs as much as the rest of it.

    @classmethod
    def for_model(cls, ranks: int, budget: int, hidden_size: int) -> "RankBalancer":
        """A block costs about 24 h^2 a token, and causal attention 2 h for each token of the example."""
        return cls(ranks, budget, 12 * hidden_size)

    def cost(self, length: np.ndarray) -> np.ndarray:
        return length * (1 + length / self.attention_parity)

    def owners(self, lengths: np.ndarray, shared: np.ndarray) -> np.ndarray:
        """The rank of each example."""
        # Each rank pays once for a prefix that most examples have, so only what follows it needs balancing.
        usual = np.minimum(np.maximum(shared, np.append(shared[1:], 0)), np.median(shared))
        spread = _largest_first(self.cost(lengths) - self.cost(usual), self.ranks)
        if not shared.any():
            return spread
        # Where examples share with a few others only, it is cheaper to keep neighbours together.
        costs = self.cost(lengths) - self.cost(shared)
        runs = np.minimum((np.cumsum(costs) - costs / 2) * self.ranks // costs.sum(), self.ranks - 1).astype(np.int64)
        return min(spread, runs, key=lambda owners: self.loads(owners, lengths, shared).max())

    def loads(self, owners: np.ndarray, lengths: np.ndarray, shared: np.ndarray) -> np.ndarray:
        _, own_lengths, own_shared = self._by_rank(owners, lengths, shared)
        return (self.cost(own_lengths) - self.cost(own_shared)).sum(axis=1)

    def micro_batches(self, lengths: np.ndarray, shared: np.ndarray, rank: int) -> list[np.ndarray]:
        """The examples of each of `rank`'s micro-batches. All ranks get equally many, and some may be empty."""
        members, own_lengths, own_shared = self._by_rank(self.owners(lengths, shared), lengths, shared)
        bins = _fit(own_lengths, own_shared, self.budget).bins
        count, own = int(bins.max()) + 1, bins[rank]
        # Sharded ranks wait for each other at every layer, so even micro-batches are faster than full ones.
        even = max(own_lengths[rank].max(), (own_lengths[rank] - own_shared[rank]).sum() / count, 1) * 1.02
        if count > 1 and even < self.budget:
            for budget in np.geomspace(even, self.budget, 6)[:-1]:
                tighter = _fit(own_lengths[[rank]], own_shared[[rank]], int(budget)).bins[0]
                if tighter.max() < count:
                    own = tighter
                    break
        return [members[rank, own == index] for index in range(count)]

    def sizes(self, lengths: np.ndarray, shared: np.ndarray, rank: int, budgets: np.ndarray) -> Sizes:
        """Size `rank`'s micro-batches under all `budgets` in one pass, as they are before they are evened out."""
        _, own_lengths, own_shared = self._by_rank(self.owners(lengths, shared), lengths, shared)
        copies = (len(budgets), 1)
        fitted = _fit(np.tile(own_lengths, copies), np.tile(own_shared, copies), budgets.repeat(self.ranks)[:, None])
        bins, added = (each.reshape(len(budgets), self.ranks, -1) for each in fitted)
        tokens, keys = np.zeros((2, *added[:, rank].shape), np.int64)  # (budgets, micro-batches)
        places = (np.arange(len(budgets))[:, None], bins[:, rank])
        np.add.at(tokens, places, added[:, rank])
        np.add.at(keys, places, np.where(added[:, rank] > 0, own_lengths[rank], 0))  # A repeated example has none.
        return Sizes(bins.max(axis=(1, 2)) + 1, tokens.sum(axis=1), tokens.max(axis=1), keys.max(axis=1))

    def _by_rank(self, owners: np.ndarray, lengths: np.ndarray, shared: np.ndarray) -> np.ndarray:
        """Index, length, and tokens shared with the rank's previous example: a row for each rank, padded with 0."""
        order = np.argsort(owners, kind="stable")
        sizes = np.bincount(owners, minlength=self.ranks)
        column = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        with_previous = np.zeros_like(shared)
        if shared.any():
            # In sorted order, two examples share the least of what the neighbours between them share.
            with_previous[1:] = np.minimum.reduceat(np.append(shared, 0), order + 1)[:-1]
        table = np.zeros((3, self.ranks, sizes.max()), np.int64)
        table[:, owners[order], column] = order, lengths[order], np.where(column > 0, with_previous, 0)
        return table


def _largest_first(costs: np.ndarray, ranks: int) -> np.ndarray:
    order = np.argsort(-costs, kind="stable")
    loads, chosen = [(0.0, rank) for rank in range(ranks)], []
    for cost in costs[order].tolist():
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + cost, rank))
        chosen.append(rank)
    owners = np.empty(len(costs), np.int64)
    owners[order] = chosen
    return owners


def _fit(lengths: np.ndarray, shared: np.ndarray, budget: int | np.ndarray) -> _Fitted:
    """Put the examples into micro-batches, on all ranks at once. `budget` may be a column, with one for each row.

    Each example goes where it shares most, and among equals to the first micro-batch with room.
    """
    ranks = np.arange(len(lengths))
    tokens, keys, common = np.zeros((3, *lengths.shape), np.int64)
    fitted, width = _Fitted(np.zeros_like(lengths), np.zeros_like(lengths)), 1
    for column in range(lengths.shape[1]):
        length = lengths[:, column, None]
        common[:, :width] = np.minimum(common[:, :width], shared[:, column, None])
        added = length - np.where(common[:, :width] >= LEAST_SHARE * length, common[:, :width], 0)
        fits = (tokens[:, :width] + added <= budget) & (keys[:, :width] + length <= KEYS_PER_TOKEN * budget)
        chosen = np.where(fits | (tokens[:, :width] == 0), added, np.iinfo(np.int64).max).argmin(axis=1)
        tokens[ranks, chosen] += added[ranks, chosen]
        keys[ranks, chosen] += length[:, 0]
        common[ranks, chosen] = length[:, 0]
        fitted.bins[:, column], fitted.added[:, column] = chosen, added[ranks, chosen]
        width = max(width, int(chosen.max()) + 2)
    fitted.bins[lengths == 0] = -1
    return fitted
