"""Keeps tokenized data on disk under a key, safely against kills and concurrent runs."""

import json
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from ..errors import RunError, UserError
from ..hashing import hash_file, hash_json
from .read.files import file_stamp
from .summary import Summary

logger = logging.getLogger(__name__)

_EXAMPLES, _SUMMARY = "examples.arrow", "summary.json"


def cache_root(cache_dir: str | None) -> Path:
    """Return the folder of the token cache: steadytune/ under --cache_dir, or else under the `datasets` cache."""
    from huggingface_hub.constants import HF_HOME

    parent = cache_dir or os.environ.get("HF_DATASETS_CACHE") or Path(HF_HOME, "datasets")
    return Path(os.path.expanduser(parent)) / "steadytune"


def cached(folder: Path, make: Callable[[Path], Summary], overwrite: bool) -> tuple[Path, Summary]:
    """Return the examples' file in `folder` and its summary. If they are missing or damaged, `make` writes them."""
    before = file_stamp(folder / _SUMMARY)
    summary = None if overwrite else _load(folder)
    if summary is None:
        with _lock(folder):
            if file_stamp(folder / _SUMMARY) != before:
                # What another rank wrote while this one waited is fresh, so it serves --overwrite_cache too.
                summary = _load(folder)
            elif before and not overwrite:
                logger.warning("The data cache in %s is damaged, so the data is tokenized again.", folder)
            summary = summary or _store(folder, make)
    return folder / _EXAMPLES, summary


def _lock(folder: Path) -> FileLock:
    """Return the entry's file lock, not yet acquired, and log if another process holds it."""
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with lock.acquire(blocking=False):
            pass
    except Timeout:
        logger.info("Waiting for another process that is tokenizing the same data.")
    except OSError as error:
        raise UserError(f"Cannot write the data cache in {folder.parent}: {error.strerror}. Set --cache_dir.") from None
    return lock


def _checksum(key: str, examples: Path, summary: object) -> str:
    return hash_json([key, hash_file(examples), summary])


def _load(folder: Path) -> Summary | None:
    """Return the entry's summary, or None if the entry is missing or fails its checksum."""
    try:
        saved = json.loads((folder / _SUMMARY).read_text())
        if saved["checksum"] != _checksum(folder.name, folder / _EXAMPLES, saved["summary"]):
            return None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return TypeAdapter(Summary).validate_python(saved["summary"])


def _store(folder: Path, make: Callable[[Path], Summary]) -> Summary:
    """Write a cache entry with `make`, by way of a temporary folder, and return its summary."""
    draft = folder.with_suffix(".partial")
    try:
        draft.mkdir(exist_ok=True)
        summary = make(draft / _EXAMPLES)
        checksum = _checksum(folder.name, draft / _EXAMPLES, vars(summary))
        (draft / _SUMMARY).write_text(json.dumps({"summary": vars(summary), "checksum": checksum}))
        folder.mkdir(exist_ok=True)
        # File by file, the summary last: a run that reads the old entry meanwhile never finds it missing.
        for name in (_EXAMPLES, _SUMMARY):
            (draft / name).replace(folder / name)
    except OSError as error:
        raise RunError(
            f"Cannot write the data cache in {folder.parent}: {error}. Free space or set --cache_dir."
        ) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return summary
