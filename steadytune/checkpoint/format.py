"""Checkpoint format 1, as docs/outputs.md describes it: manifest.json, and the state files that hold flat slices."""

import fnmatch
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from safetensors import safe_open

from ..distributed.world import World
from ..engines.interface import Engine
from ..errors import RunError, UserError
from ..file_names import MANIFEST, STATE_FILES
from ..hashing import hash_json
from ..identity import RunIdentity
from ..model.loading.fingerprint import BaseModelRef
from ..model.parameters import trainable_parameters
from ..state import KINDS, Kind, Slice, StateReader, is_finite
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


def owned(engine: Engine, kind: Kind) -> Iterator[Slice]:
    """Yield the slices of `kind` that this rank saves. Ranks that hold the same slices divide them."""
    index, count = engine.replica
    for parts in zip(*map(engine.slices, KINDS), strict=True):
        # A file has one start for all kinds of a parameter's state, so the cuts must suit the blocks of each.
        part, block = parts[KINDS.index(kind)], math.lcm(*(each.block for each in parts))
        start, stop = (part.start + len(part) // block * place // count * block for place in (index, index + 1))
        if start < stop:
            yield part.between(start, stop)


def owned_state(engine: Engine) -> dict[str, Slice]:
    """Return all slices that this rank saves, by their keys in its file."""
    return {f"{kind}/{part.name}": part for kind in KINDS for part in owned(engine, kind)}


def write_state(folder: Path, slices: Mapping[str, Slice], world: World) -> dict[str, dict[str, Any]]:
    """Write this rank's state file, and return its entry in the manifest. Raise if a value is not finite."""

    def checked() -> Iterator[torch.Tensor]:
        """Yield the slices' values in fp32 pieces, and raise at one that is not finite."""
        for key, part in slices.items():
            for piece in part.pieces():
                values = piece.read()
                if not is_finite(values):
                    raise RunError(
                        f"Training has diverged: {key} has values that are not finite, so this step is not saved. "
                        "Earlier checkpoints are intact. Lower --learning_rate, and rerun."
                    )
                yield values

    entries = [files.Entry(key, torch.float32, (len(part),)) for key, part in slices.items()]
    starts = json.dumps({part.name: part.start for part in slices.values()})
    name = STATE_FILES.replace("*", f"{world.rank:05d}-of-{world.size:05d}")
    return {name: files.write_pieces(folder / name, entries, checked(), {"starts": starts})}


class SavedState:
    """The `StateReader` of one of our checkpoints."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        """Note which range of each parameter each state file holds. No tensor is read yet."""
        self.shapes = {name: tuple(shape) for name, shape in manifest.shapes.items()}
        self._parts: dict[str, list[tuple[int, int, Path]]] = defaultdict(list)
        for path in (folder / name for name in fnmatch.filter(manifest.files, STATE_FILES)):
            with safe_open(path, "pt") as file:
                for name, start in json.loads(file.metadata()["starts"]).items():
                    self._parts[name].append((start, start + file.get_slice(f"weight/{name}").get_shape()[0], path))

    def read(self, kind: Kind, name: str, start: int, stop: int) -> torch.Tensor:
        pieces = []
        for first, last, path in sorted(self._parts[name]):
            if first < stop and start < last:
                # Opened for each read, so that pages that were read do not stay mapped.
                with safe_open(path, "pt") as file:
                    pieces.append(file.get_slice(f"{kind}/{name}")[max(start - first, 0) : min(stop, last) - first])
        if sum(map(len, pieces)) != stop - start:
            raise RunError(f"The checkpoint lacks part of {name}.")
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def weight(self, name: str) -> torch.Tensor:
        """Return a parameter's whole weight, in fp32 and in its own shape."""
        return self.read("weight", name, 0, math.prod(self.shapes[name])).view(self.shapes[name])


def load_state(engine: Engine, saved: StateReader, kinds: tuple[Kind, ...]) -> None:
    """Copy saved state into the engine's slices. Rows that the vocabulary has gained keep their initial values."""
    shapes = saved.shapes
    for kind in kinds:
        for part in engine.slices(kind):
            for piece in part.between(0, math.prod(shapes.get(part.name, (0,)))).pieces():
                piece.write(saved.read(kind, piece.name, piece.start, piece.stop))


def shape_mismatches(reader: StateReader, model: Any) -> list[str]:
    """Return a phrase for each saved weight that `model` cannot load or needs. Only the vocabulary may have grown."""
    shapes = {name: tuple(parameter.shape) for name, parameter in trainable_parameters(model).items()}
    frozen = dict(model.named_parameters()).keys() - shapes.keys()
    vocabulary = model.config.get_text_config().vocab_size
    problems = []
    if not hasattr(model, "peft_config"):  # An adapter may gain rows for new tokens.
        problems += [f"they lack {name}" for name in shapes if name not in reader.shapes]
    for name, saved in reader.shapes.items():
        shape = shapes.get(name)
        if shape == saved or name in frozen:
            continue
        per_token = shape is not None and (shape[:1] == (vocabulary,) or "trainable_tokens" in name)
        if not (per_token and shape and saved[1:] == shape[1:] and saved < shape):
            problems.append(f"{name} has the shape {saved} there, and {shape or 'no place'} here")
    return problems
