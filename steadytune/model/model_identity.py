"""The identities of identity.py, taken from a run's data, model and adapter."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..config import Config
from ..config.model import NO_PARAMETERS
from ..data.prepare import Prepared
from ..hashing import hash_file, hash_of_package
from ..identity import AdapterIdentity, DataIdentity, ModelIdentity, is_compared_setting
from .lora.adapter_weights import weights_file
from .lora.experts import stacked_experts
from .lora.settings import token_rows
from .parameters import trains_in_full


def data_identity(data: Prepared) -> DataIdentity:
    """Return what a checkpoint records of the training data: its size, fingerprint, flags and sources."""
    return DataIdentity(
        examples=len(data.train),
        tokens=int(data.train.lengths.sum()),
        fingerprint=data.train.fingerprint,
        day=data.day,
        max_length=data.max_length if data.truncates else None,
        flags=data.flags,
        sources=data.source_digests,
        labelled_by=hash_of_package(),
        thinking=[list(setting) for setting in data.thinking],
    )


def model_identity(
    name: str, config: Any, weights: str | None = None, digest: dict[str, Any] | None = None
) -> ModelIdentity:
    """Return what a checkpoint records of the base: its name, the settings of its `config`, and its weights' hashes."""
    settings = json.loads(config.to_json_string(use_diff=False))
    return ModelIdentity(
        name=name,
        weights=weights,
        digest=digest,
        vocabulary=config.get_text_config().vocab_size,
        settings={key: value for key, value in settings.items() if is_compared_setting(key)},
    )


def adapter_identity(model: Any, config: Config, untrained: list[int] | None) -> AdapterIdentity:
    """Return what a checkpoint records of a peft model's adapter: its flags, layers, tokens and first weights."""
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
        "lora_target_modules": leaf_names(name for name, module in model.named_modules() if hasattr(module, "lora_A")),
        "lora_target_parameters": leaf_names(model.targeted_parameter_names),
        "lora_modules_to_save": leaf_names(copied),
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


def leaf_names(names: Iterable[str]) -> list[str]:
    """Return the distinct last parts of dotted names, sorted: "layers.0.q_proj" gives "q_proj"."""
    return sorted({name.rpartition(".")[2] for name in names})
