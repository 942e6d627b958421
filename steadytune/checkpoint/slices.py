"""Moves flat slices of weights and Adam moments between an engine and files."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from ..distributed.world import World
from ..engines.base import Engine
from ..errors import RunError
from ..state import KINDS, Kind, Slice, StateReader
from .files import Entry, write_tensors
from .manifest import Manifest

_PIECE = 1 << 22  # Elements read at a time.


def owned(engine: Engine, kind: Kind) -> Iterator[Slice]:
    """This rank's share of its slices: ranks that hold the same ones divide them."""
    index, count = engine.replica
    for name, start, values in engine.slices(kind):
        first, last = len(values) * index // count, len(values) * (index + 1) // count
        if first < last:
            yield Slice(name, start + first, values[first:last])


def owned_state(engine: Engine) -> dict[str, Slice]:
    """Views of all that this rank saves, by their keys in its file."""
    return {f"{kind}/{part.name}": part for kind in KINDS for part in owned(engine, kind)}


def write_state(folder: Path, slices: Mapping[str, Slice], world: World) -> dict[str, dict[str, Any]]:
    """Write this rank's file, and return its line of the manifest."""

    def checked() -> Iterator[torch.Tensor]:
        for key, part in slices.items():
            if not _is_finite(part.values):
                raise RunError(
                    f"Training has diverged: {key} has values that are not finite, so this step is not saved. Earlier "
                    "checkpoints are intact. Lower --learning_rate, and rerun."
                )
            yield part.values

    entries = [Entry(key, torch.float32, (len(part.values),)) for key, part in slices.items()]
    starts = json.dumps({part.name: part.start for part in slices.values()})
    name = f"state-{world.rank:05d}-of-{world.size:05d}.safetensors"
    return {name: write_tensors(folder / name, entries, checked(), {"starts": starts})}


def _is_finite(values: torch.Tensor) -> bool:
    """NaN carries through to both extremes, and they need no temporary of the tensor's size."""
    return not len(values) or bool(torch.stack(values.aminmax()).isfinite().all())


def first_not_finite(path: Path) -> str | None:
    """The key of a tensor in a state file that has NaN or infinity."""
    with safe_open(path, "pt") as file:
        keys = file.keys()
    for key in keys:
        with safe_open(path, "pt") as file:  # Opened for each, so that pages that were read do not stay mapped.
            if not _is_finite(file.get_tensor(key)):
                return key
    return None


class SavedState:
    """The `StateReader` of one of our checkpoints."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.shapes = {name: tuple(shape) for name, shape in manifest.shapes.items()}
        self._parts: dict[str, list[tuple[int, int, Path]]] = defaultdict(list)
        for path in (folder / name for name in manifest.files if name.startswith("state-")):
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
        return self.read("weight", name, 0, math.prod(self.shapes[name])).view(self.shapes[name])


def load_state(engine: Engine, saved: StateReader, kinds: tuple[Kind, ...]) -> None:
    """Fill the engine's slices. Rows that the vocabulary has gained come last in a flat tensor, and stay fresh."""
    shapes = saved.shapes
    for kind in kinds:
        for name, start, values in engine.slices(kind):
            stop = min(start + len(values), math.prod(shapes.get(name, (0,))))
            for first in range(start, stop, _PIECE):
                last = min(first + _PIECE, stop)
                values[first - start : last - start].copy_(saved.read(kind, name, first, last))
