"""manifest.json: what a checkpoint is, and the checksums that show it whole. docs/format.md describes each field."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import xxhash

from ..distributed.world import World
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


def find_damage(folder: Path, world: World) -> str | None:
    """What is wrong with the checkpoint, if anything. The ranks divide its files between them."""
    problem = None
    with world.together():
        try:
            expected = read_manifest(folder).files
            for name in sorted(expected, key=lambda name: -expected[name]["bytes"])[world.rank :: world.size]:
                _check_file(folder / name, expected[name])
        except Damaged as damage:
            problem = str(damage)
    return next(filter(None, world.gather(problem)), None)


def _check_file(path: Path, expected: dict[str, Any]) -> None:
    try:
        if (size := path.stat().st_size) != expected["bytes"]:
            raise Damaged(f"{path.name} has {size:,} bytes, and should have {expected['bytes']:,}")
        if files.describe(path) != expected:
            raise Damaged(f"{path.name} does not match its checksum")
    except FileNotFoundError:
        raise Damaged(f"{path.name} is missing") from None
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except OSError as error:
        raise Damaged(f"{path.name} cannot be read ({error.strerror})") from None


CONSTANTS = "constants.safetensors"
