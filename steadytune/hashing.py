"""The hashes of files and settings. Checkpoints store them, so the hash of an input must never change."""

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

new_hash = xxhash.xxh3_128
new_short_hash = xxhash.xxh3_64


def hash_file(path: Path | str) -> str:
    with open(path, "rb", buffering=0) as file:
        return hashlib.file_digest(file, new_hash).hexdigest()


def hash_json(content: Any) -> str:
    return new_hash(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


@cache
def hash_of_package() -> str:
    """Hash steadytune's own source and templates. Unlike the version number, this differs between any two commits."""
    package = Path(__file__).parent
    paths = sorted([*package.rglob("*.py"), *package.rglob("*.jinja")])
    return hash_json([hash_file(path) for path in paths])
