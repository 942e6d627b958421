"""Reads, checks and tokenizes every row into an Arrow file."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import pyarrow as pa

from .examples import SCHEMA, Columns, Encoded, SourceText
from .labels.encode import Encoder
from .labels.token_labels import TooLongError
from .read.names import ReadOptions, RowNotes
from .read.records import BadRow, Document, Record, parse_json
from .read.shapes import parse_row
from .read.sources import Source
from .summary import Summary
from .workers import map_in_order

logger = logging.getLogger(__name__)

_CHUNK_ROWS = 1_000
_CHUNK_CHARS = 1_000_000
_PROGRESS_SECONDS = 15


def build(
    sources: Sequence[Source], options: ReadOptions, encoder: Encoder, path: Path, workers: int | None
) -> Summary:
    total, reported = Summary(), time.monotonic()
    chunks = _chunks((number, record) for number, source in enumerate(sources) for record in source.records(options))
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, SCHEMA) as writer:
        for columns, summary in map_in_order(partial(_encode_chunk, options, encoder), chunks, workers):
            if len(columns.rows):
                writer.write_batch(columns._replace(rows=columns.rows + total.counts["rows"]).to_arrow())
            total.add(summary)
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                reported = time.monotonic()
                logger.info("Tokenized %s rows so far.", f"{total.counts['rows']:,}")
    return total


def source_texts(sources: Sequence[Source], options: ReadOptions, encoder: Encoder) -> Iterator[tuple[int, SourceText]]:
    """Tokenize the rows again, and yield each one's number and the text of its last example, if it has a text."""
    summary = Summary()
    records = (record for source in sources for record in source.records(options))
    row = 0
    for record in records:
        try:
            examples = _encode_row(record, options, encoder, summary)
        except BadRow:
            examples = []
        if examples and examples[-1].source:
            yield row, examples[-1].source
        row += examples is not None  # As in `_encode_chunk`.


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


def _encode_chunk(options: ReadOptions, encoder: Encoder, records: list[tuple[int, Record]]) -> tuple[Columns, Summary]:
    """Rows are numbered from the start of the chunk. Blank ones get no number, and bad ones keep theirs."""
    summary = Summary()
    rows: list[int] = []
    examples: list[Encoded] = []
    for source, record in records:
        try:
            encoded = _encode_row(record, options, encoder, summary)
        except BadRow as error:
            summary.note_bad_row(source, record.place, error)
            summary.counts["too_long"] += isinstance(error, TooLongError)
            encoded = []
        if encoded is None:
            continue
        examples += encoded
        rows += [summary.counts["rows"]] * len(encoded)
        summary.counts["rows"] += 1
        summary.rows_by_source[str(source)] += 1
    summary.counts["examples"] = len(examples)
    return Columns.gather(rows, examples), summary


def _encode_row(record: Record, options: ReadOptions, encoder: Encoder, summary: Summary) -> list[Encoded] | None:
    """None for a blank row."""
    value = record.value
    if isinstance(value, BadRow):
        raise value
    if isinstance(value, Document):
        return encoder.encode(value, summary)
    notes = RowNotes()
    contents = parse_row(parse_json(value) if isinstance(value, str) else value, options, notes)
    if contents is None:
        return None
    if not contents:
        summary.counts["rejected"] += 1
    examples = [example for content in contents for example in encoder.encode(content, summary)]
    summary.note_row(notes)
    return examples
