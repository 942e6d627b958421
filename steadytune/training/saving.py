"""Writes what a run has trained: its checkpoints, and at the end its export, trainer state and loss plot.

Where host memory allows, each rank stages a checkpoint's state there, and a thread writes it while training goes on.
"""

import copy
import logging
import math
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from ..checkpoint import files
from ..checkpoint.destination import Destination
from ..checkpoint.format import SavedState, load_state, owned_state, read_manifest
from ..checkpoint.run_state import RunState
from ..checkpoint.store import Snapshot, write_checkpoint
from ..config import Config
from ..data.prepare import Prepared
from ..distributed import host_memory
from ..distributed.world import World
from ..errors import RunError, one_line
from ..export.card import RunFacts
from ..export.check_batch import CheckBatch
from ..export.from_engine import export_run, run_in_engine
from ..resume import output_folder
from ..resume.kept import KeptCheckpoints, best_checkpoint
from ..state import Slice
from .hardware import PreparedEngine

logger = logging.getLogger(__name__)

_SHARE_OF_FREE_MEMORY = 0.7  # That the copy may take. The run's own use still moves, and the writes need cache.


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
    _has_room: bool | None = None  # For the staging buffers. Decided when first asked.
    _staging: Future[dict[str, Slice]] | None = None  # Kept between saves.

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
        slices, references = owned_state(engine), self.prepared.references
        if wait or not self._can_stage(slices):
            snapshot = Snapshot(state, engine.counters(), slices, record, references)
            self.on_saved(state.step, self._write(snapshot, began, None, self.world))
        else:
            snapshot = Snapshot(copy.deepcopy(state), engine.counters(), self._stage(slices), record, references)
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
        if self._can_stage(slices):
            self._reserve_staging(slices)

    def _can_stage(self, slices: dict[str, Slice]) -> bool:
        """Return whether background saves are on and host memory can hold a copy of `slices`. It is decided once."""
        if self.config.background_save and self._has_room is None:
            shortage = self._shortage(sum(tensor.nbytes for part in slices.values() for tensor in part.tensors))
            if shortage:
                logger.info("Training waits while checkpoints are saved: %s.", shortage)
            self._has_room = not shortage
        return bool(self._has_room)

    def _shortage(self, needed: int) -> str | None:
        """Return why there is no room in host memory for a copy of `needed` bytes on this rank, or None if there is."""
        if self.config.memory_limit and self.world.device.type == "cpu":
            return "a copy of the state would not stay under --memory_limit"
        if self.config.lean_optimizer and self.world.device.type == "cpu":
            return f"on a CPU, a copy of the state would take the memory that --optim {self.config.optim} saves"
        ranks = self.world.all_gather((socket.gethostname(), needed, host_memory.available_bytes()))
        for host in dict.fromkeys(host for host, _, _ in ranks):
            total = sum(size for name, size, _ in ranks if name == host)
            free = min(available for name, _, available in ranks if name == host)
            if total > _SHARE_OF_FREE_MEMORY * free:
                return f"a copy of the state takes {total / 1e9:.1f} GB of host memory, and {free / 1e9:.1f} GB is free"
        return None

    def _reserve_staging(self, slices: dict[str, Slice]) -> Future[dict[str, Slice]]:
        """Start allocating host buffers for `slices` in the thread, unless they exist, and return their future.

        The first write to fresh memory can take ten times as long as a copy, so the thread makes it, with zeros.
        """
        if self._staging is None:
            self._staging = self.thread.submit(lambda: {key: _zeros_on_host(part) for key, part in slices.items()})
        return self._staging

    def _stage(self, slices: dict[str, Slice]) -> dict[str, Slice]:
        """Copy `slices` into the host buffers and return those. This overwrites the last save's copy."""
        copies = self._reserve_staging(slices).result()
        for key, part in slices.items():
            for target, source in zip(copies[key].tensors, part.tensors, strict=True):
                target.copy_(source)
        return copies

    def free_staging_buffers(self) -> None:
        self._staging = None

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


