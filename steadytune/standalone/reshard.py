"""Resume a DeepSpeed checkpoint on another number of GPUs or another ZeRO stage. This file works when copied alone.

From the command line:

    python reshard.py out/checkpoint-1200 resharded/checkpoint-1200 --ranks 4 --stage 3

Or in a Trainer, TRL or accelerate script, on every rank, before the accumulation is first used:

    resume = prepare_resume("out", per_device_batch=2, accumulation=16, deepspeed="zero3.json")
    args = TrainingArguments("out", gradient_accumulation_steps=resume.accumulation, deepspeed="zero3.json", ...)
    Trainer(model, args, ...).train(resume_from_checkpoint=resume.folder)

It needs torch, and neither DeepSpeed nor a GPU. Each of its numbered sections uses only those above it.
"""

import argparse
import copy
import copyreg
import hashlib
import json
import logging
import math
import os
import pickle
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from filelock import FileLock  # torch installs it.

logger = logging.getLogger(__name__)

Shapes = Mapping[str, Sequence[int]]
DeepSpeedConfig = Mapping[str, Any] | str | Path

# ---- 1. Errors ------------------------------------------------------------------------------------------------------


class ReshardError(Exception):
    """What `reshard` and `prepare_resume` raise. The message is complete, and needs no traceback."""


class Unreadable(Exception):
    """Part of a checkpoint cannot be used. The message is a clause that says why; the caller knows what follows."""


class Incomplete(Unreadable):
    """A file is missing or cut short, as after a save that was interrupted."""


def _warn_on_rank_zero(message: str) -> None:
    if int(os.environ.get("RANK", 0)) == 0:
        logger.warning(message)


def _require_inexact(inexact: bool, problem: str) -> None:
    """Raise `ReshardError` for `problem`, or only warn of it if the user gave `inexact`."""
    if not inexact:
        raise ReshardError(f"{problem} To accept that, give inexact=True (--inexact).")
    _warn_on_rank_zero(problem)


@contextmanager
def _as_reshard_error(failure: str) -> Iterator[None]:
    """Turn `Unreadable` and `OSError` into a `ReshardError` whose message starts with `failure`."""
    try:
        yield
    except (Unreadable, OSError) as problem:
        raise ReshardError(f"{failure}: {problem}.") from problem


# ---- 2. Pickles, read and written without running code --------------------------------------------------------------

# Besides tensors, the files hold loss scalers, enums and argument objects, whose class names vary with the release
# and the script. Names that start like these load as a `_StandIn`, so the real classes are neither imported nor called.
_ALLOWED = (
    "deepspeed.",
    "transformers.",
    "accelerate.",
    "trl.",
    "fastchat.",
    "__main__.",
    "argparse.Namespace",
    "pathlib.",
    "datetime.timedelta",
    "numpy.",  # The state of its random generator.
    "builtins.getattr",  # Early releases of Python 3.11 pickle an enum member as a call to it.
)


class _StandIn:
    """Records how a pickle would have built an object, so that `save_pickle` can write the same instructions again."""

    real_name: str
    _arguments: tuple[Any, ...]
    _called = False
    _state: Any = None

    def __new__(cls, *arguments: Any) -> "_StandIn":
        self = super().__new__(cls)
        self._arguments = arguments
        return self

    def __init__(self, *arguments: Any) -> None:
        self._called = True  # A pickle calls an enum or a function, and makes a plain object by `__new__` alone.

    def __setstate__(self, state: Any) -> None:
        self._state = state

    def __getattr__(self, name: str) -> Any:
        if isinstance(self._state, dict) and name in self._state:
            return self._state[name]
        raise AttributeError(name)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._called:
            return type(self), self._arguments, self._state
        return copyreg.__newobj__, (type(self), *self._arguments), self._state  # type: ignore[attr-defined]


@cache
def _stand_in_class(real_name: str) -> type[_StandIn]:
    return type(real_name.rpartition(".")[2], (_StandIn,), {"real_name": real_name})


def _stand_in(real_name: str, **attributes: Any) -> _StandIn:
    """Return a stand-in that DeepSpeed will load as an object of its class `real_name`, with these attributes."""
    made = _StandIn.__new__(_stand_in_class(real_name))
    made.__setstate__(attributes)
    return made


class _Pickler(pickle._Pickler):
    """Writes a stand-in under the real class's name. The pickler in C would import that class to check the name."""

    def save_global(self, obj: Any, name: str | None = None) -> None:
        if isinstance(obj, type) and issubclass(obj, _StandIn):
            module, _, attribute = obj.real_name.rpartition(".")
            self.write(pickle.GLOBAL + f"{module}\n{attribute}\n".encode())  # type: ignore[attr-defined]
        else:
            super().save_global(obj, name)  # type: ignore[misc]


def load_pickle(path: Path) -> Any:
    """Load a `torch.save` file without running its code, with its tensors memory-mapped, or raise `Unreadable`."""
    _require_torch_file(path)
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        refused = sorted(name for name in names if not name.startswith(_ALLOWED))
        if not refused:
            with torch.serialization.safe_globals([(_stand_in_class(name), name) for name in names]):
                return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        # The message is left out: torch's advises loading with `weights_only=False`.
        raise Unreadable(f"{path.name} is damaged or cannot be loaded safely ({type(error).__name__})") from error
    raise Unreadable(f"{path.name} refers to code that is not on the allow-list ({', '.join(refused)})")


def load_dict(path: Path) -> dict[Any, Any]:
    content = load_pickle(path)
    if not isinstance(content, dict):
        raise Unreadable(f"{path.name} does not hold a state dict")
    return content


def save_pickle(content: Any, path: Path) -> None:
    """Write `content` with `torch.save`, with each stand-in under its real class's name."""
    # Given a path, torch reports a full disk as "unexpected pos". Given a file, the real cause is in the error's chain.
    with path.open("wb") as file:
        try:
            torch.save(content, file, pickle_module=SimpleNamespace(__name__="pickle", Pickler=_Pickler))
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def _require_torch_file(path: Path) -> None:
    """Raise `Incomplete` if the torch file is missing or cut short, and `Unreadable` if it may not be read."""
    if not path.is_file():
        raise Incomplete(f"{path.name} is missing")
    if not os.access(path, os.R_OK):
        raise Unreadable(f"there is no permission to read {path.name}")
    if not zipfile.is_zipfile(path):  # A torch file is a zip archive, whose index is written last.
        raise Incomplete(f"{path.name} is cut short, or is not a torch file")


