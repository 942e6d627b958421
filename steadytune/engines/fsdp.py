"""FSDP2: each rank holds a range of the rows of every fp32 weight."""

import math
import os
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from ..config import Config
from ..data.batching.pack import Pack
from ..distributed.world import World
from ..model.objective import Objective
from ..schedule import Plan
from .base import Update
from .layout import Layout
from .replicated import ReplicatedEngine
from .threads import optimizer_threads


class FsdpEngine(ReplicatedEngine):
    def __init__(
        self, objective: Objective, config: Config, plan: Plan, world: World, layout: Layout, units: list[nn.Module]
    ) -> None:
        self._layout, self._units = layout, units
        hosts = world.gather(socket.gethostname())
        self._shards = int(os.environ.get("LOCAL_WORLD_SIZE", hosts.count(hosts[0]))) if layout.hybrid else world.size
        super().__init__(objective, config, plan, world)
        self.replica = (world.rank // self._shards, world.size // self._shards)
        self.keep(weights=False, gradients=False)

    def _place(self) -> None:
        device, copies = self._world.device, self._world.size // self._shards
        sizes = {"replicate": copies, "shard": self._shards} if copies > 1 else {"shard": self._shards}
        mesh = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        for group in [None, *mesh.get_all_groups()]:  # As for DDP's buckets, NCCL allocates while there is room.
            dist.all_reduce(torch.zeros(1, device=device), group=group)
        precision = MixedPrecisionPolicy(self._dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        offload = CPUOffloadPolicy(device.type == "cuda") if self._layout.offload_weights else OffloadPolicy()
        # Inner units first, and each widened only when its turn comes, so that no rank holds the whole model.
        for unit in [*reversed(self._units), self._objective]:
            self._cast(unit, None)
            fully_shard(unit, mesh=mesh, mp_policy=precision, offload_policy=offload, reshard_after_forward=False)

    def keep(self, weights: bool, gradients: bool) -> None:
        # Without resharding after the forward pass, all weights are gathered at the peak anyway.
        self._keep_weights, self._keep_gradients = weights or self._layout.stage < 3, gradients
        unit: Any
        for unit in self._units:
            unit.set_reshard_after_forward(not self._keep_weights, recurse=False)
        # FSDP2 reduces only the gradients that a rank has, so ranks that skip different parameters disagree on sizes.
        # It can send zeros for those, except in torch 2.11, and except that they are of the computing dtype, which it
        # refuses beside the fp32 sums of kept gradients.
        root: Any = self._objective
        if hasattr(root, "set_reduce_scatter_unused_params"):
            root.set_reduce_scatter_unused_params(not gradients or self._dtype == torch.float32)

    def backward(self, pack: Pack, weight: float, last: bool) -> torch.Tensor:
        root: Any = self._objective
        root.set_reshard_after_backward(last or not self._keep_weights)
        root.set_reshard_after_backward(last, recurse=False)  # The embedding is needed again at once.
        root.set_requires_gradient_sync(last or not self._keep_gradients)
        # Until the nodes have summed their gradients, FSDP2 holds them on the device, which offload is there to spare.
        root.set_requires_all_reduce(last or self._layout.offload_optimizer)
        return super().backward(pack, weight, last)

    def update(self, loss: torch.Tensor, rate: float) -> Update:
        with optimizer_threads(self._layout.offload_optimizer):
            return super().update(loss, rate)

    def _autocast(self) -> AbstractContextManager[Any]:
        return nullcontext()  # Weights are gathered in the computing dtype.

    def _local(self, tensor: Any) -> tuple[int, torch.Tensor]:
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
