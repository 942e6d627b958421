"""How a flag is declared, how its value is converted and checked, and how a `Config` knows that it was given."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import Field, InitVar, dataclass, field, fields
from functools import cache
from itertools import takewhile
from operator import attrgetter
from os import PathLike, fspath
from os.path import expanduser, realpath
from typing import Annotated, Any, Literal, Self

import pydantic

from ..errors import UserError

# Past these, counts overflow torch's 64-bit sizes, and learning rates its 32-bit floats.
LARGEST_COUNT = 10**12
_LARGEST: dict[Any, float] = {int: LARGEST_COUNT, int | None: LARGEST_COUNT, float: 1e30, float | None: 1e30}
_PATH_ENDINGS = ("_path", "_dir", "_checkpoint")
_OTHER_PATHS = ("tokenizer_name", "config_name", "dataset_name", "template", "deepspeed", "dump_labels")
# One slash is enough, since `Path("s3://bucket")` is "s3:/bucket". One letter before the colon is a drive.
_URL = re.compile(r"[a-z][a-z0-9+.:-]+:/", re.IGNORECASE)
_OFF = (None, False, (), "", "none", "auto")


def flag(default: Any, text: str, *aliases: str, secret: bool = False, **rules: Any) -> Any:
    """Declare a dataclass field that is also a flag, with its help text and its aliases.

    Rules: `choices`, `least`, `below`, `written` for a path that a run writes to, and `group` to open a help section.
    """
    # Whatever lists a run's flags must leave out those with repr=False.
    return field(default=default, repr=not secret, metadata={"help": text, "aliases": aliases, **rules})


def checked_value(spec: Field[Any], value: Any, name: str | None = None) -> Any:
    """Convert `value` to the field's type, and raise if it breaks a rule. `name` is the flag as it was spelled."""
    if isinstance(spec.default, tuple):
        value = tuple(_checked_if_path(spec, item) for item in _as_items(value))
    elif value is None:
        return None
    return converted(name or spec.name, _constrained_type(spec), _checked_if_path(spec, value))


def converted(name: str, kind: Any, value: Any) -> Any:
    """Convert `value` to the type `kind`, or raise a `UserError` about the flag `name`."""
    try:
        return _type_adapter(kind).validate_python(value)
    except pydantic.ValidationError as errors:
        error = errors.errors()[0]
        rule = error["msg"].removeprefix("Input ").partition(", unable to")[0]
        raise UserError(f"--{name} {rule}, not {error['input']!r:.40}.") from None


@cache
def _type_adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(kind, config=pydantic.ConfigDict(coerce_numbers_to_str=True))


@cache
def _constrained_type(spec: Field[Any]) -> Any:
    """Return the field's type with its choices or its bounds, for pydantic to check."""
    rules = spec.metadata
    if "choices" in rules:
        return Literal[tuple(rules["choices"])]
    largest = _LARGEST.get(spec.type)
    if largest is None:
        return spec.type
    least, most = rules.get("least", -largest), None if spec.name.endswith("seed") else largest
    return Annotated[spec.type, pydantic.Field(ge=least, le=most, lt=rules.get("below"))]


def _as_items(value: Any) -> Iterable[Any]:
    """Return the items of a list flag's value: one for a single value, and KEY=VALUE texts for a mapping."""
    if isinstance(value, Mapping):
        return [f"{key}={item}" for key, item in value.items()]
    if not isinstance(value, Iterable) or isinstance(value, str):
        return [] if value is None else [value]
    return value


