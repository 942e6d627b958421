"""Splits a command line into flags and their words, and prints --help. What the words mean is settled elsewhere."""

import argparse
import difflib
from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from typing import Any, NoReturn

from ..config import Config
from ..errors import UserError, shortened
from . import other_flags, translations
from .values import FIELDS, kind_of

_SIMILAR = 0.8  # difflib's own 0.6 takes --packing for --with_tracking.
# Other trainers' names whose nearest spelling here does something else.
_MEANT = {
    **dict.fromkeys(("special_tokens", "add_special_tokens", "additional_special_tokens"), "add_tokens"),
    **dict.fromkeys(("new_special_tokens", "extra_special_tokens", "tokens"), "add_tokens"),
    "max_samples": "max_train_samples",
    "max_tokens": "model_max_length",
    "max_new_tokens": "sample_max_new_tokens",
    "batch_size": "per_device_train_batch_size",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(shortened(f"{message[0].upper()}{message[1:]}."))


@dataclass
class Spelled:
    """Flags as a command line or a file has them: in order, by the name that was used, and with values as text."""

    flags: list[tuple[str, list[str]]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    config_file: str | None = None
    lists_defaults: bool = False  # Whether the flags include those that nobody gave.


def known_names() -> list[str]:
    return [*FIELDS, "config", *translations.TRANSLATIONS, *other_flags.NAMES]


def names_config_file(word: str) -> bool:
    """Whether a command's first word is a file of flags, which needs no --config before it."""
    return not word.startswith("-") and word.lower().endswith((".yaml", ".yml", ".json"))


def split_command_line(argv: Sequence[str], defaults: Mapping[str, Any]) -> Spelled:
    """`defaults` are shown by --help in place of those of `Config`."""
    # The deepspeed launcher puts --local_rank first. It only repeats LOCAL_RANK.
    words = [_respell(word) for word in argv if not word.startswith("--local_rank=")]
    if words and names_config_file(words[0]):
        words.insert(0, "--config")
    namespace, unknown = _parser(defaults).parse_known_args(words, argparse.Namespace(flags=[], config=[]))
    spelled = Spelled(namespace.flags, _describe_unknown(unknown))
    if len(namespace.config) > 1:
        spelled.problems.append(f"Give one configuration file, not {' and '.join(namespace.config)}.")
    elif namespace.config:
        spelled.config_file = namespace.config[0]
    return spelled


class _Collect(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        words = values if isinstance(values, list) else [values]
        namespace.flags.append((option_string.removeprefix("--"), words))


def _parser(defaults: Mapping[str, Any]) -> Parser:
    parser = Parser(
        usage="%(prog)s [FILE.yaml] --model_name_or_path MODEL --data_path DATA --output_dir OUT [flags]",
        description="Fine-tune a causal language model. Rerun the same command to resume, on any hardware.",
        epilog="Switches stand alone or take True or False. The other flags of transformers and TRL are accepted "
        "where they change nothing or have a meaning here, and refused by name where they do not.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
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
        group.add_argument(*names, action=_Collect, help=text.replace("%", "%%"), **_form(spec))
    for name in (*translations.TRANSLATIONS, *other_flags.NAMES):
        parser.add_argument(f"--{name}", action=_Collect, nargs="*", help=argparse.SUPPRESS)
    return parser


def _form(spec: Field[Any]) -> dict[str, Any]:
    kind = kind_of(spec)
    if kind is bool:
        return {"nargs": "?", "const": "True", "metavar": "BOOL"}
    if spec.name == "fsdp":  # transformers 5 made it a switch, and still takes the older options.
        return {"nargs": "?", "const": "True", "metavar": "X"}
    if kind is tuple:
        return {"nargs": "+", "metavar": "X"}
    if kind is Mapping:
        return {"metavar": "JSON"}
    return {"metavar": "N" if kind in (int, float) else "X"}


def help_text(spec: Field[Any]) -> str:
    if "choices" in spec.metadata:
        return f"{spec.metadata['help']} One of: {', '.join(spec.metadata['choices'])}."
    return spec.metadata["help"]


def shown_default(default: Any) -> str:
    """Empty for a flag that is off or unset by default."""
    if default is False or default is None:
        return ""
    return " ".join(map(str, default)) if isinstance(default, tuple | list) else str(default)


def _respell(word: str) -> str:
    """transformers' parser takes dashes for underscores, and --no_X to turn off a switch that is on by default."""
    name, equals, value = word.removeprefix("--").partition("=")
    if not word.startswith("--") or " " in name:
        return word
    name = name.replace("-", "_")
    known = known_names()
    if name in known:
        return f"--{name}{equals}{value}"
    if name.startswith("no_") and name[3:] in known and not equals:
        return f"--{name[3:]}=False"
    return word


def _describe_unknown(words: list[str]) -> list[str]:
    problems = []
    for index, word in enumerate(words):
        if word.startswith("-") and word.lstrip("-")[:1].isalpha():
            flag = word.partition("=")[0]
            problems.append(f"Unknown flag {flag}.{hint(flag.lstrip('-'), prefix='--')}")
        elif index == 0:  # A later one is taken for the value of an unknown flag.
            problems.append(f"Unexpected argument {word!r}. Quote a value that holds spaces.")
    return problems


def hint(name: str, prefix: str) -> str:
    """A sentence that suggests a flag which does something, or nothing if none is close to `name`."""
    name = name.replace("-", "_").lower()
    useful = [*FIELDS, "config", *translations.TRANSLATIONS]
    nearest = [_MEANT[name]] if name in _MEANT else difflib.get_close_matches(name, useful, 1, _SIMILAR)
    if not nearest:
        # A shortened name, such as --epochs, is a hint only if it is the end of one flag.
        nearest = [spec.name for spec in fields(Config) if spec.name.endswith(f"_{name}")]
    return f" Did you mean {prefix}{nearest[0]}?" if len(nearest) == 1 else ""
