"""What the recipes in scripts/ run: python -m steadytune.cli.recipe start RECIPE_FLAGS -- CALLER_ARGUMENTS.

`start` checks the flags once and becomes torchrun. Each rank runs this module again, with `rank` for `start`.
torch is imported only after the flags are read, since a configuration file may set its variables.
"""

import logging
import os
import re
import signal
import sys
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from ..errors import RunError, UserError, one_line
from ..report.console import console
from . import exit_status, launcher_rank, train_command
from .flags import parse_flags, parse_recipe_defaults
from .parser import is_config_file, split_command_line

logger = logging.getLogger(__spec__.name)  # __name__ is "__main__" when the recipes run this.

_LEADING_ARGUMENTS = ("model_name_or_path", "data_path", "output_dir")
_DATA_FLAGS = ("data_path", "train_file", "dataset_name")
_SIGNALS = "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1"  # torchrun's own list lacks SIGUSR1.
_STOPPED_ON_REQUEST = tuple(128 + number for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1))


class _Job(NamedTuple):
    """The caller's flags, and the recipe's beneath them."""

    flags: list[str]
    defaults: dict[str, Any]
    output_dir: str
    notes: list[str]


def read_job(words: Sequence[str], environment: MutableMapping[str, str], ranks: int) -> _Job:
    """Split `words` into the recipe's defaults and the caller's flags, and choose the gradient accumulation.

    That makes TOTAL_BATCH on `ranks`, those of all nodes, unless the caller sets it.
    """
    boundary = words.index("--")
    flags = _name_leading_arguments(words[boundary + 1 :])
    defaults, notes = parse_recipe_defaults(words[:boundary])
    defaults.setdefault("per_device_train_batch_size", _env_int(environment, "BATCH", 1))
    config, _ = parse_flags(flags, environment, defaults)
    if config.lean_optimizer:  # The recipe's ZeRO would run it in 32 bits. --auto_fit shards with FSDP2 if it must.
        defaults.pop("deepspeed", None)

    total = _env_int(environment, "TOTAL_BATCH", 128)
    ranks = config.plan_gpus or ranks
    batch = config.per_device_train_batch_size
    accumulation = max((total + ranks * batch // 2) // (ranks * batch), 1)  # To the nearest whole number.
    reached = accumulation * ranks * batch
    if "gradient_accumulation_steps" not in config.given and not config.global_batch_size:
        defaults["gradient_accumulation_steps"] = accumulation
        min_nodes, max_nodes = _node_range(environment)
        if min_nodes < max_nodes:  # Rounding would make the loss curve depend on how many nodes came first.
            defaults["global_batch_size"] = total
        elif reached != total:
            notes.append(f"{ranks} x {batch} does not divide {total}, so a new run's total batch is {reached}.")
    return _Job(flags, defaults, config.output_dir, notes)


def _name_leading_arguments(words: Sequence[str]) -> list[str]:
    """Rewrite the positional MODEL, DATA and OUT at the start of `words` as flags. A configuration file stays."""
    if words and is_config_file(words[0]):
        return list(words)
    rest = list(words)
    leading = {}
    for name in _LEADING_ARGUMENTS:
        if rest and not rest[0].startswith("-"):
            leading[name] = rest.pop(0)
    # A later flag wins over a leading argument, but a second --data_path would add to the first.
    if any(name in _DATA_FLAGS for name, _ in split_command_line(rest, {}).flags):
        leading.pop("data_path", None)
    return [f"--{name}={value}" for name, value in leading.items()] + rest


def _launch(words: Sequence[str]) -> int:
    """Check the flags, and train in this process on one GPU or under torchrun on more. Return the exit status."""
    job = read_job(words, os.environ, ranks=1)  # A mistake in the flags then shows once, and before torch loads.
    min_nodes, max_nodes = _node_range(os.environ)
    restarts = _env_int(os.environ, "MAX_RESTARTS", 3, least=0)
    grace = _env_int(os.environ, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 600, least=0)
    gpus = _env_int(os.environ, "NUM_GPUS", 0)
    if not gpus:
        import torch

        gpus = torch.cuda.device_count() or 1
    if gpus == 1 and max_nodes == 1:
        return _train(words)

    options = ["--nproc_per_node", str(gpus), "--max_restarts", str(restarts), "--rdzv_backend", "c10d"]
    if max_nodes == 1:
        options += ["--rdzv_endpoint", "127.0.0.1:0", "--local_addr", "127.0.0.1"]
    else:
        endpoint = os.environ.get("RDZV_ENDPOINT", "")
        match = re.fullmatch(r"([\w.-]+|\[[\w:.]+\])(?::([0-9]{1,5}))?", endpoint)  # IPv6 goes in brackets.
        if not match or int(match[2] or 0) >= 2**16:
            raise UserError("With several nodes, set RDZV_ENDPOINT to HOST:PORT of the first, the same on every node.")
        name = os.environ.get("RDZV_ID") or job.output_dir or "steadytune"
        options += ["--nnodes", f"{min_nodes}:{max_nodes}", "--rdzv_endpoint", endpoint, "--rdzv_id", name]

    # -P keeps the working directory off the import path, where a user's tokenize.py would replace Python's.
    rank_command = [sys.executable, "-P", "-u", "-m", __spec__.name, "rank", *words]
    return run_ranks(options, rank_command, grace, one_node=max_nodes == 1)


def _train(words: Sequence[str]) -> int:
    """Train in this process with the recipe's and the caller's flags, and return the exit status."""
    # Only now is the number of ranks known, since an elastic run starts on the nodes that have come.
    job = read_job(words, os.environ, ranks=int(os.environ.get("WORLD_SIZE", 1)))
    with console(is_rank_zero=launcher_rank() == 0):
        for note in job.notes:
            logger.info(note)
        return train_command(job.flags, **job.defaults)


def _node_range(environment: Mapping[str, str]) -> tuple[int, int]:
    """Return the minimum and the maximum number of nodes, from NNODES."""
    text = environment.get("NNODES") or "1"
    if match := re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", text):
        least, most = int(match[1]), int(match[2] or match[1])
        if 1 <= least <= most:
            return least, most
    raise UserError(f"NNODES must be a number of nodes, or a range such as 2:4, not {text!r}.")


def _env_int(environment: Mapping[str, str], name: str, default: int, least: int = 1) -> int:
    """Return the variable `name` as an integer of at least `least`, or `default` if it is unset."""
    text = environment.get(name)
    if not text:
        return default
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < least:
        raise UserError(f"{name} must be a whole number of at least {least}, not {text!r}.")
    return int(text)


class _NoRestart(Exception):
    """The exit status of a rank that a restart would not help."""


def run_ranks(options: Sequence[str], command: Sequence[str], grace: int, one_node: bool) -> int:
    """Run `command` on each rank under torchrun, and return the exit status. A signal leaves them `grace` seconds."""
    from torch.distributed import DistError, run
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import RendezvousError

    # With one store for all attempts, restarted ranks read the addresses of the ranks before them, and cannot connect.
    os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    # Among several nodes, a signal to one of them stops every rank, and the other nodes should then go on.
    final = (UserError.exit_status, *_STOPPED_ON_REQUEST) if one_node else (UserError.exit_status,)
    _patch_torchrun(grace, final)
    try:
        run.run(run.parse_args([*options, "--signals_to_handle", _SIGNALS, "--no_python", *command]))
    except _NoRestart as ending:
        return ending.args[0]
    except SignalException as error:
        return 128 + error.sigval
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        how = f"by {failure.signal_name()}" if failure.exitcode < 0 else f"with status {failure.exitcode}"
        raise RunError(f"Rank {rank} ended {how}, and no restart is left. The same command resumes.") from None
    except (RendezvousError, DistError) as error:
        raise RunError(
            f"The nodes cannot meet. Check NNODES and RDZV_ENDPOINT, and that the node which it names is up. "
            f"({one_line(error)})"
        ) from None
    return 0


def _patch_torchrun(grace: int, final_statuses: Collection[int]) -> None:
    """Make torchrun give its ranks `grace` seconds to stop, and not restart after one of `final_statuses`."""
    from torch.distributed.elastic.multiprocessing import PContext

    close, wait = PContext.close, PContext.wait  # torchrun has no option for either change.

    # torch 2.11 kills its ranks 30 s after any signal, whatever TORCH_ELASTIC_SHUTDOWN_TIMEOUT says, and torch 2.13
    # still does so when a node joins. That is too soon to finish a step and save a 7B model.
    def close_with_grace_period(context: PContext, death_sig: signal.Signals | None = None, timeout: int = 30) -> None:
        close(context, death_sig, grace)

    # torchrun restarts after any failure, and would repeat a mistake in the data until no restart is left.
    def wait_and_raise_if_no_restart(context: PContext, *arguments: Any, **keywords: Any) -> Any:
        result = wait(context, *arguments, **keywords)
        if result is not None and result.is_failed():
            first = min(result.failures.values(), key=lambda failure: failure.timestamp)
            if first.exitcode in final_statuses:
                raise _NoRestart(first.exitcode)
        return result

    PContext.close, PContext.wait = close_with_grace_period, wait_and_raise_if_no_restart  # type: ignore[method-assign,assignment]


if __name__ == "__main__":
    role = _launch if sys.argv[1] == "start" else _train
    sys.exit(exit_status(lambda: role(sys.argv[2:])))
