"""A folder that receives a run's files, and steadytune_files.json, which records the files that the run wrote.

A run replaces only those. Any other file in the way is moved aside.
"""

import filecmp
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ..file_names import OUTPUT_RECORD, is_config_or_tokenizer
from ..hashing import hash_file
from . import files, store
from .files import holds_whole_model, weight_files

logger = logging.getLogger(__name__)

_ASIDE = "moved-aside"
_EXPORT_ADVICE = "`steadytune checkpoint export` can write the model from a checkpoint."


@dataclass(frozen=True)
class FileVersion:
    """A file's size and checksum. The time saves hashing a model again to see that nobody has changed it."""

    bytes: int
    xxh3_128: str
    modified_ns: int


@dataclass
class OutputRecord:
    run_id: str | None
    # While a file is being replaced it has two versions, so that either is known after a kill.
    files: dict[str, list[FileVersion]] = field(default_factory=dict)
    model_step: int = 0  # How far the run had come when the folder's model was written.
    superseded: bool = False  # The run has gone back to before that model, which is therefore kept.
    exporting: bool = False  # From the first file of an export until the run is marked as finished.
    # The run began under release 0.1 or another trainer, which left checkpoints and files with no record.
    inherited: bool = False
    uploaded: list[str] = field(default_factory=list)  # The SHA-256 of each file of weights sent to the Hub.
    accepted_data: str | None = None  # The fingerprint of corrected labels that the user has agreed to go on with.

    def is_unchanged(self, folder: Path, name: str) -> bool:
        """Return whether the run wrote the file `name` in `folder`, and nobody has changed it since."""
        path = folder / name
        if path.is_symlink() or not path.is_file():
            return False
        status = path.stat()
        same_size = [version for version in self.files.get(name, []) if version.bytes == status.st_size]
        return any(each.modified_ns == status.st_mtime_ns or each.xxh3_128 == hash_file(path) for each in same_size)

    def write(self, folder: Path) -> None:
        """Write steadytune_files.json into `folder`, unless the record is of no run."""
        if self.run_id:
            files.write_json(folder / OUTPUT_RECORD, asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "OutputRecord | None":
        """Read steadytune_files.json in `folder`. Return None if it is missing or damaged."""
        try:
            return _SCHEMA.validate_python(files.read_json(folder / OUTPUT_RECORD))
        except ValidationError:
            return None


_SCHEMA = TypeAdapter(OutputRecord)


def is_whole_export(folder: Path) -> bool:
    """Return whether the weights open, and no exported configuration or tokenizer file is missing or cut short."""
    record = OutputRecord.read(folder) or OutputRecord(None)
    for name in filter(is_config_or_tokenizer, record.files):
        path = folder / name
        if not path.is_file():
            return False
        if path.suffix == ".json" and not record.is_unchanged(folder, name) and not files.read_json(path):
            return False
    return holds_whole_model(folder)


@dataclass(frozen=True)
class Destination:
    path: Path
    run_id: str | None = None  # Without one, every file in the folder is someone else's, and no record is kept.
    step: int = 0  # How far the run has come.

    def inside(self, name: str) -> "Destination":
        """Return the same run's destination for the subfolder `name`."""
        return replace(self, path=self.path / name)

    def is_foreign(self, name: str) -> bool:
        """Return whether the folder has a file `name` that this run did not write, or that was changed since."""
        return os.path.lexists(self.path / name) and not self._record().is_unchanged(self.path, name)

    @contextmanager
    def publishing(self, advice: str = _EXPORT_ADVICE) -> Iterator[Path]:
        """Yield a draft folder, and move its files into place if the block succeeds. A failure changes nothing."""
        draft = store.draft_folder(self.path, "files")
        with files.writing(self.path, advice):
            shutil.rmtree(draft, ignore_errors=True)
            try:
                draft.mkdir(parents=True)
                yield draft
                self._publish(draft)
            finally:
                shutil.rmtree(draft, ignore_errors=True)

    def note(self, **changes: Any) -> None:
        """Change fields of the folder's steadytune_files.json."""
        with files.writing(self.path):
            replace(self._record(), **changes).write(self.path)

    def _record(self) -> OutputRecord:
        """Return the folder's record if it is this run's, and else an empty one."""
        record = OutputRecord.read(self.path)
        if record and self.run_id and record.run_id == self.run_id:
            return record
        return OutputRecord(self.run_id)

    def _publish(self, draft: Path) -> None:
        """Move the draft's files into the folder and record them. Files in the way that must be kept go aside."""
        record = self._record()
        names = sorted(path.relative_to(draft).as_posix() for path in draft.rglob("*") if path.is_file())
        is_model = bool(weight_files(draft))
        # An earlier model may have other shards or tokenizer files than this one, and loaders would take them up.
        old_weights, old_companions = [], []
        if is_model:
            old_weights = [path.name for path in weight_files(self.path)]
            old_companions = [path.name for path in self.path.iterdir() if is_config_or_tokenizer(path.name)]
        replaced = [name for name in names if os.path.lexists(self.path / name)]
        in_the_way = sorted({*old_weights, *old_companions, *replaced})
        foreign = [name for name in in_the_way if not record.is_unchanged(self.path, name)]
        if old_weights and (record.superseded or set(foreign) & set(old_weights)):
            self.move_aside(in_the_way)  # With its configuration and tokenizer, so that it still loads.
        else:
            self.move_aside([name for name in foreign if not _same_content(self.path / name, draft / name)])

        for name in names:
            files.sync(draft / name)
            if self.run_id:
                version = FileVersion(**files.describe(draft / name), modified_ns=(draft / name).stat().st_mtime_ns)
                record.files.setdefault(name, []).append(version)
        record.write(self.path)
        for name in names:
            _move(draft / name, self.path / name)
        for stale in set(in_the_way) - set(names):
            (self.path / stale).unlink(missing_ok=True)
            record.files.pop(stale, None)
        record.files |= {name: versions[-1:] for name, versions in record.files.items() if name in names}
        if is_model:
            record.model_step, record.superseded = self.step, False
        record.write(self.path)
        files.sync(self.path)

    def move_aside(self, names: list[str]) -> None:
        """Move the named files into moved-aside/, or a numbered folder like it where none is in the way, and warn."""
        if not names:
            return
        for number in count(1):
            aside = self.path / (_ASIDE if number == 1 else f"{_ASIDE}-{number}")
            if not aside.is_file() and not any(os.path.lexists(aside / name) for name in names):
                break
        for name in names:
            _move(self.path / name, aside / name)
        logger.warning("To make room, and lose nothing, %s went to %s.", ", ".join(names), aside)


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)


def _same_content(present: Path, new: Path) -> bool:
    return present.is_file() and new.is_file() and filecmp.cmp(present, new, shallow=False)
