"""Supervised fine-tuning whose loss curve depends on data, seed and hyperparameters, and not on the hardware."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from os import PathLike, fspath
from typing import Any

from .config import Config
from .engines.zero.config import with_deepspeed_values
from .errors import RunError, Stopped, UserError
from .training.callbacks import Callback

__version__ = "0.2.0"
__all__ = ["Callback", "Config", "RunError", "Stopped", "UserError", "evaluate", "train"]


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


def evaluate(
    *models: str | PathLike[str],
    rows: Any = None,
    with_base: bool = False,
    predictions: str | PathLike[str] | None = None,
    json: str | PathLike[str] | None = None,
    max_new_tokens: int | None = None,
    score: Callable[[dict[str, Any]], float] | None = None,
    **flags: Any,
) -> list[dict[str, Any]]:
    """Do what `steadytune eval` does, and return each model's figures, with its generated answers as "predictions".

    `flags` are fields of `Config`, such as `data_path`, and `rows` take the place of the data flags as in `train`.
    `score` is given each prediction that has an answer, on rank 0, and the mean of its results is the model's "score".
    Call this on every rank.
    """
    if not models or not all(isinstance(model, str | PathLike) for model in models):
        raise UserError('Name one or more models, and give flags by keyword: evaluate("out", data_path="test.jsonl").')
    from .training import evaluate as command  # Deferred, as in `train`.

    predictions, json = (None if path is None else fspath(path) for path in (predictions, json))
    request = command.Request(
        [fspath(model) for model in models], with_base, predictions, json, max_new_tokens, score, rows
    )
    return command.evaluate(request, lambda defaults: (Config(**defaults | flags), []))
