"""The weights of an adapter that was trained before."""

import hashlib
import json
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file

from ..errors import UserError, one_line

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# One of our checkpoints has these instead. The weights that train come from it as any checkpoint's do.
MANIFEST, _CONSTANTS = "manifest.json", "constants.safetensors"

_WHOLE_EMBEDDING = re.compile(r"\.(embed_tokens|embed_in|wte|word_embeddings|lm_head|embed_out)\.(\w+\.)*weight$")


def weights_file(folder: Path) -> Path | None:
    return next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)


def file_digest(folder: Path) -> str | None:
    path = weights_file(folder)
    if path is None:
        return None
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def stored_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    if path := weights_file(folder):
        return {name: tuple(tensor.shape) for name, tensor in _read(path).items()}
    try:
        shapes = {name: tuple(shape) for name, shape in json.loads((folder / MANIFEST).read_bytes())["shapes"].items()}
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"Cannot read the adapter's weights in {folder}: {one_line(error)}") from None
    return shapes | {name: tuple(tensor.shape) for name, tensor in _constants(folder).items()}


def stored_vocabulary(folder: Path) -> int:
    """The rows of the whole embedding or head that an adapter brings, or 0. peft saves them after a resize."""
    shapes = stored_shapes(folder)
    whole = [name for name in shapes if _WHOLE_EMBEDDING.search(name) and ".lora_" not in name]
    return max((shapes[name][0] for name in whole), default=0)


def load_adapter_weights(model: Any, folder: Path) -> list[torch.nn.Parameter]:
    """Fill a peft model from `folder`. Returns the parameters that were written, frozen ones included."""
    versions = {parameter: parameter._version for parameter in model.parameters()}  # Counts writes in place.
    path = weights_file(folder)
    try:
        unplaced = _load_peft_file(model, path) if path else model.load_state_dict(_constants(folder), False)[1]
    except (RuntimeError, KeyError, ValueError) as error:
        raise UserError(f"The adapter in {folder} does not fit this model: {one_line(error)[:300]}") from None
    written = [parameter for parameter, version in versions.items() if parameter._version != version]
    # peft only warns of either, and the run would start from a part of the adapter.
    if extra := [name for name in unplaced if ".lora_" in name]:
        raise UserError(f"The adapter in {folder} does not fit this model, which has no place for {extra[0]}.")
    fresh = [name for name, each in model.named_parameters() if ".lora_" in name and each._version == versions[each]]
    if path and fresh:
        raise UserError(f"The adapter in {folder} does not fit this model: it lacks {fresh[0]}.")
    return written


def _load_peft_file(model: Any, path: Path) -> list[str]:
    """Returns the names for which the model has no place."""
    from peft import get_peft_model_state_dict, set_peft_model_state_dict

    stored = _read(path)
    for name, tensor in stored.items():
        if not tensor.isfinite().all():
            raise UserError(f"The adapter {path} is damaged: {name} holds NaN or infinity.")
    # Tokens that this run adds have rows that the file lacks. They come last, and keep their first values.
    for name, fresh in get_peft_model_state_dict(model, save_embedding_layers=False).items():
        if ".lora_" not in name:
            old = stored.get(name, fresh[:0])
            stored[name] = torch.cat([old.to(fresh), fresh[len(old) :]])
    return set_peft_model_state_dict(model, stored).unexpected_keys


def _constants(folder: Path) -> Mapping[str, torch.Tensor]:
    return _read(folder / _CONSTANTS) if (folder / _CONSTANTS).is_file() else {}


def _read(path: Path) -> dict[str, torch.Tensor]:
    try:
        if path.suffix == ".bin":
            return dict(torch.load(path, "cpu", weights_only=True))
        return load_file(path)
    except (OSError, RuntimeError, EOFError, SafetensorError, pickle.UnpicklingError) as error:
        raise UserError(f"Cannot read {path}: {one_line(error)[:200]}") from None
