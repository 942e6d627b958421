"""Reads the rows of a data file, whose content tells its format."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa

from ...errors import UserError
from ...hashing import hash_file
from .json_rows import read_json
from .names import ReadOptions
from .records import MAX_ROW_CHARS, TOO_LONG, BadRow, Document, Record, row_place
from .tables import is_table, read_csv

BATCH_ROWS = 256
_HEAD_BYTES = 1 << 18
_SECTION_CHARS = 4_000_000
_MARGIN_CHARS = 2_000
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_COMPRESSED = re.compile(r"\.(gz|zst)$", re.IGNORECASE)
_UNSUPPORTED = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
    b"FEA1": "in Feather's first format",
}
_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
_JSON_ROWS = re.compile(r'[\[\s]*\{\s*"')


def format_suffix(path: Path) -> str:
    """Return the suffix of the file's format in lower case: ".csv" for a.CSV.gz."""
    return Path(_COMPRESSED.sub("", path.name)).suffix.lower()


def is_txt(path: Path) -> bool:
    return format_suffix(path) == ".txt"


def format_stem(path: Path) -> str:
    """Return the file's name without the suffixes of its format and its compression."""
    return Path(_COMPRESSED.sub("", path.name)).stem


def open_bytes(path: Path) -> Any:
    """Open a file to read, and decompress it if it is compressed."""
    file = path.open("rb")
    codec = next((codec for magic, codec in _CODECS.items() if file.peek(4).startswith(magic)), None)
    return io.BufferedReader(pa.CompressedInputStream(file, codec)) if codec else file


def file_stamp(path: Path) -> object:
    """Return the file's inode, size and times, which change with any write, or None if there is no such file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclass(frozen=True)
class File:
    path: Path

    @property
    def name(self) -> str:
        return str(self.path)

    def digest(self) -> str:
        """Return a hash of the content. That of a .txt file differs, since its bytes may be read as prose."""
        try:
            return hash_file(self.path) + (".txt" if is_txt(self.path) else "")
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror}.") from None

    def records(self, options: ReadOptions) -> Iterator[Record]:
        try:
            yield from self._read_by_format(options)
        except (OSError, EOFError, UnicodeError, pa.ArrowException) as error:
            raise UserError(f"Cannot read {self.path}, which looks damaged or cut short: {error}") from None

    def _read_by_format(self, options: ReadOptions) -> Iterator[Record]:
        with open_bytes(self.path) as file:
            start = file.read(_HEAD_BYTES)
        for magic, kind in _UNSUPPORTED.items():
            if start.startswith(magic):
                advice = "Save it as JSON, JSON Lines, CSV or Parquet: plain, .gz or .zst."
                raise UserError(f"{self.path} is {kind}, which cannot be read. {advice}")
        if start.startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM)):
            with open_bytes(self.path) as file:
                yield from read_batches(_record_batches(file, start))
            return
        encoding = json.detect_encoding(start)
        head = start.decode(encoding, errors="ignore")
        content = head.lstrip("\ufeff").lstrip()
        if content.startswith("version https://git-lfs"):
            raise UserError(f"{self.path} is a Git LFS pointer, not the data. Fetch it with `git lfs pull`.")
        if self._is_json(content):
            yield from read_json(partial(self._open_text, encoding, newline=""), self.name, content, options)
        elif is_txt(self.path) and not is_table(head, options):
            with self._open_text(encoding, newline=None) as text:
                yield from _read_document(text)
        else:
            with self._open_text(encoding, newline="") as text:
                yield from read_csv(text, self.name, head, options)

    def _is_json(self, content: str) -> bool:
        # A second line that opens a row shows JSON Lines whose first line is damaged.
        if not content or content.partition("\n")[2].startswith(('{"', '[{"')):
            return True
        return bool(_JSON_ROWS.match(content)) if is_txt(self.path) else content.startswith(("[", "{"))

    def _open_text(self, encoding: str, newline: str | None) -> TextIO:
        # Bytes that are not UTF-8 become surrogates, which fail later as bad rows, each with its line.
        return io.TextIOWrapper(open_bytes(self.path), encoding=encoding, errors="surrogateescape", newline=newline)


def _record_batches(file: Any, start: bytes) -> Iterator[pa.RecordBatch]:
    """Yield the batches of a Parquet file, an Arrow stream or an Arrow (Feather) file that begins with `start`."""
    from pyarrow.parquet import ParquetFile

    if not (start.startswith(_ARROW_STREAM) or file.seekable()):
        file = pa.BufferReader(file.read())  # The index is at the end, and a compressed stream cannot go back.
    if start.startswith(_PARQUET):
        yield from ParquetFile(file).iter_batches(batch_size=BATCH_ROWS)
        return
    if start.startswith(_ARROW_STREAM):
        batches = pa.ipc.open_stream(file)
    else:
        reader = pa.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    for batch in batches:
        batch.validate(full=True)  # Arrow trusts a file's offsets, and would crash the process on damaged ones.
        for offset in range(0, len(batch), BATCH_ROWS):
            yield batch.slice(offset, BATCH_ROWS)


def read_batches(batches: Iterable[Any]) -> Iterator[Record]:
    """Yield each row of these Arrow batches or tables as a record."""
    number = 0
    for batch in batches:
        for row in batch.to_pylist():
            size = len(str(row)) if batch.nbytes > MAX_ROW_CHARS else batch.nbytes // len(batch)
            fields = {column: _without_nulls(value) for column, value in row.items()}
            yield Record(row_place(number), fields if size <= MAX_ROW_CHARS else BadRow(TOO_LONG), size)
            number += 1


def _without_nulls(value: Any) -> Any:
    """Drop the null fields of nested dicts. Arrow gives every struct the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _read_document(file: TextIO) -> Iterator[Record]:
    """Yield a text file in sections, each with a margin of the text around it, so that memory stays bounded."""
    line, before, section = 1, "", file.read(_SECTION_CHARS)
    while section:
        following = file.read(_SECTION_CHARS)
        text = before + section + following[:_MARGIN_CHARS]
        document = Document(text, len(before), len(before) + len(section), in_pieces=True)
        yield Record(f"from line {line}", document, len(section))
        line += section.count("\n")
        before, section = section[-_MARGIN_CHARS:], following
