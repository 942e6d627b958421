"""Attention over a pack. Each kernel reads the pack's one description, and `reference` says what that means.

Kernels take queries as (positions, heads, head size), and keys and values already gathered by the pack's key index.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from transformers import AttentionInterface

from ...data.batching.pack import Pack
from .cpu_linear import compute_dtype

IMPLEMENTATION = "steadytune"
_ALIGNMENT = 8  # SDPA's fused kernels need a head size that is a multiple of this.


class Options(NamedTuple):
    scale: float
    window: int | None = None  # How many keys a query sees, its own included.
    softcap: float | None = None
    dropout: float = 0.0


Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Pack, Options], torch.Tensor]


class Call(NamedTuple):
    heads: int
    key_heads: int
    head_size: int
    value_size: int
    options: Options
    has_sinks: bool = False


@dataclass(frozen=True, eq=False)
class Packed:
    """Travels through the model's keyword arguments to each attention layer."""

    pack: Pack
    kernel: Kernel
    calls: list[Call] | None = field(default=None)  # The start-up check collects what the layers ask for.


def visible(queries: int, keys: int, window: int | None, device: torch.device) -> torch.Tensor:
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return mask if window is None else mask.triu(keys - queries - window + 1)


def _segments(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pack: Pack) -> Any:
    """Each segment's (heads, positions, head size) views. The backward of a split is one copy; slices would be many."""
    lengths = (pack.query_lengths, pack.key_lengths, pack.key_lengths)
    parts = (each.transpose(0, 1).split(own, dim=1) for each, own in zip((query, key, value), lengths, strict=True))
    return zip(*parts, strict=True)


def reference(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pack: Pack, options: Options
) -> torch.Tensor:
    """Plain arithmetic in fp32."""
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    outputs = []
    with torch.autocast(query.device.type, enabled=False):
        for q, k, v in _segments(query.float(), key.float(), value.float(), pack):
            scores = q @ k.mT * options.scale
            if options.softcap:
                scores = torch.tanh(scores / options.softcap) * options.softcap
            scores = scores.masked_fill(~visible(q.shape[1], k.shape[1], options.window, q.device), -math.inf)
            outputs.append((F.dropout(scores.softmax(-1), options.dropout) @ v).transpose(0, 1))
    return torch.cat(outputs).to(value.dtype)


def per_segment(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pack: Pack, options: Options
) -> torch.Tensor:
    """One SDPA call for each segment, on any device."""
    if options.softcap:
        return reference(query, key, value, pack, options)
    dtype, device = value.dtype, query.device
    if device.type == "cpu":  # 16-bit SDPA is several times slower there, above all in the backward pass.
        query, key, value = query.float(), key.float(), value.float()
    else:  # The one fused GPU kernel that takes a mask does not take grouped heads.
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    outputs = []
    with torch.autocast(device.type, enabled=False):
        for q, k, v in _segments(query, key, value, pack):
            queries, keys, mask = q.shape[1], k.shape[1], None
            window = options.window if options.window and options.window < keys else None
            if queries != keys or window:  # SDPA's own causal mask is aligned at the top left.
                if (queries, keys, window) not in pack.masks:
                    hidden = ~visible(queries, keys, window, device)
                    pack.masks[queries, keys, window] = q.new_zeros(queries, keys).masked_fill_(hidden, -math.inf)
                mask = pack.masks[queries, keys, window]
            output = F.scaled_dot_product_attention(
                q[None],
                k[None],
                v[None],
                mask,
                options.dropout,
                is_causal=mask is None,
                scale=options.scale,
                enable_gqa=len(q) != len(k),
            )
            outputs.append(output.squeeze(0).transpose(0, 1))
    return torch.cat(outputs).to(dtype)


