"""Writes a checkpoint, so that it appears whole or not at all."""

import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..distributed.world import World
from ..errors import RunError
from ..file_names import CONSTANTS
from ..model.prepare import PreparedModel
from ..state import Counters, Slice
from . import files, store
from .manifest import Manifest
from .run_state import RunState
from .slices import write_state

_ADVICE = "Earlier checkpoints are intact. Make room or mend the disk, and rerun the same command."


@dataclass(frozen=True)
class Snapshot:
    """All that changes as a run trains, at one step. `slices` are this rank's, by their keys in its file."""

    state: RunState
    counters: Counters
    slices: Mapping[str, Slice]
    hardware: dict[str, Any]


def write_checkpoint(out: Path, snapshot: Snapshot, model: PreparedModel, world: World) -> Path:
    """Every rank calls this. A failure on one is an error on all."""
    final = out / f"checkpoint-{snapshot.state.step}"
    draft = store.draft_folder(out, final.name)
    try:
        with world.together(), files.writing(final, _ADVICE):
            draft.mkdir(exist_ok=True)
            own = write_state(draft, snapshot.slices, world)
        written = {name: entry for each in world.gather(own) for name, entry in each.items()}
        with world.together(), files.writing(final, _ADVICE):
            if world.leads:
                _describe(draft, snapshot, model, written)
                store.commit(draft, final)
    except RunError:
        if world.leads:
            shutil.rmtree(draft, ignore_errors=True)
        raise
    return final


def _describe(draft: Path, snapshot: Snapshot, model: PreparedModel, written: dict[str, dict[str, Any]]) -> None:
    state = snapshot.state
    model.assets.write(draft)
    if model.adapter:
        model.adapter.save_pretrained(str(draft))
    if model.constants:
        files.write_tensors(draft / CONSTANTS, files.entries_of(model.constants), iter(model.constants.values()), {})
    state.write(draft)
    for path in sorted(draft.rglob("*")):
        if path.is_file() and path.name not in written:
            files.sync(path)
            written[path.relative_to(draft).as_posix()] = files.describe(path)
    epoch, steps_in_epoch = divmod(state.plan.position(state.step), state.plan.steps_per_epoch)
    manifest = Manifest(
        step=state.step,
        position={"epoch": epoch, "examples_seen": steps_in_epoch * state.plan.global_batch},
        adam_step=snapshot.counters.adam_step,
        loss_scale=snapshot.counters.loss_scale,
        plan=asdict(state.plan),
        identity=state.identity,
        hardware=snapshot.hardware,
        base=model.base,
        shapes={name: list(shape) for name, shape in model.shapes.items()},
        files=written,
    )
    manifest.write(draft)
