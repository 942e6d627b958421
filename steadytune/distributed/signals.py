"""Turns a request to stop into a flag that the loop reads between updates. A second request ends the run at once."""

import os
import signal
import socket
import sys
import threading
import time
from contextlib import ExitStack, suppress
from types import FrameType
from typing import Self

from .world import World

# Launchers and schedulers pass one signal on along several paths, so those that come this close count as one.
_SAME_REQUEST_SECONDS = 1.0


class StopRequest:
    """Catches SIGTERM, SIGINT, SIGUSR1 and SIGHUP inside a `with` block."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._received = 0
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        """Install the signal handlers, and start the thread that ends the process on a second signal."""
        if threading.current_thread() is not threading.main_thread():  # Python allows handlers nowhere else.
            return self
        numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, a closed terminal must change nothing.
            numbers.append(signal.SIGHUP)
        for number in numbers:
            previous = signal.signal(number, self._remember_first_signal)
            self._cleanup.callback(signal.signal, number, signal.SIG_DFL if previous is None else previous)
        # A handler runs only once the main thread is back in Python, and a stuck rank never is. Python also writes each
        # signal's number to this socket, at once.
        reader, writer = socket.socketpair()
        self._cleanup.enter_context(writer).setblocking(False)
        self._cleanup.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
        threading.Thread(target=_end_on_second_signal, args=(reader, numbers), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _remember_first_signal(self, number: int, _: FrameType | None) -> None:
        self._received = self._received or number

    def agreed(self) -> signal.Signals | None:
        """Return the stop signal that any rank has received, or None. Every rank must ask at the same point."""
        number = self._world.all_reduce_max(self._received)
        return signal.Signals(number) if number else None


def _end_on_second_signal(reader: socket.socket, numbers: list[signal.Signals]) -> None:
    """Read signal numbers from `reader`, and exit the process at once on a second request to stop."""
    first_at = None
    with reader:
        while received := reader.recv(1):
            if received[0] not in numbers:
                continue
            if first_at is None:
                first_at = time.monotonic()
            elif time.monotonic() - first_at > _SAME_REQUEST_SECONDS:
                with suppress(OSError, ValueError):
                    message = f"Ended at once by a second signal, {signal.Signals(received[0]).name}."
                    print(f"{message} Saved checkpoints are intact.", file=sys.stderr, flush=True)
                os._exit(128 + received[0])
