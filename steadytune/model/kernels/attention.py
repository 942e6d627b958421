"""Attention over a pack, registered with transformers. `reference` defines what every kernel must compute.

Kernels take queries as (positions, heads, head size), and keys and values as (keys, key heads, head size), already
gathered by the pack's key index. They return (positions, heads, value size).
"""

import inspect
import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from ...data.batching.pack import Pack
from .cuda_attention import CUDNN, CUDNN_MAX_HEAD_SIZE, Lengths, SinkAttention, attend_with_cudnn, long_segments
from .matmul import compute_dtype

IMPLEMENTATION = "steadytune"
_ALIGNMENT = 8  # The fused kernels need a head size that is a multiple of this.
_QUERY_BLOCK = 512  # The most queries that one mask is built for.
_MAX_HEAD_SIZE = 256  # The largest that the variable-length kernels take.


class Options(NamedTuple):
    scale: float
    window: int | None = None  # How many keys a query sees, its own included.
    softcap: float | None = None
    dropout: float = 0.0
    sinks: torch.Tensor | None = None  # (heads,): learned logits that take part in the softmax and bring no value.


Kernel = Callable[..., torch.Tensor]  # Takes queries, keys, values, a pack and options.


class Call(NamedTuple):
    """The shapes and options with which a layer calls attention."""

    heads: int
    key_heads: int
    head_size: int
    value_size: int
    options: Options  # Without the sinks themselves.
    has_sinks: bool = False


@dataclass(frozen=True, eq=False)
class Packed:
    """The pack and its kernels, passed as a keyword argument to each attention layer and each recurrent one."""

    pack: Pack
    kernel: Kernel
    fused: frozenset[str] = frozenset()  # The kernels that passed their check.
    calls: list[Call] | None = None  # The start-up check collects what the layers ask for.
    layouts: dict[Any, Any] = field(default_factory=dict)  # Made by the first recurrent layer, reused by the rest.


def _causal_mask(queries: int, keys: int, window: int | None, like: torch.Tensor) -> torch.Tensor:
    """Return an additive (queries, keys) mask: causal, aligned at the bottom right, with any sliding window."""
    visible = torch.ones(queries, keys, dtype=torch.bool, device=like.device).tril(keys - queries)
    if window is not None:
        visible = visible.triu(keys - queries - window + 1)
    return like.new_full((queries, keys), -math.inf).masked_fill_(visible, 0)


def _split_segments(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pack: Pack) -> Any:
    """Return each segment's q, k and v as (heads, positions, head size) views. Splits backpropagate in one copy."""
    lengths = (pack.query_lengths, pack.key_lengths, pack.key_lengths)
    parts = (each.transpose(0, 1).split(own, dim=1) for each, own in zip((query, key, value), lengths, strict=True))
    return zip(*parts, strict=True)


def reference(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pack: Pack, options: Options
) -> torch.Tensor:
    """Compute causal attention for each segment with plain fp32 matmuls, as the standard for the kernels."""
    outputs = []
    with torch.autocast(query.device.type, enabled=False):
        for q, k, v in _split_segments(query.float(), key.float(), value.float(), pack):
            mask = _causal_mask(q.shape[1], k.shape[1], options.window, q)
            outputs.append(_eager(q, k, v, mask, options).transpose(0, 1))
    return torch.cat(outputs).to(value.dtype)


def _eager(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor, options: Options) -> torch.Tensor:
    """Compute attention on (heads, positions, head size) with an explicit softmax, and a matmul for each key head."""
    scores = (q.reshape(len(k), -1, q.shape[-1]) @ k.mT).view(len(q), *mask.shape).float() * options.scale
    if options.softcap:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    scores = scores + mask
    if options.sinks is None:
        weights = scores.softmax(-1)
    else:
        log_sums = torch.logaddexp(scores.logsumexp(-1, keepdim=True), options.sinks[:, None, None])
        weights = (scores - log_sums).exp()
    weights = F.dropout(weights, options.dropout).to(v.dtype)
    return (weights.view(len(k), -1, k.shape[1]) @ v).view(*q.shape[:2], -1)


