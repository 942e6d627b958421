"""Chooses which examples a run uses, and how often. The choice depends on the data and the seed alone.

A selection is one array of example indices for each --data_path. `units` are those of `Examples.unit_numbers`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..errors import RefusedData
from ..hashing import new_short_hash
from .examples import Example, Examples
from .read.tokens import IGNORE_INDEX

Selection = list[np.ndarray]


class _Hashes(NamedTuple):
    """The hashes of an example's tokens. Labels are left out: text that was seen under other labels is not new."""

    tokens: int
    answers: list[int]  # For each run of tokens with loss, of all the tokens up to its end.


def hold_out(selection: Selection, examples: Examples, fraction: float, seed: int) -> tuple[Selection, Selection]:
    """Split the examples into those to train on and those to evaluate on, so that no content is on both sides.

    Copies of a row stay together, and so do a row and those that continue it. Different rows may still share an
    example, such as their opening exchange, and that one is only trained on. Preference pairs that have the same prompt
    stay together, since they often have an answer in common.
    """
    units = examples.unit_numbers()
    if examples.are_pairs:
        held = evaluated = _draw_with_copies(_prompt_hashes(examples, units), fraction, seed)[units]
    else:
        hashes = list(map(_hashes, examples))
        contents = np.array([each.tokens for each in hashes], np.uint64)
        held = _draw_with_copies(_origins(units.tolist(), hashes), fraction, seed)[units]
        evaluated = held & ~np.isin(contents, contents[~held])
    if not evaluated.any():
        raise RefusedData(
            "Each row that was held out for evaluation is also part of a training row. Draw others with another "
            "--data_seed, or name the evaluation data with --eval_data_path instead."
        )
    return [indices[~held[indices]] for indices in selection], [indices[evaluated[indices]] for indices in selection]


def _prompt_hashes(examples: Examples, units: np.ndarray) -> np.ndarray:
    """Return, for each unit, the hash of its first example's prompt."""
    firsts = np.unique(units, return_index=True)[1]
    prompts = (examples[index].input_ids[: examples.prompt_lengths[index]] for index in firsts)
    return np.array([new_short_hash(prompt.tobytes()).intdigest() for prompt in prompts], np.uint64)


def _hashes(example: Example) -> _Hashes:
    """Hash all of an example's tokens, and the tokens up to the end of each of its answers."""
    ends = np.flatnonzero(np.diff(example.labels == IGNORE_INDEX, append=True) & (example.labels != IGNORE_INDEX)) + 1
    digest, start, answers = new_short_hash(b""), 0, []
    for end in ends.tolist():
        digest.update(example.input_ids[start:end].tobytes())
        answers.append(digest.intdigest())
        start = end
    digest.update(example.input_ids[start:].tobytes())
    return _Hashes(digest.intdigest(), answers)


def _origins(units: list[int], hashes: list[_Hashes]) -> np.ndarray:
    """Return, for each unit, the hash of the shortest unit that it begins with, which is most often itself.

    Logs often have a row for each turn, with all the turns before it: q1 a1, then q1 a1 q2 a2, and so on.
    """
    last_examples = dict(zip(units, hashes, strict=True))  # A conversation's last example holds all of it.
    ending_in = {last.answers[-1]: last.tokens for last in last_examples.values()}
    origins: dict[int, int] = {}
    for unit, (_, answers) in zip(units, hashes, strict=True):
        for answer in answers:
            if answer in ending_in:
                origins.setdefault(unit, ending_in[answer])
    return np.array(list(origins.values()), np.uint64)


def count_overlap(train: Examples, evaluation: Examples) -> tuple[int, int, int]:
    """Count the evaluation rows: in all, those whose answers are all trained on too, and those with only some."""
    trained = {each for tokens, answers in map(_hashes, train) for each in (tokens, *answers)}
    with_trained: set[int] = set()
    with_new: set[int] = set()
    for example in evaluation:
        tokens, answers = _hashes(example)
        for answer in answers:
            (with_trained if tokens in trained or answer in trained else with_new).add(example.row)
    return len(with_trained | with_new), len(with_trained - with_new), len(with_trained & with_new)


def weighted(selection: Selection, units: np.ndarray, weights: Sequence[float], seed: int) -> Selection:
    """Repeat or sample each source's examples by its weight: 2.5 gives all of them twice, and then half of them."""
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


def first_units(selection: Selection, units: np.ndarray, most: int | None) -> Selection:
    """Keep at most `most` whole units in all, from the start of each source, so that the sources keep their shares."""
    # A unit begins where the number changes, or where --data_weights begins another copy of the source.
    starts = [np.diff(units[each], prepend=-1).astype(bool) | (np.diff(each, prepend=-1) <= 0) for each in selection]
    ends = np.cumsum([each.sum() for each in starts])
    if most is None or most >= ends[-1]:
        return selection
    counts = np.diff(np.rint(ends * (most / ends[-1])).astype(np.int64), prepend=0)
    return [indices[own.cumsum() <= count] for indices, own, count in zip(selection, starts, counts, strict=True)]


def _draw_with_copies(contents: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Return a random mask of about `fraction` of the items, never none or all, that keeps equal items together."""
    _, firsts, group_of, sizes = np.unique(contents, return_index=True, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        described = "1" if len(contents) == 1 else f"{len(contents):,} that all copy or continue one row"
        raise RefusedData(
            f"Holding out rows for evaluation needs at least 2 different usable rows, and the data has {described}. "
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
    """Return `count` of the items, drawn at random without replacement."""
    # PCG64's raw stream is fixed across NumPy versions, which its shuffles are not.
    order = np.argsort(np.random.PCG64(seed).random_raw(len(items)), kind="stable")
    return items[order[:count]]
