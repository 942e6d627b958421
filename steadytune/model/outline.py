"""The model that a run will train, as far as that is known without its weights."""

import copy
from pathlib import Path
from typing import Any

from ..config import Config
from . import identity, lora
from .architecture import Architecture, skeleton
from .tokenizer import added_token_ids


def base_name(config: Config) -> str:
    """The model's folder as an absolute path, or its name on the Hub."""
    folder = Path(config.model_name_or_path)
    return str(folder.resolve()) if folder.exists() else config.model_name_or_path


def trained_token_rows(config: Config, architecture: Architecture, tokenizer: Any) -> list[int]:
    """The tokens whose rows train in full beside a LoRA adapter."""
    stored_rows = architecture.config.get_text_config().vocab_size
    return sorted({*added_token_ids(config, tokenizer), *range(stored_rows, len(tokenizer))})


def resized_skeleton(config: Config, architecture: Architecture, tokenizer: Any) -> Any:
    """The model on the meta device, with a row for each token and no adapter."""
    model_config = copy.deepcopy(architecture.config)
    text = model_config.get_text_config()
    text.vocab_size = max(text.vocab_size, len(tokenizer))
    return skeleton(model_config, config.trust_remote_code)


def outline_identity(config: Config, architecture: Architecture, tokenizer: Any) -> dict[str, Any]:
    """The "model" and "adapter" parts of a run's identity. The hash of the weights is None."""
    model = resized_skeleton(config, architecture, tokenizer)
    known: dict[str, Any] = {"model": identity.model_identity(base_name(config), model.config, None), "adapter": None}
    if config.lora:
        tokens = trained_token_rows(config, architecture, tokenizer)
        adapted = lora.add_adapter(model, config, tokens, architecture.from_internlm2)
        known["adapter"] = identity.adapter_identity(adapted, config.q_lora, tokens)
    return known
