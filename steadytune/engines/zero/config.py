"""Users' DeepSpeed files: read them, hold them to the flags, and fill in what the engine needs."""

import copy
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...config import Config
from ...errors import UserError, one_line

logger = logging.getLogger(__name__)

# A link to ds_configs/ at the top of the checkout. An installed package has the files themselves here.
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
# Scheduler settings that ask for what happens anyway.
_AS_OUR_SCHEDULE = (
    ("warmup_min_lr", 0),
    ("warmup_min_ratio", 0),
    ("warmup_type", "linear"),
    ("cos_min_ratio", 0),
    ("last_batch_iteration", -1),
)
# The top-level keys that DeepSpeed's engine acts on here. It passes over a key that it does not know without a word.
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
_ACTED_ON = {*_FOR_DEEPSPEED, "train_batch_size", *(path.partition(".")[0] for path in _FLAGS)}


def read(source: str) -> dict[str, Any]:
    """The settings in `source`: a file, the name of a bundled file, or JSON."""
    try:
        settings = json.loads(source if source.lstrip().startswith("{") else _locate(source).read_bytes())
    except OSError as error:
        raise UserError(
            f"Cannot read the DeepSpeed file {error.filename or source}: {error.strerror}. "
            f"The bundled ones are named {', '.join(_BUNDLED_NAMES)}."
        ) from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"The DeepSpeed file {source} is not valid JSON: {error}.") from None
    if not isinstance(settings, dict):
        raise UserError(f"The DeepSpeed file {source} must hold a JSON object.")
    if "bfloat16" in settings:
        settings["bf16"] = settings.pop("bfloat16")
    for section in ("zero_optimization", "bf16", "fp16", "optimizer", "scheduler", "data_types"):
        if not isinstance(settings.get(section, {}), dict):
            raise UserError(f'"{section}" in the DeepSpeed file {source} must be a JSON object.')
    for section in ("optimizer", "scheduler"):
        if not isinstance(settings.get(section, {}).get("params", {}), dict):
            raise UserError(f'"{section}.params" in the DeepSpeed file {source} must be a JSON object.')
    return settings


def _locate(source: str) -> Path:
    path = Path(os.path.expanduser(source))
    if source in _BUNDLED_NAMES and not path.is_file():
        return _BUNDLED / f"{source}.json"
    return path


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
            if not isinstance(value, int | float) or not abs(value) < 1e30:  # NaN fails this too.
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
    """Refuse a file that the run would fail on or train wrongly with, and name the settings that it does not follow."""
    for path, flag, value in _flag_values(settings):
        if value != (ours := getattr(config, flag)):
            raise _contradiction(path, value, f"--{flag} is {ours}")
    if unsupported := _unsupported(settings):
        raise UserError(f"The DeepSpeed file sets {', '.join(unsupported)}, which steadytune does not support.")
    if _asks_for_l2_penalty(settings) and config.weight_decay:
        raise UserError(
            "The DeepSpeed file sets optimizer.params.adam_w_mode to false, which adds weight decay to the gradient, "
            "but steadytune's optimizer is AdamW. Remove that setting, or set the weight decay to 0."
        )
    if stage(settings) > 0:
        _let_deepspeed_check(settings, config)
    _tell_of_schedule(settings, config)
    if unused := _without_effect(settings):
        logger.info("In the DeepSpeed file, these have no effect: %s.", ", ".join(unused))


def _unsupported(settings: Mapping[str, Any]) -> list[str]:
    found = [path for path in _UNSUPPORTED if stated(settings, path)]
    for path, supported in _SUPPORTED_VALUES.items():
        if (value := stated(settings, path)) is not None and value not in supported:
            found.append(f"{path} {value}")
    optimizer = str(stated(settings, "optimizer.type") or "adamw")
    if optimizer.lower() not in ("adam", "adamw", "fusedadam"):
        found.append(f"optimizer.type {optimizer}")
    return found


def _asks_for_l2_penalty(settings: Mapping[str, Any]) -> bool:
    """DeepSpeed's Adam is AdamW too, unless adam_w_mode is false."""
    is_adamw = str(stated(settings, "optimizer.type")).lower() == "adamw"
    return not is_adamw and stated(settings, "optimizer.params.adam_w_mode") in (False, 0)


def _let_deepspeed_check(settings: Mapping[str, Any], config: Config) -> None:
    """The engine would learn the same only after the weights have loaded, and a dry run never."""
    import torch

    if config.use_cpu or not torch.cuda.is_available():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")  # DeepSpeed chooses its device as it is imported.
    from deepspeed.runtime.config import DeepSpeedConfig

    try:
        DeepSpeedConfig(resolve(settings, config, hidden_size=1024))  # The model's width only fills in sizes.
    except Exception as error:  # DeepSpeed's checks raise errors of many kinds, plain Exception among them.
        raise UserError(f"DeepSpeed rejects its file: {_describe(error)}") from None


def _describe(error: Exception) -> str:
    from pydantic import ValidationError

    if not isinstance(error, ValidationError):
        return one_line(error)
    faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()]
    return f"in {error.title}, {'; '.join(faults)}."


def _tell_of_schedule(settings: Mapping[str, Any], config: Config) -> None:
    if not (schedule := stated(settings, "scheduler.type")):
        return
    logger.info(
        "The DeepSpeed file's scheduler (%s) runs as --lr_scheduler_type %s, after a linear warm-up from 0.",
        schedule,
        config.lr_scheduler_type,
    )
    ignored = []
    for key in settings["scheduler"].get("params", {}):
        path = f"scheduler.params.{key}"
        value = stated(settings, path)
        followed = path in _FLAGS or key == "total_num_steps" or (key, value) in _AS_OUR_SCHEDULE
        if value is not None and not followed:
            ignored.append(f"{key} {value}")
    if ignored:
        logger.warning(
            "The learning rate does not follow the DeepSpeed file's %s. --lr_scheduler_type and --lr_scheduler_kwargs "
            "choose its shape.",
            ", ".join(ignored),
        )


def _without_effect(settings: Mapping[str, Any]) -> list[str]:
    """The settings that are turned on, and that neither DeepSpeed nor steadytune acts on."""
    paths = [key for key in settings if key not in _ACTED_ON]
    for key in settings.get("optimizer", {}).get("params", {}):
        if key not in ("lr", "betas", "eps", "weight_decay", "adam_w_mode", "bias_correction"):
            paths.append(f"optimizer.params.{key}")
    paths += ["zero_optimization.round_robin_gradients", "zero_optimization.stage3_gather_16bit_weights_on_model_save"]
    if stage(settings) < 3 and offloads(settings, "param"):
        paths += ["zero_optimization.offload_param", "zero_optimization.cpu_offload_param"]
    if stage(settings) == 0:  # DeepSpeed is not started, so only what is also a flag counts.
        paths += [key for key in _FOR_DEEPSPEED if key != "zero_optimization"]
        for section in ("zero_optimization", "fp16", "bf16"):
            paths += [f"{section}.{key}" for key in settings.get(section, {}) if key not in ("stage", "enabled")]
    unused = [path for path in dict.fromkeys(paths) if stated(settings, path)]
    if _asks_for_l2_penalty(settings):
        unused.append("optimizer.params.adam_w_mode (there is no weight decay)")
    return unused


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
