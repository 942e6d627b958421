"""The export of a checkpoint, in one CPU process."""

import copy
import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import PretrainedConfig

from ..checkpoint import store
from ..checkpoint.destination import Destination
from ..checkpoint.files import holds_model
from ..checkpoint.format import SavedState
from ..checkpoint.run_state import RunState
from ..checkpoint.store import open_checkpoint
from ..checkpoint.upgrade import upgrade_model_config
from ..errors import UserError
from ..file_names import CONSTANTS
from ..model.assets import ModelAssets, lacks_base_files
from ..model.assets.base_files import Sources
from ..model.families.wrappers import auto_class
from ..model.loading.fetch import stored_tensors
from ..model.loading.fingerprint import BaseModelRef
from ..model.loading.load import StoredLayout, stored_layout
from ..model.parameters import DTYPES
from ..schedule import Plan
from .card import RunFacts
from .check import Checker
from .check_batch import CheckBatch, ModelRunner
from .exporter import Exporter, Notes
from .weights import AdaptedModel, ModelTensors, Tensors, export_dtype

logger = logging.getLogger(__name__)


def export_checkpoint(
    path: Path,
    target: Path | None,
    base_name: str | None,
    adapter_only: bool,
    trust_remote_code: bool,
    check: bool = True,
    dtype: str = "auto",
) -> None:
    """Write the checkpoint at `path` to `target` as a whole model, or with `adapter_only` as a peft adapter."""
    folder, manifest = open_checkpoint(path, verified=True)
    target = target or folder.resolve().parent / f"export-{manifest.step}"
    if holds_model(target) or store.is_ours(target):
        raise UserError(f"{target} already holds a model or a checkpoint. Name another folder.")
    is_lora = bool(manifest.identity.adapter)
    if adapter_only and not is_lora:
        raise UserError(f"--adapter is for LoRA checkpoints, and {folder} holds a whole model.")
    if base_name and not (is_lora or lacks_base_files(folder)):
        raise UserError(f"--base is for LoRA checkpoints, and {folder} holds a whole model.")

    base = replace(manifest.base, trust_remote_code=trust_remote_code)
    if base_name:
        moved = Path(base_name)
        base = replace(base, name=str(moved.resolve()) if moved.exists() else base_name, revision=None)
    run = RunState.read(folder) or RunState(Plan(**manifest.plan), manifest.identity, step=manifest.step)
    sources = Sources(base.name, revision=base.revision, cache_dir=base.cache_dir)
    assets = ModelAssets.read(folder, trust_remote_code, sources, run.plain_text)
    upgrade_model_config(assets.config.get_text_config(), base, run.label_flags)
    checker = Checker(assets, base, CheckBatch.of(assets) if check else None)
    if run.first_probe_loss is not None or run.initial_weights:  # What it gained itself shows only on its rows.
        checker.gain_limit = 0
    exporter = Exporter(assets, base, RunFacts.of_checkpoint(run), checker, export_dtype(dtype))
    state = SavedState(folder, manifest)
    constants = load_file(folder / CONSTANTS) if CONSTANTS in manifest.files else {}
    if is_lora:
        weights = {name: state.weight(name) for name in state.shapes} | constants
        notes = _export_lora(exporter, folder, Destination(target), weights, adapter_only)
    else:
        trained_in = DTYPES.get(manifest.hardware.get("precision", ""), torch.float32)
        notes = _export_whole(exporter, Destination(target), state, constants, trained_in)
    if adapter_only:  # It has the hashes by which a later command knows the adapter's base.
        with Destination(target).publishing(advice="") as staging:
            run.write(staging)
    logger.info("Wrote %s from %s.", target, folder)
    if check:
        logger.info("\n".join(f"{label:<11} {text}" for label, text in notes.items()))


def _export_whole(
    exporter: Exporter, target: Destination, state: SavedState, constants: Tensors, trained_in: torch.dtype
) -> Notes:
    """Export the checkpoint of a full fine-tune, checked against its weights in the dtype that they trained in."""

    def read_weight(name: str) -> torch.Tensor:
        return state.weight(name).to(trained_in)

    config = copy.deepcopy(exporter.assets.config)
    # Unlike the meta device, this keeps the buffers that no file holds, such as RoPE's frequencies.
    with init_empty_weights(include_buffers=False):
        model = auto_class(config).from_config(config, trust_remote_code=exporter.base.trust_remote_code)
    model.tie_weights()  # Each parameter was replaced as it was set, the tied ones too.
    reference = None
    if batch := exporter.checker.batch:
        model.load_state_dict(constants, strict=False, assign=True)
        overrides = {model.get_parameter(name): partial(read_weight, name) for name in state.shapes}
        reference = exporter.checker.compute_reference(ModelRunner(model, batch, overrides=overrides))
        if reference and trained_in != torch.float32:  # The export is of the optimizer's own weights, which are finer.
            reference = replace(reference, exact=False)
    names = exporter.base.tensor_names
    if names is None:
        layout = _layout_of_base(model, exporter.base)
        names = layout.names
        constants = {**layout.unused_for(config.get_text_config().vocab_size), **constants}
    tensors = ModelTensors(model, state.shapes, state.weight, constants, names)
    return exporter.write_model(target, tensors, reference, trained_in)


def _layout_of_base(model: Any, base: BaseModelRef) -> StoredLayout:
    """Read the base's tensor names and unused tensors, for a checkpoint without them. Empty if the base is gone."""
    with suppress(OSError, ValueError, SafetensorError):
        place = {"cache_dir": base.cache_dir, "revision": base.revision, "local_files_only": True}
        if PretrainedConfig.get_config_dict(base.name, **place)[0].get("model_type") == model.config.model_type:
            stored = stored_tensors(base.name, base.cache_dir, base.revision, download=False)
            return replace(stored_layout(model, stored), vocabulary=base.vocabulary)
    return StoredLayout()


def _export_lora(exporter: Exporter, folder: Path, target: Destination, weights: Tensors, adapter_only: bool) -> Notes:
    """Export a LoRA checkpoint merged into its base, or with `adapter_only` as the adapter."""
    from peft import LoraConfig

    lora_config = LoraConfig.from_pretrained(str(folder))
    if not adapter_only:
        return exporter.write_merged(target, lora_config, weights)
    reference, _ = exporter.checker.adapter_reference(lora_config, weights)
    adapted = AdaptedModel(exporter.base.load(exporter.assets.config), lora_config, weights, overrides={})
    return exporter.write_adapter(target, adapted.peft_model, weights, reference)
