"""What every reader yields, and the limits that every row is held to."""

import json
from typing import Any, NamedTuple

MAX_ROW_CHARS = 16_000_000
MAX_DEPTH = 64
MAX_MESSAGES = 2_000
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels"


class BadRow(Exception):
    """One row cannot be trained on. The message is the cause; the caller adds the place."""


class UnclearRow(BadRow):
    """A row may mean several things, of which a flag must choose. --skip_bad_rows does not answer that question."""


class Cell(str):
    """A table's cell that may stand for a list, which a table can hold only as text."""


class Document(NamedTuple):
    """Plain text. Only text[start:end] is meant: the rest is there so that a cut does not change the tokens near it."""

    text: str
    start: int
    end: int
    in_pieces: bool = False  # Whether it is cut into pieces even without --block_size.


class Record(NamedTuple):
    """A row as read: its fields, JSON text that a worker will parse, or the reason why it is unreadable."""

    place: str
    value: dict[str, Any] | str | Document | BadRow
    size: int


def row_place(index: int) -> str:
    """Name a row by its index in its source. Rows count from 0 wherever a user sees them, and a file's lines from 1."""
    return f"row {index} (from 0)"


class Decimal(float):
    """A JSON number that prints as it was written, so that the answer 1.50 does not become 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if fields[key] != value:
                raise BadRow(f"the key {quoted(key)} appears twice, with different values")
    return fields


_DECODER = json.JSONDecoder(parse_float=Decimal, object_pairs_hook=_unique_keys)


def parse_json(text: str, what: str = "the line") -> Any:
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise BadRow(f"{what} is not valid JSON: {describe_json_error(error)} at column {error.colno}") from None
    except ValueError:
        raise BadRow(f"{what} holds a number with too many digits") from None
    if text.count("[") + text.count("{") > MAX_DEPTH:
        _check_depth(value)
    return value


def describe_json_error(error: json.JSONDecodeError) -> str:
    return error.msg[0].lower() + error.msg[1:].removesuffix(" at").removesuffix(" starting")


def _check_depth(value: Any) -> None:
    """Raise `BadRow` if lists and objects are nested more than `MAX_DEPTH` levels deep."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        level = [item for outer in containers for item in (outer.values() if isinstance(outer, dict) else outer)]
    if containers:
        raise BadRow(TOO_DEEP)


def quoted(text: str, most: int = 40) -> str:
    """A row's own text for a message: on one line, and with nothing in it that a terminal would obey."""
    return '"' + "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:most]) + '"'
