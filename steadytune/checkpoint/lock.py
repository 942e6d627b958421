"""The lock that keeps a second run out of an output folder, and the checks that the folder can take checkpoints."""

import errno
import fcntl
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import SoftReadWriteLock

from ..distributed.world import World
from ..errors import UserError
from . import files
from .store import commit, names_in

_VISIBLE_WITHIN = 10.0  # Seconds for a network file system to show a change.


@contextmanager
def claim(out: Path, world: World) -> Iterator[None]:
    """Lock the output folder for the length of the block. Raise if it is in use, or if a rank cannot see it."""
    with ExitStack() as stack:
        marker = world.on_rank_zero(lambda: _lock_and_mark(out, stack))
        try:
            deadline = time.monotonic() + _VISIBLE_WITHIN
            while not (seen := marker in names_in(out)) and time.monotonic() < deadline:
                time.sleep(0.2)
            blind = [str(rank) for rank, sees in enumerate(world.all_gather(seen)) if not sees]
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


def _lock_and_mark(out: Path, stack: ExitStack) -> str:
    """Lock `out` until `stack` closes, delete old drafts, and return the name of a marker for the ranks to find."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        if not _try_lock(out / ".lock", stack):
            raise UserError(f"Another run is writing to {out}. Stop it, or give another --output_dir.")
        for leftover in out.glob(".steadytune-*"):  # Of a run that was killed while writing or deleting.
            if leftover.is_dir():
                shutil.rmtree(leftover)
            else:
                leftover.unlink()
        _check_saving_works(out)
        marker = out / f".steadytune-{secrets.token_hex(8)}"
        marker.touch()
    except OSError as error:
        raise UserError(
            f"Cannot write to --output_dir {out}: {error.strerror or error}. Checkpoints need a local or network file "
            "system with free space, where they can be flushed and renamed."
        ) from None
    return marker.name


def _try_lock(path: Path, stack: ExitStack) -> bool:
    """Take the lock at `path` until `stack` closes. Return False if a live run holds it."""
    file = stack.enter_context(path.open("a"))
    try:
        # The system releases this kind of lock when the process dies, and forked workers do not inherit it.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
    # The file system has no locks. This soft lock expires when its holder dies. filelock's others can outlast a killed
    # run for good: FileLock's fallback if it ran on another node, and SoftFileLease without RENAME_EXCHANGE, as on NFS.
    soft = SoftReadWriteLock(
        path, is_singleton=False, heartbeat_interval=_VISIBLE_WITHIN / 5, stale_threshold=_VISIBLE_WITHIN
    )
    try:
        soft.acquire_write(timeout=2 * _VISIBLE_WITHIN)
    except TimeoutError:
        return False
    stack.callback(_release_soft_lock, soft, Path(f"{path}.rw"))
    return True


def _release_soft_lock(soft: SoftReadWriteLock, folder: Path) -> None:
    """Release the lock and delete its folder, which filelock would leave, and which no other user may open."""
    shutil.rmtree(folder, ignore_errors=True)  # Before the release, after which it may be the next holder's.
    with suppress(OSError):  # filelock may miss its files.
        soft.release()


def _check_saving_works(out: Path) -> None:
    """Raise unless a folder in `out` can be written, flushed and renamed. Mounted object stores may refuse."""
    with TemporaryDirectory(prefix=".steadytune-", dir=out, ignore_cleanup_errors=True) as trial:
        draft = Path(trial, "draft")
        draft.mkdir()
        for _ in range(2):  # The second replaces the first.
            files.write_json(draft / "trial.json", {})
        commit(draft, Path(trial, "final"))