# ---- 3. Where ZeRO puts each value ----------------------------------------------------------------------------------
#
# Each rank saves a list of flat buffers of fp32 weights, and Adam's moments in buffers of the same form.
#
# ZeRO-1 and -2 have one buffer for each of the optimizer's parameter groups. The group's parameters are laid end to
# end, padded to a multiple of twice the rank count, and cut into equal parts:
#
#     rank 0: a a a a     rank 1: a b b b     rank 2: b c c .
#
# ZeRO-3 pads and cuts each parameter on its own, and a rank lays its shares end to end. A buffer is closed once it has
# `sub_group_size` values on one rank, so the number of buffers depends on the rank count. It holds one dtype only:
#
#     rank 0: a a b b c   rank 1: a a b b c   rank 2: a . . . .


@dataclass(frozen=True)
class Layout:
    """All that decides the form of the files. DeepSpeed loads only files of the layout that it runs on."""

    ranks: int
    stage: int
    offload: bool = False
    sub_group_size: int = 0
    round_robin: bool = False
    alignment: int = 1  # With `parameter_alignment`, each parameter starts at a multiple of this many values: 16 bytes.
    bf16_optimizer: bool = False  # DeepSpeed's class for ZeRO-1 in bf16 with fp32 gradients, which has no loss scale.

    @classmethod
    def from_config(cls, config: Mapping[str, Any], ranks: int) -> "Layout":
        zero = config.get("zero_optimization", {})
        stage = zero.get("stage", 0)
        offload = (zero.get("offload_optimizer") or {}).get("device", "none") != "none" or bool(zero.get("cpu_offload"))
        if stage == 3:
            try:
                return cls(ranks, stage, offload, sub_group_size=int(float(zero.get("sub_group_size", 1e9))))
            except (TypeError, ValueError):
                raise Unreadable(f"sub_group_size must be a number, not {zero['sub_group_size']!r}") from None
        fp32_gradients = config.get("data_types", {}).get("grad_accum_dtype") == "fp32"
        if stage == 1 and _training_dtype(config) == torch.bfloat16 and fp32_gradients and not offload:
            return cls(ranks, stage, bf16_optimizer=True)
        alignment = 16 // _training_dtype(config).itemsize if zero.get("parameter_alignment") else 1
        return cls(ranks, stage, offload, round_robin=bool(zero.get("round_robin_gradients")), alignment=alignment)

    def __str__(self) -> str:
        return f"ZeRO-{self.stage} on {self.ranks} {'rank' if self.ranks == 1 else 'ranks'}"

    def partition_size(self, shape: Sequence[int]) -> int:
        """Return how many of a parameter's values each rank holds under ZeRO-3, with padding."""
        return math.ceil(math.prod(shape) / self.ranks)

    def storage_order(self, count: int) -> list[int]:
        """Return the positions in a group of `count` parameters, in the order in which ZeRO stores them."""
        if not self.round_robin:
            return list(range(count))
        return [position for rank in range(self.ranks) for position in range(rank, count, self.ranks)]


def _training_dtype(config: Mapping[str, Any]) -> torch.dtype:
    if config.get("bf16", config.get("bfloat16", {})).get("enabled"):
        return torch.bfloat16
    return torch.float16 if config.get("fp16", {}).get("enabled") else torch.float32


class Sharded(NamedTuple):
    """A tensor that stays on disk: its values are those of `pieces`, laid end to end."""

    shape: Sequence[int]
    pieces: list[torch.Tensor]


@dataclass(frozen=True)
class _Buffer:
    group: int
    shapes: dict[str, Sequence[int]]
    gaps: list[int]  # ZeRO-1 and -2: the zeros after each parameter.


def cut(pieces: Sequence[torch.Tensor], start: int, stop: int) -> list[torch.Tensor]:
    """Return views that make up values `start` to `stop` of `pieces` laid end to end. No data is touched."""
    parts, offset = [], 0
    for piece in pieces:
        low, high = max(start - offset, 0), min(stop - offset, piece.numel())
        if low < high:
            parts.append(piece.detach().reshape(-1)[low:high])
        offset += piece.numel()
    return parts


def _plan_buffers(layout: Layout, groups: Sequence[Shapes], dtypes: Mapping[str, torch.dtype]) -> list[_Buffer]:
    """Return the flat buffers that DeepSpeed makes of these parameter groups. `dtypes` are the model's."""
    buffers = []
    for index, shapes in enumerate(groups):
        if layout.stage == 3:
            buffers += [_Buffer(index, members, []) for members in _sub_groups(layout, shapes, dtypes)]
            continue
        if not shapes:
            raise Unreadable("one of its parameter groups is all frozen, which only ZeRO-3 accepts")
        listed = list(shapes)
        names = [listed[position] for position in layout.storage_order(len(listed))]
        gaps = [-math.prod(shapes[name]) % layout.alignment for name in names[:-1]]
        buffers.append(_Buffer(index, {name: shapes[name] for name in names}, [*gaps, 0]))
    return buffers


def _sub_groups(layout: Layout, shapes: Shapes, dtypes: Mapping[str, torch.dtype]) -> Iterator[dict[str, Any]]:
    """Yield ZeRO-3's sub-groups of one parameter group: shapes by name, of one dtype, closed at `sub_group_size`."""
    for dtype in sorted({dtypes[name] for name in shapes}, key=str):
        members, size = {}, 0
        for name, shape in shapes.items():
            if dtypes[name] != dtype:
                continue
            members[name] = shape
            size += layout.partition_size(shape)
            if size >= layout.sub_group_size:
                yield members
                members, size = {}, 0
        if members:
            yield members


# ---- 4. Reading ZeRO's files ----------------------------------------------------------------------------------------

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")  # The last is AMSGrad's.


def _model_file_name(rank: int, stage: int) -> str:
    return f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt" if stage == 3 else "mp_rank_00_model_states.pt"


def _optimizer_file_name(rank: int, bf16: bool) -> str:
    return f"{'bf16_' if bf16 else ''}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def _tag_folders(folder: Path) -> list[Path]:
    """Return DeepSpeed's subfolders of a checkpoint: Trainer's `global_stepN`, or accelerate's `pytorch_model`."""
    return sorted({path.parent for path in folder.glob("*/*mp_rank_*_states.pt")})


def find_zero(folder: Path) -> "ZeroFiles | None":
    """Return a reader of DeepSpeed's files in a checkpoint's folder, or None if it has none."""
    tags = _tag_folders(folder)
    if len(tags) > 1 and (folder / "latest").is_file():
        latest = (folder / "latest").read_text().strip()
        tags = [tag for tag in tags if tag.name == latest] or tags
    return ZeroFiles(tags[-1]) if tags else None


class Adam(NamedTuple):
    """On one rank, the optimizer that ZeRO wraps."""

    states: list[dict[str, Any]]  # The moments and step of each buffer.
    groups: list[dict[str, Any]]  # The learning rate and other settings of each parameter group.


