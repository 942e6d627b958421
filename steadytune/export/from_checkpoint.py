"""The export of a checkpoint, in one CPU process."""

import logging
from dataclasses import replace
from pathlib import Path

from safetensors.torch import load_file

from ..checkpoint import store
from ..checkpoint.destination import Destination
from ..checkpoint.manifest import CONSTANTS
from ..checkpoint.slices import SavedState
from ..checkpoint.store import open_checkpoint
from ..errors import UserError
from ..model.architecture import skeleton
from ..model.assets import ModelAssets
from ..model.base_model import BaseModelRef
from . import weights as writers

logger = logging.getLogger(__name__)


def export_checkpoint(
    path: Path, target: Path | None, base_name: str | None, adapter_only: bool, trust_remote_code: bool
) -> None:
    folder, manifest = open_checkpoint(path, verified=True)
    target = target or folder.resolve().parent / f"export-{manifest.step}"
    if store.holds_model(target) or store.is_ours(target):
        raise UserError(f"{target} already holds a model or a checkpoint. Name another folder.")
    if (base_name or adapter_only) and not manifest.identity["adapter"]:
        raise UserError(f"--base and --adapter are for LoRA checkpoints, and {folder} holds a whole model.")
    state = SavedState(folder, manifest)
    assets = ModelAssets.read(folder, trust_remote_code)
    if manifest.identity["adapter"]:
        base = BaseModelRef(**manifest.base)
        base = replace(base, name=base_name or base.name, trust_remote_code=trust_remote_code)
        _export_lora(folder, Destination(target), assets, base, state, adapter_only)
    else:
        constants = load_file(folder / CONSTANTS) if CONSTANTS in manifest.files else {}
        model = skeleton(assets.config, trust_remote_code)
        assets = replace(assets, code=(model,) if model._auto_class else ())
        writers.write_model(Destination(target), assets, model, state.shapes, state.weight, constants)
    logger.info("Wrote %s from %s.", target, folder)


def _export_lora(
    folder: Path, target: Destination, assets: ModelAssets, base: BaseModelRef, state: SavedState, adapter_only: bool
) -> None:
    from peft import LoraConfig, get_peft_model

    adapter = LoraConfig.from_pretrained(str(folder))
    weights = {name: state.weight(name) for name in state.shapes}
    if adapter_only:
        writers.write_adapter(target, assets, base, get_peft_model(base.load(assets.config), adapter), weights)
    else:
        writers.write_merged(target, assets, base, adapter, weights)
