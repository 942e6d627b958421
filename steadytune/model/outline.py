"""The model that a run will train, as far as that is known without its weights."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..config import Config
from . import identity, lora
from .adapter_weights import stored_vocabulary
from .architecture import Architecture, skeleton
from .experts import router_modules
from .tokenizer import added_token_ids
from .wrappers import as_causal_lm, freeze_towers, tower_modules

# The identity stored by the run that this one continues, which fixes what would otherwise be chosen afresh. That of
# another trainer's run has no "adapter", and at most the "settings" of its "model".
Continued = Mapping[str, Any] | None


def base_name(config: Config) -> str:
    """The model's folder as an absolute path, or its name on the Hub."""
    folder = Path(config.model_name_or_path)
    return str(folder.resolve()) if folder.exists() else config.model_name_or_path


def trained_token_rows(config: Config, architecture: Architecture, tokenizer: Any) -> list[int]:
    """The tokens whose rows train in full beside a LoRA adapter: those that the flags add, and any with no row yet."""
    stored_rows = max(architecture.config.get_text_config().vocab_size, _rows_of_given_adapter(config))
    return sorted({*added_token_ids(config, tokenizer), *range(stored_rows, len(tokenizer))})


def vocabulary_rows(config: Config, tokenizer: Any) -> int:
    """The least number of rows that the embedding needs."""
    return max(len(tokenizer), _rows_of_given_adapter(config))


def _rows_of_given_adapter(config: Config) -> int:
    return stored_vocabulary(Path(config.lora_weight_path)) if config.lora_weight_path else 0


def continued_architecture(architecture: Architecture, continued: Continued) -> Architecture:
    """A run that began on a wrapper's language part alone stays on it, since its parameters have those names."""
    saved = continued.get("model", {}).get("settings", {}) if continued else {}
    if identity.holds_language_part(saved, architecture.config.to_dict()):
        return replace(architecture, config=as_causal_lm(architecture.config))
    return architecture


def continued_untrained_tokens(continued: Continued) -> list[int]:
    adapter = continued.get("adapter") if continued else None
    return list(adapter.get("untrained_tokens") or ()) if adapter else []


def keeps_stock_targets(model: Any, continued: Continued) -> bool:
    """Whether the run that this one continues has adapters on a router or a tower, as peft would place them."""
    if continued is None:
        return False
    if "adapter" not in continued:
        return True
    adapted = continued["adapter"]["flags"]["lora_target_modules"] if continued["adapter"] else ()
    return any(name in adapted for name in _spared_layers(model))


def _spared_layers(model: Any) -> list[str]:
    """The names that only routers and the layers of towers go by."""
    spared = router_modules(model) | tower_modules(model)
    others = identity.last_parts(name for name, _ in model.named_modules() if name not in spared)
    return [name for name in identity.last_parts(spared) if name not in others]


def resized_skeleton(config: Config, architecture: Architecture, tokenizer: Any) -> Any:
    """The model on the meta device, with a row for each token and no adapter."""
    model_config = copy.deepcopy(architecture.config)
    text = model_config.get_text_config()
    text.vocab_size = max(text.vocab_size, vocabulary_rows(config, tokenizer))
    model = skeleton(model_config, config.trust_remote_code)
    freeze_towers(model)
    return model


def outline_model(config: Config, architecture: Architecture, tokenizer: Any, continued: Continued = None) -> Any:
    """The model on the meta device, with its parameters named and frozen as in training.

    Without `continued` it lacks the rows of tokens that look untrained, which only the weights can tell.
    """
    model = resized_skeleton(config, continued_architecture(architecture, continued), tokenizer)
    return _with_adapter(model, config, architecture, tokenizer, continued) if config.lora else model


def outline_identity(
    config: Config, architecture: Architecture, tokenizer: Any, continued: Continued = None
) -> dict[str, Any]:
    """The "model" and "adapter" parts of a run's identity. The hashes of the weights are None."""
    model = resized_skeleton(config, continued_architecture(architecture, continued), tokenizer)
    known: dict[str, Any] = {"model": identity.model_identity(base_name(config), model.config, None), "adapter": None}
    if not config.lora:
        return known
    spared = _spared_layers(model)
    model = _with_adapter(model, config, architecture, tokenizer, continued)
    lora.fill_adapter(model, config)  # No value is kept, but a given adapter that does not fit is refused.
    if config.lora_weight_path or continued is not None:
        known["adapter"] = identity.adapter_identity(model, config, continued_untrained_tokens(continued))
    else:
        known["adapter"] = identity.adapter_identity(model, config, None) | {"undecided_layers": spared}
    return known


def _with_adapter(model: Any, config: Config, architecture: Architecture, tokenizer: Any, continued: Continued) -> Any:
    untrained = continued_untrained_tokens(continued)
    tokens = list(dict.fromkeys([*untrained, *trained_token_rows(config, architecture, tokenizer)]))
    return lora.add_adapter(model, config, tokens, architecture.from_internlm2, keeps_stock_targets(model, continued))
