"""The parts of a mixture of experts."""

import logging
from typing import Any

from torch import nn

logger = logging.getLogger(__name__)


def router_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that choose each token's experts, and those inside them, by name."""
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        children = dict(module.named_children())
        for child_name, child in children.items():
            if child_name == "router" or (child_name == "gate" and "experts" in children):
                found.update(child.named_modules(prefix=f"{name}.{child_name}"))
    return found


def warn_of_unquantized_experts(model: Any) -> None:
    """transformers stacks a layer's experts in one tensor, and bitsandbytes has 4-bit forms of linear layers only."""
    stacked = sum(
        parameter.numel()
        for name, parameter in model.named_parameters()
        if parameter.dim() == 3 and ("expert" in name or "moe" in name)
    )
    if stacked:
        logger.warning(
            "--q_lora leaves the experts unquantized, as bitsandbytes cannot hold stacked experts in 4 bits. They are "
            "%.0f%% of the weights, so expect nearly the memory of plain LoRA.",
            100 * stacked / sum(parameter.numel() for parameter in model.parameters()),
        )
