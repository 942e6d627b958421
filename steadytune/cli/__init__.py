"""The command line: the table of commands, and the turning of errors into messages and exit statuses."""

import argparse
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from .. import __version__
from ..config.public import MASK, mask_secrets
from ..errors import RunError, Stopped, UserError
from ..report.console import console, settle_streams, tell_error
from .flags import parse_flags
from .parser import Parser

logger = logging.getLogger(__name__)


# Each has a module of its name, with `add_arguments(parser)` and `run(given)`, that imports torch only inside `run`.
# `train` is not in the table, because train.py runs it too, with no command's name before the flags.
COMMANDS = {
    "eval": "measure a model's loss on a file",
    "chat": "talk to a trained model in the terminal",
    "checkpoint": "inspect, verify, export or reshard a checkpoint",
    "doctor": "check this machine, its libraries and each engine",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` names, and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    # The deepspeed launcher puts --local_rank before the command. It only repeats LOCAL_RANK.
    if words and words[0].startswith("--local_rank="):
        words = words[1:]
    if words[:1] == ["train"]:
        return train_command(words[1:], auto_fit=True)
    return exit_status(lambda: _run_other_command(words))


def train_command(argv: Sequence[str], **defaults: Any) -> int:
    """Train with the flags in `argv`. `defaults` replace those of `Config`."""

    def command() -> None:
        with same_on_every_rank():
            config, notes = parse_flags(argv, os.environ, defaults)
        token = config.hub_token  # wandb and Comet upload `sys.argv` with each run.
        sys.argv = [mask_secrets(word.replace(token, MASK) if token else word) for word in sys.argv]
        with console(speaks=_rank() == 0):
            for note in notes:
                logger.info(note)
            from ..training.run import run  # Deferred, so that --help and a mistyped flag do not wait for torch.

            run(config)

    return exit_status(command)


def _run_other_command(words: Sequence[str]) -> int | None:
    with same_on_every_rank():
        name = _command_parser().parse_args(words[:1]).command
        module = import_module(f".{name}", __package__)
        parser = Parser(prog=f"steadytune {name}", description=COMMANDS[name])
        module.add_arguments(parser)
        given = _parse(parser, words[1:])
    with console(speaks=_rank() == 0):
        return module.run(given)


def _command_parser() -> Parser:
    parser = Parser(prog="steadytune", description="Supervised fine-tuning with one loss curve on any hardware.")
    parser.add_argument("--version", action="version", version=__version__)
    names = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    names.add_parser("train", help="fine-tune a model, or resume a run")
    for name, summary in COMMANDS.items():
        names.add_parser(name, help=summary)
    return parser


def _parse(parser: Parser, words: Sequence[str]) -> argparse.Namespace:
    """A command that sets the default `training_flags=[]` gets there the words that its parser does not know."""
    if parser.get_default("training_flags") is None:
        return parser.parse_args(words)
    parser.allow_abbrev = False  # A training flag must not pass for the beginning of one of the command's own.
    given, unknown = parser.parse_known_args(words)
    given.training_flags = unknown
    return given


@contextmanager
def same_on_every_rank() -> Iterator[None]:
    """All ranks have the same command line, so one of them is enough to report a mistake in it."""
    try:
        yield
    except UserError as error:
        error.on_every_rank = True
        raise


def _rank() -> int:
    return int(os.environ.get("RANK", 0))


def exit_status(command: Callable[[], int | None]) -> int:
    """Run `command`, which may return a status of its own, and report the errors that need no traceback."""
    try:
        return command() or 0
    except KeyboardInterrupt:
        tell_error("Interrupted.")
        return 128 + signal.SIGINT
    except MemoryError:
        _report(RunError("This machine ran out of host memory (RAM)."))
        return RunError.exit_status
    except RunError as error:
        _report(error)
        return error.exit_status
    finally:
        settle_streams()


def _report(error: RunError) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        # Launchers send SIGTERM to all ranks when the first one exits, which would replace this rank's status.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if _rank() > 0 and error.on_every_rank:
        time.sleep(1)  # Rank 0 may not have printed yet.
        return
    if isinstance(error, Stopped):
        text = str(error)
    elif _rank() > 0:
        text = f"Error on rank {_rank()}: {error}"
    else:
        text = f"Error: {error}"
    tell_error(text)
