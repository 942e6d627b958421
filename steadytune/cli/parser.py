"""Splits a command line into flags and their words, and prints --help. It converts no values."""

import argparse
import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from types import UnionType
from typing import Any, NoReturn, get_args, get_origin

from ..config import Config
from ..errors import UserError, shortened
from . import other_flags

# Each field under its own name, and under each of its aliases.
FIELDS = {name: spec for spec in fields(Config) for name in (spec.name, *spec.metadata["aliases"])}
LIST_FLAGS = {name for name, spec in FIELDS.items() if isinstance(spec.default, tuple)}
KNOWN_FLAGS = (*FIELDS, *other_flags.NAMES)
_MIN_SIMILARITY = 0.85  # difflib's own 0.6 takes --packing for --with_tracking, and 0.8 --use_ray for --use_lora.
# Other trainers' names whose nearest spelling here does something else.
_INTENDED_FLAGS = {
    **dict.fromkeys(("special_tokens", "add_special_tokens", "additional_special_tokens"), "add_tokens"),
    **dict.fromkeys(("new_special_tokens", "extra_special_tokens", "tokens"), "add_tokens"),
    "max_samples": "max_train_samples",
    "max_tokens": "model_max_length",
    "max_new_tokens": "sample_max_new_tokens",
    "batch_size": "global_batch_size",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Raise a `UserError`, where argparse would print the usage and exit."""
        raise UserError(shortened(f"{message[0].upper()}{message[1:]}."))


@dataclass
class RawFlags:
    """Flags as a command line or a file has them: in order, by the name that was used, and with values as text."""

    flags: list[tuple[str, list[str]]] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)  # Flags or keys that are not known, as they were written.
    problems: list[str] = field(default_factory=list)
    config_file: str | None = None  # The file that a command line names.
    read_from: str | None = None  # The file that holds these flags.
    lists_defaults: bool = False  # Whether the flags include those that nobody gave.

    @property
    def texts(self) -> dict[str, str]:
        """Return the words after each flag as one text. Of a repeated flag the last counts."""
        return {name: " ".join(words) for name, words in self.flags}


def field_type(spec: Field[Any]) -> Any:
    """Return the field's type without `| None` and its parameters: bool, int, float, str, tuple or Mapping."""
    kind = get_args(spec.type)[0] if isinstance(spec.type, UnionType) else spec.type
    return get_origin(kind) or kind


def flag_name(written: str) -> str:
    """Return a flag or a key without its leading dashes, and with underscores: --max-length gives max_length."""
    return written.lstrip("-").replace("-", "_")


def is_config_file(word: str) -> bool:
    """Return whether `word` names a YAML or JSON file. As a command's first word, one needs no --config."""
    return not word.startswith("-") and word.lower().endswith((".yaml", ".yml", ".json"))


def split_command_line(argv: Sequence[str], defaults: Mapping[str, Any]) -> RawFlags:
    """Split `argv` into flags and their words. --help prints `defaults` in place of those of `Config`, and exits."""
    # The deepspeed launcher puts --local_rank first. It only repeats LOCAL_RANK.
    words = [_normalize_flag(word) for word in argv if not word.startswith("--local_rank=")]
    if words and is_config_file(words[0]):
        words.insert(0, "--config")
    namespace, rest = _training_parser(defaults).parse_known_args(words, argparse.Namespace(flags=[], config=[]))
    raw = RawFlags(namespace.flags)
    raw.unknown = [word.partition("=")[0] for word in rest if re.match(r"-+[^\W\d_]", word)]
    if rest and rest[0].partition("=")[0] not in raw.unknown:  # A later word is taken for an unknown flag's value.
        raw.problems.append(f"Unexpected argument {rest[0]!r}. Quote a value that holds spaces.")
    if len(namespace.config) > 1:
        raw.problems.append(f"Give one configuration file, not {' and '.join(namespace.config)}.")
    elif namespace.config:
        raw.config_file = namespace.config[0]
    return raw


class _AppendFlag(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        """Append the flag, by the name that was used, and its words to `namespace.flags`."""
        words = values if isinstance(values, list) else ["True" if values is None else values]  # A bare switch is on.
        namespace.flags.append((option_string.removeprefix("--"), words))


def _training_parser(defaults: Mapping[str, Any]) -> Parser:
    """Build the parser of every training flag, which collects their words as text."""
    parser = Parser(
        usage="%(prog)s [FILE.yaml] --model_name_or_path MODEL --data_path DATA --output_dir OUT [flags]",
        description="Fine-tune a causal language model. Rerun the same command to resume, on any hardware.",
        epilog="Switches stand alone or take True or False. The other flags of transformers and TRL are accepted "
        "where they change nothing or have a meaning here, and refused by name where they do not.",
        allow_abbrev=False,
        formatter_class=lambda prog: argparse.HelpFormatter(prog, max_help_position=44),
    )
    parser.add_argument(
        "--config", action="append", metavar="FILE", help="YAML or JSON file of flags. The command line wins over it."
    )
    for spec in fields(Config):
        if "group" in spec.metadata:
            group = parser.add_argument_group(spec.metadata["group"])
        names = [f"--{name}" for name in (spec.name, *spec.metadata["aliases"])]
        text = help_text(spec)
        if default := shown_default(defaults.get(spec.name, spec.default)):
            text += f" Default: {default}."
        metavar = {bool: "BOOL", int: "N", float: "N", Mapping: "JSON"}.get(field_type(spec), "X")
        text = text.replace("%", "%%")
        group.add_argument(*names, action=_AppendFlag, nargs=_nargs(spec), metavar=metavar, help=text)
    for name in other_flags.NAMES:
        nargs = "?" if name in other_flags.TRANSLATED else "*"
        parser.add_argument(f"--{name}", action=_AppendFlag, nargs=nargs, help=argparse.SUPPRESS)
    return parser


def _nargs(spec: Field[Any]) -> str | None:
    """Return how many words the field's flag takes, as argparse spells it."""
    # transformers 5 made --fsdp a switch, and still takes the older options.
    return "?" if spec.name == "fsdp" else {bool: "?", tuple: "+"}.get(field_type(spec))


def help_text(spec: Field[Any]) -> str:
    """Return the field's help text, followed by its choices if it has any."""
    if "choices" in spec.metadata:
        return f"{spec.metadata['help']} One of: {', '.join(spec.metadata['choices'])}."
    return spec.metadata["help"]


def shown_default(default: Any) -> str:
    """Format a default for --help. It is empty for a flag that is off or unset."""
    if default is False or default is None:
        return ""
    return " ".join(map(str, default)) if isinstance(default, tuple | list) else str(default)


def _normalize_flag(word: str) -> str:
    """Rewrite a known flag's dashes as underscores and --no_X as --X=False, since transformers' parser takes both."""
    flag, equals, value = word.partition("=")
    name = flag_name(flag) if flag.startswith("--") else ""
    if name in KNOWN_FLAGS:
        return f"--{name}{equals}{value}"
    if name.startswith("no_") and name[3:] in KNOWN_FLAGS and not equals:
        return f"--{name[3:]}=False"
    return word


def did_you_mean(unknown: str, prefix: str) -> str:
    """Return a sentence that suggests the flag nearest to `unknown`, or an empty text if none is close."""
    name = flag_name(unknown).lower()
    nearest = difflib.get_close_matches(name, [*FIELDS, "config", *other_flags.TRANSLATED], 1, _MIN_SIMILARITY)
    if name in _INTENDED_FLAGS:
        nearest = [_INTENDED_FLAGS[name]]
    elif not nearest:  # A shortened name, such as --epochs, is a hint only if it is the end of one flag.
        nearest = [spec.name for spec in fields(Config) if spec.name.endswith(f"_{name}")]
    return f" Did you mean {prefix}{nearest[0]}?" if len(nearest) == 1 else ""
