"""Holds a user's DeepSpeed file to the flags, and fills in what the engine needs.

The settings of a DeepSpeed file that the run does not follow: refused if they shape the schedule, else named.
"""

import copy
import json
import logging
import os
from collections.abc import Mapping
from typing import Any

from ...config import Config
from ...errors import UserError, one_line
from .file import FLAGS, asks_for_l2_penalty, offloads, read, stage, stated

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
    "optimizer.params.amsgrad": (False,),
    "optimizer.params.bias_correction": (True,),
}


def _flag_values(settings: Mapping[str, Any]) -> list[tuple[str, str, Any]]:
    values = []
    for path, (flag, kind) in FLAGS.items():
        if (value := stated(settings, path)) is not None:
            if not isinstance(value, int | float) or not abs(value) < 1e30:  # NaN fails this too.
                raise UserError(f'{path} in the DeepSpeed file must be "auto" or a {kind.__name__}, not {value!r}.')
            values.append((path, flag, kind(value)))
    return values


def with_file_values(given: Mapping[str, Any], source: str | None) -> dict[str, Any]:
    """The `given` settings, and for the others the values of the DeepSpeed file `source`, if there is one.

    A value that would hide a contradiction between the two is left out, for `check` to find.
    """
    settings = read(source) if source else {}
    flags = {flag: value for _, flag, value in _flag_values(settings)}
    if given.get("bf16") or given.get("fp16"):
        flags = {flag: value for flag, value in flags.items() if flag not in ("bf16", "fp16")}
    if given.get("warmup_ratio"):
        flags.pop("warmup_steps", None)
    if schedule := SCHEDULES.get(str(stated(settings, "scheduler.type"))):
        flags["lr_scheduler_type"] = schedule
    return flags | dict(given)


def check(settings: Mapping[str, Any], config: Config) -> None:
    """Refuse a file that the run would fail on or train wrongly with, and name the settings that it does not follow."""
    for path, flag, value in _flag_values(settings):
        if value != (ours := getattr(config, flag)):
            raise _contradiction(path, value, f"--{flag} is {ours}")
    if unsupported := _unsupported(settings):
        raise UserError(f"The DeepSpeed file sets {', '.join(unsupported)}, which steadytune does not support.")
    if asks_for_l2_penalty(settings) and config.weight_decay:
        raise UserError(
            "The DeepSpeed file sets optimizer.params.adam_w_mode to false, which adds weight decay to the gradient, "
            "but steadytune's optimizer is AdamW. Remove that setting, or set the weight decay to 0."
        )
    if stage(settings) > 0:
        _let_deepspeed_check(settings, config)
    tell_what_is_not_followed(settings, config)


def _unsupported(settings: Mapping[str, Any]) -> list[str]:
    found = [path for path in _UNSUPPORTED if stated(settings, path)]
    for path, supported in _SUPPORTED_VALUES.items():
        if (value := stated(settings, path)) is not None and value not in supported:
            found.append(f"{path} {value}")
    optimizer = str(stated(settings, "optimizer.type") or "adamw")
    if optimizer.lower() not in ("adam", "adamw", "fusedadam"):
        found.append(f"optimizer.type {optimizer}")
    return found


def _let_deepspeed_check(settings: Mapping[str, Any], config: Config) -> None:
    """The engine would learn the same only after the weights have loaded, and a dry run never."""
    import torch

    if config.use_cpu or not torch.cuda.is_available():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")  # DeepSpeed chooses its device as it is imported.
    from deepspeed.runtime.config import DeepSpeedConfig

    try:
        DeepSpeedConfig(resolve(settings, config))
    except Exception as error:  # DeepSpeed's checks raise errors of many kinds, plain Exception among them.
        raise UserError(f"DeepSpeed rejects its file: {_describe(error)}") from None


def _describe(error: Exception) -> str:
    from pydantic import ValidationError

    if not isinstance(error, ValidationError):
        return one_line(error)
    faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()]
    return f"in {error.title}, {'; '.join(faults)}."


def check_totals(settings: Mapping[str, Any], config: Config, ranks: int, total_steps: int) -> None:
    """For a run that begins. One that resumes goes on with the batch and the schedule that it has had."""
    refuse_other_schedule(settings, config)
    batch_flags = "--per_device_train_batch_size x --gradient_accumulation_steps x ranks"
    if config.global_batch_size:
        batch_flags = "--global_batch_size"
    totals = {
        "train_batch_size": (config.global_batch(ranks), batch_flags),
        "scheduler.params.total_num_steps": (total_steps, "the number of updates (--num_train_epochs, --max_steps)"),
    }
    for path, (ours, meaning) in totals.items():
        if (value := stated(settings, path)) not in (None, ours):
            raise _contradiction(path, value, f"{meaning} is {ours}")


def _contradiction(path: str, value: Any, ours: str) -> UserError:
    return UserError(
        f"The DeepSpeed file sets {path} to {json.dumps(value)}, but {ours}. "
        'Make them agree, or write "auto" in the file.'
    )


