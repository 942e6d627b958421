"""Puts a model's norms, MLPs and rotary embeddings on fused kernels, by what each computes and whatever its name."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from ..families.wrappers import language_model
from . import torch_kernels
from .forms import ROTARY_FUNCTION, Mlp, Norm, Pattern, Rotary, match_pattern
from .recurrent import recurrent_layers
from .replacing import Forwards, globals_replaced

# The kernels, by the names that messages give them. A run uses those that have passed their start-up check.
NORM, ROTARY, SWIGLU, GEGLU, LOSS = "RMSNorm", "rotary embedding", "SwiGLU", "GeGLU", "cross-entropy"
LINEAR, EXPERTS = "linear layers", "experts"
KERNELS = (NORM, ROTARY, SWIGLU, GEGLU, LOSS, LINEAR, EXPERTS)


def uses_triton(device: torch.device) -> bool:
    return device.type == "cuda"


def kernels_for(device: torch.device) -> Any:
    """Return the module of fused kernels for the device: `triton_kernels` on a GPU, else `torch_kernels`."""
    if not uses_triton(device):
        return torch_kernels
    from . import triton_kernels

    return triton_kernels


def kernel_name(pattern: Pattern) -> str:
    if isinstance(pattern, Mlp):
        return GEGLU if pattern.gelu else SWIGLU
    return NORM if isinstance(pattern, Norm) else ROTARY


def matched_patterns(model: nn.Module) -> Iterator[tuple[nn.Module, Pattern]]:
    """Yield each module of the language model that a fused kernel can compute, with its pattern."""
    cached: dict[Any, Pattern | None] = {}  # Modules that are alike are matched once.
    recurrent = set(recurrent_layers(model))  # Their forward is taken already.
    for module in language_model(model).modules():
        settings = [(name, value) for name, value in vars(module).items() if isinstance(value, int | float | str)]
        parts = [(type(part), part.extra_repr()) for part in (module, *module.children())]
        key = (*settings, *parts, *(parameter.shape for parameter in module.parameters(recurse=False)))
        if key not in cached:
            cached[key] = match_pattern(module)
        if (pattern := cached[key]) is not None and module not in recurrent:
            yield module, pattern


def forwards(model: nn.Module, kernels: Collection[str]) -> Forwards:
    """Return a fused forward for each norm, MLP and attention layer whose kernel is among `kernels`."""
    return {
        module: partial(_attention_forward if isinstance(pattern, Rotary) else _fused_forward, pattern, module)
        for module, pattern in (matched_patterns(model) if kernels else ())
        if kernel_name(pattern) in kernels
    }


def _fused_forward(pattern: Norm | Mlp, layer: nn.Module, *positional: Any, **named: Any) -> torch.Tensor:
    """Run a norm or an MLP on the fused kernels of its input's device."""
    hidden, *others = (*positional, *named.values())  # Modules have various names for their input.
    return pattern.forward(kernels_for(hidden.device), layer, hidden, *others)


def _attention_forward(pattern: Rotary, layer: nn.Module, *positional: Any, **named: Any) -> Any:
    """Run an attention layer's own forward, with its RoPE function replaced by the fused one."""

    def apply_rope(heads: torch.Tensor, *others: Any, **options: Any) -> Any:
        return pattern.forward(kernels_for(heads.device), heads, *others, **options)

    with globals_replaced(layer, {ROTARY_FUNCTION: apply_rope}):
        return type(layer).forward(layer, *positional, **named)
