"""Published files that transformers cannot load as they are, and that are converted as they are read.

A family that trains and exports as another architecture is a module with the public names of internlm2.py.
"""

from collections.abc import Collection, Mapping
from typing import Any

from . import internlm2
from .internlm2 import FindFile

_FAMILIES: tuple[Any, ...] = (internlm2,)
# For `AutoTokenizer.from_pretrained`. Given a tekken.json, it would wrap mistral_common where that is installed, and
# that wrapper has no token offsets, no Jinja template and no way to add tokens.
STOCK_BACKEND = {"mistral_format": False}


def for_settings(published: Mapping[str, Any]) -> Any:
    """Return the conversion module for the model whose config.json this is, or None if it needs none."""
    return next((family for family in _FAMILIES if published.get("model_type") == family.MODEL_TYPE), None)


def for_weights(stored: Collection[str], config: Any) -> Any:
    """Return the conversion module for weights with these stored tensor names, or None if they need none."""
    if getattr(config, "auto_map", None):  # Remote code may hold such a model, under its published names.
        return None
    return next((family for family in _FAMILIES if family.MARKER in stored), None)


def converted_tokenizer(find: FindFile) -> Any:
    """Build the model's tokenizer if AutoTokenizer would get it wrong, or else return None."""
    for family in _FAMILIES:
        if family.has_tokenizer(find):
            return family.load_tokenizer(find)
    if find("tokenizer_config.json") or not find("tekken.json"):
        return None
    # From Mistral's tekken.json alone, AutoTokenizer gets no BOS, EOS or template.
    from transformers.integrations.mistral import convert_tekken_tokenizer

    tokenizer = convert_tekken_tokenizer(str(find("tekken.json")))
    tokenizer.add_bos_token = True  # mistral_common begins every text with it, and the conversion does not.
    return tokenizer


def converted_layer_names(name: str, present: Collection[str]) -> tuple[str, ...]:
    """Return the names that a published layer has after conversion, if all are `present`, or else its own name."""
    for family in _FAMILIES:
        names = family.LAYER_NAMES.get(name, ())
        if names and name not in present and all(each in present for each in names):
            return names
    return (name,)
