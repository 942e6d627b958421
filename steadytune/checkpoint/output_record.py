"""steadytune_files.json: which files of a folder a run wrote, so that it replaces those and no others."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from ..file_names import OUTPUT_RECORD, is_companion
from ..hashing import hash_file
from . import files
from .model_files import holds_whole_model


@dataclass(frozen=True)
class Version:
    """A file's content. The time saves reading a model again to see that nobody has changed it."""

    bytes: int
    xxh3_128: str
    modified_ns: int

    @classmethod
    def of(cls, path: Path) -> "Version":
        return cls(**files.describe(path), modified_ns=path.stat().st_mtime_ns)

    def matches(self, path: Path) -> bool:
        status = path.stat()
        if status.st_size != self.bytes:
            return False
        return status.st_mtime_ns == self.modified_ns or hash_file(path) == self.xxh3_128


@dataclass
class OutputRecord:
    run_id: str | None
    # While a file is being replaced it has two versions, so that either is known after a kill.
    files: dict[str, list[Version]] = field(default_factory=dict)
    model_step: int = 0  # How far the run had come when the folder's model was written.
    superseded: bool = False  # The run has gone back to before that model, which is therefore kept.
    exporting: bool = False  # From the first file of an export until the run is marked as finished.
    # The run began under release 0.1 or another trainer, which left checkpoints and files with no record.
    inherited: bool = False
    uploaded: list[str] = field(default_factory=list)  # The SHA-256 of each file of weights sent to the Hub.
    accepted_data: str | None = None  # The fingerprint of corrected labels that the user has agreed to go on with.

    def has(self, folder: Path, name: str) -> bool:
        """Whether the file is as the run wrote it."""
        path = folder / name
        if path.is_symlink() or not path.is_file():
            return False
        return any(version.matches(path) for version in self.files.get(name, []))

    def write(self, folder: Path) -> None:
        files.write_json(folder / OUTPUT_RECORD, asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "OutputRecord | None":
        try:
            return _SHAPE.validate_python(files.read_json(folder / OUTPUT_RECORD))
        except ValidationError:
            return None


_SHAPE = TypeAdapter(OutputRecord)


def is_whole_export(folder: Path) -> bool:
    """Whether the weights open, and no file that was written for a loader is missing or cut short. Edits are fine."""
    record = OutputRecord.read(folder) or OutputRecord(None)
    for name in filter(is_companion, record.files):
        path = folder / name
        if not path.is_file():
            return False
        if path.suffix == ".json" and not record.has(folder, name) and not files.read_json(path):
            return False
    return holds_whole_model(folder)
