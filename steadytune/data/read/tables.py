"""Reads CSV and TSV. Every cell stays the text that it is."""

import csv
import io
from collections.abc import Iterator
from itertools import islice
from typing import Any, TextIO

from ...errors import UserError
from .records import MAX_ROW_CHARS, TOO_LONG, BadRow, Record
from .shapes import SHAPES_HELP, names_a_shape

_DELIMITERS = ",\t;|"
_MAX_TITLE_ROWS = 50


def read_csv(file: TextIO, name: str, head: str) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    title_rows, dialect = _find_header(head, name)
    # Spreadsheets end rows with CRLF and break cells with LF. With no bare LF, the whole file was converted.
    converted = head.count("\n") == head.count("\r\n")
    reader = csv.reader(_lines(file, name, converted), strict=True, **dialect)
    line = 1
    try:
        header = next(islice(reader, title_rows, None))
        line = reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells) and cells != header:
                yield Record(f"line {line}", _fields(header, cells), sum(map(len, cells)))
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise UserError(f"{name}, line {line}: {TOO_LONG}, or a quote is never closed.") from None
        raise UserError(
            f"{name}, line {line}: a quoted cell is not closed properly ({error}). Write a quote inside a cell twice."
        ) from None


def _lines(file: TextIO, name: str, converted: bool) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise UserError(f"{name}, line {number}: {TOO_LONG}.")
        yield line.rstrip("\r\n") + "\n" if converted else line


def _find_header(head: str, name: str) -> tuple[int, dict[str, Any]]:
    """The first row that names known columns gives the delimiter; csv.Sniffer is misled by commas in prose."""
    found = []
    for delimiter in _DELIMITERS:
        rows = csv.reader(io.StringIO(head, newline=""), delimiter=delimiter, skipinitialspace=True)
        for index, cells in enumerate(islice(rows, _MAX_TITLE_ROWS)):
            if names_a_shape(cells):
                line = io.StringIO(head, newline="").readlines()[rows.line_num - 1]
                padded = len(cells) > 1 and line.count(delimiter + " ") >= len(cells) - 1
                found.append((index, -len(cells), delimiter, padded))
                break
    if not found:
        first = head.strip().splitlines()[0][:80]
        raise UserError(
            f"{name} is not JSON, JSON Lines or Parquet, nor a table with a known header: it starts with {first!r}. "
            + SHAPES_HELP
        )
    index, _, delimiter, padded = min(found, key=lambda candidate: candidate[:2])
    return index, {"delimiter": delimiter, "skipinitialspace": padded}


def _fields(header: list[str], cells: list[str]) -> dict[str, Any] | BadRow:
    if any(cells[len(header) :]) or any(header[len(cells) :]):
        return BadRow(f"the header has {len(header)} cells and the row {len(cells)}; quote cells that hold a delimiter")
    fields: dict[str, Any] = {}
    for column, cell in zip(header, cells, strict=False):
        if column and cell and fields.setdefault(column, cell) != cell:
            return BadRow(f'the column "{column}" appears twice, with different values')
    return fields
