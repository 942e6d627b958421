"""Chooses which examples a run uses, and how often. The choice depends on the data and the seed alone.

A selection is one array of example indices for each source. `units` are those of `Examples.units`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..errors import UserError
from ..hashing import new_short_hash
from .examples import Examples

Selection = list[np.ndarray]


class Overlap(NamedTuple):
    """How many evaluation rows there are, and how many of them have all or only some of their examples trained on."""

    rows: int
    whole: int
    in_part: int


def by_source(rows: np.ndarray, row_counts: Sequence[int]) -> Selection:
    """Every example once. `rows` is each example's row, and `row_counts` how many rows each source has."""
    bounds = np.searchsorted(rows, np.cumsum(row_counts)[:-1])
    return np.split(np.arange(len(rows)), bounds)


def hold_out(
    selection: Selection, units: np.ndarray, contents: np.ndarray, fraction: float, seed: int
) -> tuple[Selection, Selection]:
    """Split the examples into those to train on and those to evaluate on, so that no content is on both sides.

    `contents` are those of `token_hashes`. Units are copies if their last examples are equal, since a conversation's
    last example holds all of it, and copies stay together. Different rows may still share an example, such as their
    opening exchange, and that one is only trained on.
    """
    last_examples = np.flatnonzero(np.append(np.diff(units), 1))
    held = _draw_with_copies(contents[last_examples], fraction, seed)[units]
    evaluated = held & ~np.isin(contents, contents[~held])
    if not evaluated.any():
        raise UserError(
            "Each row that was held out for evaluation is also part of a training row. Draw others with another "
            "--data_seed, or name the evaluation data with --eval_data_path instead."
        )
    return [indices[~held[indices]] for indices in selection], [indices[evaluated[indices]] for indices in selection]


def token_hashes(examples: Examples) -> np.ndarray:
    """A hash of each example's tokens. Labels are left out, since text that was seen under any labels is not new."""
    hashes = (new_short_hash(example.input_ids.tobytes()).intdigest() for example in examples)
    return np.fromiter(hashes, np.uint64, len(examples))


def count_overlap(train: Examples, evaluation: Examples) -> Overlap:
    """Count the evaluation rows whose examples are also trained on."""
    trained = np.isin(token_hashes(evaluation), token_hashes(train))
    with_trained, with_new = set(evaluation.rows[trained].tolist()), set(evaluation.rows[~trained].tolist())
    return Overlap(len(with_trained | with_new), len(with_trained - with_new), len(with_trained & with_new))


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


def _draw_with_copies(contents: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """A mask of about `fraction` of the items, but neither none nor all, that takes equal items together."""
    _, firsts, group_of, sizes = np.unique(contents, return_index=True, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        found = "1" if len(contents) == 1 else f"{len(contents):,} that all give the same tokens"
        raise UserError(
            f"Holding out rows for evaluation needs at least 2 different usable rows, and the data has {found}. "
            "Add rows, or hold out none."
        )
    room = min(max(round(fraction * len(contents)), 1), len(contents) - 1)
    # A group is drawn when its first item is, so that having many copies does not make it likelier.
    shuffled = _draw(np.arange(len(contents)), len(contents), seed)
    groups = group_of[shuffled[np.isin(shuffled, firsts)]]
    drawn = []
    for group, size in zip(groups.tolist(), sizes[groups].tolist(), strict=True):
        if size <= room:
            drawn.append(group)
            room -= size
    smallest = groups[sizes[groups].argmin()]
    return np.isin(group_of, drawn or [smallest])


def _draw(items: np.ndarray, count: int, seed: int | list[int]) -> np.ndarray:
    # PCG64's raw stream is fixed across NumPy versions, which its shuffles are not.
    order = np.argsort(np.random.PCG64(seed).random_raw(len(items)), kind="stable")
    return items[order[:count]]
