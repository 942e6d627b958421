"""Splits a JSON file into the texts of its rows, which the workers parse.

JSON Lines is streamed. Any other layout, such as an array, is held in memory as text while it is read.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from ...errors import UserError
from .fields import fold_keys
from .names import ANSWERS, CHATS, PROMPTS, ROW_FIELDS, ReadOptions, RowNotes
from .records import MAX_ROW_CHARS, TOO_DEEP, TOO_LONG, BadRow, Record, describe_json_error, quoted, row_place
from .turns import role_of

# Integers stay text, so that one with too many digits for int() fails only its own row.
_DECODER = json.JSONDecoder(parse_int=str)
# This one keeps a length in place of each number and object, so that skipping a large array takes little memory.
_SKIPPER = json.JSONDecoder(parse_int=len, parse_float=len, object_hook=len)
_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # Files that were concatenated keep their byte-order marks.
_NOT_SEPARATOR = re.compile(r"[^\s,:]")
_PROBE_CHARS = 4096  # Past the first line, to see whether a second value begins.

_Span = tuple[int, int]


def read_json(open_text: Callable[[], TextIO], name: str, head: str, options: ReadOptions) -> Iterator[Record]:
    """Yield the rows of a JSON file of any layout. `head` is the start of its text, from the first bracket."""
    is_array_of_rows = head.startswith("[") and not _opens_conversation(head, options)
    rows_span_lines = is_array_of_rows or _first_value_is_multiline(head)
    with open_text() as file:
        needs_whole_text = rows_span_lines or _may_be_one_value(file.readline(MAX_ROW_CHARS) + file.read(_PROBE_CHARS))
    with open_text() as file:
        text = file.read() if needs_whole_text else ""
    if bracket := _find_wrapped_array(text, name, options):
        yield from _records(text, _children(text, bracket), name)
    elif rows_span_lines:
        arrays_are_rows = head.startswith("[") and not is_array_of_rows
        yield from _records(text, _top_level_rows(text, arrays_are_rows), name)
    else:
        with open_text() as file:
            yield from _read_lines(file)


def _read_lines(file: TextIO) -> Iterator[Record]:
    """Yield each line that is not blank as a row, or as a bad row if it is too long."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            yield Record(f"line {number}", BadRow(TOO_LONG), 0)
            while line and not line.endswith(("\n", "\r")):
                line = file.readline(MAX_ROW_CHARS)
        elif line := line.lstrip("\ufeff").rstrip():
            yield Record(f"line {number}", line, len(line))


def _records(text: str, spans: Iterator[_Span], name: str) -> Iterator[Record]:
    """Yield each span of `text` as a row with its line number. Broken syntax raises a `UserError`."""
    line, previous_start = 1, 0
    try:
        for row, (start, end) in enumerate(spans):
            line += text.count("\n", previous_start, start)
            previous_start = start
            value = text[start:end] if end - start <= MAX_ROW_CHARS else BadRow(TOO_LONG)
            yield Record(f"line {line}, {row_place(row)}", value, end - start)
    except json.JSONDecodeError as error:
        cause = describe_json_error(error)
        if error.pos == len(text):
            cause = "the file ends before its closing bracket"
        elif cause == "expecting value" and text[error.pos] == "]":  # Python says so itself from 3.13 on.
            cause = "illegal trailing comma before end of array"
        raise UserError(f"{name}, line {error.lineno}: not valid JSON: {cause}. Its rows cannot be read.") from None


def _top_level_rows(text: str, arrays_are_rows: bool) -> Iterator[_Span]:
    """Yield the span of each top-level value. An array gives those of its items instead, unless `arrays_are_rows`."""
    end = 0
    while first := _NOT_SPACE.search(text, end):
        end = _value_end(text, first.start())
        if first[0] == "[" and not arrays_are_rows:
            yield from _children(text, first.start())
        else:
            yield first.start(), end


def _children(text: str, bracket: int) -> Iterator[_Span]:
    """Yield the span of each item of the valid array that opens at `bracket`, or each key and value of the object."""
    end = bracket + 1
    while (first := _NOT_SEPARATOR.search(text, end)) and first[0] not in "]}":
        end = _value_end(text, first.start())
        yield first.start(), end


def _find_wrapped_array(text: str, name: str, options: ReadOptions) -> int | None:
    """Return where the array of rows opens if `text` is one object around it, as in {"data": [...]}, or else None."""
    first = _NOT_SPACE.search(text)
    try:
        if not first or first[0] != "{" or _NOT_SPACE.search(text, _value_end(text, first.start())):
            return None
    except json.JSONDecodeError:  # The caller meets the same damage, and may be able to go on after it.
        return None
    spans = list(_children(text, first.start()))
    keys = [json.loads(text[start:end]) for start, end in spans[::2]]
    if options.names_in_row(keys) & (ROW_FIELDS - {"instances"}):
        return None
    members = zip(keys, spans[1::2], strict=True)
    arrays = [(key, start) for key, (start, _) in members if _is_row(_first_item(text, start), options)]
    if len(arrays) > 1:
        listed = ", ".join(quoted(key) for key, _ in arrays[:8])
        raise UserError(
            f"{name} has rows under several keys ({listed}). Save those to train on in a file of their own."
        )
    return arrays[0][1] if arrays else None


def _may_be_one_value(prefix: str) -> bool:
    """Return whether a file that begins with `prefix` may hold a single JSON value."""
    prefix = prefix.lstrip("\ufeff").strip()
    try:
        return _value_end(prefix, 0) == len(prefix)
    except json.JSONDecodeError as error:
        # The prefix can end anywhere in a string, or within a few characters of the start of any other token.
        return error.msg.startswith("Unterminated") or error.pos > len(prefix) - 16


def _first_value_is_multiline(head: str) -> bool:
    try:
        return "\n" in head[: _value_end(head, 0)]
    except json.JSONDecodeError:
        return head.partition("\n")[0].strip() in ("{", "[")


def _value_end(text: str, start: int) -> int:
    """Return the index after the JSON value that begins at `start`, or raise `JSONDecodeError`."""
    try:
        return _SKIPPER.raw_decode(text, start)[1]
    except RecursionError:
        raise json.JSONDecodeError(TOO_DEEP, text, start) from None


def _first_item(text: str, start: int) -> Any:
    """Return the first item of the array that opens at `start`, parsed, or None if there is no such item."""
    first = _NOT_SPACE.search(text, start + 1)
    try:
        return _DECODER.raw_decode(text, first.start())[0] if first and text[start] == "[" else None
    except (ValueError, RecursionError):
        return None


def _opens_conversation(head: str, options: ReadOptions) -> bool:
    """Return whether the file's first array is one conversation. A table with a row for each message has ids."""
    first = _first_item(head, 0)
    if not _is_message(first, options):
        return False
    return not any(key.lower().endswith(("_id", "_idx")) or key == "id" for key in first)


def _is_row(value: Any, options: ReadOptions) -> bool:
    """Return whether `value` is a list of messages, or an object that is not a message."""
    if isinstance(value, list):
        return bool(value) and _is_message(value[0], options)
    return isinstance(value, dict) and not _is_message(value, options)


def _is_message(value: Any, options: ReadOptions) -> bool:
    """Return whether `value` is one chat message. A whole row can have a "from" or a "role" too, such as a persona."""
    if not isinstance(value, dict) or options.names_in_row(value) & {*CHATS, *PROMPTS, *ANSWERS}:
        return False
    fields = fold_keys(value, "a message")
    options.apply_to_turn(fields, RowNotes())
    return role_of(fields) is not None
