"""The dtypes of an export, and a whole model's safetensors shards, which are written one tensor at a time."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from transformers.core_model_loading import revert_weight_conversion

from ..checkpoint import files
from ..errors import RunError
from ..file_names import SHARD_PATTERN, WEIGHTS, index_name
from ..model.parameters import DTYPES
from ..state import is_finite

Weights = Callable[[str], torch.Tensor]  # Gives a parameter's value from its name.
Tensors = Mapping[str, torch.Tensor]
Group = tuple[str, ...]  # The names of tensors that are converted to their stored form together.

_SHARD_BYTES = 5 * 10**9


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
