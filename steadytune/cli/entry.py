"""The commands, and the turning of errors into messages and exit statuses."""

import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .. import __version__, train
from ..errors import RunError, Stopped, UserError
from ..report.console import console, quiet_libraries
from .flags import Parser, parse_flags

logger = logging.getLogger(__name__)


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    # The deepspeed launcher puts --local_rank before the command.
    launcher = argv[:1] if argv and argv[0].startswith("--local_rank=") else []
    if argv[len(launcher) :][:1] == ["train"]:
        return train_command(launcher + argv[len(launcher) + 1 :])
    return _exit_status(lambda: _other_command(argv))


def train_command(argv: Sequence[str], **defaults: Any) -> int:
    """Train with the flags in `argv`. `defaults` replace those of `Config`."""

    def command() -> None:
        try:
            config, notes = parse_flags(argv, os.environ, defaults)
        except UserError as error:
            error.on_every_rank = True
            raise
        with console(speaks=_rank() == 0):
            for note in notes:
                logger.info(note)
        train(config)

    return _exit_status(command)


def _other_command(argv: Sequence[str]) -> None:
    parser = Parser(prog="steadytune", description="Supervised fine-tuning with one loss curve on any hardware.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("train", help="fine-tune a model, or resume a run")
    chat = commands.add_parser("chat", help="talk to a trained model in the terminal")
    chat.add_argument("folder", type=Path, help="a run's output folder, or any model's name")
    chat.add_argument("--system", help="system text")
    chat.add_argument("--max_new_tokens", type=int, default=256, help="longest answer (256)")
    actions = commands.add_parser("checkpoint", help="inspect, verify or export a checkpoint").add_subparsers(
        dest="action", required=True
    )
    inspect = actions.add_parser("inspect", help="describe a checkpoint")
    verify = actions.add_parser("verify", help="check every file against its checksum")
    export = actions.add_parser("export", help="write a model that transformers loads")
    for action in (inspect, verify, export):
        action.add_argument("folder", type=Path, help="a checkpoint, or a run's output folder for its newest one")
    export.add_argument("target", type=Path, nargs="?", help="where to write (OUT/export-<step>)")
    export.add_argument("--output_dir", type=Path, help="the same as TARGET")
    export.add_argument("--base", help="LoRA: the base model, if it has moved")
    export.add_argument("--adapter", action="store_true", help="LoRA: write the adapter, not the merged model")
    for loads_model in (chat, export):
        loads_model.add_argument("--trust_remote_code", action="store_true", help="run the model's own code")
    given = parser.parse_args(argv)

    with console(speaks=True):
        if given.command == "chat":
            from .chat import chat as talk

            talk(given.folder, given.system, given.max_new_tokens, given.trust_remote_code)
            return
        from . import checkpoint

        if given.action == "export":
            from ..export.from_checkpoint import export_checkpoint

            target = given.target or given.output_dir
            with quiet_libraries():
                export_checkpoint(given.folder, target, given.base, given.adapter, given.trust_remote_code)
        else:
            {"inspect": checkpoint.inspect, "verify": checkpoint.verify}[given.action](given.folder)


def _rank() -> int:
    return int(os.environ.get("RANK", 0))


def _exit_status(command: Callable[[], None]) -> int:
    try:
        command()
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except RunError as error:
        _report(error)
        return error.exit_status
    return 0


def _report(error: RunError) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        # Launchers send SIGTERM to all ranks when the first one exits, which would replace this rank's status.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if _rank() and error.on_every_rank:
        time.sleep(1)  # Rank 0 may not have printed yet.
        return
    prefix = "" if isinstance(error, Stopped) else f"Error on rank {_rank()}: " if _rank() else "Error: "
    print(f"{prefix}{error}", file=sys.stderr, flush=True)
