"""Adam's state from ZeRO's shards, or from one file: Trainer's `optimizer.pt`, or accelerate's and FSDP's `.bin`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...standalone.reshard import Unreadable, ZeroFiles, load_dict
from ...state import MOMENTS
from .names import NameTranslator
from .tensors import AdamState, LazyTensor, as_lazy, from_shards, zeros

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
        """Return a parameter's saved moment, or zeros if it has none."""
        return as_lazy(states[key][kind]) if key in states else zeros(weights[label].shape)

    pairs = [(key, label) for key, label in zip(keys, labels, strict=True) if key in states or label in trained]
    return AdamState(
        {kind: names.translate({label: moment(kind, key, label) for key, label in pairs}) for kind in MOMENTS}, step
    )


def read_zero_adam(zero: ZeroFiles, names: NameTranslator) -> AdamState:
    """Read Adam's moments and step from ZeRO's shards."""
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
