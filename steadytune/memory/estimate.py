"""The estimate of a rank's memory, from the model's sizes and the flags alone."""

import math
import os
from statistics import fmean
from typing import Any

from ..config import Config
from ..engines.layout import Layout
from ..engines.zero import config as zero_config
from ..engines.zero.engine import with_block_buckets
from ..model.kernels.loss import CHUNK_LOGITS
from ..model.parameters import DTYPES
from ..model.recompute import TILES
from ..state import KINDS
from .choice import Choice, Costs
from .sizes import BlockValues, ModelSizes

GB = 1e9
_FOUR_BIT_BYTES = 0.516  # With the block scales.
_WHOLE_LOGIT = 12  # Bytes, in a whole table: the logit, its log-probability and a gradient.
_GPUS_IN_A_NODE = 8  # Where no launcher says.
_CPU_OVERHEAD = 128  # A guess at a micro-batch's fixed time, in tokens computed.
# The arithmetic that an H100 does while the host launches both passes of a block: 5 ms at 500 TFLOP/s.
_FLOPS_WHILE_LAUNCHING = 2.5e12
_MOST_REPLAYED = 8192  # Tokens. Each further doubling would bring eight more graphs to record.
_PINNED_ROUNDING = 4 / 3  # Of many tensors of mixed sizes, each in a pinned block whose size is a power of two.
_BACKWARD_SHARE = 0.5  # The backward pass holds the gradients of about this share of a block's saved values at once.


