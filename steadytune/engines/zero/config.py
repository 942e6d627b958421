"""Reads a DeepSpeed file, checks it against the flags, and builds the settings that the engine starts with."""

import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ...config import Config
from ...config.declaration import json_object
from ...errors import UserError, one_line

logger = logging.getLogger(__name__)

# Copies of the files in ds_configs/, which a test keeps equal. A link would dangle once this package is copied alone.
_BUNDLED = Path(__file__).with_name("bundled")
_BUNDLED_NAMES = ("zero2", "zero3", "zero3_offload")
# Keys that say the same as a flag, each with that flag and its type.
_FLAGS: dict[str, tuple[str, type]] = {
    "bf16.enabled": ("bf16", bool),
    "fp16.enabled": ("fp16", bool),
    "train_micro_batch_size_per_gpu": ("per_device_train_batch_size", int),
    "gradient_accumulation_steps": ("gradient_accumulation_steps", int),
    "gradient_clipping": ("max_grad_norm", float),
    "optimizer.params.lr": ("learning_rate", float),
    "optimizer.params.betas.0": ("adam_beta1", float),
    "optimizer.params.betas.1": ("adam_beta2", float),
    "optimizer.params.eps": ("adam_epsilon", float),
    "optimizer.params.weight_decay": ("weight_decay", float),
    "scheduler.params.warmup_max_lr": ("learning_rate", float),
    "scheduler.params.warmup_num_steps": ("warmup_steps", int),
}
# Each of these lays the state out in its own way, or changes the arithmetic, so that a resume could not be exact.
_UNSUPPORTED = (
    "zero_optimization.zero_quantized_weights",
    "zero_optimization.zero_quantized_nontrainable_weights",
    "zero_optimization.zero_quantized_gradients",
    "zero_optimization.zenflow",
    "zero_optimization.offload_optimizer.super_offload",
    "fp16.fp16_master_weights_and_grads",
    "bf16.bf16_master_weights_and_grads",
    "bf16.bf16_optimizer_states",
    "amp.enabled",
    "torch_autocast.enabled",
    "elasticity.enabled",
    "hybrid_engine.enabled",
    "compile.deepcompile",
    "zero_optimization.reflow",
    "data_efficiency.enabled",
    "autotuning.enabled",
    "weight_quantization.quantized_initialization",
    "quantization.subchannel.enabled",
    "expert_parallel",
    "tensor_parallel",
    "pipeline",
)
# Settings of which only some values are supported.
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "zero_optimization.offload_optimizer.device": ("none", "cpu"),
    "zero_optimization.offload_param.device": ("none", "cpu"),
    "zero_optimization.offload_optimizer.ratio": (1,),
    "zero_optimization.mics_shard_size": (-1, 0),
    "sequence_parallel_size": (1,),
    "gradient_allreduce_op": ("mean",),
    "managed_gradient_accumulation": (True,),
    "optimizer.params.amsgrad": (False,),
    "optimizer.params.bias_correction": (True,),
}
_SCHEDULES = {"WarmupLR": "constant_with_warmup", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
# Scheduler settings that ask for what happens anyway.
_AS_OUR_SCHEDULE = (
    ("warmup_min_lr", 0),
    ("warmup_min_ratio", 0),
    ("warmup_type", "linear"),
    ("cos_min_ratio", 0),
    ("last_batch_iteration", -1),
)
# The top-level keys that steadytune reads.
_SECTIONS = {"zero_optimization", "data_types", "train_batch_size", *(path.partition(".")[0] for path in _FLAGS)}


def read(source: str) -> dict[str, Any]:
    """Return the DeepSpeed settings in `source`: a file, the name of a bundled file, or JSON."""
    path = Path(os.path.expanduser(source))
    if source in _BUNDLED_NAMES and not path.is_file():
        path = _BUNDLED / f"{source}.json"
    try:
        text = source if source.lstrip().startswith("{") else path.read_bytes()
    except OSError as error:
        raise UserError(
            f"Cannot read the DeepSpeed file {error.filename or source}: {error.strerror}. "
            f"The bundled ones are named {', '.join(_BUNDLED_NAMES)}."
        ) from None
    settings = json_object(f"The DeepSpeed file {source}", text)
    if "bfloat16" in settings:
        settings["bf16"] = settings.pop("bfloat16")
    for section in ("zero_optimization", "bf16", "fp16", "optimizer", "scheduler", "data_types"):
        if not isinstance(settings.get(section, {}), dict):
            raise UserError(f'"{section}" in the DeepSpeed file {source} must be a JSON object.')
    for section in ("optimizer", "scheduler"):
        if not isinstance(settings.get(section, {}).get("params", {}), dict):
            raise UserError(f'"{section}.params" in the DeepSpeed file {source} must be a JSON object.')
    return settings


def value_at(settings: Mapping[str, Any], path: str) -> Any:
    """Return the value at a dotted path such as "fp16.enabled", or None where it is absent or "auto"."""
    value: Any = settings
    for key in path.split("."):
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        value = value.get(key) if isinstance(value, Mapping) else None
    return None if value == "auto" else value


def stage(settings: Mapping[str, Any]) -> int:
    """Return the ZeRO stage, from 0 to 3."""
    value = value_at(settings, "zero_optimization.stage") or 0
    if value not in (0, 1, 2, 3):
        raise UserError(f"zero_optimization.stage in the DeepSpeed file must be 0, 1, 2 or 3, not {value!r}.")
    return int(value)


def offloads(settings: Mapping[str, Any], what: str) -> bool:
    """Return whether the settings offload `what`, "optimizer" or "param", to the CPU."""
    legacy = {"optimizer": "cpu_offload", "param": "cpu_offload_param"}[what]
    device = value_at(settings, f"zero_optimization.offload_{what}.device")
    return device == "cpu" or bool(value_at(settings, f"zero_optimization.{legacy}"))


def _asks_for_l2_penalty(settings: Mapping[str, Any]) -> bool:
    """Return whether the file asks for Adam with an L2 penalty. Unless adam_w_mode is false, its Adam is AdamW."""
    is_adamw = str(value_at(settings, "optimizer.type")).lower() == "adamw"
    return not is_adamw and value_at(settings, "optimizer.params.adam_w_mode") in (False, 0)


def _flag_values(settings: Mapping[str, Any]) -> list[tuple[str, str, Any]]:
    """Return (path, flag, value) for each setting in the file that says the same as a flag."""
    values = []
    for path, (flag, kind) in _FLAGS.items():
        if (value := value_at(settings, path)) is not None:
            if not isinstance(value, int | float) or not abs(value) < 1e30:  # NaN fails this too.
                raise UserError(f'{path} in the DeepSpeed file must be "auto" or a {kind.__name__}, not {value!r}.')
            values.append((path, flag, kind(value)))
    return values


def with_deepspeed_values(given: Mapping[str, Any], source: str | None) -> dict[str, Any]:
    """Return the `given` flags, and for absent ones the values of the DeepSpeed file `source`, if there is one.

    A value that would hide a contradiction between the two is left out, for `check` to find.
    """
    settings = read(source) if source else {}
    flags = {flag: value for _, flag, value in _flag_values(settings)}
    if given.get("bf16") or given.get("fp16"):
        flags = {flag: value for flag, value in flags.items() if flag not in ("bf16", "fp16")}
    if given.get("warmup_ratio"):
        flags.pop("warmup_steps", None)
    if schedule := _SCHEDULES.get(str(value_at(settings, "scheduler.type"))):
        flags["lr_scheduler_type"] = schedule
    return flags | dict(given)


def check(settings: Mapping[str, Any], config: Config) -> None:
    """Raise if the DeepSpeed file contradicts a flag or is not supported, and log the settings without effect."""
    for path, flag, value in _flag_values(settings):
        if value != (ours := getattr(config, flag)):
            raise _contradiction_error(path, value, f"--{flag} is {ours}")
    if unsupported := _unsupported_settings(settings):
        raise UserError(f"The DeepSpeed file sets {', '.join(unsupported)}, which steadytune does not support.")
    if _asks_for_l2_penalty(settings) and config.weight_decay:
        raise UserError(
            "The DeepSpeed file sets optimizer.params.adam_w_mode to false, which adds weight decay to the gradient, "
            "but steadytune's optimizer is AdamW. Remove that setting, or set the weight decay to 0."
        )
    if stage(settings) > 0:
        _validate_with_deepspeed(settings, config)
    _log_what_is_not_followed(settings, config)


def _unsupported_settings(settings: Mapping[str, Any]) -> list[str]:
    """Return the paths of the settings that steadytune does not support, some with their values."""
    paths = [path for path in _UNSUPPORTED if value_at(settings, path)]
    for path, supported in _SUPPORTED_VALUES.items():
        if (value := value_at(settings, path)) is not None and value not in supported:
            paths.append(f"{path} {value}")
    optimizer = str(value_at(settings, "optimizer.type") or "adamw")
    if optimizer.lower() not in ("adam", "adamw", "fusedadam"):
        paths.append(f"optimizer.type {optimizer}")
    return paths


def _validate_with_deepspeed(settings: Mapping[str, Any], config: Config) -> None:
    """Raise if DeepSpeed's own parser rejects the settings. The engine would learn it after the weights load."""
    import torch

    if config.use_cpu or not torch.cuda.is_available():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")  # DeepSpeed chooses its device as it is imported.
    from deepspeed.runtime.config import DeepSpeedConfig

    try:
        DeepSpeedConfig(resolve(settings, config))
    except ValidationError as error:  # Its own text would quote the values.
        faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()]
        raise UserError(f"DeepSpeed rejects its file: in {error.title}, {'; '.join(faults)}.") from None
    except Exception as error:  # DeepSpeed's checks raise errors of many kinds, plain Exception among them.
        raise UserError(f"DeepSpeed rejects its file: {one_line(error)}") from None


