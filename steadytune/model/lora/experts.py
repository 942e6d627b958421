"""The parts of a mixture of experts. transformers stacks each matrix of a layer's experts in one parameter."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..architecture import blocks
from ..kernels.grouped_experts import Factors, can_group, grouped_experts
from ..kernels.linear import dequantized
from ..kernels.replacing import Forwards
from ..parameters import ADAPTER


def router_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that choose each token's experts, and those inside them, by name."""
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        children = dict(module.named_children())
        for child_name, child in children.items():
            if child_name == "router" or (child_name == "gate" and "experts" in children):
                found.update(child.named_modules(prefix=f"{name}.{child_name}"))
    return found


def stacked_experts(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters of the blocks that hold one matrix for each expert, by name."""
    inside = {module for block in blocks(model) for module in block.modules()}
    found: dict[str, nn.Parameter] = {}
    for path, module in model.named_modules():
        if module in inside and (hasattr(module, "num_experts") or "experts" in path.split(".")):
            found |= {name: each for name, each in module.named_parameters(path, recurse=False) if _is_stack(each)}
    return found


def _is_stack(parameter: Any) -> bool:
    return len(getattr(parameter, "quant_state", parameter).shape) == 3  # 4-bit values are packed in one column.


def adapted_experts(model: nn.Module) -> list[Any]:
    """peft's outermost wrappers around stacked experts. They read the parameters inside them without a call."""
    outermost = [module for name, module in model.named_modules() if not name.endswith(".base_layer")]
    return [module for module in outermost if min((each.num_experts for each in adapters_of(module)), default=0) > 1]


def adapters_of(module: Any) -> list[Any]:
    """peft wraps a module once for each parameter that it adapts."""
    return [module, *adapters_of(module.base_layer)] if hasattr(module, "parameter_name") else []


def frozen_experts(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """For each module of experts that is adapted or in 4 bits: the module that the block calls, and the one inside."""
    plain = [each for name, each in model.named_modules() if _packed_stacks(each) and not name.endswith(".base_layer")]
    return {each: each for each in plain} | {each: each.get_base_layer() for each in adapted_experts(model)}


def forwards(model: nn.Module, grouped: bool) -> Forwards:
    """The forwards of `frozen_experts`: as grouped matmuls or, failing that, on a copy of each stack.

    That copy has the adapter added in, and is made again in the backward pass. The parametrizations of peft and
    bitsandbytes would keep it, which in all blocks makes a second model. peft's also registers the stack anew at each
    call, and ZeRO-3 stops when a module's parameters change their order.
    """
    return {
        called: partial(_grouped if grouped and can_group(experts) else _recomputed, experts, adapters_of(called))
        for called, experts in frozen_experts(model).items()
    }


def _grouped(experts: nn.Module, adapters: list[Any], *positional: Any, **named: Any) -> torch.Tensor:
    factors = {adapter.parameter_name: _factors(adapter) for adapter in adapters}
    if named:  # Each family has names of its own for the router's outputs.
        positional = inspect.signature(type(experts).forward).bind(experts, *positional, **named).args[1:]
    return grouped_experts(experts, factors, *positional)


def _factors(adapter: Any) -> Factors:
    """peft keeps all the experts' A in one matrix, expert by expert, and their B in another, rank by rank."""
    a, b = adapter.lora_A[ADAPTER].weight, adapter.lora_B[ADAPTER].weight * adapter.scaling[ADAPTER]
    return a.view(adapter.num_experts, -1, a.shape[1]).mT, b.view(len(b), -1, adapter.num_experts).permute(2, 1, 0)


def _packed_stacks(module: nn.Module) -> dict[str, Any]:
    own = module.named_parameters(recurse=False)
    return {name: each for name, each in own if hasattr(each, "quant_state") and _is_stack(each)}


def _recomputed(experts: nn.Module, adapters: list[Any], *positional: Any, **named: Any) -> Any:
    run = partial(_run, experts, adapters, **named)
    return checkpoint(run, *positional, use_reentrant=False) if torch.is_grad_enabled() else run(*positional)


def _run(experts: Any, adapters: list[Any], *positional: Any, **named: Any) -> Any:
    built = vars(experts)  # An entry here hides the parameter of the same name.
    try:
        for name, packed in _packed_stacks(experts).items():
            built[name] = dequantized(packed, experts.compute_dtype)
        for adapter in adapters:
            left, right, scale = adapter.get_delta_factors(ADAPTER)
            name, stack = adapter.parameter_name, adapter.get_param()
            add_product = stack.baddbmm_ if name in built else stack.baddbmm  # A widened stack is a copy already.
            with torch.autocast(left.device.type, enabled=False):
                built[name] = add_product(left, right, alpha=scale)
        return type(experts).forward(experts, *positional, **named)
    finally:
        for name, _ in experts.named_parameters(recurse=False):
            built.pop(name, None)
