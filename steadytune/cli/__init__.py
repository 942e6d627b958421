"""The command line: the table of commands, and the turning of errors into messages and exit statuses."""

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
from ..report.console import console, flush_or_discard_output, print_error
from .flags import parse_flags
from .parser import Parser

logger = logging.getLogger(__name__)

# Each has a module of its name, with `add_arguments(parser)` and `run(args)`, that imports torch only inside `run`.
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
    """Train with the flags in `argv`, and return the exit status. `defaults` replace those of `Config`."""

    def parse_flags_and_train() -> None:
        with same_on_every_rank():
            config, notes = parse_flags(argv, os.environ, defaults)
        token = config.hub_token  # wandb and Comet upload `sys.argv` with each run.
        sys.argv = [mask_secrets(word.replace(token, MASK) if token else word) for word in sys.argv]
        with console(is_rank_zero=launcher_rank() == 0):
            for note in notes:
                logger.info(note)
            from ..training.run import run  # Deferred, so that --help and a mistyped flag do not wait for torch.

            run(config)

    return exit_status(parse_flags_and_train)


def _run_other_command(words: Sequence[str]) -> int | None:
    """Parse `words` and run the command of `COMMANDS` that they begin with."""
    parser = Parser(prog="steadytune", description="Supervised fine-tuning with one loss curve on any hardware.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    commands.add_parser("train", help="fine-tune a model, or resume a run")
    modules = {name: import_module(f".{name}", __package__) for name in COMMANDS}
    for name, summary in COMMANDS.items():
        modules[name].add_arguments(commands.add_parser(name, help=summary, description=summary))
    with same_on_every_rank():
        args, other_words = parser.parse_known_args(words)
        if other_words and args.command != "eval":
            parser.error(f"unrecognized arguments: {' '.join(other_words)}")
        args.training_flags = other_words
    with console(is_rank_zero=launcher_rank() == 0):
        return modules[args.command].run(args)


@contextmanager
def same_on_every_rank() -> Iterator[None]:
    """Mark a `UserError` from the block as raised on every rank, so that only rank 0 prints it."""
    try:
        yield
    except UserError as error:
        error.on_every_rank = True
        raise


def launcher_rank() -> int:
    return int(os.environ.get("RANK", 0))


def exit_status(command: Callable[[], int | None]) -> int:
    """Run `command` and return its exit status. Print the errors that need no traceback as one message."""
    try:
        return command() or 0
    except KeyboardInterrupt:
        print_error("Interrupted.")
        return 128 + signal.SIGINT
    except MemoryError:
        _print_run_error(RunError("This machine ran out of host memory (RAM)."))
        return RunError.exit_status
    except RunError as error:
        _print_run_error(error)
        return error.exit_status
    finally:
        flush_or_discard_output()


def _print_run_error(error: RunError) -> None:
    """Print `error` with this rank's number, or leave that to rank 0 if every rank has the error."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        # Launchers send SIGTERM to all ranks when the first one exits, which would replace this rank's status.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if launcher_rank() > 0 and error.on_every_rank:
        time.sleep(1)  # Rank 0 may not have printed yet.
    elif isinstance(error, Stopped):
        print_error(str(error))
    elif launcher_rank() > 0:
        print_error(f"Error on rank {launcher_rank()}: {error}")
    else:
        print_error(f"Error: {error}")
