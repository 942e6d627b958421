"""A file of JSON Lines that a flag tells a command to write, such as --predictions."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config import Config
from ..errors import UserError
from ..file_names import is_reserved
from .read.files import open_bytes

LABEL_FIELDS = ("row", "input_ids", "labels")
PREDICTION_FIELDS = ("row", "prompt", "answer", "prediction", "stopped")
_LONGEST_LINE = 1 << 26  # Bytes. A file of weights may have no line break at all.
_LONGEST_LIST = 1 << 18  # A whole data set may stand on one line.


@dataclass(frozen=True)
class ResultFile:
    """An output file that may replace only an earlier output of the same flag, known by its first line's fields.

    Going by content protects every model, run and data set, whichever link leads there and whoever wrote it.
    """

    flag: str
    path: Path
    fields: tuple[str, ...]
    optional_fields: tuple[str, ...] = ()

    def check(self, config: Config) -> None:
        """Raise `UserError` if the path is unsafe or cannot be written. It changes nothing, so call it early."""
        target = Path(os.path.realpath(self.path))
        data = filter(None, (*config.data_path, *config.eval_data_path, config.dataset_name))
        if any(_is_at_or_in(target, Path(source)) for source in data):
            raise UserError(f"{self.flag} {self.path} would overwrite the data, or become part of it.")
        if is_reserved(target.name) or is_reserved(self.path.name):
            raise UserError(f"{self.flag} {self.path} has the name of a model's or a run's file. Name another file.")
        if not _is_writable(self.path if os.path.exists(self.path) else target):
            raise UserError(f"Cannot write {self.flag} {self.path}: it is a folder, or that place does not allow it.")
        self._refuse_other_content()

    def write(self, lines: Iterable[Any]) -> None:
        """Write each of `lines` as JSON on a line of its own."""
        self._refuse_other_content()  # The file may have appeared since the check.
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("w", encoding="utf-8") as file:
                for line in lines:
                    print(json.dumps(line, ensure_ascii=False), file=file)
        except OSError as error:
            raise UserError(f"Cannot write {self.flag} {self.path}: {error.strerror}.") from None

    def _refuse_other_content(self) -> None:
        """Raise `UserError` if the file holds anything but an earlier output of this flag."""
        has_content = os.path.isfile(self.path) and os.path.getsize(self.path) > 0
        if has_content and _first_fields(self.path) - set(self.optional_fields) != set(self.fields):
            raise UserError(
                f"{self.flag} {self.path} would overwrite a file that is not an earlier output of {self.flag}. "
                "Name another file."
            )


def is_result_file(path: Path, fields: tuple[str, ...]) -> bool:
    """Return whether the file's first line has these fields. It may have others, such as a score that was added."""
    return _first_fields(path).issuperset(fields)


def _is_at_or_in(target: Path, source: Path) -> bool:
    """Return whether `target`, a resolved path, is `source`, a hard link to it, or inside it."""
    if Path(os.path.realpath(source)) in (target, *target.parents):
        return True
    return os.path.exists(target) and os.path.exists(source) and target.samefile(source)


def _is_writable(path: Path) -> bool:
    nearest = next(place for place in (path, *path.parents) if os.path.lexists(place))
    if nearest == path:
        return not path.is_dir() and os.access(path, os.W_OK)
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)


def _first_fields(path: Path) -> set[str]:
    """Return the keys of the JSON object on the file's first line, or of the first in a short list there."""
    try:
        with open_bytes(path) as file:
            is_list = file.peek(1).startswith(b"[")
            first = json.loads(file.readline(_LONGEST_LIST if is_list else _LONGEST_LINE))
    except (OSError, ValueError, RecursionError):
        return set()
    first = first[0] if is_list and first else first
    return set(first) if isinstance(first, dict) else set()
