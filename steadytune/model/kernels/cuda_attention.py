"""Two GPU paths of attention: cuDNN for long examples, and attention sinks on torch's variable-length kernel."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...data.batching.pack import Pack, rounded_length

CUDNN = "cuDNN attention"  # Its name among the fused kernels.
CUDNN_MIN_LENGTH = 2000  # Shorter examples gain less than cuDNN takes to plan for a new length.
CUDNN_MAX_HEAD_SIZE = 128

Lengths = tuple[torch.Tensor, torch.Tensor, int, int]  # The queries' and keys' offsets, then their longest segments.


def cudnn_is_faster_on(device: torch.device) -> bool:
    """Return whether it is a Hopper or Blackwell GPU, where cuDNN is up to twice as fast as FlashAttention-2."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)


def long_segments(pack: Pack) -> list[int]:
    """Return the indices of the long segments that share no prefix. A padded pack hides its lengths, so has none."""
    lengths = () if pack.padded else zip(pack.query_lengths, pack.key_lengths, strict=True)
    return [index for index, (queries, keys) in enumerate(lengths) if CUDNN_MIN_LENGTH <= queries == keys]


def attend_with_cudnn(
    kernel: Callable[..., torch.Tensor],
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    pack: Pack,
    options: Any,
) -> torch.Tensor:
    """Compute attention with each long segment on cuDNN, and each run of the others on `kernel`."""
    long = long_segments(pack)
    if len(pack.query_lengths) == len(long) == 1:
        return _cudnn_attention(query, key, value, options.scale)
    runs = list(pairwise(sorted({0, *long, *(index + 1 for index in long), len(pack.query_lengths)})))
    queries, keys = ([sum(own[start:stop]) for start, stop in runs] for own in (pack.query_lengths, pack.key_lengths))
    outputs = []
    for (start, stop), *inputs in zip(runs, query.split(queries), key.split(keys), value.split(keys), strict=True):
        if start in long:
            outputs.append(_cudnn_attention(inputs[0], inputs[1], inputs[2], options.scale))
        else:
            outputs.append(kernel(*inputs, _sub_pack(pack, start, stop), options))
    return torch.cat(outputs)


def _sub_pack(pack: Pack, start: int, stop: int) -> Pack:
    """Return segments `start` to `stop` as a pack, in which only the lengths and offsets are valid."""
    return replace(
        pack,
        query_lengths=pack.query_lengths[start:stop],
        key_lengths=pack.key_lengths[start:stop],
        query_offsets=pack.query_offsets[start : stop + 1] - pack.query_offsets[start],
        key_offsets=pack.key_offsets[start : stop + 1] - pack.key_offsets[start],
    )


def _cudnn_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float) -> torch.Tensor:
    """Compute one example's causal attention on cuDNN, padded to one of a few lengths since each needs a plan."""
    length, inputs = len(query), [query, key, value]
    if padding := rounded_length(length) - length:  # The causal mask hides it.
        inputs = [F.pad(each, (0, 0, 0, 0, 0, padding)) for each in inputs]
    query, key, value = (each.transpose(0, 1)[None] for each in inputs)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if query.is_cuda else SDPBackend.MATH):
        output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    output = output.squeeze(0).transpose(0, 1)
    return output[:length] if padding else output


class SinkAttention(torch.autograd.Function):
    """Attention with sinks, on torch's variable-length kernel.

    A sink only adds to each softmax's denominator. So the kernel's output is rescaled, and its own backward pass is
    exact when it is given that output and the new denominators.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        sinks: torch.Tensor,
        lengths: Lengths,
        scale: float,
        window: int | None,
    ) -> torch.Tensor:
        ctx.lengths = lengths
        ctx.settings = {"scale": scale, "window_size_left": window - 1 if window else -1, "window_size_right": 0}
        output, log_sums, random_state, unused, _ = torch.ops.aten._flash_attention_forward(
            query, key, value, *lengths, 0.0, True, False, **ctx.settings
        )
        logits = sinks.to(torch.float32, copy=True)[:, None]  # A copy, since a sharded engine frees the parameter.
        with_sinks = torch.logaddexp(log_sums, logits)  # (heads, positions)
        output.mul_((log_sums - with_sinks).exp().t()[..., None])
        ctx.save_for_backward(query, key, value, output, with_sinks, logits, random_state, unused)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, output, log_sums, logits, random_state, unused = ctx.saved_tensors
        upstream = gradients[0].contiguous()
        d_inputs = torch.ops.aten._flash_attention_backward(
            upstream, query, key, value, output, log_sums, *ctx.lengths, 0.0, True, random_state, unused, **ctx.settings
        )
        d_sinks = None
        if ctx.needs_input_grad[3]:
            sink_weights = (logits - log_sums).exp()
            d_sinks = -(sink_weights * (upstream.float() * output).sum(-1).t()).sum(1)
        return *d_inputs, d_sinks, None, None, None
