"""`steadytune chat OUT`: try a trained model in the terminal."""

import argparse
from pathlib import Path

from ..errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="a run's output folder, or any model's name")
    parser.add_argument("--system", help="system text")
    parser.add_argument("--max_new_tokens", type=int, default=256, help="longest answer (256)")
    parser.add_argument("--trust_remote_code", action="store_true", help="run the model's own code")


def run(given: argparse.Namespace) -> None:
    if given.max_new_tokens < 1:
        raise UserError("--max_new_tokens must be at least 1.")
    from .conversation import converse  # Here, so that --help does not wait for torch.

    converse(given.folder.expanduser(), given.system, given.max_new_tokens, given.trust_remote_code)
