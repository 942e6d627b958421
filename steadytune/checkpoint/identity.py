"""What makes two runs the same run: their data, their model and their adapter. Layout is no part of it."""

import json
from collections.abc import Mapping
from typing import Any

from ..data.prepare import Prepared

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


def data_identity(data: Prepared) -> dict[str, Any]:
    sizes = {"examples": len(data.train), "tokens": int(data.train.lengths.sum())}
    return sizes | {"fingerprint": data.train.fingerprint, "day": data.day}


def model_identity(name: str, config: Any, weights: str) -> dict[str, Any]:
    settings = json.loads(config.to_json_string(use_diff=False))
    kept = {key: value for key, value in settings.items() if key not in _INCIDENTAL and not key.startswith("_")}
    return {"name": name, "weights": weights, "vocabulary": config.get_text_config().vocab_size, "settings": kept}


def adapter_identity(model: Any, quantized: bool, tokens: list[int]) -> dict[str, Any]:
    settings = model.active_peft_config
    layers = {name.rpartition(".")[2] for name, module in model.named_modules() if hasattr(module, "lora_A")}
    flags = {"lora_r": settings.r, "lora_alpha": settings.lora_alpha, "lora_bias": settings.bias}
    return {"flags": flags | {"lora_target_modules": sorted(layers), "q_lora": quantized}, "tokens": tokens}


def differences(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [*_data(saved["data"], now["data"]), *_model(saved["model"], now["model"]), *adapter_differences(saved, now)]


def _data(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    if saved["fingerprint"] == now["fingerprint"]:
        return []
    sizes = [f"{each['examples']:,} examples of {each['tokens']:,} tokens" for each in (saved, now)]
    detail = f"it had {sizes[0]}, and now has {sizes[1]}" if sizes[0] != sizes[1] else "in its tokens, labels or order"
    return [f"the data differs ({detail}; the template, the tokenizer and the max length count too)"]


def _model(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    # Only settings that both know, because transformers adds and drops some between releases.
    common = sorted(saved["settings"].keys() & now["settings"].keys(), key=lambda key: (key != "model_type", key))
    changed = [key for key in common if saved["settings"][key] != now["settings"][key]]
    details = [f"{key} was {saved['settings'][key]}, and is {now['settings'][key]}" for key in changed[:3]]
    if now["vocabulary"] < saved["vocabulary"]:
        details.append(f"its vocabulary had {saved['vocabulary']:,} tokens, and has only {now['vocabulary']:,}")
    if not details and saved["weights"] != now["weights"]:
        details.append(f"the run began from {saved['name']}, and {now['name']} has other weights")
    return [f"the model differs ({'; '.join(details)})"] if details else []


def adapter_differences(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    old, new = saved["adapter"], now["adapter"]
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
