"""Frozen experts and their LoRA adapters as grouped matmuls. No stack of weights is copied or merged."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from .compiling import compiled_on_gpu
from .linear import dequantized
from .matmul import compute_dtype

_ALIGNMENT = 8  # A grouped matmul needs rows of a multiple of 16 bytes, which a small rank is padded to.

Factors = tuple[torch.Tensor, torch.Tensor]  # A as (experts, inputs, rank), and B, scaled, as (experts, rank, outputs).


def can_group(experts: Any) -> bool:
    """Return whether `grouped_experts` can run the module: frozen, in transformers' interface, with no final norm."""
    if not hasattr(experts, "is_transposed") or getattr(experts, "has_post_expert_norm", False):
        return False
    return not any(getattr(experts, name).requires_grad for name in stack_names(experts))


def stack_names(experts: Any) -> tuple[str, str]:
    """Return the names of the module's two stacked weights: the projection up, and the one down."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def grouped_experts(
    experts: Any, adapters: dict[str, Factors], hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """Compute the experts' output for `hidden` of (tokens, width), with the LoRA `adapters` of their stacks by name.

    `chosen` and `weights` are the router's, as (tokens, top k).
    """
    dtype, (first, second) = compute_dtype(hidden), stack_names(experts)
    # Each token has a row for each of its experts. The rows are sorted by expert, and `ends` has where each one's end.
    row_experts, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(row_experts, torch.arange(experts.num_experts, device=hidden.device), right=True).int()
    row_tokens, token_rows = order // chosen.shape[1], order.argsort().view_as(chosen)  # (rows,), (tokens, top k)

    def grouped_matmuls(name: str, for_base: torch.Tensor, for_adapter: torch.Tensor) -> list[torch.Tensor]:
        """Return the rows' projection by the named stack and, if it has one, that by its adapter."""
        parts = [_FrozenGroupedMatmul.apply(for_base, getattr(experts, name), experts.is_transposed, ends)]
        if name in adapters:
            a, b = adapters[name]
            if padding := -a.shape[2] % _ALIGNMENT:
                a, b = F.pad(a, (0, padding)), F.pad(b, (0, 0, 0, padding))
            b = b.to(dtype, memory_format=torch.contiguous_format).contiguous()
            parts.append(torch._grouped_mm(torch._grouped_mm(for_adapter, a.to(dtype), ends), b, ends))
        return parts

    with torch.autocast(hidden.device.type, enabled=False):
        bias = getattr(experts, f"{first}_bias") if experts.has_bias else None
        activation = experts._apply_gate if experts.has_gate else experts.act_fn
        inner = grouped_matmuls(first, *_Dispatch.apply(hidden.to(dtype), row_tokens, token_rows))
        inner = _activate(weights.flatten()[order].float(), inner, row_experts, bias, activation)
        outputs = _Combine.apply(row_tokens, token_rows, *grouped_matmuls(second, inner, inner))
        if experts.has_bias:
            by_expert = outputs.new_zeros(len(hidden), experts.num_experts).scatter(1, chosen, weights.to(dtype))
            outputs = outputs.addmm(by_expert, experts.down_proj_bias.to(dtype))
    return outputs.to(hidden.dtype)


@compiled_on_gpu
def _activate(
    weights: torch.Tensor,
    parts: list[torch.Tensor],
    experts: torch.Tensor,
    bias: torch.Tensor | None,
    activation: Callable[[torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """Return the activation of the `parts`' sum plus bias, scaled by the router's `weights` while rows are narrow."""
    joined = parts[0].float()
    for part in parts[1:]:
        joined = joined + part
    if bias is not None:
        joined = joined + bias[experts]
    return (activation(joined) * weights[:, None]).to(parts[0].dtype)


@compiled_on_gpu
def _sum_by_token(token_rows: torch.Tensor, parts: list[torch.Tensor]) -> torch.Tensor:
    """Return (tokens, width): the sum in fp32 of each token's rows, over all the `parts` of (rows, width)."""
    total: Any = 0
    for rows in token_rows.unbind(1):
        for part in parts:
            total = total + part[rows].float()
    return total.to(parts[0].dtype)


class _FrozenGroupedMatmul(torch.autograd.Function):
    """A grouped matmul by a frozen stack. It saves no dequantized or gathered copy, and reads the stack again."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, stack: Any, inputs_first: bool, ends: torch.Tensor) -> torch.Tensor:
        ctx.stack, ctx.inputs_first, ctx.ends = stack, inputs_first, ends
        matrices = dequantized(stack, rows.dtype)
        return torch._grouped_mm(rows, matrices if inputs_first else matrices.mT, ends)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        matrices = dequantized(ctx.stack, upstream[0].dtype)
        d_rows = torch._grouped_mm(upstream[0].contiguous(), matrices.mT if ctx.inputs_first else matrices, ctx.ends)
        return d_rows, None, None, None


class _Dispatch(torch.autograd.Function):
    """Repeats each token's row for each of its experts. The backward pass gathers, and so needs no atomic sums.

    The rows are returned twice, for the base and the adapter, so that their gradients meet in that one pass too.
    """

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, row_tokens: torch.Tensor, token_rows: torch.Tensor) -> Any:
        ctx.token_rows = token_rows
        ctx.set_materialize_grads(False)
        rows = hidden.index_select(0, row_tokens)
        return rows, rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor | None) -> tuple[torch.Tensor, None, None]:
        return _sum_by_token(ctx.token_rows, [each.detach() for each in upstream if each is not None]), None, None


class _Combine(torch.autograd.Function):
    """Sums the experts' rows back into one for each token, over all the parts."""

    @staticmethod
    def forward(ctx: Any, row_tokens: torch.Tensor, token_rows: torch.Tensor, *parts: torch.Tensor) -> torch.Tensor:
        ctx.row_tokens, ctx.count = row_tokens, len(parts)
        return _sum_by_token(token_rows, [part.detach() for part in parts])

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *[upstream[0].index_select(0, ctx.row_tokens)] * ctx.count
