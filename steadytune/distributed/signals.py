"""Turns a request to stop into a flag that the loop reads between updates. A second request ends the run at once."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

# Launchers and schedulers pass one signal on along several paths, so those that come this close count as one.
_SAME_REQUEST_SECONDS = 1.0


@contextmanager
def catching_stop_signals() -> Iterator[list[int]]:
    """Catch SIGTERM, SIGINT, SIGUSR1 and SIGHUP inside the block, and yield a list that gets their numbers."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():  # Python allows handlers nowhere else.
        yield received
        return
    numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, a closed terminal must change nothing.
        numbers.append(signal.SIGHUP)
    with ExitStack() as cleanup:
        for number in numbers:
            previous = signal.signal(number, lambda caught, _: received.append(caught))
            cleanup.callback(signal.signal, number, signal.SIG_DFL if previous is None else previous)
        # A handler runs only once the main thread is back in Python, and a stuck rank never is. Python also writes each
        # signal's number to this socket, at once.
        reader, writer = socket.socketpair()
        cleanup.enter_context(writer).setblocking(False)
        cleanup.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
        threading.Thread(target=_end_on_second_signal, args=(reader, numbers), daemon=True).start()
        yield received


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
