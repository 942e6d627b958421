"""manifest.json: what a checkpoint is, and the checksums that show it whole. docs/format.md describes each field."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import xxhash

from ..errors import UserError
from . import files

NAME = "manifest.json"
VERSION = 1


class Damaged(Exception):
    """Says what is wrong with a checkpoint."""


@dataclass(frozen=True)
class Manifest:
    step: int
    position: dict[str, int]
    adam_step: int
    loss_scale: dict[str, float] | None
    plan: dict[str, Any]
    identity: dict[str, Any]
    hardware: dict[str, Any]
    base: dict[str, Any]
    shapes: dict[str, list[int]]
    files: dict[str, dict[str, Any]]

    def write(self, folder: Path) -> None:
        content = {"format": "steadytune", "version": VERSION, **asdict(self)}
        files.write_json(folder / NAME, content | {"checksum": _checksum(content)})


def _checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def read_manifest(folder: Path) -> Manifest:
    try:
        content = json.loads((folder / NAME).read_bytes())
    except FileNotFoundError:
        raise Damaged(f"{NAME} is missing") from None
    except OSError as error:
        raise UserError(f"Cannot read {folder / NAME}: {error.strerror}.") from None
    except ValueError:
        raise Damaged(f"{NAME} is not valid JSON") from None
    if not isinstance(content, dict) or content.get("format") != "steadytune":
        raise Damaged(f"{NAME} is not a steadytune manifest")
    checksum, version = content.pop("checksum", None), content.get("version")
    # Before the checksum, which a newer format may compute differently.
    if isinstance(version, int) and version > VERSION:
        raise UserError(
            f"{folder} has checkpoint format {version}, and this steadytune reads up to {VERSION}. Upgrade steadytune."
        )
    if checksum != _checksum(content):
        raise Damaged(f"{NAME} does not match its checksum")
    return Manifest(**{name: value for name, value in content.items() if name not in ("format", "version")})


CONSTANTS = "constants.safetensors"
