"""What a model takes of a node's host memory, from when it loads until the engine has placed it.

Weights that stay mapped from their files are not counted, since the system can drop those pages and read them again.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PretrainedConfig

from ..config import Config
from ..model.architecture import linear_layers
from ..model.families import conversions
from ..model.loading.fetch import stored_names
from ..model.loading.load import stored_dtype
from ..model.loading.quantized import quantization_in
from ..model.loading.stored import follow_names, has_converters
from ..model.lora.experts import stacked_experts
from ..model.parameters import trained
from ..standalone.resize import token_tables


class LoadingBytes(NamedTuple):
    per_node: int  # The weights that loading stacks, splits or dequantizes. A node's ranks share them.
    per_rank: int  # An adapter, and the tables of tokens where they have grown.


def loading_bytes(model: Any, config: Config) -> LoadingBytes:
    """Count them for an outline without peft's outer wrapper. No weights are read or downloaded."""
    name, place = config.model_name_or_path, {"cache_dir": config.cache_dir, "revision": config.model_revision}
    published: dict[str, Any] = {}
    with suppress(OSError, ValueError):  # A plan may be for a shape that is published nowhere.
        published, _ = PretrainedConfig.get_config_dict(name, local_files_only=True, **place)
    converted = _converted(model, config, published)
    grown = token_tables(model).values() if _has_grown(model, config, published) else ()
    dtype = stored_dtype(name, **place) if published and (converted or grown) else None
    width = 2 if quantization_in(published) else (dtype or torch.bfloat16).itemsize
    adapter = trained(model).values() if config.lora else ()
    return LoadingBytes(
        per_node=width * sum(each.numel() for each in converted),
        per_rank=width * sum(each.numel() for each in grown) + 4 * sum(each.numel() for each in adapter),
    )


def _has_grown(model: Any, config: Config, published: dict[str, Any]) -> bool:
    """Whether the model has more rows for tokens than its base. --config_name may plan for another shape altogether."""
    rows = (published.get("text_config") or published).get("vocab_size")
    return bool(rows and not config.config_name and rows < model.config.get_text_config().vocab_size)


def _converted(model: Any, config: Config, published: dict[str, Any]) -> set[nn.Parameter]:
    """Find the parameters that the base's files hold in another form than the model does."""
    own = {name.replace(".base_layer", ""): parameter for name, parameter in model.named_parameters()}
    experts = set(stacked_experts(model).values())
    if quantization_in(published):
        return experts | {layer.weight for name, layer in linear_layers(model).items() if "lora_" not in name}
    if family := conversions.for_settings(published):
        split = {layer for layers in family.LAYER_NAMES.values() if len(layers) > 1 for layer in layers}
        return {parameter for name, parameter in own.items() if name.split(".")[-2] in split}
    if not has_converters(model):
        return set()
    names = stored_names(config.model_name_or_path, config.cache_dir, config.model_revision) if published else []
    if not names:  # Most mixtures are published with each expert apart.
        return experts
    return {own[target] for _, target, converted in follow_names(model, names, own) if converted and target in own}
