"""Every use of DeepSpeed's private attributes. The version range in pyproject.toml is as narrow as it is for them."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from ...state import Kind, Slice

_PREFETCH_LIMIT = "_PartitionedParameterCoordinator__max_n_available_params"


def skip_shared_memory_extension() -> None:
    """Keep DeepSpeed on a CPU from compiling its shared-memory all-reduce, which takes minutes and serves inference."""
    import deepspeed

    for name in deepspeed.ops.__compatible_ops__:
        if "shm" in name:
            deepspeed.ops.__compatible_ops__[name] = False


def use_default_group() -> None:
    """Have DeepSpeed use torch's default process group. Its own copy would lack our timeout, and outlive the group."""
    from deepspeed.utils import groups

    groups._WORLD_GROUP = torch.distributed.group.WORLD


def _is_stage3(zero: Any) -> bool:
    return hasattr(zero, "fp32_partitioned_groups_flat")


def masters(zero: Any) -> list[torch.Tensor]:
    """Return the flat fp32 master weights that ZeRO's inner optimizer steps."""
    return zero.fp32_partitioned_groups_flat if _is_stage3(zero) else zero.single_partition_of_fp32_groups


def slices(zero: Any, parameters: Mapping[str, Any], kind: Kind, rank: int) -> Iterator[Slice]:
    """Yield this rank's shard of each parameter's master weight or Adam moment, without DeepSpeed's padding.

    Its public setters fail on that padding, which it adds where the ranks do not divide a size.
    """
    for name, parameter in parameters.items():
        if _is_stage3(zero):
            group, offset, size = zero.grad_position[zero.get_param_id(parameter)]
            start = min(rank * size, parameter.ds_numel)
            size = min(size, parameter.ds_numel - start)
        elif (mapping := parameter._hp_mapping) is not None:
            group, offset = mapping.param_group_index, mapping.hp_fragment_address.start
            start, size = mapping.lp_fragment_address.start, mapping.lp_fragment_address.numel
        else:
            continue
        master = masters(zero)[group]
        flat = master if kind == "weight" else zero.optimizer.state[master][kind]
        yield Slice(name, start, (flat.detach()[offset : offset + size],))


def refresh_working_weights(zero: Any) -> None:
    """Copy the fp32 master weights to those that the model computes with, as the end of a step does."""
    from deepspeed.accelerator import get_accelerator

    if not _is_stage3(zero):
        zero.update_lp_params()
        return
    zero._partition_all_parameters()
    for group in range(len(masters(zero))):
        zero._reassign_or_swap_out_partitioned_parameters(group)
    # ZeRO-3 gathers on a stream of its own, which does not wait for these copies.
    get_accelerator().synchronize()
    if zero.persistent_parameters:
        zero.persistent_parameters[0].all_gather(zero.persistent_parameters)


@contextmanager
def keeping_weights_gathered(zero: Any, parameters: Iterable[Any]) -> Iterator[None]:
    """Have ZeRO-3 keep each weight, once gathered, until the optimizer's step or the block's end partitions them."""
    # A module's hooks leave a parameter alone that is marked as another module's to release.
    marked = [parameter for parameter in parameters if not parameter.is_external_param]
    for parameter in marked:
        parameter.is_external_param = True
    coordinator = zero._get_param_coordinator()
    limit = getattr(coordinator, _PREFETCH_LIMIT)
    setattr(coordinator, _PREFETCH_LIMIT, sys.maxsize)
    yield
    for parameter in marked:
        parameter.is_external_param = False
    setattr(coordinator, _PREFETCH_LIMIT, limit)
    zero._partition_all_parameters()


def loss_scale(zero: Any) -> dict[str, float]:
    """Return the state of DeepSpeed's fp16 loss scaler, as checkpoints store it."""
    scaler = zero.loss_scaler
    if not scaler.dynamic:
        return {"scale": scaler.cur_scale}
    clean_steps = scaler.cur_iter - scaler.last_overflow_iter - 1
    return {"scale": scaler.cur_scale, "clean_steps": clean_steps, "hysteresis": scaler.cur_hysteresis}


def set_loss_scale(zero: Any, saved: Mapping[str, float]) -> None:
    """Restore DeepSpeed's fp16 loss scaler from a checkpoint's state, unless its scale is static."""
    scaler = zero.loss_scaler
    if scaler.dynamic:
        scaler.cur_scale = saved["scale"]
        scaler.cur_iter, scaler.last_overflow_iter = saved.get("clean_steps", 0), -1
        scaler.cur_hysteresis = saved.get("hysteresis", scaler.cur_hysteresis)
