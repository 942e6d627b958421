"""Decides from a summary whether the run can go on with its data, and says what was lost."""

import logging
from collections.abc import Sequence

from ..errors import UserError
from .build import Summary
from .read.sources import Source

logger = logging.getLogger(__name__)


def check(summary: Summary, sources: Sequence[Source], what: str, max_length: int, skip_bad_rows: bool) -> None:
    """Stops the run if the data has bad rows that were not waived, or nothing to learn."""
    rows, bad = summary.counts["rows"], summary.counts["bad"]
    if not rows:
        raise UserError(f"The {what} ({', '.join(map(str, sources[:3]))}{', ...' * (len(sources) > 3)}) has no rows.")
    if bad:
        lines = [f"  {sources[source]}, {problem}" for source, problem in summary.problems]
        lines += [f"  ... and {bad - len(lines):,} more"] * (bad > len(lines))
        report = "\n".join([f"The {what} has {_count(bad, 'bad row')} out of {rows:,}:", *lines])
        if bad == rows:
            raise UserError(report)
        if not skip_bad_rows:
            raise UserError(f"{report}\nFix them, or drop them with --skip_bad_rows.")
        logger.warning("%s\nThey are skipped.", report)
    if not summary.counts["examples"]:
        raise UserError(
            f"No row of the {what} has an answer within its first {max_length:,} tokens, so there is nothing to learn. "
            "Raise --model_max_length (--max_seq_length)."
        )
    if cut := summary.counts["answers_cut"]:
        logger.warning(
            "The template leaves out part of %s of the %s, such as the reasoning. That part is not learned.",
            _count(cut, "answer"),
            what,
        )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
