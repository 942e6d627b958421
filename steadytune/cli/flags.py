"""From a command line and the launcher's environment to a `Config`."""

import argparse
import difflib
import json
from collections.abc import Mapping, Sequence
from dataclasses import Field, fields
from types import UnionType
from typing import Any, NoReturn, get_args, get_origin

from ..config import Config
from ..engines.zero import config as zero_config
from ..errors import UserError
from . import other_flags
from .launcher import accelerate_settings


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}.")


def parse_flags(
    argv: Sequence[str], environment: Mapping[str, str], defaults: Mapping[str, Any]
) -> tuple[Config, list[str]]:
    """The configuration, and what to tell the user about flags that change nothing.

    A flag that is absent takes its value from the launcher, else from the DeepSpeed file, else from `defaults`.
    """
    parser = _parser(defaults)
    namespace, unknown = parser.parse_known_args([_respell(argument) for argument in argv])
    if unknown:
        raise UserError(_unknown(unknown))
    given = vars(namespace)
    notes = other_flags.settle({name: given.pop(name) for name in list(given) if name in other_flags.NAMES})
    _translate(given)
    given = accelerate_settings(environment, given) | given
    if given.get("deepspeed"):
        given = zero_config.stated_flags(zero_config.read(given["deepspeed"]), given) | given
    return Config(**{**defaults, **given}), notes


def _parser(defaults: Mapping[str, Any]) -> Parser:
    parser = Parser(
        usage="%(prog)s --model_name_or_path MODEL --data_path DATA --output_dir OUT [flags]",
        description="Fine-tune a causal language model. Rerun the same command to resume, on any hardware.",
        epilog="Switches stand alone or take True or False. transformers' other flags are accepted where they "
        "change nothing, and refused by name where they would.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
        formatter_class=lambda prog: argparse.HelpFormatter(prog, max_help_position=44),
    )
    for spec in fields(Config):
        if "group" in spec.metadata:
            group = parser.add_argument_group(spec.metadata["group"])
        names = [f"--{name}" for name in (spec.name, *spec.metadata["aliases"])]
        group.add_argument(
            *names, dest=spec.name, help=_help(spec, defaults.get(spec.name, spec.default)), **_form(spec)
        )
    parser.add_argument("--checkpointing_steps", help=argparse.SUPPRESS)
    for name in other_flags.NAMES:
        parser.add_argument(f"--{name}", nargs="*", help=argparse.SUPPRESS)
    return parser


def _form(spec: Field[Any]) -> dict[str, Any]:
    kind = get_args(spec.type)[0] if isinstance(spec.type, UnionType) else spec.type
    if kind is bool:
        return {"type": boolean, "nargs": "?", "const": True, "metavar": "BOOL"}
    if get_origin(kind) is tuple:
        return {"nargs": "+", "action": "extend", "metavar": "X"}
    if get_origin(kind) is Mapping:
        return {"type": json_object, "metavar": "JSON"}
    return {"type": kind, "metavar": "X" if kind is str else "N"}


def _help(spec: Field[Any], default: Any) -> str:
    choices = f" One of: {', '.join(spec.metadata['choices'])}." if "choices" in spec.metadata else ""
    shown = "" if default in (None, "", ()) or default is False else f" Default: {default}."
    return spec.metadata["help"] + choices + shown


def boolean(text: str) -> bool:
    if (value := other_flags.truth(text)) is None:
        raise argparse.ArgumentTypeError(f"expected True or False, not {text!r}")
    return value


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError(text)
    return value


def _respell(argument: str) -> str:
    """transformers' parser takes dashes for underscores, and --no_X to turn off a switch that is on by default."""
    name, equals, value = argument.removeprefix("--").partition("=")
    if not argument.startswith("--") or " " in name:
        return argument
    name = name.replace("-", "_")
    known = _names()
    if name not in known and name.startswith("no_") and name[3:] in known and not equals:
        return f"--{name[3:]}=False"
    return f"--{name}{equals}{value}" if name in known else argument


def _names() -> list[str]:
    own = [name for spec in fields(Config) for name in (spec.name, *spec.metadata["aliases"])]
    return [*own, "checkpointing_steps", *other_flags.NAMES]


def _unknown(arguments: list[str]) -> str:
    flags = [argument.partition("=")[0] for argument in arguments if argument.startswith("-")]
    if not flags:
        return f"Unexpected argument {arguments[0]!r}. Quote a value that holds spaces."
    name = flags[0].lstrip("-").replace("-", "_").lower()
    nearest = difflib.get_close_matches(name, _names(), 1) or [each for each in _names() if name in each.split("_")]
    return f"Unknown flag {flags[0]}. " + (f"Did you mean --{nearest[0]}?" if nearest else "--help lists the flags.")


def _translate(given: dict[str, Any]) -> None:
    """Spellings that are more than another name for a field."""
    if (every := given.pop("checkpointing_steps", None)) is not None:
        if every != "epoch" and not every.isdecimal():
            raise UserError(f"--checkpointing_steps takes a number or epoch, not {every!r}.")
        meaning = (
            {"save_strategy": "epoch"} if every == "epoch" else {"save_strategy": "steps", "save_steps": int(every)}
        )
        for name, value in meaning.items():
            if given.setdefault(name, value) != value:
                raise UserError(f"--checkpointing_steps {every} contradicts --{name} {given[name]}.")
    if given.get("resume_from_checkpoint", "").lower() in ("true", "latest", "none"):
        del given["resume_from_checkpoint"]  # These ask for what a run does anyway.
    for name in ("report_to", "lora_target_modules", "fsdp_transformer_layer_cls_to_wrap"):
        if name in given:
            given[name] = [part for value in given[name] for part in value.split(",") if part]
