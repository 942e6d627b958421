"""Ends a rank whose peer has failed or frozen.

gloo notices a dead peer at once. NCCL does not, and neither notices a peer that is alive and stuck: the others would
sit in a collective, deaf to SIGTERM, with their GPUs paid for. A fixed timeout does not help, since tokenizing or an
export can keep one rank busy for hours. So a thread on each rank tells rank 0 every second whether its rank has made
progress, and rank 0 answers with the state of the run.
"""

import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from enum import IntEnum
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist

PEER_FAILED = "Another rank has failed or stopped answering. Saved checkpoints are intact."
HEAD_START = 10.0  # Seconds that other timeouts allow beyond this one, so that the message which names a rank wins.
_BEAT, _GRACE = 1.0, 10.0  # Seconds. The grace lets a rank that is not stuck end by itself.
_LEAST_BYTES = 1 << 14  # In one beat. Less is this thread's own reading, or a tracker's.
# gloo raises a plain RuntimeError when another rank has gone.
_LOST_PEER = re.compile(r"Connection (closed|reset) by (remote )?peer|gloo.*(Broken pipe|Timed out)")


def is_lost_peer(error: BaseException) -> bool:
    """Return whether `error` is gloo's report that another rank has died or timed out."""
    return isinstance(error, RuntimeError) and bool(_LOST_PEER.search(str(error)))


class State(IntEnum):
    RUNNING, DONE, FAILED, FROZEN = range(4)


class Beat(NamedTuple):
    state: int
    progressed: int
    waiting: int


class Activity:
    """Tracks whether the thread that created it is making progress."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device or torch.device("cpu")
        self._marker: Any = None  # An event in the device's queue of work.
        self._clock = time.pthread_getcpuclockid(threading.get_ident())
        self._process = psutil.Process()
        self._seconds, self._bytes = 0.0, 0
        self.waiting: set[int] = set()  # The threads that wait for other ranks. `World` keeps it.

    def beat(self, state: State) -> Beat:
        """Return a heartbeat: whether the thread has computed or the process done I/O since the last, and if it waits.

        A thread that waits for a GPU spins, so its time counts only while the device gets through its work.
        """
        held_up = self._device_is_held_up()
        seconds, moved = time.clock_gettime(self._clock), self._bytes
        with suppress(psutil.Error, OSError, ValueError, AttributeError):  # Some kernels keep no such counters.
            counters = self._process.io_counters()
            moved = counters.read_chars + counters.write_chars
        progressed = (seconds > self._seconds and not held_up) or moved - self._bytes >= _LEAST_BYTES
        self._seconds, self._bytes = seconds, moved
        return Beat(state, progressed, held_up or bool(self.waiting))

    def _device_is_held_up(self) -> bool:
        """Return whether the device has yet to finish the work that was queued by the time of the last call."""
        backend = torch.get_device_module(self._device)
        backend.set_device(self._device)  # A new thread starts on GPU 0, and would open a context there.
        if self._marker is not None and not self._marker.query():
            return True
        self._marker = backend.Event()
        self._marker.record(backend.current_stream(self._device))
        return False


class _Frozen(Exception):
    """These ranks have frozen."""


class _Watcher:
    def __init__(self, group: Any, timeout: float, activity: Activity) -> None:
        self._group, self._timeout, self._activity = group, timeout, activity
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        self._progressed_at = time.monotonic()
        self.state, self.leaving = State.RUNNING, threading.Event()

    def watch(self) -> None:
        """Exchange heartbeats until the run ends, and exit the process if a rank has failed or frozen."""
        state, message = State.RUNNING, PEER_FAILED
        try:
            while state == State.RUNNING:
                self.leaving.wait(_BEAT)
                beat = self._activity.beat(self.state)
                state = self._collect(beat) if self._rank == 0 else self._report(beat)
        except _Frozen as frozen:
            state = State.FROZEN
            message = (
                f"Rank {', '.join(map(str, frozen.args))} has made no progress for {self._timeout:g} s "
                "(--ddp_timeout). Saved checkpoints are intact."
            )
        except RuntimeError:
            state = State.FAILED
        if state == State.DONE or (state == State.FAILED and self.leaving.wait(_GRACE)):
            return
        with suppress(OSError):  # Not through sys.stderr, which may be redirected to a buffer that nobody will read.
            os.write(2, f"Error on rank {self._rank}: {message}\n".encode())
        os._exit(1)

    def _report(self, beat: Beat) -> State:
        """Send this rank's heartbeat to rank 0, and return the state of the run that it answers with."""
        answer, patience = torch.zeros(1, dtype=torch.int64), self._timeout + HEAD_START / 2
        _wait_for(dist.isend(torch.tensor(beat, dtype=torch.int64), 0, self._group), 0, patience)
        _wait_for(dist.irecv(answer, 0, self._group), 0, patience)
        return State(int(answer))

    def _collect(self, own: Beat) -> State:
        """Receive all heartbeats on rank 0, and answer with the run's state. Raise if progress has stopped."""
        beats, others = [own], range(1, self._size)
        for rank in others:
            received = torch.zeros(len(own), dtype=torch.int64)
            _wait_for(dist.irecv(received, rank, self._group), rank, self._timeout)
            beats.append(Beat(*received.tolist()))
        if any(beat.progressed for beat in beats):
            self._progressed_at = time.monotonic()
        elif time.monotonic() - self._progressed_at > self._timeout:
            stuck = [rank for rank, beat in enumerate(beats) if not beat.waiting]
            raise _Frozen(*stuck or range(self._size))
        state = State(max(beat.state for beat in beats))
        for rank in others:
            _wait_for(dist.isend(torch.tensor([state]), rank, self._group), rank, self._timeout)
        return state


def _wait_for(work: Any, peer: int, seconds: float) -> None:
    """Wait for a send or receive, and raise `_Frozen` for `peer` if it times out."""
    try:
        work.wait(timedelta(seconds=seconds))
    except RuntimeError as error:
        if "Timed out" in str(error):  # gloo has one type of error for this and for a closed connection.
            raise _Frozen(peer) from None
        raise


@contextmanager
def watch_peers(group: Any, timeout: float, activity: Activity) -> Iterator[None]:
    """Run the watchdog thread for the length of the block. `group` is a gloo group that nothing else uses."""
    watcher = _Watcher(group, timeout, activity)
    thread = threading.Thread(target=watcher.watch, daemon=True)
    thread.start()
    outcome = State.FAILED
    try:
        yield
        outcome = State.DONE
    finally:
        watcher.state = outcome
        watcher.leaving.set()
        thread.join(_GRACE)
