"""The output folder: who may write to it, which checkpoints it holds, and how one comes and goes."""

import errno
import fcntl
import logging
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from ..distributed.world import World
from ..errors import UserError
from . import files, manifest
from .foreign import foreign_step
from .manifest import Damaged, Manifest, find_damage, read_manifest

logger = logging.getLogger(__name__)

_VISIBLE_WITHIN = 10.0  # Seconds for a network file system to show a new file.


@contextmanager
def claim(out: Path, world: World) -> Iterator[None]:
    """Hold the output folder for this run, once every rank has been seen to share it."""
    with ExitStack() as stack:
        marker = world.on_leader(lambda: _lock(out, stack))
        try:
            deadline = time.monotonic() + _VISIBLE_WITHIN
            while not (seen := marker in _names(out)) and time.monotonic() < deadline:
                time.sleep(0.2)
            blind = [str(rank) for rank, sees in enumerate(world.gather(seen)) if not sees]
        finally:
            if world.leads:
                (out / marker).unlink(missing_ok=True)
        with world.together():
            if blind:
                raise UserError(
                    f"Rank {', '.join(blind)} cannot see the folder {out} that rank 0 writes to. Each rank saves its "
                    "own part of a checkpoint, so --output_dir must be on a file system that all nodes share."
                )
        yield


def _names(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir()] if folder.is_dir() else []


def _lock(out: Path, stack: ExitStack) -> str:
    try:
        out.mkdir(parents=True, exist_ok=True)
        file = stack.enter_context((out / ".lock").open("a"))
        try:
            # The system releases this kind of lock when the process dies, and forked workers do not inherit it.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UserError(f"Another run is writing to {out}. Stop it, or give another --output_dir.") from None
            logger.warning("The file system of %s has no locks, so nothing keeps a second run out of it.", out)
        for leftover in out.glob(".steadytune-*"):  # Of a run that was killed while writing or deleting.
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        marker = out / f".steadytune-{secrets.token_hex(8)}"
        marker.touch()
    except OSError as error:
        raise UserError(f"Cannot write to --output_dir {out}: {error.strerror}.") from None
    return marker.name


def is_ours(folder: Path) -> bool:
    return (folder / manifest.NAME).exists() or any(folder.glob("state-*.safetensors"))


def checkpoints(out: Path) -> list[Path]:
    """Ours and other trainers', newest first."""
    found = []
    for name in _names(out):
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
    names = (folder.with_name(f"{folder.name}.{why}{f'-{number}' * (number > 1)}") for number in count(1))
    return folder.rename(next(name for name in names if not name.exists()))


def draft_folder(out: Path, name: str) -> Path:
    return out / f".steadytune-{name}"


def commit(draft: Path, final: Path, after_step: int) -> None:
    """Publish a checkpoint in one rename. Those beyond `after_step` belong to a course that this run has left."""
    left = [folder for folder in _written_here(final.parent) if _step(folder) > after_step]
    for folder in {*left, *[final] * final.exists()}:
        logger.warning("%s is not part of this run, and is now %s.", folder.name, set_aside(folder, "superseded").name)
    files.sync(draft)
    draft.rename(final)
    files.sync(final.parent)


def prune(out: Path, keep: int) -> None:
    for folder in [folder for folder in _written_here(out) if not folder.is_symlink()][keep:]:
        try:
            manifest.read_manifest(folder)
        except (manifest.Damaged, UserError):
            continue
        # Renamed first, so that a kill leaves no half of a checkpoint.
        shutil.rmtree(folder.rename(draft_folder(out, f"old-{folder.name}")))


def _written_here(out: Path) -> list[Path]:
    return [folder for folder in checkpoints(out) if is_ours(folder) and folder.name.startswith("checkpoint-")]


def _step(folder: Path) -> int:
    return int(folder.name.removeprefix("checkpoint-"))


def holds_model(folder: Path) -> bool:
    names = ("model.safetensors", "model.safetensors.index.json", "adapter_model.*", "pytorch_model*.bin")
    return any(any(folder.glob(name)) for name in names)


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
