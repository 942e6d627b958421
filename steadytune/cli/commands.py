"""The commands beside `train`: eval, chat, checkpoint and doctor.

Each imports torch only as it runs, so that --help and a mistyped flag do not wait for it.
"""

import argparse
import logging
import math
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from .. import __version__
from ..config.declaration import checked_path, json_object, path_to_write
from ..config.run import EXPORT_DTYPES
from ..errors import UserError
from ..report.console import quiet_libraries
from .flags import parse_flags, raise_problems
from .parser import Parser, is_config_file, split_command_line

logger = logging.getLogger(__name__)

_DOCTOR_PARTS = ("links", "folder", "kernels", "engines", "speed")


def parse_command(words: Sequence[str]) -> argparse.Namespace:
    """Parse a command line that begins with a command's name. The result's `run` takes the result, and runs it."""
    parser = Parser(prog="steadytune", description="Supervised fine-tuning with one loss curve on any hardware.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    commands.add_parser("train", help="fine-tune a model, or resume a run")  # For --help. It has a parser of its own.
    for name, (summary, add_arguments, run) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        add_arguments(command)
        command.set_defaults(run=run)
    args, other_words = parser.parse_known_args(words)
    if other_words and args.command != "eval":
        parser.error(f"unrecognized arguments: {' '.join(other_words)}")
    raise_problems(split_command_line(other_words, {}))
    args.training_flags = other_words
    return args


def _add_eval_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s MODEL [MODEL ...] --data_path FILE [--with_base] [--predictions FILE] [--json FILE] [flags]"
    )
    add = parser.add_argument
    add(
        "models", nargs="+", metavar="MODEL", help="a model, an adapter or a checkpoint: a folder, or a name on the Hub"
    )
    add("--with_base", action="store_true", help="also measure the base model of each")
    add("--predictions", metavar="FILE", help="write each generated answer, as JSON Lines")
    add("--json", metavar="FILE", help="write the figures")
    add("--max_new_tokens", type=int, help="longest prediction (twice the longest answer, at least 64); 0 for none")
    parser.epilog = (
        "One model alone gets its loss. With several, or any flag above, every supervised answer is also generated and "
        "scored. The data and hardware flags of `steadytune train` apply, and so do its launchers."
    )
    parser.allow_abbrev = False  # A training flag must not pass for the beginning of one of these.


def _run_eval(args: argparse.Namespace) -> None:
    """Measure the models on the data, and print their figures."""
    from ..training.evaluate import Request, evaluate

    *models, last = args.models
    flags = args.training_flags
    if models and is_config_file(last) and os.path.isfile(last):
        flags = [last, *flags]
    else:
        models.append(last)
    request = Request(models, args.with_base, args.predictions, args.json, args.max_new_tokens)
    evaluate(request, partial(parse_flags, flags, os.environ))


def _add_chat_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="a run's output folder, or any model's name")
    parser.add_argument("--base", help="an adapter's base model, if not the one that it names")
    parser.add_argument("--system", help="system prompt (the one that every training row had)")
    parser.add_argument("--chat_template_kwargs", default="{}", help="the template's arguments, as JSON (as trained)")
    parser.add_argument("--max_new_tokens", type=int, default=256, help="longest answer (256)")
    parser.add_argument("--trust_remote_code", action="store_true", help="run the model's own code")


def _run_chat(args: argparse.Namespace) -> None:
    """Check the arguments, and chat with the model in the terminal."""
    if args.max_new_tokens < 1:
        raise UserError("--max_new_tokens must be at least 1.")
    template_kwargs = json_object("--chat_template_kwargs", args.chat_template_kwargs)
    folder = Path(checked_path("The model's name", args.folder))
    base = None if args.base is None else checked_path("--base", args.base)
    from .conversation import converse, load_generator, make_prompter

    with quiet_libraries():
        generator = load_generator(folder, base, args.trust_remote_code)
        prompter = make_prompter(generator.tokenizer, folder, args.system, template_kwargs)
        converse(generator, prompter, args.max_new_tokens)


def _add_checkpoint_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    inspect = actions.add_parser("inspect", help="describe a checkpoint")
    verify = actions.add_parser("verify", help="check that a checkpoint is fit to resume from")
    export = actions.add_parser("export", help="write a model that transformers loads")
    for action in (inspect, verify, export):
        action.add_argument("folder", help="a checkpoint, or a run's output folder for its newest one")
    export.add_argument("target", nargs="?", help="where to write (OUT/export-<step>)")
    export.add_argument("--base", help="the base model, if it has moved")
    export.add_argument("--adapter", action="store_true", help="LoRA: write the adapter, not the merged model")
    export.add_argument("--skip_check", action="store_true", help="do not run the export, to check it or its rounding")
    export.add_argument("--export_dtype", choices=EXPORT_DTYPES, default="auto", help="as in training (auto)")
    export.add_argument("--trust_remote_code", action="store_true", help="run the model's own code")
    # The copyable file reads these words itself. With no prefix that occurs, none of them is taken for a flag here.
    summary = "convert a DeepSpeed checkpoint for another GPU count or ZeRO stage"
    actions.add_parser("reshard", help=summary, add_help=False, prefix_chars="\0").add_argument("words", nargs="*")


