"""Turns a request to stop into a flag that the loop reads between updates."""

import signal
import threading
from types import FrameType
from typing import Any, Self

from .world import World


class StopRequest:
    def __init__(self, world: World) -> None:
        self._world = world
        self._received = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # Python allows handlers nowhere else.
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        self._received = self._received or number

    def agreed(self) -> signal.Signals | None:
        """The signal that any rank has received. Every rank must ask at the same point."""
        number = self._world.largest(self._received)
        return signal.Signals(number) if number else None