def _sdpa(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, options: Options
) -> torch.Tensor:
    """Compute attention on (heads, positions, head size) with torch's SDPA. With no mask it is causal."""
    if q.device.type != "cpu":  # The one fused GPU kernel that takes a mask does not take grouped heads.
        k, v = (each.repeat_interleave(len(q) // len(each), dim=0) for each in (k, v))
    settings: dict[str, Any] = {"is_causal": mask is None, "scale": options.scale, "enable_gqa": len(q) != len(k)}
    return F.scaled_dot_product_attention(q[None], k[None], v[None], mask, options.dropout, **settings).squeeze(0)


def _sdpa_with_sinks(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor, options: Options
) -> torch.Tensor:
    """Compute attention with sinks on SDPA, which has no argument for them.

    The sink becomes one more key, which every query sees. The heads gain dimensions that are zero, except that in the
    first of them the queries hold the sink's logit and the new key holds 1.
    """
    assert options.sinks is not None
    if options.softcap:
        raise NotImplementedError("attention sinks together with soft-capping")
    key_size, value_size = k.shape[-1], v.shape[-1]
    logits = (options.sinks.float() / options.scale).to(q.dtype)[:, None, None].expand(-1, q.shape[1], 1)
    q = F.pad(torch.cat([q, logits], dim=-1), (0, _ALIGNMENT - 1))
    k, v = (F.pad(each, (0, _ALIGNMENT, 0, 1)) for each in (k, v))
    k[:, -1, key_size] = 1
    return _sdpa(q, k, v, F.pad(mask, (0, 1)), options)[..., :value_size]


def per_segment(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pack: Pack, options: Options
) -> torch.Tensor:
    """Compute attention one segment at a time, in linear memory: the fallback for any device and options."""
    dtype, on_cpu = value.dtype, query.device.type == "cpu"
    if on_cpu:  # 16-bit SDPA is several times slower there, above all in the backward pass.
        query, key, value = query.float(), key.float(), value.float()
    function = _sdpa_with_sinks if options.sinks is not None else _eager if options.softcap else _sdpa
    # For these a CPU's SDPA, like plain arithmetic, keeps every score for the backward pass.
    keeps_scores = bool(options.softcap or (on_cpu and (options.dropout or key.shape[-1] != value.shape[-1])))
    outputs = []
    with torch.autocast(query.device.type, enabled=False):
        for q, k, v in _split_segments(query, key, value, pack):
            queries, keys = q.shape[1], k.shape[1]
            window = options.window if options.window and options.window < keys else None
            if keeps_scores:
                output = _in_query_blocks(function, q, k, v, options, _QUERY_BLOCK // 4)
            elif queries == keys and not window and options.sinks is None:
                output = _sdpa(q, k, v, None, options)  # SDPA's own causal mask is aligned at the top left.
            elif queries > _QUERY_BLOCK:
                output = _in_query_blocks(function, q, k, v, options, _QUERY_BLOCK)
            else:
                if (queries, keys, window) not in pack.masks:
                    pack.masks[queries, keys, window] = _causal_mask(queries, keys, window, q)
                output = function(q, k, v, pack.masks[queries, keys, window], options)
            outputs.append(output.transpose(0, 1))
    return torch.cat(outputs).to(dtype)


def _in_query_blocks(
    function: Callable[..., torch.Tensor],
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    options: Options,
    size: int,
) -> torch.Tensor:
    """Run the attention `function` on `size` queries at a time, checkpointed so that no mask or score is saved."""
    blocks, prefix = q.split(size, dim=1), k.shape[1] - q.shape[1]
    lengths = [prefix, *(block.shape[1] for block in blocks)]
    ends = list(accumulate(lengths))
    # In fp32, because the gradient of a key is summed over the blocks.
    keys, values = (each.float().split(lengths, dim=1) for each in (k, v))

    def run(block: torch.Tensor, *parts: torch.Tensor) -> torch.Tensor:
        reach = block.shape[1] + options.window - 1 if options.window else ends[-1]
        halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        seen = [torch.cat(half, dim=1)[:, -reach:].to(block.dtype) for half in halves]
        return function(block, *seen, _causal_mask(block.shape[1], seen[0].shape[1], options.window, block), options)

    outputs = []
    for index, block in enumerate(blocks):
        first = bisect_right(ends, ends[index] - options.window + 1) if options.window else 0
        parts = (*keys[first : index + 2], *values[first : index + 2])
        outputs.append(checkpoint(run, block, *parts, use_reentrant=False, preserve_rng_state=options.dropout > 0))
    return torch.cat(outputs, dim=1)


def _varlen_arguments(pack: Pack) -> Lengths:
    """Return the pack's `cu_seqlens_q`, `cu_seqlens_k`, `max_seqlen_q` and `max_seqlen_k`."""
    return pack.query_offsets, pack.key_offsets, max(pack.query_lengths), max(pack.key_lengths)


def flash(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pack: Pack, options: Options) -> torch.Tensor:
    """Compute attention with flash-attn's variable-length kernel, whose mask is bottom-right aligned since 2.1."""
    from flash_attn import flash_attn_varlen_func

    return flash_attn_varlen_func(
        query,
        key,
        value,
        *_varlen_arguments(pack),
        dropout_p=options.dropout,
        softmax_scale=options.scale,
        causal=True,
        window_size=(options.window - 1, 0) if options.window else (-1, -1),
        softcap=options.softcap or 0.0,
    )


def torch_varlen(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pack: Pack, options: Options
) -> torch.Tensor:
    """Compute attention with torch's variable-length kernel, for 16-bit tensors on a GPU."""
    from torch.nn.attention.varlen import varlen_attn

    if options.sinks is not None:
        return SinkAttention.apply(
            query, key, value, options.sinks, _varlen_arguments(pack), options.scale, options.window
        )
    window = (options.window - 1 if options.window else -1, 0)
    settings = {"scale": options.scale, "window_size": window, **_gqa_arguments(varlen_attn)}
    output: Any = varlen_attn(query, key, value, *_varlen_arguments(pack), **settings)
    return output


@cache
def _gqa_arguments(function: Callable[..., Any]) -> dict[str, Any]:
    """Return `enable_gqa=True` if `function` has that parameter. torch 2.11's needs none, and later ones do."""
    return {"enable_gqa": True} if "enable_gqa" in inspect.signature(function).parameters else {}


def supports(kernel: Kernel, call: Call) -> bool:
    """Return whether a variable-length kernel can serve a layer's call. Other layers run on `per_segment`."""
    if kernel is torch_varlen and (call.options.softcap or call.options.dropout):
        return False
    if call.has_sinks and kernel is not torch_varlen:
        return False
    return call.head_size == call.value_size <= _MAX_HEAD_SIZE and call.head_size % _ALIGNMENT == 0


def cudnn_supports(call: Call) -> bool:
    """Return whether cuDNN can serve a layer: small heads, and no window, soft cap, dropout or sinks."""
    has_no_options = call.options == Options(call.options.scale) and not call.has_sinks
    return has_no_options and call.head_size <= CUDNN_MAX_HEAD_SIZE


class _Gather(torch.autograd.Function):
    """`index_select` whose backward pass sums in fp32, as a prefix's gradient has a part from each example."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(index)
        ctx.shape = rows.shape
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor, None]:
        total = upstream[0].new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(0, ctx.saved_tensors[0], upstream[0].float()), None


gather = _Gather.apply


def attend(
    kernel: Kernel, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pack: Pack, options: Options
) -> torch.Tensor:
    """Gather each segment's keys and values, shared prefix included, and run `kernel` on them."""
    if pack.key_index is not None:
        key, value = (gather(each, pack.key_index) for each in (key, value))
    return kernel(query, key, value, pack, options)


def _attention_interface(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    packed: Packed,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Run a transformers layer's attention over the pack, on inputs of (1, heads, positions, head size).

    transformers builds no mask for an implementation that has registered no mask function.
    """
    options = Options(query.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window, softcap, dropout)
    call = Call(query.shape[1], key.shape[1], query.shape[-1], value.shape[-1], options, has_sinks=s_aux is not None)
    if packed.calls is not None:
        if attention_mask is not None:
            raise NotImplementedError("its attention makes a mask of its own")
        # The check runs without dropout, which decides the kernel in training.
        dropout_rate = getattr(module, "attention_dropout", 0.0)
        packed.calls.append(call._replace(options=options._replace(dropout=getattr(dropout_rate, "p", dropout_rate))))
    kernel = packed.kernel if supports(packed.kernel, call) else per_segment
    if CUDNN in packed.fused and kernel is not per_segment and cudnn_supports(call) and long_segments(packed.pack):
        kernel = partial(attend_with_cudnn, kernel)
    # Under autocast the rotary embedding leaves queries and keys in fp32, and a 4-bit layer may leave values so too.
    query, key, value = (each.squeeze(0).transpose(0, 1).to(compute_dtype(value)) for each in (query, key, value))
    return attend(kernel, query, key, value, packed.pack, options._replace(sinks=s_aux))[None], None


AttentionInterface.register(IMPLEMENTATION, _attention_interface)
