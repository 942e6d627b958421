"""The weights of an adapter that was trained before."""

import hashlib
import json
import pickle
import re
from collections.abc import Collection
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
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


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


def load_adapter_weights(model: Any, folder: Path, adds_tokens: bool) -> list[torch.nn.Parameter]:
    """Fill a peft model from `folder`. Returns the parameters that were written, frozen ones included.

    `adds_tokens` says that `model` trains token rows that the adapter in `folder` did not.
    """
    versions = {parameter: parameter._version for parameter in model.parameters()}  # Counts writes in place.
    misfit = f"The adapter in {folder} does not fit this model"
    path = weights_file(folder)
    try:
        unplaced = _load_peft_file(model, path, adds_tokens) if path else _load_constants(model, folder)
    except KeyError as error:  # peft's answer when a saved module or a set of token rows is not in the file.
        raise UserError(f"{misfit}: it lacks {error.args[0]}.") from None
    except (RuntimeError, ValueError) as error:
        raise UserError(f"{misfit}: {one_line(error)[:300]}") from None
    written = [parameter for parameter, version in versions.items() if parameter._version != version]
    # peft only warns of either, and the run would start from a part of the adapter.
    if extra := [name for name in unplaced if ".lora_" in name or _WHOLE_EMBEDDING.search(name)]:
        raise UserError(f"{misfit}, which has no place for {extra[0]}.")
    fresh = [name for name, each in model.named_parameters() if ".lora_" in name and each._version == versions[each]]
    if path and fresh:
        raise UserError(f"{misfit}: it lacks {fresh[0]}.")
    return written


def _load_peft_file(model: Any, path: Path, adds_tokens: bool) -> list[str]:
    """Returns the names for which the model has no place."""
    from peft import get_peft_model_state_dict, set_peft_model_state_dict

    stored = _read(path)
    for name, tensor in stored.items():
        if not tensor.isfinite().all():
            raise UserError(f"The adapter {path} is damaged: {name} holds NaN or infinity.")
    trained = get_peft_model_state_dict(model, save_embedding_layers=False)  # Views, so they show the next step.
    _take_whole_embedding(model, stored, leave=trained)
    prefixes = tuple(_embedding_and_head(model))
    for name, fresh in trained.items():
        if not name.startswith(prefixes) or ".lora_" in name:
            continue
        if name in stored:  # The rows of tokens that this run adds come last, and keep their first values.
            stored[name] = torch.cat([stored[name].to(fresh), fresh[len(stored[name]) :]])
        elif adds_tokens:
            stored[name] = fresh
    return set_peft_model_state_dict(model, stored).unexpected_keys


def _load_constants(model: Any, folder: Path) -> list[str]:
    """Returns the names for which the model has no place."""
    stored = _constants(folder)
    _take_whole_embedding(model, stored, leave=())
    return model.load_state_dict(stored, strict=False).unexpected_keys


@torch.no_grad()
def _take_whole_embedding(model: Any, stored: dict[str, torch.Tensor], leave: Collection[str]) -> None:
    """Move the embedding and the head that an adapter brings from `stored` into the first rows of the base's.

    peft would load them by name and shape, and both change when this run adds tokens. The names in `leave` stay.
    """
    ends = _embedding_and_head(model)
    for prefix, end in ends.items():
        for name in [name for name in stored if name.startswith(prefix) and ".lora_" not in name and name not in leave]:
            tensor, attribute = stored.pop(name), name.rpartition(".")[2]
            # Beside the base's tensors, peft saves second copies of those that train.
            if attribute in ("weight", "bias") and ".modules_to_save." not in name:
                getattr(_base_layer(end), attribute)[: len(tensor)].copy_(tensor)
    # What trains there began as a copy of the base's values, which have just been replaced.
    for end in ends.values():
        if hasattr(end, "token_adapter"):
            tokens = end.token_adapter.token_indices["default"]
            end.token_adapter.trainable_tokens_delta["default"].copy_(_base_layer(end).weight[tokens])
        elif hasattr(end, "modules_to_save"):
            end.modules_to_save["default"].load_state_dict(_base_layer(end).state_dict())


def _embedding_and_head(model: Any) -> dict[str, Any]:
    """By the prefix of their tensors' names."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return {f"{name}.": module for name, module in model.named_modules() if module in ends}


def _base_layer(module: Any) -> Any:
    """The layer inside any of peft's wrappers."""
    module = getattr(module, "original_module", module)
    return getattr(module, "base_layer", module)


def _constants(folder: Path) -> dict[str, torch.Tensor]:
    return _read(folder / _CONSTANTS) if (folder / _CONSTANTS).is_file() else {}


def _read(path: Path) -> dict[str, torch.Tensor]:
    try:
        if path.suffix == ".bin":
            return dict(torch.load(path, "cpu", weights_only=True))
        return load_file(path)
    except (OSError, RuntimeError, EOFError, SafetensorError, pickle.UnpicklingError) as error:
        raise UserError(f"Cannot read {path}: {one_line(error)[:200]}") from None
