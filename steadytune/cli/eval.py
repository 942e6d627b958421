"""`steadytune eval MODEL --data_path FILE`: loss, perplexity, token accuracy, and the model's own answers."""

import argparse
import logging
import os
from dataclasses import fields, replace
from os.path import expanduser
from pathlib import Path

from ..config import Config
from ..config.declaration import path_to_write
from ..config.optimization import OptimizationFlags
from ..config.run import ExportFlags, RunFlags
from ..engines.zero.config import with_file_values
from ..errors import UserError
from . import same_on_every_rank
from .flags import parse_flags

logger = logging.getLogger(__name__)

_FOR_TRAINING = {spec.name for group in (OptimizationFlags, RunFlags, ExportFlags) for spec in fields(group)}
_FOR_TRAINING |= {"auto_fit", "memory_limit"}
_FOR_TRAINING -= {"per_device_eval_batch_size", "seed", "data_seed", "disable_tqdm"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL --data_path FILE [--predictions FILE] [flags]"
    parser.add_argument("model", metavar="MODEL", help="a model or an adapter: a folder, or a name on the Hub")
    parser.add_argument("--predictions", metavar="FILE", help="generate each row's last answer, and write JSON Lines")
    parser.add_argument("--max_new_tokens", type=int, help="longest prediction (twice the longest answer, at least 64)")
    parser.epilog = "The data and hardware flags of `steadytune train` apply, and so do its launchers."
    parser.set_defaults(training_flags=[])


def run(given: argparse.Namespace) -> None:
    from ..training.evaluate import Predictions, evaluate

    with same_on_every_rank():
        config = _read_flags(given)
    predictions = Predictions(Path(given.predictions), given.max_new_tokens) if given.predictions else None
    scores = evaluate(config, predictions)
    lines = {
        "Loss": f"{scores.loss:.6f}",
        "Perplexity": f"{scores.perplexity:.4f}",
        "Accuracy": f"{scores.accuracy:.4%} of {scores.tokens:,} supervised tokens",
    }
    if tally := scores.predictions:
        lines["Exact"] = f"{tally.exact:,} of {tally.rows:,} predictions match their answer exactly"
        lines["Stopped"] = f"{tally.stopped:,} of {tally.rows:,} by themselves, within {tally.limit:,} tokens"
        lines["Predictions"] = given.predictions
    logger.info("\n".join(f"{label:<11} {text}" for label, text in lines.items()))


def _read_flags(given: argparse.Namespace) -> Config:
    from ..training.evaluate import trained_with

    if given.predictions is not None:
        given.predictions = path_to_write("--predictions", given.predictions)
    if given.max_new_tokens is not None and (given.max_new_tokens < 1 or not given.predictions):
        raise UserError("--max_new_tokens must be at least 1, and needs --predictions.")
    defaults = {"model_name_or_path": given.model, **trained_with(Path(expanduser(given.model)))}
    if given.predictions:
        defaults.pop("model_max_length", None)  # A row that training cut short still has a last answer.
    config, notes = parse_flags(given.training_flags, os.environ, defaults)
    if config.eval_data_path or config.eval_fraction or config.validation_split_percentage:
        raise UserError("`steadytune eval` measures all the rows of --data_path. Name the file with that flag alone.")
    config = _with_evaluation_rows_measured(config)
    idle = sorted(_FOR_TRAINING.intersection(config.given))
    if idle:
        notes.append(f"These have no effect on an evaluation: --{', --'.join(idle)}.")
    for note in notes:
        logger.info(note)
    used = {name: value for name, value in config.given.items() if name not in idle}
    return Config(**with_file_values(used, config.deepspeed))  # The engine still holds the flags to its file.


def _with_evaluation_rows_measured(config: Config) -> Config:
    """The rows that a run would train on are the measured ones here, so the flags for evaluation data choose those."""
    if config.dataset_test_split:
        config = replace(config, dataset_train_split=config.dataset_test_split)
    return replace(
        config,
        max_train_samples=config.max_eval_samples or config.max_train_samples,
        dataset_test_split=None,
        max_eval_samples=None,
    )
