"""Reads a YAML or JSON file of flags into the words that a command line would have."""

import json
import re
from collections.abc import MutableMapping
from typing import Any, ClassVar

import yaml

from ..config.declaration import checked_path
from ..errors import UserError, one_line
from .parser import Spelled, hint, known_names
from .values import FIELDS, kind_of

_MOST_BYTES = 2**20  # Anything larger is the training data, given in the wrong place.
_NULL = "tag:yaml.org,2002:null"
_KEPT_TAGS = (_NULL, "tag:yaml.org,2002:merge")


class _Mistake(Exception):
    """Valid YAML or JSON that does not say what was meant."""

    def __init__(self, node: yaml.Node, cause: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {cause}")


class _TextLoader(yaml.SafeLoader):
    """Leaves values as text. YAML's own rules make False of `save_strategy: no`, and 7 of `run_name: 007`."""

    yaml_implicit_resolvers: ClassVar[dict[str, list[Any]]] = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        if is_alias and not isinstance(node, yaml.ScalarNode):
            # A few lines of these can stand for more than memory holds.
            raise yaml.YAMLError("an alias (*name) may stand for a single value only")
        if isinstance(node, yaml.MappingNode):
            _check_keys(node)
            for key, value in node.value if parent is None else ():
                _check_items(_flag_name(key.value), value)
        return node


def _check_keys(mapping: yaml.MappingNode) -> None:
    """Parsers keep only the last value of a key. So would a flag that is given under two of its names."""
    seen: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    for key, value in mapping.value:
        name = _flag_name(key.value)
        if name in FIELDS and kind_of(FIELDS[name]) is not tuple:
            name = FIELDS[name].name
        first, first_value = seen.setdefault(name, (key, value))
        if first is not key and (first.value == key.value or first_value.value != value.value):
            raise _Mistake(key, f"{key.value} repeats {first.value} of line {first.start_mark.line + 1}. Give it once.")


def _check_items(name: str, value: yaml.Node) -> None:
    """The items of a flag's list are words."""
    if name not in FIELDS or kind_of(FIELDS[name]) is not tuple or isinstance(value, yaml.ScalarNode):
        return
    for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
        if not isinstance(item, yaml.ScalarNode):
            raise _Mistake(item, f'an item of {name} is not text. Put quotes around [, {{ and :, as in "[PAD]".')
        if item.tag == _NULL:
            raise _Mistake(item, f"an item of {name} is empty. Remove it, or put quotes around null, ~ and #.")


def _flag_name(key: object) -> str:
    return str(key).replace("-", "_")


def _load_json(content: bytes) -> Any:
    settings = json.loads(content)
    # YAML's parser knows the lines. It reads JSON too, once that has no tabs, and each colon is on its key's line.
    text = content.decode(json.detect_encoding(content)).replace("\t", " ")
    yaml.compose(re.sub(r'"(\s+):', r'":\1', text).encode("ascii", "xmlcharrefreplace"), _TextLoader)
    return settings


def read_config_file(path: str, environment: MutableMapping[str, str]) -> Spelled:
    """The file's flags. The variables of its `env` section are set in `environment`."""
    settings = _load(path)
    # The run_config.yaml of earlier releases lists every setting, even one that only a dry run can be given.
    lists_defaults = "ddp_find_unused_parameters" in settings and settings.get("plan_gpus", "") is None
    if lists_defaults:
        settings = _without_ignored(settings)
    _set_variables(settings.pop("env", None) or {}, path, environment)
    spelled = Spelled(lists_defaults=lists_defaults)
    known = set(known_names()) - {"config"}
    for key, value in settings.items():
        name = _flag_name(key)
        if name not in known:
            spelled.problems.append(f"Unknown setting {key} in {path}.{hint(name, prefix='')}")
        elif value == [] and name not in FIELDS:
            continue  # With no words it would pass for a switch that stands alone.
        elif isinstance(value, list):
            spelled.flags.append((name, [_word(item) for item in value]))
        elif value is not None:
            spelled.flags.append((name, [_word(value)]))
    return spelled


def _load(path: str) -> dict[Any, Any]:
    try:
        with open(checked_path("--config", path), "rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the configuration file {path}: {error.strerror}.") from None
    if len(content) > _MOST_BYTES:
        raise UserError(f"{path} is too large for a configuration file (1 MB). Name training data with --data_path.")
    is_json = path.lower().endswith(".json")
    try:
        settings = _load_json(content) if is_json else yaml.load(content, _TextLoader)
    except _Mistake as mistake:
        raise UserError(f"{path}, {mistake}") from None
    except yaml.MarkedYAMLError as error:
        place = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(
            f"{path} is not valid YAML{place}: {error.problem}. Put quotes around text that has : ? # [ or {{ in it."
        ) from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid {'JSON' if is_json else 'YAML'}: {one_line(error)}") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold flags' names with their values. Name training data with --data_path.")
    return settings if is_json else _typed_sections(settings)


def _without_ignored(settings: dict[Any, Any]) -> dict[Any, Any]:
    """An earlier release's run_config.yaml without the values that its run ignored, and that are now refused."""
    ignored = [name for name, value in settings.items() if value == "" and name != "fsdp"]  # A path not given.
    if settings.get("save_strategy") == "no":
        ignored.append("save_minutes")
    return {name: value for name, value in settings.items() if name not in ignored}


def _typed_sections(settings: dict[Any, Any]) -> dict[Any, Any]:
    """A section such as `lr_scheduler_kwargs` goes on as JSON, so no flag's type says what its values are."""
    return {
        key: _typed(value) if isinstance(value, dict) and key != "env" else value for key, value in settings.items()
    }


def _typed(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if not isinstance(value, str):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    for kind in (int, float):
        try:
            return kind(value)
        except ValueError:
            continue
    return value


def _word(value: Any) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict | list) else str(value)


def _set_variables(variables: Any, path: str, environment: MutableMapping[str, str]) -> None:
    if not isinstance(variables, dict):
        raise UserError(f"env in {path} must hold variables' names with their values.")
    for name, value in variables.items():
        try:
            environment[str(name)] = "" if value is None else _word(value)
        except (ValueError, OSError) as error:
            raise UserError(f"Cannot set the variable {name!r} of {path}: {one_line(error)}.") from None
