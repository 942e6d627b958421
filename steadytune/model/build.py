"""The steps from a base to the model that trains, for the real one and for its outline, which has no weights."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from ..config import Config
from ..data.prepare import Prepared
from ..identity import Continued, DataIdentity, RunIdentity
from ..standalone.resize import resize_embeddings
from .architecture import Architecture, skeleton
from .families.wrappers import as_causal_lm, freeze_towers, tower_modules
from .loading.vocabulary import trained_token_rows, vocabulary_rows
from .lora import attach, four_bit
from .lora.experts import router_modules
from .model_identity import adapter_identity, holds_language_part, last_parts, model_identity
from .parameters import DTYPES


@dataclass(frozen=True)
class Inputs:
    """What a run has read before any weights load."""

    architecture: Architecture
    tokenizer: Any
    data: Prepared
    prompts: list[str]  # For samples.


def base_name(config: Config) -> str:
    """The model's folder as an absolute path, or its name on the Hub."""
    folder = Path(config.model_name_or_path)
    return str(folder.resolve()) if folder.exists() else config.model_name_or_path


def continued_architecture(architecture: Architecture, continued: Continued | None) -> Architecture:
    """A run that began on a wrapper's language part alone stays on it, since its parameters have those names."""
    if continued and holds_language_part(continued.settings, architecture.config.to_dict()):
        return replace(architecture, config=as_causal_lm(architecture.config))
    return architecture


def continued_untrained_tokens(continued: Continued | None) -> list[int]:
    adapter = continued.adapter if continued else None
    return list(adapter.untrained_tokens or ()) if adapter else []


def _keeps_stock_targets(model: Any, continued: Continued | None) -> bool:
    """Whether the run that this one continues has adapters on a router or a tower, as peft would place them."""
    if continued is None:
        return False
    if continued.by_another_trainer:
        return True
    adapted = continued.adapter.flags["lora_target_modules"] if continued.adapter else ()
    return any(name in adapted for name in _spared_layers(model))


def _spared_layers(model: Any) -> list[str]:
    """The names that only routers and the layers of towers go by."""
    spared = router_modules(model) | tower_modules(model)
    others = last_parts(name for name, _ in model.named_modules() if name not in spared)
    return [name for name in last_parts(spared) if name not in others]


def resize_and_freeze(model: Any, config: Config, tokenizer: Any) -> None:
    """Without a tokenizer, the vocabulary stays that of the model's configuration."""
    if tokenizer is not None:
        resize_embeddings(model, vocabulary_rows(config, tokenizer), config.seed)
    freeze_towers(model)


def adapt(
    model: Any, config: Config, tokens: Sequence[int], continued: Continued | None, device: torch.device | None = None
) -> Any:
    """`model` with an adapter, beside which the rows of `tokens` train. With a `device`, QLoRA's base goes there."""
    stock_targets, dtype = _keeps_stock_targets(model, continued), DTYPES[config.precision]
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
    """Keep peft from looking for 4-bit layers, for which it imports bitsandbytes, and that torch's compiler."""
    absent: dict[str, Any] = dict.fromkeys(("is_bnb_available", "is_bnb_4bit_available"), lambda: False)
    return patch.multiple("peft.tuners.lora.model", create=True, **absent)


def resized_skeleton(config: Config, architecture: Architecture, tokenizer: Any) -> Any:
    """The model on the meta device, with a row for each token and no adapter."""
    model = skeleton(architecture.config, config.trust_remote_code)
    resize_and_freeze(model, config, tokenizer)
    return model


def outline_model(
    config: Config, architecture: Architecture, tokenizer: Any, continued: Continued | None = None
) -> Any:
    """The model on the meta device, with its parameters named and frozen as in training.

    Without `continued` it lacks the rows of tokens that look untrained, which only the weights can tell.
    """
    model = resized_skeleton(config, continued_architecture(architecture, continued), tokenizer)
    return _with_adapter(model, config, architecture, tokenizer, continued) if config.lora else model


def outline_identity(
    config: Config, architecture: Architecture, tokenizer: Any, data: DataIdentity, continued: Continued | None
) -> RunIdentity:
    """The run's identity without the hashes of the weights."""
    model = resized_skeleton(config, continued_architecture(architecture, continued), tokenizer)
    known = RunIdentity(data, model_identity(base_name(config), model.config), None)
    if not config.lora:
        return known
    spared = _spared_layers(model)
    model = _with_adapter(model, config, architecture, tokenizer, continued)
    attach.fill_adapter(model, config)  # No value is kept, but a given adapter that does not fit is refused.
    if continued is not None:
        adapter = adapter_identity(model, config, continued_untrained_tokens(continued))
    else:
        adapter = replace(adapter_identity(model, config, None), undecided_layers=spared)
    return replace(known, adapter=adapter)


def _with_adapter(
    model: Any, config: Config, architecture: Architecture, tokenizer: Any, continued: Continued | None
) -> Any:
    tokens = trained_token_rows(config, architecture, tokenizer, continued_untrained_tokens(continued))
    return adapt(model, config, tokens, continued)
