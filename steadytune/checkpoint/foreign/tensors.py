"""Tensors that stay on disk until a slice is asked for, and the optimizer state that is made of them.

The weights of a checkpoint: safetensors or `.bin` files, whole or in shards, or DeepSpeed's own files.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from ...file_names import ADAPTER_FORMATS, MODEL_FORMATS, index_of
from ...standalone.reshard import Sharded, Unreadable, ZeroFiles, cut, load_dict
from ...state import Kind
from ..model_files import shards_of


@dataclass(frozen=True)
class Saved:
    shape: tuple[int, ...]
    read: Callable[[int, int], torch.Tensor]
    """Elements `start` to `stop` of the flattened tensor."""


@dataclass(frozen=True)
class AdamState:
    moments: dict[Kind, dict[str, Saved]]
    step: int


def from_tensor(tensor: torch.Tensor) -> Saved:
    return from_pieces(tensor.shape, [tensor])


def from_pieces(shape: Sequence[int], pieces: Sequence[torch.Tensor]) -> Saved:
    """The tensor whose elements are those of `pieces`, laid end to end."""

    def read(start: int, stop: int) -> torch.Tensor:
        parts = cut(pieces, start, stop)
        return parts[0] if len(parts) == 1 else torch.cat(parts or [torch.empty(0)])

    return Saved(tuple(shape), read)


def from_shards(tensors: Mapping[str, Sharded]) -> dict[str, Saved]:
    """DeepSpeed's, whose layout `standalone/reshard.py` knows."""
    return {name: from_pieces(tensor.shape, tensor.pieces) for name, tensor in tensors.items()}


def zeros(shape: Sequence[int]) -> Saved:
    return Saved(tuple(shape), lambda start, stop: torch.zeros(stop - start))


# FSDP's own file is first because it has the fp32 weights under the names that its optimizer file uses.
_FILES = ("pytorch_model_fsdp.bin", *MODEL_FORMATS, *ADAPTER_FORMATS)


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
                parts = [_from_state_dict(load_dict(file) if pickled else _load_safetensors(file)) for file in files]
                return Weights({key: saved for part in parts for key, saved in part.items()}, pickled)
        except Unreadable as problem:
            problems.append(str(problem))
    if (folder / "pytorch_model_fsdp_0").is_dir():
        problems.append("FSDP saved them as a sharded state dict, which `accelerate merge-weights` can join")
    raise Unreadable("; ".join(problems) or "there is no whole set of model files")


def working_weights(zero: ZeroFiles) -> Weights:
    """The copy, often in 16 bits, that the forward pass used. ZeRO-3 saves it for frozen parameters only."""
    if zero.layout.stage != 3:
        return Weights(_from_state_dict(zero.engine["module"]))
    frozen = zero.frozen_shares()
    if not frozen:
        raise Unreadable("ZeRO-3 keeps no other copy of the weights")
    return Weights(from_shards(frozen))


def _from_state_dict(state_dict: Mapping[str, Any]) -> dict[str, Saved]:
    return {name: from_tensor(value) for name, value in state_dict.items() if isinstance(value, torch.Tensor)}


def _shards(folder: Path, name: str) -> list[Path]:
    if (folder / name).is_file():
        return [folder / name]
    index = folder / index_of(name)
    if not index.is_file():
        return []
    shards = shards_of(index)
    if not shards:
        raise Unreadable(f"{index.name} is damaged")
    return [folder / file for file in sorted(shards)]


def _load_safetensors(path: Path) -> dict[str, torch.Tensor]:
    """Mapped from the file, and not read."""
    if not path.is_file():
        raise Unreadable(f"{path.name} is missing")
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise Unreadable(f"{path.name} is damaged ({error})") from error
