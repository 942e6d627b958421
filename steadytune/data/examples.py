"""Tokenized examples in an Arrow file, which `datasets.Dataset.from_file` opens too."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

IGNORED = -100
SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        "input_ids": pa.list_(pa.int32()),
        "labels": pa.list_(pa.int32()),
        "supervised": pa.int64(),
        "digest": pa.uint64(),
    }
)


class Example(NamedTuple):
    row: int
    input_ids: np.ndarray
    labels: np.ndarray


class Columns(NamedTuple):
    """A run of examples, laid end to end. Example i is offsets[i]:offsets[i + 1]."""

    rows: np.ndarray
    offsets: np.ndarray
    input_ids: np.ndarray
    labels: np.ndarray
    supervised: np.ndarray
    digests: np.ndarray

    @classmethod
    def gather(cls, rows: list[int], examples: Sequence[tuple[list[int], list[tuple[int, int]]]]) -> "Columns":
        offsets = np.cumsum([0, *(len(ids) for ids, _ in examples)], dtype=np.int32)
        input_ids = np.fromiter(chain.from_iterable(ids for ids, _ in examples), np.int32, offsets[-1])
        labels = np.full_like(input_ids, IGNORED)
        digests = []
        for start, (ids, ranges) in zip(offsets.tolist(), examples, strict=False):
            own_ids, own_labels = input_ids[start : start + len(ids)], labels[start : start + len(ids)]
            for first, last in ranges:
                own_labels[first:last] = own_ids[first:last]
            digests.append(xxhash.xxh3_64_intdigest(own_ids.tobytes() + own_labels.tobytes()))
        supervised = np.diff(np.append(0, np.cumsum(labels != IGNORED))[offsets])
        return cls(np.array(rows, np.int64), offsets, input_ids, labels, supervised, np.array(digests, np.uint64))

    @classmethod
    def from_arrow(cls, batch: pa.RecordBatch) -> "Columns":
        rows, ids, labels, supervised, digests = batch.columns
        return cls(*(array.to_numpy() for array in (rows, ids.offsets, ids.values, labels.values, supervised, digests)))

    def to_arrow(self) -> pa.RecordBatch:
        lists = [pa.ListArray.from_arrays(self.offsets, values) for values in (self.input_ids, self.labels)]
        return pa.record_batch([self.rows, *lists, self.supervised, self.digests], schema=SCHEMA)


class Examples:
    """The examples of a file, or those that `keep` selects. Tokens stay on disk, shared by every process."""

    def __init__(self, path: Path, keep: np.ndarray | slice = slice(None)) -> None:
        self._path, self._keep = path, keep
        self._batches = [Columns.from_arrow(batch) for batch in pa.ipc.open_stream(pa.memory_map(str(path)))]
        sizes = [len(batch.rows) for batch in self._batches]
        self._batch = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)[keep]
        self._start = np.concatenate([batch.offsets[:-1] for batch in self._batches])[keep]
        self.rows: np.ndarray = np.concatenate([batch.rows for batch in self._batches])[keep]
        self.lengths: np.ndarray = np.concatenate([np.diff(batch.offsets) for batch in self._batches], dtype=np.int64)[
            keep
        ]
        self.supervised: np.ndarray = np.concatenate([batch.supervised for batch in self._batches])[keep]

    def __reduce__(self) -> tuple[type["Examples"], tuple[Path, np.ndarray | slice]]:
        return Examples, (self._path, self._keep)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:
        """Ids and labels are fresh int64 arrays."""
        batch, start = self._batches[self._batch[index]], self._start[index]
        tokens = slice(start, start + self.lengths[index])
        return Example(
            int(self.rows[index]), batch.input_ids[tokens].astype(np.int64), batch.labels[tokens].astype(np.int64)
        )

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    @cached_property
    def fingerprint(self) -> str:
        """Depends on the tokens and labels, in order, and on nothing else."""
        digests = np.concatenate([batch.digests for batch in self._batches])[self._keep]
        return xxhash.xxh3_128_hexdigest(digests.tobytes())
