"""Families that train and export as another architecture, because transformers has no code for them.

Each is a module with the public names of internlm2.py.
"""

from collections.abc import Collection, Mapping
from typing import Any

from . import internlm2
from .internlm2 import FindFile

_FAMILIES: tuple[Any, ...] = (internlm2,)


def for_settings(published: Mapping[str, Any]) -> Any:
    """Return the conversion module for the model whose config.json this is, or None if it needs none."""
    return next((family for family in _FAMILIES if published.get("model_type") == family.MODEL_TYPE), None)


def for_weights(stored: Collection[str], config: Any) -> Any:
    """Return the conversion module for weights with these stored tensor names, or None if they need none."""
    if getattr(config, "auto_map", None):  # Remote code may hold such a model, under its published names.
        return None
    return next((family for family in _FAMILIES if family.MARKER in stored), None)


def for_tokenizer(find: FindFile) -> Any:
    """Return the conversion module that must load this model's tokenizer, or None."""
    return next((family for family in _FAMILIES if family.has_tokenizer(find)), None)


def converted_layer_names(name: str, present: Collection[str]) -> tuple[str, ...]:
    """Return the names that a published layer has after conversion, if all are `present`, or else its own name."""
    for family in _FAMILIES:
        names = family.LAYER_NAMES.get(name, ())
        if names and name not in present and all(each in present for each in names):
            return names
    return (name,)
