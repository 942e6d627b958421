"""Reads, checks and tokenizes every row into an Arrow file."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pyarrow as pa

from ..errors import UserError
from .encode import Encoded, Encoder, Tally
from .examples import SCHEMA, Columns
from .records import BadRow, Record, parse_json
from .shapes import parse_row
from .sources import Source
from .workers import map_in_order

logger = logging.getLogger(__name__)

SHOWN_BAD_ROWS = 20
_CHUNK_ROWS = 1_000
_CHUNK_CHARS = 1_000_000
_PROGRESS_SECONDS = 15


@dataclass
class Summary(Tally):
    """A tally with the first bad rows, each as "place: cause"."""

    problems: list[str] = field(default_factory=list)

    def list_problems(self) -> str:
        more = self.counts["bad"] - len(self.problems)
        return "\n".join(f"  {line}" for line in self.problems + [f"... and {more:,} more"] * (more > 0))


def build(sources: Sequence[Source], encoder: Encoder, path: Path, workers: int | None) -> Summary:
    total, reported = Summary(), time.monotonic()
    chunks = _chunks(record for source in sources for record in source.records())
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, SCHEMA) as writer:
        for columns, summary in map_in_order(partial(_encode_chunk, encoder), chunks, workers):
            if len(columns.rows):
                writer.write_batch(columns._replace(rows=columns.rows + total.counts["rows"]).to_arrow())
            total.add(summary)
            total.problems = (total.problems + summary.problems)[:SHOWN_BAD_ROWS]
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                reported = time.monotonic()
                logger.info("Tokenized %s rows so far.", f"{total.counts['rows']:,}")
    return total


def _chunks(records: Iterable[Record]) -> Iterator[list[Record]]:
    chunk: list[Record] = []
    size = 0
    for record in records:
        chunk.append(record)
        size += record.size
        if len(chunk) == _CHUNK_ROWS or size >= _CHUNK_CHARS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _encode_chunk(encoder: Encoder, records: list[Record]) -> tuple[Columns, Summary]:
    """Rows are numbered from the start of the chunk. Blank ones get no number, and bad ones keep theirs."""
    summary = Summary()
    rows: list[int] = []
    examples: list[Encoded] = []
    for place, value, _ in records:
        try:
            if isinstance(value, BadRow):
                raise value
            conversation = parse_row(parse_json(value) if isinstance(value, str) else value)
            if conversation is None:
                continue
            encoded = encoder.encode(conversation, summary)
            examples += encoded
            rows += [summary.counts["rows"]] * len(encoded)
        except BadRow as error:
            summary.counts["bad"] += 1
            if len(summary.problems) < SHOWN_BAD_ROWS:
                summary.problems.append(f"{place}: {error}".encode(errors="backslashreplace").decode())
        summary.counts["rows"] += 1
    summary.counts["examples"] = len(examples)
    return Columns.gather(rows, examples), summary


def check(summary: Summary, what: str, max_length: int, skip_bad_rows: bool) -> None:
    """Stops the run if the data has bad rows that were not waived, or nothing to learn."""
    rows, bad = summary.counts["rows"], summary.counts["bad"]
    if not rows:
        raise UserError(f"The {what} has no rows.")
    if bad and (bad == rows or not skip_bad_rows):
        advice = "\nFix them, or drop them with --skip_bad_rows." if bad < rows else ""
        found = f"{bad:,} bad row{'s' * (bad > 1)} out of {rows:,}"
        raise UserError(f"The {what} has {found}:\n{summary.list_problems()}{advice}")
    if not summary.counts["examples"]:
        raise UserError(
            f"No row of the {what} has an answer within its first {max_length:,} tokens, so there is nothing to learn. "
            "Raise --model_max_length (--max_seq_length)."
        )
