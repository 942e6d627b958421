"""Supervised fine-tuning whose loss curve depends on data, seed and hyperparameters, and not on the hardware."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .config import Config
from .engines.zero.config import with_deepspeed_values
from .errors import RunError, Stopped, UserError
from .training.callbacks import Callback

__version__ = "0.2.0"
__all__ = ["Callback", "Config", "RunError", "Stopped", "UserError", "train"]


def train(
    config: Config, *, train_rows: Any = None, eval_rows: Any = None, callbacks: Sequence[Callback] = ()
) -> list[dict[str, Any]]:
    """Run or resume the training that `config` describes, and return its log history.

    Call it on every rank. It joins the default process group if there is one, and otherwise makes one from the
    launcher's environment. `train_rows` and `eval_rows`, each a `datasets.Dataset` or a list of dicts, take the place
    of the data flags, and must be the same on every rank.
    """
    if not isinstance(callbacks, Sequence) or not all(isinstance(each, Callback) for each in callbacks):
        raise UserError("callbacks takes a list of objects whose classes derive from steadytune.Callback.")
    config = replace(config, **with_deepspeed_values(config.given, config.deepspeed))
    # Deferred, so that --help and a mistyped flag do not wait for torch.
    from .training.preflight import Rows
    from .training.run import run

    return run(config, Rows(train_rows, eval_rows), callbacks)
