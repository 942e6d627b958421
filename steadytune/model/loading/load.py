"""Loads a base's weights, and notes how its files hold them so that an export can do the same.

In their stored dtype, on the CPU, transformers leaves tensors mapped from the files, unless it stacks or dequantizes
them. Each engine then copies only what its rank owns.
"""

import copy
import pickle
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, GenerationConfig, PretrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from ...errors import UserError, one_line
from ...standalone.resize import with_more_rows
from ..families import conversions
from ..families.wrappers import auto_class
from ..parameters import tied_names
from . import quantized
from .fetch import stored_tensors

_UNREADABLE = (OSError, ValueError, KeyError, RuntimeError, SafetensorError, pickle.UnpicklingError)


@dataclass(frozen=True)
class StoredLayout:
    # The model's name for each stored tensor that it takes as it is. Those that transformers joins or splits, such as
    # a layer's experts, are not listed.
    used: dict[str, str] = field(default_factory=dict)
    # A head for multi-token prediction, for one: training leaves it out, and a server may load it.
    unused: dict[str, torch.Tensor] = field(default_factory=dict)
    vocabulary: int = 0
    four_bit: dict[str, quantized.FourBitWeight] = field(default_factory=dict)  # By layer, for a 4-bit base.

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


def load_model(
    name: str, model_config: Any, cache_dir: str | None, trust_remote_code: bool, revision: str | None = None
) -> Any:
    """Load a base on the CPU, dequantized, with a `stored_layout` attribute that says how its files hold it."""
    model_config = copy.deepcopy(model_config)
    quantization = quantized.published_quantization(name, cache_dir, revision)
    options = {"config": model_config, "dtype": "auto", "output_loading_info": True, "ignore_mismatched_sizes": True}
    # transformers would swap in kernels from the Hub, unchecked, at each change between training and evaluation.
    options["use_kernels"] = False
    hub_options = {"cache_dir": cache_dir, "revision": revision}
    try:
        stored = stored_tensors(name, cache_dir, revision)
        if quantization:
            options |= quantized.loading_options(quantization, model_config, stored)
        model_config.dtype = None  # With it, dtype="auto" would believe the configuration and not the files.
        if conversion := conversions.for_weights(stored, model_config):
            stored = conversion.convert_weights(stored, model_config)
            model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(model_config)]
            model, report = model_class.from_pretrained(None, state_dict=dict(stored), **options)
            with suppress(OSError):
                model.generation_config = GenerationConfig.from_pretrained(name, **hub_options)
        else:
            with quantized.declared_fp8_blocks(quantization):
                model, report = auto_class(model_config).from_pretrained(
                    name, trust_remote_code=trust_remote_code, weights_only=True, **hub_options, **options
                )
    except _UNREADABLE as error:
        raise UserError(f"Cannot load the weights of {name}: {one_line(error)}") from None
    # transformers fills in such tensors at random, and goes on.
    if missing := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
        raise UserError(
            f"The weights of {name} do not fit its configuration: {len(missing)} tensors are missing or have another "
            f"shape, such as {missing[0]}."
        )
    four_bit = quantized.dequantize_four_bit(model) if quantized.is_four_bit(quantization) else {}
    # A wrapper's language part, loaded alone, exports as a model of its own.
    layout = stored_layout(model, stored) if model.config.model_type == model_config.model_type else StoredLayout()
    unused = quantized.dequantize_unused(layout.unused, quantization, model.dtype) if quantization else layout.unused
    model.stored_layout = replace(layout, unused=unused, four_bit=four_bit)
    return model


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


def stored_dtype(name: str, cache_dir: str | None, revision: str | None) -> torch.dtype | None:
    """Return the dtype of the model's weights, or None if it cannot be told. No weights are read or downloaded.

    The files decide where they are at hand, as they do in `load_model`, and otherwise the configuration does.
    """
    with suppress(*_UNREADABLE):  # Loading the model explains what is wrong with its files.
        stored = stored_tensors(name, cache_dir, revision, download=False).values()
        if unquantized := [each for each in stored if each.is_floating_point() and each.element_size() > 1]:
            return max(unquantized, key=torch.Tensor.numel).dtype
    with suppress(*_UNREADABLE):
        settings, _ = PretrainedConfig.get_config_dict(name, cache_dir=cache_dir, revision=revision)
        for part in (settings, settings.get("text_config") or {}):
            if dtype_name := part.get("dtype") or part.get("torch_dtype"):
                return getattr(torch, dtype_name, None)
    return None


def compute_buffers_in_fp32(model: Any, trust_remote_code: bool) -> None:
    """Recompute in fp32 the 16-bit buffers that no file holds, in a model that has no adapter yet.

    transformers computes them in the weights' dtype, and a cast cannot undo that rounding: Gemma's embedding scale of
    39.19 would stay 39.25.
    """
    rounded = {
        name: buffer
        for name, buffer in model.named_non_persistent_buffers(remove_duplicate=False)
        if buffer.dtype in (torch.bfloat16, torch.float16)
    }
    if not rounded:
        return
    config = copy.deepcopy(model.config)
    with init_empty_weights(include_buffers=False):
        exact = auto_class(config).from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code)
    for name, buffer in rounded.items():
        buffer.data = exact.get_buffer(name)


def constants(model: Any) -> dict[str, torch.Tensor]:
    """Return the tensors of a full export that do not train: saved buffers, frozen parameters and unused tensors."""
    frozen = {
        name: value.detach() for name, value in model.state_dict(keep_vars=True).items() if not value.requires_grad
    }
    return frozen | model.stored_layout.unused_for(len(model.get_input_embeddings().weight))
