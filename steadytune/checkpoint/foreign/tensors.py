"""Another trainer's weights (safetensors, `.bin` or DeepSpeed's files), as tensors that stay on disk until read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from ...file_names import ADAPTER_FORMATS, MODEL_FORMATS, index_name
from ...standalone.reshard import Sharded, Unreadable, ZeroFiles, cut, load_dict
from ...state import Kind
from ..model_files import listed_shards

# FSDP's own file is first because it has the fp32 weights under the names that its optimizer file uses.
_FILES = ("pytorch_model_fsdp.bin", *MODEL_FORMATS, *ADAPTER_FORMATS)


@dataclass(frozen=True)
class LazyTensor:
    shape: tuple[int, ...]
    read: Callable[[int, int], torch.Tensor]  # Gives elements `start` to `stop` of the flattened tensor.


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, LazyTensor]
    in_model_order: bool = False  # A pickled state dict keeps its model's order; safetensors sorts by name.
    all_trained: bool = False  # ZeRO's master weights leave out what was frozen.


@dataclass(frozen=True)
class AdamState:
    moments: dict[Kind, dict[str, LazyTensor]]
    step: int


def as_lazy(tensor: torch.Tensor) -> LazyTensor:
    return LazyTensor(tuple(tensor.shape), partial(_read_pieces, [tensor]))


def _read_pieces(pieces: Sequence[torch.Tensor], start: int, stop: int) -> torch.Tensor:
    """Return elements `start` to `stop` of `pieces` laid end to end."""
    parts = cut(pieces, start, stop)
    return parts[0] if len(parts) == 1 else torch.cat(parts or [torch.empty(0)])


def from_shards(tensors: Mapping[str, Sharded]) -> dict[str, LazyTensor]:
    """Return a lazy tensor for each of DeepSpeed's sharded tensors."""
    return {name: LazyTensor(tuple(shape), partial(_read_pieces, pieces)) for name, (shape, pieces) in tensors.items()}


def zeros(shape: Sequence[int]) -> LazyTensor:
    """Return a lazy tensor that reads as zeros."""
    return LazyTensor(tuple(shape), lambda start, stop: torch.zeros(stop - start))


def read_weights(folder: Path) -> Weights:
    """Return the weights of the first complete set of model or adapter files in `folder`."""
    problems = []
    for name in _FILES:
        try:
            if state_dict := _load_state_dict(folder, name):
                return Weights(_from_state_dict(state_dict), in_model_order=name.endswith(".bin"))
        except Unreadable as problem:
            problems.append(str(problem))
    if (folder / "pytorch_model_fsdp_0").is_dir():
        problems.append("FSDP saved them as a sharded state dict, which `accelerate merge-weights` can join")
    raise Unreadable("; ".join(problems) or "there is no whole set of model files")


def working_weights(zero: ZeroFiles) -> Weights:
    """Return DeepSpeed's copy of the weights for the forward pass. ZeRO-3 saves only the frozen ones."""
    if zero.layout.stage != 3:
        return Weights(_from_state_dict(zero.engine["module"]))
    frozen = zero.frozen_shares()
    if not frozen:
        raise Unreadable("ZeRO-3 keeps no other copy of the weights")
    return Weights(from_shards(frozen))


def _from_state_dict(state_dict: Mapping[str, Any]) -> dict[str, LazyTensor]:
    """Return a lazy tensor for each tensor in `state_dict`."""
    return {name: as_lazy(value) for name, value in state_dict.items() if isinstance(value, torch.Tensor)}


def _load_state_dict(folder: Path, name: str) -> dict[str, Any]:
    """Memory-map the weights file `name`, or else the shards that its index lists. Return {} if there is neither."""
    index = folder / index_name(name)
    shards = {name} if (folder / name).is_file() else listed_shards(index)
    if not shards and index.is_file():
        raise Unreadable(f"{index.name} is damaged")
    state_dict: dict[str, Any] = {}
    for shard in sorted(shards):
        try:
            state_dict |= load_dict(folder / shard) if name.endswith(".bin") else load_file(folder / shard)
        except (SafetensorError, OSError) as error:
            raise Unreadable(f"{shard} is missing or damaged ({error})") from error
    return state_dict
