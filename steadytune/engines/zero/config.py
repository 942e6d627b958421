"""Users' DeepSpeed files: read them, hold them to the flags, and fill in what the engine needs."""

import copy
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...config import Config
from ...errors import UserError

logger = logging.getLogger(__name__)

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
_SCHEDULES = {"WarmupLR": "constant_with_warmup", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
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
    "tensor_parallel",
    "pipeline",
)


def read(source: str) -> dict[str, Any]:
    """The settings in the file `source`, or in `source` itself if it is JSON."""
    try:
        text = source if source.lstrip().startswith("{") else Path(source).expanduser().read_bytes()
        settings = json.loads(text)
    except OSError as error:
        raise UserError(f"Cannot read the DeepSpeed file {source}: {error.strerror}.") from None
    except ValueError as error:
        raise UserError(f"The DeepSpeed file {source} is not valid JSON: {error}.") from None
    if not isinstance(settings, dict):
        raise UserError(f"The DeepSpeed file {source} must hold a JSON object.")
    if "bfloat16" in settings:
        settings["bf16"] = settings.pop("bfloat16")
    for section in ("zero_optimization", "bf16", "fp16", "optimizer", "scheduler", "data_types"):
        if not isinstance(settings.get(section, {}), dict):
            raise UserError(f'"{section}" in the DeepSpeed file {source} must be a JSON object.')
    return settings


def stated(settings: Mapping[str, Any], path: str) -> Any:
    """The value at a dotted path, or None where it is absent or "auto"."""
    value: Any = settings
    for key in path.split("."):
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        value = value.get(key) if isinstance(value, Mapping) else None
    return None if value == "auto" else value


def stage(settings: Mapping[str, Any]) -> int:
    value = stated(settings, "zero_optimization.stage") or 0
    if value not in (0, 1, 2, 3):
        raise UserError(f"zero_optimization.stage in the DeepSpeed file must be 0, 1, 2 or 3, not {value!r}.")
    return int(value)


def offloads(settings: Mapping[str, Any], what: str) -> bool:
    legacy = {"optimizer": "cpu_offload", "param": "cpu_offload_param"}[what]
    device = stated(settings, f"zero_optimization.offload_{what}.device")
    return device == "cpu" or bool(stated(settings, f"zero_optimization.{legacy}"))


def _flag_values(settings: Mapping[str, Any]) -> list[tuple[str, str, Any]]:
    values = []
    for path, (flag, kind) in _FLAGS.items():
        if (value := stated(settings, path)) is not None:
            if not isinstance(value, int | float):
                raise UserError(f'{path} in the DeepSpeed file must be "auto" or a {kind.__name__}, not {value!r}.')
            values.append((path, flag, kind(value)))
    return values


def stated_flags(settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Values for flags that the command line leaves out. One that would hide a contradiction is not among them."""
    flags = {flag: value for _, flag, value in _flag_values(settings)}
    if given.get("bf16") or given.get("fp16"):
        flags = {flag: value for flag, value in flags.items() if flag not in ("bf16", "fp16")}
    if given.get("warmup_ratio"):
        flags.pop("warmup_steps", None)
    if schedule := _SCHEDULES.get(str(stated(settings, "scheduler.type"))):
        flags["lr_scheduler_type"] = schedule
    return flags


def check(settings: Mapping[str, Any], config: Config) -> None:
    for path, flag, value in _flag_values(settings):
        if value != (ours := getattr(config, flag)):
            raise _contradiction(path, value, f"--{flag} is {ours}")
    unsupported = [path for path in _UNSUPPORTED if stated(settings, path)]
    for what in ("optimizer", "param"):
        if stated(settings, path := f"zero_optimization.offload_{what}.device") not in (None, "none", "cpu"):
            unsupported.append(f"{path} {stated(settings, path)}")
    if stated(settings, path := "zero_optimization.offload_optimizer.ratio") not in (None, 1):
        unsupported.append(path)
    if stated(settings, path := "zero_optimization.mics_shard_size") not in (None, -1, 0):
        unsupported.append(path)
    if str(optimizer := stated(settings, "optimizer.type") or "adamw").lower() not in ("adam", "adamw", "fusedadam"):
        unsupported.append(f"optimizer.type {optimizer}")
    if unsupported:
        raise UserError(f"The DeepSpeed file sets {', '.join(unsupported)}, which steadytune does not support.")
    if stated(settings, "zero_optimization.round_robin_gradients"):
        logger.info("round_robin_gradients in the DeepSpeed file has no effect: checkpoints need the plain order.")
    if schedule := stated(settings, "scheduler.type"):
        logger.info(
            "The DeepSpeed file's scheduler (%s) runs as --lr_scheduler_type %s.", schedule, config.lr_scheduler_type
        )


def check_totals(settings: Mapping[str, Any], config: Config, ranks: int, total_steps: int) -> None:
    global_batch = config.per_device_train_batch_size * config.gradient_accumulation_steps * ranks
    totals = {
        "train_batch_size": (global_batch, "--per_device_train_batch_size x --gradient_accumulation_steps x ranks"),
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


def resolve(settings: Mapping[str, Any], config: Config, hidden_size: int) -> dict[str, Any]:
    """The settings for `deepspeed.initialize`. The loop owns batches and the schedule, so they are taken out."""
    resolved = copy.deepcopy(dict(settings))
    zero = resolved["zero_optimization"]
    sizes = {
        "reduce_bucket_size": hidden_size**2,
        "stage3_prefetch_bucket_size": int(0.9 * hidden_size**2),
        "stage3_param_persistence_threshold": 10 * hidden_size,
    }
    zero |= {key: size for key, size in sizes.items() if zero.get(key) == "auto"}
    # With this option DeepSpeed shuffles the flat tensors but still maps parameters to them in the old order.
    zero.pop("round_robin_gradients", None)
    resolved = _without_auto(resolved)
    for key in ("optimizer", "scheduler", "train_batch_size", "steps_per_print"):
        resolved.pop(key, None)
    for precision in ("bf16", "fp16"):
        resolved.setdefault(precision, {})["enabled"] = config.precision == precision
    # For ZeRO-1 with bf16 and fp32 accumulation DeepSpeed swaps in another optimizer; ZeRO-2 does the same sums.
    if stage(resolved) == 1 and config.bf16 and stated(resolved, "data_types.grad_accum_dtype") == "fp32":
        resolved["zero_optimization"]["stage"] = 2
    if stage(resolved) > 1 and config.bf16:
        # Accumulating in bf16 would make the gradient depend on the number of micro-batches.
        resolved.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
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
