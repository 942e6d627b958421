"""Reads, checks and tokenizes every row into an Arrow file, in worker processes if there is enough work for them."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..errors import RunError
from .examples import SCHEMA, Encoded, to_record_batch
from .labels.encode import Encoder
from .labels.token_labels import TooLongError
from .read.names import ReadOptions, RowNotes
from .read.records import BadRow, Document, Record, parse_json
from .read.shapes import parse_row
from .read.sources import Source
from .summary import Summary

logger = logging.getLogger(__name__)

_CHUNK_ROWS = 1_000
_CHUNK_CHARS = 1_000_000
_PROGRESS_SECONDS = 15
_FEWEST_ITEMS_TO_FORK = 4

_Chunk = list[tuple[int, Record]]  # Rows, each with the number of its source.
_worker_function: Callable[[Any], Any]


def encode_to_file(
    sources: Sequence[Source], options: ReadOptions, encoder: Encoder, path: Path, workers: int | None
) -> Summary:
    """Tokenize every row of `sources` into the Arrow file `path`, and return the summary of what was read."""
    total, reported = Summary(), time.monotonic()
    chunks = _chunks(_records(sources, options))
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, SCHEMA) as writer:
        for batch, summary in map_in_order(partial(_encode_chunk, options, encoder), chunks, workers):
            if len(batch):
                rows = batch["row"].to_numpy() + total.counts["rows"]
                writer.write_batch(batch.set_column(0, "row", pa.array(rows)))
            total.add(summary)
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                reported = time.monotonic()
                logger.info("Tokenized %s rows so far.", f"{total.counts['rows']:,}")
    return total


def _records(sources: Sequence[Source], options: ReadOptions) -> Iterator[tuple[int, Record]]:
    """Yield each row of the sources, with the number of its source."""
    return ((number, record) for number, source in enumerate(sources) for record in source.records(options))


def _chunks(records: Iterable[tuple[int, Record]]) -> Iterator[_Chunk]:
    """Group the records into lists of a bounded number of rows and characters."""
    chunk: _Chunk = []
    size = 0
    for source, record in records:
        chunk.append((source, record))
        size += record.size
        if len(chunk) == _CHUNK_ROWS or size >= _CHUNK_CHARS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _encode_chunk(options: ReadOptions, encoder: Encoder, records: _Chunk) -> tuple[pa.RecordBatch, Summary]:
    """Return the examples of `records` as an Arrow batch whose rows count from 0, and their summary."""
    summary = Summary()
    rows = _encode_rows(records, options, encoder, summary)
    return to_record_batch((row, example) for row, examples in rows for example in examples), summary


def _encode_rows(
    records: Iterable[tuple[int, Record]], options: ReadOptions, encoder: Encoder, summary: Summary
) -> Iterator[tuple[int, list[Encoded]]]:
    """Yield each row's number and examples, and fill in `summary`. Bad rows are numbered too, but not blank ones."""
    for source, record in records:
        try:
            examples = _encode_row(record, options, encoder, summary)
        except BadRow as error:
            summary.note_bad_row(source, record.place, error)
            summary.counts["too_long"] += isinstance(error, TooLongError)
            examples = []
        if examples is not None:
            yield summary.counts["rows"], examples
            summary.counts["rows"] += 1
            summary.counts["examples"] += len(examples)
            summary.rows_by_source[str(source)] += 1


def _encode_row(record: Record, options: ReadOptions, encoder: Encoder, summary: Summary) -> list[Encoded] | None:
    """Parse one row and return its examples, or None if it is blank."""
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


def map_in_order(function: Callable[[Any], Any], items: Iterable[Any], max_workers: int | None) -> Iterator[Any]:
    """Yield `function` of each item in order, from forked workers if there are enough items and cores.

    It reads only a little ahead of the results, so that memory does not grow with the data.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = min(max_workers or cores, cores)
    items = iter(items)
    first = list(islice(items, max(workers, _FEWEST_ITEMS_TO_FORK)))
    can_fork = "fork" in multiprocessing.get_all_start_methods() and not multiprocessing.current_process().daemon
    if workers == 1 or len(first) < _FEWEST_ITEMS_TO_FORK or not can_fork:
        yield from map(function, chain(first, items))
        return
    # Forked workers inherit the tokenizer. Spawned ones would import torch and run the user's script again.
    # They touch no device and no process group.
    workers = min(workers, len(first))
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (function,))
    pending: deque[Future[Any]] = deque()
    try:
        for item in chain(first, items):
            pending.append(pool.submit(_call_worker_function, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise RunError(
            "A tokenizing process was killed. If memory ran out, lower --preprocessing_num_workers."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(function: Callable[[Any], Any]) -> None:
    """Set up a worker process to run `function`, to leave Ctrl-C to its parent, and to exit with it."""
    global _worker_function
    _worker_function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Wait for the parent to die, and then exit. An orphaned worker would hold the cache's lock for ever."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _call_worker_function(item: Any) -> Any:
    return _worker_function(item)
