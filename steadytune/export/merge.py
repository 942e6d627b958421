"""A base model with an adapter merged in, computed a tensor at a time."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from ..model.loading.fingerprint import BaseModelRef
from ..model.loading.lending import Values
from ..model.lora.experts import stacked_experts
from ..model.lora.four_bit import as_quantized, published_weights, quantized_layers
from ..model.parameters import trains_in_full


def rounded_weights(model: Any, base: BaseModelRef, device: torch.device) -> Values:
    """The weights that --q_lora computed with, if it was on. `device` does the rounding, which is slow on a CPU."""
    if not base.quantized:
        return {}

    def rounded(weight: torch.Tensor, transposed: bool) -> torch.Tensor:
        return as_quantized(weight.data.to(device), transposed).cpu()

    layers = () if published_weights(model) else quantized_layers(model).values()  # Those load as they are rounded.
    values = {layer.weight: partial(rounded, layer.weight, not isinstance(layer, nn.Linear)) for layer in layers}
    stacks = stacked_experts(model).values() if base.quantized_experts else ()
    return values | {stack: partial(rounded, stack, False) for stack in stacks}


class AdaptedModel:
    """A base with a trained adapter. `model` is wrapped in place, which renames its parts; its weights do not change.

    `rounded` replaces base weights by their values in training, since those are what the adapter has corrected.
    """

    def __init__(self, model: Any, adapter: Any, weights: Mapping[str, torch.Tensor], rounded: Values) -> None:
        from peft import get_peft_model
        from peft.tuners.tuners_utils import BaseTunerLayer

        self.rounded = rounded
        # A parameter is known here by its module and its name in that module. The parameter object would not do: a
        # tied head shares it with the embedding, and the adapter may change one and not the other.
        self._places: dict[str, tuple[nn.Module, str]] = {}
        for name, _ in model.named_parameters(remove_duplicate=False):
            path, _, attribute = name.rpartition(".")
            self._places[name] = (model.get_submodule(path), attribute)

        self.peft_model = get_peft_model(model, copy.deepcopy(adapter))
        for name, value in weights.items():
            self.peft_model.get_parameter(name).data = value

        self._layers: dict[tuple[nn.Module, str], list[Any]] = defaultdict(list)
        self._trained_copies: dict[nn.Module, nn.Module] = {}
        for module in self.peft_model.modules():
            if isinstance(module, BaseTunerLayer):
                self._layers[module.get_base_layer(), getattr(module, "parameter_name", "weight")].append(module)
            elif trains_in_full(module):
                copies = module.modules_to_save["default"].modules()
                self._trained_copies |= dict(zip(module.original_module.modules(), copies, strict=True))

    def merged(self, name: str) -> torch.Tensor:
        """The value of the base's parameter `name` with the adapter in it."""
        module, attribute = self._places[name]
        module = self._trained_copies.get(module, module)
        parameter, layers = getattr(module, attribute), self._layers[module, attribute]
        stored = parameter.data
        value = self.rounded[parameter]() if parameter in self.rounded else stored
        if not layers:
            return value
        # peft merges in place, so it is lent a copy.
        parameter.data = value.to(torch.float32, copy=True)
        for layer in layers:
            layer.merge()
            layer.merged_adapters.clear()
        value, parameter.data = parameter.data, stored
        return value
