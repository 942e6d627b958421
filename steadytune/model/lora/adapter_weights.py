"""The settings and weights of an adapter that was trained before."""

import json
import pickle
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.modeling_utils import load_state_dict

from ...errors import UserError, one_line
from ...file_names import ADAPTER_CONFIG, ADAPTER_FORMATS, ADAPTER_WEIGHTS, CONSTANTS, MANIFEST
from ...state import is_finite

BASE_FLAGS = "steadytune_base"  # Not in adapter_config.json: peft before 0.14 refuses keys that it does not know.

_WHOLE_EMBEDDING = re.compile(r"\.(embed_tokens\w*|embed_in|wte|word_embeddings|lm_head|embed_out)\.(\w+\.)*weight$")
# These make an adapter depend on more than the token at hand, or add layers or biases to the base.
_UNSUPPORTED = ("alora_invocation_tokens", "arrow_config", "layer_replication", "lora_bias", "megatron_config")
# Any other way of initializing an adapter also rewrites the base's weights.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")


def read_lora_config(folder: Path) -> Any:
    """Return the `LoraConfig` of the adapter in `folder`. Raises `UserError` for a kind that cannot train further."""
    from peft import LoraConfig

    try:
        raw = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        if raw["peft_type"] != "LORA":
            raise UserError(f"{folder} is a {raw['peft_type']} adapter, and only LoRA and its variants can be trained.")
        settings = LoraConfig.from_pretrained(str(folder))
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise UserError(f"Cannot read {folder / ADAPTER_CONFIG}: {one_line(error)}") from None
    if settings.task_type not in (None, "CAUSAL_LM"):
        raise UserError(f"{folder} is an adapter for {raw['task_type']}, not for a causal language model.")
    if used := [name for name in _UNSUPPORTED if raw.get(name)]:
        raise UserError(f"The adapter in {folder} uses {', '.join(used)}, which steadytune cannot train.")
    if settings.init_lora_weights not in _PLAIN_INITS:
        raise UserError(
            f"The adapter in {folder} began with {settings.init_lora_weights}, which changes the base's weights. Save "
            "it as a plain LoRA adapter first, with peft's save_pretrained(path_initial_model_for_weight_conversion=)."
        )
    return settings


def weights_file(folder: Path) -> Path | None:
    return next((folder / name for name in ADAPTER_FORMATS if (folder / name).is_file()), None)


def base_flags(folder: Path) -> dict[str, Any]:
    """Return the flags that quantized the adapter's base, which our exports record in the weights' header, or {}."""
    try:
        with safe_open(folder / ADAPTER_WEIGHTS, "pt") as file:
            return dict(json.loads((file.metadata() or {}).get(BASE_FLAGS, "{}")))
    except (OSError, ValueError, TypeError, SafetensorError):  # Loading the weights explains a damaged file.
        return {}


