"""A data file, whose content tells its format."""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa

from ...errors import UserError
from ...hashing import hash_file
from .in_memory import BATCH_ROWS, read_batches
from .json_rows import read_json
from .names import ReadOptions
from .records import Document, Record
from .tables import is_table, read_csv

_HEAD = 1 << 18
_SECTION_CHARS = 4_000_000
_MARGIN_CHARS = 2_000
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_COMPRESSED = re.compile(r"\.(gz|zst)$", re.IGNORECASE)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
    b"FEA1": "in Feather's first format",
}
_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
_JSON_ROWS = re.compile(r'[\[\s]*\{\s*"')


def format_suffix(path: Path) -> str:
    """The suffix under that of the compression."""
    return Path(_COMPRESSED.sub("", path.name)).suffix.lower()


def format_stem(path: Path) -> str:
    """The name without the suffixes of its format and its compression."""
    return Path(_COMPRESSED.sub("", path.name)).stem


def open_bytes(path: Path) -> Any:
    """Open a file to read, and decompress it if it is compressed."""
    file = path.open("rb")
    codec = next((codec for magic, codec in _CODECS.items() if file.peek(4).startswith(magic)), None)
    return io.BufferedReader(pa.CompressedInputStream(file, codec)) if codec else file


def stamp(path: Path) -> object:
    """Changes with any write, even one that a later write undoes. None if there is no such file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclass(frozen=True)
class File:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def digest(self) -> str:
        """A .txt file may be read in another way than the same bytes under another name."""
        try:
            return hash_file(self.path) + (".txt" if self._may_be_prose else "")
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror}.") from None

    def records(self, options: ReadOptions) -> Iterator[Record]:
        try:
            yield from self._read(options)
        except (OSError, EOFError, UnicodeError, pa.ArrowException) as error:
            raise UserError(f"Cannot read {self.path}, which looks damaged or cut short: {error}") from None

    @property
    def _may_be_prose(self) -> bool:
        return format_suffix(self.path) == ".txt"

    def _read(self, options: ReadOptions) -> Iterator[Record]:
        with open_bytes(self.path) as file:
            start = file.read(_HEAD)
        for magic, kind in _OTHER_FORMATS.items():
            if start.startswith(magic):
                raise UserError(f"{self} is {kind}. Save it as JSON, JSON Lines, CSV or Parquet: plain, .gz or .zst.")
        if start.startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM)):
            with open_bytes(self.path) as file:
                yield from read_batches(_parquet_batches(file) if start.startswith(_PARQUET) else _arrow_batches(file))
            return
        encoding = json.detect_encoding(start)
        head = start.decode(encoding, errors="ignore")
        content = head.lstrip("\ufeff").lstrip()
        if content.startswith("version https://git-lfs"):
            raise UserError(f"{self} is a Git LFS pointer, not the data. Fetch it with `git lfs pull`.")
        if self._is_json(content):
            yield from read_json(partial(self._open_text, encoding, newline=""), str(self), content, options)
        elif self._may_be_prose and not is_table(head, options):
            with self._open_text(encoding, newline=None) as text:
                yield from _read_document(text)
        else:
            with self._open_text(encoding, newline="") as text:
                yield from read_csv(text, str(self), head, options)

    def _is_json(self, content: str) -> bool:
        # A second line that opens a row shows JSON Lines whose first line is damaged.
        if not content or content.partition("\n")[2].startswith(('{"', '[{"')):
            return True
        return bool(_JSON_ROWS.match(content)) if self._may_be_prose else content.startswith(("[", "{"))

    def _open_text(self, encoding: str, newline: str | None) -> TextIO:
        # Bytes that are not UTF-8 become surrogates, which fail later as bad rows, each with its line.
        return io.TextIOWrapper(open_bytes(self.path), encoding=encoding, errors="surrogateescape", newline=newline)


def _parquet_batches(file: Any) -> Iterator[pa.RecordBatch]:
    from pyarrow.parquet import ParquetFile

    return ParquetFile(_seekable(file)).iter_batches(batch_size=BATCH_ROWS)


def _arrow_batches(file: Any) -> Iterator[pa.RecordBatch]:
    """Read Arrow's stream format, which `datasets` writes, or its file format, which is also called Feather."""
    if file.peek(len(_ARROW_STREAM)).startswith(_ARROW_STREAM):
        batches = pa.ipc.open_stream(file)
    else:
        reader = pa.ipc.open_file(_seekable(file))
        batches = map(reader.get_batch, range(reader.num_record_batches))
    for batch in batches:
        batch.validate(full=True)  # Arrow trusts a file's offsets, and would crash the process on damaged ones.
        for start in range(0, len(batch), BATCH_ROWS):
            yield batch.slice(start, BATCH_ROWS)


def _seekable(file: Any) -> Any:
    """For a format whose index is at its end, since a compressed stream cannot go back."""
    return file if file.seekable() else pa.BufferReader(file.read())


def _read_document(file: TextIO) -> Iterator[Record]:
    """One document, in sections that each carry the text around them, so that memory does not grow with the file."""
    line, before, section = 1, "", file.read(_SECTION_CHARS)
    while section:
        following = file.read(_SECTION_CHARS)
        text = before + section + following[:_MARGIN_CHARS]
        document = Document(text, len(before), len(before) + len(section), in_pieces=True)
        yield Record(f"from line {line}", document, len(section))
        line += section.count("\n")
        before, section = section[-_MARGIN_CHARS:], following
