"""Where rows come from: files, told apart by their content, and named datasets."""

import gzip
import io
import json
import logging
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa
import xxhash

from ...config import Config
from ...errors import UserError
from .in_memory import given_rows, read_batches
from .json_rows import read_json
from .records import Record
from .tables import read_csv

logger = logging.getLogger(__name__)

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
_HEAD = 1 << 18
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
    b"\xff\xff\xff\xff": "an Arrow file",
}


class Source(Protocol):
    """Its `str` is the name that messages give it."""

    def digest(self) -> str:
        """Changes when the content does."""

    def records(self) -> Iterator[Record]: ...


@dataclass(frozen=True)
class File:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def digest(self) -> str:
        digest = xxhash.xxh3_128()
        try:
            with self.path.open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror}.") from None
        return digest.hexdigest()

    def records(self) -> Iterator[Record]:
        try:
            with self.path.open("rb") as file:
                yield from _read(gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file, self.path)
        except (OSError, EOFError, UnicodeError, zlib.error, pa.ArrowException) as error:
            raise UserError(f"Cannot read {self.path}, which looks damaged or cut short: {error}") from None


def _read(file: Any, path: Path) -> Iterator[Record]:
    start, name = file.read(_HEAD), str(path)
    file.seek(0)
    for magic, kind in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise UserError(f"{name} is {kind}. Save it as JSON, JSON Lines, CSV or Parquet, plain or gzipped.")
    if start.startswith(b"PAR1"):
        from pyarrow.parquet import ParquetFile

        return read_batches(ParquetFile(file).iter_batches(batch_size=256))
    encoding = json.detect_encoding(start)
    head = start.decode(encoding, errors="ignore")
    # Bytes that are not UTF-8 become surrogates, which fail later as bad rows, each with its line.
    text = io.TextIOWrapper(file, encoding=encoding, errors="surrogateescape", newline="")
    content = head.lstrip("\ufeff").lstrip()
    if content.startswith("version https://git-lfs"):
        raise UserError(f"{name} is a Git LFS pointer, not the data. Fetch it with `git lfs pull`.")
    # A later line that opens an object shows JSON Lines whose first line is damaged.
    is_json = not content or content.startswith(("[", "{")) or content.partition("\n")[2].startswith('{"')
    return read_json(text, name, content) if is_json else read_csv(text, name, head)


class NamedDataset:
    """The train split of a dataset that the `datasets` library can load."""

    def __init__(self, name: str, config_name: str | None, cache_dir: str | None) -> None:
        import datasets

        self._name = name
        try:
            if (Path(name) / "state.json").is_file() or (Path(name) / "dataset_dict.json").is_file():
                loaded = datasets.load_from_disk(name)
                self._rows = loaded["train"] if isinstance(loaded, dict) else loaded
            else:
                self._rows = datasets.load_dataset(name, config_name, split="train", cache_dir=cache_dir)
        except Exception as error:  # The library's failures share no base class.
            raise UserError(f"Cannot load the train split of --dataset_name {name}: {error}") from None

    def __str__(self) -> str:
        return self._name

    def digest(self) -> str:
        return "".join(File(Path(file["filename"])).digest() for file in self._rows.cache_files) or str(
            self._rows._fingerprint
        )

    def records(self) -> Iterator[Record]:
        return read_batches(self._rows.with_format("arrow").iter(256))


def training_sources(config: Config, rows: Any = None) -> Sequence[Source]:
    if rows is not None:
        if config.data_path or config.dataset_name:
            raise UserError("Give the training data as rows, or with --data_path or --dataset_name, not both.")
        return [given_rows(rows, "the training rows")]
    if config.dataset_name:
        return [NamedDataset(config.dataset_name, config.dataset_config_name, config.cache_dir)]
    if not config.data_path:
        raise UserError("Name the training data with --data_path or --dataset_name.")
    return find_files(config.data_path)


def evaluation_sources(config: Config, rows: Any = None) -> Sequence[Source]:
    if rows is None:
        return find_files(config.eval_data_path)
    if config.eval_data_path or config.eval_fraction:
        raise UserError("Give the evaluation data as rows, or with --eval_data_path or --eval_fraction, not both.")
    return [given_rows(rows, "the evaluation rows")]


def find_files(paths: Iterable[str]) -> list[File]:
    files = []
    for path in (Path(given).expanduser() for given in paths):
        if path.is_dir():
            inside = sorted(file for file in path.rglob("*") if _is_data(file, path))
            if not inside:
                raise UserError(f"The folder {path} holds no data files ({', '.join(_SUFFIXES)}, plain or .gz).")
            names = ", ".join(str(file.relative_to(path)) for file in inside[:10])
            logger.info("The data in %s is %s%s.", path, names, f" and {len(inside) - 10:,} more" * (len(inside) > 10))
            files += inside
        elif path.is_file():
            files.append(path)
        else:
            cause = "is not a regular file" if path.exists() else "does not exist"
            raise UserError(f"The data file {path} {cause}.")
    return [File(file) for file in files]


def _is_data(file: Path, folder: Path) -> bool:
    hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
    return not hidden and file.is_file() and file.name.lower().removesuffix(".gz").endswith(_SUFFIXES)
