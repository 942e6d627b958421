"""Holds the output folder for one run, once it has proved fit for checkpoints."""

import errno
import fcntl
import secrets
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..distributed.world import World
from ..errors import UserError
from . import files
from .store import draft_folder, names_in

_VISIBLE_WITHIN = 10.0  # Seconds for a network file system to show a new file.
_HEARTBEAT = 2.0  # Seconds.


@contextmanager
def claim(out: Path, world: World) -> Iterator[None]:
    """Hold the output folder for this run, once every rank has been seen to share it."""
    with ExitStack() as stack:
        marker = world.on_rank_zero(lambda: _lock(out, stack))
        try:
            deadline = time.monotonic() + _VISIBLE_WITHIN
            while not (seen := marker in names_in(out)) and time.monotonic() < deadline:
                time.sleep(0.2)
            blind = [str(rank) for rank, sees in enumerate(world.gather(seen)) if not sees]
        finally:
            if world.is_rank_zero:
                (out / marker).unlink(missing_ok=True)
        if blind:
            raise UserError(
                f"Rank {', '.join(blind)} cannot see the folder {out} that rank 0 writes to. Each rank saves its own "
                "part of a checkpoint, so --output_dir must be on a file system that all nodes share.",
                on_every_rank=True,
            )
        yield


def _lock(out: Path, stack: ExitStack) -> str:
    try:
        out.mkdir(parents=True, exist_ok=True)
        file = stack.enter_context((out / ".lock").open("a"))
        try:
            # The system releases this kind of lock when the process dies, and forked workers do not inherit it.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise _taken(out) from None
            stack.enter_context(_heartbeat(out))
        for leftover in out.glob(".steadytune-*"):  # Of a run that was killed while writing or deleting.
            if leftover.is_dir():
                shutil.rmtree(leftover)
            else:
                leftover.unlink()
        marker = out / f".steadytune-{secrets.token_hex(8)}"
        _rehearse_a_save(out)
        marker.touch()
    except OSError as error:
        raise UserError(f"Cannot write to --output_dir {out}: {error.strerror}.") from None
    return marker.name


@contextmanager
def _heartbeat(out: Path) -> Iterator[None]:
    """For a file system without locks. A run keeps writing its token to a file, so a newcomer's does not last."""
    path, token, ended = out / ".lock", secrets.token_hex(8), threading.Event()
    path.write_text(token)
    time.sleep(_VISIBLE_WITHIN)
    if path.read_text() != token:
        raise _taken(out)

    def beat() -> None:
        while not ended.wait(_HEARTBEAT):
            with suppress(OSError):  # A save reports what is wrong with the disk.
                path.write_text(token)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _taken(out: Path) -> UserError:
    return UserError(f"Another run is writing to {out}. Stop it, or give another --output_dir.")


def _rehearse_a_save(out: Path) -> None:
    """Object stores that are mounted as folders take files, and then refuse to rename or flush them."""
    draft, final = draft_folder(out, "trial"), draft_folder(out, "trial-renamed")
    try:
        draft.mkdir()
        for _ in range(2):  # The second replaces the first.
            files.write_json(draft / "trial.json", {})
        files.sync(draft)
        draft.rename(final)
        files.sync(out)
    except OSError as error:
        raise UserError(
            f"Checkpoints cannot be saved in {out}: a trial that writes, flushes and renames a folder failed "
            f"({error.strerror}). Give an --output_dir on a local or network file system with free space."
        ) from None
    finally:
        for folder in (draft, final):
            shutil.rmtree(folder, ignore_errors=True)
