"""Brings a model's weight files from the Hub to the disk, and from there into the page cache, and says so."""

import json
import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars
from transformers.utils import cached_file

from ..config import Config

logger = logging.getLogger(__name__)

_FORMATS = ("model.safetensors", "pytorch_model.bin")  # In the order that transformers prefers.
_BLOCK = 16 << 20
_WORTH_A_LINE = 10**9  # Bytes.
_SECONDS_BETWEEN_LINES = 30


def fetch_weights(config: Config) -> None:
    """Never fails: loading the model comes next, and explains what is wrong with its files."""
    for single in _FORMATS:
        try:
            names = _weight_files(config, single)
            paths = [_on_disk(config, name, f"{number} of {len(names)}") for number, name in enumerate(names, 1)]
            _read_through(paths)
        except (FileNotFoundError, EntryNotFoundError):
            continue
        except Exception as error:  # The Hub's client raises many kinds, and has changed them between releases.
            logger.debug("Cannot fetch %s: %s", single, error)
        return


def _weight_files(config: Config, single: str) -> list[str]:
    index = cached_file(
        config.model_name_or_path,
        f"{single}.index.json",
        cache_dir=config.cache_dir,
        revision=config.model_revision,
        _raise_exceptions_for_missing_entries=False,
    )
    if index is None:
        return [single]
    return sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))


def _on_disk(config: Config, file: str, place: str) -> Path:
    model = config.model_name_or_path
    if os.path.isdir(model):
        return Path(model, file)
    cached = try_to_load_from_cache(model, file, cache_dir=config.cache_dir, revision=config.model_revision)
    if isinstance(cached, str):
        return Path(cached)
    remote = hf_hub_download(model, file, cache_dir=config.cache_dir, revision=config.model_revision, dry_run=True)
    logger.info("Downloading %s of %s: %.2f GB, file %s.", file, model, (remote.file_size or 0) / 1e9, place)
    with _progress_bars(shown=sys.stderr.isatty() and not config.disable_tqdm):
        return Path(hf_hub_download(model, file, cache_dir=config.cache_dir, revision=config.model_revision))


@contextmanager
def _progress_bars(shown: bool) -> Iterator[None]:
    """A run turns the libraries' bars off, since every rank would draw them."""
    turn_on = shown and are_progress_bars_disabled()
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
