"""From the words that follow a flag to the value of its `Config` field."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import Field, fields
from types import UnionType
from typing import Any, get_args, get_origin

from ..config import Config
from ..errors import UserError

# Each field under its own name, and under each of its aliases.
FIELDS = {name: spec for spec in fields(Config) for name in (spec.name, *spec.metadata["aliases"])}
# Lists of names, which scripts also write with commas. Paths, tokens and prompts may hold a comma, and are not split.
_COMMA_SEPARATED = ("report_to", "lora_target_modules", "lora_modules_to_save", "fsdp_transformer_layer_cls_to_wrap")
# Release 0.1 had no fields for these, and took None, False or an empty word for "not wanted".
_MAY_BE_TURNED_OFF = (
    "neftune_noise_alpha",
    "lora_weight_path",
    "push_to_hub",
    "hub_private_repo",
    "load_best_model_at_end",
    "greater_is_better",
    "auto_find_batch_size",
)


def kind_of(spec: Field[Any]) -> Any:
    """The field's type without `| None` and without its parameters: bool, int, float, str, tuple or Mapping."""
    kind = get_args(spec.type)[0] if isinstance(spec.type, UnionType) else spec.type
    return get_origin(kind) or kind


def field_value(name: str, words: Sequence[str]) -> Any:
    spec = FIELDS[name]
    kind = kind_of(spec)
    if name in _MAY_BE_TURNED_OFF and len(words) == 1:
        if words[0].lower() in ("none", ""):
            return spec.default
        if words[0].lower() == "false" and kind is not bool:
            return spec.default
    if spec.name in _COMMA_SEPARATED:
        return [part for word in words for part in word.split(",") if part]
    if kind is tuple:
        return list(words)
    if spec.name == "fsdp":
        options = " ".join(words)  # A file may hold them as a list.
        return "" if truth(options) is False else options
    if kind is bool:
        return boolean(name, words)
    if kind is Mapping:
        return json_object(name, one_word(name, words))
    if kind in (int, float):
        return number(name, words, kind)
    return one_word(name, words)


def one_word(name: str, words: Sequence[str]) -> str:
    if len(words) != 1:
        raise UserError(f"--{name} takes one value, not {len(words)}.")
    return words[0]


def truth(text: str) -> bool | None:
    if text.lower() in ("true", "t", "yes", "y", "on", "1"):
        return True
    if text.lower() in ("false", "f", "no", "n", "off", "0"):
        return False
    return None


def boolean(name: str, words: Sequence[str]) -> bool:
    """A switch that stands alone is on."""
    value = truth(one_word(name, words)) if words else True
    if value is None:
        raise UserError(f"--{name}: expected True or False, not {words[0]!r}.")
    return value


def number(name: str, words: Sequence[str], kind: type) -> Any:
    word = one_word(name, words)
    try:
        return kind(word)
    except ValueError:
        raise UserError(f"--{name} takes {'a whole' if kind is int else 'a'} number, not {word[:40]!r}.") from None


def json_object(name: str, text: str | bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"--{name} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise UserError(f"--{name} takes a JSON object.")
    return value