def with_sinks(
    sinks: torch.Tensor, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pack: Pack, options: Options
) -> torch.Tensor:
    """gpt-oss's attention: each head has a learned logit that takes part in the softmax and brings no value.

    SDPA has no such argument, so the sink becomes one more key, which every query sees. The heads gain dimensions that
    are zero, except that in the first of them the queries hold the sink's logit and the new key holds 1.
    """
    if options.softcap:
        raise NotImplementedError("attention sinks together with soft-capping")
    dtype, device, size = value.dtype, query.device, value.shape[-1]
    if device.type == "cpu":
        query, key, value = query.float(), key.float(), value.float()
    logits = (sinks.float() / options.scale).to(query.dtype)[None, :, None].expand(len(query), -1, 1)
    sink_key = key.new_zeros(query.shape[1], 1, key.shape[-1] + _ALIGNMENT)
    sink_key[..., key.shape[-1]] = 1
    query = F.pad(torch.cat([query, logits], dim=-1), (0, _ALIGNMENT - 1))
    groups = query.shape[1] // key.shape[1]
    key, value = (F.pad(each, (0, _ALIGNMENT)).repeat_interleave(groups, dim=1) for each in (key, value))
    outputs = []
    with torch.autocast(device.type, enabled=False):
        for q, k, v in _segments(query, key, value, pack):
            shape = (q.shape[1], k.shape[1], options.window)
            if ("sinks", shape) not in pack.masks:
                seen = F.pad(visible(*shape, device), (0, 1), value=True)
                pack.masks["sinks", shape] = q.new_zeros(seen.shape).masked_fill_(~seen, -math.inf)
            k, v = torch.cat([k, sink_key], dim=1), F.pad(v, (0, 0, 0, 1))
            output = F.scaled_dot_product_attention(
                q[None], k[None], v[None], pack.masks["sinks", shape], options.dropout, scale=options.scale
            )
            outputs.append(output[0, :, :, :size].transpose(0, 1))
    return torch.cat(outputs).to(dtype)


def _lengths(pack: Pack) -> tuple[torch.Tensor, torch.Tensor, int, int]:
    return pack.query_offsets, pack.key_offsets, max(pack.query_lengths), max(pack.key_lengths)


def flash(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pack: Pack, options: Options) -> torch.Tensor:
    """flash-attn's variable-length kernel, whose causal mask is aligned at the bottom right since version 2.1."""
    from flash_attn import flash_attn_varlen_func

    return flash_attn_varlen_func(
        query,
        key,
        value,
        *_lengths(pack),
        dropout_p=options.dropout,
        softmax_scale=options.scale,
        causal=True,
        window_size=(options.window - 1, 0) if options.window else (-1, -1),
        softcap=options.softcap or 0.0,
    )


def torch_varlen(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pack: Pack, options: Options
) -> torch.Tensor:
    """torch's variable-length kernel, for 16-bit tensors on a GPU. It has neither dropout nor soft-capping."""
    from torch.nn.attention.varlen import varlen_attn

    if options.softcap or options.dropout:
        return per_segment(query, key, value, pack, options)
    window = (options.window - 1 if options.window else -1, 0)
    output: Any = varlen_attn(
        query, key, value, *_lengths(pack), scale=options.scale, window_size=window, **_grouped_heads(varlen_attn)
    )
    return output


@cache
def _grouped_heads(function: Callable[..., Any]) -> dict[str, Any]:
    """torch 2.11 takes grouped heads as they come, and later releases only when told."""
    return {"enable_gqa": True} if "enable_gqa" in inspect.signature(function).parameters else {}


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


def attend(
    kernel: Kernel, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pack: Pack, options: Options
) -> torch.Tensor:
    if pack.key_index is not None:
        key, value = (_Gather.apply(each, pack.key_index) for each in (key, value))
    return kernel(query, key, value, pack, options)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    packed: Packed,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """transformers builds no mask for an implementation that has registered no mask function."""
    options = Options(query.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window, softcap, dropout)
    if packed.calls is not None:
        sizes = (query.shape[1], key.shape[1], query.shape[-1], value.shape[-1])
        packed.calls.append(Call(*sizes, options, has_sinks=s_aux is not None))
    kernel = packed.kernel if s_aux is None else partial(with_sinks, s_aux)
    # Under autocast the rotary embedding leaves queries and keys in fp32, and a 4-bit layer may leave values so too.
    query, key, value = (each.squeeze(0).transpose(0, 1).to(compute_dtype(value)) for each in (query, key, value))
    return attend(kernel, query, key, value, packed.pack, options)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
