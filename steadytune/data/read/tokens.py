"""Reads rows that are tokenized already, each of which is one example or several that were packed together."""

from contextlib import suppress
from itertools import accumulate, compress, pairwise
from typing import Any, NamedTuple

from .fields import Fields, as_list, is_filled
from .names import RowNotes, columns_flag
from .records import BadRow, UnclearRow, quoted

IGNORE_INDEX = -100
LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
_LENGTHS = ("seq_lengths", "seq_lens", "seqlens")
_CUMULATIVE_LENGTHS = ("cu_seqlens", "cu_seq_lens", "cu_seqlens_q", "cu_seqlens_k", "cu_seq_lens_q", "cu_seq_lens_k")
_SAY_NOTHING_OF_LOSS = ("special_tokens_mask", "word_ids")  # Tokenizers return them.


class Tokens(NamedTuple):
    """One pre-tokenized example, with whether each token has loss."""

    ids: list[int]
    supervised: list[bool]


def read_tokens(fields: Fields, notes: RowNotes) -> list[Tokens]:
    """Return a tokenized row's examples, without padding. Of a packed row, keep those with loss, or else the first."""
    ids = _pop_integers(fields, "input_ids")
    supervised = _loss_mask(fields, ids)
    attention = _attention_mask(fields, len(ids))
    starts = _example_starts(fields, attention)
    ids, supervised = _without_padding(ids, attention), _without_padding(supervised, attention)
    _refuse_unknown_lists(fields, ids, supervised, attention)
    examples = [Tokens(ids[start:end], supervised[start:end]) for start, end in pairwise([0, *starts, len(ids)])]
    with_loss = [example for example in examples if any(example.supervised[1:])]
    if starts:
        notes.events += ["packed", *["packed_without_loss"] * (len(examples) - len(with_loss))]
    return with_loss or examples[:1]


def _loss_mask(fields: Fields, ids: list[int]) -> list[bool]:
    """Return whether each token has loss, from the "labels" and loss masks, which are removed from `fields`."""
    supervised = [True] * len(ids)
    if "labels" in fields:
        labels = _pop_integers(fields, "labels", len(ids))
        for index, (token, label) in enumerate(zip(ids, labels, strict=True)):
            if label not in (token, IGNORE_INDEX):
                raise BadRow(
                    f'"labels" has {label} where "input_ids" has {token} (token {index + 1}); '
                    f"give labels unshifted, with {IGNORE_INDEX} where there is no loss"
                )
        supervised = [label != IGNORE_INDEX for label in labels]
    for key in LOSS_MASKS:
        if key in fields:
            bits = as_list(fields.pop(key), f'"{key}"')
            if len(bits) != len(ids) or not all(bit in (0, 1) for bit in bits):
                raise BadRow(f'"{key}" is not a 0 or 1 for each of the "input_ids"')
            supervised = [both and bool(bit) for both, bit in zip(supervised, bits, strict=True)]
    return supervised


def _attention_mask(fields: Fields, length: int) -> list[int]:
    """Pop the attention mask, all ones by default: 0 for padding, and otherwise 1 or the number of the example."""
    if "attention_mask" not in fields:
        return [1] * length
    mask = as_list(fields.pop("attention_mask"), '"attention_mask"')
    if len(mask) != length or not all(isinstance(item, int | float) and item >= 0 and item % 1 == 0 for item in mask):
        raise BadRow('"attention_mask" is not a 0, a 1 or the number of an example for each of the "input_ids"')
    return mask


def _without_padding(items: list[Any], attention: list[int]) -> list[Any]:
    return list(compress(items, attention))


def _example_starts(fields: Fields, attention: list[int]) -> list[int]:
    """Return where each packed example but the first starts, without padding. Raise if the fields disagree."""
    starts = {}
    if max(attention, default=0) > 1:
        starts["attention_mask"] = _starts_of_runs("attention_mask", _without_padding(attention, attention))
    for key in (*_LENGTHS, *_CUMULATIVE_LENGTHS):
        if is_filled(fields.get(key)):
            starts[key] = _starts_from_lengths(key, _pop_integers(fields, key), attention)
    for key, find_starts in (("position_ids", _starts_from_positions), ("seq_idx", _starts_of_runs)):
        if is_filled(fields.get(key)):
            starts[key] = find_starts(key, _without_padding(_pop_integers(fields, key, len(attention)), attention))
    for first, second in pairwise(starts):
        if starts[first] != starts[second]:
            raise BadRow(
                f'"{first}" and "{second}" disagree on where the row\'s examples start; leave out the wrong one, as '
                f"with --columns unused={second}"
            )
    return next(iter(starts.values()), [])


