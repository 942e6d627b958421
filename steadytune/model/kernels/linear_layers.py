"""Which of a model's layers run on `linear`, and on which kind of base."""

from functools import partial
from typing import Any

import torch
from torch import nn

from ..architecture import is_linear, linear_layers
from ..families.wrappers import text_modules
from ..lora.experts import router_modules
from ..parameters import ADAPTER
from .linear import FP8_ALIGNMENT, Dense, Fp8, embedding_forward, linear
from .replacing import Forwards

_STOCK_LAYERS = ("Linear", "Conv1D", "Linear4bit")  # Other subclasses may compute anything.


def is_plain(module: nn.Module) -> bool:
    """Whether it is a linear layer that computes nothing but its product and bias."""
    return is_linear(module) and type(module).__name__ in _STOCK_LAYERS


def is_plain_lora(module: Any) -> bool:
    """Whether it is peft's wrapper of a plain layer, with no variant such as DoRA and no bias of its own."""
    if ADAPTER not in getattr(module, "lora_A", ()) or hasattr(module, "parameter_name"):
        return False
    return is_plain(module.base_layer) and not module.lora_variant and module.lora_B[ADAPTER].bias is None


def adapted_layers(model: nn.Module) -> list[Any]:
    """The LoRA layers that run as one. They read the parameters of the modules inside them without a call."""
    layers: list[Any] = [module for module in model.modules() if is_plain_lora(module)]
    return [layer for layer in layers if isinstance(layer.lora_dropout[ADAPTER], nn.Identity)]


def fp8_layers(model: nn.Module) -> list[Any]:
    """The blocks' frozen layers that can compute in FP8. A router does not, since rounding would change its choice."""
    routers = set(router_modules(model).values())
    layers = [layer for name, layer in linear_layers(model).items() if is_plain(layer) and ".lora_" not in name]
    frozen = [layer for layer in layers if layer not in routers and not layer.weight.requires_grad]
    return [layer for layer in frozen if not any(size % FP8_ALIGNMENT for size in layer.weight.shape)]


def forwards(model: nn.Module, fused: bool, in_fp8: bool, device: torch.device) -> Forwards:
    """The forwards of the linear layers and, if `fused`, of the adapted ones and the embeddings that train.

    Unfused, a layer needs `linear` only for FP8, or on a CPU for the 16-bit products that torch is slow at.
    """
    modules = text_modules(model)
    bases = {module: Dense(module) for module in modules if is_plain(module)}
    if not fused:
        bases = {layer: base for layer, base in bases.items() if device.type == "cpu" and type(layer) is nn.Linear}
    if in_fp8:
        bases |= {layer: Fp8(layer) for layer in fp8_layers(model)}
    found: Forwards = {layer: partial(linear, base) for layer, base in bases.items()}
    if fused:
        adapted = [layer for layer in adapted_layers(model) if layer in modules]
        found |= {layer: partial(adapted_forward, layer, bases[layer.base_layer]) for layer in adapted}
        tables = [module for module in modules if isinstance(module, nn.Embedding) and module.weight.requires_grad]
        found |= {table: partial(embedding_forward, table) for table in tables}
    return found


def adapted_forward(layer: Any, base: Dense, inputs: torch.Tensor) -> torch.Tensor:
    return linear(base, inputs, layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight, layer.scaling[ADAPTER])
