"""From a command line, a configuration file and the launcher's environment to a `Config`.

The settings that `accelerate launch` passes in the environment.
"""

import json
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..config import EXCLUSIVE, Config
from ..config.declaration import checked_value
from ..engines.zero.config import with_file_values
from ..errors import UserError, shortened
from . import other_flags, translations
from .config_file import read_config_file
from .fsdp_config import strategy_name
from .parser import Spelled, split_command_line
from .values import FIELDS, field_value, truth

# To give the left flag is to withdraw the right one from a file or a recipe beneath it.
_DISPLACES = (
    *EXCLUSIVE,
    *((second, first) for first, second in EXCLUSIVE),
    *(("data_path", name) for name in ("dataset_config_name", "dataset_train_split", "dataset_test_split")),
    ("resume_from_checkpoint", "init_from_checkpoint"),
    ("init_from_checkpoint", "resume_from_checkpoint"),
    ("warmup_steps", "warmup_ratio"),
    ("warmup_ratio", "warmup_steps"),
    ("num_train_epochs", "max_steps"),
    ("gradient_accumulation_steps", "global_batch_size"),
)


@dataclass
class _Findings:
    notes: dict[str, str] = field(default_factory=dict)  # By flag, so that each is spoken of once.
    problems: list[str] = field(default_factory=list)

    def refuse_problems(self) -> None:
        """All in one message."""
        problems = list(dict.fromkeys(map(shortened, self.problems)))
        if len(problems) > 1:
            problems.insert(0, f"{len(problems)} flags need a change (--help lists the flags):")
        if problems:
            raise UserError("\n  ".join(problems))


def parse_flags(
    argv: Sequence[str], environment: MutableMapping[str, str], defaults: Mapping[str, Any]
) -> tuple[Config, list[str]]:
    """The configuration, and what to tell the user about flags that change nothing or mean something else here.

    A flag that is absent takes its value from the configuration file, else from the launcher, else from the DeepSpeed
    file, else from `defaults`. The configuration file's `env` section is set in `environment`.
    """
    command_line = split_command_line(argv, defaults)
    path = command_line.config_file
    file = Spelled() if path is None else read_config_file(path, environment)
    findings = _Findings(problems=[*command_line.problems, *file.problems])
    on_command_line = {name for name, _ in command_line.flags}
    file.flags = [(name, words) for name, words in file.flags if name not in on_command_line]
    spelled = dict([*file.flags, *command_line.flags])

    in_file, typed = _read(file, findings), _read(command_line, findings)
    given = _overlay(in_file, typed)
    findings.refuse_problems()
    translations.settle(spelled, given, findings.notes)
    given = accelerate_settings(environment, given) | given
    given = with_file_values(given, _overlay(defaults, given).get("deepspeed"))
    translations.take_precision_from_dtype(spelled, given, findings.notes)
    settings = _overlay(defaults, given)
    if file.lists_defaults:  # Only there, nothing but its value shows whether a setting was given.
        for name in in_file.keys() - typed.keys():
            if name in settings and settings[name] == FIELDS[name].default:
                del settings[name]
    config = Config(**settings)
    translations.compare_with_trl(spelled, config, findings.notes)
    if config.global_batch_size and "gradient_accumulation_steps" in on_command_line:
        findings.notes["batch"] = "--gradient_accumulation_steps has no effect beside --global_batch_size."
    for interval, strategy in (("save_steps", "save_strategy"), ("eval_steps", "eval_strategy")):
        if interval in config.given and getattr(config, strategy) in ("no", "epoch"):
            findings.notes[interval] = f"--{interval} has no effect with --{strategy} {getattr(config, strategy)}."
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
    findings.refuse_problems()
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
            if name in translations.TRANSLATIONS:
                note = translations.TRANSLATIONS[name].apply(name, others, values)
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
        value = [*values.get(spec.name, ()), *value]  # A flag that takes several values may be repeated.
    values[spec.name] = checked_value(spec, value, name)


def _overlay(beneath: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    # --fp16 False says nothing against bf16.
    given = {name for name, value in above.items() if value is not False and value is not None}
    displaced = {other for name, other in _DISPLACES if name in given}
    return {name: value for name, value in beneath.items() if name not in displaced} | dict(above)


def accelerate_settings(environment: Mapping[str, str], given: Mapping[str, Any]) -> dict[str, Any]:
    """`Config` fields that the launcher sets. `given` holds the command line's, which they must not contradict."""

    def value(name: str) -> str:
        text = environment.get(name, "")
        return "" if text.lower() in ("none", "auto") else text

    settings: dict[str, Any] = {}
    precision = value("ACCELERATE_MIXED_PRECISION").lower()
    if precision in ("bf16", "fp16"):
        other = "fp16" if precision == "bf16" else "bf16"
        if given.get(other) or given.get(precision) is False:
            flag = f"--{other}" if given.get(other) else f"--{precision} False"
            raise UserError(f"{flag} contradicts accelerate's --mixed_precision {precision}.")
        settings[precision] = True
    elif precision not in ("", "no"):
        raise UserError(f"accelerate's --mixed_precision {precision} is not supported. Use bf16, fp16 or no.")
    if truth(value("ACCELERATE_USE_CPU")):
        settings["use_cpu"] = True
    if accumulation := value("ACCELERATE_GRADIENT_ACCUMULATION_STEPS"):
        settings["gradient_accumulation_steps"] = int(accumulation)
    if clipping := value("ACCELERATE_GRADIENT_CLIPPING"):
        settings["max_grad_norm"] = float(clipping)

    if truth(value("ACCELERATE_USE_DEEPSPEED")):
        zero = {
            "stage": int(value("ACCELERATE_DEEPSPEED_ZERO_STAGE") or 2),
            "offload_optimizer": {"device": value("ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE") or "none"},
            "offload_param": {"device": value("ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE") or "none"},
        }
        settings["deepspeed"] = value("ACCELERATE_DEEPSPEED_CONFIG_FILE") or json.dumps({"zero_optimization": zero})
    if truth(value("ACCELERATE_USE_FSDP")):
        strategy = strategy_name(value("FSDP_SHARDING_STRATEGY")) or "full_shard"
        if value("FSDP_VERSION") == "2" and truth(value("FSDP_RESHARD_AFTER_FORWARD")) is False:
            strategy = "shard_grad_op"
        settings["fsdp"] = f"{strategy} offload" if truth(value("FSDP_OFFLOAD_PARAMS")) else strategy
        if classes := value("FSDP_TRANSFORMER_CLS_TO_WRAP"):
            settings["fsdp_transformer_layer_cls_to_wrap"] = classes.split(",")
        if truth(value("FSDP_ACTIVATION_CHECKPOINTING")):
            settings["gradient_checkpointing"] = True
    return settings
