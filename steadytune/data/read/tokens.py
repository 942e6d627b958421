"""Reads rows that are tokenized already."""

from typing import NamedTuple

from .fields import Fields, as_list
from .records import BadRow

IGNORED = -100
LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks")


class Tokens(NamedTuple):
    ids: list[int]
    supervised: list[bool]


def read_tokens(fields: Fields) -> Tokens:
    ids = _numbers(fields, "input_ids")
    supervised = [True] * len(ids)
    if "labels" in fields:
        labels = _numbers(fields, "labels", len(ids))
        for index, (token, label) in enumerate(zip(ids, labels, strict=True)):
            if label not in (token, IGNORED):
                raise BadRow(
                    f'"labels" has {label} where "input_ids" has {token} (token {index + 1}); '
                    f"give labels unshifted, with {IGNORED} where there is no loss"
                )
        supervised = [label != IGNORED for label in labels]
    for key in LOSS_MASKS:
        if key in fields:
            supervised = [both and bool(bit) for both, bit in zip(supervised, _mask(fields, key, ids), strict=True)]
    if "attention_mask" not in fields:
        return Tokens(ids, supervised)
    unpadded = [index for index, bit in enumerate(_mask(fields, "attention_mask", ids)) if bit]
    return Tokens([ids[index] for index in unpadded], [supervised[index] for index in unpadded])


def _numbers(fields: Fields, key: str, length: int | None = None) -> list[int]:
    numbers = as_list(fields.pop(key), f'"{key}"')
    if not all(type(number) is int for number in numbers):
        raise BadRow(f'"{key}" is not a flat list of whole numbers')
    if length is not None and len(numbers) != length:
        raise BadRow(f'"{key}" has {len(numbers):,} items, and "input_ids" {length:,}')
    return numbers


def _mask(fields: Fields, key: str, ids: list[int]) -> list[int]:
    bits = as_list(fields.pop(key), f'"{key}"')
    if len(bits) != len(ids) or not all(bit in (0, 1) for bit in bits):
        raise BadRow(f'"{key}" is not a 0 or 1 for each of the "input_ids"')
    return bits
