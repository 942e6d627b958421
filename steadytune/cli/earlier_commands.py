"""`chat` and `checkpoint`, until their modules declare their own arguments."""

from collections.abc import Sequence
from pathlib import Path

from ..report.console import console, quiet_libraries
from .flags import Parser


def run(argv: Sequence[str]) -> None:
    parser = Parser(prog="steadytune")
    commands = parser.add_subparsers(dest="command", required=True)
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
