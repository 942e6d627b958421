"""Estimates of memory and disk, from a model's configuration alone. docs/memory.md gives the method."""

import math
import os
from dataclasses import dataclass, replace
from typing import Any

from ..config import Config
from ..model import lora
from ..model.architecture import Architecture, blocks, skeleton
from ..model.kernels.loss import CHUNK_LOGITS
from ..model.outline import resized_skeleton, trained_token_rows
from ..model.parameters import DTYPES, trained
from .choice import Costs, keepable
from .layout import Layout
from .zero import config as zero_config
from .zero.blocks import with_block_buckets

GB = 1e9
_FOUR_BIT_BYTES = 0.516  # With the block scales.
_GPUS_IN_A_NODE = 8  # Where no launcher says.
_OVERHEAD_TOKENS = 1024  # A guess at a micro-batch's fixed time on a GPU, in tokens' worth. A run measures it.
_PINNED_ROUNDING = 4 / 3  # Of many tensors of mixed sizes, each in a pinned block whose size is a power of two.


@dataclass(frozen=True)
class Sizes:
    """Counts of parameters, and the widths that activations follow."""

    total: int
    trained: int
    linear: int  # In the blocks' linear layers.
    block: int
    head: int
    outside: int  # Not in a block.
    head_trains: bool
    layers: int
    hidden: int
    inner: int
    vocabulary: int

    @property
    def checkpoint_bytes(self) -> int:
        return 12 * self.trained


def measure(config: Config, architecture: Architecture, tokenizer: Any) -> Sizes:
    """With None for the tokenizer, the vocabulary is the one in the model's configuration."""
    if tokenizer is None:
        model, tokens = skeleton(architecture.config, config.trust_remote_code), []
    else:
        model = resized_skeleton(config, architecture, tokenizer)
        tokens = trained_token_rows(config, architecture, tokenizer)
    text = model.config.get_text_config()
    units = blocks(model, config.fsdp_transformer_layer_cls_to_wrap if config.fsdp else ())
    per_block = [_count(unit.parameters()) for unit in units]
    outside, head = _count(model.parameters()) - sum(per_block), _count(model.get_output_embeddings().parameters())
    linear = _count(layer.weight for layer in lora.linear_layers(model).values())
    if config.lora:
        model = lora.add_adapter(model, config, tokens, architecture.from_internlm2)
    inner = getattr(text, "intermediate_size", None) or 4 * text.hidden_size
    return Sizes(
        total=_count(model.parameters()),
        trained=_count(trained(model).values()),
        linear=linear,
        block=max(per_block, default=0),
        head=head,
        outside=outside,
        head_trains=not config.lora or bool(tokens),
        layers=len(units),
        hidden=text.hidden_size,
        inner=inner * (getattr(text, "num_experts_per_tok", None) or 1),
        vocabulary=text.vocab_size,
    )


def _count(parameters: Any) -> int:
    return sum(parameter.numel() for parameter in parameters)


def estimate(sizes: Sizes, config: Config, layout: Layout, tokens: int, device: str) -> dict[str, float]:
    """Bytes at one rank's peak, by use, for micro-batches of `tokens`. Offloaded state counts only on a CPU."""
    parts = _state_bytes(sizes, config, layout, device)
    whole_block, block_input = _bytes_of_a_token(sizes, config, layout)
    # The half block is what the backward pass makes for the block that it is in.
    if config.gradient_checkpointing:
        parts["activations"] = tokens * (sizes.layers * block_input + 1.5 * whole_block)
    else:
        parts["activations"] = tokens * (sizes.layers + 0.5) * whole_block
    parts["buffers"] = _engine_buffers(sizes, config, layout, device) + _loss_buffers(sizes, config, tokens, device)
    return parts


