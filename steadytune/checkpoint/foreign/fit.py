"""Check that a checkpoint belongs to the model that is about to be trained."""

import re
from collections.abc import Collection, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch

from ...file_names import ADAPTER_CONFIG
from ...model.parameters import tied_names
from ...standalone.reshard import Unreadable
from ..files import read_json
from .saved import Saved, from_tensor

# Constants that transformers 4 saved beside the weights and today's models compute, and the scales that bitsandbytes
# saves beside a 4-bit weight.
_CONSTANTS = re.compile(
    r"\.(inv_freq|masked_bias|position_ids|attn\.bias|attention\.bias|weight\.(nested_)?(absmax|quant_[\w.]+))$"
)
# These scale the adapter, or choose which of the base model's weights train with it.
_ADAPTER_SETTINGS = ("r", "lora_alpha", "use_rslora", "use_dora", "alpha_pattern", "bias", "modules_to_save")


def check_config(folder: Path, model: Any) -> None:
    """Refuse the differences that names and shapes would not show."""
    model_type = read_json(folder / "config.json").get("model_type", model.config.model_type)
    if model_type != model.config.model_type:
        raise Unreadable(f"it is a {model_type} model, and this is a {model.config.model_type} model")
    if not hasattr(model, "peft_config"):
        return
    adapter = read_json(folder / ADAPTER_CONFIG)
    for setting in filter(adapter.__contains__, _ADAPTER_SETTINGS):
        theirs, ours = adapter[setting], getattr(model.active_peft_config, setting)
        if (theirs or None) != (ours or None):
            raise Unreadable(f"its adapter has {setting} {theirs}, and this run's has {ours}")


def frozen_token_rows(model: Any, tensors: Mapping[str, Saved]) -> dict[str, Saved]:
    """The token rows that `model` trains beside its adapter and the checkpoint kept frozen, from its whole tables."""
    found, tied = {}, tied_names(model)
    for prefix, module in model.named_modules():
        name, table_name = f"{prefix}.trainable_tokens_delta.default", f"{prefix}.base_layer.weight"
        table = tensors.get(tied.get(table_name, table_name))
        if not hasattr(module, "trainable_tokens_delta") or name in tensors or name in tied or table is None:
            continue
        count, width = table.shape
        saved_tokens = takewhile(count.__gt__, module.token_indices["default"])  # Later ones keep their first values.
        if rows := [table.read(token * width, (token + 1) * width) for token in saved_tokens]:
            found[name] = from_tensor(torch.stack(rows))
    return found


def trained_weights(model: Any, tensors: Mapping[str, Saved]) -> dict[str, Saved]:
    """Those of `tensors` that `model` trains, in its order. Only the vocabulary may be smaller than the model's."""
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    lora_there, lora_here = (any(".lora_" in name for name in names) for names in (tensors, trained))
    if lora_there != lora_here:
        if lora_there:
            raise Unreadable("it holds a LoRA adapter, and this run trains a whole model")
        raise Unreadable("it holds a whole model, and this run trains a LoRA adapter")
    if missing := [name for name in trained if name not in tensors]:
        raise Unreadable(f"it lacks {some(missing)}")
    known = {name for name, _ in (*model.named_parameters(), *model.named_buffers(remove_duplicate=False))}
    if extra := [name for name in tensors if name not in known and not _CONSTANTS.search(name)]:
        raise Unreadable(f"it has {some(extra)}, which this model lacks")

    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    per_token = {id(parameter) for module in ends if module is not None for parameter in module.parameters()}
    for name, parameter in trained.items():
        theirs, ours = tensors[name].shape, tuple(parameter.shape)
        if theirs == ours:
            continue
        if id(parameter) not in per_token or theirs[1:] != ours[1:] or 0 in theirs:
            raise Unreadable(f"its {name} has the shape {theirs}, and this model's has {ours}")
        if theirs > ours:
            raise Unreadable(
                f"its vocabulary has {theirs[0]} tokens, and this model's has only {ours[0]}. "
                "Add the same tokens, or give --tokenizer_name the tokenizer that it was trained with"
            )
    return {name: tensors[name] for name in trained}


def check_none_frozen(trained_there: Collection[str], trained_here: Collection[str]) -> None:
    """A frozen parameter is loaded from the base model, which would undo its training without a word."""
    if frozen := [name for name in trained_there if name not in trained_here]:
        raise Unreadable(f"it trained {some(frozen)}, which this run keeps frozen")


def some(names: Collection[str]) -> str:
    first = next(iter(names))
    return first if len(names) == 1 else f"{first} and {len(names) - 1} more"
