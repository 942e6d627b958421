"""Puts a model's norms, MLPs and rotary embeddings on fused kernels, by what each computes and whatever its name."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from ..families.wrappers import language_model
from . import torch_kernels
from .forms import ROTARY_FUNCTION, Form, Mlp, Norm, Rotary, form_of
from .recurrent import recurrent_layers
from .replacing import Forwards, replaced

# The kernels, by the names that messages give them. A run uses those that have passed their start-up check.
NORM, ROTARY, SWIGLU, GEGLU, LOSS = "RMSNorm", "rotary embedding", "SwiGLU", "GeGLU", "cross-entropy"
LINEAR, EXPERTS = "linear layers", "experts"
KERNELS = (NORM, ROTARY, SWIGLU, GEGLU, LOSS, LINEAR, EXPERTS)


def uses_triton(device: torch.device) -> bool:
    return device.type == "cuda"


def kernels_for(device: torch.device) -> Any:
    if not uses_triton(device):
        return torch_kernels
    from . import triton_kernels

    return triton_kernels


def kernel_of(form: Form) -> str:
    if isinstance(form, Mlp):
        return GEGLU if form.gelu else SWIGLU
    return NORM if isinstance(form, Norm) else ROTARY


def forms(model: nn.Module) -> Iterator[tuple[nn.Module, Form]]:
    """Each module of the language model that has a fused form. Modules that are alike are tried once."""
    known: dict[Any, Form | None] = {}
    recurrent = set(recurrent_layers(model))  # Their forward is taken already.
    for module in language_model(model).modules():
        settings = [(name, value) for name, value in vars(module).items() if isinstance(value, int | float | str)]
        parts = [(type(part), part.extra_repr()) for part in (module, *module.children())]
        key = (*settings, *parts, *(parameter.shape for parameter in module.parameters(recurse=False)))
        if key not in known:
            known[key] = form_of(module)
        if (form := known[key]) is not None and module not in recurrent:
            yield module, form


def forwards(model: nn.Module, kernels: Collection[str]) -> Forwards:
    """The forwards of the modules whose kernel is among `kernels`."""
    chosen = [(module, form) for module, form in forms(model) if kernel_of(form) in kernels] if kernels else []
    return {
        module: partial(_attention, form, module) if isinstance(form, Rotary) else partial(_whole, form, module)
        for module, form in chosen
    }


def _whole(form: Norm | Mlp, layer: nn.Module, *positional: Any, **named: Any) -> torch.Tensor:
    hidden, *others = (*positional, *named.values())  # Modules have various names for their input.
    return form.forward(kernels_for(hidden.device), layer, hidden, *others)


def _attention(form: Rotary, layer: nn.Module, *positional: Any, **named: Any) -> Any:
    def turn(heads: torch.Tensor, *others: Any, **options: Any) -> Any:
        return form.forward(kernels_for(heads.device), heads, *others, **options)

    with replaced(layer, {ROTARY_FUNCTION: turn}):
        return type(layer).forward(layer, *positional, **named)
