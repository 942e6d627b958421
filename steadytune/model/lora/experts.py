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
    """Return the modules that choose each token's experts, and those inside them, by name."""
    routers: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        children = dict(module.named_children())
        for child_name, child in children.items():
            if child_name == "router" or (child_name == "gate" and "experts" in children):
                routers.update(child.named_modules(prefix=f"{name}.{child_name}"))
    return routers


def stacked_experts(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters of the blocks that hold one matrix for each expert, by name."""
    inside = {module for block in blocks(model) for module in block.modules()}
    stacks: dict[str, nn.Parameter] = {}
    for path, module in model.named_modules():
        if module in inside and (hasattr(module, "num_experts") or "experts" in path.split(".")):
            stacks |= {name: each for name, each in module.named_parameters(path, recurse=False) if _is_3d(each)}
    return stacks


def _is_3d(parameter: Any) -> bool:
    return len(getattr(parameter, "quant_state", parameter).shape) == 3  # 4-bit values are packed in one column.


def adapted_experts(model: nn.Module) -> list[Any]:
    """Return peft's outermost wrappers around stacked experts. They read the parameters inside them without a call."""
    outermost = [module for name, module in model.named_modules() if not name.endswith(".base_layer")]
    return [module for module in outermost if min((each.num_experts for each in adapters_of(module)), default=0) > 1]


def adapters_of(module: Any) -> list[Any]:
    """Return peft's nested wrappers from `module` inwards, one for each parameter that it adapts."""
    return [module, *adapters_of(module.base_layer)] if hasattr(module, "parameter_name") else []


def frozen_experts(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """Map each adapted or 4-bit module of experts, as the block calls it, to the module inside peft's wrappers."""
    outermost = [module for name, module in model.named_modules() if not name.endswith(".base_layer")]
    plain = [module for module in outermost if _quantized_stacks(module)]
    return {each: each for each in plain} | {each: each.get_base_layer() for each in adapted_experts(model)}


def forwards(model: nn.Module, grouped: bool) -> Forwards:
    """Return new forwards for `frozen_experts`: as grouped matmuls or, failing that, on a copy of each stack.

    That copy has the adapter added in, and is made again in the backward pass. The parametrizations of peft and
    bitsandbytes would keep it, which in all blocks makes a second model. peft's also registers the stack anew at each
    call, and ZeRO-3 stops when a module's parameters change their order.
    """
    replacements: Forwards = {}
    for called, experts in frozen_experts(model).items():
        forward = _grouped_forward if grouped and can_group(experts) else _checkpointed_forward
        replacements[called] = partial(forward, experts, adapters_of(called))
    return replacements


def _grouped_forward(experts: nn.Module, adapters: list[Any], *args: Any, **kwargs: Any) -> torch.Tensor:
    """Run the experts and their adapters as grouped matmuls."""
    factors = {adapter.parameter_name: _lora_factors(adapter) for adapter in adapters}
    if kwargs:  # Each family has names of its own for the router's outputs.
        args = inspect.signature(type(experts).forward).bind(experts, *args, **kwargs).args[1:]
    return grouped_experts(experts, factors, *args)


def _lora_factors(adapter: Any) -> Factors:
    """Return the adapter's A as (experts, in, rank), and its scaled B as (experts, rank, out)."""
    a = adapter.lora_A[ADAPTER].weight  # (experts * rank, in)
    b = adapter.lora_B[ADAPTER].weight * adapter.scaling[ADAPTER]  # (out, rank * experts)
    return a.view(adapter.num_experts, -1, a.shape[1]).mT, b.view(len(b), -1, adapter.num_experts).permute(2, 1, 0)


def _quantized_stacks(module: nn.Module) -> dict[str, Any]:
    own = module.named_parameters(recurse=False)
    return {name: each for name, each in own if hasattr(each, "quant_state") and _is_3d(each)}


def _checkpointed_forward(experts: nn.Module, adapters: list[Any], *args: Any, **kwargs: Any) -> Any:
    """Run `_forward_on_copies` under activation checkpointing, so that its copies are not kept."""
    run = partial(_forward_on_copies, experts, adapters, **kwargs)
    return checkpoint(run, *args, use_reentrant=False) if torch.is_grad_enabled() else run(*args)


def _forward_on_copies(experts: Any, adapters: list[Any], *args: Any, **kwargs: Any) -> Any:
    """Run the experts' own forward on temporary copies of their stacks, dequantized and with the adapters added."""
    attributes = vars(experts)  # An entry here hides the parameter of the same name.
    try:
        for name, packed in _quantized_stacks(experts).items():
            attributes[name] = dequantized(packed, experts.compute_dtype)
        for adapter in adapters:
            left, right, scale = adapter.get_delta_factors(ADAPTER)
            name, stack = adapter.parameter_name, adapter.get_param()
            add_matmul = stack.baddbmm_ if name in attributes else stack.baddbmm  # A dequantized one is a copy already.
            with torch.autocast(left.device.type, enabled=False):
                attributes[name] = add_matmul(left, right, alpha=scale)
        return type(experts).forward(experts, *args, **kwargs)
    finally:
        for name, _ in experts.named_parameters(recurse=False):
            attributes.pop(name, None)
