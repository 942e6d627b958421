"""How a flag is declared, and the rules that its value is held to."""

from collections.abc import Mapping
from dataclasses import Field, field
from math import isfinite
from os import PathLike, fspath
from typing import Any

from ..errors import UserError

STRATEGIES = ("no", "steps", "epoch")


def flag(default: Any, text: str, *aliases: str, **rules: Any) -> Any:
    """A field with its help text. Rules: `choices`, `least`, `below`, and `group`, which opens a help section."""
    return field(default=default, metadata={"help": text, "aliases": aliases, **rules})


def checked_value(spec: Field[Any], value: Any) -> Any:
    """`value` as the field holds it, once it has passed the field's rules."""
    value = _normalise(value, several=isinstance(spec.default, tuple))
    if value is not None:
        _check_rules(spec.name, value, spec.metadata)
    return value


def _normalise(value: Any, several: bool) -> Any:
    if several:
        return tuple(map(fspath, [value] if isinstance(value, str | PathLike) else value or ()))
    return fspath(value) if isinstance(value, PathLike) else value


def _check_rules(name: str, value: Any, rules: Mapping[str, Any]) -> None:
    if "choices" in rules and value not in rules["choices"]:
        raise UserError(f"--{name} {value} is not supported. Choose from: {', '.join(rules['choices'])}.")
    if "least" in rules and not (isfinite(value) and value >= rules["least"]):
        raise UserError(f"--{name} must be at least {rules['least']}, not {value}.")
    if "below" in rules and value >= rules["below"]:
        raise UserError(f"--{name} must be below {rules['below']}, not {value}.")
