"""A model's configuration, and all that can be known from it without loading weights."""

import copy
import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, PretrainedConfig

from ..config import Config
from ..errors import UserError, one_line
from .families import conversions
from .families.wrappers import as_causal_lm, auto_class, is_supported, language_model
from .loading.fetch import explain_load_error
from .lora.adapter_weights import stored_shapes

logger = logging.getLogger(__name__)

_DEFAULT_LENGTH = 2048


@dataclass(frozen=True)
class Architecture:
    config: Any
    max_length: int
    altered: bool  # Whether stock transformers would build another model from the same folder.


def read_architecture(config: Config) -> Architecture:
    """Load the model's configuration and choose the maximum length, with RoPE scaling if that is past the context."""
    if config.model_revision and Path(config.model_name_or_path).is_dir():
        logger.info("--model_revision has no effect, as %s is a folder.", config.model_name_or_path)
    name = config.config_name or config.model_name_or_path
    revision = config.model_revision if name == config.model_name_or_path else None
    model_config, converted = load_config(name, config.cache_dir, config.trust_remote_code, revision)
    if not is_supported(model_config):
        raise UserError(
            f"{model_config.model_type} is not a causal language model, nor an image-text model with one inside."
        )
    if config.lora_weight_path and not is_for_wrapper(Path(config.lora_weight_path)):
        model_config = as_causal_lm(model_config)
    context = context_length(model_config)
    max_length = config.model_max_length or min(_DEFAULT_LENGTH, context or _DEFAULT_LENGTH)
    scaled = bool(
        context and max_length > context and _enable_rope_scaling(model_config.get_text_config(), context, max_length)
    )
    return Architecture(model_config, max_length, converted or scaled or bool(config.config_name))


def context_length(model_config: Any) -> int | None:
    """Return how many tokens the model is made for, or None if it has no limit.

    Beside linear or dynamic RoPE scaling, max_position_embeddings is the length before scaling. vLLM reads it so.
    """
    text = model_config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    rope = getattr(text, "rope_parameters", None) or {}
    if positions and rope.get("rope_type") in ("linear", "dynamic"):
        return int(positions * rope["factor"])
    return positions if positions and positions > 0 else None  # Some say -1 for no limit.


def is_for_wrapper(adapter: Path) -> bool:
    """Return whether the adapter's tensors are named as in an image-text model, and not in its language part alone."""
    return any(".language_model." in name or ".text_model." in name for name in stored_shapes(adapter))


def load_config(
    name: str, cache_dir: str | None, trust_remote_code: bool, revision: str | None = None
) -> tuple[Any, bool]:
    """Return a model's configuration, and whether it was converted from another family's."""
    try:
        raw, _ = PretrainedConfig.get_config_dict(name, cache_dir=cache_dir, revision=revision)
        if not raw:
            raise OSError("it has no config.json")
        if conversion := conversions.for_settings(raw):
            return conversion.convert_config(raw), True
        options = {"cache_dir": cache_dir, "revision": revision, "trust_remote_code": trust_remote_code}
        model_config = AutoConfig.from_pretrained(name, **options)
        for part in (model_config, model_config.get_text_config()):
            vars(part).pop("quantization_config", None)  # Loading dequantizes the weights.
        return model_config, False
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"Cannot load a model configuration from {name}: {explain_load_error(name, error)}") from None


def _enable_rope_scaling(config: Any, context: int, max_length: int) -> bool:
    """Turn on linear RoPE scaling in `config`, unless it has a scaling of its own. Returns whether it did."""
    beyond = f"--model_max_length {max_length} is beyond the model's context of {context}"
    rope = getattr(config, "rope_parameters", None)
    if not rope:
        raise UserError(f"{beyond}, and the model has no RoPE to scale. Lower the length.")
    if rope.get("rope_type") != "default":
        logger.warning("%s. The model has its own RoPE settings, which stay as they are.", beyond)
        return False
    factor = math.ceil(max_length / context)
    config.rope_parameters = {**rope, "rope_type": "linear", "factor": float(factor)}
    try:
        type(config).from_dict(config.to_dict())
    except Exception:  # A model that takes no such scaling says so only when its configuration is read again.
        raise UserError(f"{beyond}, and {config.model_type} allows no linear RoPE scaling. Lower the length.") from None
    logger.warning("%s, so linear RoPE scaling is on, with factor %d.", beyond, factor)
    return True


def meta_model(model_config: Any, trust_remote_code: bool) -> Any:
    """Build the model on the meta device: names and shapes, and no memory."""
    loader = auto_class(model_config)
    try:
        with torch.device("meta"):
            return loader.from_config(copy.deepcopy(model_config), trust_remote_code=trust_remote_code)
    except ValueError as error:
        raise UserError(f"Cannot build a {model_config.model_type} model: {one_line(error)[:300]}") from None


def blocks(model: nn.Module, class_names: tuple[str, ...] = ()) -> list[nn.Module]:
    """Return the language model's repeated layers, or its modules of the named classes."""
    if class_names:
        present = {type(module).__name__ for module in model.modules()}
        if missing := set(class_names) - present:
            usual = ", ".join(sorted({type(block).__name__ for block in blocks(model)}))
            raise UserError(
                f"--fsdp_transformer_layer_cls_to_wrap names {', '.join(sorted(missing))}, which this model does not "
                f"have. Its blocks are {usual}; leave the flag out to shard those."
            )
        return [module for module in model.modules() if type(module).__name__ in class_names]
    lists = [module for module in language_model(model).modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=[]))


def linear_layers(model: nn.Module) -> dict[str, Any]:
    """Return the linear layers of the blocks, by name."""
    inside = {module for block in blocks(model) for module in block.modules()}
    return {name: module for name, module in model.named_modules() if module in inside and is_linear(module)}


def is_linear(module: nn.Module) -> bool:
    """Return whether `module` is an `nn.Linear`, or transformers' Conv1D, which holds its weight transposed."""
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
