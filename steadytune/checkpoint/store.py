"""Which checkpoints a folder holds, and how one comes and goes.

Whether a checkpoint is fit to resume from.

Writes a checkpoint, so that it appears whole or not at all.
"""

import logging
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any

from ..distributed.world import World
from ..errors import RunError, UserError
from ..file_names import CONSTANTS, MANIFEST, STATE_FILES, TRAINER_STATE
from ..model.prepare import PreparedModel
from ..state import Counters, Slice
from . import files
from .foreign.detect import foreign_step
from .manifest import Damaged, Manifest, read_manifest
from .run_state import RunState
from .slices import write_state
from .upgrade import unchecked_non_finite_tensor

logger = logging.getLogger(__name__)


def names_in(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir()] if folder.is_dir() else []


def is_ours(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or any(folder.glob(STATE_FILES))


def checkpoints(out: Path) -> list[Path]:
    """Ours and other trainers', newest first."""
    found = []
    for name in names_in(out):
        folder = out / name
        if not (named := re.fullmatch(r"(checkpoint-|step_|epoch_)(\d+)", name)) or not folder.is_dir():
            continue
        if is_ours(folder):
            found.append((named[1] != "epoch_", int(named[2]), True, folder))
        elif (step := foreign_step(folder)) is not None:
            found.append((named[1] != "epoch_", step, False, folder))  # accelerate's epoch_N does not count updates.
    return [folder for *_, folder in sorted(found, reverse=True)]


def locate(path: Path) -> Path:
    """`path` if it is a checkpoint, or else the newest one in it."""
    if is_ours(path) or (not (inside := checkpoints(path)) and foreign_step(path) is not None):
        return path
    if not inside:
        raise UserError(f"{path} is not a checkpoint and holds none." if path.exists() else f"{path} does not exist.")
    return inside[0]


def set_aside(folder: Path, why: str) -> Path:
    for number in count(1):
        aside = folder.with_name(f"{folder.name}.{why}" if number == 1 else f"{folder.name}.{why}-{number}")
        if not aside.exists():
            break
    return folder.rename(aside)


def draft_folder(out: Path, name: str) -> Path:
    return out / f".steadytune-{name}"


def commit(draft: Path, final: Path) -> None:
    """Publish a checkpoint in one rename."""
    if os.path.lexists(final):
        supersede(final)
    files.sync(draft)
    draft.rename(final)
    files.sync(final.parent)


def supersede(folder: Path) -> None:
    aside = set_aside(folder, "superseded")
    logger.warning("%s is from a branch that this run has left, and is now %s.", folder.name, aside.name)


def remove(folder: Path) -> None:
    # Renamed first, so that a kill leaves no half of a checkpoint.
    shutil.rmtree(folder.rename(draft_folder(folder.parent, f"old-{folder.name}")))


def later_than(out: Path, step: int) -> list[Path]:
    """The checkpoints in `out`, of any trainer, that are past `step`."""
    later = [folder for saved, folder in saved_by_steadytune(out).items() if saved > step]
    return later + [folder for folder in checkpoints(out) if (foreign_step(folder) or 0) > step]


def saved_by_steadytune(out: Path) -> dict[int, Path]:
    """Those checkpoints in `out` that a run of ours would have named so, by step."""
    ours = [folder for folder in checkpoints(out) if is_ours(folder) and folder.name.startswith("checkpoint-")]
    return {int(folder.name.removeprefix("checkpoint-")): folder for folder in ours}


def open_checkpoint(path: Path, verified: bool) -> tuple[Path, Manifest]:
    folder = locate(path)
    if not is_ours(folder):
        raise UserError(
            f"{folder} is another trainer's checkpoint. Train with --resume_from_checkpoint {folder} to import it."
        )
    try:
        if verified and (problem := find_damage(folder, World())):
            raise Damaged(problem)
        return folder, read_manifest(folder)
    except Damaged as damage:
        raise UserError(f"{folder} is damaged: {damage}.") from None


def find_damage(folder: Path, world: World) -> str | None:
    """What is wrong with the checkpoint, if anything. The ranks divide its files between them."""
    problem = None
    with world.together():
        try:
            expected = read_manifest(folder).files
            for name in sorted(expected, key=lambda name: -expected[name]["bytes"])[world.rank :: world.size]:
                path = folder / name
                _check_file(path, expected[name])
                if path.match(STATE_FILES) and (key := unchecked_non_finite_tensor(path)):
                    raise Damaged(f"{key} has values that are not finite")
        except Damaged as damage:
            problem = str(damage)
    return next(filter(None, world.gather(problem)), None)


def verified_state(folder: Path) -> RunState | None:
    """The run state of a checkpoint, if that one file is whole."""
    with suppress(Damaged):
        _check_file(folder / TRAINER_STATE, read_manifest(folder).files[TRAINER_STATE])
        return RunState.read(folder)
    return None


def _check_file(path: Path, expected: dict[str, Any]) -> None:
    try:
        if (size := path.stat().st_size) != expected["bytes"]:
            raise Damaged(f"{path.name} has {size:,} bytes, and should have {expected['bytes']:,}")
        if files.describe(path) != expected:
            raise Damaged(f"{path.name} does not match its checksum")
    except FileNotFoundError:
        raise Damaged(f"{path.name} is missing") from None
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except OSError as error:
        raise Damaged(f"{path.name} cannot be read ({error.strerror})") from None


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
    draft = draft_folder(out, final.name)
    try:
        with world.together(), files.writing(final, _ADVICE):
            draft.mkdir(exist_ok=True)
            own = write_state(draft, snapshot.slices, world)
        written = {name: entry for each in world.gather(own) for name, entry in each.items()}
        with world.together(), files.writing(final, _ADVICE):
            if world.is_rank_zero:
                _describe(draft, snapshot, model, written)
                commit(draft, final)
    except RunError:
        if world.is_rank_zero:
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
