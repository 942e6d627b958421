"""Finds a model's files in a folder or on the Hub, downloads its weights, and reads them into the page cache."""

import json
import logging
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import parse_safetensors_file_metadata
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import (
    are_progress_bars_disabled,
    disable_progress_bars,
    enable_progress_bars,
    validate_repo_id,
)
from safetensors import safe_open
from transformers.modeling_utils import load_state_dict
from transformers.utils.hub import cached_file, cached_files

from ...errors import one_line
from ...file_names import MODEL_FORMATS, WEIGHTS, index_name

logger = logging.getLogger(__name__)

_BLOCK, _PART, _THREADS = 4 << 20, 256 << 20, 8  # Each thread reads a part at a time, in blocks. Sizes are in bytes.
_MIN_BYTES_TO_LOG = 10**9
_SECONDS_BETWEEN_LINES = 30
_OPTIONAL = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}


def find_file(name: str, file: str, cache_dir: str | None, revision: str | None) -> Path | None:
    """Return the path of `file` in the folder `name` or in the Hub's cache, which fetches it, or None."""
    try:
        path = cached_file(name, file, cache_dir=cache_dir, revision=revision)
    except (OSError, ValueError):  # A missing file is ordinary, and loading the model explains a name that is wrong.
        return None
    return Path(path) if path else None


def explain_load_error(name: str, error: Exception) -> str:
    """Return why loading `name` failed. transformers would explain a mistyped folder as a name on the Hub."""
    if os.path.exists(name):
        return one_line(error)
    missing = f"the folder {os.path.abspath(name)} does not exist"
    try:
        validate_repo_id(name)
    except HFValidationError:
        return f"{missing}."
    return f"{missing}, and as a name on the Hub: {one_line(error)}"


def find_weights(model: str, cache_dir: str | None, revision: str | None, download: bool = True) -> list[Path]:
    """Return the paths of the weight files that transformers would load, or an empty list."""
    where = {"cache_dir": cache_dir, "revision": revision, "local_files_only": not download}
    for file_name in MODEL_FORMATS:
        if path := cached_file(model, file_name, **where, **_OPTIONAL):
            return [Path(path)]
        if index := cached_file(model, index_name(file_name), **where, **_OPTIONAL):
            shards = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
            return [Path(path) for path in cached_files(model, shards, **where)]
    return []


def stored_tensors(model: str, cache_dir: str | None, revision: str | None, download: bool = True) -> dict[str, Any]:
    """Return the tensors in a model's weight files by name, memory-mapped and not read."""
    paths = find_weights(model, cache_dir, revision, download)
    return {name: tensor for path in paths for name, tensor in load_state_dict(str(path)).items()}


def stored_names(model: str, cache_dir: str | None, revision: str | None) -> list[str]:
    """List the tensor names in a model's index or header, or none if neither reads. No weights are downloaded."""
    with suppress(Exception):  # The Hub's client raises many kinds, and loading the model explains what is wrong.
        path = cached_file(model, WEIGHTS, cache_dir=cache_dir, revision=revision, local_files_only=True, **_OPTIONAL)
        if path:
            with safe_open(path, "pt") as file:
                return list(file.keys())
        for file_name in MODEL_FORMATS:
            if index := find_file(model, index_name(file_name), cache_dir, revision):
                return list(json.loads(index.read_bytes())["weight_map"])
        if not os.path.isdir(model):
            return list(parse_safetensors_file_metadata(model, WEIGHTS, revision=revision).tensors)
    return []


def fetch_weights(model: str, cache_dir: str | None = None, revision: str | None = None, bar: bool = True) -> None:
    """Download a model's weights and read them into the page cache. Never raises: loading explains any fault."""
    if not os.path.isdir(model):
        logger.info("Downloading the weights of %s, unless the cache has them.", model)
    try:
        with ExitStack() as stack:
            # A run turns the libraries' bars off, since every rank would draw them.
            if bar and sys.stderr.isatty() and are_progress_bars_disabled():
                enable_progress_bars()
                stack.callback(disable_progress_bars)
            paths = find_weights(model, cache_dir, revision)
        _read_into_page_cache(paths)
    except Exception as error:  # The Hub's client raises many kinds, and has changed them between releases.
        logger.debug("Cannot fetch the weights of %s: %s", model, error)


def _read_into_page_cache(paths: list[Path]) -> None:
    """Read the files once in threads, since a mapping's page faults read in small pieces: slow on Lustre and NFS."""
    total = sum(path.stat().st_size for path in paths)
    if total >= _MIN_BYTES_TO_LOG:
        logger.info("Reading %.1f GB of weights.", total / 1e9)
    parts = [(path, start) for path in paths for start in range(0, path.stat().st_size, _PART)]
    done, last_line = 0, time.monotonic()
    with ThreadPoolExecutor(_THREADS) as pool:
        for count in pool.map(lambda part: _read_part(*part), parts):
            done += count
            if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
                logger.info("Read %.1f of %.1f GB.", done / 1e9, total / 1e9)
                last_line = time.monotonic()


def _read_part(path: Path, start: int) -> int:
    """Read up to `_PART` bytes from `start` on, and return their number."""
    block = bytearray(_BLOCK)
    with open(path, "rb", buffering=0) as file:
        file.seek(start)
        return sum(file.readinto(block) for _ in range(_PART // _BLOCK))
