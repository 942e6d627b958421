"""Writes an export's weights, one tensor at a time: as a model's shards, as peft's files, or merged into the base."""

import copy
import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import nn
from transformers.core_model_loading import revert_weight_conversion

from ..checkpoint import files
from ..errors import RunError
from ..file_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, SHARD_PATTERN, WEIGHTS, index_name
from ..model.architecture import meta_model
from ..model.families.wrappers import is_renamed_by_causal_loader
from ..model.loading.fingerprint import BaseModelRef
from ..model.lora.adapter_weights import BASE_FLAGS
from ..model.lora.experts import stacked_experts
from ..model.lora.four_bit import nf4_round_trip, prequantized_weights, quantized_layers
from ..model.lora.targets import is_named
from ..model.parameters import DTYPES, trains_in_full
from ..state import is_finite
from .check_batch import Overrides

Weights = Callable[[str], torch.Tensor]  # Gives a parameter's value from its name.
Tensors = Mapping[str, torch.Tensor]
Group = tuple[str, ...]  # The names of tensors that are converted to their stored form together.

_SHARD_BYTES = 5 * 10**9

# Written even at their defaults, for the servers that read adapter_config.json without peft.
_BASIC_ADAPTER_SETTINGS = """peft_type task_type base_model_name_or_path inference_mode r lora_alpha lora_dropout
    target_modules modules_to_save bias fan_in_fan_out""".split()  # noqa: SIM905


def export_dtype(name: str) -> torch.dtype | None:
    """Return the dtype that a value of --export_dtype names, or None for auto."""
    return None if name == "auto" else DTYPES.get(name) or getattr(torch, name)


def adapter_dtype(asked: torch.dtype | None, merged: bool) -> torch.dtype:
    """Return the dtype of an exported adapter. Beside a merged model it stays in fp32, as the exact copy."""
    return torch.float32 if merged or asked is None else asked


def loses_precision(stored: torch.dtype, computed: torch.dtype) -> bool:
    """Return whether weights that were computed with in one dtype lose digits when stored in another."""
    return torch.finfo(stored).eps > torch.finfo(computed).eps


class ModelTensors(NamedTuple):
    """The tensors of a whole model, whose parameters are read one at a time."""

    model: Any  # Tells how transformers stores the tensors that `stored_names` lacks. It need hold no weights.
    shapes: Mapping[str, tuple[int, ...]]  # Of the parameters that `weights` gives.
    weights: Weights
    constants: Tensors
    stored_names: Mapping[str, str]  # As `StoredLayout.names`.


