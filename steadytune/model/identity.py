"""What makes two runs' models and adapters the same. Layout is no part of it."""

import json
from collections.abc import Mapping
from typing import Any

# Settings that do not change what a model computes, or that a run may change.
_INCIDENTAL = (
    "vocab_size",
    "dtype",
    "torch_dtype",
    "use_cache",
    "architectures",
    "auto_map",
    "transformers_version",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
)


def model_identity(name: str, config: Any, weights: str | None) -> dict[str, Any]:
    settings = json.loads(config.to_json_string(use_diff=False))
    kept = {key: value for key, value in settings.items() if key not in _INCIDENTAL and not key.startswith("_")}
    return {"name": name, "weights": weights, "vocabulary": config.get_text_config().vocab_size, "settings": kept}


def adapter_identity(model: Any, quantized: bool, tokens: list[int]) -> dict[str, Any]:
    settings = model.active_peft_config
    layers = {name.rpartition(".")[2] for name, module in model.named_modules() if hasattr(module, "lora_A")}
    flags = {"lora_r": settings.r, "lora_alpha": settings.lora_alpha, "lora_bias": settings.bias}
    return {"flags": flags | {"lora_target_modules": sorted(layers), "q_lora": quantized}, "tokens": tokens}


def model_differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    # Only settings that both know, because transformers adds and drops some between releases.
    common = sorted(saved["settings"].keys() & current["settings"].keys(), key=lambda key: (key != "model_type", key))
    changed = [key for key in common if saved["settings"][key] != current["settings"][key]]
    details = [f"{key} was {saved['settings'][key]}, and is {current['settings'][key]}" for key in changed[:3]]
    if current["vocabulary"] < saved["vocabulary"]:
        details.append(f"its vocabulary had {saved['vocabulary']:,} tokens, and has only {current['vocabulary']:,}")
    if not details and current["weights"] not in (None, saved["weights"]):
        details.append(f"the run began from {saved['name']}, and {current['name']} has other weights")
    return [f"the model differs ({'; '.join(details)})"] if details else []


def adapter_differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    old, new = saved["adapter"], current["adapter"]
    if old is None or new is None:
        return (
            []
            if old is new
            else [f"it trained {'the whole model' if new else 'a LoRA adapter'}, and this run does not"]
        )
    found = [
        f"--{flag} was {value}, and is {new['flags'][flag]}"
        for flag, value in old["flags"].items()
        if value != new["flags"][flag]
    ]
    if new["tokens"][: len(old["tokens"])] != old["tokens"]:
        found.append("the added tokens differ, and may only grow at the end")
    return found
