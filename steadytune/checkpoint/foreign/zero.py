"""DeepSpeed's ZeRO shards, as one tensor for each parameter.

Each rank saves flat fp32 buffers, and Adam's moments in the same layout. Under ZeRO-1 and -2 a parameter group is
flattened and then split among the ranks. Under ZeRO-3 each parameter is padded and split, and a rank lays its pieces
end to end, in one buffer for each sub-group.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from .adam import adam_step
from .pickles import load_dict
from .saved import MOMENTS, AdamState, Saved, Unreadable, cut, from_pieces
from .weights import Weights, from_state_dict

_Buffers = Sequence[Sequence[torch.Tensor]]  # By rank, then by group or sub-group.


def find_zero(folder: Path) -> "Zero | None":
    """The ZeRO files in `folder`: Trainer puts them in `global_stepN/`, and accelerate in `pytorch_model/`."""
    tags = sorted({path.parent for path in folder.glob("*/*mp_rank_*_states.pt")})
    if len(tags) > 1 and (folder / "latest").is_file():
        latest = (folder / "latest").read_text().strip()
        tags = [tag for tag in tags if tag.name == latest] or tags
    return Zero(tags[-1]) if tags else None


class Zero:
    """Files open on first use, so that a damaged one costs only what is in it. Any member may raise `Unreadable`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @cached_property
    def engine(self) -> dict[str, Any]:
        """What DeepSpeed recorded beside the optimizer: its config, counters and parameter names."""
        paths = sorted(self._folder.glob("*mp_rank_00_model_states.pt"))
        if not paths:
            raise Unreadable(f"{self._folder.name} has no model_states file")
        engine = load_dict(paths[0])
        if engine.get("mp_world_size", 1) != 1:
            raise Unreadable("it was split by tensor or pipeline parallelism")
        return engine

    @property
    def stage(self) -> int:
        return self.engine.get("ds_config", {}).get("zero_optimization", {}).get("stage", 0)

    def working_weights(self) -> Weights:
        """The copy, often in 16 bits, that the forward pass used. ZeRO-3 saves it for frozen parameters only."""
        if self.stage != 3:
            return Weights(from_state_dict(self.engine["module"]))
        shapes = self.engine.get("frozen_param_shapes")
        if not shapes:
            raise Unreadable("ZeRO-3 keeps no other copy of the weights")
        fragments = [
            load_dict(self._folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")["frozen_param_fragments"]
            for rank in range(len(self._shards))
        ]
        return Weights({name: from_pieces(shapes[name], [each[name] for each in fragments]) for name in shapes})

    def masters(self) -> Weights:
        return Weights(self._unflatten(self._master_buffers()), all_trained=True)

    def adam(self) -> AdamState:
        states, groups = zip(*map(_base_optimizer, self._shards), strict=True)
        step = adam_step([state for rank in states for state in rank], groups[0])
        moments = {kind: self._unflatten([[state[kind] for state in rank] for rank in states]) for kind in MOMENTS}
        return AdamState(moments, step)

    def loss_scale(self) -> float | None:
        fp16 = self.engine.get("ds_config", {}).get("fp16", {}).get("enabled")
        return getattr(self._shards[0].get("loss_scaler"), "cur_scale", None) if fp16 else None

    @cached_property
    def _shards(self) -> list[dict[str, Any]]:
        if not self.engine.get("param_shapes"):
            raise Unreadable("DeepSpeed ran without ZeRO, and only ZeRO's optimizer files are read")
        prefix = "bf16_" if any(self._folder.glob("bf16_zero_pp_rank_*")) else ""

        def shard(rank: int) -> dict[str, Any]:
            path = self._folder / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
            content = load_dict(path)
            if "optimizer_state_dict" not in content:
                raise Unreadable(f"{path.name} is not a ZeRO optimizer file")
            return content["optimizer_state_dict"]

        first = shard(0)
        count = first["partition_count"]
        counts = set(count) if isinstance(count, list) else {count}
        if len(counts) > 1:
            raise Unreadable("it was split by expert parallelism")
        return [first, *map(shard, range(1, counts.pop()))]

    def _master_buffers(self) -> _Buffers:
        key = "fp32_flat_groups" if self.stage == 3 else "single_partition_of_fp32_groups"
        buffers = [shard.get(key) for shard in self._shards]
        if not all(rank and all(isinstance(buffer, torch.Tensor) for buffer in rank) for rank in buffers):
            raise Unreadable("its optimizer files hold no weights, as happens with NVMe offload")
        return [shard[key] for shard in self._shards]

    def _unflatten(self, buffers: _Buffers) -> dict[str, Saved]:
        groups = self.engine["param_shapes"]
        if self.stage == 3:
            return _join_parameters(buffers, {name: shape for group in groups for name, shape in group.items()})
        return _join_groups(buffers, groups, self._shards[0].get("param_alignment_paddings"))


def _base_optimizer(shard: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
    """One rank's state for each flat buffer, in the buffers' order, and its parameter groups."""
    base = shard.get("base_optimizer_state") or shard.get("optimizer_state_dict")
    if not base:
        raise Unreadable("Adam's state was removed from its optimizer files")
    if isinstance(base, list):  # With `elastic_checkpoint`.
        return base, [{"step": shard["base_optimizer_state_step"]}] if "base_optimizer_state_step" in shard else []
    groups = base["param_groups"]
    return [base["state"][key] for group in groups for key in group["params"] if key in base["state"]], groups


def _join_parameters(buffers: _Buffers, shapes: Mapping[str, Sequence[int]]) -> dict[str, Saved]:
    tensors, offset = {}, 0
    for name, shape in shapes.items():
        share = -(-math.prod(shape) // len(buffers))
        tensors[name] = from_pieces(shape, [part for rank in buffers for part in cut(rank, offset, offset + share)])
        offset += share
    for rank in buffers:
        _check_size(rank, offset, slack=0)
    return tensors


def _join_groups(
    buffers: _Buffers, groups: Sequence[Mapping[str, Sequence[int]]], paddings: Sequence[Sequence[int]] | None
) -> dict[str, Saved]:
    if any(len(rank) != len(groups) for rank in buffers):
        raise Unreadable("its optimizer files do not hold every parameter group")
    tensors = {}
    for index, shapes in enumerate(groups):
        partitions, offset = [rank[index] for rank in buffers], 0
        for position, (name, shape) in enumerate(shapes.items()):
            tensors[name] = from_pieces(shape, cut(partitions, offset, offset + math.prod(shape)))
            offset += math.prod(shape) + (paddings[index][position] if paddings else 0)
        # A group is padded to a multiple of twice the rank count. The moments keep that tail; the weights may not.
        _check_size(partitions, offset, slack=2 * len(buffers) - 1)
    return tensors


def _check_size(buffers: Sequence[torch.Tensor], wanted: int, slack: int) -> None:
    found = sum(buffer.numel() for buffer in buffers)
    if not wanted <= found <= wanted + slack:
        raise Unreadable(f"its optimizer files hold {found:,} values where its parameters need {wanted:,}")
