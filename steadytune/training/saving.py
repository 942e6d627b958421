"""Saves a run's checkpoints, and removes those past the limit.

Where host memory allows, each rank stages a copy of its state there, and a thread writes it while training goes on.
"""

import copy
import logging
import math
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from ..checkpoint import files
from ..checkpoint.destination import Destination
from ..checkpoint.format import owned_state
from ..checkpoint.run_state import RunState
from ..checkpoint.store import Snapshot, write_checkpoint
from ..config import Config
from ..distributed import host_memory
from ..distributed.world import World
from ..resume.output_folder import KeptCheckpoints
from ..state import Slice
from .hardware import PreparedEngine

logger = logging.getLogger(__name__)

_SHARE_OF_FREE_MEMORY = 0.7  # That the copy may take. The run's own use still moves, and the writes need cache.


class StagingBuffer:
    """The copy of the state in host memory that background saves write from. Every rank makes the same calls."""

    def __init__(self, config: Config, world: World, thread: ThreadPoolExecutor) -> None:
        self._config, self._world, self._thread = config, world, thread
        self._usable: bool | None = None if config.background_save else False  # Decided when first asked.
        self._copies: Future[dict[str, Slice]] | None = None  # Kept between saves.

    def has_room_for(self, slices: dict[str, Slice]) -> bool:
        """Return whether background saves are on and host memory can hold a copy of `slices`. It is decided once."""
        if self._usable is None:
            shortage = self._shortage(sum(tensor.nbytes for part in slices.values() for tensor in part.tensors))
            if shortage:
                logger.info("Training waits while checkpoints are saved: %s.", shortage)
            self._usable = not shortage
        return self._usable

    def _shortage(self, needed: int) -> str | None:
        """Return why there is no room in host memory for a copy of `needed` bytes on this rank, or None if there is."""
        if self._config.memory_limit and self._world.device.type == "cpu":
            return "a copy of the state would not stay under --memory_limit"
        if self._config.lean_optimizer and self._world.device.type == "cpu":
            return f"on a CPU, a copy of the state would take the memory that --optim {self._config.optim} saves"
        ranks = self._world.all_gather((socket.gethostname(), needed, host_memory.available_bytes()))
        for host in dict.fromkeys(host for host, _, _ in ranks):
            total = sum(size for name, size, _ in ranks if name == host)
            free = min(available for name, _, available in ranks if name == host)
            if total > _SHARE_OF_FREE_MEMORY * free:
                return f"a copy of the state takes {total / 1e9:.1f} GB of host memory, and {free / 1e9:.1f} GB is free"
        return None

    def reserve(self, slices: dict[str, Slice]) -> Future[dict[str, Slice]]:
        """Start allocating host buffers for `slices` in the thread, unless they exist, and return their future.

        The first write to fresh memory can take ten times as long as a copy, so the thread makes it, with zeros.
        """
        if self._copies is None:
            self._copies = self._thread.submit(lambda: {key: _zeros_on_host(part) for key, part in slices.items()})
        return self._copies

    def copy(self, slices: dict[str, Slice]) -> dict[str, Slice]:
        """Copy `slices` into the host buffers and return those. This overwrites the last save's copy."""
        copies = self.reserve(slices).result()
        for key, part in slices.items():
            for target, source in zip(copies[key].tensors, part.tensors, strict=True):
                target.copy_(source)
        return copies

    def release_memory(self) -> None:
        self._copies = None


def _zeros_on_host(part: Slice) -> Slice:
    return replace(part, tensors=tuple(torch.zeros(tensor.shape, dtype=tensor.dtype) for tensor in part.tensors))


