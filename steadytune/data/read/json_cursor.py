"""Steps through a JSON file of any size, one value at a time."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from ...errors import UserError
from .records import MAX_ROW_CHARS, TOO_DEEP, TOO_LONG, BadRow, Record, describe_json_error, row_place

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
