"""Writes a checkpoint, so that it appears whole or not at all."""

import logging
import shutil
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..checkpoint import files, store
from ..checkpoint.manifest import CONSTANTS, Manifest
from ..checkpoint.run_state import History
from ..checkpoint.slices import write_state
from ..distributed.world import World
from ..engines.base import Engine
from ..errors import RunError
from ..model.prepare import PreparedModel
from ..schedule import Plan

logger = logging.getLogger(__name__)


@dataclass
class Saver:
    out: Path
    world: World
    engine: Engine
    prepared: PreparedModel
    plan: Plan
    history: History
    hardware: dict[str, Any]
    limit: int | None
    saved_step: int  # Of this run's newest checkpoint, or where it started.

    def save(self, step: int) -> None:
        if step == self.saved_step:
            return
        final = self.out / f"checkpoint-{step}"
        world, draft, began = self.world, store.draft_folder(self.out, final.name), time.monotonic()
        advice = "Earlier checkpoints are intact. Make room or mend the disk, and rerun the same command."
        try:
            with world.together(), files.writing(final, advice):
                draft.mkdir(exist_ok=True)
                written = write_state(draft, self.engine, world)
            written = {name: entry for each in world.gather(written) for name, entry in each.items()}
            with world.together(), files.writing(final, advice):
                if world.leads:
                    self._describe(draft, step, written)
                    store.commit(draft, final, self.saved_step)
        except RunError:
            if world.leads:
                shutil.rmtree(draft, ignore_errors=True)
            raise
        self.saved_step = step
        logger.info("Saved %s in %.1f s.", final, time.monotonic() - began)
        with world.together(), files.writing(self.out):
            if world.leads:
                self.history.write(self.out)
                if self.limit:
                    store.prune(self.out, self.limit)

    def _describe(self, draft: Path, step: int, written: dict[str, dict[str, Any]]) -> None:
        self.prepared.assets.write(draft)
        if self.prepared.adapter:
            self.prepared.adapter.save_pretrained(str(draft))
        if constants := self.prepared.constants:
            entries = [files.Entry(name, value.dtype, tuple(value.shape)) for name, value in constants.items()]
            files.write_tensors(draft / CONSTANTS, entries, iter(constants.values()), {})
        self.history.write(draft)
        for path in sorted(draft.rglob("*")):
            if path.is_file() and path.name not in written:
                files.sync(path)
                written[path.relative_to(draft).as_posix()] = files.describe(path)
        epoch, index = divmod(step, self.plan.steps_per_epoch)
        Manifest(
            step=step,
            position={"epoch": epoch, "examples_seen": index * self.plan.global_batch},
            **self.engine.counters()._asdict(),
            plan=asdict(self.plan),
            identity=self.history.identity,
            hardware=self.hardware,
            base=asdict(self.prepared.base),
            shapes={name: list(shape) for name, shape in self.prepared.shapes.items()},
            files=written,
        ).write(draft)
