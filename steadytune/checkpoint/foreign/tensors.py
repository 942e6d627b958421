"""Reads another trainer's weights and Adam state under the model's names, as tensors that stay on disk until used."""

import copy
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from ...file_names import ADAPTER_FORMATS, MODEL_FORMATS, index_name
from ...model.parameters import tied_names
from ...standalone.reshard import Sharded, Unreadable, ZeroFiles, cut, load_dict
from ...state import MOMENTS, Kind
from ..files import listed_shards

# FSDP's own file is first because it has the fp32 weights under the names that its optimizer file uses.
_FILES = ("pytorch_model_fsdp.bin", *MODEL_FORMATS, *ADAPTER_FORMATS)


@dataclass(frozen=True)
class LazyTensor:
    shape: tuple[int, ...]
    read: Callable[[int, int], torch.Tensor]  # Gives elements `start` to `stop` of the flattened tensor.


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, LazyTensor]
    in_model_order: bool = False  # A pickled state dict keeps its model's order; safetensors sorts by name.
    all_trained: bool = False  # ZeRO's master weights leave out what was frozen.


@dataclass(frozen=True)
class AdamState:
    moments: dict[Kind, dict[str, LazyTensor]]
    step: int


def as_lazy(tensor: torch.Tensor) -> LazyTensor:
    return LazyTensor(tuple(tensor.shape), partial(_read_pieces, [tensor]))


def _read_pieces(pieces: Sequence[torch.Tensor], start: int, stop: int) -> torch.Tensor:
    """Return elements `start` to `stop` of `pieces` laid end to end."""
    parts = cut(pieces, start, stop)
    return parts[0] if len(parts) == 1 else torch.cat(parts or [torch.empty(0)])


def from_shards(tensors: Mapping[str, Sharded]) -> dict[str, LazyTensor]:
    return {name: LazyTensor(tuple(shape), partial(_read_pieces, pieces)) for name, (shape, pieces) in tensors.items()}


def zeros(shape: Sequence[int]) -> LazyTensor:
    return LazyTensor(tuple(shape), lambda start, stop: torch.zeros(stop - start))


def read_weights(folder: Path) -> Weights:
    """Return the weights of the first complete set of model or adapter files in `folder`."""
    problems = []
    for name in _FILES:
        try:
            if state_dict := _load_state_dict(folder, name):
                return Weights(_from_state_dict(state_dict), in_model_order=name.endswith(".bin"))
        except Unreadable as problem:
            problems.append(str(problem))
    if (folder / "pytorch_model_fsdp_0").is_dir():
        problems.append("FSDP saved them as a sharded state dict, which `accelerate merge-weights` can join")
    raise Unreadable("; ".join(problems) or "there is no whole set of model files")


def working_weights(zero: ZeroFiles) -> Weights:
    """Return DeepSpeed's copy of the weights for the forward pass. ZeRO-3 saves only the frozen ones."""
    if zero.layout.stage != 3:
        return Weights(_from_state_dict(zero.engine["module"]))
    frozen = zero.frozen_shares()
    if not frozen:
        raise Unreadable("ZeRO-3 keeps no other copy of the weights")
    return Weights(from_shards(frozen))


def _from_state_dict(state_dict: Mapping[str, Any]) -> dict[str, LazyTensor]:
    return {name: as_lazy(value) for name, value in state_dict.items() if isinstance(value, torch.Tensor)}


def _load_state_dict(folder: Path, name: str) -> dict[str, Any]:
    """Memory-map the weights file `name`, or else the shards that its index lists. Return {} if there is neither."""
    index = folder / index_name(name)
    shards = {name} if (folder / name).is_file() else listed_shards(index)
    if not shards and index.is_file():
        raise Unreadable(f"{index.name} is damaged")
    state_dict: dict[str, Any] = {}
    for shard in sorted(shards):
        try:
            state_dict |= load_dict(folder / shard) if name.endswith(".bin") else load_file(folder / shard)
        except (SafetensorError, OSError) as error:
            raise Unreadable(f"{shard} is missing or damaged ({error})") from error
    return state_dict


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


# The file numbers its parameters group by group and records no names. Each rule is one way in which trainers have
# chosen the second group, the one without weight decay: a pattern for the parameter's name, and one for its module's
# class.
_NO_DECAY_RULES = (
    (r"(?i)bias|layernorm|rmsnorm|(^|[._])norm($|\.)", "LayerNorm"),  # Trainer today
    (r"(?i)bias|layernorm|rmsnorm", "LayerNorm"),  # Trainer late in version 4
    (r"(?i)bias|layernorm|rmsnorm", r"\w*Norm"),  # ...for models that registered their norm class
    (r"bias", "LayerNorm"),  # Trainer earlier in version 4, where RMSNorm decays
    (r"bias", r"\w*Norm"),  # ...for models that registered their norm class
    (r"bias|layer_norm\.weight", None),  # Self-RAG, and transformers' examples for accelerate
    (r"bias|LayerNorm\.weight", None),
    (r"$^", None),  # One group
)


