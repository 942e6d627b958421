"""QLoRA: a frozen base in 4 bits, through bitsandbytes."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from ...errors import UserError
from ..architecture import linear_layers
from ..loading.quantized import FourBitWeight
from .experts import stacked_experts
from .targets import is_read_directly

_NF4 = {"quant_type": "nf4", "compress_statistics": True}


def require_bitsandbytes() -> None:
    if not find_spec("bitsandbytes"):
        raise UserError("--q_lora needs bitsandbytes. Install it with: pip install bitsandbytes")


def quantized_layers(model: Any) -> dict[str, Any]:
    """Return the linear layers that --q_lora holds in 4 bits, by name. In a 4-bit base, only those that are so."""
    layers = {name: layer for name, layer in linear_layers(model).items() if not is_read_directly(name)}
    published = prequantized_weights(model)
    return {name: layer for name, layer in layers.items() if name in published} if published else layers


def prequantized_weights(model: Any) -> dict[str, FourBitWeight]:
    """Return the packed weights of a base that was published in 4 bits, by layer, or {}."""
    return model.stored_layout.four_bit if hasattr(model, "stored_layout") else {}


def quantize(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Replace the blocks' linear layers with 4-bit ones on `device`, one at a time."""
    import bitsandbytes as bnb

    for name, layer in quantized_layers(model).items():
        weight = layer.weight.data if isinstance(layer, nn.Linear) else layer.weight.data.t()
        linear = bnb.nn.Linear4bit(*reversed(weight.shape), False, dtype, device="meta", **_NF4)
        if published := prequantized_weights(model).get(name):  # Rounding its values again would move them.
            state = published.state.as_dict(packed=True)
            linear.weight = bnb.nn.Params4bit.from_prequantized(published.packed, state, device=device, module=linear)
        else:
            linear.weight = bnb.nn.Params4bit(weight.contiguous(), False, module=linear, **_NF4).to(device)
        linear.bias = layer.bias
        # On some CPUs bitsandbytes repacks the weight at the first evaluation, into a form that has no backward.
        linear.support_avx512bf16_for_cpu = False
        model.set_submodule(name, linear)
    model.is_loaded_in_4bit = True  # peft picks its layers by this.


def quantize_experts(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Replace the stacked experts with 4-bit ones on `device`. peft needs their shapes, so it must come first."""
    import bitsandbytes as bnb

    for name, stack in stacked_experts(model).items():
        if not stack.requires_grad:
            path, _, matrix = name.rpartition(".")
            experts = model.get_submodule(path)
            setattr(experts, matrix, bnb.nn.Params4bit(stack.data.contiguous(), False, **_NF4).to(device))
            experts.compute_dtype = dtype


def nf4_round_trip(weight: torch.Tensor, device: torch.device, transposed: bool) -> torch.Tensor:
    """Quantize a weight on `device`, and return it dequantized on the CPU. Conv1D holds its own `transposed`."""
    import bitsandbytes.functional as bnb

    weight = weight.data.to(device)
    weight = weight.t() if transposed else weight
    rounded = bnb.dequantize_4bit(*bnb.quantize_4bit(weight.contiguous(), **_NF4)).view(weight.shape)
    return (rounded.t() if transposed else rounded).cpu()