def resolve(settings: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """The settings for `deepspeed.initialize`. The loop owns batches and the schedule, so they are taken out."""
    resolved = _without_auto(copy.deepcopy(dict(settings)))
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


def _without_auto(settings: dict[str, Any]) -> dict[str, Any]:
    """Any other "auto" means DeepSpeed's default."""
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if value != "auto"
    }


logger = logging.getLogger(__name__)

SCHEDULES = {"WarmupLR": "constant_with_warmup", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
# Scheduler settings that ask for what happens anyway.
_AS_OUR_SCHEDULE = (
    ("warmup_min_lr", 0),
    ("warmup_min_ratio", 0),
    ("warmup_type", "linear"),
    ("cos_min_ratio", 0),
    ("last_batch_iteration", -1),
)
# The top-level keys that DeepSpeed's engine acts on here. It ignores a key that it does not know without a word.
_FOR_DEEPSPEED = (
    "zero_optimization",
    "data_types",
    "communication_data_type",
    "prescale_gradients",
    "gradient_predivide_factor",
    "managed_gradient_accumulation",
    "disable_allgather",
    "disable_python_gc",
    "deterministic_mode",
    "zero_allow_untested_optimizer",
    "wall_clock_breakdown",
    "memory_breakdown",
    "dump_state",
    "log_level",
    "timers",
    "flops_profiler",
    "comms_logger",
    "tensorboard",
    "wandb",
    "comet",
    "csv_monitor",
)
_ACTED_ON = {*_FOR_DEEPSPEED, "train_batch_size", *(path.partition(".")[0] for path in FLAGS)}


def tell_what_is_not_followed(settings: Mapping[str, Any], config: Config) -> None:
    if schedule := stated(settings, "scheduler.type"):
        logger.info(
            "The DeepSpeed file's scheduler (%s) runs as --lr_scheduler_type %s, after a linear warm-up from 0.",
            schedule,
            config.lr_scheduler_type,
        )
    if stage(settings) == 1 and config.precision != "fp32":
        logger.info("In 16 bits, ZeRO-1 shards the gradients as ZeRO-2 does, so that they add up in fp32.")
    if unused := _without_effect(settings):
        logger.info("In the DeepSpeed file, these have no effect: %s.", ", ".join(unused))


def refuse_other_schedule(settings: Mapping[str, Any], config: Config) -> None:
    """A scheduler whose settings are all "auto", as in Alpaca's file, leaves its shape to the flags too."""
    if not (schedule := stated(settings, "scheduler.type")):
        return
    values = {key: stated(settings, f"scheduler.params.{key}") for key in settings["scheduler"].get("params", {})}
    values = {key: value for key, value in values.items() if value is not None}
    others = [
        f"{key} {value}"
        for key, value in values.items()
        if not (f"scheduler.params.{key}" in FLAGS or key == "total_num_steps" or (key, value) in _AS_OUR_SCHEDULE)
    ]
    same_shape = SCHEDULES.get(str(schedule))
    if not same_shape or (values and same_shape != config.lr_scheduler_type):
        others.insert(0, f"type {schedule}")
    if others:
        raise UserError(
            f"The DeepSpeed file's scheduler has {', '.join(others)}, but the learning rate would follow "
            f"--lr_scheduler_type {config.lr_scheduler_type} after a linear warm-up from 0. Remove the file's "
            '"scheduler", and choose the schedule with --lr_scheduler_type, --lr_scheduler_kwargs and --warmup_steps.'
        )


def _without_effect(settings: Mapping[str, Any]) -> list[str]:
    """The settings that are turned on, and that neither DeepSpeed nor steadytune acts on."""
    paths = [key for key in settings if key not in _ACTED_ON]
    for key in settings.get("optimizer", {}).get("params", {}):
        if key not in ("lr", "betas", "eps", "weight_decay", "adam_w_mode", "bias_correction"):
            paths.append(f"optimizer.params.{key}")
    paths += ["zero_optimization.round_robin_gradients", "zero_optimization.stage3_gather_16bit_weights_on_model_save"]
    if stated(settings, "data_types.grad_accum_dtype") != "fp32":
        paths.append("data_types.grad_accum_dtype")
    if stage(settings) < 3 and offloads(settings, "param"):
        paths += ["zero_optimization.offload_param", "zero_optimization.cpu_offload_param"]
    if stage(settings) == 0:  # DeepSpeed is not started, so only what is also a flag counts.
        paths += [key for key in _FOR_DEEPSPEED if key != "zero_optimization"]
        for section in ("zero_optimization", "fp16", "bf16"):
            paths += [f"{section}.{key}" for key in settings.get(section, {}) if key not in ("stage", "enabled")]
    unused = [path for path in dict.fromkeys(paths) if stated(settings, path)]
    if asks_for_l2_penalty(settings):
        unused.append("optimizer.params.adam_w_mode (there is no weight decay)")
    return unused
