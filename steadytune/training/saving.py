"""Saves a run's checkpoints: from a copy in host memory while training goes on, where there is room for one."""

import copy
import logging
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch

from ..checkpoint import files
from ..checkpoint.destination import Destination
from ..checkpoint.run_state import RunState
from ..checkpoint.slices import owned_state
from ..checkpoint.write import Snapshot, write_checkpoint
from ..config import Config
from ..distributed import host_memory
from ..distributed.world import World
from ..model.prepare import PreparedModel
from ..state import Slice
from .hardware import Hardware
from .kept import KeptCheckpoints

logger = logging.getLogger(__name__)

_SHARE_OF_FREE_MEMORY = 0.7  # That the copy may take. The run's own use still moves, and the writes need cache.


class Saver:
    """Every rank makes the same calls, in the same order."""

    def __init__(
        self,
        config: Config,
        out: Destination,
        model: PreparedModel,
        hardware: Hardware,
        kept: KeptCheckpoints,
        first_step: int,
        on_saved: Callable[[int, Path], None],
    ) -> None:
        self._config, self._out, self._model, self._hardware = config, out, model, hardware
        self._kept, self._on_saved = kept, on_saved
        self._saved_step = first_step  # Of the newest checkpoint, which may be on its way, or where the run started.
        self._in_background: bool | None = None if config.background_save else False  # Decided at the first save.
        self._copies: dict[str, torch.Tensor] = {}  # Kept between saves, since fresh memory is slow to fill.
        self._pending: Future[Path] | None = None

    @contextmanager
    def running(self, world: World) -> Iterator["Saver"]:
        """However the block ends, a save that is under way is finished first."""
        self._world = world
        with world.for_another_thread() as self._writers, ThreadPoolExecutor(1) as self._thread:
            yield self

    def save(self, state: RunState, wait: bool) -> None:
        """With `wait`, nothing follows that a background save could run beside, so no copy is made."""
        self.wait()
        if state.step == self._saved_step:
            return
        began, engine = time.monotonic(), self._hardware.engine
        self._saved_step = state.step
        self._kept.own[state.step] = self._out.path / f"checkpoint-{state.step}"
        self.note_best(state)
        slices = owned_state(engine)
        if wait or not self._has_room_for(slices):
            snapshot = Snapshot(state, engine.counters(), slices, self._hardware.record)
            self._on_saved(state.step, self._write(snapshot, self._world, began, None))
            return
        snapshot = Snapshot(copy.deepcopy(state), engine.counters(), self._copy(slices), dict(self._hardware.record))
        self._pending = self._thread.submit(self._write, snapshot, self._writers, began, time.monotonic() - began)

    def note_best(self, state: RunState) -> None:
        best = state.best()
        folder = self._kept.folder(best.step) if best else None
        state.best_checkpoint = str(folder.resolve()) if folder else None

    def check(self) -> None:
        """Take up the background save's result if all ranks have it, so that they raise its error at the same step."""
        if self._pending is not None and not self._world.largest(not self._pending.done()):
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            self._on_saved(self._saved_step, pending.result())

    def release_memory(self) -> None:
        self.wait()
        self._copies.clear()

    def _has_room_for(self, slices: dict[str, Slice]) -> bool:
        if self._in_background is None:
            shortage = self._shortage(sum(part.values.nbytes for part in slices.values()))
            if shortage:
                logger.info("Training waits while checkpoints are saved: %s.", shortage)
            self._in_background = not shortage
        return self._in_background

    def _shortage(self, needed: int) -> str | None:
        if self._config.memory_limit and self._world.device.type == "cpu":
            return "a copy of the state would not stay under --memory_limit"
        ranks = self._world.gather((socket.gethostname(), needed, host_memory.available_bytes()))
        for host in dict.fromkeys(host for host, _, _ in ranks):
            total = sum(size for name, size, _ in ranks if name == host)
            free = min(available for name, _, available in ranks if name == host)
            if total > _SHARE_OF_FREE_MEMORY * free:
                return f"a copy of the state takes {total / 1e9:.1f} GB of host memory, and {free / 1e9:.1f} GB is free"
        return None

    def _copy(self, slices: dict[str, Slice]) -> dict[str, Slice]:
        if not self._copies:
            self._copies = {key: torch.empty(len(part.values)) for key, part in slices.items()}
        return {key: part._replace(values=self._copies[key].copy_(part.values)) for key, part in slices.items()}

    def _write(self, snapshot: Snapshot, world: World, began: float, paused: float | None) -> Path:
        folder = write_checkpoint(self._out.path, snapshot, self._model, world)
        pause = "" if paused is None else f", of which training waited {paused:.1f} s"
        logger.info("Saved %s in %.1f s%s.", folder, time.monotonic() - began, pause)
        with world.together(), files.writing(self._out.path):
            if world.leads:
                with self._out.publishing(advice="The checkpoints are intact.") as draft:
                    snapshot.state.write(draft)
                if self._config.save_total_limit:
                    self._kept.prune(snapshot.state, self._config.save_total_limit)
        return folder
