"""A base model with an adapter merged in, computed a tensor at a time."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..model.lora import as_quantized, linear_layers


def merged_weights(
    model: Any, adapter: Any, weights: Mapping[str, torch.Tensor], quantized: bool
) -> Callable[[str], torch.Tensor]:
    """A function from each parameter name of `model` to its merged value. `model` is wrapped in place.

    With `quantized`, the base is first rounded as it was in training, since that is what the adapter has corrected.
    """
    from peft import get_peft_model
    from peft.tuners.tuners_utils import BaseTunerLayer

    parameters = dict(model.named_parameters())
    rounded = {layer.weight: layer for layer in linear_layers(model).values()} if quantized else {}
    adapted = get_peft_model(model, copy.deepcopy(adapter))
    for name, value in weights.items():
        adapted.get_parameter(name).data = value
    layers = defaultdict(list)
    replaced: dict[torch.Tensor, torch.Tensor] = {}
    for module in adapted.modules():
        if isinstance(module, BaseTunerLayer):
            layers[getattr(module.get_base_layer(), getattr(module, "parameter_name", "weight"))].append(module)
        elif isinstance(getattr(module, "modules_to_save", None), torch.nn.ModuleDict):
            copies = module.modules_to_save["default"].parameters()
            replaced |= dict(zip(module.original_module.parameters(), copies, strict=True))

    def merged(name: str) -> torch.Tensor:
        parameter = replaced.get(parameters[name], parameters[name])
        stored = parameter.data
        if parameter not in layers and parameter not in rounded:
            return stored
        parameter.data = (as_quantized(rounded[parameter]) if parameter in rounded else stored).to(
            torch.float32, copy=True
        )
        for layer in layers[parameter]:
            layer.merge()
        result, parameter.data = parameter.data, stored
        return result

    return merged
