"""Turns a preference pair into examples: those of its chosen answer, and then those of its rejected one."""

import numpy as np

from ..examples import Encoded
from ..read.pairs import EQUAL_ANSWERS, Pair
from ..read.records import BadRow
from ..summary import Summary
from .encode import Encoder

_COUNTED_ONCE_A_ROW = ("all_marked_out", "nothing_to_learn", "split", "truncated")


def encode_pair(pair: Pair, encoder: Encoder, summary: Summary) -> list[Encoded]:
    """Return a pair's examples and count them in `summary`. There are none if truncation leaves nothing to compare."""
    own = Summary()
    chosen, rejected = (encoder.encode(side, own) for side in pair)
    if chosen and rejected and not np.array_equal(_prompt(chosen), _prompt(rejected)):
        raise BadRow(
            "the template gives the two answers different prompts. If only one of them has reasoning, give "
            "--drop_reasoning, or set the thinking switch with --chat_template_kwargs"
        )
    if chosen and _tokens(chosen) == _tokens(rejected):
        if not own.counts["truncated"]:
            raise BadRow(EQUAL_ANSWERS)  # They differed only in what the template leaves out.
        own.counts["nothing_to_learn"] += 1
    for event in _COUNTED_ONCE_A_ROW:
        own.counts[event] = min(own.counts[event], 1)
    is_dropped = own.counts["nothing_to_learn"] or own.counts["all_marked_out"]
    if is_dropped:
        own.counts["truncated"] = 0
    summary.add(own)
    return [] if is_dropped else [*chosen, *(example._replace(rejected=True) for example in rejected)]


def _prompt(examples: list[Encoded]) -> np.ndarray:
    """Return the tokens before the first that has loss."""
    return np.asarray(examples[0].ids[: examples[0].ranges[0][0]])


def _tokens(examples: list[Encoded]) -> list[bytes]:
    return [b"".join(example.prefix) + np.asarray(example.ids, np.int32).tobytes() for example in examples]
