"""The ranks of a run, and the means for them to agree."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..errors import RunError, UserError, one_line
from .device import choose_device
from .watchdog import HEAD_START, Activity, watch_peers

T = TypeVar("T")

# Tokenizing or exporting can keep one rank busy for hours. The watchdog ends a wait in which no rank makes progress.
_PATIENCE = timedelta(days=365)


@dataclass(frozen=True)
class World:
    """This process's rank and device, with the collectives that the package uses. On one rank they do nothing."""

    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    control: Any = None  # A gloo group for decisions, so that they never wait on a GPU or meet NCCL's timeout.
    activity: Activity = field(default_factory=Activity, compare=False)
    timeout: timedelta | None = None  # For each group whose collectives run on the device.

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    @contextmanager
    def for_another_thread(self) -> Iterator["World"]:
        """Yield this world on a new gloo group, since the collectives of two threads come in no fixed order."""
        if self.size == 1:
            yield self
            return
        group = dist.new_group(backend="gloo", timeout=_PATIENCE)
        yield replace(self, control=group)
        dist.destroy_process_group(group)  # Not after an error, when a collective on it may never end.

    def _call(self, collective: Callable[..., Any], *arguments: Any, group: Any) -> None:
        """Run a collective, unless there is only one rank, and tell the watchdog that this thread is waiting."""
        if self.size == 1:
            return
        self.activity.waiting.add(threading.get_ident())
        try:
            collective(*arguments, group=group)
        finally:
            self.activity.waiting.discard(threading.get_ident())

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's `value`, which may be any picklable object, in rank order."""
        values = [value] * self.size
        self._call(dist.all_gather_object, values, value, group=self.control)
        return values

    def broadcast(self, value: T) -> T:
        """Return rank 0's `value` on every rank."""
        values = [value]
        self._call(dist.broadcast_object_list, values, 0, group=self.control)
        return values[0]

    def all_reduce_max(self, value: int) -> int:
        tensor = torch.tensor(value)
        self._call(dist.all_reduce, tensor, dist.ReduceOp.MAX, group=self.control)
        return int(tensor)

    def all_reduce_sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum a tensor on the device over all ranks, in place, and return it."""
        self._call(dist.all_reduce, tensor, group=None)
        return tensor

    @contextmanager
    def fail_together(self) -> Iterator[None]:
        """Raise on every rank if the block fails on any. It must hold no collective, as one rank may leave it early."""
        error = None
        try:
            yield
        except RunError as failure:
            error = failure
        except Exception as failure:
            self.all_gather(RunError(f"Rank {self.rank} failed: {type(failure).__name__}: {one_line(failure)}"))
            raise
        if first := next(filter(None, self.all_gather(error)), None):
            first.on_every_rank = True
            raise first

    def on_rank_zero(self, function: Callable[[], T]) -> T:
        """Run `function` on rank 0 alone, and give every rank its result or its error."""
        result: Any = None
        with self.fail_together():
            if self.is_rank_zero:
                result = function()
        return self.broadcast(result)


@contextmanager
def join_world(use_cpu: bool, timeout: int, needs_group: bool) -> Iterator[World]:
    """Join the process group that exists, or make one for the length of the block."""
    device = choose_device(use_cpu)
    seconds = min(timeout, _PATIENCE.total_seconds())
    limit = timedelta(seconds=seconds + HEAD_START)
    owned = not dist.is_initialized() and (needs_group or int(os.environ.get("WORLD_SIZE", 1)) > 1)
    if owned:
        _init_process_group(device, limit)
    if not dist.is_initialized():
        yield World(device=device)
        return
    beats, activity, agreed = dist.new_group(backend="gloo", timeout=limit), Activity(device), None
    with watch_peers(beats, seconds, activity) if dist.get_world_size() > 1 else nullcontext():
        control = dist.new_group(backend="gloo", timeout=_PATIENCE)
        world = World(dist.get_rank(), dist.get_world_size(), device, control, activity, limit)
        try:
            yield world
        except RunError as error:
            # After a failure on one rank the others are inside a collective, and closing a group would wait for them.
            if not error.on_every_rank:
                raise
            agreed = error
        world.all_reduce_max(0)  # No rank closes its sockets while another still needs them.
    for group in [None] if owned else [control, beats]:
        dist.destroy_process_group(group)
    if agreed:
        raise agreed


def _init_process_group(device: torch.device, timeout: timedelta) -> None:
    backend = "nccl" if device.type == "cuda" else "gloo"
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
        return
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise UserError(f"WORLD_SIZE is set but {', '.join(missing)} is not. Start the run with torchrun.")
    dist.init_process_group(backend, timeout=timeout)