def _checked_if_path(spec: Field[Any], value: Any) -> Any:
    """Return `value` as a checked path in text form if the field is a path, and else as it is."""
    if isinstance(value, PathLike):
        value = fspath(value)
    if isinstance(value, Mapping) and isinstance(spec.default, tuple):
        raise UserError(
            f"{spec.name} takes text or paths. Rows that are in memory go to steadytune.train as train_rows and "
            "eval_rows."
        )
    # Trainer takes True for "the newest", and scripts pass False, None or "" for no folder. A run does both anyway.
    if spec.name == "resume_from_checkpoint" and str(value).lower() in ("true", "false", "latest", "none", ""):
        return None
    if not isinstance(value, str) or not (spec.name.endswith(_PATH_ENDINGS) or spec.name in _OTHER_PATHS):
        return value
    if spec.name == "template" and is_jinja(value):
        return value
    is_json = spec.name == "deepspeed" and value.lstrip().startswith("{")
    path = value.encode(errors="replace")
    is_too_long = len(path) > 4096 or any(len(name) > 255 for name in path.split(b"/"))  # Messages quote a path whole.
    if is_too_long and not is_json:
        advice = " A template's text goes to --template." if is_jinja(value) else ""
        raise UserError(f"--{spec.name} takes a path, not a text of {len(value):,} characters.{advice}")
    check = path_to_write if spec.metadata.get("written") else checked_path
    return value if value == spec.default else check(f"--{spec.name}", value)


def is_jinja(text: str) -> bool:
    """Return whether `text` is a Jinja template itself, and not the name of one."""
    return "{{" in text or "{%" in text


def path_to_write(what: str, text: str) -> str:
    """Return `checked_path` of a place to write. Raise for a URL, which would become a local folder such as `s3:`."""
    if _URL.match(text):
        raise UserError(
            f"{what} {text} is a URL, and steadytune writes only to the file system. Give a local path and upload it "
            "afterwards, or mount the storage."
        )
    return checked_path(what, text)


def checked_path(what: str, text: str) -> str:
    """Return the path `text` with `~` expanded, and raise if it is empty or not valid. `what` names it in errors."""
    if not text.strip():
        raise UserError(f"{what} is empty, as when a shell variable is not set. Give a path, or leave it out.")
    if "\0" in text:
        raise UserError(f"{what} holds a null character.")
    path = expanduser(text)
    whole = realpath(path) if what == "--output_dir" else path
    try:
        whole.encode()
    except UnicodeError:
        raise UserError(f"{what} {whole} is not UTF-8, which safetensors and tokenizers need. Rename it.") from None
    return path


def json_object(what: str, text: str | bytes) -> dict[str, Any]:
    """Parse `text` as a JSON object without repeated keys, or raise a `UserError` about `what`."""
    try:
        value = json.loads(text, object_pairs_hook=dict_without_duplicates)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{what} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise UserError(f"{what} must be a JSON object.")
    return value


def dict_without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return `pairs` as a dict, and raise ValueError if a key occurs twice."""
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"it has {repeated[0]} twice")
    return dict(pairs)


@dataclass(frozen=True, kw_only=True)
class GivenSettings:
    """The last base of `Config`. A setting is given if the constructor or `dataclasses.replace` named it.

    `replace` calls the constructor with every field: first the caller's changes, and then the others in their order.
    `_given_before` is the first of those others. So it carries the earlier names over, and shows where the changes end.
    """

    __slots__ = ("_named",)  # A slot, so that `vars(config)` holds the settings alone.
    _given_before: InitVar[Collection[str]] = property(attrgetter("_named"))  # noqa: RUF009

    def __new__(cls, **settings: Any) -> Self:
        """Create the object, and record the names of the settings that the caller gave."""
        config = super().__new__(cls)
        changed = takewhile(lambda name: name != "_given_before", settings)
        object.__setattr__(config, "_named", {*changed, *settings.get("_given_before", ())})
        return config

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        """Restore a copied or unpickled object. Python itself would assign to the slot, which is frozen."""
        settings, slots = state
        for name, value in (settings | slots).items():
            object.__setattr__(self, name, value)

    @property
    def given(self) -> dict[str, Any]:
        """Return the settings that were given, by name. A default of None or () always means "not given"."""
        given = {}
        for spec in fields(self):
            value = getattr(self, spec.name)
            is_unset = spec.default in (None, ()) and value == spec.default
            if spec.name in self._named and not is_unset:  # type: ignore[attr-defined]
                given[spec.name] = value
        return given

    def asks_for(self, name: str) -> bool:
        """Return whether the setting was given, and not merely to turn it off, as in `--fp16 False`."""
        return self.given.get(name) not in _OFF