def estimate(sizes: ModelSizes, config: Config, layout: Layout, device: str, speed: float = 1.0) -> Costs:
    """Estimate a run's memory and time from the model's sizes and flags. `speed` is a GPU's, relative to an H100."""
    # `width` is the bytes of a value in the compute dtype, and `stream` those of a token in the residual stream.
    width, autocasts = _compute_itemsize(config), _autocasts(config, layout)
    # Under autocast, an fp32 embedding keeps the residual stream in fp32.
    stream = sizes.hidden * (4 if autocasts and not config.lora else width)
    upcast = 4 if device == "cpu" else width  # Bytes a value. A CPU computes attention and matmuls in fp32.

    def saved(values: BlockValues, tiles: int = 1) -> float:
        """Return the bytes for each token that a block saves for the backward pass."""
        # The stream after attention, the two norms' outputs, and attention's output in the order of the tokens.
        hidden_states = stream + 3 * width * sizes.hidden
        return hidden_states + width * values.tileable / tiles + upcast * values.mixing

    def in_backward(tiles: int) -> float:
        """Return the peak bytes for each token inside the block whose backward pass is running."""
        return max(
            saved(values, tiles) + 2 * stream + upcast * _BACKWARD_SHARE * (values.tileable / tiles + values.mixing)
            for values in sizes.block_values
        )

    block_token = fmean(map(saved, sizes.block_values))
    weights, gradients, optimizer = _state_bytes(sizes, config, layout, device)
    # DeepSpeed would sum unreduced gradients in 16 bits, and the result would depend on the micro-batches.
    keeps_gradients = layout.stage >= 2 and (layout.engine == "fsdp" or config.precision == "fp32")
    token_flops = (4 if config.lora else 6) * sizes.active  # A frozen weight takes no gradient.
    overhead = _CPU_OVERHEAD if device == "cpu" else speed * _FLOPS_WHILE_LAUNCHING * max(sizes.blocks, 1) / token_flops
    return Costs(
        layout=layout,
        blocks=sizes.blocks,
        weights=weights,
        gradients=gradients,
        optimizer=optimizer,
        buffers=_engine_buffers(sizes, config, layout, device) + _model_buffers(sizes, config, layout),
        kept_weights=width * (sizes.trained + sizes.frozen) if layout.stage == 3 else 0,
        kept_gradients=4 * sizes.trained if keeps_gradients else 0,
        block=width * sizes.trained_in_block if autocasts and not config.fused_kernels else 0,
        input_token=stream,
        block_token=block_token,
        backward_token=in_backward(1) - block_token,
        tiled_token=in_backward(TILES) if any(values.tileable for values in sizes.block_values) else None,
        head_token=stream + 3 * width * sizes.hidden + (0 if sizes.chunked_loss else _WHOLE_LOGIT * sizes.vocabulary),
        logit_token=sizes.vocabulary * (4 if width == 4 else 4 + width),
        chunk_tokens=max(CHUNK_LOGITS[device] // sizes.vocabulary, 1),
        can_offload=device != "cpu" and sizes.blocks > 0,
        overhead=overhead,
        most_replayed=min(int(overhead), _MOST_REPLAYED) if _can_replay(sizes, config, layout, device) else 0,
    )


def _can_replay(sizes: ModelSizes, config: Config, layout: Layout, device: str) -> bool:
    """Return whether the run can use CUDA graphs. Under DDP only LoRA can, as a replay overlaps no all-reduce."""
    engine_allows = layout.engine == "torch" and (layout.ranks == 1 or config.lora)
    return config.cuda_graphs and device == "cuda" and sizes.replayable and engine_allows


def checkpoint_bytes(sizes: ModelSizes, config: Config) -> int:
    """Return a checkpoint's size. Without LoRA it also holds frozen parameters, such as a vision tower's."""
    frozen = 0 if config.lora else sizes.total - sizes.trained
    return 4 * (len(KINDS) * sizes.trained + frozen)


def host_bytes(sizes: ModelSizes, config: Config, costs: Costs, choice: Choice, least: bool = False) -> float:
    """Estimate the peak of a node's host memory, for a run on GPUs.

    With `least`, what is uncertain goes in the run's favour: pinning rounds nothing up, and the loaded weights are
    freed as fast as the offloaded state grows.
    """
    ranks = ranks_in_a_node(config, costs.layout)
    loaded = sizes.loading.per_node + ranks * sizes.loading.per_rank
    state = ranks * _offloaded_state_bytes(sizes, config, costs.layout, pinned=not least)
    inputs = ranks * choice.recomputed * costs.input_token * choice.tokens if choice.offloaded else 0
    while_loading = loaded if least else loaded + state
    return max(while_loading, state + inputs)


def ranks_in_a_node(config: Config, layout: Layout) -> int:
    """Return the number of ranks on each node, from the launcher's variables. Without those, it is up to 8."""
    launched = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE")  # torchrun's, and DeepSpeed's.
    if not launched and os.environ.get("SLURM_NTASKS") == str(layout.ranks):  # Each of Slurm's tasks is a rank.
        launched = os.environ.get("SLURM_NTASKS_PER_NODE")
    count = int(launched) if launched and not config.plan_gpus else _GPUS_IN_A_NODE
    return min(count, layout.ranks)


def _state_bytes(sizes: ModelSizes, config: Config, layout: Layout, device: str) -> tuple[float, float, float]:
    """Return the bytes of weights, gradients and optimizer state that a rank keeps on its device between steps."""
    width, shards, frozen = _compute_itemsize(config), _shards(config, layout), _frozen_bytes(sizes, config)
    cost = layout.optimizer(config).cost(config.precision)
    whole_gradient = 0  # ZeRO-1 shards the gradient only once the backward passes are over.
    if layout.engine == "zero":
        weights = frozen + width * sizes.trained
        if layout.stage == 3:
            weights /= shards
        if layout.stage == 1 and width == 4:  # In 16 bits it runs as ZeRO-2.
            whole_gradient = width * sizes.trained
        optimizer = (cost.weight + cost.state) * sizes.trained / shards  # With the master weights.
    else:
        weights = (frozen + cost.weight * sizes.trained) / shards
        optimizer = cost.state * sizes.trained / shards
        if layout.engine == "torch":  # Each weight in FP8, and its transpose.
            weights += 2 * sizes.fp8
    gradients = whole_gradient + cost.gradient * sizes.trained / shards
    if device != "cpu" and layout.offload_optimizer:
        gradients, optimizer = whole_gradient, 0
    if device != "cpu" and layout.offload_weights:
        weights = 0
    return weights, gradients, optimizer


def _offloaded_state_bytes(sizes: ModelSizes, config: Config, layout: Layout, pinned: bool) -> float:
    """Return the bytes of training state that a rank offloads to the host. `pinned` counts torch's rounding."""

    def block(size: float) -> float:
        """Round a size up to a power of two, as torch does with each block of pinned memory."""
        return 2 ** math.ceil(math.log2(size)) if pinned else size

    width, shards, rounding = _compute_itemsize(config), _shards(config, layout), _PINNED_ROUNDING if pinned else 1
    share, cost = sizes.trained / shards, layout.optimizer(config).cost(config.precision)
    state = cost.state * share
    if layout.engine == "fsdp":
        weights_and_gradients = _frozen_bytes(sizes, config) / shards + (cost.weight + cost.gradient) * share
        return state + rounding * weights_and_gradients if layout.offload_weights else 0
    total = 0.0
    if layout.offload_optimizer and layout.stage == 3:
        # The masters and the optimizer's gradient, in groups; and a second gradient that micro-batches add to.
        group = min(_zero_section(sizes, config, layout).get("sub_group_size", 1e9), share)
        total += state + 2 * math.ceil(share / group) * block(4 * group) + block(4 * share)
    elif layout.offload_optimizer:
        # The masters and the optimizer's gradient, and a copy of each in the computing dtype.
        total += state + 2 * block(4 * share) + 2 * block(width * share)
    if layout.offload_weights:
        # Each weight's shard, and a flat copy of those that train. torch keeps pinned blocks that are freed.
        total += rounding * width * sizes.total / shards + block(width * share)
    return total


def _compute_itemsize(config: Config) -> int:
    return DTYPES[config.precision].itemsize


def _autocasts(config: Config, layout: Layout) -> bool:
    """Return whether trained weights are stored in fp32, and autocast to 16 bits for their matmuls."""
    stored = layout.optimizer(config).weight_dtype(config.precision)
    return layout.engine == "torch" and stored != DTYPES[config.precision]


def _shards(config: Config, layout: Layout) -> int:
    """Return the number of ranks that one copy of the state is sharded over."""
    if layout.engine == "torch":
        return 1
    return ranks_in_a_node(config, layout) if layout.hybrid else layout.ranks


def _frozen_bytes(sizes: ModelSizes, config: Config) -> float:
    """Return the bytes of all frozen weights, of which --q_lora stores the quantizable ones in 4 bits."""
    quantized = sizes.quantizable if config.q_lora else 0
    return (sizes.frozen - quantized) * _compute_itemsize(config) + quantized * _FOUR_BIT_BYTES


def _model_buffers(sizes: ModelSizes, config: Config, layout: Layout) -> float:
    """Return the bytes of the model's temporary tensors: the head's gradient, and merged or dequantized weights."""
    width, total = _compute_itemsize(config), 0.0
    if sizes.head_trains and layout.engine == "torch" and config.fused_kernels:  # Its gradient goes into its sum.
        total = width * sizes.head if _autocasts(config, layout) else 0
    elif sizes.head_trains:  # Its gradient is summed in fp32, and a 16-bit run has a copy of that or of the head.
        total = sizes.head * (4 if width == 4 else 4 + width)
    if config.lora and not config.fused_kernels:  # A block's experts with the adapter added in, and their gradient.
        total += 2 * width * sizes.experts_in_block
    elif config.quantizes_experts:  # A block's experts while they are in use.
        total += width * sizes.experts_in_block
    if config.q_lora:  # A 4-bit layer while it is in use.
        total += width * sizes.largest_matrix
    return total


def _engine_buffers(sizes: ModelSizes, config: Config, layout: Layout, device: str) -> float:
    """Return the bytes of a sharded engine's communication buffers: gathered weights, and gradients being reduced."""
    if layout.engine == "zero":
        return _zero_buffers(sizes, config, layout, device)
    if layout.engine == "torch":
        return 0
    width = _compute_itemsize(config)
    gathered = sizes.outside + 2 * sizes.block if layout.stage == 3 else sizes.trained + sizes.frozen
    being_reduced = sizes.trained_in_block if config.lora else max(sizes.trained_in_block, sizes.outside)
    return width * gathered + (width + 4) * being_reduced


def _zero_section(sizes: ModelSizes, config: Config, layout: Layout) -> dict[str, Any]:
    """Return the DeepSpeed config's `zero_optimization` section, with its "auto" values filled in."""
    settings = with_block_buckets(layout.zero_settings, sizes.block, sizes.trained_in_block, sizes.hidden)
    return zero_config.resolve(settings, config)["zero_optimization"]


def _zero_buffers(sizes: ModelSizes, config: Config, layout: Layout, device: str) -> float:
    """Return the bytes of ZeRO's buckets, flat gradient and gathered weights, at DeepSpeed's defaults if unset."""
    zero, width = _zero_section(sizes, config, layout), _compute_itemsize(config)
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