class ZeroFiles:
    """A reader of one DeepSpeed save. Any member may raise `Unreadable`.

    Files open on first use, so that a damaged one costs only what is in it.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def engine(self) -> dict[str, Any]:
        """Return rank 0's model_states file: DeepSpeed's config, counters, parameter shapes and the model."""
        paths = [path for stage in (2, 3) if (path := self.folder / _model_file_name(0, stage)).is_file()]
        if not paths:
            raise Incomplete(f"{self.folder.name} has no model_states file")
        # There are two if a run on another stage has saved over a half-written checkpoint.
        engine = load_dict(max(paths, key=os.path.getmtime))
        if engine.get("mp_world_size", 1) != 1 or engine.get("module") is None:
            raise Unreadable("it was split by tensor or pipeline parallelism")
        if not isinstance(engine.get("ds_config"), Mapping) or "dp_world_size" not in engine:
            raise Unreadable("it does not record its DeepSpeed config")
        return engine

    @cached_property
    def layout(self) -> Layout:
        return Layout.from_config(self.engine["ds_config"], self.engine["dp_world_size"])

    @cached_property
    def bf16(self) -> bool:
        """Return whether the optimizer files have the "bf16_" prefix of a bf16 run."""
        return any(self.folder.glob("bf16_zero_pp_rank_*"))

    @cached_property
    def optimizers(self) -> list[dict[str, Any]]:
        """Load and check the state dict of each rank's ZeRO optimizer."""
        if not self.engine.get("param_shapes"):
            raise Unreadable("DeepSpeed ran without ZeRO, and only ZeRO's optimizer files are read")
        optimizers = []
        for rank in range(self.layout.ranks):
            path = self.folder / _optimizer_file_name(rank, self.bf16)
            optimizer = load_dict(path).get("optimizer_state_dict")
            if not isinstance(optimizer, dict) or "partition_count" not in optimizer:
                raise Unreadable(f"{path.name} is not a ZeRO optimizer file")
            count = optimizer["partition_count"]
            counts = set(count) if isinstance(count, list) else {count}
            if len(counts) > 1 or optimizer.get("ds_zero_partition_groups"):
                raise Unreadable("it was split by expert parallelism")
            if counts != {self.layout.ranks}:
                raise Unreadable(f"{path.name} is one of {counts.pop()} shards, in a checkpoint of {self.layout}")
            optimizers.append(optimizer)
        return optimizers

    def masters(self) -> dict[str, Sharded]:
        """Return the fp32 master weights of the parameters that train, by name."""
        key = "fp32_flat_groups" if self.layout.stage == 3 else "single_partition_of_fp32_groups"
        buffers = [optimizer.get(key) or [None] for optimizer in self.optimizers]
        if not all(isinstance(buffer, torch.Tensor) for rank_buffers in buffers for buffer in rank_buffers):
            raise Unreadable("its optimizer files hold no weights, as happens with NVMe offload")
        return self._unflatten(buffers)

    def moments(self, kind: str) -> dict[str, Sharded]:
        """Return one of Adam's moments, such as "exp_avg", for each parameter that trains."""
        ranks = range(self.layout.ranks)
        return self._unflatten([[state[kind] for state in self.adam(rank).states] for rank in ranks])

    def adam(self, rank: int) -> Adam:
        """Return the states and parameter groups of the Adam optimizer that ZeRO wraps on `rank`."""
        zero = self.optimizers[rank]
        inner = zero.get("base_optimizer_state") or zero.get("optimizer_state_dict")
        if not inner:
            raise Unreadable("Adam's state was removed from its optimizer files")
        if isinstance(inner, list):  # With `elastic_checkpoint`.
            step = zero.get("base_optimizer_state_step")
            return Adam(inner, [] if step is None else [{"step": step}])
        groups = inner["param_groups"]
        states = [inner["state"].get(key) for group in groups for key in group["params"]]
        return Adam([state for state in states if state], groups)

    def frozen_shares(self) -> dict[str, Sharded]:
        """Return a ZeRO-3 checkpoint's frozen parameters, in the model's dtype. Trainer saves none under LoRA."""
        shapes = self.engine.get("frozen_param_shapes")
        if not shapes:
            return {}
        files = [load_dict(self.folder / _model_file_name(rank, 3)) for rank in range(self.layout.ranks)]
        return {
            name: Sharded(shape, cut([file["frozen_param_fragments"][name] for file in files], 0, math.prod(shape)))
            for name, shape in shapes.items()
        }

    def _unflatten(self, buffers: Sequence[Sequence[torch.Tensor]]) -> dict[str, Sharded]:
        """Split ZeRO's flat `buffers`, which are listed by rank and then by buffer, into parameters by name."""
        members: list[Shapes] = self.engine["param_shapes"]
        if any(len(rank_buffers) != len(members) for rank_buffers in buffers):
            raise Unreadable("its optimizer files do not hold every parameter group")
        all_gaps = self.optimizers[0].get("param_alignment_paddings")
        tensors = {}
        for index, shapes in enumerate(members):
            partitions, offset = [rank_buffers[index] for rank_buffers in buffers], 0
            for position, (name, shape) in enumerate(shapes.items()):
                if self.layout.stage == 3:
                    size = self.layout.partition_size(shape)
                    shares = [partition[offset : offset + size] for partition in partitions]
                    tensors[name] = Sharded(shape, cut(shares, 0, math.prod(shape)))
                    offset += size
                else:
                    tensors[name] = Sharded(shape, cut(partitions, offset, offset + math.prod(shape)))
                    offset += math.prod(shape) + (all_gaps[index][position] if all_gaps else 0)
            if self.layout.stage == 3:
                needed, padding = offset * len(partitions), 0
            else:
                needed, padding = offset, 2 * len(partitions) - 1  # The moments keep it; the weights may not.
            stored = sum(partition.numel() for partition in partitions)
            if not needed <= stored <= needed + padding:
                raise Unreadable(f"its optimizer files hold {stored:,} values where its parameters need {needed:,}")
        return tensors


# ---- 5. Writing ZeRO's files ----------------------------------------------------------------------------------------


def _check_convertible(source: ZeroFiles, config: Mapping[str, Any]) -> None:
    """Raise `Unreadable` for what is not converted: NVMe offload, expert parallelism, other optimizers and so on."""
    for each in (source.engine["ds_config"], config):
        for setting in ("offload_optimizer", "offload_param"):
            if (each.get("zero_optimization", {}).get(setting) or {}).get("device") == "nvme":
                raise Unreadable("NVMe offload is not supported")
    if source.engine.get("num_experts"):
        raise Unreadable("it was split by expert parallelism")
    if (source.folder.parent / "pytorch_model_1").exists():
        raise Unreadable("it holds several DeepSpeed engines")
    if isinstance(source.optimizers[0].get("base_optimizer_state"), list):
        raise Unreadable("it was saved with `elastic_checkpoint`, which leaves out the optimizer's settings")
    for state in source.adam(0).states:
        if set(state) - {"step", "max_exp_avg_sq"} != {"exp_avg", "exp_avg_sq"}:
            raise Unreadable(f"its optimizer is not a plain Adam: it keeps {', '.join(sorted(map(str, state)))}")


