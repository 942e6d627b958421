"""Estimates of memory and disk, from a model's configuration alone. docs/memory.md gives the method."""

from dataclasses import dataclass
from typing import Any

from ..config import Config
from ..model import lora
from ..model.architecture import Architecture, blocks
from ..model.kernels.loss import CHUNK_LOGITS
from ..model.outline import resized_skeleton, trained_token_rows
from ..model.parameters import DTYPES, trained
from .layout import Layout
from .zero import config as zero_config

GB = 1e9
USABLE = 0.93  # Of a GPU's memory, after the CUDA context and NCCL's buffers.
_FOUR_BIT_BYTES = 0.516  # With the block scales.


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
    model = resized_skeleton(config, architecture, tokenizer)
    text = model.config.get_text_config()
    tokens = trained_token_rows(config, architecture, tokenizer)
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
    width, ranks = DTYPES[config.precision].itemsize, layout.ranks
    frozen = (sizes.total - sizes.trained) * width - config.q_lora * sizes.linear * (width - _FOUR_BIT_BYTES)
    block_trained = sizes.block if not config.lora else sizes.trained / max(sizes.layers, 1)
    weights = gradients = optimizer = buffers = 0.0
    if layout.engine == "torch":
        weights, gradients, optimizer = frozen + 4 * sizes.trained, 4 * sizes.trained, 8 * sizes.trained
        # Autocast keeps a 16-bit copy of each weight for the backward pass.
        buffers = (width == 2) * 2 * (block_trained + sizes.head if config.gradient_checkpointing else sizes.trained)
    elif layout.engine == "fsdp":
        weights, gradients, optimizer = (
            each / ranks for each in (frozen + 4 * sizes.trained, 4 * sizes.trained, 8 * sizes.trained)
        )
        gathered = sizes.outside + 2 * sizes.block if layout.stage == 3 else sizes.total
        buffers = width * gathered + (width + 4) * max(block_trained, sizes.outside * (not config.lora))
    else:
        weights = (frozen + width * sizes.trained) / (ranks if layout.stage == 3 else 1)
        gradients = sizes.trained * (4 / ranks + width * (layout.stage == 1))
        optimizer = 12 * sizes.trained / ranks
        buffers = _zero_buffers(sizes, config, layout)
    if device != "cpu" and layout.offload_optimizer:
        gradients, optimizer = sizes.trained * width * (layout.stage == 1), 0
    if device != "cpu" and layout.offload_weights:
        weights = 0

    per_layer = tokens * (width * (8 * sizes.hidden + 4 * sizes.inner) + 8 * sizes.hidden)
    if config.gradient_checkpointing:
        residual = 4 if layout.engine == "torch" and not config.lora else width
        activations = tokens * sizes.layers * sizes.hidden * residual + 1.5 * per_layer
    else:
        activations = (sizes.layers + 0.5) * per_layer
    loss = min(tokens * sizes.vocabulary, CHUNK_LOGITS[device]) * (4 + width) + sizes.head_trains * sizes.head * (
        4 + width
    )
    parts = {"weights": weights, "gradients": gradients, "optimizer": optimizer, "activations": activations}
    return parts | {"buffers": buffers + loss}


def _zero_buffers(sizes: Sizes, config: Config, layout: Layout) -> float:
    zero = zero_config.resolve(layout.zero_settings, config, sizes.hidden)["zero_optimization"]
    width = DTYPES[config.precision].itemsize
    buckets = 2 * width * min(zero.get("reduce_bucket_size", 5e8), sizes.trained)
    if layout.stage < 3:
        return buckets + 4 * sizes.trained / layout.ranks  # The step flattens the gradient into one tensor.
    held = min(zero.get("stage3_max_reuse_distance", 1e9), zero.get("stage3_max_live_parameters", 1e9), sizes.total)
    flattened = 4 * min(zero.get("sub_group_size", 1e9), sizes.trained / layout.ranks)
    return buckets + flattened + width * (sizes.head + zero.get("stage3_prefetch_bucket_size", 5e7) + held)