@dataclass
class Saver:
    """Writes and prunes checkpoints. Every rank makes the same calls, in the same order."""

    config: Config
    out: Destination
    prepared: PreparedEngine
    kept: KeptCheckpoints
    world: World
    writers: World  # The same ranks, on a group for `thread`.
    thread: ThreadPoolExecutor
    on_saved: Callable[[int, Path], None]
    saved_step: int  # Of the newest checkpoint, which may be on its way, or where the run started.
    saved_at: float = field(default_factory=time.monotonic)  # When training went on after that.
    _pending: Future[Path] | None = None  # The background save under way.

    def __post_init__(self) -> None:
        self.staging = StagingBuffer(self.config, self.world, self.thread)

    def save(self, state: RunState, wait: bool, timed: bool = False) -> None:
        """Save a checkpoint of this step, unless it has one: in the background, or with `wait` before returning.

        `timed` marks a checkpoint that --save_minutes asked for.
        """
        self.wait()
        if state.step == self.saved_step:
            return
        began, engine, record = time.monotonic(), self.prepared.engine, dict(self.prepared.record)
        self.saved_step = state.step
        self.kept.own[state.step] = self.out.path / f"checkpoint-{state.step}"
        state.timed = timed
        if timed:
            self.kept.timed.add(state.step)
        state.best_checkpoint = self.kept.path_of_best(state)
        slices = owned_state(engine)
        if wait or not self.staging.has_room_for(slices):
            snapshot = Snapshot(state, engine.counters(), slices, record)
            self.on_saved(state.step, self._write(snapshot, began, None, self.world))
        else:
            snapshot = Snapshot(copy.deepcopy(state), engine.counters(), self.staging.copy(slices), record)
            self._pending = self.thread.submit(self._write, snapshot, began, time.monotonic() - began, self.writers)
        self.saved_at = time.monotonic()

    def save_if_overdue(self, state: RunState) -> None:
        if self._overdue(seconds_from_now=0):
            self.save(state, wait=False, timed=True)

    def _overdue(self, seconds_from_now: float) -> bool:
        """Return whether --save_minutes will have passed by then since the last save, on any rank's clock."""
        if not self.config.saves_by_time:
            return False
        seconds = time.monotonic() + seconds_from_now - self.saved_at
        return bool(self.world.all_reduce_max(seconds >= 60 * self.config.save_minutes))

    def is_best_so_far(self, state: RunState) -> bool:
        """Return whether the latest evaluation beats that of every checkpoint that is kept."""
        beaten = any(each < state.evaluations()[-1] for each in self.kept.best_first(state))
        return self.world.broadcast(not beaten)  # Only rank 0 knows which ones it has removed.

    def prepare(self, state: RunState, step_seconds: float) -> None:
        """Allocate the host memory for background saves ahead of time, if the run is expected to make one."""
        config, plan = self.config, state.plan
        if config.save_strategy == "no":
            return
        interval = plan.interval(config.save_strategy, config.save_steps)
        scheduled = math.ceil(state.step / interval) * interval < plan.total_steps
        if not (scheduled or self._overdue(step_seconds * (plan.total_steps - state.step))):
            return
        slices = owned_state(self.prepared.engine)
        if self.staging.has_room_for(slices):
            self.staging.reserve(slices)

    def check(self) -> None:
        """Finish the background save if it has ended on every rank, so that all raise its error at the same step."""
        if self._pending and not self.world.all_reduce_max(not self._pending.done()):
            self.wait()

    def wait(self) -> None:
        """Wait for the background save under way, if any. Raise its error, or else report it to the callbacks."""
        pending, self._pending = self._pending, None
        if pending:
            self.on_saved(self.saved_step, pending.result())

    def _write(self, snapshot: Snapshot, began: float, paused: float | None, world: World) -> Path:
        """Write `snapshot` as a checkpoint, update the output folder's trainer state, and prune old checkpoints."""
        folder = write_checkpoint(self.out.path, snapshot, self.prepared.model, world)
        pause = "" if paused is None else f", of which training waited {paused:.1f} s"
        logger.info("Saved %s in %.1f s%s.", folder, time.monotonic() - began, pause)
        with world.fail_together(), files.writing(self.out.path):
            if world.is_rank_zero:
                with self.out.publishing(advice="The checkpoints are intact.") as draft:
                    snapshot.state.write(draft)
                self.kept.prune(snapshot.state, self.config.save_total_limit)
        return folder
