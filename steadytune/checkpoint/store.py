"""The checkpoints in a folder: how they are found, verified, written whole or not at all, and removed."""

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

from ..data.batching.pairs import References
from ..distributed.world import World
from ..errors import RunError, UserError
from ..file_names import CONSTANTS, MANIFEST, REFERENCE, STATE_FILES, TRAINER_STATE
from ..model.prepare import PreparedModel
from ..state import Counters, Slice
from . import files
from .format import Damaged, Manifest, read_manifest, write_state
from .run_state import RunState
from .upgrade import unchecked_non_finite_tensor

logger = logging.getLogger(__name__)

_ADVICE = "Earlier checkpoints are intact. Make room or mend the disk, and rerun the same command."
_FOLDER_NAME = re.compile(r"(checkpoint-|step_|epoch_)(\d+)")  # accelerate's epoch_N does not count updates.
_TRAINER_FILES = ("training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state*.pth", "global_step*")
_ACCELERATE_FILES = ("random_states_*.pkl", "scheduler.bin", "pytorch_model")
# An exported model has some of these too, so they count only in a folder that is named like a checkpoint.
_AMBIGUOUS_FILES = (TRAINER_STATE, "model*.safetensors", "pytorch_model*", "adapter_model.*", "optimizer.bin")


def names_in(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir()] if folder.is_dir() else []


def is_ours(folder: Path) -> bool:
    """Return whether `folder` is a steadytune checkpoint, whole or damaged."""
    return (folder / MANIFEST).exists() or any(folder.glob(STATE_FILES))


def foreign_step(folder: Path) -> int | None:
    """Return the step of another trainer's checkpoint, whole or partly written, or None if `folder` is not one.

    accelerate records the step only in pickles, which are not opened here. Its `epoch_N` gives N and a renamed folder
    gives 0; `open_foreign` finds the real step.
    """
    named = _FOLDER_NAME.fullmatch(folder.resolve().name)
    patterns = _TRAINER_FILES + _ACCELERATE_FILES + (_AMBIGUOUS_FILES if named else ())
    if is_ours(folder) or not any(any(folder.glob(pattern)) for pattern in patterns):
        return None
    return recorded_step(folder) or (int(named[2]) if named else 0)


def recorded_step(folder: Path) -> int | None:
    """Return the number of updates, if trainer_state.json or the folder's name gives it."""
    step = files.read_json(folder / TRAINER_STATE).get("global_step")
    if isinstance(step, int):
        return step
    named = _FOLDER_NAME.fullmatch(folder.resolve().name)
    return int(named[2]) if named and named[1] != "epoch_" else None


def checkpoints(out: Path) -> list[Path]:
    """Return the checkpoint folders in `out`, ours and other trainers', newest first."""
    sort_keys = {}
    for named in filter(None, map(_FOLDER_NAME.fullmatch, names_in(out))):
        folder = out / named[0]
        step = int(named[2]) if is_ours(folder) else foreign_step(folder)
        if step is not None:
            sort_keys[folder] = (named[1] != "epoch_", step, is_ours(folder), folder)
    return sorted(sort_keys, key=sort_keys.__getitem__, reverse=True)


def saved_by_steadytune(out: Path) -> dict[int, Path]:
    """Return steadytune's checkpoint-N folders in `out`, by N."""
    ours = [folder for folder in checkpoints(out) if is_ours(folder) and folder.name.startswith("checkpoint-")]
    return {int(folder.name.removeprefix("checkpoint-")): folder for folder in ours}


def locate(path: Path) -> Path:
    """Return `path` if it is a checkpoint, or else the newest one in it. Raise if there is none."""
    if is_ours(path) or (not (inside := checkpoints(path)) and foreign_step(path) is not None):
        return path
    if not inside:
        raise UserError(f"{path} is not a checkpoint and holds none." if path.exists() else f"{path} does not exist.")
    return inside[0]


def set_aside(folder: Path, why: str) -> Path:
    """Rename `folder` to NAME.`why`, with a number if that is taken, and return the new path."""
    for number in count(1):
        aside = folder.with_name(f"{folder.name}.{why}" if number == 1 else f"{folder.name}.{why}-{number}")
        if not aside.exists():
            break
    return folder.rename(aside)


