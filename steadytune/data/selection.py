"""Chooses which examples a run uses, and how often. The choice depends on the data and the seed alone.

A selection is one array of example indices for each source. `units` are those of `Examples.units`.
"""

from collections.abc import Sequence

import numpy as np

from ..errors import UserError

Selection = list[np.ndarray]


def by_source(rows: np.ndarray, row_counts: Sequence[int]) -> Selection:
    """Every example once. `rows` is each example's row, and `row_counts` how many rows each source has."""
    bounds = np.searchsorted(rows, np.cumsum(row_counts)[:-1])
    return np.split(np.arange(len(rows)), bounds)


def hold_out(selection: Selection, units: np.ndarray, fraction: float, seed: int) -> tuple[Selection, Selection]:
    """What is left to train on, and what is held out. Each gets at least one unit."""
    distinct = np.unique(units)
    if len(distinct) < 2:
        raise UserError("Holding out rows for evaluation needs at least 2 usable rows, and the data has 1.")
    count = min(max(round(fraction * len(distinct)), 1), len(distinct) - 1)
    held = np.isin(units, _draw(distinct, count, seed))
    return [indices[~held[indices]] for indices in selection], [indices[held[indices]] for indices in selection]


def weighted(selection: Selection, units: np.ndarray, weights: Sequence[float], seed: int) -> Selection:
    """A weight of 2.5 gives a source twice, and then half of it."""
    result = []
    for number, (indices, weight) in enumerate(zip(selection, weights, strict=True), 1):
        distinct = np.unique(units[indices])
        if weight == 0 or len(distinct) == 0:
            result.append(indices[:0])
            continue
        copies, rest = divmod(max(round(weight * len(distinct)), 1), len(distinct))
        sampled = np.isin(units[indices], _draw(distinct, rest, [seed, number]))
        result.append(np.concatenate([np.tile(indices, copies), indices[sampled]]))
    return result


def first_examples(selection: Selection, most: int | None) -> Selection:
    """`most` examples in all, from the start of each source, so that the sources keep their shares."""
    ends = np.cumsum([len(indices) for indices in selection])
    if most is None or most >= ends[-1]:
        return selection
    counts = np.diff(np.rint(ends * (most / ends[-1])).astype(np.int64), prepend=0)
    return [indices[:count] for indices, count in zip(selection, counts, strict=True)]


def in_file_order(selection: Selection) -> np.ndarray:
    return np.sort(np.concatenate(selection))


def _draw(items: np.ndarray, count: int, seed: int | list[int]) -> np.ndarray:
    # PCG64's raw stream is fixed across NumPy versions, which its shuffles are not.
    order = np.argsort(np.random.PCG64(seed).random_raw(len(items)), kind="stable")
    return items[order[:count]]
