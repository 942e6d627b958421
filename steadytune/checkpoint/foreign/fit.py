"""Check that a checkpoint belongs to the model that is about to be trained."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from .detect import read_json
from .saved import Saved, Unreadable

# Constants that transformers 4 saved beside the weights, and that today's models compute.
_OLD_BUFFERS = re.compile(r"\.(inv_freq|masked_bias|position_ids|attn\.bias|attention\.bias)$")


def check_config(folder: Path, model: Any) -> None:
    """Refuse the differences that names and shapes would not show."""
    model_type = read_json(folder / "config.json").get("model_type", model.config.model_type)
    if model_type != model.config.model_type:
        raise Unreadable(f"it is a {model_type} model, and this is a {model.config.model_type} model")
    adapter = read_json(folder / "adapter_config.json")
    if adapter and not hasattr(model, "peft_config"):
        raise Unreadable("it holds a LoRA adapter, and this run trains the whole model")
    for setting in ("r", "lora_alpha", "use_rslora"):
        if setting in adapter and adapter[setting] != (ours := getattr(model.active_peft_config, setting)):
            raise Unreadable(f"its adapter has {setting} {adapter[setting]}, and this run's has {ours}")


def trained_weights(model: Any, tensors: Mapping[str, Saved]) -> dict[str, Saved]:
    """Those of `tensors` that `model` trains, in its order. Only the vocabulary may be smaller than the model's."""
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if missing := [name for name in trained if name not in tensors]:
        raise Unreadable(f"it lacks {some(missing)}")
    known = {name for name, _ in (*model.named_parameters(), *model.named_buffers(remove_duplicate=False))}
    if extra := [name for name in tensors if name not in known and not _OLD_BUFFERS.search(name)]:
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
            raise Unreadable(f"its vocabulary has {theirs[0]} tokens, and this model's has only {ours[0]}")
    return {name: tensors[name] for name in trained}


def some(names: Collection[str]) -> str:
    first = next(iter(names))
    return first if len(names) == 1 else f"{first} and {len(names) - 1} more"