def read_adam(folder: Path, model: nn.Module, names: NameTranslator, weights: Mapping[str, LazyTensor]) -> AdamState:
    """Read Adam's moments and step from the one optimizer file in `folder`.

    `weights` are the model's parameters, frozen ones too, in the order in which the saving model listed them.
    """
    path = folder / ("optimizer.bin" if (folder / "optimizer.bin").exists() else "optimizer.pt")
    if not path.exists():
        if (folder / "optimizer_0").is_dir():
            raise Unreadable("FSDP saved its optimizer as a sharded state dict, and only the full one is read")
        raise Unreadable("it has no optimizer file")
    content = load_dict(path)
    groups = [group for group in content.get("param_groups", []) if group["params"]]
    states = {key: state for key, state in content.get("state", {}).items() if state}
    step = _adam_step(list(states.values()), groups)

    trained = [name for name in weights if model.get_parameter(name).requires_grad]
    keys = [key for group in groups for key in group["params"]]
    if all(isinstance(key, str) for key in keys):
        labels = keys
    elif all("param_names" in group for group in groups):
        labels = [name for group in groups for name in group["param_names"]]
    else:
        shapes = [[states[key]["exp_avg"].shape if key in states else None for key in g["params"]] for g in groups]
        labels = _infer_parameter_order(shapes, model, weights, trained, path)

    # A parameter that never had a gradient has no state yet, and Adam would start it from zeros.
    def moment(kind: str, key: int | str, label: str) -> LazyTensor:
        return as_lazy(states[key][kind]) if key in states else zeros(weights[label].shape)

    pairs = [(key, label) for key, label in zip(keys, labels, strict=True) if key in states or label in trained]
    return AdamState(
        {kind: names.translate({label: moment(kind, key, label) for key, label in pairs}) for kind in MOMENTS}, step
    )


def read_zero_adam(zero: ZeroFiles, names: NameTranslator) -> AdamState:
    states = [state for rank in range(zero.layout.ranks) for state in zero.adam(rank).states]
    step = _adam_step(states, zero.adam(0).groups)
    return AdamState({kind: names.translate(from_shards(zero.moments(kind))) for kind in MOMENTS}, step)


def _adam_step(states: Sequence[Mapping[str, Any]], groups: Sequence[Mapping[str, Any]]) -> int:
    """Return Adam's count of updates. Raise if `states` are not those of a plain Adam."""
    if not states:
        raise Unreadable("its optimizer has no state")
    for state in states:
        moments = [state.get(kind) for kind in MOMENTS]
        if not all(isinstance(moment, torch.Tensor) and moment.is_floating_point() for moment in moments):
            raise Unreadable(f"its optimizer is not a plain Adam: it keeps {', '.join(sorted(map(str, state)))}")
    # Apex's FusedAdam, and DeepSpeed's old copy of it, count by group.
    steps = [holder["step"] for holder in states if "step" in holder] or [g["step"] for g in groups if "step" in g]
    if not steps:
        raise Unreadable("its optimizer did not record a step count")
    return max(int(step) for step in steps)


def _infer_parameter_order(
    shapes: list[list[torch.Size | None]],
    model: nn.Module,
    weights: Mapping[str, LazyTensor],
    trained: list[str],
    path: Path,
) -> list[str]:
    """Return the names of an optimizer file's numbered parameters. Raise unless just one order fits `shapes`."""

    def shapes_match(names: list[str], group: list[torch.Size | None]) -> bool:
        return len(names) == len(group) and all(
            shape is None or shape == weights[name].shape for name, shape in zip(names, group, strict=True)
        )

    orders = {
        tuple(name for group in groups for name in group)
        # Trainer gives the optimizer the parameters that train; Self-RAG's loop gives it the frozen ones too.
        for members in (trained, list(weights))
        for groups in _weight_decay_groupings(model, members)
        if len(groups) == len(shapes) and all(map(shapes_match, groups, shapes))
    }
    if len(orders) == 1:
        return list(orders.pop())
    how = "more than one known way" if orders else "no known way"
    raise Unreadable(f"{path.name} names no parameters, and {how} of grouping this model's matches its shapes")


def _weight_decay_groupings(model: nn.Module, names: list[str]) -> Iterator[list[list[str]]]:
    """Yield each known way to split `names` into groups with and without weight decay."""

    def has_no_decay(name: str, name_pattern: str, class_pattern: str | None) -> bool:
        classes = type(model.get_submodule(name.rpartition(".")[0])).__mro__
        by_class = class_pattern is not None and any(re.fullmatch(class_pattern, each.__name__) for each in classes)
        return by_class or re.search(name_pattern, name) is not None

    for rule in _NO_DECAY_RULES:
        decayed = [name for name in names if not has_no_decay(name, *rule)]
        not_decayed = [name for name in names if has_no_decay(name, *rule)]
        yield [group for group in (decayed, not_decayed) if group]
