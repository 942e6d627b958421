"""Builds a `Config` from a command line, a configuration file and the environment of `accelerate launch`."""

import json
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

from ..config import EXCLUSIVE, Config
from ..config.declaration import checked_value, json_object
from ..engines.zero.config import with_deepspeed_values
from ..errors import UserError, shortened
from . import other_flags
from .config_file import read_config_file
from .other_flags import bool_or_none
from .parser import FIELDS, LIST_FLAGS, RawFlags, did_you_mean, field_type, flag_name, split_command_line

# To give the left flag is to withdraw the right one from a file or a recipe beneath it.
_OVERRIDES = (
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
# Lists of names, which scripts also write with commas. Paths, tokens and prompts may hold a comma, and are not split.
_COMMA_SEPARATED = ("report_to", "lora_", "fsdp_")  # How their flags begin.


def parse_flags(
    argv: Sequence[str], environment: MutableMapping[str, str], defaults: Mapping[str, Any]
) -> tuple[Config, list[str]]:
    """Return the run's `Config`, and notes for the user on flags that change nothing or mean something else here.

    A flag that is absent takes its value from the configuration file, else from the launcher, else from the DeepSpeed
    file, else from `defaults`. The configuration file's `env` section is set in `environment`.
    """
    command_line = split_command_line(argv, defaults)
    path = command_line.config_file
    file = RawFlags() if path is None else read_config_file(path, environment)
    file.flags = [(name, words) for name, words in file.flags if name not in command_line.texts]
    words = file.texts | command_line.texts

    notes: dict[str, str] = {}
    in_file, typed = _field_values(file, notes), _field_values(command_line, notes)
    raise_problems(command_line, file)
    given = _overlay(in_file, typed)
    other_flags.apply_fsdp_config(words, given, notes)
    other_flags.apply_use_peft(words, given, notes)
    given = _accelerate_settings(environment, given) | given
    given = with_deepspeed_values(given, _overlay(defaults, given).get("deepspeed"))
    other_flags.apply_dtype(words, given, notes)
    settings = _overlay(defaults, given)
    if file.lists_defaults:  # In such a file, a setting at its default was not given.
        for name in in_file.keys() - typed.keys():
            if name in settings and settings[name] == FIELDS[name].default:
                del settings[name]
    config = Config(**settings)
    other_flags.check_objective(words, config)
    other_flags.note_differences_from_trl(words, config, notes)
    if config.global_batch_size and "gradient_accumulation_steps" in command_line.texts:
        notes["batch"] = "--gradient_accumulation_steps has no effect beside --global_batch_size."
    for interval, strategy in (("save_steps", "save_strategy"), ("eval_steps", "eval_strategy")):
        if interval in config.given and getattr(config, strategy) in ("no", "epoch"):
            notes[interval] = f"--{interval} has no effect with --{strategy} {getattr(config, strategy)}."
    if config.ddp_find_unused_parameters:
        notes["ddp"] = "--ddp_find_unused_parameters has no effect: DDP always allows unused parameters."
    return config, list(notes.values())


def parse_recipe_defaults(argv: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Return a recipe's own flags as `defaults` for `parse_flags`, and the notes for the user about them."""
    raw = split_command_line(argv, {})
    if raw.config_file:
        raw.problems.append(f'A recipe passes a file of flags as: launch "$@" --config {raw.config_file}')
    notes: dict[str, str] = {}
    defaults = _field_values(raw, notes)
    raise_problems(raw)
    for apply in (other_flags.apply_fsdp_config, other_flags.apply_use_peft, other_flags.apply_dtype):
        apply(raw.texts, defaults, notes)
    return defaults, list(notes.values())


def _field_values(raw: RawFlags, notes: dict[str, str]) -> dict[str, Any]:
    """Convert one source of flags to `Config` fields. Mistakes go to `raw.problems`, so that all are found."""
    values: dict[str, Any] = {}
    # The fields come first, because what the other flags mean can depend on them.
    for name, words in sorted(raw.flags, key=lambda flag: flag[0] not in FIELDS):
        try:
            if name in FIELDS:
                spec, value = FIELDS[name], _unchecked_value(name, words)
                if name in LIST_FLAGS:  # A flag that takes several values may be repeated.
                    value = [*values.get(spec.name, ()), *value]
                values[spec.name] = checked_value(spec, value, name)
            elif name in other_flags.TRANSLATED:
                other_flags.translate(name, raw.texts, values, notes)
            elif name != "local_rank":  # It is the launcher's, and repeats LOCAL_RANK.
                notes[name] = other_flags.note_or_refuse(name, dict(raw.flags)[name])
        except UserError as error:
            raw.problems.append(str(error))
    return values


def _unchecked_value(name: str, words: list[str]) -> Any:
    """Return the words after the flag `name` as a list, a dict or one text, for `checked_value` to convert."""
    text = " ".join(words)
    if name in LIST_FLAGS:
        return text.replace(",", " ").split() if FIELDS[name].name.startswith(_COMMA_SEPARATED) else words
    if name == "fsdp":  # A file may hold its options as a list.
        return "" if bool_or_none(text) is False else text
    if len(words) != 1:
        raise UserError(f"--{name} takes one value, not {len(words)}.")
    return json_object(f"--{name}", text) if field_type(FIELDS[name]) is Mapping else text


def raise_problems(*sources: RawFlags) -> None:
    """Raise one error that lists the unknown flags and the other mistakes of all `sources`, if there are any."""
    names = {flag_name(name) for raw in sources for name in (*raw.unknown, *raw.texts)}
    from_other_trainer = not names.isdisjoint(other_flags.TABLE_KEYS)  # Then a similar name is no typo.
    problems = []
    for raw in sources:
        for name in raw.unknown:
            what = f"setting {name} in {raw.read_from}" if raw.read_from else f"flag {name}"
            hint = "" if from_other_trainer else did_you_mean(name, prefix="" if raw.read_from else "--")
            problems.append(f"Unknown {what}.{hint}")
        problems += raw.problems
    problems = list(dict.fromkeys(map(shortened, problems)))
    if len(problems) > 1:
        problems.insert(0, f"{len(problems)} flags need a change (--help lists the flags):")
    if problems and from_other_trainer:
        problems.insert(0, other_flags.TABLE_POINTER)
    if problems:
        raise UserError("\n  ".join(problems))


def _overlay(beneath: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two sources of settings. `above` wins, and also withdraws their opposites from `beneath`."""
    # --fp16 False says nothing against bf16.
    given = {name for name, value in above.items() if value is not False and value is not None}
    withdrawn = {other for name, other in _OVERRIDES if name in given}
    return {name: value for name, value in beneath.items() if name not in withdrawn} | dict(above)


def _accelerate_settings(environment: Mapping[str, str], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `Config` fields that `accelerate launch` sets. Raise if its precision contradicts `given`."""

    def variable(name: str) -> str:
        """Return the environment variable, or an empty text if it is unset, "none" or "auto"."""
        text = environment.get(name, "")
        return "" if text.lower() in ("none", "auto") else text

    settings: dict[str, Any] = {}
    precision = variable("ACCELERATE_MIXED_PRECISION").lower()
    if precision in ("bf16", "fp16"):
        other = "fp16" if precision == "bf16" else "bf16"
        if given.get(other) or given.get(precision) is False:
            flag = f"--{other}" if given.get(other) else f"--{precision} False"
            raise UserError(f"{flag} contradicts accelerate's --mixed_precision {precision}.")
        settings[precision] = True
    elif precision not in ("", "no"):
        raise UserError(f"accelerate's --mixed_precision {precision} is not supported. Use bf16, fp16 or no.")
    if bool_or_none(variable("ACCELERATE_USE_CPU")):
        settings["use_cpu"] = True
    if accumulation := variable("ACCELERATE_GRADIENT_ACCUMULATION_STEPS"):
        settings["gradient_accumulation_steps"] = int(accumulation)
    if clipping := variable("ACCELERATE_GRADIENT_CLIPPING"):
        settings["max_grad_norm"] = float(clipping)

    if bool_or_none(variable("ACCELERATE_USE_DEEPSPEED")):
        zero = {
            "stage": int(variable("ACCELERATE_DEEPSPEED_ZERO_STAGE") or 2),
            "offload_optimizer": {"device": variable("ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE") or "none"},
            "offload_param": {"device": variable("ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE") or "none"},
        }
        settings["deepspeed"] = variable("ACCELERATE_DEEPSPEED_CONFIG_FILE") or json.dumps({"zero_optimization": zero})
    if bool_or_none(variable("ACCELERATE_USE_FSDP")):
        strategy = other_flags.fsdp_strategy(variable("FSDP_SHARDING_STRATEGY")) or "full_shard"
        if variable("FSDP_VERSION") == "2" and bool_or_none(variable("FSDP_RESHARD_AFTER_FORWARD")) is False:
            strategy = "shard_grad_op"
        settings["fsdp"] = f"{strategy} offload" if bool_or_none(variable("FSDP_OFFLOAD_PARAMS")) else strategy
        if classes := variable("FSDP_TRANSFORMER_CLS_TO_WRAP"):
            settings["fsdp_transformer_layer_cls_to_wrap"] = classes.split(",")
        if bool_or_none(variable("FSDP_ACTIVATION_CHECKPOINTING")):
            settings["gradient_checkpointing"] = True
    return settings
