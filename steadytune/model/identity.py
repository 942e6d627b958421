"""What makes two runs' models and adapters the same. Layout is no part of it."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from ..config import Config
from .adapter_weights import file_digest
from .lora_settings import token_rows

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
# What an identity means by leaving one of these out.
_FLAGS_IF_ABSENT = {"use_rslora": False, "use_dora": False, "lora_modules_to_save": []}


def model_identity(name: str, config: Any, weights: str | None, digest: dict[str, Any] | None = None) -> dict[str, Any]:
    """`weights` and `digest` are the two hashes of fingerprint.py, or None before the weights are loaded."""
    settings = json.loads(config.to_json_string(use_diff=False))
    return {
        "name": name,
        "weights": weights,
        "digest": digest,
        "vocabulary": config.get_text_config().vocab_size,
        "settings": {key: value for key, value in settings.items() if _matters(key)},
    }


def adapter_identity(model: Any, config: Config, untrained: list[int] | None) -> dict[str, Any]:
    """`untrained` are the tokens whose rows train because they look untrained, or None if that is not known yet."""
    settings = model.active_peft_config
    tokens = token_rows(settings)
    head = model.get_output_embeddings()
    copied = {name: module for name, module in model.named_modules() if _trains_in_full(module)}
    if tokens and _trains_in_full(head) and head.original_module.bias is not None:  # It does for the tokens' sake.
        copied = {name: module for name, module in copied.items() if module is not head}
    from_file = config.lora_weight_path and not config.init_from_checkpoint
    flags = {
        "lora_r": settings.r,
        "lora_alpha": settings.lora_alpha,
        "lora_bias": settings.bias,
        "lora_target_modules": last_parts(name for name, module in model.named_modules() if hasattr(module, "lora_A")),
        "lora_modules_to_save": last_parts(copied),
        "use_rslora": settings.use_rslora,
        "use_dora": settings.use_dora,
        "q_lora": config.q_lora,
    }
    return {
        "flags": flags,
        "tokens": tokens,
        "untrained_tokens": untrained,
        "first_weights": file_digest(Path(config.lora_weight_path or "")) if from_file else None,
    }


def last_parts(names: Iterable[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in names})


def model_differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    old, new = saved["settings"], current["settings"]
    if holds_language_part(old, new):
        new = new["text_config"]
    details = _changed_settings(old, new)[:3]
    if current["vocabulary"] < saved["vocabulary"]:
        details.append(f"its vocabulary had {saved['vocabulary']:,} tokens, and has only {current['vocabulary']:,}")
    if not details and _weights_differ(saved, current):
        if saved["name"] == current["name"]:
            details.append(f"{current['name']} has other weights than when the run began")
        else:
            details.append(f"the run began from {saved['name']}, and {current['name']} has other weights")
    return [f"the model differs ({'; '.join(details)})"] if details else []


def holds_language_part(saved: Mapping[str, Any], current: Mapping[str, Any]) -> bool:
    """Whether the settings `saved` are those of a language model alone, and `current` of a wrapper around one."""
    inner = current.get("text_config")
    return isinstance(inner, dict) and "model_type" in saved and saved["model_type"] == inner.get("model_type")


def adapter_differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    old, new = saved["adapter"], current["adapter"]
    if old is None and new is None:
        return []
    if old is None or new is None:
        return [f"it trained {'the whole model' if old is None else 'a LoRA adapter'}, and this run does not"]
    old_flags, new_flags = _FLAGS_IF_ABSENT | old["flags"], _FLAGS_IF_ABSENT | new["flags"]
    for flags in (old_flags, new_flags):
        flags["lora_target_modules"] = sorted(set(flags["lora_target_modules"]) - set(new.get("undecided_layers", ())))
    found = [
        f"--{flag} was {value}, and is {new_flags[flag]}"
        for flag, value in old_flags.items()
        if value != new_flags[flag]
    ]
    old_tokens = old["tokens"]
    if new.get("untrained_tokens", []) is None:
        old_tokens = old_tokens[len(old.get("untrained_tokens") or ()) :]  # They come first.
    if new["tokens"][: len(old_tokens)] != old_tokens:
        found.append("the added tokens differ, and may only grow at the end")
    if "first_weights" in old and new.get("first_weights") not in (None, old["first_weights"]):
        found.append("it did not begin from the adapter that this command names")
    return found


def _trains_in_full(module: nn.Module) -> bool:
    return isinstance(getattr(module, "modules_to_save", None), nn.ModuleDict)


def _matters(key: str) -> bool:
    return key not in _INCIDENTAL and not key.startswith("_")


def _changed_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    # Only settings that both know, because transformers adds and drops some between releases.
    common = sorted(filter(_matters, old.keys() & new.keys()), key=lambda key: (key != "model_type", key))
    changed = []
    for key in common:
        if key.endswith("_config") and isinstance(old[key], dict) and isinstance(new[key], dict):
            changed += [f"{key}.{change}" for change in _changed_settings(old[key], new[key])]
        elif old[key] != new[key]:
            changed.append(f"{key} was {old[key]}, and is {new[key]}")
    return changed


def _weights_differ(saved: Mapping[str, Any], current: Mapping[str, Any]) -> bool:
    old, new = saved.get("digest"), current.get("digest")
    if old and new and old["rows"] == new["rows"]:
        return old != new
    return None not in (saved["weights"], current["weights"]) and saved["weights"] != current["weights"]
