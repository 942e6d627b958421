"""Gives a model an adapter, through peft."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...config import Config
from ...errors import UserError, one_line
from ..families.wrappers import freeze_towers, tower_modules
from .adapter_weights import load_adapter_weights, read_lora_config
from .settings import given_lora_config, new_lora_config, refuse_other_targets, token_rows
from .targets import choose_targets


def add_adapter(model: Any, config: Config, tokens: Sequence[int], stock_targets: bool = False) -> Any:
    """Freeze `model` and give it a fresh adapter in fp32.

    The rows of `tokens` train too, in each table of tokens. `stock_targets` is as in `new_lora_config`.
    """
    from peft import get_peft_model
    from peft.tuners.lora import LoraLayer, ParamWrapper

    wanted = None
    if config.lora_weight_path:
        settings = given_lora_config(model, config, tokens)
        if config.lora_target_modules or config.lora_target_parameters or config.lora_modules_to_save:
            wanted = choose_targets(model, config)
    else:
        settings = new_lora_config(model, config, tokens, stock_targets)
    settings.revision = config.model_revision
    # peft refuses dropout in an adapter that has any stacked experts, so there its settings do not record it.
    settings.lora_dropout = 0.0 if settings.target_parameters else config.lora_dropout
    torch.manual_seed(config.seed)
    try:
        adapted = get_peft_model(model, settings)
    except (ValueError, TypeError) as error:
        source = f"the adapter in {config.lora_weight_path}" if config.lora_weight_path else "--lora_target_modules"
        raise UserError(f"peft cannot adapt the layers of {source}: {one_line(error)[:400]}") from None
    if wanted:
        refuse_other_targets(adapted, wanted, config)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    for module in adapted.modules():
        if config.lora_dropout and isinstance(module, LoraLayer) and not isinstance(module, ParamWrapper):
            module.lora_dropout["default"] = nn.Dropout(config.lora_dropout)
        # Under autocast peft would upcast each adapter's input, only to have it cast down into a copy that is kept.
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False
        # peft takes DoRA's first magnitudes in the base's stored dtype, whose rounding would change the model.
        if getattr(module, "lora_magnitude_vector", None) and type(module.base_layer) is nn.Linear:
            module.lora_magnitude_vector["default"].weight.data = module.base_layer.weight.data.float().norm(dim=1)
    freeze_towers(adapted)
    return adapted


def fill_adapter(model: Any, config: Config) -> dict[str, torch.Tensor]:
    """Load the weights of the adapter that the run goes on training, if there is one.

    Returns the tensors that belong to the adapter and do not train: its layers in a wrapper's towers, and a whole
    embedding that it brings.
    """
    loaded: set[nn.Parameter] = set()
    if config.lora_weight_path:
        folder = Path(config.lora_weight_path)
        given, used = read_lora_config(folder), model.active_peft_config
        adds_tokens = token_rows(given) != token_rows(used) or given.modules_to_save != used.modules_to_save
        loaded.update(load_adapter_weights(model, folder, adds_tokens))
    for name, module in tower_modules(model).items():
        if "default" in name.split("."):  # peft keeps what it adds to a layer under the adapter's name.
            loaded.update(module.parameters())
    return {name: each.detach() for name, each in model.named_parameters() if each in loaded and not each.requires_grad}
