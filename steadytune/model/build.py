"""The steps from a base to the model that trains, shared by the real model and its copy on the meta device."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from ..config import Config
from ..data.prepare import Prepared
from ..identity import ContinuedRun, DataIdentity, RunIdentity, is_language_part_of
from ..standalone.resize import resize_embeddings
from .architecture import Architecture, meta_device_model
from .families.wrappers import as_causal_lm, freeze_towers, tower_modules
from .loading.vocabulary import trained_token_rows, vocabulary_rows
from .lora import attach, four_bit
from .lora.experts import router_modules
from .model_identity import adapter_identity, leaf_names, model_identity
from .parameters import DTYPES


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


def continued_untrained_tokens(continued: ContinuedRun | None) -> list[int]:
    """Return the tokens whose rows the continued run trains beside its adapter because they looked untrained."""
    adapter = continued.adapter if continued else None
    return list(adapter.untrained_tokens or ()) if adapter else []


def _adapts_routers_or_towers(model: Any, continued: ContinuedRun | None) -> bool:
    """Return whether the continued run has adapters on routers or towers, where stock peft would put them."""
    if continued is None or continued.adapter is None:
        return bool(continued and continued.by_another_trainer)
    spared = router_modules(model) | tower_modules(model)
    other_names = leaf_names(name for name, _ in model.named_modules() if name not in spared)
    adapted_names = continued.adapter.flags["lora_target_modules"]
    return any(name in adapted_names and name not in other_names for name in leaf_names(spared))


def resize_and_freeze(model: Any, config: Config, tokenizer: Any) -> None:
    """Resize the embeddings for the tokenizer, if there is one, and freeze vision and audio towers, in place."""
    if tokenizer is not None:
        resize_embeddings(model, vocabulary_rows(config, tokenizer), config.seed)
    freeze_towers(model)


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
    model = meta_device_model(architecture.config, config.trust_remote_code)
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
