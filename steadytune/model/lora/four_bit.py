"""QLoRA: a frozen base in 4 bits, through bitsandbytes."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from ...errors import UserError
from ..architecture import linear_layers
from ..loading.stored import FourBitWeight
from .experts import stacked_experts
from .targets import is_read_directly

_FOUR_BITS = {"quant_type": "nf4", "compress_statistics": True}


def require_bitsandbytes() -> None:
    if not find_spec("bitsandbytes"):
        raise UserError("--q_lora needs bitsandbytes. Install it with: pip install bitsandbytes")


def quantized_layers(model: Any) -> dict[str, Any]:
    """In a base that was published in 4 bits, only the layers that it holds so."""
    layers = {name: layer for name, layer in linear_layers(model).items() if not is_read_directly(name)}
    published = published_weights(model)
    return {name: layer for name, layer in layers.items() if name in published} if published else layers


def published_weights(model: Any) -> dict[str, FourBitWeight]:
    return model.stored_layout.four_bit if hasattr(model, "stored_layout") else {}


def quantize(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Replace the blocks' linear layers with 4-bit ones on `device`, one at a time."""
    import bitsandbytes as bnb

    for name, layer in quantized_layers(model).items():
        weight = layer.weight.data if isinstance(layer, nn.Linear) else layer.weight.data.t()
        small = bnb.nn.Linear4bit(*reversed(weight.shape), False, dtype, device="meta", **_FOUR_BITS)
        if published := published_weights(model).get(name):  # Rounding its values again would move them.
            state = published.state.as_dict(packed=True)
            small.weight = bnb.nn.Params4bit.from_prequantized(published.packed, state, device=device, module=small)
        else:
            small.weight = bnb.nn.Params4bit(weight.contiguous(), False, module=small, **_FOUR_BITS).to(device)
        small.bias = layer.bias
        # On some CPUs bitsandbytes repacks the weight at the first evaluation, into a form that has no backward.
        small.support_avx512bf16_for_cpu = False
        model.set_submodule(name, small)
    model.is_loaded_in_4bit = True  # peft picks its layers by this.


def quantize_experts(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Replace the stacked experts with 4-bit ones on `device`. peft needs their shapes, so it must come first."""
    import bitsandbytes as bnb

    for name, stack in stacked_experts(model).items():
        if not stack.requires_grad:
            path, _, matrix = name.rpartition(".")
            experts = model.get_submodule(path)
            setattr(experts, matrix, bnb.nn.Params4bit(stack.data.contiguous(), False, **_FOUR_BITS).to(device))
            experts.compute_dtype = dtype


def as_quantized(weight: torch.Tensor, transposed: bool = False) -> torch.Tensor:
    """The values that a weight has once it is quantized. transformers' Conv1D holds its own `transposed`."""
    import bitsandbytes.functional as bnb

    weight = weight.t() if transposed else weight
    rounded = bnb.dequantize_4bit(*bnb.quantize_4bit(weight.contiguous(), **_FOUR_BITS)).view(weight.shape)
    return rounded.t() if transposed else rounded
