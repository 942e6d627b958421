"""Splits JSON Lines and JSON arrays into rows, holding one row in memory at a time."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from ...errors import UserError
from .records import MAX_ROW_CHARS, TOO_DEEP, TOO_LONG, BadRow, Record, describe_json_error

_BLOCK = 1 << 20
# Files that were joined end to end keep their byte-order marks.
_SPACE = re.compile(r"[\s\ufeff]*")
_SCANNER = json.JSONDecoder(parse_int=str)


def read_json(file: TextIO, name: str, head: str) -> Iterator[Record]:
    """`head` is the start of the file's text, from its first bracket."""
    return _read_values(file, name) if head.startswith("[") or _spans_lines(head) else _read_lines(file)


def _spans_lines(head: str) -> bool:
    try:
        return "\n" in head[: _SCANNER.raw_decode(head)[1]]
    except (ValueError, RecursionError):
        return head.partition("\n")[0].strip() == "{"


def _read_lines(file: TextIO) -> Iterator[Record]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            yield Record(f"line {number}", BadRow(TOO_LONG), 0)
            while line and not line.endswith(("\n", "\r")):
                line = file.readline(_BLOCK)
        elif line := line.lstrip("\ufeff").rstrip():
            yield Record(f"line {number}", line, len(line))


def _read_values(file: TextIO, name: str) -> Iterator[Record]:
    """The items of each top-level array, and each top-level object, however they are laid out over lines."""
    cursor = _Cursor(file, name)
    while cursor.peek():
        if not cursor.accept("["):
            yield cursor.take_value()
        elif not cursor.accept("]"):
            yield cursor.take_value()
            while cursor.accept(","):
                if cursor.peek() == "]":
                    raise cursor.broken("not valid JSON: a comma follows the last row")
                yield cursor.take_value()
            if not cursor.accept("]"):
                cause = "expecting ',' or ']' after a row" if cursor.peek() else "the file ends before the closing ']'"
                raise cursor.broken(f"not valid JSON: {cause}")


class _Cursor:
    """A window on a file. Streaming parsers give neither line numbers nor a row's own text, and both are needed."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at = "", 0
        self._line, self._rows = 1, 0

    def peek(self) -> str:
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space
            self._advance(space.end())
            if self._at < len(self._text) or not self._fill():
                return self._text[self._at : self._at + 1]

    def accept(self, char: str) -> bool:
        found = self.peek() == char
        self._at += found
        return found

    def take_value(self) -> Record:
        self.peek()
        self._rows += 1
        end = self._value_end()
        text = self._text[self._at : end]
        place = f"line {self._line} (row {self._rows})"
        self._advance(end)
        return Record(place, text if len(text) <= MAX_ROW_CHARS else BadRow(TOO_LONG), len(text))

    def broken(self, cause: str) -> UserError:
        return UserError(f"{self._name}, line {self._line}: {cause}. The rows from here on cannot be read.")

    def _value_end(self) -> int:
        while True:
            try:
                return _SCANNER.raw_decode(self._text, self._at)[1]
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