def _warn_of_adapter_dtype(source: ZeroFiles, layout: Layout) -> None:
    """Warn if peft's fp32 adapter shares a group with 16-bit weights, which ZeRO-3 would put in separate buffers."""
    if source.layout.stage == 3 or layout.stage != 3 or _training_dtype(source.engine["ds_config"]) == torch.float32:
        return
    if any(0 < sum(".lora_" in name for name in shapes) < len(shapes) for shapes in source.engine["param_shapes"]):
        logger.warning(
            "This run trains other weights beside its LoRA adapter. Under ZeRO-3, give `get_peft_model` the "
            "argument `autocast_adapter_dtype=False`, or DeepSpeed will find that the parameter groups differ."
        )


class _ZeroWriter:
    """Makes the files of `layout`, one at a time, from those of `source`."""

    def __init__(self, source: ZeroFiles, config: Mapping[str, Any], layout: Layout) -> None:
        self.source, self.config, self.layout = source, config, layout
        self.module = source.engine["module"]
        self.masters = source.masters()
        self.quantized = any(".quant_state." in name for name in self.module)
        self.tied = source.engine.get("shared_params") or {}  # Each further name of a tied weight, with its first name.
        if missing := [name for name in self.masters if name not in self.module]:
            raise Unreadable(f"its model's state dict lacks {missing[0]}")
        self.dtypes = {name: self.module[name].dtype for name in self.masters}
        self.buffers = _plan_buffers(layout, self._parameter_groups(), self.dtypes)

    def _parameter_groups(self) -> list[Shapes]:
        """Return the parameter shapes of each of the optimizer's groups, in the order that the script gave."""
        saved_buffers = iter(self.source.engine["param_shapes"])
        groups: list[Shapes] = []
        for group in self.source.adam(0).groups:
            shapes: dict[str, Sequence[int]] = {}
            for buffer in islice(saved_buffers, len(group["params"])):  # Adam's "parameters" are ZeRO's buffers.
                shapes |= buffer
            positions = dict(zip(shapes, self.source.layout.storage_order(len(shapes)), strict=True))
            if self.source.layout.stage == 3 and self.layout.stage != 3:
                positions = self._undo_dtype_sort(positions)
            groups.append({name: shapes[name] for name in sorted(shapes, key=positions.__getitem__)})
        return groups

    def _undo_dtype_sort(self, positions: dict[str, int]) -> dict[str, int]:
        """Return a group's positions in the model's order, if ZeRO-3 sorted it by dtype, as with an fp32 adapter."""
        if len({self.dtypes[name] for name in positions}) < 2:
            return positions
        in_model = [name for name in self.module if name in positions]
        if sorted(in_model, key=lambda name: str(self.dtypes[name])) != list(positions):
            raise Unreadable(
                "a parameter group mixes dtypes and is not in the model's order, so it must stay on ZeRO-3"
            )
        return {name: position for position, name in enumerate(in_model)}

    def optimizer_file(self, rank: int) -> dict[str, Any]:
        """Return the content of `rank`'s optim_states file in the new layout."""
        saved, version = self.source.optimizers[0], self.source.engine["ds_version"]
        zero: dict[str, Any] = {}
        if "clip_grad" in saved:  # ZeRO-3 does not use it, and keeps it here for the way back.
            zero["clip_grad"] = saved["clip_grad"]
        if not self.layout.bf16_optimizer:
            no_scaling = _stand_in("deepspeed.runtime.fp16.loss_scaler.LossScaler", cur_scale=1.0, dynamic=False)
            zero["loss_scaler"] = saved.get("loss_scaler", no_scaling)
            zero["dynamic_loss_scale"] = saved.get("dynamic_loss_scale", False)
            zero["overflow"] = saved.get("overflow", False)
            zero["zero_stage"] = self.layout.stage

        weights = [self._partition(buffer, self.masters, rank) for buffer in self.buffers]
        if self.layout.stage == 3:
            zero["partition_count"] = self.layout.ranks
            zero["optimizer_state_dict"] = self._adam_state_dict(rank)
            zero["fp32_flat_groups"] = weights
        else:
            paddings = [padding for _, _, padding in (self._bounds(buffer, rank) for buffer in self.buffers)]
            if not self.layout.bf16_optimizer:
                # The weights are saved without the padding at a group's end, and the moments with it.
                weights = [part[: len(part) - padding] for part, padding in zip(weights, paddings, strict=True)]
                zero["param_alignment_paddings"] = [buffer.gaps for buffer in self.buffers]
            zero["partition_count"] = [self.layout.ranks for _ in self.buffers]
            zero["base_optimizer_state"] = self._adam_state_dict(rank)
            zero["single_partition_of_fp32_groups"] = weights
            zero["group_paddings"] = paddings
            zero["param_slice_mappings"] = [self._slice_mappings(buffer, rank) for buffer in self.buffers]
            zero["ds_version"] = version
        return {"optimizer_state_dict": zero, "ds_config": self.config, "ds_version": version}

    def _adam_state_dict(self, rank: int) -> dict[str, Any]:
        saved_states, saved_groups = self.source.adam(0)
        groups: list[dict[str, Any]] = [group | {"params": []} for group in saved_groups]
        for index, buffer in enumerate(self.buffers):
            groups[buffer.group]["params"].append(index)
        if self.layout.offload and not self.source.layout.offload:
            for group in groups:  # Offload swaps torch's Adam for DeepSpeed's, which needs this setting.
                group.setdefault("bias_correction", True)

        states: dict[int, dict[str, Any]] = {}
        if saved_states:  # There are none while fp16 overflows have skipped every update.
            moments = {kind: self.source.moments(kind) for kind in _MOMENTS if kind in saved_states[0]}
            for index, buffer in enumerate(self.buffers):
                states[index] = {kind: self._partition(buffer, tensors, rank) for kind, tensors in moments.items()}
                if "step" in saved_states[0]:
                    # Adam counts in place, so buffers that shared one tensor would count each update several times.
                    states[index]["step"] = copy.deepcopy(saved_states[0]["step"])
        return {"state": states, "param_groups": groups}

    def _partition(self, buffer: _Buffer, tensors: Mapping[str, Sharded], rank: int) -> torch.Tensor:
        """Return `rank`'s flat, padded partition of `buffer`, filled from `tensors`."""
        members = [tensors[name] for name in buffer.shapes]
        dtype = members[0].pieces[0].dtype
        if self.layout.stage == 3:
            return torch.cat([piece for member in members for piece in self._zero3_partition(member, rank, dtype)])
        pieces = []
        for member, gap in zip(members, buffer.gaps, strict=True):
            pieces += [*member.pieces, torch.zeros(gap, dtype=dtype)]
        start, size, padding = self._bounds(buffer, rank)
        return torch.cat([*cut(pieces, start, start + size), torch.zeros(padding, dtype=dtype)])

    def _zero3_partition(self, tensor: Sharded, rank: int, dtype: torch.dtype) -> list[torch.Tensor]:
        """Return the pieces of `rank`'s partition of one parameter under ZeRO-3, with its padding."""
        size = self.layout.partition_size(tensor.shape)
        pieces = cut(tensor.pieces, rank * size, (rank + 1) * size)
        return [*pieces, torch.zeros(size - sum(map(len, pieces)), dtype=dtype)]

    def _bounds(self, buffer: _Buffer, rank: int) -> tuple[int, int, int]:
        """Return the start, padded size and padding of `rank`'s partition of `buffer` under ZeRO-1 and -2."""
        values = sum(map(math.prod, buffer.shapes.values())) + sum(buffer.gaps)
        size = 2 * math.ceil(values / (2 * self.layout.ranks))
        start = rank * size
        padding = min(max(start + size - values, 0), size)
        return start, size, padding

    def _slice_mappings(self, buffer: _Buffer, rank: int) -> dict[str, _StandIn]:
        """Return where each parameter lies in a rank's ZeRO-1 or -2 partition, which `ds_to_universal` reads."""
        start, size, _ = self._bounds(buffer, rank)
        addresses, offset = {}, 0
        for (name, shape), gap in zip(buffer.shapes.items(), buffer.gaps, strict=True):
            low, high = max(offset, start), min(offset + math.prod(shape), start + size)
            if low < high:
                addresses[name] = _stand_in(
                    "deepspeed.utils.tensor_fragment.fragment_address", numel=high - low, start=low - start
                )
            offset += math.prod(shape) + gap
        return addresses

    def model_file(self, rank: int) -> dict[str, Any]:
        """Return the content of `rank`'s model_states file in the new layout.

        ZeRO-1 and -2 have one, with the whole model. ZeRO-3 has one for each rank, with an empty tensor in place of
        each parameter, and with the rank's share of the frozen ones.
        """
        engine, frozen = self.source.engine, self._frozen()
        module = copy.copy(self.module)
        if (self.layout.stage == 3) != (self.source.layout.stage == 3):
            self._convert_module(module, self.masters | frozen)

        frozen_shapes = fragments = None
        if self.layout.stage > 1 and (frozen or engine.get("frozen_param_shapes") is not None):
            frozen_shapes, fragments = {name: tensor.shape for name, tensor in frozen.items()}, {}
            for name, tensor in frozen.items():
                if self.layout.stage == 3:
                    dtype = self.module[name].dtype
                    fragments[name] = torch.cat(self._zero3_partition(tensor, rank, dtype)).to(dtype)
                else:
                    fragments[name] = module[name]
        return engine | {
            "module": module,
            "param_shapes": [buffer.shapes for buffer in self.buffers],
            "frozen_param_shapes": frozen_shapes,
            "frozen_param_fragments": fragments,
            "dp_world_size": self.layout.ranks,
            "ds_config": self.config,
        }

    def _frozen(self) -> dict[str, Sharded]:
        """Return the frozen parameters that the source checkpoint holds, by name."""
        if self.source.layout.stage == 3:
            return self.source.frozen_shares()
        names = self.source.engine.get("frozen_param_shapes")
        # ZeRO-1 does not list them, so they are what is left of the model. The scales of 4-bit weights would be too.
        if names is None and not self.quantized:
            others = {*self.masters, *self.source.engine["buffer_names"], *self.tied}
            names = [name for name, value in self.module.items() if torch.is_tensor(value) and name not in others]
        return {name: Sharded(self.module[name].shape, [self.module[name]]) for name in names or ()}

    def _convert_module(self, module: dict[str, Any], parameters: Mapping[str, Sharded]) -> None:
        """Change the model's state dict from ZeRO-3's form to that of the other stages, or back."""
        if self.quantized:
            raise Unreadable("its base model is quantized, so it cannot move to or from ZeRO-3")
        if self.layout.stage == 3:
            for name in [*parameters, *self.tied]:
                if name in module:
                    module[name] = torch.empty(0, dtype=module[name].dtype)
            return
        for name, tensor in parameters.items():
            if tensor.pieces:  # A parameter of no values has none.
                module[name] = torch.cat([piece.to(module[name].dtype) for piece in tensor.pieces])
            module[name] = module[name].view(tuple(tensor.shape))
        for name, first_name in self.tied.items():
            if first_name in parameters:
                module[name] = module[first_name]
            else:  # When DeepSpeed leaves the frozen parameters out, it overlooks their further names.
                module.pop(name, None)


