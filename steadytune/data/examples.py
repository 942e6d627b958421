"""Tokenized examples in an Arrow file, which `datasets.Dataset.from_file` opens too.

The examples of a long conversation begin alike, and that prefix is stored once. Such an example has only the rest of
its tokens in "input_ids" and "labels". Its "prefix" lists the blocks of tokens before them, which carry no loss, by
where each begins among the "input_ids" of the same record batch.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ..errors import RunError
from ..hashing import new_hash, new_short_hash
from .read.tokens import IGNORE_INDEX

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
        "prompt_length": pa.int32(),
        "rejected": pa.bool_(),
        "digest": pa.uint64(),
    }
)


class Example(NamedTuple):
    row: int
    input_ids: np.ndarray
    labels: np.ndarray


class Encoded(NamedTuple):
    """An example's tokens, the ranges of them that carry loss, and which piece of its document it is."""

    ids: Ids  # Those after `prefix`. Positions count from the start of the prefix.
    ranges: list[tuple[int, int]]
    piece: int = 0
    answer_start: int | None = None  # Where a conversation's last answer begins. It is not cached.
    rejected: bool = False  # Whether it is of a preference pair's rejected answer.
    prefix: Sequence[bytes] = ()  # Blocks of int32 tokens without loss.

    @property
    def length(self) -> int:
        return len(self.prefix) * _BLOCK_TOKENS + len(self.ids)

    def with_shared_prefix(self, blocks: dict[bytes, bytes]) -> "Encoded":
        """Return a copy with the tokens before the first loss moved into `prefix`, interned in `blocks`."""
        if self.ranges[0][0] < _BLOCK_TOKENS:
            return self
        ids, count = np.asarray(self.ids, np.int32), self.ranges[0][0] // _BLOCK_TOKENS
        own = map(np.ndarray.tobytes, ids[: count * _BLOCK_TOKENS].reshape(count, -1))
        prefix = [blocks.setdefault(block, block) for block in own]
        return self._replace(ids=ids[count * _BLOCK_TOKENS :].copy(), prefix=prefix)


def to_record_batch(examples: Iterable[tuple[int, Encoded]]) -> pa.RecordBatch:
    """Return examples, each with its row's number, as a batch of `SCHEMA` that has each prefix block once."""
    records, stored_tokens = [], 0
    block_starts: dict[bytes, int] = {}
    for row, example in examples:
        prefix_ids = np.frombuffer(b"".join(example.prefix), np.int32)
        ids = np.concatenate([prefix_ids, np.asarray(example.ids, np.int32)])
        labels = np.full_like(ids, IGNORE_INDEX)
        for first, last in example.ranges:
            labels[first:last] = ids[first:last]
        stored_prefix = [block_starts[block] for block in takewhile(block_starts.__contains__, example.prefix)]
        for number, block in enumerate(example.prefix[len(stored_prefix) :]):
            block_starts[block] = stored_tokens + number * _BLOCK_TOKENS
        shared = len(stored_prefix) * _BLOCK_TOKENS
        stored_tokens += len(ids) - shared
        records.append(
            {
                "row": row,
                "piece": example.piece,
                "input_ids": ids[shared:].copy(),  # A view would keep the prefix in memory.
                "labels": labels[shared:].copy(),
                "prefix": stored_prefix,
                "supervised": np.count_nonzero(labels != IGNORE_INDEX),
                "prompt_length": example.ranges[0][0] if example.ranges else len(ids),
                "rejected": example.rejected,
                "digest": _digest(ids, labels),
            }
        )
    return pa.RecordBatch.from_pylist(records, SCHEMA)


