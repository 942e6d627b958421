"""What a Python caller can do while a run trains."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any


class Callback:
    """Override any of these. Each is called on every rank that was given the callback, between updates.

    Return True, on any rank, to end the run early: all ranks then save, export and return, as after the last step.
    """

    def on_log(self, entry: Mapping[str, Any]) -> bool | None:
        """Handle a training entry of the log history: step, epoch, loss, mean_loss, learning_rate and grad_norm."""

    def on_evaluate(self, entry: Mapping[str, Any]) -> bool | None:
        """Handle an evaluation's entry of the log history: step, epoch and eval_loss."""

    def on_save(self, step: int, folder: Path) -> bool | None:
        """Handle a checkpoint that is whole on disk. After a background save, that is some updates past `step`."""
