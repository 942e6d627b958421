"""Passes what happens in a run to its trackers and callbacks, and collects the callbacks' wish to stop."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..report.trackers import Trackers
from .callbacks import Callback


@dataclass
class Listeners:
    trackers: Trackers
    callbacks: Sequence[Callback]
    want_stop: bool = False  # On this rank.

    def logged(self, entry: Mapping[str, Any]) -> None:
        self.trackers.entry(entry)
        self._note(callback.on_log(dict(entry)) for callback in self.callbacks)

    def evaluated(self, entry: Mapping[str, Any]) -> None:
        self.trackers.entry(entry)
        self._note(callback.on_evaluate(dict(entry)) for callback in self.callbacks)

    def saved(self, step: int, folder: Path) -> None:
        self._note(callback.on_save(step, folder) for callback in self.callbacks)

    def _note(self, answers: Iterable[bool | None]) -> None:
        for answer in answers:
            if answer:
                self.want_stop = True
