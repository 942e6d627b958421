"""The sizes that a model's memory follows from, read from the shapes of a meta-device model."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PretrainedConfig

from ..config import Config
from ..model.architecture import Architecture, blocks, linear_layers
from ..model.build import trainable_meta_model
from ..model.families import conversions
from ..model.families.wrappers import tower_modules
from ..model.kernels.fused import gated_width
from ..model.kernels.linear_layers import fp8_layers, is_plain_lora
from ..model.loading.fetch import stored_names
from ..model.loading.load import has_converters, map_stored_names, stored_dtype
from ..model.loading.quantized import quantization_in
from ..model.lora.experts import stacked_experts
from ..model.objective import ForwardMode
from ..model.parameters import trainable_parameters
from ..model.recompute import Recomputation
from ..standalone.resize import token_tables

# A recurrence works in fp32, on several copies of each channel of the convolution before it.
_VALUES_PER_CHANNEL = 6
_EXPERT_COPIES = 1.5  # Of both sides of a matrix, since tokens are gathered, weighted and put back in order.
_FAST_PATH = ForwardMode(packed=True, chunked=True)


class LoadingBytes(NamedTuple):
    """The host memory that a model takes from when it loads until the engine has placed it.

    Weights that stay mapped from their files are not counted, since the system can drop those pages.
    """

    per_node: int  # The weights that loading stacks, splits or dequantizes. A node's ranks share them.
    per_rank: int  # An adapter, and the embedding and the head where they have grown.


class BlockValues(NamedTuple):
    """How many values a token leaves in a block for the backward pass, beside the hidden states."""

    tileable: float  # In the MLP or the experts.
    mixing: float  # In attention or a recurrence.


@dataclass(frozen=True, kw_only=True)
class ModelSizes:
    # Parameters:
    total: int
    trained: int
    frozen: int  # Without the towers for images and sound, which stay off the device.
    quantizable: int  # The frozen matrices of the blocks, stacked experts included.
    largest_matrix: int  # Of a frozen linear layer.
    experts_in_block: int
    block: int  # In the largest block,
    trained_in_block: int  # and how many of them train.
    outside: int  # In no block.
    head: int
    head_trains: bool
    active: float  # Those that a token is multiplied with: the head, and the blocks but the experts that it skips.
    fp8: int  # Those that --fp8_base rounds.

    blocks: int  # Those that can be recomputed.
    block_values: list[BlockValues]
    hidden: int
    vocabulary: int
    chunked_loss: bool
    replayable: bool
    loading: LoadingBytes


def measure_model(
    config: Config, architecture: Architecture, tokenizer: Any, mode: ForwardMode = _FAST_PATH
) -> ModelSizes:
    """Build the model on the meta device, and return its sizes."""
    return sizes_of(trainable_meta_model(config, architecture, tokenizer), config, mode)


def sizes_of(meta_model: Any, config: Config, mode: ForwardMode) -> ModelSizes:
    """Count the parameters and the saved activations of a meta-device model, which may have LoRA layers."""
    model = meta_model.get_base_model() if config.lora else meta_model
    text, head = model.config.get_text_config(), model.get_output_embeddings()
    towers = {parameter for module in tower_modules(model).values() for parameter in module.parameters()}
    on_device = [parameter for parameter in model.parameters() if parameter not in towers]
    units = blocks(model, config.block_classes)
    in_units = {parameter for unit in units for parameter in unit.parameters()}
    experts = set(stacked_experts(model).values())
    linear = {layer.weight for layer in linear_layers(model).values() if not layer.weight.requires_grad}

    skipped = sum(stack.numel() * max(1 - _experts_per_token(text) / len(stack), 0) for stack in experts)
    # With dropout or DoRA, peft's own code keeps what the fused linear layers would compute again.
    rebuilds = config.fused_kernels and not (config.lora_dropout or config.use_dora)

    def saved(part: nn.Module) -> float:
        """Return the values for each token that `part` saves for backward, less those that fused kernels recompute."""
        return _saved_values(part, text) - (sum(map(gated_width, part.modules())) if rebuilds else 0)

    recomputation = Recomputation(model, mode.packed)
    # Blocks that cannot be recomputed are all at work at once, as a single large one would be.
    groups = recomputation.blocks or [nn.ModuleList(units)]
    block_values = []
    for group in groups:
        tileable = sum(saved(part) for part in group.children() if part in recomputation.tileable)
        block_values.append(BlockValues(tileable, saved(group) - tileable))
    return ModelSizes(
        total=_total_numel(model.parameters()),
        trained=_total_numel(trainable_parameters(model).values()),
        frozen=_total_numel(each for each in on_device if not each.requires_grad),
        quantizable=_total_numel(linear if config.quantize_moe_experts is False else linear | experts),
        largest_matrix=max((weight.numel() for weight in linear), default=0),
        experts_in_block=max((_total_numel(experts.intersection(unit.parameters())) for unit in units), default=0),
        block=max((_total_numel(unit.parameters()) for unit in units), default=0),
        trained_in_block=max((_total_numel(trainable_parameters(unit).values()) for unit in units), default=0),
        outside=_total_numel(each for each in on_device if each not in in_units),
        head=text.vocab_size * text.hidden_size,
        head_trains=bool(trainable_parameters(head)) and not is_plain_lora(head),
        active=_total_numel(in_units) - skipped + text.vocab_size * text.hidden_size,
        fp8=_total_numel(layer.weight for layer in fp8_layers(model)) if config.fp8_base else 0,
        blocks=len(recomputation.blocks),
        block_values=block_values,
        hidden=text.hidden_size,
        vocabulary=text.vocab_size,
        chunked_loss=mode.chunked,
        replayable=mode.replayable,
        loading=_loading_bytes(model, config),
    )


def _total_numel(parameters: Iterable[torch.Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def _experts_per_token(text: Any) -> int:
    return getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 1


def _saved_values(part: nn.Module, text: Any) -> float:
    """Estimate how many activation values `part` saves for each token, from the shapes of its weights.

    A matrix leads from the hidden states or back to them, and what is on its other side is saved.
    """
    experts = _experts_per_token(text)
    values = 0.0
    for name, module in part.named_modules():
        if "lora_" in name:  # An adapter saves its rank's worth of values.
            continue
        for weight in module.parameters(recurse=False):
            if weight.dim() == 3 and isinstance(module, nn.Conv1d):
                values += _VALUES_PER_CHANNEL * len(weight)
            elif weight.dim() == 3:  # Stacked experts, of which a token goes through a few.
                values += _EXPERT_COPIES * experts * sum(weight.shape[1:])
            elif weight.dim() == 2:
                values += sum(weight.shape) - text.hidden_size if text.hidden_size in weight.shape else len(weight)
    return values


def _loading_bytes(model: Any, config: Config) -> LoadingBytes:
    """Estimate the host memory that loading takes, from a meta-device model without peft's outer wrapper."""
    name, place = config.model_name_or_path, {"cache_dir": config.cache_dir, "revision": config.model_revision}
    published: dict[str, Any] = {}
    with suppress(OSError, ValueError):  # A plan may be for a shape that is published nowhere.
        published, _ = PretrainedConfig.get_config_dict(name, local_files_only=True, **place)
    converted = _converted(model, config, published)
    grown = token_tables(model).values() if _has_grown(model, config, published) else ()
    dtype = stored_dtype(name, **place) if published and (converted or grown) else None
    itemsize = 2 if quantization_in(published) else (dtype or torch.bfloat16).itemsize
    adapter = trainable_parameters(model).values() if config.lora else ()
    return LoadingBytes(
        per_node=itemsize * _total_numel(converted),
        per_rank=itemsize * _total_numel(grown) + 4 * _total_numel(adapter),
    )


def _has_grown(model: Any, config: Config, published: dict[str, Any]) -> bool:
    """Return whether the vocabulary is larger than the base's. --config_name may plan for another shape altogether."""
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
    return {own[target] for _, target, converted in map_stored_names(model, names, own) if converted and target in own}
