"""A folder that receives an export's files."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from . import files, store

_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


@dataclass(frozen=True)
class Destination:
    path: Path

    def inside(self, name: str) -> "Destination":
        return replace(self, path=self.path / name)

    def is_foreign(self, name: str) -> bool:
        """Whether the folder has a file of this name that this run did not write, or that was changed since."""
        return (self.path / name).exists()

    @contextmanager
    def publishing(self) -> Iterator[Path]:
        """A draft whose files move into the folder once all are written, so that a failure leaves what was there."""
        draft = store.draft_folder(self.path, "export")
        with files.writing(self.path, "`steadytune checkpoint export` can write the model from a checkpoint."):
            try:
                draft.mkdir(parents=True, exist_ok=True)
                yield draft
                names = {path.name for path in draft.iterdir()}
                for name in sorted(names):
                    files.sync(draft / name)
                    (draft / name).replace(self.path / name)
                for stale in self.path.iterdir():
                    if _WEIGHT_FILE.fullmatch(stale.name) and stale.name not in names:
                        stale.unlink()
            finally:
                shutil.rmtree(draft, ignore_errors=True)
