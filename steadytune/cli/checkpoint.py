"""`steadytune checkpoint inspect|verify|export`, in one CPU process."""

import logging
import math
from pathlib import Path

from ..checkpoint.manifest import VERSION
from ..checkpoint.run_state import read_state
from ..checkpoint.store import open_checkpoint

logger = logging.getLogger(__name__)


def inspect(path: Path) -> None:
    folder, manifest = open_checkpoint(path, verified=False)
    plan, data, adapter = manifest.plan, manifest.identity["data"], manifest.identity["adapter"]
    losses = [entry for entry in read_state(folder).get("log_history", []) if "loss" in entry]
    lines = {
        "Checkpoint": f"{folder}, format {VERSION}",
        "Step": "{} of {}, after {epoch} epochs and {examples_seen:,} examples".format(
            manifest.step, plan["total_steps"], **manifest.position
        ),
        "Last loss": losses and f"{losses[-1]['loss']:.4f} at step {losses[-1]['step']}",
        "Model": f"{manifest.base['name']} ({manifest.identity['model']['settings']['model_type']})",
        "Adapter": adapter and ", ".join(f"{flag} {value}" for flag, value in adapter["flags"].items()),
        "Trains": f"{sum(map(math.prod, manifest.shapes.values())):,} parameters; Adam's step is {manifest.adam_step}",
        "Data": f"{data['examples']:,} examples, {data['tokens']:,} tokens, fingerprint {data['fingerprint']}",
        "Plan": "global batch {global_batch}, seed {seed}, {lr_scheduler_type} from {learning_rate:g}".format(**plan),
        "Saved by": "{layout} in {precision}".format(**manifest.hardware),
        "Loss scale": manifest.loss_scale and f"{manifest.loss_scale['scale']:g}",
        "Size": f"{sum(file['bytes'] for file in manifest.files.values()):,} bytes in {len(manifest.files)} files",
    }
    logger.info("\n".join(f"{label:<11} {text}" for label, text in lines.items() if text))


def verify(path: Path) -> None:
    folder, manifest = open_checkpoint(path, verified=True)
    logger.info("%s is whole: its %d files match their checksums.", folder, len(manifest.files))