def _write_zero(source: Path, target: Path, config: Mapping[str, Any], layout: Layout) -> None:
    """Convert DeepSpeed's files in `source` to `layout`, and write them to the new folder `target`."""
    target.mkdir()
    for rank in range(layout.ranks):
        # Opened anew for each rank: pages that stay mapped count against a job's memory limit on some clusters.
        files = ZeroFiles(source)
        writer = _ZeroWriter(files, config, layout)
        if layout.stage == 3 or rank == 0:
            save_pickle(writer.model_file(rank), target / _model_file_name(rank, layout.stage))
        save_pickle(writer.optimizer_file(rank), target / _optimizer_file_name(rank, files.bf16))


# ---- 6. The files of Trainer and accelerate -------------------------------------------------------------------------

_RANDOM_STATES = ("rng_state*.pth", "random_states_*.pkl")  # Trainer's and accelerate's, one for each rank.
_OTHER_STATES = ("optimizer*.pt", "optimizer*.bin", "scheduler*.pt", "scheduler*.bin", "custom_checkpoint_*.pkl")
# An entry that is added to a scheduler's state on one rank, where the count alone would not tell.
_ONCE_PER_UPDATE = "steps_once_per_update"


def _glob(folder: Path, patterns: Sequence[str]) -> list[Path]:
    return sorted(path for pattern in patterns for path in folder.glob(pattern))


def _random_state_files(rank: int, ranks: int) -> tuple[str, str]:
    return "rng_state.pth" if ranks == 1 else f"rng_state_{rank}.pth", f"random_states_{rank}.pkl"


