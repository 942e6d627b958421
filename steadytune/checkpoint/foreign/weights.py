"""The model files of a checkpoint: safetensors or `.bin`, whole or in shards, a full model or an adapter."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ...standalone.reshard import Unreadable, load_dict
from ..files import read_json
from .saved import Saved, from_tensor

# FSDP's own file is first because it has the fp32 weights under the names that its optimizer file uses.
_FILES = (
    "pytorch_model_fsdp.bin",
    "model.safetensors",
    "pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
)


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, Saved]
    in_model_order: bool = False
    """A pickled state dict keeps the order of the model that wrote it; safetensors sorts by name."""
    all_trained: bool = False
    """ZeRO's master weights leave out what was frozen."""


def read_weights(folder: Path) -> Weights:
    """The first set of model files in `folder` that is whole."""
    problems = []
    for name in _FILES:
        try:
            if files := _shards(folder, name):
                pickled = name.endswith(".bin")
                parts = [from_state_dict(load_dict(file)) if pickled else _open_safetensors(file) for file in files]
                return Weights({key: saved for part in parts for key, saved in part.items()}, pickled)
        except Unreadable as problem:
            problems.append(str(problem))
    if (folder / "pytorch_model_fsdp_0").is_dir():
        problems.append("FSDP saved them as a sharded state dict, which `accelerate merge-weights` can join")
    raise Unreadable("; ".join(problems) or "there is no whole set of model files")


def from_state_dict(state_dict: Mapping[str, Any]) -> dict[str, Saved]:
    return {name: from_tensor(value) for name, value in state_dict.items() if isinstance(value, torch.Tensor)}


def _shards(folder: Path, name: str) -> list[Path]:
    if (folder / name).is_file():
        return [folder / name]
    index = folder / f"{name}.index.json"
    if not index.is_file():
        return []
    weight_map = read_json(index).get("weight_map")
    if not weight_map:
        raise Unreadable(f"{index.name} is damaged")
    return [folder / file for file in sorted(set(weight_map.values()))]


def _open_safetensors(path: Path) -> dict[str, Saved]:
    if not path.is_file():
        raise Unreadable(f"{path.name} is missing")
    try:
        file = safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise Unreadable(f"{path.name} is damaged ({error})") from error
    names = file.keys()
    return {name: _by_rows(file, name) for name in names}


def _by_rows(file: Any, name: str) -> Saved:
    shape = tuple(file.get_slice(name).get_shape())
    width = math.prod(shape[1:])

    def read(start: int, stop: int) -> torch.Tensor:
        if not shape:
            return file.get_tensor(name).reshape(-1)[start:stop]
        first = start // width
        rows = file.get_slice(name)[first : math.ceil(stop / width)]
        return rows.reshape(-1)[start - first * width : stop - first * width]

    return Saved(shape, read)
