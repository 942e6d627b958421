"""Reads, checks and tokenizes every row into an Arrow file."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pyarrow as pa

from .examples import SCHEMA, Columns
from .labels.encode import Encoded, Encoder, Tally
from .read.records import BadRow, Record, parse_json
from .read.shapes import parse_row
from .read.sources import Source
from .workers import map_in_order

logger = logging.getLogger(__name__)

SHOWN_BAD_ROWS = 20
_CHUNK_ROWS = 1_000
_CHUNK_CHARS = 1_000_000
_PROGRESS_SECONDS = 15


@dataclass
class Summary(Tally):
    """A tally with the first bad rows: the source's number, as a cached file may have moved, and "place: cause"."""

    problems: list[tuple[int, str]] = field(default_factory=list)


def build(sources: Sequence[Source], encoder: Encoder, path: Path, workers: int | None) -> Summary:
    total, reported = Summary(), time.monotonic()
    chunks = _chunks((number, record) for number, source in enumerate(sources) for record in source.records())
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


def _chunks(records: Iterable[tuple[int, Record]]) -> Iterator[list[tuple[int, Record]]]:
    chunk: list[tuple[int, Record]] = []
    size = 0
    for source, record in records:
        chunk.append((source, record))
        size += record.size
        if len(chunk) == _CHUNK_ROWS or size >= _CHUNK_CHARS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _encode_chunk(encoder: Encoder, records: list[tuple[int, Record]]) -> tuple[Columns, Summary]:
    """Rows are numbered from the start of the chunk. Blank ones get no number, and bad ones keep theirs."""
    summary = Summary()
    rows: list[int] = []
    examples: list[Encoded] = []
    for source, (place, value, _) in records:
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
                summary.problems.append((source, f"{place}: {error}".encode(errors="backslashreplace").decode()))
        summary.counts["rows"] += 1
    summary.counts["examples"] = len(examples)
    return Columns.gather(rows, examples), summary
