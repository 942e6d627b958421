"""The export at the end of a run: rank 0 writes, and the others send it their slices of one tensor at a time."""

import math
from collections.abc import Callable

import torch
import torch.distributed as dist

from ..checkpoint.destination import Destination
from ..checkpoint.slices import owned
from ..distributed.world import World
from ..engines.base import Engine
from ..errors import RunError
from ..model.prepare import PreparedModel
from . import weights as export


def export_run(out: Destination, prepared: PreparedModel, engine: Engine, world: World, merge: bool) -> None:
    def write(weights: export.Weights) -> None:
        if prepared.adapter is None:
            export.write_model(out, prepared.assets, prepared.model, prepared.shapes, weights, prepared.constants)
            return
        tensors = {name: weights(name) for name in prepared.shapes}
        export.write_adapter(out, prepared.assets, prepared.base, prepared.model, tensors)
        if merge:
            export.write_merged(out.inside("merged"), prepared.assets, prepared.base, prepared.adapter, tensors)

    _with_weights(write, prepared, engine, world)


def _with_weights(
    write: Callable[[export.Weights], None], prepared: PreparedModel, engine: Engine, world: World
) -> None:
    own = {part.name: part for part in owned(engine, "weight")}
    spans = world.gather({name: (part.start, len(part.values)) for name, part in own.items()})

    def weights(name: str) -> torch.Tensor:
        whole = torch.empty(math.prod(prepared.shapes[name]))
        holders = [(rank, *each[name]) for rank, each in enumerate(spans) if name in each]
        if sum(size for *_, size in holders) != len(whole):
            raise RunError(f"The export failed: the ranks do not hold all of {name}.")
        world.broadcast(name)
        for rank, start, size in holders:
            if rank:
                dist.recv(whole[start : start + size], rank, group=world.control)
            else:
                whole[start : start + size] = own[name].values
        return whole.view(prepared.shapes[name])

    # The others are released whatever becomes of rank 0, so this block may hold collectives.
    with world.together():
        if world.leads:
            try:
                write(weights)
            finally:
                world.broadcast(None)
        else:
            while name := world.broadcast(""):
                if name in own:
                    dist.send(own[name].values.cpu(), 0, group=world.control)