def estimated_costs(sizes: Sizes, config: Config, layout: Layout, device: str) -> Costs:
    """The same estimate, in the form in which --auto_fit has its measurements."""
    recomputing = replace(config, gradient_checkpointing=True)
    whole_block, block_input = _bytes_of_a_token(sizes, config, layout)
    weights, gradients = keepable(layout, config.precision, sizes.total, sizes.trained)
    return Costs(
        blocks=sizes.layers,
        fixed=sum(estimate(sizes, recomputing, layout, 0, device).values()),
        token=sizes.layers * block_input + 1.5 * whole_block,
        block=_width(config) * _trained_in_block(sizes, config) if _autocasts(config, layout) else 0,
        block_token=whole_block - block_input,
        logit_token=sizes.vocabulary * (4 + _width(config)),
        chunk_tokens=CHUNK_LOGITS[device] // sizes.vocabulary,
        weights=weights,
        gradients=gradients,
        overhead=_OVERHEAD_TOKENS,
    )


def _state_bytes(sizes: Sizes, config: Config, layout: Layout, device: str) -> dict[str, float]:
    """What a rank holds from one step to the next."""
    width, shards, frozen = _width(config), _shards(config, layout), _frozen_bytes(sizes, config)
    whole_gradient = 0  # ZeRO-1 shards the gradient only once the backward passes are over.
    if layout.engine == "zero":
        weights = frozen + width * sizes.trained
        if layout.stage == 3:
            weights /= shards
        if layout.stage == 1:
            whole_gradient = width * sizes.trained
        optimizer = 12 * sizes.trained / shards  # The fp32 master weights, and Adam's two moments.
    else:
        weights = (frozen + 4 * sizes.trained) / shards
        optimizer = 8 * sizes.trained / shards
    gradients = whole_gradient + 4 * sizes.trained / shards
    if device != "cpu" and layout.offload_optimizer:
        gradients, optimizer = whole_gradient, 0
    if device != "cpu" and layout.offload_weights:
        weights = 0
    return {"weights": weights, "gradients": gradients, "optimizer": optimizer}


def _bytes_of_a_token(sizes: Sizes, config: Config, layout: Layout) -> tuple[int, int]:
    """In a block that keeps its activations, and in one that keeps only its input and is recomputed."""
    width = _width(config)
    residual_width = 4 if _autocasts(config, layout) and not config.lora else width
    return width * (8 * sizes.hidden + 4 * sizes.inner) + 8 * sizes.hidden, residual_width * sizes.hidden


def host_bytes(sizes: Sizes, config: Config, layout: Layout) -> float:
    """What one rank keeps in host memory under offload, for a run on GPUs. Pinning is taken to be on."""
    width, shards = _width(config), _shards(config, layout)
    share = sizes.trained / shards
    moments = 8 * share
    if layout.engine == "fsdp":
        weights_and_gradients = _frozen_bytes(sizes, config) / shards + 8 * share
        return moments + _PINNED_ROUNDING * weights_and_gradients if layout.offload_weights else 0
    total = 0.0
    if layout.offload_optimizer and layout.stage == 3:
        # The masters and the optimizer's gradient, in groups; and a second gradient that micro-batches add to.
        group = min(_zero_section(sizes, config, layout).get("sub_group_size", 1e9), share)
        total += moments + 2 * math.ceil(share / group) * _pinned(4 * group) + _pinned(4 * share)
    elif layout.offload_optimizer:
        # The masters and the optimizer's gradient, and a copy of each in the computing dtype.
        total += moments + 2 * _pinned(4 * share) + 2 * _pinned(width * share)
    if layout.offload_weights:
        # Each weight's shard, and a flat copy of those that train. torch keeps pinned blocks that are freed.
        total += _PINNED_ROUNDING * width * sizes.total / shards + _pinned(width * share)
    return total


def _pinned(size: float) -> int:
    """torch rounds each block of pinned memory up to a power of two."""
    return 2 ** math.ceil(math.log2(size))


def _width(config: Config) -> int:
    return DTYPES[config.precision].itemsize


