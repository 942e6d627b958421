"""Writes weight files that stock transformers loads, holding one tensor at a time."""

import json
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import safe_open
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import cached_file

from ..checkpoint import files
from ..errors import RunError
from ..model.assets import Sources

Weights = Callable[[str], torch.Tensor]
Shapes = Mapping[str, tuple[int, ...]]

_SHARD_BYTES = 5 * 10**9
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def write_weights(
    folder: Path,
    model: Any,
    dtype: torch.dtype,
    shapes: Shapes,
    weights: Weights,
    constants: Mapping[str, torch.Tensor],
) -> None:
    """`weights` are rounded to `dtype`, and `constants` stay as they are.

    `model` is asked only how transformers names its tensors in files.
    """
    blanks = {name: torch.empty(shape, dtype=dtype, device="meta") for name, shape in shapes.items()}
    blanks |= {name: value.to("meta") for name, value in constants.items()}
    as_stored = _storing(model, blanks)
    entries, origins = {}, {}
    for name, blank in blanks.items():
        for entry in _entries(as_stored(name, blank)):
            entries[entry.name], origins[entry.name] = entry, name

    @lru_cache(maxsize=1)  # One parameter may be stored as many tensors, as a layer's experts are.
    def stored_tensors(name: str) -> dict[str, torch.Tensor]:
        return as_stored(name, constants[name] if name in constants else _finite(name, weights(name).to(dtype)))

    split = split_state_dict_into_shards_factory(
        entries,
        get_storage_size=lambda entry: entry.size,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_SHARD_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        shard = [entries[name] for name in names]
        files.write_tensors(folder / file, shard, (stored_tensors(origins[name])[name] for name in names), {})
        check_file(folder / file, shard)
    if split.is_sharded:
        files.write_json(folder / _INDEX, {"metadata": split.metadata, "weight_map": split.tensor_to_filename})


def write_adapter_weights(folder: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    path = folder / "adapter_model.safetensors"
    entries = [files.Entry(name, torch.float32, tuple(value.shape)) for name, value in tensors.items()]
    files.write_tensors(path, entries, (_finite(name, value) for name, value in tensors.items()), {})
    check_file(path, entries)


def _storing(model: Any, blanks: dict[str, torch.Tensor]) -> Callable[[str, torch.Tensor], dict[str, torch.Tensor]]:
    """A function from a parameter to the tensors, by name, that the base's files would hold it as."""

    def converted(name: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
        return revert_weight_conversion(model, {name: tensor})

    try:
        one_by_one = {entry for name, blank in blanks.items() for entry in _entries(converted(name, blank))}
        if one_by_one == set(_entries(revert_weight_conversion(model, dict(blanks)))):
            return converted
    except (RuntimeError, ValueError, KeyError):
        pass
    # Several parameters make one stored tensor. transformers loads them under their own names too.
    return lambda name, tensor: {name: tensor}


def _entries(tensors: Mapping[str, torch.Tensor]) -> list[files.Entry]:
    return [files.Entry(name, value.dtype, tuple(value.shape)) for name, value in tensors.items()]


def _finite(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if not torch.stack(tensor.aminmax()).isfinite().all():
        raise RunError(f"The export failed: {name} has values that are not finite in {tensor.dtype}.")
    return tensor


def check_file(path: Path, entries: list[files.Entry]) -> None:
    with safe_open(path, "pt") as file:
        found = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    for name, _, shape in entries:
        if name not in found:
            raise RunError(f"The export failed its check: {name} is missing in {path.name}.")
        if 0 in found[name]:
            raise RunError(f"The export failed its check: {name} is empty in {path.name}.")
        if found[name] != shape:
            raise RunError(f"The export failed its check: {name} is misshapen in {path.name}.")


def skipped_tensors(model: Any, base: Sources) -> dict[str, torch.Tensor]:
    """The parts of the base that transformers leaves out on purpose and a server may load, if the base can be found.

    Qwen3.5's head for multi-token prediction, `mtp.*`, is one.
    """
    # A part of the model has a name of its own at the top. Patterns without ^ stand for buffers of old releases.
    patterns = [each for each in model._keys_to_ignore_on_load_unexpected or () if re.match(r"\^\w+\\?\.\*?$", each)]
    if not patterns:
        return {}

    def find(name: str) -> Any:
        options = {"revision": base.revision, "cache_dir": base.cache_dir, "local_files_only": True}
        try:
            return cached_file(base.model, name, **options)
        except OSError:
            return None

    shards = set(json.loads(Path(index).read_bytes())["weight_map"].values()) if (index := find(_INDEX)) else {_SINGLE}
    tensors = {}
    for path in filter(None, map(find, sorted(shards))):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                if any(re.match(pattern, name) for pattern in patterns):
                    tensors[name] = file.get_tensor(name)
    return tensors
