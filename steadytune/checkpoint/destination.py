"""A folder that receives an export's files."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import files, store

_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


@contextmanager
def published(folder: Path) -> Iterator[Path]:
    """A draft whose files move into `folder` once all are written, so that a failure leaves what was there."""
    draft = store.draft_folder(folder, "export")
    with files.writing(folder, "`steadytune checkpoint export` can write the model from a checkpoint."):
        try:
            draft.mkdir(parents=True, exist_ok=True)
            yield draft
            names = {path.name for path in draft.iterdir()}
            for name in sorted(names):
                files.sync(draft / name)
                (draft / name).replace(folder / name)
            for stale in folder.iterdir():
                if _WEIGHT_FILE.fullmatch(stale.name) and stale.name not in names:
                    stale.unlink()
        finally:
            shutil.rmtree(draft, ignore_errors=True)
