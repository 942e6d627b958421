"""Steps through a JSON file of any size, one value at a time.

Splits JSON Lines and JSON arrays into rows, holding one row in memory at a time.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TextIO

from ...errors import UserError
from .fields import fold_keys
from .names import ANSWERS, CHATS, PROMPTS, ROW_FIELDS, ReadOptions, RowNotes
from .records import MAX_ROW_CHARS, TOO_DEEP, TOO_LONG, BadRow, Record, describe_json_error, quoted, row_place
from .turns import role_of

_BLOCK = 1 << 20
# Files that were joined end to end keep their byte-order marks.
_SPACE = re.compile(r"[\s\ufeff]*")
SCANNER = json.JSONDecoder(parse_int=str)


class Cursor:
    """A window on a file. Streaming parsers give neither line numbers nor a row's own text, and both are needed."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self.name = file, name
        self._text, self._at = "", 0
        self._line, self.rows = 1, 0

    def peek(self) -> str:
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space
            self._advance(space.end())
            if self._at < len(self._text) or not self._fill():
                return self._text[self._at : self._at + 1]

    def accept(self, char: str) -> bool:
        found = self.peek() == char
        if found:
            self._at += 1
        return found

    def items(self) -> Iterator[Record]:
        """The items of the array that starts here."""
        self.accept("[")
        if self.accept("]"):
            return
        yield self.take_value()
        while self.accept(","):
            if self.peek() == "]":
                raise self.broken("not valid JSON: a comma follows the last row")
            yield self.take_value()
        if not self.accept("]"):
            cause = "expecting ',' or ']' after a row" if self.peek() else "the file ends before the closing ']'"
            raise self.broken(f"not valid JSON: {cause}")

    def members(self) -> Iterator[str]:
        """The keys of the object that starts here. The caller reads each value before it asks for the next key."""
        self.accept("{")
        while self.peek() == '"':
            key = self.take_value().value
            if not (isinstance(key, str) and self.accept(":")):
                raise self.broken("not valid JSON: expecting ':' after a key")
            yield SCANNER.decode(key)
            if not self.accept(","):
                break
        if not self.accept("}"):
            raise self.broken("not valid JSON: expecting ',' or '}' after a value")

    def take_value(self) -> Record:
        self.peek()
        end = self._value_end()
        text = self._text[self._at : end]
        place = f"line {self._line}, {row_place(self.rows)}"
        self.rows += 1
        self._advance(end)
        return Record(place, text if len(text) <= MAX_ROW_CHARS else BadRow(TOO_LONG), len(text))

    def broken(self, cause: str) -> UserError:
        return UserError(f"{self.name}, line {self._line}: {cause}. The rows from here on cannot be read.")

    def _value_end(self) -> int:
        while True:
            try:
                return SCANNER.raw_decode(self._text, self._at)[1]
            except RecursionError:
                raise self.broken(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                # The window's edge can cut a string anywhere, and any other token within a few characters.
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut and len(self._text) - self._at > MAX_ROW_CHARS:
                    raise self.broken(TOO_LONG) from None
                if not (cut and self._fill()):
                    self._advance(error.pos)
                    raise self.broken(f"not valid JSON: {describe_json_error(error)}") from None

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> bool:
        if block := self._file.read(_BLOCK):
            self._text, self._at = self._text[self._at :] + block, 0
        return bool(block)


def read_json(
    open_text: Callable[[], AbstractContextManager[TextIO]], name: str, head: str, options: ReadOptions
) -> Iterator[Record]:
    """`head` is the start of the file's text, from its first bracket."""
    with open_text() as file:
        wrapper = _key_of_rows(Cursor(file, name), options) if head.startswith("{") else None
    is_array_of_rows = head.startswith("[") and not _opens_a_conversation(head, options)
    with open_text() as file:
        if wrapper is not None:
            yield from _read_wrapped(Cursor(file, name), wrapper)
        elif is_array_of_rows or _spans_lines(head):
            yield from _read_values(Cursor(file, name), arrays_are_rows=head.startswith("[") and not is_array_of_rows)
        else:
            yield from _read_lines(file)


def _is_message(value: Any, options: ReadOptions) -> bool:
    """A whole row can have a "from" that names its origin, or a "role" that names a persona."""
    if not isinstance(value, dict) or options.names_in_row(value) & {*CHATS, *PROMPTS, *ANSWERS}:
        return False
    fields = fold_keys(value, "a message")
    options.apply_to_turn(fields, RowNotes())
    return role_of(fields) is not None


def _opens_a_conversation(head: str, options: ReadOptions) -> bool:
    """Whether the first array is a list of messages. Those of a file with one message a row have ids."""
    try:
        first, _ = SCANNER.raw_decode(head[1:].lstrip())
    except (ValueError, RecursionError):
        return False
    return _is_message(first, options) and not any(
        key.lower().endswith(("_id", "_idx")) or key == "id" for key in first
    )


def _key_of_rows(cursor: Cursor, options: ReadOptions) -> str | None:
    """The key under which the rows stand, if the whole file is one object around an array of them."""
    keys = []
    try:
        for key in cursor.members():
            if options.names_in_row([key]) & (ROW_FIELDS - {"instances"}):
                return None
            if cursor.peek() != "[":
                cursor.take_value()
                continue
            for number, item in enumerate(cursor.items()):
                if number == 0 and _is_row(item, options):
                    keys.append(key)
    except UserError:  # The reader meets the same damage, and may be able to go on after it.
        return None
    if cursor.peek() or not keys:
        return None
    if len(keys) > 1:
        raise UserError(
            f"{cursor.name} has rows under several keys ({', '.join(map(quoted, keys[:8]))}). "
            "Save those to train on in a file of their own."
        )
    return keys[0]


def _is_row(item: Record, options: ReadOptions) -> bool:
    if not isinstance(item.value, str):
        return True
    value = SCANNER.decode(item.value)
    if isinstance(value, list):
        return bool(value) and _is_message(value[0], options)
    return isinstance(value, dict) and not _is_message(value, options)


def _read_wrapped(cursor: Cursor, wrapper: str) -> Iterator[Record]:
    for key in cursor.members():
        if key == wrapper and cursor.peek() == "[":
            cursor.rows = 0
            yield from cursor.items()
        else:
            cursor.take_value()


def _spans_lines(head: str) -> bool:
    try:
        return "\n" in head[: SCANNER.raw_decode(head)[1]]
    except (ValueError, RecursionError):
        return head.partition("\n")[0].strip() in ("{", "[")


def _read_lines(file: TextIO) -> Iterator[Record]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            yield Record(f"line {number}", BadRow(TOO_LONG), 0)
            while line and not line.endswith(("\n", "\r")):
                line = file.readline(MAX_ROW_CHARS)
        elif line := line.lstrip("\ufeff").rstrip():
            yield Record(f"line {number}", line, len(line))


def _read_values(cursor: Cursor, arrays_are_rows: bool) -> Iterator[Record]:
    """Each top-level object, and each top-level array or its items, however they are laid out over lines."""
    while cursor.peek():
        if cursor.peek() == "[" and not arrays_are_rows:
            yield from cursor.items()
        else:
            yield cursor.take_value()
