"""Decides from a summary whether the run can go on with its data, and says what was lost."""

import logging
from collections.abc import Sequence

from ..errors import UserError
from .labels.encode import Labelling
from .read.sources import Source
from .summary import Summary

logger = logging.getLogger(__name__)


def check(summary: Summary, sources: Sequence[Source], what: str, labelling: Labelling, skip_bad_rows: bool) -> None:
    """Stops the run if the data has bad rows that were not waived, or nothing to learn."""
    counts = summary.counts
    if not counts["rows"]:
        more = ", ..." if len(sources) > 3 else ""
        raise UserError(f"The {what} ({', '.join(map(str, sources[:3]))}{more}) has no rows.")
    if summary.unclear:
        doubts = (f"\n  {sources[source]}, {place}: {cause}" for cause, (source, place) in summary.unclear.items())
        rows = f"{counted(counts['unclear'], 'row')} out of {counts['rows']:,}"
        raise UserError(f"The {what} has {rows} whose meaning is not clear. The first of each kind:{''.join(doubts)}")
    if bad := counts["bad"]:
        title = f"The {what} has {counted(bad, 'bad row')} out of {counts['rows']:,}:"
        report = _listing(title, summary.problems, bad, sources)
        if counts["too_long"]:
            report += (
                f"\nThe model's context of {labelling.context:,} tokens is too short for "
                f"{counted(counts['too_long'], 'row')}. --model_max_length {labelling.context} cuts rows to it, and a "
                "larger value stretches the context."
            )
        if bad == counts["rows"] and not counts["too_long"]:
            raise UserError(report)
        if bad == counts["rows"]:
            raise UserError(f"{report}\n--skip_bad_rows would drop them and leave no row.")
        if not skip_bad_rows:
            raise UserError(f"{report}\nFix them, or drop them with --skip_bad_rows.")
        logger.warning("%s\nThey are skipped.", report)
    if not counts["examples"] and not counts["nothing_to_learn"]:
        raise UserError(f"Every usable row of the {what} is rejected, or has only masked answers.")
    if not counts["examples"]:
        raise UserError(
            f"No row of the {what} has an answer within its first {labelling.max_length:,} tokens, so there is nothing "
            "to learn. Raise --model_max_length (--max_seq_length)."
        )
    _warn_of_losses(summary, what, labelling)


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def _listing(title: str, first: list[tuple[int, str]], total: int, sources: Sequence[Source]) -> str:
    lines = [title, *(f"  {sources[source]}, {text}" for source, text in first)]
    if total > len(first):
        lines.append(f"  ... and {total - len(first):,} more")
    return "\n".join(lines)


def _warn_of_losses(summary: Summary, what: str, labelling: Labelling) -> None:
    counts = summary.counts
    if counts["tokens_lost"]:
        remedy = "An answer that is cut has no end token. A new run cuts only if given --model_max_length."
        if counts["text"] and not labelling.block_size:
            remedy = (
                f"Cut plain text into pieces with --block_size {labelling.max_length}, or raise --model_max_length."
            )
        logger.warning(
            "The %s loses %s, in %s, to the max length of %s. %s",
            what,
            summary.lost_tokens,
            counted(counts["truncated"] + counts["nothing_to_learn"], "row"),
            f"{labelling.max_length:,}",
            remedy,
        )
