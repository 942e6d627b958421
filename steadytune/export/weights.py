"""Writes models that stock transformers and peft load, holding one tensor at a time."""

import copy
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.core_model_loading import revert_weight_conversion

from ..checkpoint import files
from ..checkpoint.destination import Destination
from ..errors import RunError
from ..model.assets import ModelAssets
from ..model.base_model import BaseModelRef
from .merge import merged_weights

Weights = Callable[[str], torch.Tensor]

_SHARD_BYTES = 5 * 10**9


def write_model(
    folder: Destination,
    assets: ModelAssets,
    model: Any,
    shapes: Mapping[str, tuple[int, ...]],
    weights: Weights,
    constants: Mapping[str, torch.Tensor],
) -> None:
    """`model` is asked only how transformers names its tensors in files."""
    blanks = {name: torch.empty(shape, dtype=assets.config.dtype, device="meta") for name, shape in shapes.items()}
    blanks |= {name: value.to("meta") for name, value in constants.items()}

    def stored(name: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
        return revert_weight_conversion(model, {name: tensor})

    def entries(tensors: Mapping[str, torch.Tensor]) -> list[files.Entry]:
        return [files.Entry(key, value.dtype, tuple(value.shape)) for key, value in tensors.items()]

    try:
        listed = [entry for name, blank in blanks.items() for entry in entries(stored(name, blank))]
        converts = set(listed) == set(entries(revert_weight_conversion(model, dict(blanks))))
    except (RuntimeError, ValueError, KeyError):
        converts = False
    if not converts:  # Several parameters make one stored tensor. transformers loads them under their own names too.
        listed = entries(blanks)

    def tensors() -> Iterator[torch.Tensor]:
        for name, blank in blanks.items():
            tensor = constants[name] if name in constants else _finite(name, weights(name).to(blank.dtype))
            yield from stored(name, tensor).values() if converts else [tensor]

    with folder.publishing() as draft:
        assets.write(draft)
        _write_shards(draft, listed, tensors())


def _finite(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if not torch.stack(tensor.aminmax()).isfinite().all():
        raise RunError(f"The export failed: {name} has values that are not finite in {tensor.dtype}.")
    return tensor


def _write_shards(folder: Path, entries: list[files.Entry], tensors: Iterator[torch.Tensor]) -> None:
    shards: list[list[files.Entry]] = [[]]
    size = 0
    for entry in entries:
        if shards[-1] and size + entry.size > _SHARD_BYTES:
            shards.append([])
            size = 0
        shards[-1].append(entry)
        size += entry.size
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = "model.safetensors" if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        _write_checked(folder / name, shard, tensors)
        places |= {entry.name: name for entry in shard}
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(entry.size for entry in entries)}, "weight_map": places}
        files.write_json(folder / "model.safetensors.index.json", index)


def _write_checked(path: Path, entries: list[files.Entry], tensors: Iterator[torch.Tensor]) -> None:
    files.write_tensors(path, entries, tensors, {})
    check_file(path, entries)


def check_file(path: Path, entries: list[files.Entry]) -> None:
    with safe_open(path, "pt") as file:
        found = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    for name, _, shape in entries:
        if found.get(name) != shape or 0 in shape:
            state = "missing" if name not in found else "empty" if 0 in found[name] else "misshapen"
            raise RunError(f"The export failed its check: {name} is {state} in {path.name}.")


def write_adapter(
    folder: Destination, assets: ModelAssets, base: BaseModelRef, model: Any, weights: Mapping[str, torch.Tensor]
) -> None:
    """`model` is a peft model, and `weights` are its trained parameters."""
    from peft import get_peft_model_state_dict

    settings = copy.copy(model.active_peft_config)
    settings.inference_mode, settings.base_model_name_or_path = True, base.name
    if base.altered:  # Stock transformers would build another model from the original, or none.
        whole = base.load(assets.config)
        _write_whole(folder.inside("base"), assets, whole, lambda: whole.get_parameter)
        settings.base_model_name_or_path = str((folder.path / "base").resolve())
    tensors = get_peft_model_state_dict(model, state_dict=dict(weights), save_embedding_layers=False)
    with folder.publishing() as draft:
        assets.write(draft)
        (draft / "config.json").unlink()  # With it, transformers would look for a whole model here.
        settings.save_pretrained(str(draft))
        entries = [files.Entry(name, torch.float32, tuple(value.shape)) for name, value in tensors.items()]
        _write_checked(draft / "adapter_model.safetensors", entries, (_finite(*item) for item in tensors.items()))


def write_merged(
    folder: Destination, assets: ModelAssets, base: BaseModelRef, adapter: Any, weights: Mapping[str, torch.Tensor]
) -> None:
    """`adapter` is peft's configuration."""
    model = base.load(assets.config)
    _write_whole(folder, assets, model, lambda: merged_weights(model, adapter, weights, base.quantized))


def _write_whole(folder: Destination, assets: ModelAssets, model: Any, source: Callable[[], Weights]) -> None:
    """`source` may wrap `model` and so rename its parts, and is therefore called once the names are taken."""
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    buffers = {name: value for name, value in model.state_dict().items() if name not in parameters}
    write_model(folder, assets, model, shapes, source(), buffers)
