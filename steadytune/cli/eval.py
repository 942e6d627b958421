"""`steadytune eval MODEL --data_path FILE`: loss, perplexity, token accuracy, and the model's own answers."""

import argparse
import logging
import os
from dataclasses import fields, replace
from os.path import expanduser
from pathlib import Path

from ..config import Config
from ..config.declaration import path_to_write
from ..config.run import ExportFlags, OptimizationFlags, RunFlags
from ..engines.zero.config import with_deepspeed_values
from ..errors import UserError
from . import same_on_every_rank
from .flags import parse_flags, raise_problems
from .parser import split_command_line

logger = logging.getLogger(__name__)

_TRAINING_ONLY = {spec.name for group in (OptimizationFlags, RunFlags, ExportFlags) for spec in fields(group)}
_TRAINING_ONLY |= {"auto_fit", "memory_limit"}
_TRAINING_ONLY -= {"per_device_eval_batch_size", "seed", "data_seed", "disable_tqdm"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL --data_path FILE [--predictions FILE] [flags]"
    parser.add_argument("model", metavar="MODEL", help="a model or an adapter: a folder, or a name on the Hub")
    parser.add_argument("--predictions", metavar="FILE", help="generate each row's last answer, and write JSON Lines")
    parser.add_argument("--max_new_tokens", type=int, help="longest prediction (twice the longest answer, at least 64)")
    parser.epilog = "The data and hardware flags of `steadytune train` apply, and so do its launchers."
    parser.allow_abbrev = False  # A training flag must not pass for the beginning of one of these.


def run(args: argparse.Namespace) -> None:
    """Evaluate the model on the data, and print its loss, perplexity, accuracy and any predictions' counts."""
    with same_on_every_rank():
        raise_problems(split_command_line(args.training_flags, {}))  # A mistyped flag does not wait for torch.
        config = _evaluation_config(args)
    from ..training.evaluate import Predictions, evaluate

    predictions = Predictions(Path(args.predictions), args.max_new_tokens) if args.predictions else None
    scores = evaluate(config, predictions)
    lines = {
        "Loss": f"{scores.loss:.6f}",
        "Perplexity": f"{scores.perplexity:.4f}",
        "Accuracy": f"{scores.accuracy:.4%} of {scores.tokens:,} supervised tokens",
    }
    if counts := scores.predictions:
        lines["Exact"] = f"{counts.exact:,} of {counts.rows:,} predictions match their answer exactly"
        lines["Stopped"] = f"{counts.stopped:,} of {counts.rows:,} by themselves, within {counts.limit:,} tokens"
        lines["Predictions"] = args.predictions
    logger.info("\n".join(f"{label:<11} {text}" for label, text in lines.items()))


def _evaluation_config(args: argparse.Namespace) -> Config:
    """Build the `Config` of an evaluation from its flags, over the settings that the model was trained with."""
    from ..training.evaluate import saved_label_flags

    if args.predictions is not None:
        args.predictions = path_to_write("--predictions", args.predictions)
    if args.max_new_tokens is not None and (args.max_new_tokens < 1 or not args.predictions):
        raise UserError("--max_new_tokens must be at least 1, and needs --predictions.")
    defaults = {"model_name_or_path": args.model, **saved_label_flags(Path(expanduser(args.model)))}
    if args.predictions:
        defaults.pop("model_max_length", None)  # A row that training cut short still has a last answer.
    config, notes = parse_flags(args.training_flags, os.environ, defaults)
    if config.eval_data_path or config.eval_fraction or config.validation_split_percentage:
        raise UserError("`steadytune eval` measures all the rows of --data_path. Name the file with that flag alone.")
    # The rows that a run would train on are the measured ones here, so the flags for evaluation data choose those.
    if config.dataset_test_split:
        config = replace(config, dataset_train_split=config.dataset_test_split, dataset_test_split=None)
    if config.max_eval_samples:
        config = replace(config, max_train_samples=config.max_eval_samples, max_eval_samples=None)
    unused = sorted(_TRAINING_ONLY.intersection(config.given))
    if unused:
        notes.append(f"These have no effect on an evaluation: --{', --'.join(unused)}.")
    for note in notes:
        logger.info(note)
    used = {name: value for name, value in config.given.items() if name not in unused}
    return Config(**with_deepspeed_values(used, config.deepspeed))  # The engine still holds the flags to its file.
