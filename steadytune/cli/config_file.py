"""Reads a YAML or JSON file of flags into the words that a command line would have."""

import json
import re
from collections.abc import MutableMapping
from contextlib import suppress
from typing import Any

import yaml

from ..config.declaration import checked_path, dict_without_duplicates
from ..errors import UserError, one_line
from .parser import FIELDS, KNOWN_FLAGS, LIST_FLAGS, RawFlags, flag_name

_MAX_BYTES = 2**20  # Anything larger is the training data, given in the wrong place.


def read_config_file(path: str, environment: MutableMapping[str, str]) -> RawFlags:
    """Return the flags in the file, and set the variables of its `env` section in `environment`."""
    settings = _load_settings(path)
    # The run_config.yaml of earlier releases lists every setting, even one that only a dry run can be given.
    lists_defaults = "ddp_find_unused_parameters" in settings and settings.get("plan_gpus", "") is None
    if lists_defaults:  # Its run ignored these values, which are refused now. An empty text was a path not given.
        settings = {name: value for name, value in settings.items() if value != "" or name == "fsdp"}
        if settings.get("save_strategy") == "no":
            settings.pop("save_minutes", None)
    variables = settings.pop("env", None) or {}
    if not isinstance(variables, dict):
        raise UserError(f"env in {path} must hold variables' names with their values.")
    for name, value in variables.items():
        try:
            environment[name] = "" if value is None else _as_word(value)
        except (ValueError, OSError) as error:
            raise UserError(f"Cannot set the variable {name!r} of {path}: {one_line(error)}.") from None

    raw = RawFlags(read_from=path, lists_defaults=lists_defaults)
    first_values: dict[str, Any] = {}  # By field, which several keys may name.
    for key, value in settings.items():
        name = flag_name(key)
        field = FIELDS[name].name if name in FIELDS and name not in LIST_FLAGS else name
        items = value if isinstance(value, list) else [value]
        if name not in KNOWN_FLAGS:
            raw.unknown.append(key)
        elif value is None or (value == [] and name not in FIELDS):
            continue  # With no words it would pass for a switch that stands alone.
        elif first_values.setdefault(field, value) != value:
            raw.problems.append(f"{key} in {path} gives --{field} a second value. Give it once.")
        elif name in LIST_FLAGS and any(isinstance(item, dict | list | None) for item in items):
            raw.problems.append(f'An item of {key} in {path} is empty or not text. Quote it, as in "[PAD]" or "null".')
        else:
            raw.flags.append((name, [_as_word(item) for item in items]))
    return raw


def _load_settings(path: str) -> dict[str, Any]:
    """Parse the file as JSON or YAML, by its name, and return its mapping of keys to values."""
    try:
        with open(checked_path("--config", path), "rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the configuration file {path}: {error.strerror}.") from None
    if len(content) > _MAX_BYTES:
        raise UserError(f"{path} is too large for a configuration file (1 MB). Name training data with --data_path.")
    is_json = path.lower().endswith(".json")
    try:
        if is_json:
            settings = json.loads(content, object_pairs_hook=dict_without_duplicates)
        else:
            settings = _yaml_as_text(yaml.compose(content, yaml.SafeLoader), set())
    except yaml.MarkedYAMLError as error:
        place = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(
            f"{path} is not valid YAML{place}: {error.problem}. Put quotes around text that has : ? # [ or {{ in it."
        ) from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid {'JSON' if is_json else 'YAML'}: {one_line(error)}") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold flags' names with their values. Name training data with --data_path.")
    for key, value in settings.items():
        # A section such as `lr_scheduler_kwargs` goes on as JSON, so no flag's type says what its values are.
        if not is_json and isinstance(value, dict) and key != "env":
            settings[key] = _infer_types(value)
    return settings


def _yaml_as_text(node: yaml.Node | None, visited: set[yaml.Node]) -> Any:
    """Convert a YAML node to dicts and lists whose values are text or None.

    `yaml.safe_load` would make False of `save_strategy: no` and 7 of `run_name: 007`, and drop a repeated key.
    """
    if node is None or node.tag == "tag:yaml.org,2002:null":
        return None
    if not re.fullmatch(r"tag:yaml.org,2002:\w+", node.tag):
        raise ValueError(f"it has the tag {node.tag}")
    if isinstance(node, yaml.ScalarNode):
        return node.value
    if node in visited:  # A few lines of such aliases can stand for more than memory holds.
        raise ValueError("an alias (*name) may stand for a single value only")
    visited.add(node)
    if isinstance(node, yaml.SequenceNode):
        return [_yaml_as_text(item, visited) for item in node.value]
    if any(key.tag == "tag:yaml.org,2002:merge" for key, _ in node.value):
        raise ValueError("merge keys (<<) are not supported. Write each setting out")
    pairs = [(str(_yaml_as_text(key, visited)), _yaml_as_text(value, visited)) for key, value in node.value]
    return dict_without_duplicates(pairs)


def _infer_types(value: Any) -> Any:
    """Return `value` with every text in it that spells a number, true or false converted to that."""
    if isinstance(value, dict):
        return {key: _infer_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_infer_types(item) for item in value]
    for number_type in (int, float):
        with suppress(TypeError, ValueError):
            return number_type(value)
    return {"true": True, "false": False}.get(str(value).lower(), value)


def _as_word(value: Any) -> str:
    """Return `value` as it would be typed on a command line: a dict or a list as JSON."""
    return json.dumps(value) if isinstance(value, dict | list) else str(value)
