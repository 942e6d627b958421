"""Saves a run's checkpoints, in the background where there is room, and removes those past the limit."""

import copy
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..checkpoint import files
from ..checkpoint.destination import Destination
from ..checkpoint.run_state import RunState
from ..checkpoint.slices import owned_state
from ..checkpoint.write import Snapshot, write_checkpoint
from ..distributed.world import World
from ..model.prepare import PreparedModel
from .background import Background
from .hardware import Hardware
from .kept import KeptCheckpoints

logger = logging.getLogger(__name__)


@dataclass
class Saver:
    """Every rank makes the same calls, in the same order."""

    out: Destination
    model: PreparedModel
    hardware: Hardware
    kept: KeptCheckpoints
    background: Background
    on_saved: Callable[[int, Path], None]
    saved_step: int  # Of the newest checkpoint, which may be on its way, or where the run started.

    def save(self, state: RunState, wait: bool) -> None:
        """With `wait`, nothing follows that a background save could run beside, so no copy is made."""
        self.wait()
        if state.step == self.saved_step:
            return
        began, engine, record = time.monotonic(), self.hardware.engine, dict(self.hardware.record)
        self.saved_step = state.step
        self.kept.own[state.step] = self.out.path / f"checkpoint-{state.step}"
        state.best_checkpoint = self.kept.path_of_best(state)
        slices = owned_state(engine)
        if wait or not self.background.has_room_for(slices):
            snapshot = Snapshot(state, engine.counters(), slices, record)
            self.on_saved(state.step, self._write(snapshot, began, None, self.background.world))
        else:
            snapshot = Snapshot(copy.deepcopy(state), engine.counters(), self.background.copy(slices), record)
            self.background.begin(partial(self._write, snapshot, began, time.monotonic() - began))

    def prepare(self) -> None:
        """Get the memory for background saves ready while training goes on."""
        slices = owned_state(self.hardware.engine)
        if self.background.has_room_for(slices):
            self.background.reserve(slices)

    def check(self) -> None:
        """Take up the result of a background save that has ended, which may be an error."""
        if self.background.ended_everywhere():
            self.wait()

    def wait(self) -> None:
        if folder := self.background.wait():
            self.on_saved(self.saved_step, folder)

    def _write(self, snapshot: Snapshot, began: float, paused: float | None, world: World) -> Path:
        folder = write_checkpoint(self.out.path, snapshot, self.model, world)
        pause = "" if paused is None else f", of which training waited {paused:.1f} s"
        logger.info("Saved %s in %.1f s%s.", folder, time.monotonic() - began, pause)
        with world.together(), files.writing(self.out.path):
            if world.leads:
                with self.out.publishing(advice="The checkpoints are intact.") as draft:
                    snapshot.state.write(draft)
                self.kept.prune(snapshot.state)
        return folder
