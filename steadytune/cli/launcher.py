"""The settings that `accelerate launch` passes in the environment."""

import json
from collections.abc import Mapping
from typing import Any

from ..errors import UserError
from .fsdp_config import strategy_name
from .values import truth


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
