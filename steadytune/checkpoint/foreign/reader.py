"""Another trainer's checkpoint, checked against the model: its most precise weights, and Adam's state if usable."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...errors import UserError
from ...file_names import ADAPTER_CONFIG, TRAINER_STATE
from ...model.parameters import tied_names, trainable_parameters
from ...standalone.reshard import Unreadable, ZeroFiles, find_zero, load_dict, saved_global_batch
from ...state import MOMENTS, Kind
from ..files import read_json
from ..store import recorded_step
from .tensors import (
    AdamState,
    LazyTensor,
    NameTranslator,
    Weights,
    as_lazy,
    from_shards,
    read_adam,
    read_weights,
    read_zero_adam,
    working_weights,
    zeros,
)

# Constants that transformers 4 saved beside the weights and today's models compute, and the scales that bitsandbytes
# saves beside a 4-bit weight.
_CONSTANTS = re.compile(
    r"\.(inv_freq|masked_bias|position_ids|attn\.bias|attention\.bias|weight\.(nested_)?(absmax|quant_[\w.]+))$"
)
# These scale the adapter, or choose which of the base model's weights train with it.
_ADAPTER_SETTINGS = ("r", "lora_alpha", "use_rslora", "use_dora", "alpha_pattern", "bias", "modules_to_save")


@dataclass(frozen=True)
class ForeignCheckpoint:
    """Another trainer's checkpoint, as a `StateReader`."""

    step: int
    epoch: float | None
    adam_step: int  # 0 when the moments are lost. It trails `step` where fp16 overflows skipped updates.
    moments_lost: str | None  # Why the moments cannot be recovered, as a sentence. They then read as zeros.
    log_history: list[dict[str, Any]]
    global_batch: int | None
    total_steps: int | None
    loss_scale: float | None
    _tensors: Mapping[Kind, Mapping[str, LazyTensor]] = field(repr=False)

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        return {name: saved.shape for name, saved in self._tensors["weight"].items()}

    def read(self, kind: Kind, name: str, start: int, stop: int) -> torch.Tensor:
        return self._tensors[kind][name].read(start, stop).float()


def open_foreign(folder: Path, model: nn.Module) -> ForeignCheckpoint:
    """Open another trainer's checkpoint for the parameters that `model` trains. It may be on the meta device."""
    names, zero = NameTranslator(model), find_zero(folder)
    copies = _copies_of_weights(folder, zero)
    adam, moments_lost = AdamState({}, step=0), None
    with _unreadable_as_user_error(folder):
        _check_config(folder, model)
        # ZeRO's masters leave out what was frozen, so the other copies fill the gaps.
        translated = {name: saved for copy in copies for name, saved in names.translate(copy.tensors).items()}
        new_rows = _frozen_token_rows(model, translated)
        weights = _trained_weights(model, translated | new_rows)
        trained_there = {name: saved for name, saved in weights.items() if name not in new_rows}
        if copies[-1].all_trained:
            _check_none_frozen(names.translate(copies[-1].tensors), weights)

    try:
        if zero is not None:
            state = read_zero_adam(zero, names)
        else:
            listed = _in_saved_order(model, translated, copies[0].in_model_order)
            state = read_adam(folder, model, names, {name: listed[name] for name in listed if name not in new_rows})
            with _unreadable_as_user_error(folder):
                _check_none_frozen([name for name in state.moments["exp_avg"] if name in translated], weights)
        _check_moments(state, trained_there)
        adam = state
    except Unreadable as problem:
        moments_lost = f"Adam's moments cannot be recovered from this checkpoint: {problem}."

    fresh = {name: zeros(saved.shape) for name, saved in weights.items()}
    trainer_state = read_json(folder / TRAINER_STATE)
    return ForeignCheckpoint(
        step=_read_step(folder, zero, adam),
        epoch=trainer_state.get("epoch"),
        adam_step=adam.step,
        moments_lost=moments_lost,
        log_history=trainer_state.get("log_history") or [],
        global_batch=saved_global_batch(folder, zero),
        total_steps=trainer_state.get("max_steps") or None,
        loss_scale=_read_loss_scale(folder, zero),
        _tensors={"weight": weights, **{kind: fresh | adam.moments.get(kind, {}) for kind in MOMENTS}},
    )


@contextmanager
def _unreadable_as_user_error(folder: Path) -> Iterator[None]:
    try:
        yield
    except Unreadable as problem:
        raise UserError(f"The checkpoint {folder} does not fit this model: {problem}.") from problem


def _in_saved_order(model: nn.Module, tensors: Mapping[str, LazyTensor], in_model_order: bool) -> dict[str, LazyTensor]:
    """Return every parameter, in the order of the model that was saved. One that was not saved reads as zeros."""
    listed = {name: tensors.get(name) or zeros(parameter.shape) for name, parameter in model.named_parameters()}
    # Releases have listed some models' parameters in another order, so the file's own is better where it has one.
    if in_model_order and listed.keys() <= tensors.keys():
        return {name: saved for name, saved in tensors.items() if name in listed}
    return listed


def _copies_of_weights(folder: Path, zero: ZeroFiles | None) -> list[Weights]:
    """Return each copy of the weights in the checkpoint that can be read, the most precise last."""
    sources: list[Callable[[], Weights]] = [lambda: read_weights(folder)]
    if zero is not None:
        sources += [lambda: working_weights(zero), lambda: Weights(from_shards(zero.masters()), all_trained=True)]
    copies, problems = [], []
    for source in sources:
        try:
            copies.append(source())
        except Unreadable as problem:
            problems.append(str(problem))
    if not copies:
        reasons = "; ".join(dict.fromkeys(reversed(problems)))
        raise UserError(f"The weights in {folder} cannot be read: {reasons}.")
    return copies


