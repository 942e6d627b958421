"""From a command line, a configuration file and the launcher's environment to a `Config`."""

from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..config import Config
from ..config.declaration import checked_value
from ..engines.zero import config as zero_config
from ..errors import UserError
from . import other_flags, translations
from .config_file import read_config_file
from .launcher import accelerate_settings
from .parser import Parser, Spelled, split_command_line
from .values import FIELDS, field_value

__all__ = ["Parser", "parse_flags", "read_defaults"]

# Two ways to say one thing. To give the left flag is to withdraw the right ones from a file or a recipe beneath it.
_DISPLACES = {
    "data_path": ("dataset_name", "dataset_config_name", "dataset_train_split", "dataset_test_split"),
    "dataset_name": ("data_path",),
    "eval_data_path": ("eval_fraction", "dataset_test_split"),
    "eval_fraction": ("eval_data_path", "dataset_test_split", "validation_split_percentage"),
    "dataset_test_split": ("eval_data_path", "eval_fraction"),
    "validation_split_percentage": ("eval_fraction",),
    "template": ("chat_template_path",),
    "chat_template_path": ("template",),
    "bf16": ("fp16",),
    "fp16": ("bf16",),
    "deepspeed": ("fsdp",),
    "fsdp": ("deepspeed",),
    "warmup_steps": ("warmup_ratio",),
    "warmup_ratio": ("warmup_steps",),
    "num_train_epochs": ("max_steps",),
    "gradient_accumulation_steps": ("global_batch_size",),
    "resume_from_checkpoint": ("init_from_checkpoint",),
    "init_from_checkpoint": ("resume_from_checkpoint",),
}


@dataclass
class _Findings:
    notes: dict[str, str] = field(default_factory=dict)  # By flag, so that each is spoken of once.
    problems: list[str] = field(default_factory=list)


def parse_flags(
    argv: Sequence[str], environment: MutableMapping[str, str], defaults: Mapping[str, Any]
) -> tuple[Config, list[str]]:
    """The configuration, and what to tell the user about flags that change nothing or mean something else here.

    A flag that is absent takes its value from the configuration file, else from the launcher, else from the DeepSpeed
    file, else from `defaults`. The configuration file's `env` section is set in `environment`.
    """
    command_line = split_command_line(argv, defaults)
    file = read_config_file(command_line.config_file, environment) if command_line.config_file else Spelled()
    findings = _Findings(problems=[*command_line.problems, *file.problems])
    on_command_line = {name for name, _ in command_line.flags}
    file.flags = [(name, words) for name, words in file.flags if name not in on_command_line]
    spelled = dict([*file.flags, *command_line.flags])

    given = _overlay(_read(file, findings), _read(command_line, findings))
    if findings.problems:
        raise UserError(_one_message(findings.problems))
    translations.settle(spelled, given, findings.notes)
    given = accelerate_settings(environment, given) | given
    if given.get("deepspeed"):
        given = zero_config.stated_flags(zero_config.read(given["deepspeed"]), given) | given
    translations.take_precision_from_dtype(spelled, given, findings.notes)
    config = Config(**_overlay(defaults, given))
    translations.compare_with_trl(spelled, {*defaults, *given}, config, findings.notes)
    if config.global_batch_size and "gradient_accumulation_steps" in on_command_line:
        findings.notes["batch"] = "--gradient_accumulation_steps has no effect beside --global_batch_size."
    if config.ddp_find_unused_parameters:
        findings.notes["ddp"] = "--ddp_find_unused_parameters has no effect: DDP always allows unused parameters."
    return config, list(findings.notes.values())


def read_defaults(argv: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """A recipe's own flags, as `defaults` for `parse_flags`, and what to tell the user about them."""
    spelled = split_command_line(argv, {})
    findings = _Findings(problems=spelled.problems)
    if spelled.config_file:
        findings.problems.append(f'A recipe passes a file of flags as: launch "$@" --config {spelled.config_file}')
    defaults = _read(spelled, findings)
    if findings.problems:
        raise UserError(_one_message(findings.problems))
    translations.settle(dict(spelled.flags), defaults, findings.notes)
    return defaults, list(findings.notes.values())


def _read(spelled: Spelled, findings: _Findings) -> dict[str, Any]:
    """The `Config` fields that one source of flags sets. It goes on after a mistake, to find the others too."""
    values: dict[str, Any] = {}
    for name, words in spelled.flags:
        if name in FIELDS:
            try:
                _set_field(values, name, words)
            except UserError as error:
                findings.problems.append(str(error))
    # These come second, because what they mean can depend on the fields, wherever those stand.
    others = {name: words for name, words in spelled.flags if name not in FIELDS}
    for name, words in others.items():
        try:
            if name in translations.NAMES:
                note = translations.translate(name, others, values)
            else:
                note = other_flags.note_or_refuse(name, words)
        except UserError as error:
            findings.problems.append(str(error))
            continue
        if note:
            findings.notes[name] = note
    return values


def _set_field(values: dict[str, Any], name: str, words: list[str]) -> None:
    spec, value = FIELDS[name], field_value(name, words)
    if isinstance(value, list):
        value = values.get(spec.name, []) + value  # A flag that takes several values may be repeated.
    checked_value(spec, value)
    values[spec.name] = value


def _overlay(beneath: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    displaced: set[str] = set()
    for name, value in above.items():
        if _rules_out_its_opposite(name, value):
            displaced.update(_DISPLACES.get(name, ()))
    return {name: value for name, value in beneath.items() if name not in displaced} | dict(above)


def _rules_out_its_opposite(name: str, value: Any) -> bool:
    if name == "resume_from_checkpoint":  # Only a folder does: the other values ask for what a run does anyway.
        return value.lower() not in ("true", "false", "latest", "none", "")
    return value is not False  # --fp16 False says nothing against bf16.


def _one_message(problems: list[str]) -> str:
    problems = list(dict.fromkeys(problems))
    if len(problems) == 1:
        return problems[0]
    return "\n  ".join([f"{len(problems)} flags need a change (--help lists the flags):", *problems])