def draft_folder(out: Path, name: str) -> Path:
    """Return the path of a hidden temporary folder in `out`, which the next run deletes if it is left behind."""
    return out / f".steadytune-{name}"


def commit(draft: Path, final: Path) -> None:
    """Rename a written checkpoint to `final` in one step. What was there is kept as *.superseded."""
    if os.path.lexists(final):
        supersede(final)
    files.sync(draft)
    draft.rename(final)
    files.sync(final.parent)


def supersede(folder: Path) -> None:
    """Rename a checkpoint of an abandoned branch to *.superseded, and warn of it."""
    aside = set_aside(folder, "superseded")
    logger.warning("%s is from a branch that this run has left, and is now %s.", folder.name, aside.name)


def remove(folder: Path) -> None:
    """Delete a checkpoint. It is renamed first, so that a kill leaves no half of one."""
    shutil.rmtree(folder.rename(draft_folder(folder.parent, f"old-{folder.name}")))


def open_checkpoint(path: Path, verified: bool) -> tuple[Path, Manifest]:
    """Return the steadytune checkpoint at or in `path`, and its manifest. With `verified`, check all its files."""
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
    """Verify the checkpoint's files, divided between the ranks. Return what is wrong with it, or None."""
    problem = None
    with world.fail_together():
        try:
            expected = read_manifest(folder).files
            for name in sorted(expected, key=lambda name: -expected[name]["bytes"])[world.rank :: world.size]:
                path = folder / name
                _check_file(path, expected[name])
                if path.match(STATE_FILES) and (key := unchecked_non_finite_tensor(path)):
                    raise Damaged(f"{key} has values that are not finite")
        except Damaged as damage:
            problem = str(damage)
    return next(filter(None, world.all_gather(problem)), None)


def verified_state(folder: Path) -> RunState | None:
    """Return the checkpoint's run state, or None if trainer_state.json fails its checksum."""
    with suppress(Damaged):
        _check_file(folder / TRAINER_STATE, read_manifest(folder).files[TRAINER_STATE])
        return RunState.read(folder)
    return None


def _check_file(path: Path, expected: dict[str, Any]) -> None:
    """Raise `Damaged` unless the file has the `expected` size and checksum."""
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


@dataclass(frozen=True)
class Snapshot:
    """A run's state at one step. `slices` are this rank's, by their keys in its file."""

    state: RunState
    counters: Counters
    slices: Mapping[str, Slice]
    hardware: dict[str, Any]
    references: References


def write_checkpoint(out: Path, snapshot: Snapshot, model: PreparedModel, world: World) -> Path:
    """Write OUT/checkpoint-<step>, whole or not at all. Every rank calls this, and one's failure raises on all."""
    final = out / f"checkpoint-{snapshot.state.step}"
    draft = draft_folder(out, final.name)
    try:
        with world.fail_together(), files.writing(final, _ADVICE):
            draft.mkdir(exist_ok=True)
            own = write_state(draft, snapshot.slices, world)
        written = {name: entry for each in world.all_gather(own) for name, entry in each.items()}
        with world.fail_together(), files.writing(final, _ADVICE):
            if world.is_rank_zero:
                _complete_draft(draft, snapshot, model, written)
                commit(draft, final)
    except RunError:
        if world.is_rank_zero:
            shutil.rmtree(draft, ignore_errors=True)
        raise
    return final


def _complete_draft(draft: Path, snapshot: Snapshot, model: PreparedModel, written: dict[str, dict[str, Any]]) -> None:
    """Write all of a checkpoint but the ranks' state files, the manifest last. `written` lists those files."""
    state = snapshot.state
    model.assets.write(draft)
    if model.adapter:
        model.adapter.save_pretrained(str(draft))
    for name, tensors in {CONSTANTS: model.constants, REFERENCE: snapshot.references}.items():
        if tensors:
            files.write_tensors(draft / name, files.header_entries(tensors), iter(tensors.values()), {})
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
