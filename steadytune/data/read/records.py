"""The records that every reader yields, the errors and limits of a row, and strict JSON parsing."""

import json
from typing import Any, NamedTuple

MAX_ROW_CHARS = 16_000_000
MAX_DEPTH = 64
MAX_MESSAGES = 2_000
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters"
TOO_MANY_MESSAGES = f"the row has more than the limit of {MAX_MESSAGES:,} messages"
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
    """Return how a message names the row with this index. Rows count from 0, and a file's lines from 1."""
    return f"row {index} (from 0)"


class _SpelledFloat(float):
    """A JSON number that prints as it was written, so that the answer 1.50 does not become 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object's dict. Raise `BadRow` if a key appears twice with different values."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if fields[key] != value:
                raise BadRow(f"the key {quoted(key)} appears twice, with different values")
    return fields


_DECODER = json.JSONDecoder(parse_float=_SpelledFloat, object_pairs_hook=_unique_keys)


def parse_json(text: str, what: str = "the line") -> Any:
    """Parse JSON text, keeping each float's spelling. Raise `BadRow` if it is invalid or nested too deeply."""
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
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        level = [item for outer in containers for item in (outer.values() if isinstance(outer, dict) else outer)]
    if containers:
        raise BadRow(TOO_DEEP)


def quoted(text: str, most: int = 40) -> str:
    """Return the first `most` characters in double quotes, with control characters escaped, for a message."""
    return '"' + "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:most]) + '"'
