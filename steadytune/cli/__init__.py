"""The command line: flags, launchers, and one module for each command."""

from .entry import main, train_command

__all__ = ["main", "train_command"]