def write_weights(folder: Path, source: ModelTensors, dtype: torch.dtype) -> None:
    """Write a model's weight files to `folder`: its weights rounded to `dtype`, and its constants as they are."""
    model, shapes, weights, constants, stored_names = source
    meta_tensors = {name: torch.empty(shape, dtype=dtype, device="meta") for name, shape in shapes.items()}
    meta_tensors |= {name: value.to("meta") for name, value in constants.items()}
    stored_as = defaultdict(list)  # A tied weight may be stored under each of its names.
    for stored, name in stored_names.items():
        stored_as[name].append(stored)

    def to_stored_format(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Rename, split or join the model's tensors into those that its files hold."""
        named = {stored: tensor for name, tensor in tensors.items() for stored in stored_as[name]}
        return named or revert_weight_conversion(model, tensors)

    groups: list[Group] = [(name,) for name in meta_tensors if stored_as[name]]
    groups += _conversion_groups(model, {name: meta for name, meta in meta_tensors.items() if not stored_as[name]})
    entries, group_of = {}, {}
    for group in groups:
        for entry in files.header_entries(to_stored_format({name: meta_tensors[name] for name in group})):
            entries[entry.name], group_of[entry.name] = entry, group

    def load_tensor(name: str) -> torch.Tensor:
        return constants[name] if name in constants else require_finite(name, weights(name).to(dtype))

    @lru_cache(maxsize=1)  # One parameter may be stored as many tensors, as a layer's experts are.
    def load_group(group: Group) -> dict[str, torch.Tensor]:
        return to_stored_format({name: load_tensor(name) for name in group})

    split = split_state_dict_into_shards_factory(
        entries,
        get_storage_size=lambda entry: entry.size,
        filename_pattern=SHARD_PATTERN,
        max_shard_size=_SHARD_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        shard = [entries[name] for name in names]
        files.write_tensors(folder / file, shard, (load_group(group_of[name])[name] for name in names), {})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        files.write_json(folder / index_name(WEIGHTS), index)


def _conversion_groups(model: Any, meta_tensors: dict[str, torch.Tensor]) -> list[Group]:
    """Group the names that must be converted together: each alone, or by block if q, k and v are stored as one."""
    with suppress(RuntimeError, ValueError, KeyError):
        alone = [
            files.header_entries(revert_weight_conversion(model, {name: meta})) for name, meta in meta_tensors.items()
        ]
        if set(chain(*alone)) == set(files.header_entries(revert_weight_conversion(model, dict(meta_tensors)))):
            return [(name,) for name in meta_tensors]
    by_block = defaultdict(list)
    for name in meta_tensors:
        by_block[re.sub(r"(\.\d+)\..*", r"\1", name)].append(name)
    return [tuple(names) for names in by_block.values()]


def require_finite(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if not is_finite(tensor):
        raise RunError(f"The export failed: {name} has values that are not finite in {tensor.dtype}.")
    return tensor


def write_adapter_config(folder: Path, lora_config: Any, model_config: Any) -> None:
    """Write adapter_config.json without the settings at their defaults, as peft before 0.14 refuses unknown names."""
    if is_renamed_by_causal_loader(model_config):
        lora_config = _with_full_target_names(lora_config, meta_model(model_config, trust_remote_code=False))
    lora_config.save_pretrained(str(folder))
    path, defaults = folder / ADAPTER_CONFIG, type(lora_config)().to_dict()
    kept = {
        name: value
        for name, value in files.read_json(path).items()
        if name in _BASIC_ADAPTER_SETTINGS or (name != "peft_version" and value != defaults.get(name))
    }
    files.write_json(path, kept)


def _with_full_target_names(lora_config: Any, model: Any) -> Any:
    """Return a copy of `lora_config` that names each target by its full path in the image-text model.

    By an ending such as q_proj, AutoPeftModelForCausalLM would adapt the language part alone, find none of its tensors
    in the file, and only warn. By full names it finds no target, and raises. The tensors keep the wrapper's names,
    since vLLM maps those and no others.
    """
    from peft.tuners.tuners_utils import check_target_module_exists

    full = copy.copy(lora_config)
    full.target_modules = [name for name, _ in model.named_modules() if check_target_module_exists(lora_config, name)]
    parameters = [name for name, _ in model.named_parameters() if is_named(name, lora_config.target_parameters or ())]
    full.target_parameters = parameters or None
    full.layers_to_transform = full.layers_pattern = full.exclude_modules = None
    return full


def write_adapter_weights(folder: Path, model: Any, weights: Tensors, dtype: torch.dtype, base: BaseModelRef) -> None:
    """Write `weights`, which have the parameter names of the peft `model`, to adapter_model.safetensors in `dtype`."""
    from peft import get_peft_model_state_dict

    tensors = get_peft_model_state_dict(model, state_dict=dict(weights), save_embedding_layers=False)
    # Weights of the base itself, which the adapter replaces. peft loads them under the names that they have here.
    tensors |= {name: value for name, value in weights.items() if ".default" not in name}
    tensors = {name: require_finite(name, value.to(dtype)) for name, value in tensors.items()}
    base_flags = {"q_lora": base.quantized, "quantize_moe_experts": base.quantized_experts}
    metadata = {BASE_FLAGS: json.dumps(base_flags)}
    files.write_tensors(folder / ADAPTER_WEIGHTS, files.header_entries(tensors), iter(tensors.values()), metadata)


def qlora_overrides(model: Any, base: BaseModelRef, device: torch.device) -> Overrides:
    """Return overrides that round the base's weights to 4 bits as --q_lora did, or none if it was off."""
    if not base.quantized:
        return {}
    layers = () if prequantized_weights(model) else quantized_layers(model).values()  # Those load already rounded.
    stacks = stacked_experts(model).values() if base.quantized_experts else ()
    transposed = {layer.weight: not isinstance(layer, nn.Linear) for layer in layers} | dict.fromkeys(stacks, False)
    return {weight: partial(nf4_round_trip, weight, device, transposed[weight]) for weight in transposed}


class AdaptedModel:
    """A base with a trained adapter. `model` is wrapped in place, which renames its parts; its weights do not change.

    `overrides` replace base weights by their values in training, since those are what the adapter has corrected.
    """

    def __init__(self, model: Any, lora_config: Any, weights: Tensors, overrides: Overrides) -> None:
        from peft import get_peft_model
        from peft.tuners.tuners_utils import BaseTunerLayer

        self.overrides = overrides
        # A parameter is known here by its module and its name in that module. The parameter object would not do: a
        # tied head shares it with the embedding, and the adapter may change one and not the other.
        self._owners: dict[str, tuple[nn.Module, str]] = {}
        for name, _ in model.named_parameters(remove_duplicate=False):
            path, _, attribute = name.rpartition(".")
            self._owners[name] = (model.get_submodule(path), attribute)

        self.peft_model = get_peft_model(model, copy.deepcopy(lora_config))
        for name, value in weights.items():
            self.peft_model.get_parameter(name).data = value

        self._lora_layers: dict[tuple[nn.Module, str], list[Any]] = defaultdict(list)
        self._trained_copies: dict[nn.Module, nn.Module] = {}
        for module in self.peft_model.modules():
            if isinstance(module, BaseTunerLayer):
                self._lora_layers[module.get_base_layer(), getattr(module, "parameter_name", "weight")].append(module)
            elif trains_in_full(module):
                copies = module.modules_to_save["default"].modules()
                self._trained_copies |= dict(zip(module.original_module.modules(), copies, strict=True))

    def merged(self, name: str) -> torch.Tensor:
        """Return the value of the base's parameter `name` with the adapter merged in."""
        module, attribute = self._owners[name]
        module = self._trained_copies.get(module, module)
        parameter, layers = getattr(module, attribute), self._lora_layers[module, attribute]
        stored = parameter.data
        value = self.overrides[parameter]() if parameter in self.overrides else stored
        if not layers:
            return value
        # peft merges in place, so it gets a copy.
        parameter.data = value.to(torch.float32, copy=True)
        for layer in layers:
            layer.merge()
            layer.merged_adapters.clear()
        value, parameter.data = parameter.data, stored
        return value
