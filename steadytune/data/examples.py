"""Tokenized examples in an Arrow file, which `datasets.Dataset.from_file` opens too.

The examples of a long conversation begin alike, and that prefix is stored once. Such an example has only the rest of
its tokens in "input_ids" and "labels". Its "prefix" lists the blocks of tokens before them, which carry no loss, by
where each begins among the "input_ids" of the same record batch.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ..errors import RunError
from ..hashing import new_hash, new_short_hash
from .read.tokens import IGNORED

Ids = list[int] | np.ndarray
Offsets = list[tuple[int, int]] | np.ndarray  # The characters of each token.

_BLOCK_TOKENS = 256
SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        "piece": pa.int32(),
        "input_ids": pa.list_(pa.int32()),
        "labels": pa.list_(pa.int32()),
        "prefix": pa.list_(pa.int32()),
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
    offsets: Offsets

    def of_tokens(self, start: int, stop: int) -> str:
        """The text from the end of the token before `start` to the end of the token before `stop`."""
        first, last = (self.offsets[index - 1][1] if index else 0 for index in (start, stop))
        return self.text[first:last]


class Encoded(NamedTuple):
    """An example's tokens, the ranges of them that carry loss, and which piece of its document it is."""

    ids: Ids  # Those after `prefix`. Positions count from the start of the prefix.
    ranges: list[tuple[int, int]]
    piece: int = 0
    answer_start: int | None = None  # Where its last answer begins, if not with its last range.
    source: SourceText | None = None  # Only from an encoder that was asked to keep it. It is not cached.
    prefix: Sequence[bytes] = ()  # Blocks of int32 tokens without loss.

    @property
    def length(self) -> int:
        return len(self.prefix) * _BLOCK_TOKENS + len(self.ids)

    def sharing(self, blocks: dict[bytes, bytes]) -> "Encoded":
        """Move the tokens before the first loss into `prefix`. Examples given the same `blocks` hold each once."""
        if self.ranges[0][0] < _BLOCK_TOKENS:
            return self
        ids, count = np.asarray(self.ids, np.int32), self.ranges[0][0] // _BLOCK_TOKENS
        own = map(np.ndarray.tobytes, ids[: count * _BLOCK_TOKENS].reshape(count, -1))
        prefix = [blocks.setdefault(block, block) for block in own]
        return self._replace(ids=ids[count * _BLOCK_TOKENS :].copy(), prefix=prefix)


class Columns(NamedTuple):
    """A run of examples, laid end to end.

    Example i is the blocks that begin at prefixes[prefix_offsets[i]:prefix_offsets[i + 1]], and then
    offsets[i]:offsets[i + 1].
    """

    rows: np.ndarray
    pieces: np.ndarray
    offsets: np.ndarray
    input_ids: np.ndarray
    labels: np.ndarray
    prefix_offsets: np.ndarray
    prefixes: np.ndarray
    supervised: np.ndarray
    answer_starts: np.ndarray
    digests: np.ndarray

    @classmethod
    def gather(cls, rows: list[int], examples: Sequence[Encoded]) -> "Columns":
        stored_ids, stored_labels, digests = bytearray(), bytearray(), []
        offsets, prefix_offsets = [0], [0]
        prefixes: list[int] = []
        places: dict[bytes, int] = {}  # Where each stored block begins.
        for example in examples:
            ids = np.asarray(example.ids, np.int32)
            if example.prefix:
                ids = np.concatenate([np.frombuffer(b"".join(example.prefix), np.int32), ids])
            labels = np.full_like(ids, IGNORED)
            for first, last in example.ranges:
                labels[first:last] = ids[first:last]
            digests.append(_digest(ids, labels))
            known = [places[block] for block in takewhile(places.__contains__, example.prefix)]
            for number, block in enumerate(example.prefix[len(known) :]):
                places[block] = offsets[-1] + number * _BLOCK_TOKENS
            shared = len(known) * _BLOCK_TOKENS
            stored_ids += ids[shared:].tobytes()
            stored_labels += labels[shared:].tobytes()
            offsets.append(offsets[-1] + len(ids) - shared)
            prefixes += known
            prefix_offsets.append(len(prefixes))
        all_labels = np.frombuffer(stored_labels, np.int32)
        return cls(
            rows=np.array(rows, np.int64),
            pieces=np.array([example.piece for example in examples], np.int32),
            offsets=np.array(offsets, np.int32),
            input_ids=np.frombuffer(stored_ids, np.int32),
            labels=all_labels,
            prefix_offsets=np.array(prefix_offsets, np.int32),
            prefixes=np.array(prefixes, np.int32),
            supervised=np.diff(np.append(0, np.cumsum(all_labels != IGNORED))[offsets]),
            answer_starts=np.array([example.answer_start or example.ranges[-1][0] for example in examples], np.int32),
            digests=np.array(digests, np.uint64),
        )

    @classmethod
    def from_arrow(cls, batch: pa.RecordBatch) -> "Columns":
        rows, pieces, ids, labels, prefixes, *others = batch.columns
        arrays = (rows, pieces, ids.offsets, ids.values, labels.values, prefixes.offsets, prefixes.values, *others)
        return cls(*(_to_numpy(array) for array in arrays))

    def to_arrow(self) -> pa.RecordBatch:
        rows, pieces, offsets, ids, labels, prefix_offsets, prefixes, *others = map(_to_arrow, self)
        lists = [
            pa.ListArray.from_arrays(*pair) for pair in ((offsets, ids), (offsets, labels), (prefix_offsets, prefixes))
        ]
        return pa.RecordBatch.from_arrays([rows, pieces, *lists, *others], schema=SCHEMA)

    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets) + np.diff(self.prefix_offsets) * _BLOCK_TOKENS

    def tokens(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids and labels of an example, with its prefix. A damaged file gives wrong ones, and no error."""
        own = slice(*self.offsets[index : index + 2])
        ids, labels = self.input_ids[own], self.labels[own]
        starts = self.prefixes[slice(*self.prefix_offsets[index : index + 2])]
        if not len(starts):
            return ids, labels
        prefix = self.input_ids.take(starts[:, None] + np.arange(_BLOCK_TOKENS), mode="clip").ravel()
        return np.concatenate([prefix, ids]), np.concatenate([np.full_like(prefix, IGNORED), labels])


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
        self._index_in_batch = self._column(lambda batch: np.arange(len(batch.rows), dtype=np.int32))
        self._digests = self._column(lambda batch: batch.digests)  # Of each example's tokens and labels.
        self.rows = self._column(lambda batch: batch.rows)
        self.lengths = self._column(Columns.lengths).astype(np.int64)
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
        input_ids, labels = self._batches[self._batch[index]].tokens(self._index_in_batch[index])
        if _digest(input_ids, labels) != int(self._digests[index]):
            raise RunError(f"The data cache {self._path} was damaged during the run. Run the command again to resume.")
        return Example(int(self.rows[index]), input_ids.astype(np.int64), labels.astype(np.int64))

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    @cached_property
    def fingerprint(self) -> str:
        """Depends on the tokens and labels, in order, and on nothing else."""
        return new_hash(self._digests.tobytes()).hexdigest()
