"""Converts the words that follow a flag to the value of its `Config` field."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import Field, fields
from types import UnionType
from typing import Any, get_args, get_origin

from ..config import Config
from ..config.declaration import converted, json_object
from ..errors import UserError

# Each field under its own name, and under each of its aliases.
FIELDS = {name: spec for spec in fields(Config) for name in (spec.name, *spec.metadata["aliases"])}
LIST_FLAGS = {name for name, spec in FIELDS.items() if isinstance(spec.default, tuple)}
# Lists of names, which scripts also write with commas. Paths, tokens and prompts may hold a comma, and are not split.
_COMMA_SEPARATED = (
    "report_to",
    "lora_target_modules",
    "lora_target_parameters",
    "lora_modules_to_save",
    "fsdp_transformer_layer_cls_to_wrap",
)


def field_type(spec: Field[Any]) -> Any:
    """Return the field's type without `| None` and its parameters: bool, int, float, str, tuple or Mapping."""
    kind = get_args(spec.type)[0] if isinstance(spec.type, UnionType) else spec.type
    return get_origin(kind) or kind


def field_value(name: str, words: Sequence[str]) -> Any:
    """Return the words after the flag `name` as a list, a dict or one text, for `checked_value` to convert."""
    spec = FIELDS[name]
    if spec.name in _COMMA_SEPARATED:
        return " ".join(words).replace(",", " ").split()
    if name in LIST_FLAGS:
        return list(words)
    if spec.name == "fsdp":
        options = " ".join(words)  # A file may hold them as a list.
        return "" if bool_or_none(options) is False else options
    if field_type(spec) is Mapping:
        return json_object(f"--{name}", one_word(name, words))
    return one_word(name, words)


def one_word(name: str, words: Sequence[str]) -> str:
    """Return the only word after the flag `name`, and raise if there are more or none."""
    if len(words) != 1:
        raise UserError(f"--{name} takes one value, not {len(words)}.")
    return words[0]


def bool_or_none(text: str) -> bool | None:
    """Parse `text` as a bool, and return None if it is not one."""
    with suppress(UserError):
        return converted("", bool, text)
    return None


def switch_value(name: str, words: Sequence[str]) -> bool:
    """Parse the word after the switch `name` as a bool. A switch that stands alone is on."""
    return converted(name, bool, one_word(name, words)) if words else True
