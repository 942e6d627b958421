"""Supervised fine-tuning whose loss curve depends on data, seed and hyperparameters, and not on the hardware."""

from typing import Any

from .config import Config
from .errors import RunError, Stopped, UserError

__version__ = "0.1.0"
__all__ = ["Config", "RunError", "Stopped", "UserError", "train"]


def train(config: Config) -> list[dict[str, Any]]:
    """Run or resume the training that `config` describes, and return its log history.

    Call it on every rank. It joins the default process group if there is one, and otherwise makes one from the
    launcher's environment.
    """
    from .training.run import run  # Deferred, so that --help and a mistyped flag do not wait for torch.

    return run(config)
