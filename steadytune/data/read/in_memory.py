"""Rows that are Python objects: a `datasets.Dataset`, or a list of dicts. Arrow's batches are read here too."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ...errors import UserError, one_line
from ...hashing import new_hash
from .names import ReadOptions
from .records import MAX_ROW_CHARS, TOO_DEEP, TOO_LONG, BadRow, Record, row_place

BATCH_ROWS = 256


@dataclass(frozen=True)
class DatasetRows:
    name: str
    dataset: Any

    def __str__(self) -> str:
        return self.name

    def digest(self) -> str:
        """Of the rows themselves. A selection shares its parent's files, and its fingerprint may be random."""
        digest = new_hash()
        for table in self._tables():
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write_table(table.combine_chunks())
            digest.update(sink.getvalue())
        return digest.hexdigest()

    def records(self, options: ReadOptions) -> Iterator[Record]:
        return read_batches(self._tables())

    def _tables(self) -> Iterator[pa.Table]:
        shown = self.dataset.format
        columns = None if shown["output_all_columns"] else shown["columns"]
        return self.dataset.with_format("arrow", columns=columns).iter(BATCH_ROWS)


@dataclass(frozen=True)
class ListedRows:
    """Each row is read as its JSON text, so it means what it would mean in a file and is never changed."""

    name: str
    rows: Sequence[Any]

    def __str__(self) -> str:
        return self.name

    def digest(self) -> str:
        digest = new_hash()
        for row in self.rows:
            digest.update(f"{_as_json(row)}\n".encode(errors="surrogatepass"))
        return digest.hexdigest()

    def records(self, options: ReadOptions) -> Iterator[Record]:
        for number, row in enumerate(self.rows):
            value = _as_json(row)
            yield Record(row_place(number), value, len(str(value)))


def given_rows(rows: Any, name: str) -> DatasetRows | ListedRows:
    if isinstance(rows, list | tuple):
        return ListedRows(name, rows)
    import datasets

    if not isinstance(rows, datasets.Dataset):
        hint = (
            f" Pass one of its splits: {', '.join(map(str, rows))}." if isinstance(rows, datasets.DatasetDict) else ""
        )
        raise UserError(f"Give {name} as a datasets.Dataset or a list of dicts, not as {type(rows).__name__}.{hint}")
    if rows.format["type"] == "custom":
        # A transform may be random, so it runs once, for both the cache's key and the tokens.
        return ListedRows(name, list(rows))
    return DatasetRows(name, rows)


def _as_json(row: Any) -> str | BadRow:
    try:
        text = json.dumps(row, ensure_ascii=False, default=_as_json_value)
    except RecursionError:
        return BadRow(TOO_DEEP)
    except (TypeError, ValueError) as error:
        return BadRow(f"the row cannot be written as JSON: {one_line(error)}")
    return text if len(text) <= MAX_ROW_CHARS else BadRow(TOO_LONG)


def _as_json_value(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and numbers.
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    # A date or an image does no harm in a field that is not used, and as an object it cannot pass for text.
    return {"python_type": type(value).__name__}


def read_batches(batches: Iterable[Any]) -> Iterator[Record]:
    number = 0
    for batch in batches:
        for row in batch.to_pylist():
            size = len(str(row)) if batch.nbytes > MAX_ROW_CHARS else batch.nbytes // len(batch)
            fields = {column: _without_nulls(value) for column, value in row.items()}
            yield Record(row_place(number), fields if size <= MAX_ROW_CHARS else BadRow(TOO_LONG), size)
            number += 1


def _without_nulls(value: Any) -> Any:
    """Arrow gives every struct the fields of all the others, as nulls: one tool's arguments in another's call."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