def stored_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor of the adapter or the LoRA checkpoint in `folder`, by name."""
    shapes = {}
    if not weights_file(folder):
        try:
            shapes = json.loads((folder / MANIFEST).read_bytes())["shapes"]
        except (OSError, ValueError, KeyError) as error:
            raise UserError(f"Cannot read the adapter's weights in {folder}: {one_line(error)}") from None
    shapes |= {name: tensor.shape for name, tensor in _read_tensors(folder).items()}
    return {name: tuple(shape) for name, shape in shapes.items()}


def stored_vocabulary(folder: Path) -> int:
    """Return the row count of the whole embedding or head that an adapter brings, or 0. peft saves them on a resize."""
    shapes = stored_shapes(folder)
    whole = [name for name in shapes if _WHOLE_EMBEDDING.search(name) and ".lora_" not in name]
    return max((shapes[name][0] for name in whole), default=0)


def brings_frozen_embedding(folder: Path) -> bool:
    """Return whether the adapter or the checkpoint in `folder` has a whole embedding or head that does not train."""
    if not (folder / ADAPTER_CONFIG).is_file():
        return False
    try:
        stored = _read_tensors(folder)
        trained = {name.rpartition(".")[2] for name in read_lora_config(folder).modules_to_save or ()}
    except UserError:  # Opening the checkpoint explains a damaged file, or finds another copy of the weights.
        return False
    tables = [match for name in stored if ".lora_" not in name and (match := _WHOLE_EMBEDDING.search(name))]
    return any(table[1] not in trained or ".original_module." in table[0] for table in tables)


def load_adapter_weights(model: Any, folder: Path, adds_tokens: bool) -> list[torch.nn.Parameter]:
    """Fill a peft model from `folder`. Returns the parameters that were written, frozen ones included.

    `adds_tokens` says that `model` trains token rows that the adapter in `folder` did not.
    """
    versions = {parameter: parameter._version for parameter in model.parameters()}  # Counts writes in place.
    misfit = f"The adapter in {folder} does not fit this model"
    path, stored = weights_file(folder), _read_tensors(folder)
    try:
        if path:
            unexpected = _load_peft_file(model, path, stored, adds_tokens)
        else:  # A checkpoint, of which only the frozen tensors load here.
            _load_whole_embedding(model, stored, leave=())
            unexpected = model.load_state_dict(stored, strict=False).unexpected_keys
    except KeyError as error:  # peft's answer when a saved module or a set of token rows is not in the file.
        raise UserError(f"{misfit}: it lacks {error.args[0]}.") from None
    except (RuntimeError, ValueError) as error:
        raise UserError(f"{misfit}: {one_line(error)[:300]}") from None
    written = [parameter for parameter, version in versions.items() if parameter._version != version]
    # peft only warns of either, and the run would start from a part of the adapter.
    if extra := [name for name in unexpected if ".lora_" in name or _WHOLE_EMBEDDING.search(name)]:
        raise UserError(f"{misfit}, which has no place for {extra[0]}.")
    fresh = [name for name, each in model.named_parameters() if ".lora_" in name and each._version == versions[each]]
    if path and fresh:
        raise UserError(f"{misfit}: it lacks {fresh[0]}.")
    return written


def _load_peft_file(model: Any, path: Path, stored: dict[str, torch.Tensor], adds_tokens: bool) -> list[str]:
    """Load `stored`, the tensors of the file `path`, into a peft model. Returns the names that it has no place for."""
    from peft import get_peft_model_state_dict, set_peft_model_state_dict

    for name, tensor in stored.items():
        if not is_finite(tensor):
            raise UserError(f"The adapter {path} is damaged: {name} holds NaN or infinity.")
    trained = get_peft_model_state_dict(model, save_embedding_layers=False)  # Views, so they show the next step.
    _load_whole_embedding(model, stored, leave=trained)
    prefixes = tuple(_token_modules(model))
    for name, fresh in trained.items():
        if not name.startswith(prefixes) or ".lora_" in name:
            continue
        if name in stored:  # The rows of tokens that this run adds come last, and keep their first values.
            stored[name] = torch.cat([stored[name].to(fresh), fresh[len(stored[name]) :]])
        elif adds_tokens:
            stored[name] = fresh
    return set_peft_model_state_dict(model, stored).unexpected_keys


@torch.no_grad()
def _load_whole_embedding(model: Any, stored: dict[str, torch.Tensor], leave: Collection[str]) -> None:
    """Move the embedding and the head that an adapter brings from `stored` into the first rows of the base's.

    peft would load them by name and shape, and both change when this run adds tokens. The names in `leave` stay.
    """
    modules = _token_modules(model)
    for prefix, module in modules.items():
        for name in [name for name in stored if name.startswith(prefix) and ".lora_" not in name and name not in leave]:
            tensor, attribute = stored.pop(name), name.rpartition(".")[2]
            # Beside the base's tensors, peft saves second copies of those that train.
            if attribute in ("weight", "bias") and ".modules_to_save." not in name:
                getattr(_base_layer(module), attribute)[: len(tensor)].copy_(tensor)
    # What trains there began as a copy of the base's values, which have just been replaced.
    for module in modules.values():
        if hasattr(module, "token_adapter"):
            tokens = module.token_adapter.token_indices["default"]
            module.token_adapter.trainable_tokens_delta["default"].copy_(_base_layer(module).weight[tokens])
        elif hasattr(module, "modules_to_save"):
            module.modules_to_save["default"].load_state_dict(_base_layer(module).state_dict())


def _token_modules(model: Any) -> dict[str, Any]:
    """Return the embedding, the head and any other module whose token rows train, by their tensors' name prefix."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    modules = model.named_modules()
    return {f"{name}.": module for name, module in modules if module in ends or hasattr(module, "token_adapter")}


def _base_layer(module: Any) -> Any:
    """Return the layer inside any of peft's wrappers."""
    module = getattr(module, "original_module", module)
    return getattr(module, "base_layer", module)


def _read_tensors(folder: Path) -> dict[str, torch.Tensor]:
    """Map the tensors of the adapter in `folder` or, if that is a checkpoint, those of them that do not train."""
    path = weights_file(folder) or folder / CONSTANTS
    try:
        # By default transformers reads whole files on an hf-mount.
        return load_state_dict(str(path), disable_mmap=False) if path.is_file() else {}
    except (OSError, RuntimeError, EOFError, SafetensorError, pickle.UnpicklingError) as error:
        raise UserError(f"Cannot read {path}: {one_line(error)[:200]}") from None