def check_totals(settings: Mapping[str, Any], config: Config, ranks: int, total_steps: int) -> None:
    """Raise if the file's global batch, total steps or scheduler disagree with those of a new run."""
    _check_scheduler(settings, config)
    batch_flags = "--per_device_train_batch_size x --gradient_accumulation_steps x ranks"
    if config.global_batch_size:
        batch_flags = "--global_batch_size"
    totals = {
        "train_batch_size": (config.global_batch(ranks), batch_flags),
        "scheduler.params.total_num_steps": (total_steps, "the number of updates (--num_train_epochs, --max_steps)"),
    }
    for path, (ours, meaning) in totals.items():
        if (value := value_at(settings, path)) not in (None, ours):
            raise _contradiction_error(path, value, f"{meaning} is {ours}")


def _contradiction_error(path: str, value: Any, ours: str) -> UserError:
    """Return the error for a file whose `value` at `path` disagrees with the flags, which `ours` words."""
    advice = 'Make them agree, or write "auto" in the file.'
    return UserError(f"The DeepSpeed file sets {path} to {json.dumps(value)}, but {ours}. {advice}")


def resolve(settings: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """Return the settings for `deepspeed.initialize`. The loop owns batches and the schedule, so they go."""
    resolved = _without_auto(settings)
    # With this option DeepSpeed shuffles the flat tensors but still maps parameters to them in the old order.
    resolved["zero_optimization"].pop("round_robin_gradients", None)
    for key in ("optimizer", "scheduler", "train_batch_size", "steps_per_print"):
        resolved.pop(key, None)
    for precision in ("bf16", "fp16"):
        resolved.setdefault(precision, {})["enabled"] = config.precision == precision
    # DeepSpeed sums in the model's dtype, and in 16 bits the gradient would depend on the number of micro-batches.
    resolved.setdefault("data_types", {})["grad_accum_dtype"] = "fp32"
    # This timer is on by default, and waits for the GPU twice in each micro-batch.
    resolved.setdefault("timers", {"throughput": {"enabled": False}})
    if stage(resolved) == 1 and config.precision != "fp32":
        # For fp32 sums, ZeRO-1 swaps in an optimizer with another layout, or holds a whole fp32 gradient on each rank.
        resolved["zero_optimization"]["stage"] = 2
    return resolved | {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": config.max_grad_norm,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW runs on the CPU too, and needs no compiler.
    }


def _without_auto(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `settings` without the "auto" values, which leaves them at DeepSpeed's defaults."""
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if value != "auto"
    }


def _log_what_is_not_followed(settings: Mapping[str, Any], config: Config) -> None:
    """Log the file's settings that run in another form, have no effect, or go to DeepSpeed unchecked."""
    if schedule := value_at(settings, "scheduler.type"):
        logger.info(
            "The DeepSpeed file's scheduler (%s) runs as --lr_scheduler_type %s, after a linear warm-up from 0.",
            schedule,
            config.lr_scheduler_type,
        )
    if stage(settings) == 1 and config.precision != "fp32":
        logger.info("In 16 bits, ZeRO-1 shards the gradients as ZeRO-2 does, so that they add up in fp32.")
    other_keys = [key for key in settings if key not in _SECTIONS and value_at(settings, key)]
    if unused := _unused_settings(settings, other_keys):
        logger.info("In the DeepSpeed file, these have no effect: %s.", ", ".join(unused))
    if passed_on := [key for key in other_keys if key not in unused]:
        logger.info("These keys go to DeepSpeed, which ignores those that it does not know: %s.", ", ".join(passed_on))


def _check_scheduler(settings: Mapping[str, Any], config: Config) -> None:
    """Raise if the file's scheduler asks for other learning rates than the flags give.

    One whose settings are all "auto", as in Alpaca's file, leaves its shape to the flags too.
    """
    if not (schedule := value_at(settings, "scheduler.type")):
        return
    values = {key: value_at(settings, f"scheduler.params.{key}") for key in settings["scheduler"].get("params", {})}
    values = {key: value for key, value in values.items() if value is not None}
    others = [
        f"{key} {value}"
        for key, value in values.items()
        if not (f"scheduler.params.{key}" in _FLAGS or key == "total_num_steps" or (key, value) in _AS_OUR_SCHEDULE)
    ]
    same_shape = _SCHEDULES.get(str(schedule))
    if not same_shape or (values and same_shape != config.lr_scheduler_type):
        others.insert(0, f"type {schedule}")
    if others:
        raise UserError(
            f"The DeepSpeed file's scheduler has {', '.join(others)}, but the learning rate would follow "
            f"--lr_scheduler_type {config.lr_scheduler_type} after a linear warm-up from 0. Remove the file's "
            '"scheduler", and choose the schedule with --lr_scheduler_type, --lr_scheduler_kwargs and --warmup_steps.'
        )


def _unused_settings(settings: Mapping[str, Any], other_keys: list[str]) -> list[str]:
    """Return the paths of the settings that are turned on, and that neither DeepSpeed nor steadytune acts on."""
    paths = ["activation_checkpointing", "steps_per_print", "zero_force_ds_cpu_optimizer"]
    for key in settings.get("optimizer", {}).get("params", {}):
        if key not in ("lr", "betas", "eps", "weight_decay", "adam_w_mode", "bias_correction"):
            paths.append(f"optimizer.params.{key}")
    paths += ["zero_optimization.round_robin_gradients", "zero_optimization.stage3_gather_16bit_weights_on_model_save"]
    if value_at(settings, "data_types.grad_accum_dtype") != "fp32":
        paths.append("data_types.grad_accum_dtype")
    if stage(settings) < 3 and offloads(settings, "param"):
        paths += ["zero_optimization.offload_param", "zero_optimization.cpu_offload_param"]
    if stage(settings) == 0:  # DeepSpeed is not started, so only what is also a flag counts.
        paths += [*other_keys, "data_types"]
        for section in ("zero_optimization", "fp16", "bf16"):
            paths += [f"{section}.{key}" for key in settings.get(section, {}) if key not in ("stage", "enabled")]
    unused = [path for path in dict.fromkeys(paths) if value_at(settings, path)]
    if _asks_for_l2_penalty(settings):
        unused.append("optimizer.params.adam_w_mode (there is no weight decay)")
    return unused
