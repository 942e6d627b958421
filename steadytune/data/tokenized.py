"""Tokenizes a list of sources into the cache, in worker processes, and stops the run if their rows are unusable."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..config import Config
from ..errors import RefusedData, RunError, UserError
from ..hashing import hash_json, hash_of_package
from .cache import cache_root, cached
from .examples import SCHEMA, Encoded, Examples, to_record_batch
from .labels.encode import Encoder, Labelling
from .labels.pairs import encode_pair
from .labels.questions import Question, QuestionFinder
from .labels.templates import Template
from .labels.token_labels import TooLongError
from .read.files import File, file_stamp
from .read.names import ReadOptions, RowNotes
from .read.pairs import Pair, parse_pair
from .read.records import BadRow, Document, Record, parse_json
from .read.shapes import Content, Conversation, parse_row
from .read.sources import Group, Source
from .selection import Selection
from .summary import Summary

logger = logging.getLogger(__name__)

_CHUNK_ROWS = 1_000
_CHUNK_CHARS = 1_000_000
_PROGRESS_SECONDS = 15
_FEWEST_ITEMS_TO_FORK = 4

_Chunk = list[tuple[int, Record]]  # Rows, each with the number of its source.
_worker_function: Callable[[Any], Any]


class Tokenized(NamedTuple):
    summary: Summary
    examples: Examples
    everything: Selection  # One array for each group.
    source_digests: list[str]


@dataclass(frozen=True)
class Loader:
    config: Config
    tokenizer: Any
    options: ReadOptions
    labelling: Labelling

    def load(self, groups: Sequence[Group], purpose: str) -> Tokenized:
        """Tokenize the groups, or find them in the cache. Raise `RefusedData` if their rows cannot be used."""
        sources = [source for group in groups for source in group.sources]
        versions = list(map(_version, sources))
        digests = [digest for _, digest in versions]
        try:
            path, summary = self._tokenize(sources, versions)
            for_chats, for_instructions = self.labelling.templates
            if summary.chats and summary.counts["instruction"] and for_chats != for_instructions:
                return self.with_template(for_chats).load(groups, purpose)
            # Bad rows are cached too, so that neither the other ranks nor a rerun with --skip_bad_rows tokenize again.
            _check_rows(summary, sources, f"{purpose} data", self.labelling, self.config.skip_bad_rows)
        except UserError as error:
            refusal = RefusedData(str(error))
            refusal.training_sources = digests if purpose == "training" else None
            raise refusal from None
        examples = Examples(path)
        return Tokenized(summary, examples, _indices_by_group(examples, groups, summary), digests)

    def questions(self, groups: Sequence[Group], rows: Set[int]) -> Iterator[tuple[int, Question]]:
        """Read these `rows` again, and yield each supervised answer of a conversation with its row's number."""
        finder = QuestionFinder(self.tokenizer, self.labelling)
        records = _records([source for group in groups for source in group.sources], self.options)
        row, last = 0, max(rows)
        for _, record in records:
            try:
                contents = _read_row(record, self.options, RowNotes())
            except BadRow:
                contents = []
            if contents is None:
                continue
            for content in contents if row in rows else ():
                if isinstance(content, Conversation):
                    yield from ((row, question) for question in finder.questions(content))
            if row == last:
                return
            row += 1

    def with_template(self, template: Template) -> "Loader":
        """Return a loader that uses this template for every kind of row."""
        return replace(self, labelling=replace(self.labelling, templates=(template, template)))

    def _tokenize(self, sources: Sequence[Source], versions: Sequence[tuple[object, str]]) -> tuple[Path, Summary]:
        """Return the cache's file of examples for these sources and its summary, tokenizing them on a cache miss."""
        config, tokenizer = self.config, self.tokenizer

        def tokenize_into(path: Path) -> Summary:
            encoder = Encoder(tokenizer, self.labelling)
            summary = encode_to_file(sources, self.options, encoder, path, config.preprocessing_num_workers)
            # Otherwise the tokens of the new content would be stored under the key of the old.
            for source, version in zip(sources, versions, strict=True):
                if _version(source) != version:
                    raise UserError(f"{source.name} changed while it was read. Run again once it is complete.")
            return summary

        digests = [digest for _, digest in versions]
        settings = repr([tokenizer.special_tokens_map, self.labelling, self.options])
        # The package's hash keeps any version from reading labels that another made.
        key = hash_json([hash_of_package(), tokenizer.backend_tokenizer.to_str(), settings, digests])
        return cached(cache_root(config.cache_dir) / key, tokenize_into, config.overwrite_cache)