def _trainer_state(folder: Path) -> dict[str, Any]:
    try:
        state = json.loads((folder / "trainer_state.json").read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return state if isinstance(state, dict) else {}


def _require_complete(folder: Path) -> None:
    """Raise `Incomplete` if a file that a resume needs is missing from the checkpoint or cut short."""
    zero, random_states = find_zero(folder), list(_RANDOM_STATES)
    if zero is not None:
        ranks, stage = zero.layout.ranks, zero.layout.stage
        for rank in range(ranks):
            _require_torch_file(zero.folder / _model_file_name(rank, stage))
            if stage > 0:
                _require_torch_file(zero.folder / _optimizer_file_name(rank, zero.bf16))
        # A run that saved over a half-written checkpoint of more ranks has left the other ranks' files as they were.
        random_states = [name for rank in range(ranks) for name in _random_state_files(rank, ranks)]
    elif not _glob(folder, ("optimizer.pt", "optimizer.bin", "optimizer_0")):
        raise Incomplete("it has no optimizer state")
    for path in _glob(folder, [*random_states, *_OTHER_STATES]):
        _require_torch_file(path)
    # Each trainer's last file shows that its save ended. A script that calls DeepSpeed itself has neither.
    if _glob(folder, ("training_args.bin", "trainer_state.json")):
        if "global_step" not in _trainer_state(folder):
            raise Incomplete("trainer_state.json is missing or cut short")
        if zero is not None and not (folder / "latest").is_file():
            raise Incomplete("the file `latest` is missing")
        if zero is None or zero.engine.get("lr_scheduler") is None:
            _require_torch_file(folder / "scheduler.pt")
    elif zero is None or zero.folder.name == "pytorch_model":
        _require_torch_file(folder / "random_states_0.pkl")


def saved_ranks(folder: Path, zero: ZeroFiles | None) -> int | None:
    if zero is not None:
        return zero.layout.ranks
    return len(_glob(folder, _RANDOM_STATES)) or None


def saved_global_batch(folder: Path, zero: ZeroFiles | None) -> int | None:
    """Return the checkpoint's examples per update, or None. accelerate records it only under DeepSpeed."""
    with suppress(Unreadable):
        if zero is not None:
            size = zero.engine["ds_config"].get("train_batch_size")
            if isinstance(size, int | float):
                return int(size)
            steps, samples = zero.engine.get("global_steps"), zero.engine.get("global_samples")
            return samples // steps if steps and samples and samples % steps == 0 else None
        arguments = load_pickle(folder / "training_args.bin")
        # The random-state files would undercount the ranks where each node saved to a disk of its own.
        processes = getattr(getattr(arguments, "distributed_state", None), "num_processes", None)
        ranks = processes or saved_ranks(folder, zero)
        accumulation = getattr(arguments, "gradient_accumulation_steps", None)
        # Trainer's state has the size in use, which `auto_find_batch_size` and DataParallel make differ from the flag.
        batch = _trainer_state(folder).get("train_batch_size")
        if ranks and accumulation and batch:
            return ranks * accumulation * batch
    return None


def _saved_step(folder: Path) -> int:
    if state := _trainer_state(folder):
        return state["global_step"]
    if zero := find_zero(folder):
        return zero.engine["global_steps"]
    if named := re.fullmatch(r"(?:checkpoint-|step_)(\d+)", folder.name):
        return int(named[1])
    return max((int(state["step"]) for state in load_dict(folder / "optimizer.bin")["state"].values()), default=0)


def _copy_trainer_files(source: ZeroFiles, target: Path, ranks: int, inexact: bool) -> None:
    """Copy all but DeepSpeed's files to `target`, with random states and the scheduler adapted to `ranks`."""
    folder = source.folder.parent
    left_out = {*_tag_folders(folder), *_glob(folder, _RANDOM_STATES), folder / "latest_universal"}
    for path in set(folder.iterdir()) - left_out:
        # Not hard links: a trainer saves over a file in place, which would change both. Nor read-only modes.
        if path.is_dir():
            shutil.copytree(path, target / path.name, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(path, target / path.name)
    (target / "latest").write_text(source.folder.name)
    for rank in range(ranks):
        _copy_random_state(folder, source.layout.ranks, target, ranks, rank)
    if ranks != source.layout.ranks:
        for path in target.glob("scheduler*.bin"):
            save_pickle(_rescaled_scheduler(folder / path.name, source, ranks, inexact), path)


def _copy_random_state(source: Path, old_ranks: int, target: Path, ranks: int, rank: int) -> None:
    """Copy one rank's random state to `target`. A rank that is new borrows an old one's."""
    old_trainer, old_accelerate = _random_state_files(rank % old_ranks, old_ranks)
    new_trainer, new_accelerate = _random_state_files(rank, ranks)
    if (source / old_trainer).is_file():
        shutil.copyfile(source / old_trainer, target / new_trainer)
    if (source / old_accelerate).is_file():
        # accelerate updates when `step`, its count of micro-batches, is a multiple of the accumulation. Under another
        # accumulation the old count would cut the first update short.
        save_pickle(load_dict(source / old_accelerate) | {"step": 0}, target / new_accelerate)


def _rescaled_scheduler(path: Path, source: ZeroFiles, ranks: int, inexact: bool) -> dict[str, Any]:
    """Return the scheduler's state in `path`, with its step count scaled to `ranks` where that is needed.

    By default accelerate steps a scheduler once for each rank, and scripts lengthen their schedule to match.
    """
    state, old_ranks = load_dict(path), source.layout.ranks
    count, steps = state.get("last_epoch", 0), source.engine["global_steps"]
    marked = state.pop(_ONCE_PER_UPDATE, False)
    if marked or count not in (steps * old_ranks, (steps - source.engine["skipped_steps"]) * old_ranks):
        # torch's schedulers keep an entry that they do not know, so later checkpoints have it too.
        return state | {_ONCE_PER_UPDATE: True} if ranks == 1 else state
    if "lr_lambdas" not in state:
        _require_inexact(
            inexact,
            f"{path} holds the length of its schedule, which accelerate goes through once for each rank in every "
            f"update. On other than {old_ranks} ranks the learning rate will follow it at another pace.",
        )
        return state
    if old_ranks == 1:
        logger.warning(
            f"The scheduler's count goes from {count} to {count * ranks}, since accelerate steps it once for each "
            f"rank. If your script steps it only once in an update, set its `last_epoch` back to {count} after "
            "`load_state`."
        )
    return state | {"last_epoch": count // old_ranks * ranks}


# ---- 7. `reshard`, which converts a checkpoint ----------------------------------------------------------------------


def reshard(
    source: str | Path,
    target: str | Path,
    ranks: int,
    stage: int | None = None,
    deepspeed: DeepSpeedConfig | None = None,
    inexact: bool = False,
) -> Layout:
    """Write the checkpoint `source` as a new folder `target`, which stock DeepSpeed loads on `ranks` ranks.

    `deepspeed` is the config that the run will resume with, as a file or a dict, and `stage` overrides its stage.
    Without them, the checkpoint's own settings stay. `inexact` accepts a learning rate that changes pace.
    """
    source, target = Path(source), Path(target)
    with _as_reshard_error(f"{source} cannot be resharded"):
        if re.match(r"[a-z][a-z0-9+.:-]+:/", str(target), re.IGNORECASE):  # `Path` leaves one slash of "s3://".
            raise Unreadable(f"the target {target} is a URL. Give a local path, and upload it afterwards")
        if not source.is_dir():
            raise Unreadable("it is not a folder")
        zero = find_zero(source)
        if zero is None:
            raise Unreadable(
                "it has no DeepSpeed files in a subfolder. Name one checkpoint, such as out/checkpoint-1200, and not a "
                "folder above or within it. A steadytune checkpoint resumes on any layout as it is"
            )
        _require_complete(source)
        config = _resumed_config(zero, stage, deepspeed)
        _check_convertible(zero, config)
        layout = _checked_layout(config, ranks)
        if target.resolve().is_relative_to(source.resolve()):
            raise Unreadable(f"the target {target} is within it")
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise Unreadable(f"the target {target} already exists")
        _warn_of_adapter_dtype(zero, layout)
        with _atomic_folder(target.resolve()) as partial:
            _copy_trainer_files(zero, partial, ranks, inexact)
            _write_zero(zero.folder, partial / zero.folder.name, config, layout)
    return layout


def _resumed_config(zero: ZeroFiles, stage: int | None, deepspeed: DeepSpeedConfig | None) -> dict[str, Any]:
    """Return the checkpoint's DeepSpeed config with the new run's ZeRO settings. Its batch sizes stay, as a record."""
    config = dict(zero.engine["ds_config"])
    if deepspeed is not None:
        given = _read_config(deepspeed)
        config.pop("data_types", None)
        config["zero_optimization"] = {}
        config |= {section: given[section] for section in ("zero_optimization", "data_types") if section in given}
    if stage is None and config.get("zero_optimization", {}).get("stage") == "auto":
        stage = zero.layout.stage
    if stage is not None:
        config["zero_optimization"] = {**config.get("zero_optimization", {}), "stage": stage}
    return config


def _read_config(deepspeed: DeepSpeedConfig) -> Mapping[str, Any]:
    if isinstance(deepspeed, Mapping):
        return deepspeed
    try:
        # Trainer's flag takes the JSON itself too.
        config = json.loads(str(deepspeed) if str(deepspeed).startswith("{") else Path(deepspeed).read_bytes())
    except (OSError, ValueError) as error:
        raise ReshardError(f"The DeepSpeed config {deepspeed} cannot be read: {error}.") from error
    if not isinstance(config, dict) or not isinstance(config.get("zero_optimization", {}), dict):
        raise ReshardError(f"The DeepSpeed config {deepspeed} and its zero_optimization must be JSON objects.")
    return config


def _checked_layout(config: Mapping[str, Any], ranks: int) -> Layout:
    if ranks < 1:
        raise ReshardError(f"The number of ranks must be at least 1, not {ranks}.")
    layout = Layout.from_config(config, ranks)
    if layout.stage not in (1, 2, 3):
        raise ReshardError(f"The ZeRO stage to resume with must be 1, 2 or 3, not {layout.stage!r}.")
    return layout


@contextmanager
def _atomic_folder(target: Path) -> Iterator[Path]:
    """Yield a hidden folder to write in, and rename it to `target` once all of it is on the disk."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".resharding-", dir=target.parent) as hidden:
        partial = Path(hidden, target.name)
        partial.mkdir()
        yield partial
        for path in partial.rglob("*"):
            if path.is_file():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
        partial.rename(target)


# ---- 8. `prepare_resume`, the call for a script ---------------------------------------------------------------------

# Trainer finds and prunes `checkpoint-*` directly in its output folder, and does not upload names that start with "_".
_COPIES = "_resharded"
# Trainer's name, those of accelerate's examples, and that of accelerate's automatic naming.
_CHECKPOINT_NAME = re.compile(r"(checkpoint-|step_|epoch_|checkpoint_)(\d+)")


class Resume(NamedTuple):
    folder: str | None  # For `resume_from_checkpoint` or `load_state`. None if the run is new.
    accumulation: int  # The gradient accumulation to train with.
    step: int  # The updates that have been made.


def prepare_resume(
    output_dir: str | Path,
    per_device_batch: int,
    accumulation: int,
    deepspeed: DeepSpeedConfig | None = None,
    *,
    stage: int | None = None,
    ranks: int | None = None,
    inexact: bool = False,
) -> Resume:
    """Find the newest whole checkpoint in `output_dir`, and reshard it if this run has another layout.

    Call it on every rank. It needs no process group: the first rank to come converts, and the others wait for a lock.
    `accumulation` is for a new run; a resumed one gets the value that keeps its global batch. `deepspeed`, `stage` and
    `ranks` describe this run, and default to what the launcher says. A resume that would skip or repeat examples, or
    change the learning rate's pace, is refused unless `inexact` is set.
    """
    if ranks is None:
        joined = torch.distributed.is_available() and torch.distributed.is_initialized()
        ranks = torch.distributed.get_world_size() if joined else int(os.environ.get("WORLD_SIZE", 1))
    for name, value in {"per_device_batch": per_device_batch, "accumulation": accumulation, "ranks": ranks}.items():
        if value < 1:
            raise ReshardError(f"{name} must be at least 1, not {value}.")

    output_dir = Path(output_dir)
    with _as_reshard_error(f"The run in {output_dir} cannot be resumed"):
        folder = _newest_complete(output_dir)
    if folder is None:
        return Resume(None, accumulation, 0)
    with _as_reshard_error(f"{folder} cannot be resumed"):
        zero, step, config = find_zero(folder), _saved_step(folder), _launched_config(deepspeed)
        accumulation = _keep_global_batch(folder, step, per_device_batch, accumulation, ranks, inexact)
        if zero is not None and zero.layout.stage > 0:
            folder = _loadable_folder(zero, _resumed_config(zero, stage, config), ranks, accumulation, inexact)
        elif stage or (config is not None and Layout.from_config(config, ranks).stage):
            raise Unreadable("it was saved without ZeRO, and only ZeRO's files are converted")
    return Resume(str(folder), accumulation, step)


def _launched_config(deepspeed: DeepSpeedConfig | None) -> dict[str, Any] | None:
    """Return this run's DeepSpeed config, if any, with "auto" filled in from accelerate's launcher as it will be."""
    stage = os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE")
    if deepspeed is None and os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none") != "none":
        deepspeed = os.environ["ACCELERATE_DEEPSPEED_CONFIG_FILE"]
    if deepspeed is None:
        if stage is None:
            return None
        deepspeed = {"zero_optimization": {"stage": "auto", "offload_optimizer": {"device": "auto"}}}

    config = copy.deepcopy(dict(_read_config(deepspeed)))
    zero = config.get("zero_optimization", {})
    if stage is not None and zero.get("stage") == "auto":
        zero["stage"] = int(stage)
    offload = zero.get("offload_optimizer") or {}
    if offload.get("device") == "auto":
        offload["device"] = os.environ.get("ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE", "none")
    return config


def _newest_complete(output_dir: Path) -> Path | None:
    """Return the newest complete checkpoint in `output_dir`, or None. Warn of the newer ones that are skipped."""
    # The numbers of `step_N` and `epoch_N` do not compare, so each kind of name puts its newest checkpoint forward.
    by_kind: dict[str, list[tuple[int, Path]]] = {}
    for path in _glob(output_dir, ("*", "checkpoints/checkpoint_*")):
        if path.is_dir() and (named := _CHECKPOINT_NAME.fullmatch(path.name)):
            by_kind.setdefault(named[1], []).append((int(named[2]), path))
    # Under ZeRO-3, `Trainer.save_model` may leave DeepSpeed's files in the output folder too, with no random state.
    final_model = (output_dir / "training_args.bin").exists() and not _glob(output_dir, _RANDOM_STATES)
    if not by_kind and _tag_folders(output_dir) and not final_model:
        raise Unreadable("it is a checkpoint itself. Name the folder that holds it, or convert it with `reshard`")

    whole, problems = [], {}
    for numbered in by_kind.values():
        for _, folder in sorted(numbered, reverse=True):
            try:
                _require_complete(folder)
            except Incomplete as problem:
                problems[folder] = problem
            else:
                whole.append(folder)
                break
    for folder, reason in problems.items():
        # A save that ended was not interrupted. Starting over would overwrite what may be all that is left of the run.
        if not whole and (_trainer_state(folder) or zipfile.is_zipfile(folder / "random_states_0.pkl")):
            raise Unreadable(f"no checkpoint is whole. In {folder.name}, {reason}. To start over, use another folder")
        _warn_on_rank_zero(f"Skipping {folder}, which is not whole: {reason}.")
    return max(whole, key=_saved_step, default=None)


def _keep_global_batch(
    folder: Path, step: int, per_device_batch: int, accumulation: int, ranks: int, inexact: bool
) -> int:
    """Return the gradient accumulation that keeps the checkpoint's global batch. If none does, require `inexact`."""
    zero = find_zero(folder)
    old_batch = saved_global_batch(folder, zero)
    if old_batch is None:
        if saved_ranks(folder, zero) != ranks:
            _require_inexact(
                inexact,
                f"{folder} was saved on another number of ranks, and does not record its global batch. Unless you keep "
                "ranks x batch x accumulation the same, the run will not continue at the same place in the data.",
            )
        return accumulation
    fitting = max(round(old_batch / (ranks * per_device_batch)), 1)
    new_batch = ranks * per_device_batch * fitting
    if new_batch != old_batch:
        moved = step * (new_batch - old_batch)
        advice = f"A number of ranks that divides {old_batch} avoids this."
        if old_batch % ranks == 0:
            advice = f"A per-device batch of {math.gcd(old_batch // ranks, per_device_batch)} avoids this."
        _require_inexact(
            inexact,
            f"No gradient accumulation keeps the global batch of {old_batch}. It becomes {new_batch} (ranks x batch x "
            f"accumulation = {ranks} x {per_device_batch} x {fitting}). The place in the data is found as updates x "
            f"global batch, so after {step} updates about {abs(moved):,} examples are "
            f"{'skipped' if moved > 0 else 'repeated'}, and the number of updates in an epoch changes. {advice}",
        )
    elif fitting != accumulation:
        _warn_on_rank_zero(
            f"Gradient accumulation goes from {accumulation} to {fitting}, to keep the global batch of {old_batch}."
        )
    return fitting


def _loadable_folder(zero: ZeroFiles, config: Mapping[str, Any], ranks: int, accumulation: int, inexact: bool) -> Path:
    """Return the checkpoint's own folder if this run can load it, or else a resharded copy, made only once."""
    source, layout = zero.folder.parent, _checked_layout(config, ranks)
    # Under automatic naming, accelerate takes all that is in `checkpoints/` for a checkpoint.
    automatic = source.name.startswith("checkpoint_") and source.resolve().parent.name == "checkpoints"
    copies = (source.resolve().parents[1] if automatic else source.parent) / _COPIES
    _warn_of_best_checkpoint(source, layout)

    micro_batches = 0
    if (source / "random_states_0.pkl").is_file():
        micro_batches = load_dict(source / "random_states_0.pkl").get("step", 0)
    if layout == zero.layout and micro_batches % accumulation == 0:  # See `_copy_random_state`.
        shutil.rmtree(copies, ignore_errors=True)
        return source

    # The name ties the copy to these very files. It ends in the source's name, from which scripts read the step.
    files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(zero.folder.iterdir())]
    digest = hashlib.sha256(repr((source.name, files, layout)).encode()).hexdigest()[:8]
    target = copies / f"zero{layout.stage}-on-{ranks}-{digest}" / source.name
    copies.mkdir(exist_ok=True)
    with FileLock(copies / "lock"):
        if not target.exists():
            for old_copy in copies.glob("zero*"):
                shutil.rmtree(old_copy)
            logger.warning("Resharding %s from %s to %s, as %s.", source, zero.layout, layout, target)
            reshard(source, target, ranks, deepspeed=config, inexact=inexact)
    return target


def _warn_of_best_checkpoint(folder: Path, layout: Layout) -> None:
    """Warn if Trainer's best checkpoint has another layout, since `load_best_model_at_end` loads it as it is."""
    best = _trainer_state(folder).get("best_model_checkpoint")
    with suppress(Unreadable):
        if best and (zero := find_zero(Path(best))) and zero.layout != layout:
            _warn_on_rank_zero(
                f"The best checkpoint so far, {best}, was saved under {zero.layout}. If it is still the best when the "
                "run ends, `load_best_model_at_end` will fail. Turn that off, and take the best model from its folder."
            )


# ---- 9. The command line --------------------------------------------------------------------------------------------


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Convert a DeepSpeed checkpoint for another GPU count or ZeRO stage.")
    parser.add_argument("source", type=Path, help="a checkpoint, such as out/checkpoint-1200; it is only read")
    parser.add_argument("target", type=Path, help="the new folder to write")
    parser.add_argument("--ranks", type=int, required=True, help="the number of GPUs to resume on")
    parser.add_argument("--stage", type=int, choices=(1, 2, 3), help="the ZeRO stage to resume with, if it changes")
    parser.add_argument("--deepspeed", metavar="FILE", help="the DeepSpeed config to resume with, if it changes")
    parser.add_argument("--inexact", action="store_true", help="accept a learning rate that changes pace")
    given = parser.parse_args(argv)
    try:
        layout = reshard(**vars(given))
    except ReshardError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    print(f"Wrote {given.target}, for {layout}.")
    if batch := saved_global_batch(given.source, find_zero(given.source)):
        print(f"To continue at the same place in the data, keep ranks x batch x accumulation at {batch}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
