"""`steadytune checkpoint inspect|verify|export`, in one CPU process."""

import logging
import math
from dataclasses import replace
from pathlib import Path

from safetensors.torch import load_file

from ..errors import UserError
from ..model.architecture import skeleton
from ..model.card import Card
from ..model.prepare import Base
from ..report.console import quiet_libraries
from ..report.history import read_state
from ..world import World
from . import export as writers
from . import store
from .manifest import VERSION, Damaged, Manifest, find_damage, read_manifest
from .save import CONSTANTS
from .slices import SavedState

logger = logging.getLogger(__name__)


def _open(path: Path, verified: bool) -> tuple[Path, Manifest]:
    folder = store.locate(path)
    if not store.is_ours(folder):
        raise UserError(
            f"{folder} is another trainer's checkpoint. Train with --resume_from_checkpoint {folder} to import it."
        )
    try:
        if verified and (problem := find_damage(folder, World())):
            raise Damaged(problem)
        return folder, read_manifest(folder)
    except Damaged as damage:
        raise UserError(f"{folder} is damaged: {damage}.") from None


def inspect(path: Path) -> None:
    folder, manifest = _open(path, verified=False)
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
    folder, manifest = _open(path, verified=True)
    logger.info("%s is whole: its %d files match their checksums.", folder, len(manifest.files))


def export(path: Path, target: Path | None, base_name: str | None, adapter_only: bool, trust_remote_code: bool) -> None:
    folder, manifest = _open(path, verified=True)
    target = target or folder.resolve().parent / f"export-{manifest.step}"
    if writers.holds_model(target) or store.is_ours(target):
        raise UserError(f"{target} already holds a model or a checkpoint. Name another folder.")
    if (base_name or adapter_only) and not manifest.identity["adapter"]:
        raise UserError(f"--base and --adapter are for LoRA checkpoints, and {folder} holds a whole model.")
    state = SavedState(folder, manifest)
    with quiet_libraries():
        card = Card.read(folder, trust_remote_code)
        if manifest.identity["adapter"]:
            base = Base(**manifest.base)
            base = replace(base, name=base_name or base.name, trust_remote_code=trust_remote_code)
            _export_lora(folder, target, card, base, state, adapter_only)
        else:
            constants = load_file(folder / CONSTANTS) if CONSTANTS in manifest.files else {}
            model = skeleton(card.config, trust_remote_code)
            card = replace(card, code=(model,) if model._auto_class else ())
            writers.write_model(target, card, model, state.shapes, state.weight, constants)
    logger.info("Wrote %s from %s.", target, folder)


def _export_lora(folder: Path, target: Path, card: Card, base: Base, state: SavedState, adapter_only: bool) -> None:
    from peft import LoraConfig, get_peft_model

    adapter = LoraConfig.from_pretrained(str(folder))
    weights = {name: state.weight(name) for name in state.shapes}
    if adapter_only:
        writers.write_adapter(target, card, base, get_peft_model(base.load(card.config), adapter), weights)
    else:
        writers.write_merged(target, card, base, adapter, weights)