def _run_checkpoint(args: argparse.Namespace) -> int | None:
    """Inspect, verify, export or reshard a checkpoint."""
    if args.action == "reshard":
        from ..standalone import reshard

        return reshard.main(args.words)
    from ..checkpoint.store import open_checkpoint

    folder = Path(checked_path("A folder's name", args.folder))
    if args.action == "inspect":
        _inspect_checkpoint(folder)
    elif args.action == "verify":
        folder, manifest = open_checkpoint(folder, verified=True)
        logger.info("%s is whole: its %d files match their checksums.", folder, len(manifest.files))
    else:
        from ..export.from_checkpoint import export_checkpoint

        target = None if args.target is None else Path(path_to_write("The target", args.target))
        base = None if args.base is None else checked_path("--base", args.base)
        check = not args.skip_check
        with quiet_libraries():
            export_checkpoint(folder, target, base, args.adapter, args.trust_remote_code, check, args.export_dtype)
    return None


def _inspect_checkpoint(folder: Path) -> None:
    """Print a summary of a checkpoint: its step, losses, model, data, schedule, hardware and size."""
    from ..checkpoint.format import VERSION
    from ..checkpoint.run_state import RunState
    from ..checkpoint.store import open_checkpoint
    from ..schedule import Plan

    folder, manifest = open_checkpoint(folder, verified=False)
    plan, data, adapter = manifest.plan, manifest.identity.data, manifest.identity.adapter
    lines = {
        "Checkpoint": f"{folder}, format {VERSION}",
        "Step": "{} of {}, after {epoch} epochs and {examples_seen:,} examples".format(
            manifest.step, plan["total_steps"], **manifest.position
        ),
    }
    if state := RunState.read(folder):
        if losses := state.series("loss"):
            lines["Last loss"] = f"{losses[max(losses)]:.4f} at step {max(losses)}"
        if evaluations := state.evaluations():
            last, best = evaluations[-1], min(evaluations)
            lines["Evaluation"] = f"loss {last.loss:.4f} at step {last.step}; best {best.loss:.4f} at step {best.step}"
    lines["Model"] = f"{manifest.base.name} ({manifest.identity.model.settings['model_type']})"
    if adapter:
        lines["Adapter"] = ", ".join(f"{flag} {value}" for flag, value in adapter.flags.items())
    lines |= {
        "Trains": f"{sum(map(math.prod, manifest.shapes.values())):,} parameters; Adam's step is {manifest.adam_step}",
        "Data": f"{data.examples:,} {Plan(**plan).items}, {data.tokens:,} tokens, fingerprint {data.fingerprint}",
        "Plan": "global batch {global_batch}, seed {seed}, {lr_scheduler_type} from {learning_rate:g}".format(**plan),
        "Saved by": "{layout} in {precision}".format(**manifest.hardware),
    }
    if manifest.loss_scale:
        lines["Loss scale"] = f"{manifest.loss_scale['scale']:g}"
    lines["Size"] = f"{sum(file['bytes'] for file in manifest.files.values()):,} bytes in {len(manifest.files)} files"
    logger.info("\n".join(f"{label:<11} {text}" for label, text in lines.items()))


def _add_doctor_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Start it as you start training, with the same launcher and ranks. It downloads nothing."
    parser.add_argument("--output_dir", default=".", help="the folder to try, where runs will write (the current one)")
    parser.add_argument("--json", default="steadytune-doctor.json", help="where the report goes (%(default)s)")
    parser.add_argument("--only", nargs="+", choices=_DOCTOR_PARTS, default=_DOCTOR_PARTS, help="what to check (all)")
    parser.add_argument("--use_cpu", action="store_true", help="check the CPU even if there is a GPU")
    parser.add_argument("--timeout", type=int, default=120, help="seconds that a rank waits for the others (120)")


def _run_doctor(args: argparse.Namespace) -> None:
    """Check the arguments, then this machine, and write the report."""
    if args.timeout < 1:
        raise UserError("--timeout must be at least 1.")
    folder = Path(path_to_write("--output_dir", args.output_dir))
    report = Path(path_to_write("--json", args.json))
    from ..doctor import examine

    examine(args.only, folder, report, args.use_cpu, args.timeout)


COMMANDS = {
    "eval": ("measure and compare models on a file", _add_eval_arguments, _run_eval),
    "chat": ("talk to a trained model in the terminal", _add_chat_arguments, _run_chat),
    "checkpoint": ("inspect, verify, export or reshard a checkpoint", _add_checkpoint_arguments, _run_checkpoint),
    "doctor": ("check this machine, its libraries and each engine", _add_doctor_arguments, _run_doctor),
}
