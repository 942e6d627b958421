"""How a base's files hold its tensors: under which names, and which ones the model has no place for."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict

from ...standalone.resize import with_more_rows
from ..parameters import tied_names


class FourBitWeight(NamedTuple):
    packed: torch.Tensor
    state: Any  # bitsandbytes' QuantState.


@dataclass(frozen=True)
class StoredLayout:
    # The model's name for each stored tensor that it takes as it is. Those that transformers joins or splits, such as
    # a layer's experts, are not listed.
    used: dict[str, str] = field(default_factory=dict)
    # A head for multi-token prediction, for one: training leaves it out, and a server may load it.
    unused: dict[str, torch.Tensor] = field(default_factory=dict)
    vocabulary: int = 0
    four_bit: dict[str, FourBitWeight] = field(default_factory=dict)  # By layer, for a bitsandbytes base.

    @property
    def names(self) -> dict[str, str]:
        """Return the model's name for each stored tensor, where an unused tensor keeps its own."""
        return self.used | {name: name for name in self.unused}

    def unused_for(self, vocabulary: int) -> dict[str, torch.Tensor]:
        """Return the unused tensors, with those that have a row for each token grown to `vocabulary` rows."""
        tensors = dict(self.unused)
        for name, tensor in self.unused.items():
            if vocabulary > self.vocabulary and tensor.shape[:1] == (self.vocabulary,):
                tensors[name] = with_more_rows(tensor, vocabulary)
        return tensors


def stored_tensors(paths: Iterable[Path]) -> dict[str, torch.Tensor]:
    """Return the tensors in these weight files by name, memory-mapped and not read."""
    return {name: tensor for path in paths for name, tensor in load_state_dict(str(path)).items()}


def stored_layout(model: Any, stored: Mapping[str, torch.Tensor]) -> StoredLayout:
    """Sort the stored tensors into used and unused. `from_pretrained`'s report omits those that it expects to drop."""
    state_dict, tied = model.state_dict(), tied_names(model)
    layout = StoredLayout(vocabulary=len(model.get_input_embeddings().weight))
    for name, target, converted in map_stored_names(model, stored, state_dict):
        if target not in state_dict:
            layout.unused[name] = stored[name]
        elif not converted:
            layout.used[name] = tied.get(target, target)
    return layout


def map_stored_names(
    model: Any, names: Iterable[str], state_dict: Mapping[str, Any]
) -> Iterator[tuple[str, str, bool]]:
    """Map stored tensor names to the keys of `state_dict`, as `from_pretrained` does.

    Yields each name, the one that it leads to, and whether the tensor is joined with others or split on the way.
    """
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    for name in names:
        target, converted = rename_source_key(name, renamings, converters, model.base_model_prefix, state_dict)
        if target not in state_dict and name in state_dict:
            target, converted = name, None
        yield name, target, bool(converted)


def has_converters(model: Any) -> bool:
    """Return whether transformers may join or split any of the model's tensors as it loads them."""
    return any(isinstance(each, WeightConverter) for each in get_model_conversion_mapping(model))
