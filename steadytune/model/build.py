"""The steps from a base to the model that trains, and the identities that a checkpoint records of them.

The same steps build the real model, and its copy on the meta device, which has names and shapes and no weights.
"""

import json
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from ..config import Config
from ..config.model import NO_PARAMETERS
from ..data.prepare import Prepared
from ..hashing import hash_file, hash_of_package
from ..identity import (
    AdapterIdentity,
    ContinuedRun,
    DataIdentity,
    ModelIdentity,
    RunIdentity,
    is_compared_setting,
    is_language_part_of,
)
from .architecture import Architecture, meta_model
from .families.wrappers import as_causal_lm, tower_modules
from .lora import attach, four_bit
from .lora.adapter_weights import weights_file
from .lora.experts import router_modules, stacked_experts
from .new_tokens import continued_untrained_tokens, resize_and_freeze, trained_token_rows
from .parameters import DTYPES, trains_in_full


@dataclass(frozen=True)
class Inputs:
    """What a run has read before any weights load."""

    architecture: Architecture
    tokenizer: Any
    data: Prepared
    prompts: list[str]  # For samples.


def base_name(config: Config) -> str:
    """Return the base model's folder as an absolute path, or its name on the Hub."""
    folder = Path(config.model_name_or_path)
    return str(folder.resolve()) if folder.exists() else config.model_name_or_path


def continued_architecture(architecture: Architecture, continued: ContinuedRun | None) -> Architecture:
    """Return `architecture`, reduced to its language model if the continued run trained only that part.

    The saved parameters have that part's names, and not the image-text wrapper's.
    """
    if continued and is_language_part_of(continued.settings, architecture.config.to_dict()):
        return replace(architecture, config=as_causal_lm(architecture.config))
    return architecture


def _adapts_routers_or_towers(model: Any, continued: ContinuedRun | None) -> bool:
    """Return whether the continued run has adapters on routers or towers, where stock peft would put them."""
    if continued is None or continued.adapter is None:
        return bool(continued and continued.by_another_trainer)
    spared = router_modules(model) | tower_modules(model)
    other_names = leaf_names(name for name, _ in model.named_modules() if name not in spared)
    adapted_names = continued.adapter.flags["lora_target_modules"]
    return any(name in adapted_names and name not in other_names for name in leaf_names(spared))


def adapt(
    model: Any,
    config: Config,
    tokens: Sequence[int],
    continued: ContinuedRun | None,
    device: torch.device | None = None,
) -> Any:
    """Return `model` with a LoRA adapter and trainable rows for `tokens`. With a `device`, QLoRA quantizes there."""
    stock_targets, dtype = _adapts_routers_or_towers(model, continued), DTYPES[config.precision]
    if device and config.q_lora:
        four_bit.quantize(model, device, dtype)
    with nullcontext() if config.q_lora else _without_bitsandbytes():
        adapted = attach.add_adapter(model, config, tokens, stock_targets)
    if device and config.quantizes_experts:
        four_bit.quantize_experts(adapted, device, dtype)
    # Checkpoints carry these settings. peft records the path as it was typed, which holds in one working folder only.
    adapted.active_peft_config.base_model_name_or_path = base_name(config)
    return adapted.train()


def _without_bitsandbytes() -> AbstractContextManager[Any]:
    """Keep peft from looking for 4-bit layers, for which it would spend seconds importing bitsandbytes."""
    absent: dict[str, Any] = dict.fromkeys(("is_bnb_available", "is_bnb_4bit_available"), lambda: False)
    return patch.multiple("peft.tuners.lora.model", create=True, **absent)


def resized_meta_model(config: Config, architecture: Architecture, tokenizer: Any) -> Any:
    """Return the model on the meta device, with an embedding row for each token and no adapter."""
    model = meta_model(architecture.config, config.trust_remote_code)
    resize_and_freeze(model, config, tokenizer)
    return model


def trainable_meta_model(
    config: Config, architecture: Architecture, tokenizer: Any, continued: ContinuedRun | None = None
) -> Any:
    """Return the model on the meta device, with its parameters named and frozen as in training.

    Without `continued` it lacks the rows of tokens that look untrained, which only the weights can tell.
    """
    model = resized_meta_model(config, continued_architecture(architecture, continued), tokenizer)
    return _with_adapter(model, config, architecture, tokenizer, continued) if config.lora else model


def identity_before_loading(
    config: Config, architecture: Architecture, tokenizer: Any, data: DataIdentity, continued: ContinuedRun | None
) -> RunIdentity:
    """Return the run's identity from a model on the meta device, so without the hashes of the weights."""
    model = resized_meta_model(config, continued_architecture(architecture, continued), tokenizer)
    base, adapter = model_identity(base_name(config), model.config), None
    if config.lora:
        model = _with_adapter(model, config, architecture, tokenizer, continued)
        attach.fill_adapter(model, config)  # No value is kept, but a given adapter that does not fit is refused.
        adapter = adapter_identity(model, config, continued_untrained_tokens(continued) if continued else None)
    return RunIdentity(data, base, adapter)


def _with_adapter(
    model: Any, config: Config, architecture: Architecture, tokenizer: Any, continued: ContinuedRun | None
) -> Any:
    """Return the meta-device `model` with the run's LoRA adapter and trainable token rows."""
    tokens = trained_token_rows(config, architecture, tokenizer, continued_untrained_tokens(continued))
    return adapt(model, config, tokens, continued)


def data_identity(data: Prepared) -> DataIdentity:
    """Return what a checkpoint records of the training data: its size, fingerprint, flags and sources."""
    return DataIdentity(
        examples=data.train.item_count,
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
    tokens = attach.token_rows(settings)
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
