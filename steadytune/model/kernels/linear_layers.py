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


def is_plain_linear(module: nn.Module) -> bool:
    """Return whether the module is a stock linear layer, which computes only its matmul and bias."""
    return is_linear(module) and type(module).__name__ in _STOCK_LAYERS


def is_plain_lora(module: Any) -> bool:
    """Return whether it is peft's LoRA around a stock linear layer, with no variant such as DoRA and no own bias."""
    if ADAPTER not in getattr(module, "lora_A", ()) or hasattr(module, "parameter_name"):
        return False
    return is_plain_linear(module.base_layer) and not module.lora_variant and module.lora_B[ADAPTER].bias is None


def adapted_layers(model: nn.Module) -> list[Any]:
    """Return the plain LoRA layers without dropout, which `linear` computes whole without calling their parts."""
    layers: list[Any] = [module for module in model.modules() if is_plain_lora(module)]
    return [layer for layer in layers if isinstance(layer.lora_dropout[ADAPTER], nn.Identity)]


def fp8_layers(model: nn.Module) -> list[Any]:
    """Return the blocks' frozen layers that can compute in FP8. Not routers, whose choice rounding would change."""
    routers = set(router_modules(model).values())
    layers = [layer for name, layer in linear_layers(model).items() if is_plain_linear(layer) and ".lora_" not in name]
    frozen = [layer for layer in layers if layer not in routers and not layer.weight.requires_grad]
    return [layer for layer in frozen if not any(size % FP8_ALIGNMENT for size in layer.weight.shape)]


def forwards(model: nn.Module, fused: bool, in_fp8: bool, device: torch.device) -> Forwards:
    """Return new forwards for the linear layers and, if `fused`, for LoRA's layers and the embeddings that train.

    Unfused, a layer needs `linear` only for FP8, or on a CPU for the 16-bit matmuls that torch is slow at.
    """
    modules = text_modules(model)
    bases = {module: Dense(module) for module in modules if is_plain_linear(module)}
    if not fused:
        bases = {layer: base for layer, base in bases.items() if device.type == "cpu" and type(layer) is nn.Linear}
    if in_fp8:
        bases |= {layer: Fp8(layer) for layer in fp8_layers(model)}
    replacements: Forwards = {layer: partial(linear, base) for layer, base in bases.items()}
    if fused:
        adapted = [layer for layer in adapted_layers(model) if layer in modules]
        replacements |= {layer: partial(adapted_forward, layer, bases[layer.base_layer]) for layer in adapted}
        tables = [module for module in modules if isinstance(module, nn.Embedding) and module.weight.requires_grad]
        replacements |= {table: partial(embedding_forward, table) for table in tables}
    return replacements


def adapted_forward(layer: Any, base: Dense, inputs: torch.Tensor) -> torch.Tensor:
    """Run peft's LoRA layer, base and adapter together, as one call of `linear`."""
    return linear(base, inputs, layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight, layer.scaling[ADAPTER])
