"""The start-up checks of the linear layers, of FP8 and of grouped experts, against the modules' own code."""

import copy
from functools import partial
from typing import Any

import torch
from torch import nn

from ..kernels import linear_layers
from ..kernels.fp8 import Fp8
from ..kernels.grouped_experts import can_group, grouped_experts, stack_names
from ..kernels.linear import Dense, embedding_forward, linear
from ..lora.experts import frozen_experts
from ..parameters import make_resident
from .agreement import Trial, agree, rounding, with_random_weights

_TOKENS, _WIDTH, _RANK, _EXPERTS = 150, 256, 8, 3
_FP8_ROUNDING = 0.08  # Each factor keeps three bits, which moves a product by about 4%.


def check_linear(model: nn.Module, trial: Trial) -> None:
    """On the smallest adapted layer of each kind, and on a layer and an embedding that train."""
    adapted = linear_layers.adapted_layers(model)
    adapted.sort(key=lambda layer: -layer.in_features * layer.out_features)
    for original in {(type(each.base_layer), each.base_layer.bias is None): each for each in adapted}.values():
        layer = with_random_weights(original, trial.generator, trial.stored)
        rows = trial.noise(1, _TOKENS, layer.in_features)
        ours = partial(linear_layers.adapted_forward, layer, Dense(layer.base_layer), rows)
        factors = [*layer.lora_A.parameters(), *layer.lora_B.parameters()]
        trial.compare("an adapted layer", ours, partial(layer, rows), [rows, *factors])

    rows, ids = trial.noise(_TOKENS, _WIDTH), torch.arange(_TOKENS, device=trial.device) % 7
    layer = with_random_weights(nn.Linear(_WIDTH, _WIDTH, device="meta"), trial.generator, trial.stored)
    table = with_random_weights(nn.Embedding(7, _WIDTH, device="meta"), trial.generator, trial.stored)
    _check_sum("a linear layer", partial(linear, Dense(layer), rows), partial(layer, rows), layer.weight, trial)
    _check_sum("an embedding", partial(embedding_forward, table, ids), partial(table, ids), table.weight, trial)


def _check_sum(what: str, ours: Any, plain: Any, weight: torch.Tensor, trial: Trial) -> None:
    """Two passes add up in the weight's fp32 sum."""
    upstream = trial.noise(_TOKENS, _WIDTH).detach()
    (expected,) = torch.autograd.grad(plain(), weight, upstream)
    weight.grad_dtype = torch.float32
    weight.grad = torch.zeros_like(weight, dtype=torch.float32)
    make_resident(weight)
    for _ in range(2):
        with trial.autocast():
            output = ours()
        output.backward(upstream.to(output.dtype))
    agree(f"summed gradient of {what}", weight.grad, 2 * expected, trial.tolerance)


def check_fp8(device: torch.device, dtype: torch.dtype) -> None:
    """Raises unless an adapted layer in FP8 comes as close to the 16-bit one as FP8's rounding allows."""
    trial = Trial(device, dtype, dtype, tolerance=_FP8_ROUNDING + rounding(dtype))
    layer = with_random_weights(nn.Linear(_WIDTH, 2 * _WIDTH, device="meta"), trial.generator, dtype)
    rows, a, b = trial.noise(_TOKENS, _WIDTH), trial.noise(_RANK, _WIDTH), trial.noise(2 * _WIDTH, _RANK)
    layer.train().requires_grad_(False)
    ours, plain = (partial(linear, base(layer), rows, a, b, 0.01) for base in (Fp8, Dense))
    trial.compare("an FP8 layer", ours, plain, [rows, a, b])


def grouped_modules(model: nn.Module) -> list[nn.Module]:
    """The modules of experts that the grouped kernel would serve."""
    return [experts for experts in frozen_experts(model).values() if can_group(experts)]


def check_experts(model: nn.Module, trial: Trial) -> None:
    """On a few experts of each class and their real widths, against the module's own code on merged stacks."""
    for original in {type(each): each for each in grouped_modules(model)}.values():
        experts, adapters = _few_experts(original, trial), {}
        for name in stack_names(experts):
            inputs, outputs = getattr(experts, name).shape[1:][:: 1 if experts.is_transposed else -1]
            a, b = trial.noise(_EXPERTS, inputs, _RANK), trial.noise(_EXPERTS, _RANK, outputs)
            adapters[name] = (a.detach().mul_((inputs * _RANK) ** -0.5).requires_grad_(), b)
        hidden = trial.noise(_TOKENS, outputs)
        weights, chosen = trial.noise(_TOKENS, _EXPERTS).detach().softmax(1).topk(2)
        inputs = (hidden, chosen, weights.requires_grad_())
        trial.compare(
            type(experts).__name__,
            partial(grouped_experts, experts, adapters, *inputs),
            partial(_merged, experts, adapters, *inputs),
            [hidden, weights, *(factor for pair in adapters.values() for factor in pair)],
        )


def _few_experts(original: Any, trial: Trial) -> Any:
    experts = copy.copy(original)
    experts.num_experts, experts._parameters = _EXPERTS, {}
    for name, parameter in original.named_parameters(recurse=False):
        shape = getattr(parameter, "quant_state", parameter).shape[1:]
        values = trial.noise(_EXPERTS, *shape).detach().mul_(max(shape) ** -0.5)
        experts._parameters[name] = nn.Parameter(values, requires_grad=False)
    return experts


def _merged(experts: Any, adapters: dict[str, Any], hidden: torch.Tensor, chosen: Any, weights: Any) -> torch.Tensor:
    """In fp32, so that the comparison has one side's rounding only."""
    twin = copy.copy(experts)
    twin._parameters = {name: parameter.float() for name, parameter in experts._parameters.items()}
    with torch.autocast(hidden.device.type, enabled=False):
        for name, (a, b) in adapters.items():
            change = a.float() @ b.float()
            twin._parameters[name] = twin._parameters[name] + (change if experts.is_transposed else change.mT)
        return type(experts).forward(twin, hidden.float(), chosen, weights.float())