def _starts_of_runs(key: str, numbers: list[int]) -> list[int]:
    """Return the indices at which the number changes: [1, 1, 2, 2, 2, 3] gives [2, 5]."""
    starts = [index for index in range(1, len(numbers)) if numbers[index] != numbers[index - 1]]
    if starts and len(starts) >= len(set(numbers)):
        raise BadRow(f'"{key}" numbers the row\'s examples, but the tokens of one do not stand together')
    return starts


def _starts_from_positions(key: str, positions: list[int]) -> list[int]:
    """Return the indices at which position ids restart: [0, 1, 0, 1, 2] gives [2]."""
    starts = [index for index in range(1, len(positions)) if positions[index] != positions[index - 1] + 1]
    lowest = min(positions, default=0)
    for start in starts:
        if positions[start] != lowest:
            raise BadRow(
                f'"{key}" goes from {positions[start - 1]} to {positions[start]}, which neither continues an example '
                f"nor starts one; to train on the row as one example, give --columns unused={key}"
            )
    return starts


def _starts_from_lengths(key: str, numbers: list[int], attention: list[int]) -> list[int]:
    """Return where examples start, from lengths with or without padding: [2, 3] and cumulative [0, 2, 5] give [2]."""
    ends = numbers if key in _CUMULATIVE_LENGTHS else list(accumulate(numbers))
    unpadded_before = list(accumulate(map(bool, attention), initial=0))
    total = unpadded_before[-1]
    if not ends or ends[0] < 0 or ends != sorted(ends) or ends[-1] not in (len(attention), total):
        raise BadRow(
            f'"{key}" does not divide the {len(attention):,} "input_ids" into examples; to train on the row as one '
            f"example, give --columns unused={key}"
        )
    if ends[-1] != total:
        ends = [unpadded_before[end] for end in ends]
    return sorted(set(ends) - {0, total})


def _refuse_unknown_lists(fields: Fields, ids: list[int], supervised: list[bool], attention: list[int]) -> None:
    """Raise `UnclearRow` for a field of unknown name that may say which tokens have loss, or where examples start.

    `ids` and `supervised` have no padding any more, but the fields do.
    """
    for key, value in fields.items():
        numbers = _as_numbers(value)
        if len(numbers) < 2 or key in _SAY_NOTHING_OF_LOSS:
            continue
        if len(numbers) == len(attention):
            meanings = _meanings_per_token(_without_padding(numbers, attention), ids, supervised)
        else:
            meanings = _meanings_as_lengths(numbers, {len(attention), len(ids)})
        if meanings:
            flags = " or ".join(columns_flag(ours, key) for ours in meanings)
            raise UnclearRow(f"{quoted(key)} may mark the tokens that have loss, or where examples start; give {flags}")


def _meanings_per_token(numbers: list[Any], ids: list[int], supervised: list[bool]) -> list[str]:
    """Return the --columns names to suggest for a list with a number per token, or none if it can change nothing."""
    values = set(numbers)
    are_scores = any(value < 0 and value not in (-1, IGNORE_INDEX) for value in values)  # Such as log-probabilities.
    if len(values) < 2 or are_scores or numbers in (ids, supervised):
        return []
    if values == {0, 1}:
        return ["loss_mask", "unused"]
    if all(number in (token, IGNORE_INDEX) for number, token in zip(numbers, ids, strict=True)):
        return [] if [number != IGNORE_INDEX for number in numbers] == supervised else ["labels", "unused"]
    numbers_examples = numbers == sorted(numbers) and all(type(value) is int for value in values)
    return ["seq_idx", "unused"] if numbers_examples else ["unused"]


def _meanings_as_lengths(numbers: list[Any], totals: set[int]) -> list[str]:
    """Return the --columns names to suggest for a list that may divide a row of one of the `totals` into examples."""
    if not all(type(number) is int and number >= 0 for number in numbers):
        return []
    if numbers[0] == 0 and numbers[-1] in totals and numbers == sorted(numbers):
        return ["cu_seqlens", "unused"] if len(numbers) > 2 else []
    return ["seq_lengths", "unused"] if min(numbers) > 1 and sum(numbers) in totals else []


def _as_numbers(value: Any) -> list[Any]:
    """Return the value if it is a list of numbers or bools, even as JSON text, and otherwise an empty list."""
    if isinstance(value, str) and value.startswith("["):
        with suppress(BadRow):
            value = as_list(value, "the field")
    return value if isinstance(value, list) and all(isinstance(item, int | float) for item in value) else []


def _pop_integers(fields: Fields, key: str, length: int | None = None) -> list[int]:
    numbers = as_list(fields.pop(key), f'"{key}"')
    if not all(type(number) is int for number in numbers):
        raise BadRow(f'"{key}" is not a flat list of whole numbers')
    if length is not None and len(numbers) != length:
        raise BadRow(f'"{key}" has {len(numbers):,} items, and "input_ids" {length:,}')
    return numbers
