"""Which of a model's parameters train, and the dtype of each precision."""

from typing import Any

import torch
from torch import nn

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
ADAPTER = "default"  # peft's name for a model's only adapter.


def trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def make_resident(parameter: Any) -> None:
    """Mark a parameter as never sharded or moved, so that kernels may cache it and add into its fp32 `grad`."""
    parameter.is_resident = True


def is_resident(parameter: torch.Tensor) -> bool:
    """Return whether `make_resident` has marked the parameter as never sharded or moved."""
    return getattr(parameter, "is_resident", False)


def gradient_accumulator(parameter: torch.Tensor) -> torch.Tensor | None:
    """Return the fp32 `grad` that a kernel may add into in place, or None if the gradient must go to autograd."""
    return parameter.grad if is_resident(parameter) else None


def trains_in_full(module: nn.Module) -> bool:
    """Return whether it is peft's `modules_to_save` wrapper, around a copy that trains beside an adapter."""
    return isinstance(getattr(module, "modules_to_save", None), nn.ModuleDict)


def tied_names(model: nn.Module) -> dict[str, str]:
    """Map each further name of a tied parameter to its first name."""
    first = {parameter: name for name, parameter in model.named_parameters()}
    named = model.named_parameters(remove_duplicate=False)
    return {name: first[parameter] for name, parameter in named if name != first[parameter]}
