"""The command line: its entry points, and the turning of errors into messages and exit statuses."""

import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from ..config.public import MASK, mask_secrets
from ..errors import RunError, Stopped, same_on_every_rank
from ..report.console import console, flush_or_discard_output, print_error
from .commands import parse_command
from .flags import parse_flags

logger = logging.getLogger(__name__)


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
    with same_on_every_rank():
        args = parse_command(words)
    with console(is_rank_zero=launcher_rank() == 0):
        return args.run(args)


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
