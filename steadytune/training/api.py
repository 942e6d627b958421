"""A run that is started from Python, where there is no command line to settle its settings."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from ..config import Config
from ..engines.zero import config as zero_config
from ..errors import UserError
from .callbacks import Callback
from .inputs import Rows
from .run import run


def train_from_python(
    config: Config, train_rows: Any, eval_rows: Any, callbacks: Sequence[Callback]
) -> list[dict[str, Any]]:
    if not isinstance(callbacks, Sequence) or not all(isinstance(each, Callback) for each in callbacks):
        raise UserError("callbacks takes a list of objects whose classes derive from steadytune.Callback.")
    return run(_with_deepspeed_file(config), Rows(train_rows, eval_rows), callbacks)


def _with_deepspeed_file(config: Config) -> Config:
    """As on the command line, the file fills in what was not given. Here that is each field left at its default."""
    if not config.deepspeed:
        return config
    values = {spec.name: getattr(config, spec.name) for spec in fields(config)}
    given = {name: value for name, value in values.items() if value != getattr(Config, name)}
    return replace(config, **zero_config.stated_flags(zero_config.read(config.deepspeed), given) | given)