def _check_moments(adam: AdamState, weights: Mapping[str, LazyTensor]) -> None:
    """Raise unless Adam's moments have the names and shapes of `weights`."""
    for moments in adam.moments.values():
        if different := sorted(weights.keys() ^ moments.keys()):
            raise Unreadable(f"its run and this one do not train the same parameters ({_first_and_count(different)})")
        if misshapen := [name for name, saved in weights.items() if moments[name].shape != saved.shape]:
            raise Unreadable(f"they do not have the shape of the weights ({_first_and_count(misshapen)})")


def _read_step(folder: Path, zero: ZeroFiles | None, adam: AdamState) -> int:
    """Return the number of updates made, from Trainer's state, the folder's name, DeepSpeed's files or Adam."""
    step = recorded_step(folder)
    if step is None and zero is not None:
        with suppress(Unreadable):
            step = zero.engine.get("global_steps")
    if step is None and adam.moments:
        step = adam.step
    if step is None:
        raise UserError(f"{folder} does not say how many updates were made. Copy it to a folder named step_<updates>.")
    return step


def _read_loss_scale(folder: Path, zero: ZeroFiles | None) -> float | None:
    scale = None
    with suppress(Unreadable):
        if zero is None:
            scale = load_dict(folder / "scaler.pt").get("scale")
        elif zero.engine["ds_config"].get("fp16", {}).get("enabled"):
            scale = getattr(zero.optimizers[0].get("loss_scaler"), "cur_scale", None)
    return float(scale) if scale else None


def _check_config(folder: Path, model: Any) -> None:
    """Raise if the saved model type or LoRA settings differ from `model`'s, which shapes would not show."""
    model_type = read_json(folder / "config.json").get("model_type", model.config.model_type)
    if model_type != model.config.model_type:
        raise Unreadable(f"it is a {model_type} model, and this is a {model.config.model_type} model")
    if not hasattr(model, "peft_config"):
        return
    adapter = read_json(folder / ADAPTER_CONFIG)
    for setting in filter(adapter.__contains__, _ADAPTER_SETTINGS):
        theirs, ours = adapter[setting], getattr(model.active_peft_config, setting)
        if (theirs or None) != (ours or None):
            raise Unreadable(f"its adapter has {setting} {theirs}, and this run's has {ours}")


def _frozen_token_rows(model: Any, tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Return the token rows that `model` trains and the checkpoint kept frozen, cut from its whole embeddings."""
    token_rows, tied = {}, tied_names(model)
    for prefix, module in model.named_modules():
        name, table_name = f"{prefix}.trainable_tokens_delta.default", f"{prefix}.base_layer.weight"
        table = tensors.get(tied.get(table_name, table_name))
        if not hasattr(module, "trainable_tokens_delta") or name in tensors or name in tied or table is None:
            continue
        count, width = table.shape
        saved_tokens = takewhile(count.__gt__, module.token_indices["default"])  # Later ones keep their first values.
        if rows := [table.read(token * width, (token + 1) * width) for token in saved_tokens]:
            token_rows[name] = as_lazy(torch.stack(rows))
    return token_rows


def _trained_weights(model: Any, tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Return those of `tensors` that `model` trains. Raise if names or shapes differ, but for a smaller vocabulary."""
    trained = trainable_parameters(model)
    lora_there, lora_here = (any(".lora_" in name for name in names) for names in (tensors, trained))
    if lora_there != lora_here:
        raise Unreadable(
            f"it holds {'a LoRA adapter' if lora_there else 'a whole model'}, and this run does not train one"
        )
    if missing := [name for name in trained if name not in tensors]:
        raise Unreadable(f"it lacks {_first_and_count(missing)}")
    model_names = {name for name, _ in (*model.named_parameters(), *model.named_buffers(remove_duplicate=False))}
    if extra := [name for name in tensors if name not in model_names and not _CONSTANTS.search(name)]:
        raise Unreadable(f"it has {_first_and_count(extra)}, which this model lacks")

    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    per_token = {id(parameter) for module in ends if module is not None for parameter in module.parameters()}
    for name, parameter in trained.items():
        theirs, ours = tensors[name].shape, tuple(parameter.shape)
        if theirs == ours:
            continue
        if id(parameter) not in per_token or theirs[1:] != ours[1:] or 0 in theirs:
            raise Unreadable(f"its {name} has the shape {theirs}, and this model's has {ours}")
        if theirs > ours:
            raise Unreadable(
                f"its vocabulary has {theirs[0]} tokens, and this model's has only {ours[0]}. "
                "Add the same tokens, or give --tokenizer_name the tokenizer that it was trained with"
            )
    return {name: tensors[name] for name in trained}


def _check_none_frozen(trained_there: Collection[str], trained_here: Collection[str]) -> None:
    """Raise if this run freezes a parameter that the checkpoint trained. It would silently load from the base."""
    if frozen := [name for name in trained_there if name not in trained_here]:
        raise Unreadable(f"it trained {_first_and_count(frozen)}, which this run keeps frozen")


def _first_and_count(names: Collection[str]) -> str:
    """Return the first name and a count of the rest, such as "lm_head.weight and 3 more"."""
    first = next(iter(names))
    return first if len(names) == 1 else f"{first} and {len(names) - 1} more"
