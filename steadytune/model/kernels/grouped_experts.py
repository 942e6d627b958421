"""Frozen experts as grouped matmuls, with their adapters' products beside them. No stack is copied or merged."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from .compiling import compiled_on_gpu
from .linear import dequantized
from .matmul import compute_dtype

_ALIGNMENT = 8  # A grouped matmul needs rows of a multiple of 16 bytes, which a small rank is padded to.

Factors = tuple[torch.Tensor, torch.Tensor]  # A as (experts, inputs, rank), and B, scaled, as (experts, rank, outputs).


class _Routing(NamedTuple):
    """Each token has a row for each of its experts, and the rows are sorted by expert."""

    experts: torch.Tensor  # Of each row.
    tokens: torch.Tensor  # Of each row.
    places: torch.Tensor  # The rows of each token, as (tokens, experts a token).
    ends: torch.Tensor  # Where each expert's rows end.


def can_group(experts: Any) -> bool:
    """Whether the module follows transformers' interface for experts, with nothing after the second matrix."""
    if not hasattr(experts, "is_transposed") or getattr(experts, "has_post_expert_norm", False):
        return False
    return not any(getattr(experts, name).requires_grad for name in stack_names(experts))


def stack_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def grouped_experts(
    experts: Any, adapters: dict[str, Factors], hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """What `experts` computes, with the `adapters` of its stacks by name. `hidden` is (tokens, width).

    `chosen` and `weights` are the router's, as (tokens, experts a token).
    """
    dtype, (first, second) = compute_dtype(hidden), stack_names(experts)
    of_row, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(of_row, torch.arange(experts.num_experts, device=hidden.device), right=True).int()
    routing = _Routing(of_row, order // chosen.shape[1], order.argsort().view_as(chosen), ends)

    def products(name: str, for_base: torch.Tensor, for_adapter: torch.Tensor) -> list[torch.Tensor]:
        found = [_FrozenProduct.apply(for_base, getattr(experts, name), experts.is_transposed, ends)]
        if name in adapters:
            a, b = adapters[name]
            if padding := -a.shape[2] % _ALIGNMENT:
                a, b = F.pad(a, (0, padding)), F.pad(b, (0, 0, 0, padding))
            b = b.to(dtype, memory_format=torch.contiguous_format).contiguous()
            found.append(torch._grouped_mm(torch._grouped_mm(for_adapter, a.to(dtype), ends), b, ends))
        return found

    with torch.autocast(hidden.device.type, enabled=False):
        bias = getattr(experts, f"{first}_bias") if experts.has_bias else None
        activation = experts._apply_gate if experts.has_gate else experts.act_fn
        inner = products(first, *_Spread.apply(hidden.to(dtype), routing))
        inner = _activate(weights.flatten()[order].float(), inner, of_row, bias, activation)
        outputs = _Collect.apply(routing, *products(second, inner, inner))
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
    """The activation of the parts' sum. The router's weight goes in here, where the rows are narrowest."""
    joined = parts[0].float()
    for part in parts[1:]:
        joined = joined + part
    if bias is not None:
        joined = joined + bias[experts]
    return (activation(joined) * weights[:, None]).to(parts[0].dtype)


@compiled_on_gpu
def _sum_by_token(places: torch.Tensor, parts: list[torch.Tensor]) -> torch.Tensor:
    total: Any = 0
    for rows in places.unbind(1):
        for part in parts:
            total = total + part[rows].float()
    return total.to(parts[0].dtype)


class _FrozenProduct(torch.autograd.Function):
    """The stack is read again in the backward pass, so neither a dequantized nor a gathered copy of it is kept."""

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


class _Spread(torch.autograd.Function):
    """Each token's row once for each of its experts. The backward pass gathers, and so needs no atomic sums.

    The rows are returned twice, for the base and the adapter, so that their gradients meet in that one pass too.
    """

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, routing: _Routing) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.places = routing.places
        ctx.set_materialize_grads(False)
        rows = hidden.index_select(0, routing.tokens)
        return rows, rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor | None) -> tuple[torch.Tensor, None]:
        return _sum_by_token(ctx.places, [each.detach() for each in upstream if each is not None]), None


class _Collect(torch.autograd.Function):
    """The sum of each token's rows, over all the parts."""

    @staticmethod
    def forward(ctx: Any, routing: _Routing, *parts: torch.Tensor) -> torch.Tensor:
        ctx.tokens, ctx.count = routing.tokens, len(parts)
        return _sum_by_token(routing.places, [part.detach() for part in parts])

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *[upstream[0].index_select(0, ctx.tokens)] * ctx.count
