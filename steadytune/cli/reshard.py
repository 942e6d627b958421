"""`steadytune checkpoint reshard`: the command line of `standalone/reshard.py`, with our messages and exit statuses."""

import argparse
import logging
from pathlib import Path

from ..errors import UserError

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # The copyable file declares the same flags, but importing it would make `--help` wait for torch.
    parser.add_argument("source", type=Path, help="a DeepSpeed checkpoint of Trainer or accelerate; it is only read")
    parser.add_argument("target", type=Path, help="the new folder to write")
    parser.add_argument("--ranks", type=int, required=True, help="the number of GPUs to resume on")
    parser.add_argument("--stage", type=int, choices=(1, 2, 3), help="the ZeRO stage to resume with, if it changes")
    parser.add_argument("--deepspeed", metavar="FILE", help="the DeepSpeed config to resume with, if it changes")


def run(given: argparse.Namespace) -> None:
    from ..checkpoint.store import is_ours
    from ..standalone.reshard import ReshardError, run_command

    if is_ours(given.source):
        raise UserError(f"{given.source} is a steadytune checkpoint. It resumes on any layout as it is.")
    try:
        logger.info(run_command(given))
    except ReshardError as error:
        raise UserError(str(error)) from error