def _autocasts(config: Config, layout: Layout) -> bool:
    """Whether trained weights are in fp32, with a 16-bit copy of each that is kept for the backward pass."""
    return layout.engine == "torch" and config.precision != "fp32"


def _trained_in_block(sizes: Sizes, config: Config) -> int:
    return sizes.trained // max(sizes.layers, 1) if config.lora else sizes.block


def ranks_in_a_node(config: Config, layout: Layout) -> int:
    launched = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE")  # torchrun's, and DeepSpeed's.
    if not launched and os.environ.get("SLURM_NTASKS") == str(layout.ranks):  # Each of Slurm's tasks is a rank.
        launched = os.environ.get("SLURM_NTASKS_PER_NODE")
    count = int(launched) if launched and not config.plan_gpus else _GPUS_IN_A_NODE
    return min(count, layout.ranks)


def _shards(config: Config, layout: Layout) -> int:
    """The number of ranks that divide one copy of the state between them."""
    if layout.engine == "torch":
        return 1
    return ranks_in_a_node(config, layout) if layout.hybrid else layout.ranks


def _frozen_bytes(sizes: Sizes, config: Config) -> float:
    frozen = sizes.total - sizes.trained
    if config.q_lora:
        return (frozen - sizes.linear) * _width(config) + sizes.linear * _FOUR_BIT_BYTES
    return frozen * _width(config)


def _loss_buffers(sizes: Sizes, config: Config, tokens: int, device: str) -> float:
    """A chunk of logits and the head's gradient, each in fp32 and in the computing dtype."""
    elements = min(tokens * sizes.vocabulary, CHUNK_LOGITS[device])
    if sizes.head_trains:
        elements += sizes.head
    return elements * (4 + _width(config))


def _engine_buffers(sizes: Sizes, config: Config, layout: Layout, device: str) -> float:
    width, trained_in_block = _width(config), _trained_in_block(sizes, config)
    if layout.engine == "zero":
        return _zero_buffers(sizes, config, layout, device)
    if layout.engine == "fsdp":
        gathered = sizes.outside + 2 * sizes.block if layout.stage == 3 else sizes.total
        being_reduced = trained_in_block if config.lora else max(trained_in_block, sizes.outside)
        return width * gathered + (width + 4) * being_reduced
    if not _autocasts(config, layout):
        return 0
    return width * (trained_in_block + sizes.head if config.gradient_checkpointing else sizes.trained)


def _zero_section(sizes: Sizes, config: Config, layout: Layout) -> dict[str, Any]:
    settings = with_block_buckets(layout.zero_settings, sizes.block, _trained_in_block(sizes, config), sizes.hidden)
    return zero_config.resolve(settings, config, sizes.hidden)["zero_optimization"]


def _zero_buffers(sizes: Sizes, config: Config, layout: Layout, device: str) -> float:
    """Where the file is silent, the sizes are DeepSpeed's defaults."""
    zero, width = _zero_section(sizes, config, layout), _width(config)
    buckets = 2 * width * min(zero.get("reduce_bucket_size", 5e8), sizes.trained)
    # The step copies the gradient into one flat fp32 tensor: all of it, or under ZeRO-3 a group at a time.
    flattened = sizes.trained / layout.ranks
    if layout.stage == 3:
        flattened = min(zero.get("sub_group_size", 1e9), flattened)
    if layout.offload_optimizer and device != "cpu":
        flattened = 0
    if layout.stage < 3:
        return buckets + 4 * flattened
    # Each module that runs prefetches one more bucket, so gathered weights pile up to the limit on live ones.
    prefetched = zero.get("stage3_max_live_parameters", 1e9) if zero.get("stage3_prefetch_bucket_size", 5e7) else 0
    kept_for_reuse = zero.get("stage3_max_reuse_distance", 1e9)
    gathered = min(sizes.head + max(prefetched, kept_for_reuse, sizes.block), sizes.total)
    return buckets + 4 * flattened + width * gathered