def _version(source: Source) -> tuple[object, str]:
    """Return the source's file stamp, if it is a file, and its digest. They change if it is written to."""
    return file_stamp(source.path) if isinstance(source, File) else None, source.digest()


def _indices_by_group(examples: Examples, groups: Sequence[Group], summary: Summary) -> Selection:
    source_ends = np.cumsum([len(group.sources) for group in groups])
    rows_before_source = np.cumsum([0, *(summary.rows_by_source[str(number)] for number in range(source_ends[-1]))])
    example_ends = np.searchsorted(examples.rows, rows_before_source[source_ends])
    return np.split(np.arange(len(examples)), example_ends[:-1])


def _check_rows(summary: Summary, sources: Sequence[Source], what: str, labelling: Labelling, skip_bad: bool) -> None:
    """Raise `UserError` for unclear rows, bad rows that are not skipped, or nothing to learn. Warn of what is lost."""
    counts, limit = summary.counts, labelling.max_length
    if not counts["rows"]:
        more = ", ..." if len(sources) > 3 else ""
        raise UserError(f"The {what} ({', '.join(source.name for source in sources[:3])}{more}) has no rows.")
    if summary.unclear:
        causes = (f"\n  {sources[source].name}, {place}: {cause}" for cause, (source, place) in summary.unclear.items())
        rows = f"{pluralize(counts['unclear'], 'row')} out of {counts['rows']:,}"
        raise UserError(f"The {what} has {rows} whose meaning is not clear. The first of each kind:{''.join(causes)}")
    if bad := counts["bad"]:
        report = f"The {what} has {pluralize(bad, 'bad row')} out of {counts['rows']:,}:"
        report += "".join(f"\n  {sources[source].name}, {text}" for source, text in summary.problems)
        if bad > len(summary.problems):
            report += f"\n  ... and {bad - len(summary.problems):,} more"
        if counts["too_long"]:
            report += (
                f"\nThe model's context of {labelling.context:,} tokens is too short for "
                f"{pluralize(counts['too_long'], 'row')}. --model_max_length {labelling.context} cuts rows to it, "
                "and a larger value turns on RoPE scaling."
            )
        if bad == counts["rows"] and not counts["too_long"]:
            raise UserError(report)
        if bad == counts["rows"]:
            raise UserError(f"{report}\n--skip_bad_rows would drop them and leave no row.")
        if not skip_bad:
            raise UserError(f"{report}\nFix them, or drop them with --skip_bad_rows.")
        logger.warning("%s\nThey are skipped.", report)
    if not counts["examples"] and not counts["nothing_to_learn"]:
        raise UserError(f"Every usable row of the {what} is rejected, or has only masked answers.")
    if not counts["examples"]:
        raise UserError(
            f"No row of the {what} has an answer within its first {limit:,} tokens, so there is nothing to learn. "
            "Raise --model_max_length (--max_seq_length)."
        )
    if counts["tokens_lost"]:
        remedy = "An answer that is cut has no end token. A new run cuts only if given --model_max_length."
        if counts["text"] and not labelling.block_size:
            remedy = f"Cut plain text into pieces with --block_size {limit}, or raise --model_max_length."
        rows = pluralize(counts["truncated"] + counts["nothing_to_learn"], "row")
        logger.warning(f"The {what} loses {summary.lost_tokens}, in {rows}, to the max length of {limit:,}. {remedy}")


def pluralize(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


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


def _read_row(record: Record, options: ReadOptions, notes: RowNotes) -> Sequence[Content | Pair] | None:
    """Parse one row and return what it holds, or None if it is blank."""
    value = record.value
    if isinstance(value, BadRow):
        raise value
    if isinstance(value, Document):
        if options.preferences:
            raise BadRow("--objective dpo needs a prompt and two answers, and this is plain text")
        return [value]
    parse = parse_pair if options.preferences else parse_row
    return parse(parse_json(value) if isinstance(value, str) else value, options, notes)


def _encode_row(record: Record, options: ReadOptions, encoder: Encoder, summary: Summary) -> list[Encoded] | None:
    """Parse one row and return its examples, or None if it is blank."""
    notes = RowNotes()
    contents = _read_row(record, options, notes)
    if contents is None:
        return None
    if not contents:
        summary.counts["rejected"] += 1
    examples = []
    for content in contents:
        if isinstance(content, Pair):
            examples += encode_pair(content, encoder, summary)
        else:
            examples += encoder.encode(content, summary)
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
