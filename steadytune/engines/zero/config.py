"""Holds a user's DeepSpeed file to the flags, and fills in what the engine needs."""

import copy
import json
import os
from collections.abc import Mapping
from typing import Any

from ...config import Config
from ...errors import UserError, one_line
from .file import FLAGS, asks_for_l2_penalty, read, stage, stated
from .not_followed import SCHEDULES, refuse_other_schedule, tell_what_is_not_followed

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
