"""FSDP2: each rank holds a range of the rows of every fp32 weight."""

import math
import os
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from ..config import Config
from ..data.batching.pack import Pack
from ..distributed.world import World
from ..model.objective import Objective
from ..schedule import Plan
from .layout import Layout
from .replicated import ReplicatedEngine


class FsdpEngine(ReplicatedEngine):
    def __init__(
        self, objective: Objective, config: Config, plan: Plan, world: World, layout: Layout, units: list[nn.Module]
    ) -> None:
        self._layout, self._units = layout, units
        hosts = world.gather(socket.gethostname())
        self._shards = int(os.environ.get("LOCAL_WORLD_SIZE", hosts.count(hosts[0]))) if layout.hybrid else world.size
        super().__init__(objective, config, plan, world)
        self.replica = (world.rank // self._shards, world.size // self._shards)

    def _wrap(self, config: Config) -> nn.Module:
        device, copies = self._world.device, self._world.size // self._shards
        sizes = {"replicate": copies, "shard": self._shards} if copies > 1 else {"shard": self._shards}
        mesh = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        precision = MixedPrecisionPolicy(self._dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        offload = CPUOffloadPolicy(device.type == "cuda") if self._layout.offload_weights else OffloadPolicy()
        # Inner units first, and each widened only when its turn comes, so that no rank holds the whole model.
        for unit in [*reversed(self._units), self._objective]:
            self._cast(unit, None)
            reshard = self._layout.stage == 3 and unit is not self._objective  # The root is needed again at once.
            fully_shard(unit, mesh=mesh, mp_policy=precision, offload_policy=offload, reshard_after_forward=reshard)
        return self._objective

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
