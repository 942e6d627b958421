"""What makes two runs the same run: their data, their model and their adapter. The hardware is no part of it."""

from collections.abc import Mapping
from typing import Any

from ..data.identity import data_differences
from ..model.identity import adapter_differences, model_differences
from ..model.parameters import trained
from ..state import StateReader


def differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    return [
        *data_differences(saved["data"], current["data"]),
        *model_differences(saved["model"], current["model"]),
        *adapter_differences(saved, current),
    ]


def misfits(reader: StateReader, model: Any) -> list[str]:
    """Why saved weights cannot start a new run of `model`. Only the vocabulary may have grown."""
    shapes = {name: tuple(parameter.shape) for name, parameter in trained(model).items()}
    frozen = dict(model.named_parameters()).keys() - shapes.keys()
    vocabulary = model.config.get_text_config().vocab_size
    found = []
    if not hasattr(model, "peft_config"):  # An adapter may gain rows for new tokens.
        found += [f"they lack {name}" for name in shapes if name not in reader.shapes]
    for name, saved in reader.shapes.items():
        shape = shapes.get(name)
        if shape == saved or name in frozen:
            continue
        per_token = shape is not None and (shape[:1] == (vocabulary,) or "trainable_tokens" in name)
        if not (per_token and shape and saved[1:] == shape[1:] and saved < shape):
            found.append(f"{name} has the shape {saved} there, and {shape or 'no place'} here")
    return found
