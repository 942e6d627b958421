"""Attention sinks on torch's variable-length kernel.

A sink only adds to each softmax's denominator. So the kernel's output is rescaled, and its own backward pass is exact
when it is given that output and the new denominators.
"""

from typing import Any

import torch

Lengths = tuple[torch.Tensor, torch.Tensor, int, int]  # The queries' and keys' offsets, then their longest segments.


class SinkAttention(torch.autograd.Function):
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
            shares = (logits - log_sums).exp()
            d_sinks = -(shares * (upstream.float() * output).sum(-1).t()).sum(1)
        return *d_inputs, d_sinks, None, None, None
