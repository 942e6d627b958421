"""The export of a checkpoint, in one CPU process."""

import copy
import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

from accelerate import init_empty_weights
from safetensors.torch import load_file

from ..checkpoint import store
from ..checkpoint.destination import Destination
from ..checkpoint.manifest import CONSTANTS
from ..checkpoint.model_files import holds_model
from ..checkpoint.slices import SavedState
from ..checkpoint.store import open_checkpoint
from ..errors import UserError
from ..model.assets import ModelAssets, lacks_base_files
from ..model.base_model import BaseModelRef
from ..model.wrappers import auto_class
from .card import RunFacts
from .check import expected_of
from .exporter import Exporter, Tensors, sources_of

logger = logging.getLogger(__name__)


def export_checkpoint(
    path: Path,
    target: Path | None,
    base_name: str | None,
    adapter_only: bool,
    trust_remote_code: bool,
    check: bool = True,
) -> None:
    folder, manifest = open_checkpoint(path, verified=True)
    target = target or folder.resolve().parent / f"export-{manifest.step}"
    if holds_model(target) or store.is_ours(target):
        raise UserError(f"{target} already holds a model or a checkpoint. Name another folder.")
    is_lora = bool(manifest.identity["adapter"])
    if adapter_only and not is_lora:
        raise UserError(f"--adapter is for LoRA checkpoints, and {folder} holds a whole model.")
    if base_name and not (is_lora or lacks_base_files(folder)):
        raise UserError(f"--base is for LoRA checkpoints, and {folder} holds a whole model.")

    base = replace(BaseModelRef(**manifest.base), trust_remote_code=trust_remote_code)
    if base_name:
        moved = Path(base_name).expanduser()
        base = replace(base, name=str(moved.resolve()) if moved.exists() else base_name, revision=None)
    facts = RunFacts.of_checkpoint(folder, manifest)
    assets = ModelAssets.read(folder, trust_remote_code, sources_of(base), facts.plain_text)
    exporter = Exporter(assets, base, facts, expected=None)
    state = SavedState(folder, manifest)
    constants = load_file(folder / CONSTANTS) if CONSTANTS in manifest.files else {}
    if is_lora:
        weights = {name: state.weight(name) for name in state.shapes} | constants
        _export_lora(exporter, folder, Destination(target), weights, adapter_only, check)
    else:
        _export_whole(exporter, Destination(target), state, constants, check)
    logger.info("Wrote %s from %s.", target, folder)


def _export_whole(exporter: Exporter, target: Destination, state: SavedState, constants: Tensors, check: bool) -> None:
    config = copy.deepcopy(exporter.assets.config)
    # Unlike the meta device, this keeps the buffers that no file holds, such as RoPE's frequencies.
    with init_empty_weights(include_buffers=False):
        model = auto_class(config).from_config(config, trust_remote_code=exporter.base.trust_remote_code)
    model.tie_weights()  # Each parameter was replaced as it was set, the tied ones too.
    if check:
        model.load_state_dict(constants, strict=False, assign=True)
        values = {model.get_parameter(name): partial(state.weight, name) for name in state.shapes}
        exporter = replace(exporter, expected=expected_of(model, values, exporter.assets))
    exporter.write_model(target, model, state.shapes, state.weight, constants)


def _export_lora(
    exporter: Exporter, folder: Path, target: Destination, weights: Tensors, adapter_only: bool, check: bool
) -> None:
    from peft import LoraConfig

    adapter = LoraConfig.from_pretrained(str(folder))
    adapted = exporter.adapted(exporter.base.load(exporter.assets.config), adapter, weights)
    if check:
        exporter = replace(exporter, expected=expected_of(adapted.peft_model, adapted.rounded, exporter.assets))
    if adapter_only:
        exporter.write_adapter(target, adapted.peft_model, weights)
    else:
        del adapted  # The merge loads the base anew.
        exporter.write_merged(target, adapter, weights)
