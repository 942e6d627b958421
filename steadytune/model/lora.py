"""LoRA and QLoRA through peft and bitsandbytes."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..config import Config
from ..errors import UserError, one_line
from .adapter_weights import load_adapter_weights
from .adapters import read_settings
from .architecture import linear_layers
from .lora_settings import given_settings, new_settings, token_rows
from .wrappers import freeze_towers, tower_modules

_FOUR_BITS = {"quant_type": "nf4", "compress_statistics": True}


def add_adapter(
    model: Any, config: Config, tokens: Sequence[int], from_internlm2: bool, stock_targets: bool = False
) -> Any:
    """Freeze `model` and give it a fresh adapter in fp32.

    The rows of `tokens` train too, in the embedding and the head. `stock_targets` is as in `new_settings`.
    """
    from peft import get_peft_model

    try:
        if config.lora_weight_path:
            settings = given_settings(model, Path(config.lora_weight_path), tokens)
        else:
            settings = new_settings(model, config, tokens, from_internlm2, stock_targets)
        settings.revision = config.model_revision
        torch.manual_seed(config.seed)
        adapted = get_peft_model(model, settings)
    except (ValueError, TypeError) as error:
        raise UserError(f"peft cannot adapt this model: {one_line(error)[:400]}") from None
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    for module in adapted.modules():
        # Under autocast peft would widen each adapter's input, only to have it narrowed again into a copy that is kept.
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False
        if getattr(module, "lora_magnitude_vector", None):
            _measure_magnitudes(module)
    freeze_towers(adapted)
    return adapted


def _measure_magnitudes(layer: Any) -> None:
    """peft takes DoRA's first magnitudes in the base's stored dtype, whose rounding would change the model."""
    if type(layer.base_layer) is nn.Linear:
        layer.lora_magnitude_vector["default"].weight.data = layer.base_layer.weight.data.float().norm(dim=1)


def fill_adapter(model: Any, config: Config) -> dict[str, torch.Tensor]:
    """Load the weights of the adapter that the run goes on training, if there is one.

    Returns the tensors that belong to the adapter and do not train: its layers in a wrapper's towers, and a whole
    embedding that it brings.
    """
    own: set[nn.Parameter] = set()
    if config.lora_weight_path:
        folder = Path(config.lora_weight_path)
        given, used = read_settings(folder), model.active_peft_config
        adds_tokens = token_rows(given) != token_rows(used) or given.modules_to_save != used.modules_to_save
        own.update(load_adapter_weights(model, folder, adds_tokens))
    for name, module in tower_modules(model).items():
        if "default" in name.split("."):  # peft keeps what it adds to a layer under the adapter's name.
            own.update(module.parameters())
    return {name: each.detach() for name, each in model.named_parameters() if each in own and not each.requires_grad}


def adapter_tensors(model: Any, weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The contents of an adapter's file. `weights` are under the parameter names of `model`, a peft model."""
    from peft import get_peft_model_state_dict

    tensors = get_peft_model_state_dict(model, state_dict=dict(weights), save_embedding_layers=False)
    # Weights of the base itself, which the adapter replaces. peft loads them under the names that they have here.
    return tensors | {name: value for name, value in weights.items() if ".default" not in name}


def require_bitsandbytes() -> None:
    if not find_spec("bitsandbytes"):
        raise UserError("--q_lora needs bitsandbytes. Install it with: pip install bitsandbytes")


def quantize(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Replace the blocks' linear layers with 4-bit ones on `device`, one at a time."""
    import bitsandbytes as bnb

    for name, layer in linear_layers(model).items():
        weight = layer.weight.data if isinstance(layer, nn.Linear) else layer.weight.data.t()
        small = bnb.nn.Linear4bit(*reversed(weight.shape), False, dtype, device="meta", **_FOUR_BITS)
        small.weight = bnb.nn.Params4bit(weight.contiguous(), False, module=small, **_FOUR_BITS).to(device)
        small.bias = layer.bias
        # On some CPUs bitsandbytes repacks the weight at the first evaluation, into a form that has no backward.
        small.support_avx512bf16_for_cpu = False
        model.set_submodule(name, small)
    model.is_loaded_in_4bit = True  # peft picks its layers by this.


def as_quantized(layer: Any) -> torch.Tensor:
    """The weight that `quantize` makes a layer compute with."""
    import bitsandbytes.functional as bnb

    transposed = not isinstance(layer, nn.Linear)
    weight = layer.weight.data.t() if transposed else layer.weight.data
    rounded = bnb.dequantize_4bit(*bnb.quantize_4bit(weight.contiguous(), **_FOUR_BITS)).view(weight.shape)
    return rounded.t() if transposed else rounded
