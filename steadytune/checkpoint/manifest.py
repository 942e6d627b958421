"""manifest.json: what a checkpoint is, and the checksums that show it whole. docs/outputs.md describes the fields."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from ..errors import UserError
from ..file_names import MANIFEST
from ..hashing import hash_json
from ..identity import RunIdentity
from ..model.loading.fingerprint import BaseModelRef
from . import files
from .upgrade import upgrade_manifest

VERSION = 1


class Damaged(Exception):
    """Says what is wrong with a checkpoint."""


@dataclass(frozen=True)
class Manifest:
    step: int
    position: dict[str, int]
    adam_step: int
    loss_scale: dict[str, Any] | None  # Not floats, which would turn its counts into floats too.
    plan: dict[str, Any]
    identity: RunIdentity
    hardware: dict[str, Any]
    base: BaseModelRef
    shapes: dict[str, list[int]]
    files: dict[str, dict[str, Any]]

    def write(self, folder: Path) -> None:
        """Write manifest.json into `folder`, with the format's version and a checksum."""
        content = {"format": "steadytune", "version": VERSION, **asdict(self)}
        files.write_json(folder / MANIFEST, content | {"checksum": hash_json(content)})


_SCHEMA = TypeAdapter(Manifest)  # It ignores the fields that only earlier releases recorded.


def read_manifest(folder: Path) -> Manifest:
    """Read a checkpoint's manifest.json in today's form. Raise `Damaged` if it is missing or fails its checksum."""
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
    except FileNotFoundError:
        raise Damaged(f"{MANIFEST} is missing") from None
    except OSError as error:
        raise UserError(f"Cannot read {folder / MANIFEST}: {error.strerror}.") from None
    except ValueError:
        raise Damaged(f"{MANIFEST} is not valid JSON") from None
    if not isinstance(content, dict) or content.get("format") != "steadytune":
        raise Damaged(f"{MANIFEST} is not a steadytune manifest")
    checksum, version = content.pop("checksum", None), content.get("version")
    # Before the checksum, which a newer format may compute differently.
    if isinstance(version, int) and version > VERSION:
        raise UserError(
            f"{folder} has checkpoint format {version}, and this steadytune reads up to {VERSION}. Upgrade steadytune."
        )
    if checksum != hash_json(content):
        raise Damaged(f"{MANIFEST} does not match its checksum")
    upgrade_manifest(content)
    return _SCHEMA.validate_python(content)
