"""Tokenized examples in an Arrow file, which `datasets.Dataset.from_file` opens too."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ..errors import RunError
from ..hashing import new_hash, new_short_hash
from .read.tokens import IGNORED

SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        "piece": pa.int32(),
        "input_ids": pa.list_(pa.int32()),
        "labels": pa.list_(pa.int32()),
        "supervised": pa.int64(),
        "answer_start": pa.int32(),
        "digest": pa.uint64(),
    }
)


class Example(NamedTuple):
    row: int
    input_ids: np.ndarray
    labels: np.ndarray


class SourceText(NamedTuple):
    """The text that an example's tokens were made from. Decoding them gives it back only if the tokenizer is exact."""

    text: str
    offsets: list[tuple[int, int]]  # The characters of each token.

    def of_tokens(self, start: int, stop: int) -> str:
        """The text from the end of the token before `start` to the end of the token before `stop`."""
        first, last = (self.offsets[index - 1][1] if index else 0 for index in (start, stop))
        return self.text[first:last]


class Encoded(NamedTuple):
    """An example's tokens, the ranges of them that carry loss, and which piece of its document it is."""

    ids: list[int]
    ranges: list[tuple[int, int]]
    piece: int = 0
    answer_start: int | None = None  # Where its last answer begins, if not with its last range.
    source: SourceText | None = None  # Only from an encoder that was asked to keep it. It is not cached.


class Columns(NamedTuple):
    """A run of examples, laid end to end. Example i is offsets[i]:offsets[i + 1]."""

    rows: np.ndarray
    pieces: np.ndarray
    offsets: np.ndarray
    input_ids: np.ndarray
    labels: np.ndarray
    supervised: np.ndarray
    answer_starts: np.ndarray
    digests: np.ndarray

    @classmethod
    def gather(cls, rows: list[int], examples: Sequence[Encoded]) -> "Columns":
        offsets = np.cumsum([0, *(len(example.ids) for example in examples)], dtype=np.int32)
        input_ids = np.fromiter(chain.from_iterable(example.ids for example in examples), np.int32, offsets[-1])
        labels = np.full_like(input_ids, IGNORED)
        digests = []
        for start, (ids, ranges, *_) in zip(offsets.tolist(), examples, strict=False):
            own_ids, own_labels = input_ids[start : start + len(ids)], labels[start : start + len(ids)]
            for first, last in ranges:
                own_labels[first:last] = own_ids[first:last]
            digests.append(_digest(own_ids, own_labels))
        supervised = np.diff(np.append(0, np.cumsum(labels != IGNORED))[offsets])
        pieces = np.array([example.piece for example in examples], np.int32)
        starts = np.array([example.answer_start or example.ranges[-1][0] for example in examples], np.int32)
        row_numbers = np.array(rows, np.int64)
        return cls(row_numbers, pieces, offsets, input_ids, labels, supervised, starts, np.array(digests, np.uint64))

    @classmethod
    def from_arrow(cls, batch: pa.RecordBatch) -> "Columns":
        rows, pieces, ids, labels, *others = batch.columns
        arrays = (rows, pieces, ids.offsets, ids.values, labels.values, *others)
        return cls(*(_to_numpy(array) for array in arrays))

    def to_arrow(self) -> pa.RecordBatch:
        rows, pieces, offsets, ids, labels, *others = map(_to_arrow, self)
        lists = [pa.ListArray.from_arrays(offsets, values) for values in (ids, labels)]
        return pa.RecordBatch.from_arrays([rows, pieces, *lists, *others], schema=SCHEMA)


def _to_numpy(array: pa.Array) -> np.ndarray:
    """View an array of integers. Arrow's own conversions, in both directions, would import pandas, which is slow."""
    dtype = np.dtype(str(array.type))
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def _to_arrow(array: np.ndarray) -> pa.Array:
    return pa.Array.from_buffers(pa.from_numpy_dtype(array.dtype), len(array), [None, pa.py_buffer(array)])


def _digest(input_ids: np.ndarray, labels: np.ndarray) -> int:
    return new_short_hash(input_ids.tobytes() + labels.tobytes()).intdigest()


@dataclass(frozen=True, eq=False)
class Groups:
    """Examples that have the same number are shuffled as one. The numbers count from 0, without gaps."""

    numbers: np.ndarray


class Examples:
    """The examples of a file, or those that `keep` indexes. Tokens stay on disk, shared by every process."""

    def __init__(self, path: Path, keep: np.ndarray | slice = slice(None)) -> None:
        self._path, self._keep = path, keep
        self._batches = [Columns.from_arrow(batch) for batch in pa.ipc.open_stream(pa.memory_map(str(path)))]
        sizes = [len(batch.rows) for batch in self._batches]
        self._batch = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)[keep]
        self._start = self._column(lambda batch: batch.offsets[:-1])
        self.digests = self._column(lambda batch: batch.digests)  # Of each example's tokens and labels.
        self.rows = self._column(lambda batch: batch.rows)
        self.lengths = self._column(lambda batch: np.diff(batch.offsets)).astype(np.int64)
        self.supervised = self._column(lambda batch: batch.supervised)
        # The tokens before this position are the prompt that a server sends for the example's last answer.
        self.answer_starts = self._column(lambda batch: batch.answer_starts)

    def _column(self, of_batch: Callable[[Columns], np.ndarray]) -> np.ndarray:
        return np.concatenate([of_batch(batch) for batch in self._batches])[self._keep]

    def units(self) -> np.ndarray:
        """Numbers what a split or a sample must keep together: a row's examples, which share text, or one piece."""
        pieces = self._column(lambda batch: batch.pieces)
        return np.append(0, np.cumsum((np.diff(self.rows) != 0) | (np.diff(pieces) != 0)))

    @cached_property
    def groups(self) -> Groups:
        """A group for each row's examples, and another for each further copy that --data_weights makes of them."""
        indices = np.arange(len(self)) if isinstance(self._keep, slice) else self._keep
        copies = np.arange(len(self)) - np.searchsorted(indices, indices)
        return Groups(np.unique(self.units() * (copies.max() + 1) + copies, return_inverse=True)[1])

    def tokens_among(self, tokens: Sequence[int]) -> list[int]:
        """Those `tokens` that occur in the file, whether or not in the examples that are kept."""
        occurs = np.zeros(len(tokens), bool)
        for batch in self._batches:
            counts = np.bincount(batch.input_ids, minlength=max(tokens, default=0) + 1)
            occurs |= counts[list(tokens)] > 0
        return list(compress(tokens, occurs))

    def __reduce__(self) -> tuple[type["Examples"], tuple[Path, np.ndarray | slice]]:
        return Examples, (self._path, self._keep)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:
        """Ids and labels are fresh int64 arrays."""
        batch, start = self._batches[self._batch[index]], self._start[index]
        tokens = slice(start, start + self.lengths[index])
        input_ids, labels = batch.input_ids[tokens], batch.labels[tokens]
        if _digest(input_ids, labels) != int(self.digests[index]):
            raise RunError(f"The data cache {self._path} was damaged during the run. Run the command again to resume.")
        return Example(int(self.rows[index]), input_ids.astype(np.int64), labels.astype(np.int64))

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    @cached_property
    def fingerprint(self) -> str:
        """Depends on the tokens and labels, in order, and on nothing else."""
        return new_hash(self.digests.tobytes()).hexdigest()
