"""Writes weight files that stock transformers loads, holding one tensor at a time.

adapter_config.json, written so that every loader applies the adapter or refuses it.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from transformers.core_model_loading import revert_weight_conversion

from ..checkpoint import files
from ..errors import RunError
from ..file_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, SHARD_PATTERN, WEIGHTS, index_of
from ..model.architecture import skeleton
from ..model.families.wrappers import is_renamed_by_causal_loader
from ..model.lora.targets import is_named
from ..state import is_finite

Weights = Callable[[str], torch.Tensor]
Shapes = Mapping[str, tuple[int, ...]]
Group = tuple[str, ...]  # The names of tensors that are converted to their stored form together.

_SHARD_BYTES = 5 * 10**9


def write_weights(
    folder: Path,
    model: Any,
    dtype: torch.dtype,
    shapes: Shapes,
    weights: Weights,
    constants: Mapping[str, torch.Tensor],
    stored_names: Mapping[str, str],
) -> None:
    """`weights` are rounded to `dtype`, and `constants` stay as they are.

    `stored_names` are as in `StoredLayout`. For the other tensors, `model` is asked how transformers stores them.
    """
    blanks = {name: torch.empty(shape, dtype=dtype, device="meta") for name, shape in shapes.items()}
    blanks |= {name: value.to("meta") for name, value in constants.items()}
    places = defaultdict(list)  # A tied weight may be stored under each of its names.
    for stored, name in stored_names.items():
        places[name].append(stored)

    def as_stored(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        named = {stored: tensor for name, tensor in tensors.items() for stored in places[name]}
        return named or revert_weight_conversion(model, tensors)

    groups: list[Group] = [(name,) for name in blanks if places[name]]
    groups += _converted_together(model, {name: blank for name, blank in blanks.items() if not places[name]})
    entries, origins = {}, {}
    for group in groups:
        for entry in files.entries_of(as_stored({name: blanks[name] for name in group})):
            entries[entry.name], origins[entry.name] = entry, group

    def value(name: str) -> torch.Tensor:
        return constants[name] if name in constants else _finite(name, weights(name).to(dtype))

    @lru_cache(maxsize=1)  # One parameter may be stored as many tensors, as a layer's experts are.
    def stored_tensors(group: Group) -> dict[str, torch.Tensor]:
        return as_stored({name: value(name) for name in group})

    split = split_state_dict_into_shards_factory(
        entries,
        get_storage_size=lambda entry: entry.size,
        filename_pattern=SHARD_PATTERN,
        max_shard_size=_SHARD_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        shard = [entries[name] for name in names]
        files.write_tensors(folder / file, shard, (stored_tensors(origins[name])[name] for name in names), {})
    if split.is_sharded:
        files.write_json(
            folder / index_of(WEIGHTS), {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        )


def write_adapter_weights(
    folder: Path, tensors: Mapping[str, torch.Tensor], dtype: torch.dtype, metadata: Mapping[str, str]
) -> None:
    checked = {name: _finite(name, value.to(dtype)) for name, value in tensors.items()}
    files.write_tensors(folder / ADAPTER_WEIGHTS, files.entries_of(checked), iter(checked.values()), metadata)


def _converted_together(model: Any, blanks: dict[str, torch.Tensor]) -> list[Group]:
    """Each parameter alone, or those of each block where several make one stored tensor, as q, k and v may."""
    with suppress(RuntimeError, ValueError, KeyError):
        each = [files.entries_of(revert_weight_conversion(model, {name: blank})) for name, blank in blanks.items()]
        if set(chain(*each)) == set(files.entries_of(revert_weight_conversion(model, dict(blanks)))):
            return [(name,) for name in blanks]
    by_block = defaultdict(list)
    for name in blanks:
        by_block[re.sub(r"(\.\d+)\..*", r"\1", name)].append(name)
    return [tuple(names) for names in by_block.values()]


def _finite(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if not is_finite(tensor):
        raise RunError(f"The export failed: {name} has values that are not finite in {tensor.dtype}.")
    return tensor


# Written even at their defaults, for the servers that read adapter_config.json without peft.
_BASIC_ADAPTER_SETTINGS = """peft_type task_type base_model_name_or_path inference_mode r lora_alpha lora_dropout
    target_modules modules_to_save bias fan_in_fan_out""".split()  # noqa: SIM905


def write_adapter_config(folder: Path, settings: Any, model_config: Any) -> None:
    """Leave out the settings that are at their defaults: peft before 0.14 refuses any name that it does not know."""
    if is_renamed_by_causal_loader(model_config):
        settings = _with_whole_names(settings, skeleton(model_config, trust_remote_code=False))
    settings.save_pretrained(str(folder))
    path, defaults = folder / ADAPTER_CONFIG, type(settings)().to_dict()
    kept = {
        name: value
        for name, value in files.read_json(path).items()
        if name in _BASIC_ADAPTER_SETTINGS or (name != "peft_version" and value != defaults.get(name))
    }
    files.write_json(path, kept)


def _with_whole_names(settings: Any, model: Any) -> Any:
    """Name each target by its whole path in the wrapper.

    By an ending such as q_proj, AutoPeftModelForCausalLM would adapt the language part alone, find none of its tensors
    in the file, and only warn. By whole names it finds no target, and raises. The tensors keep the wrapper's names,
    since vLLM maps those and no others.
    """
    from peft.tuners.tuners_utils import check_target_module_exists

    whole = copy.copy(settings)
    whole.target_modules = [name for name, _ in model.named_modules() if check_target_module_exists(settings, name)]
    parameters = [name for name, _ in model.named_parameters() if is_named(name, settings.target_parameters or ())]
    whole.target_parameters = parameters or None
    whole.layers_to_transform = whole.layers_pattern = whole.exclude_modules = None
    return whole


def is_held_in_base_dtype(settings: Any) -> bool:
    """Whether peft computes with some of the adapter in the base's dtype, and not beside it in fp32."""
    in_place = (settings.target_parameters, settings.modules_to_save, settings.trainable_token_indices)
    return any(in_place) or settings.bias != "none"
