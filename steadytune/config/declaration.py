"""How a flag is declared, and the rules that its value is held to."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import Field, field
from numbers import Real
from os import PathLike, fspath
from os.path import expanduser
from typing import Any

from ..errors import UserError

STRATEGIES = ("no", "steps", "epoch")
# Past these, counts overflow torch's 64-bit sizes and rates its 32-bit floats.
LARGEST_COUNT, _LARGEST_NUMBER = 10**12, 1e30
_PATH_ENDINGS = ("_path", "_dir", "_checkpoint")
_OTHER_PATHS = ("tokenizer_name", "config_name", "dataset_name", "template", "deepspeed", "dump_labels")


def flag(default: Any, text: str, *aliases: str, **rules: Any) -> Any:
    """A field with its help text. Rules: `choices`, `least`, `below`, and `group`, which opens a help section."""
    return field(default=default, metadata={"help": text, "aliases": aliases, **rules})


def checked_value(spec: Field[Any], value: Any) -> Any:
    """`value` as the field holds it, once it has passed the field's rules."""
    if isinstance(spec.default, tuple):
        return tuple(_plain(spec.name, item) for item in _items(spec.name, value))
    if value is not None:
        _check_rules(spec, value)
    return _plain(spec.name, value)


def _items(name: str, value: Any) -> Sequence[Any]:
    if value is None:
        return []
    if isinstance(value, Mapping):
        return [f"{key}={item}" for key, item in value.items()]
    if not isinstance(value, Iterable) or isinstance(value, str):
        return [value]
    items = []
    for item in value:
        if not isinstance(item, str | PathLike | Real):
            raise UserError(
                f"{name} takes text or paths, not a {type(item).__name__}. Rows that are in memory go to "
                "steadytune.train as train_rows and eval_rows."
            )
        items.append(item)
    return items


def _plain(name: str, value: Any) -> Any:
    """Paths become text. The shell leaves `~` as it is in quotes, after `=`, and in configuration files."""
    if isinstance(value, PathLike):
        value = fspath(value)
    if isinstance(value, str) and (name.endswith(_PATH_ENDINGS) or name in _OTHER_PATHS):
        return expanduser(value)
    return value


def _check_rules(spec: Field[Any], value: Any) -> None:
    name, rules = spec.name, spec.metadata
    if "choices" in rules and value not in rules["choices"]:
        raise UserError(f"--{name} {value} is not supported. Choose from: {', '.join(rules['choices'])}.")
    if isinstance(value, int | float) and not name.endswith("seed"):
        largest = LARGEST_COUNT if spec.type in (int, int | None) else _LARGEST_NUMBER
        if abs(value) > largest:
            raise UserError(f"--{name} is too large. The limit is {largest:g}.")
    if "least" in rules and not value >= rules["least"]:  # Written so that NaN fails too.
        raise UserError(f"--{name} must be at least {rules['least']}, not {value}.")
    if "below" in rules and value >= rules["below"]:
        raise UserError(f"--{name} must be below {rules['below']}, not {value}.")
