"""FSDP2: each rank holds a range of the rows of every weight."""

import math
import os
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from ..data.batching.pack import Pack
from ..distributed.world import World
from ..model.architecture import blocks
from ..model.parameters import trainable_parameters
from .interface import Update, optimizer_threads
from .torch_engine import TorchEngine


class FsdpEngine(TorchEngine):
    def _place(self) -> None:
        """Cast and shard the model with `fully_shard`, a block at a time."""
        world = self._world
        with world.fail_together():
            self._units = blocks(self._objective.model, self._config.block_classes)
        hosts = world.all_gather(socket.gethostname())
        on_node = int(os.environ.get("LOCAL_WORLD_SIZE", hosts.count(hosts[0])))
        self._shards = on_node if self._layout.hybrid else world.size
        self.replica = (world.rank // self._shards, world.size // self._shards)
        device, mesh = world.device, _mesh(world, self._shards)
        for group in [None, *mesh.get_all_groups()]:  # As for DDP's buckets, NCCL allocates while there is room.
            dist.all_reduce(torch.zeros(1, device=device), group=group)
        precision = MixedPrecisionPolicy(self._dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        offload = CPUOffloadPolicy(device.type == "cuda") if self._layout.offload_weights else OffloadPolicy()
        # Inner units first, and each cast only when its turn comes, so that no rank holds the whole model.
        for unit in [*reversed(self._units), self._objective]:
            self._cast(unit)
            fully_shard(unit, mesh=mesh, mp_policy=precision, offload_policy=offload, reshard_after_forward=False)
            _zero_unused_gradients(unit)
            if self._trained_dtype != torch.float32:
                _keep_gradients_in_fp32(unit)
        self.keep_between_micro_batches(weights=False, gradients=False)

    def keep_between_micro_batches(self, weights: bool, gradients: bool) -> None:
        # Without resharding after the forward pass, all weights are gathered at the peak anyway.
        self._keep_weights, self._keep_gradients = weights or self._layout.stage < 3, gradients
        unit: Any
        for unit in self._units:
            unit.set_reshard_after_forward(not self._keep_weights, recurse=False)

    def backward(self, pack: Pack, weight: float, last: bool) -> torch.Tensor:
        """Accumulate a micro-batch's gradient and return its weighted loss, with the collectives that are due."""
        root: Any = self._objective
        root.set_reshard_after_backward(last or not self._keep_weights)
        root.set_reshard_after_backward(last, recurse=False)  # The embedding is needed again at once.
        root.set_requires_gradient_sync(last or not self._keep_gradients)
        # Until the nodes have summed their gradients, FSDP2 holds them on the device, which offload is there to spare.
        root.set_requires_all_reduce(last or self._layout.offload_optimizer)
        return super().backward(pack, weight, last)

    def update(self, loss: torch.Tensor, learning_rate: float) -> Update:
        with optimizer_threads(self._layout.offload_optimizer):
            return super().update(loss, learning_rate)

    def _local(self, tensor: Any) -> tuple[int, torch.Tensor]:
        """Return the offset of this rank's shard in the flattened tensor, and that shard."""
        first_row = min(math.ceil(len(tensor) / self._shards) * (self._world.rank % self._shards), len(tensor))
        with torch.no_grad():
            return first_row * math.prod(tensor.shape[1:]), tensor.to_local()

    def infer(self, work: Pack | Callable[[], torch.Tensor]) -> torch.Tensor:
        result = super().infer(work)
        # Without a backward pass FSDP2 keeps gathered weights, and would use them again after a change to the shards.
        for module in self._objective.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        return result


def _zero_unused_gradients(unit: nn.Module) -> None:
    """Give each of the unit's trained parameters a gradient of zero until a real one arrives. Call after `fully_shard`.

    FSDP2 reduces only the gradients that a rank has, so ranks that skip different parameters disagree on sizes. Its own
    remedy is missing from torch 2.11, and makes 16-bit zeros, which it refuses beside the fp32 sums of kept gradients.
    """
    zeros: dict[nn.Parameter, torch.Tensor] = {}  # Each is one element, expanded.

    def attach_zero_gradients(*_: Any) -> None:
        for parameter in unit.parameters():
            if not parameter.requires_grad or isinstance(parameter, DTensor):  # The latter is an inner unit's shard.
                continue
            if parameter not in zeros:
                zeros[parameter] = parameter.new_zeros(()).expand(parameter.shape)
                parameter.register_hook(partial(detach_zero_gradient, parameter))
            if parameter.grad is None:
                parameter.grad = zeros[parameter]

    def detach_zero_gradient(parameter: nn.Parameter, _: torch.Tensor) -> None:
        if parameter.grad is zeros[parameter]:
            parameter.grad = None

    unit.register_forward_pre_hook(attach_zero_gradients)


def _keep_gradients_in_fp32(unit: Any) -> None:
    """Make a sharded unit accumulate its gradients in fp32, though its weights are in 16 bits.

    FSDP2 reduces in fp32, but then casts to the shard's dtype. It has no setting for this, and notes that dtype during
    the first forward pass, in a hook that runs before ours.
    """

    def set_gradient_dtype(*_: Any) -> None:
        if group := unit._get_fsdp_state()._fsdp_param_group:
            group._orig_dtype = torch.float32

    unit.register_forward_pre_hook(set_gradient_dtype)
    for shard in trainable_parameters(unit).values():
        shard.grad_dtype = torch.float32


def _mesh(world: World, shards: int) -> DeviceMesh:
    """Return the device mesh: one dimension for full sharding, or (replicate, shard) for hybrid sharding."""
    if shards == world.size:
        return init_device_mesh(world.device.type, (shards,), mesh_dim_names=("shard",))
    # The groups that torch would make have its default timeout, and not --ddp_timeout.
    ranks = torch.arange(world.size).view(-1, shards)
    groups = [dist.new_subgroups_by_enumeration(each.tolist(), world.timeout)[0] for each in (ranks.t(), ranks)]
    return DeviceMesh.from_group(groups, world.device.type, ranks, mesh_dim_names=("replicate", "shard"))
