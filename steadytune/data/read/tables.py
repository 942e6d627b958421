"""Reads CSV and TSV. Every cell stays the text that it is."""

import csv
import io
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import Any, NamedTuple, TextIO

from ...errors import UserError
from .names import ROW_FIELDS, ReadOptions, columns_advice
from .records import MAX_ROW_CHARS, TOO_LONG, BadRow, Cell, Record, quoted
from .shapes import is_known_header

_DELIMITERS = ",\t;|"
_MAX_TITLE_ROWS = 50
_QUOTES_AS_TEXT = (
    "If a quote is part of the text, put its cell in quotes and write it twice, or give --csv_quotes text where no "
    "cell is quoted."
)


class _Header(NamedTuple):
    """A row that names known columns, when the file is split at `delimiter`."""

    cells: list[str]
    line: int
    delimiter: str
    padded: bool  # A space follows each delimiter.
    above: list[list[str]]
    below: list[list[str]]


def read_csv(file: TextIO, name: str, head: str, options: ReadOptions) -> Iterator[Record]:
    """Yield the rows below a table's header. `head`, the start of the text, gives the header and the delimiter."""
    header = _checked_header(head, name, options)
    # Spreadsheets end rows with CRLF and break cells with LF. With no bare LF, the whole file was converted.
    all_crlf = head.count("\n") == head.count("\r\n")
    lines = _lines(file, name, all_crlf)
    quoting: Any = csv.QUOTE_NONE if options.csv_quotes == "text" else csv.QUOTE_MINIMAL
    reader = csv.reader(lines, strict=True, delimiter=header.delimiter, skipinitialspace=header.padded, quoting=quoting)
    line = 1
    try:
        columns = next(islice(reader, len(header.above), None))
        line = reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells) and cells != columns:
                if reader.line_num > line and not options.csv_quotes and _looks_like_rows(cells, header):
                    raise UserError(
                        f"{name}, line {line}: a quoted cell runs on to line {reader.line_num}, over what look like "
                        f"rows of their own. If that is one cell, give --csv_quotes cells. {_QUOTES_AS_TEXT}"
                    )
                yield Record(f"line {line}", _row_fields(columns, cells), sum(map(len, cells)))
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name}, line {line}: a quoted cell is not closed properly ({error}). {_QUOTES_AS_TEXT}"
        ) from None


def is_table(head: str, options: ReadOptions) -> bool:
    """Return whether a .txt file is a table, as Excel saves them, and not prose that has a column's name in it."""
    header = _find_header(head, options)
    if header is None:
        return False
    if len(header.cells) == 1:
        return not any(map(_count_filled, header.above)) and header.cells[0].strip().lower() != "conversation"
    rows = [cells for cells in header.below if _count_filled(cells)]
    return bool(rows) and all(len(cells) == len(header.cells) for cells in rows[:3])


def _lines(file: TextIO, name: str, all_crlf: bool) -> Iterator[str]:
    """Yield the file's lines, with LF endings if `all_crlf`. Raise `UserError` at one that is too long."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise UserError(f"{name}, line {number}: {TOO_LONG}.")
        yield line.rstrip("\r\n") + "\n" if all_crlf else line


def _csv_reader(head: str, delimiter: str) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    return csv.reader(io.StringIO(head, newline=""), delimiter=delimiter, skipinitialspace=True)


def _find_header(head: str, options: ReadOptions) -> _Header | None:
    """Return the first row that names known columns, at any delimiter. csv.Sniffer is misled by commas in prose."""
    candidates = []
    for delimiter in _DELIMITERS:
        rows = _csv_reader(head, delimiter)
        above: list[list[str]] = []
        for cells in islice(rows, _MAX_TITLE_ROWS):
            if is_known_header(cells, options):
                number = rows.line_num
                line = io.StringIO(head, newline="").readlines()[number - 1]
                padded = len(cells) > 1 and line.count(delimiter + " ") >= len(cells) - 1
                candidates.append(_Header(cells, number, delimiter, padded, above, list(islice(rows, 10))))
                break
            above.append(cells)
    return min(candidates, key=lambda header: (len(header.above), -len(header.cells)), default=None)


def _checked_header(head: str, name: str, options: ReadOptions) -> _Header:
    header = _find_header(head, options)
    if header is None:
        first_rows: list[list[str]] = [
            next(filter(_count_filled, _csv_reader(head, delimiter)), []) for delimiter in _DELIMITERS
        ]
        first_row = max(first_rows, key=len)
        raise UserError(
            f"{name} is not JSON, JSON Lines, Parquet or Arrow, nor a table with a known header. If it has no header, "
            f"add one, such as instruction,output. If its first row is one, {columns_advice(first_row)}. "
            "Plain text needs a name that ends in .txt."
        )
    if _is_among_rows(header, options):
        raise UserError(
            f"{name} has no header: line {header.line} has the names of columns in it, but what stands above it looks "
            "like rows. Add a header, such as instruction,output. If that line is one, leave a blank line above it."
        )
    return header


def _is_among_rows(header: _Header, options: ReadOptions) -> bool:
    """Return whether the lines above the header look like data rows. A title has fewer cells, or is one line."""
    width = _count_filled(header.cells)
    full_rows = len(list(takewhile(lambda cells: _count_filled(cells) >= width, reversed(header.above))))
    known = len(options.names_in_row(header.cells) & ROW_FIELDS)
    return full_rows > 1 or (full_rows == 1 and known == 1 and width > 1)


def _count_filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _looks_like_rows(cells: list[str], header: _Header) -> bool:
    """Return whether each line of a multi-line row would be a whole row by itself."""
    text = header.delimiter.join(cells)
    if header.delimiter in ",;" and not header.padded:
        text = text.replace(header.delimiter + " ", " ")  # That is punctuation.
    lines = [line for line in text.splitlines() if line.strip()]
    delimiters = len(header.cells) - 1
    return delimiters > 0 and len(lines) > 1 and all(line.count(header.delimiter) == delimiters for line in lines)


def _row_fields(header: list[str], cells: list[str]) -> dict[str, Any] | BadRow:
    """Return a row's cells by column name, with None for an empty one, or a `BadRow` if they do not fit the header."""
    if any(cells[len(header) :]) or any(header[len(cells) :]):
        return BadRow(f"the header has {len(header)} cells and the row {len(cells)}; quote cells that hold a delimiter")
    fields: dict[str, Any] = {column: None for column in header if column}
    for column, cell in zip(header, cells, strict=False):
        if not (column and cell):
            continue
        if fields[column] not in (None, cell):
            return BadRow(f"the column {quoted(column)} appears twice, with different values")
        fields[column] = Cell(cell) if cell.lstrip().startswith("[") else cell
    return fields
