"""Brings a model's weight files from the Hub to the disk, and from there into the page cache, and says so."""

import json
import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars
from tqdm import tqdm
from transformers.utils import cached_file

logger = logging.getLogger(__name__)

_FORMATS = ("model.safetensors", "pytorch_model.bin")  # In the order that transformers prefers.
_BLOCK = 16 << 20
_WORTH_A_LINE = 10**9  # Bytes.
_SECONDS_BETWEEN_LINES = 30


def fetch_weights(model: str, cache_dir: str | None = None, revision: str | None = None, bar: bool = True) -> None:
    """Never fails: loading the model comes next, and explains what is wrong with its files."""
    where: dict[str, Any] = {"cache_dir": cache_dir, "revision": revision}
    for single in _FORMATS:
        try:
            names = _weight_files(model, single, where)
            paths = [_on_disk(model, name, where, f"{n} of {len(names)}", bar) for n, name in enumerate(names, 1)]
            _read_through(paths)
        except (FileNotFoundError, EntryNotFoundError):
            continue
        except Exception as error:  # The Hub's client raises many kinds, and has changed them between releases.
            logger.debug("Cannot fetch %s: %s", single, error)
        return


def _weight_files(model: str, single: str, where: dict[str, Any]) -> list[str]:
    index = cached_file(model, f"{single}.index.json", **where, _raise_exceptions_for_missing_entries=False)
    if index is None:
        return [single]
    return sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))


def _on_disk(model: str, file: str, where: dict[str, Any], place: str, bar: bool) -> Path:
    if os.path.isdir(model):
        return Path(model, file)
    cached = try_to_load_from_cache(model, file, **where)
    if isinstance(cached, str):
        return Path(cached)
    remote = hf_hub_download(model, file, **where, dry_run=True)
    logger.info("Downloading %s of %s: %.2f GB, file %s.", file, model, (remote.file_size or 0) / 1e9, place)
    if bar and sys.stderr.isatty():
        with _progress_bars():
            return Path(hf_hub_download(model, file, **where))
    lines: Any = _ProgressLines
    return Path(hf_hub_download(model, file, **where, tqdm_class=lines))


class _ProgressLines(tqdm):
    """In place of a bar, where the output goes to a log."""

    def __init__(self, desc: str, initial: int = 0, **_: Any) -> None:
        super().__init__(disable=True)
        self._subject, self._done, self._last_line = desc, initial, time.monotonic()

    def update(self, n: Any = 1) -> None:
        self._done += n
        if time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            logger.info("%s: %.2f GB so far.", self._subject, self._done / 1e9)
            self._last_line = time.monotonic()


@contextmanager
def _progress_bars() -> Iterator[None]:
    """A run turns the libraries' bars off, since every rank would draw them."""
    turn_on = are_progress_bars_disabled()
    if turn_on:
        enable_progress_bars()
    try:
        yield
    finally:
        if turn_on:
            disable_progress_bars()


def _read_through(paths: list[Path]) -> None:
    """The weights are mapped, so page faults would otherwise read them in small pieces: slow on Lustre and NFS."""
    total = sum(path.stat().st_size for path in paths)
    if total >= _WORTH_A_LINE:
        logger.info("Reading %.1f GB of weights.", total / 1e9)
    block, done, last_line = bytearray(_BLOCK), 0, time.monotonic()
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while count := file.readinto(block):
                done += count
                if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
                    logger.info("Read %.1f of %.1f GB.", done / 1e9, total / 1e9)
                    last_line = time.monotonic()
