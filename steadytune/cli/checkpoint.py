"""`steadytune checkpoint inspect|verify|export|reshard`, each in one CPU process."""

import argparse
import logging
import math
from pathlib import Path

from ..config.declaration import checked_path, path_to_write
from ..config.run import EXPORT_DTYPES
from ..report.console import quiet_libraries

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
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


def run(args: argparse.Namespace) -> int | None:
    """Inspect, verify, export or reshard a checkpoint."""
    if args.action == "reshard":
        from ..standalone import reshard

        return reshard.main(args.words)
    from ..checkpoint.store import open_checkpoint

    folder = Path(checked_path("A folder's name", args.folder))
    if args.action == "inspect":
        _inspect(folder)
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


def _inspect(folder: Path) -> None:
    """Print a summary of a checkpoint: its step, losses, model, data, schedule, hardware and size."""
    from ..checkpoint.manifest import VERSION
    from ..checkpoint.run_state import RunState
    from ..checkpoint.store import open_checkpoint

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
        "Data": f"{data.examples:,} examples, {data.tokens:,} tokens, fingerprint {data.fingerprint}",
        "Plan": "global batch {global_batch}, seed {seed}, {lr_scheduler_type} from {learning_rate:g}".format(**plan),
        "Saved by": "{layout} in {precision}".format(**manifest.hardware),
    }
    if manifest.loss_scale:
        lines["Loss scale"] = f"{manifest.loss_scale['scale']:g}"
    lines["Size"] = f"{sum(file['bytes'] for file in manifest.files.values()):,} bytes in {len(manifest.files)} files"
    logger.info("\n".join(f"{label:<11} {text}" for label, text in lines.items()))
