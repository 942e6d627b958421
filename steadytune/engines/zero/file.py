"""Reads a DeepSpeed file, and answers questions about its settings."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...config.declaration import json_object
from ...errors import UserError

# Copies of the files in ds_configs/, which a test keeps equal. A link would dangle once this package is copied alone.
_BUNDLED = Path(__file__).with_name("bundled")
_BUNDLED_NAMES = ("zero2", "zero3", "zero3_offload")
# Keys that say the same as a flag, each with that flag and its type.
FLAGS: dict[str, tuple[str, type]] = {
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


def asks_for_l2_penalty(settings: Mapping[str, Any]) -> bool:
    """Return whether the file asks for Adam with an L2 penalty. Unless adam_w_mode is false, its Adam is AdamW."""
    is_adamw = str(value_at(settings, "optimizer.type")).lower() == "adamw"
    return not is_adamw and value_at(settings, "optimizer.params.adam_w_mode") in (False, 0)
