"""`steadytune eval MODEL --data_path FILE`: loss, perplexity and token accuracy."""

import argparse
import logging
import os
from pathlib import Path

from ..errors import UserError
from .flags import parse_flags

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL --data_path FILE [flags]"
    parser.add_argument("model", metavar="MODEL", help="a model or an adapter: a folder, or a name on the Hub")
    parser.epilog = "The data and hardware flags of `steadytune train` apply, and so do its launchers."
    parser.set_defaults(training_flags=[])


def run(given: argparse.Namespace) -> None:
    from ..training.evaluate import evaluate, trained_with

    # Nothing is trained or written, which is what a dry run's Config says.
    defaults = {
        "model_name_or_path": given.model,
        "dry_run": True,
        **trained_with(Path(os.path.expanduser(given.model))),
    }
    try:
        config, notes = parse_flags(given.training_flags, os.environ, defaults)
        if config.eval_data_path or config.eval_fraction:
            raise UserError(
                "`steadytune eval` measures all the rows of --data_path. Name the file with that flag alone."
            )
    except UserError as error:
        error.on_every_rank = True
        raise
    for note in notes:
        logger.info(note)
    scores = evaluate(config)
    lines = {
        "Loss": f"{scores.loss:.6f}",
        "Perplexity": f"{scores.perplexity:.4f}",
        "Accuracy": f"{scores.accuracy:.4%} of {scores.tokens:,} supervised tokens",
    }
    logger.info("\n".join(f"{label:<11} {text}" for label, text in lines.items()))