def _read_tokens(batch: pa.RecordBatch, index: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids and labels of an example, with its prefix. A damaged file gives wrong ones, and no error."""
    ids, labels, block_starts = (_list_at(batch[name], index) for name in ("input_ids", "labels", "prefix"))
    if not len(block_starts):
        return ids, labels
    positions = block_starts[:, None] + np.arange(_BLOCK_TOKENS)  # (blocks, _BLOCK_TOKENS)
    prefix = batch["input_ids"].values.to_numpy().take(positions, mode="clip").ravel()
    return np.concatenate([prefix, ids]), np.concatenate([np.full_like(prefix, IGNORE_INDEX), labels])


def _list_at(column: pa.ListArray, index: int) -> np.ndarray:
    """Return a view of `column[index]`. Arrow's own indexing aborts the process if the offsets are damaged."""
    start, stop = column.offsets.to_numpy()[index : index + 2]
    return column.values.to_numpy()[start:stop]


def _lengths(batch: pa.RecordBatch) -> np.ndarray:
    """Return the number of tokens in each example of `batch`, with its prefix."""
    return np.diff(batch["input_ids"].offsets) + np.diff(batch["prefix"].offsets) * _BLOCK_TOKENS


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
        self._batches = list(pa.ipc.open_stream(pa.memory_map(str(path))))
        sizes = [len(batch) for batch in self._batches]
        self._batch_numbers = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)[keep]
        self._index_in_batch = np.concatenate([np.arange(size, dtype=np.int32) for size in sizes])[keep]
        self._digests = self._column("digest")  # Of each example's tokens and labels.
        self.rows = self._column("row")
        self.lengths = np.concatenate([_lengths(batch) for batch in self._batches], dtype=np.int64)[keep]
        self.supervised = self._column("supervised")
        self.prompt_lengths = self._column("prompt_length")  # The tokens before the first that has loss.
        self.rejected = self._column("rejected")
        self.are_pairs = bool(self.rejected.any())  # Each of `groups` is then a preference pair.

    def _column(self, name: str) -> np.ndarray:
        return np.concatenate([batch[name] for batch in self._batches])[self._keep]

    def select(self, selection: Sequence[np.ndarray]) -> "Examples":
        """Return the file's examples at these arrays of indices, in file order."""
        return Examples(self._path, np.sort(np.concatenate(selection)))

    def unit_numbers(self) -> np.ndarray:
        """Return a number for each example, equal for those that a split must keep together: a row's, or one piece."""
        pieces = self._column("piece")
        return np.append(0, np.cumsum((np.diff(self.rows) != 0) | (np.diff(pieces) != 0)))

    @cached_property
    def groups(self) -> Groups:
        """Return the groups to shuffle: one for each row's examples, and for each copy of them by --data_weights."""
        indices = np.arange(len(self)) if isinstance(self._keep, slice) else self._keep
        copies = np.arange(len(self)) - np.searchsorted(indices, indices)
        return Groups(np.unique(self.unit_numbers() * (copies.max() + 1) + copies, return_inverse=True)[1])

    @property
    def item_count(self) -> int:
        """Return how many there are of what a batch counts: examples, or else preference pairs."""
        return int(self.groups.numbers.max()) + 1 if self.are_pairs else len(self)

    def tokens_among(self, tokens: Sequence[int]) -> list[int]:
        """Return those `tokens` that occur in the file, whether or not in the examples that are kept."""
        occurs = np.zeros(len(tokens), bool)
        for batch in self._batches:
            occurs |= np.isin(tokens, batch["input_ids"].values)
        return list(compress(tokens, occurs))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:
        """Return an example, in new int64 arrays. Raise `RunError` if it no longer matches its digest."""
        input_ids, labels = _read_tokens(self._batches[self._batch_numbers[index]], self._index_in_batch[index])
        if _digest(input_ids, labels) != int(self._digests[index]):
            raise RunError(f"The data cache {self._path} was damaged during the run. Run the command again to resume.")
        return Example(int(self.rows[index]), input_ids.astype(np.int64), labels.astype(np.int64))

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    @cached_property
    def fingerprint(self) -> str:
        """Return a hash of the examples' tokens and labels, in order, and of nothing else."""
        return new_hash(self._digests.tobytes()).hexdigest()
