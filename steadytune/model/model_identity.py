"""What makes two runs' models and adapters the same, and why one run cannot go on from another."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..config import Config
from ..config.model import NO_PARAMETERS
from ..data.data_identity import data_differences
from ..hashing import hash_file
from ..identity import AdapterIdentity, ModelIdentity, RunIdentity
from ..state import StateReader
from .lora.adapter_weights import weights_file
from .lora.experts import stacked_experts
from .lora.settings import token_rows
from .parameters import trained, trains_in_full

# Settings that do not change what a model computes, or that a run may change.
_INCIDENTAL = (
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


def model_identity(
    name: str, config: Any, weights: str | None = None, digest: dict[str, Any] | None = None
) -> ModelIdentity:
    settings = json.loads(config.to_json_string(use_diff=False))
    return ModelIdentity(
        name=name,
        weights=weights,
        digest=digest,
        vocabulary=config.get_text_config().vocab_size,
        settings={key: value for key, value in settings.items() if _matters(key)},
    )


def adapter_identity(model: Any, config: Config, untrained: list[int] | None) -> AdapterIdentity:
    settings = model.active_peft_config
    tokens = token_rows(settings)
    head = model.get_output_embeddings()
    copied = {name: module for name, module in model.named_modules() if trains_in_full(module)}
    if tokens and trains_in_full(head) and head.original_module.bias is not None:  # It does for the tokens' sake.
        copied = {name: module for name, module in copied.items() if module is not head}
    from_file = config.lora_weight_path and not config.init_from_checkpoint
    first_weights = weights_file(Path(config.lora_weight_path or "")) if from_file else None
    flags = {
        "lora_r": settings.r,
        "lora_alpha": settings.lora_alpha,
        "lora_bias": settings.bias,
        "lora_target_modules": last_parts(name for name, module in model.named_modules() if hasattr(module, "lora_A")),
        "lora_target_parameters": last_parts(model.targeted_parameter_names),
        "lora_modules_to_save": last_parts(copied),
        "use_rslora": settings.use_rslora,
        "use_dora": settings.use_dora,
        "q_lora": bool(config.q_lora),
        "quantize_moe_experts": config.quantizes_experts and bool(stacked_experts(model)),
    }
    return AdapterIdentity(
        flags=flags,
        experts_left_out=config.lora_target_parameters == NO_PARAMETERS,
        other_ranks=settings.rank_pattern,
        tokens=tokens,
        untrained_tokens=untrained,
        first_weights=hash_file(first_weights) if first_weights else None,
    )


def last_parts(names: Iterable[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in names})


def differences(saved: RunIdentity, current: RunIdentity) -> list[str]:
    return [
        *data_differences(saved.data, current.data),
        *model_differences(saved.model, current.model),
        *adapter_differences(saved.adapter, current.adapter),
    ]


def misfits(reader: StateReader, model: Any) -> list[str]:
    """Why saved weights cannot start a new run of `model`. Only the vocabulary may have grown."""
    shapes = {name: tuple(parameter.shape) for name, parameter in trained(model).items()}
    frozen = dict(model.named_parameters()).keys() - shapes.keys()
    vocabulary = model.config.get_text_config().vocab_size
    found = []
    if not hasattr(model, "peft_config"):  # An adapter may gain rows for new tokens.
        found += [f"they lack {name}" for name in shapes if name not in reader.shapes]
    for name, saved in reader.shapes.items():
        shape = shapes.get(name)
        if shape == saved or name in frozen:
            continue
        per_token = shape is not None and (shape[:1] == (vocabulary,) or "trainable_tokens" in name)
        if not (per_token and shape and saved[1:] == shape[1:] and saved < shape):
            found.append(f"{name} has the shape {saved} there, and {shape or 'no place'} here")
    return found


def model_differences(saved: ModelIdentity, current: ModelIdentity) -> list[str]:
    old, new = saved.settings, current.settings
    if holds_language_part(old, new):
        new = new["text_config"]
    details = _changed_settings(old, new)[:3]
    if current.vocabulary < saved.vocabulary:
        details.append(f"its vocabulary had {saved.vocabulary:,} tokens, and has only {current.vocabulary:,}")
    if not details and weights_differ(saved, current):
        if saved.name == current.name:
            details.append(f"{current.name} has other weights than when the run began")
        else:
            details.append(f"the run began from {saved.name}, and {current.name} has other weights")
    return [f"the model differs ({'; '.join(details)})"] if details else []


def holds_language_part(saved: Mapping[str, Any], current: Mapping[str, Any]) -> bool:
    """Whether the settings `saved` are those of a language model alone, and `current` of a wrapper around one."""
    inner = current.get("text_config")
    return isinstance(inner, dict) and "model_type" in saved and saved["model_type"] == inner.get("model_type")


def adapter_differences(old: AdapterIdentity | None, new: AdapterIdentity | None) -> list[str]:
    if old is None and new is None:
        return []
    if old is None or new is None:
        return [f"it trained {'the whole model' if old is None else 'a LoRA adapter'}, and this run does not"]
    old_flags, new_flags = dict(old.flags), dict(new.flags)
    for flags in (old_flags, new_flags):
        flags["lora_target_modules"] = sorted(set(flags["lora_target_modules"]) - set(new.undecided_layers))
    found = [
        f"--{flag} was {value}, and is {new_flags[flag]}"
        for flag, value in old_flags.items()
        if value != new_flags[flag]
    ]
    if not found and old.other_ranks not in (None, new.other_ranks):
        found.append("its experts had another rank, so give --lora_r only if the run began with it")
    old_tokens = old.tokens
    if new.untrained_tokens is None:
        old_tokens = [token for token in old_tokens if token not in (old.untrained_tokens or ())]
    if new.tokens[: len(old_tokens)] != old_tokens:
        found.append("the added tokens differ, and may only grow at the end")
    if old.first_weights != "" and new.first_weights not in (None, old.first_weights):
        found.append("it did not begin from the adapter that this command names")
    return found


def _matters(key: str) -> bool:
    return key not in _INCIDENTAL and not key.startswith(("_", "vocab_size"))


def _changed_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    # Only settings that both know, because transformers adds and drops some between releases.
    common = sorted(filter(_matters, old.keys() & new.keys()), key=lambda key: (key != "model_type", key))
    if (old.get("rope_parameters") or {}).get("rope_type") == "linear":
        # Runs used to multiply this by the factor of a stretch. Linear scaling does not compute with it.
        common = [key for key in common if key != "max_position_embeddings"]
    changed = []
    for key in common:
        if key.endswith(("_config", "rope_parameters")) and isinstance(old[key], dict) and isinstance(new[key], dict):
            changed += [f"{key}.{change}" for change in _changed_settings(old[key], new[key])]
        elif old[key] != new[key]:
            changed.append(f"{key} was {old[key]}, and is {new[key]}")
    return changed


def weights_differ(saved: ModelIdentity, current: ModelIdentity) -> bool:
    old, new = saved.digest, current.digest
    if old and new and old["rows"] == new["rows"]:
        return old != new
    return None not in (saved.weights, current.weights) and saved.weights != current.weights
