"""Translate the tensor names in a file to those of `model.named_parameters()`."""

import copy
import math
import re
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from ...model.parameters import tied_names
from ...standalone.reshard import Unreadable
from .tensors import LazyTensor

_WRAPPERS = re.compile(r"^module\.|_orig_mod\.|_fsdp_wrapped_module\.|_checkpoint_wrapped_module\.")
# What peft's files leave out of a parameter's name, and what a layer's name lacks where no token rows train.
_LEFT_OUT = (
    re.compile(r"\.default(?=\.|$)"),  # The adapter's name.
    re.compile(r"\.modules_to_save\.default"),
    re.compile(r"(?<=\.lora_magnitude_vector)\.default\.weight"),  # DoRA.
    re.compile(r"\.token_adapter\.base_layer"),
)
_SAMPLE = 4096


class NameTranslator:
    """transformers 5 renames and fuses some tensors as it loads them, and undoes that in `save_pretrained`.

    Model files, and everything that transformers 4 wrote, have the one kind of name; today's optimizer files have the
    other. Both are accepted, in any file.
    """

    def __init__(self, model: Any) -> None:
        """Collect the names that the model's parameters may have in a file, and transformers' conversions for them."""
        self._aliases = {name: name for name, _ in model.named_parameters()} | tied_names(model)
        self._model = model
        transforms = []
        if hasattr(model, "peft_config"):
            self._aliases |= {part.sub("", name): first for part in _LEFT_OUT for name, first in self._aliases.items()}
        else:
            transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        # Slices of one tensor are read one after another, so keeping the last fused tensor is enough.
        self._fuse_cached = lru_cache(maxsize=1)(_Fusion.run)

    def translate(self, tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """Return `tensors` under the model's parameter names, fused as it holds them. Unknown names are kept."""
        translated: dict[str, LazyTensor] = {}
        fusions: dict[str, _Fusion] = {}
        for key, saved in tensors.items():
            key = name = _WRAPPERS.sub("", key)
            pattern = None
            if key not in self._aliases:
                name, pattern = rename_source_key(key, self._renamings, self._converters)
            if name not in self._aliases:
                translated[key] = saved
            elif pattern is not None:
                if name not in fusions:
                    converter = next(each for each in self._converters if pattern in each.source_patterns)
                    fusions[name] = _Fusion(self._model, converter, name)
                fusions[name].sources[key] = (pattern, saved)
            elif (first := translated.setdefault(self._aliases[name], saved)) is not saved and _differ(first, saved):
                raise Unreadable(f"it has its own {name}, which this model ties to {self._aliases[name]}")
        for fusion in fusions.values():
            for name, fused in fusion.run(shapes_only=True).items():
                translated[name] = LazyTensor(tuple(fused.shape), partial(self._read_fused, fusion, name))
        return translated

    def _read_fused(self, fusion: "_Fusion", name: str, start: int, stop: int) -> torch.Tensor:
        """Return elements `start` to `stop` of the flattened parameter `name`, which `fusion` makes."""
        return self._fuse_cached(fusion)[name].reshape(-1)[start:stop]


class _Fusion:
    """Saved tensors that are one parameter in memory, such as a layer's experts."""

    def __init__(self, model: Any, converter: Any, name: str) -> None:
        self._model, self._converter, self._name = model, converter, name
        self.sources: dict[str, tuple[str, LazyTensor]] = {}

    def run(self, shapes_only: bool = False) -> dict[str, torch.Tensor]:
        """Fuse the source tensors, and return the results by name. `shapes_only` does it on the meta device."""
        converter = copy.deepcopy(self._converter)  # It collects its inputs in itself.
        for key in sorted(self.sources, key=dot_natural_key):
            pattern, saved = self.sources[key]
            tensor = torch.empty(saved.shape, device="meta") if shapes_only else saved.read(0, math.prod(saved.shape))
            converter.add_tensor(self._name, key, pattern, tensor.view(saved.shape))
        try:
            results = converter.convert(self._name, model=self._model, config=self._model.config)
        except (RuntimeError, ValueError) as error:
            raise Unreadable(f"its tensors do not add up to {self._name} ({error})") from error
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


def _differ(one: LazyTensor, other: LazyTensor) -> bool:
    """Return whether two tensors differ in shape or in their first elements."""
    stop = min(math.prod(one.shape), _SAMPLE)
    return one.shape != other.shape or not torch.equal(one.read(0, stop), other.read(0, stop))