def record_start_loss(
    config: Config, state: RunState, prepared: PreparedEngine, data: Prepared, world: World, corrected: bool
) -> None:
    """Record in `state` the starting loss of a run that does not begin from the base model's weights.

    The export measures the run's gain from that loss. A loss on the earlier labels says nothing of `corrected` ones, so
    the gain then counts from here.
    """
    begins = state.step == 0 and (config.lora_weight_path or config.init_from_checkpoint)
    if begins or (corrected and state.first_probe_loss is not None):
        batch = CheckBatch.of(prepared.model.assets, data.train)
        first = run_in_engine(batch, prepared.engine, world, config, prepared.objective)
        state.first_probe_loss = float(first.outputs.losses.mean())


def export(state: RunState, saver: Saver, data: Prepared) -> dict[str, str]:
    """Export the final or the best weights, and return the run summary's lines on the export, by label."""
    config, out, world = saver.config, saver.out, saver.world
    if config.fp16 and state.figures.step and not saver.prepared.engine.counters().adam_step:
        raise RunError(
            f"The fp16 gradient overflowed in all {len(state.figures.step)} steps, so no update was made and there is "
            "no model to export. Use --bf16, or train for more steps: the loss scale halves at each overflow.",
            on_every_rank=True,
        )
    state.best_checkpoint = saver.kept.path_of_best(state)
    state.exported_step = state.step
    try:
        if config.load_best_model_at_end:
            _load_best_weights(state, saver)
        world.on_rank_zero(lambda: output_folder.begin_export(config, out))
        return _export_to(replace(out, step=state.step), config, state, saver, data, checked=True)
    except RunError as error:
        # The weights of an earlier step came from a checkpoint, and the last step's are in one too.
        if error.on_every_rank and state.exported_step == state.step:
            _rescue_weights(state, saver, data)
        raise


def _export_to(
    folder: Destination, config: Config, state: RunState, saver: Saver, data: Prepared, checked: bool
) -> dict[str, str]:
    """Export the engine's weights to `folder`. If `checked`, the export is verified on training examples."""
    assert state.exported_step is not None
    prepared, facts = saver.prepared, RunFacts.of_run(config, data, state, state.exported_step)
    examples = data.train if checked else None
    return export_run(folder, prepared.model, prepared.engine, saver.world, config, prepared.objective, facts, examples)


def _rescue_weights(state: RunState, saver: Saver, data: Prepared) -> None:
    """Keep the weights after a failed export, since under --save_strategy no the engine has the only copy.

    A checkpoint takes 12 bytes a parameter. Where that fails, an export without its check may fit in 4, or else in 2.
    """
    with suppress(RunError):
        saver.save(state, wait=True)
        return
    folder = Destination(saver.out.path / "unchecked")
    for dtype in ("float32", "bfloat16"):
        with suppress(RunError):
            unmerged = replace(saver.config, export_dtype=dtype, merge_lora=False)
            _export_to(folder, unmerged, state, saver, data, checked=False)
            logger.warning("No checkpoint could be saved. The trained weights are in %s, in %s.", folder.path, dtype)
            return
    logger.warning("The trained weights could not be saved in any form.")


def _load_best_weights(state: RunState, saver: Saver) -> None:
    """Load the best evaluation's checkpoint into the engine, and record its step as the exported one."""
    engine, world = saver.prepared.engine, saver.world
    if folder := best_checkpoint(saver.config, state, saver.kept, world):
        with world.fail_together():
            manifest = read_manifest(folder)
        state.exported_step = manifest.step
        with world.fail_together():
            load_state(engine, SavedState(folder, manifest), ("weight",))
        engine.finish_restore(engine.counters())
    best, step = state.best(), state.exported_step
    if best and best.step != step:
        logger.info("The best evaluation, at step %d, has no good checkpoint. Step %d is exported.", best.step, step)
        world.on_rank_zero(lambda: saver.out.note(superseded=True))  # Its model may be the last copy of the best.


def write_state_and_plot(state: RunState, out: Destination) -> None:
    """Write `trainer_state.json` and the loss plot to the output folder. A failed plot is only a warning."""
    with out.publishing(advice="") as draft:
        state.write(draft)
    try:
        from ..report.plot import write_plot

        with out.publishing(advice="") as draft:
            write_plot(state, draft)
    except Exception as error:  # matplotlib can fail in many ways, and none is worth the run.
        logger.warning("The plot of the losses was not written: %s", one_line(error))
