"""Writes a whole model, an adapter or their merge to a staging folder, checks it there, and publishes it."""

import copy
import gc
import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..checkpoint.destination import Destination
from ..errors import RunError, one_line
from ..model.assets import ModelAssets
from ..model.loading import load
from ..model.loading.fingerprint import BaseModelRef
from ..model.loading.quantized import stock_libraries_can_load
from ..model.parameters import tied_names
from .card import CARD, SERVING_A_MODEL, SERVING_IN_FLOAT32, Loader, RunFacts, adapter_serving_advice, card_text
from .check import MAX_SHARE_LOST, Checker, Gain, StagedExport
from .check_batch import Reference
from .weights import (
    AdaptedModel,
    ModelTensors,
    Tensors,
    adapter_dtype,
    loses_precision,
    qlora_overrides,
    write_adapter_config,
    write_adapter_weights,
    write_weights,
)

logger = logging.getLogger(__name__)

_ADVICE = "--export_dtype auto would keep it."
Notes = dict[str, str]  # What the card and a run's last lines say of an export, by label.
_Write = Callable[[Path, torch.dtype], None]  # Writes a whole model's files to a folder, in a dtype.


@dataclass(frozen=True)
class Exporter:
    assets: ModelAssets
    base: BaseModelRef
    facts: RunFacts
    checker: Checker
    dtype: torch.dtype | None = None  # --export_dtype, or None for the base's unless rounding to that costs too much.

    def write_model(
        self, folder: Destination, tensors: ModelTensors, reference: Reference | None, trained_in: torch.dtype
    ) -> Notes:
        """Export a whole model that computed with its weights in `trained_in`."""

        def write_files(staging: Path, dtype: torch.dtype) -> None:
            self.assets.with_dtype(dtype).write(staging)
            write_weights(staging, tensors, dtype)

        is_rounded = loses_precision(self.dtype or self.assets.config.dtype, trained_in)
        gain = self.checker.measure_gain(reference, tensors) if reference and is_rounded else None
        return self._publish_model(folder, write_files, reference, gain)

    def write_merged(self, folder: Destination, lora_config: Any, weights: Tensors) -> Notes:
        """Export the base with the adapter's `weights` merged in, as a whole model."""

        def write_files(staging: Path, dtype: torch.dtype) -> None:
            try:
                self._write_merged_files(staging, dtype, lora_config, weights)
            except (ValueError, RuntimeError) as error:
                raise RunError(f"peft cannot merge this adapter: {one_line(error)}") from None

        reference, gain = self.checker.adapter_reference(lora_config, weights)
        is_rounded = loses_precision(self.dtype or self.assets.config.dtype, torch.float32)
        return self._publish_model(folder, write_files, reference, gain if is_rounded else None)

    def write_adapter(
        self, folder: Destination, model: Any, weights: Tensors, reference: Reference | None, merged: bool = False
    ) -> Notes:
        """Export the adapter of `model`, a peft model, with these `weights`. `merged` says that a merge follows."""
        base, config = self.base, self.assets.config
        lora_config = copy.copy(model.active_peft_config)
        lora_config.inference_mode = True
        lora_config.base_model_name_or_path, lora_config.revision = base.name, base.revision
        if base.altered or not stock_libraries_can_load(base.name, base.cache_dir, base.revision, base.quantized):
            self._write_base(folder.inside("base"))
            lora_config.base_model_name_or_path, lora_config.revision = str((folder.path / "base").resolve()), None
            base = replace(base, altered=True)
        dtype = adapter_dtype(self.dtype, merged)
        loader, notes = Loader.for_adapter(config, base), {}
        with folder.publishing() as staging:
            self.assets.write_for_adapter(staging)
            write_adapter_config(staging, lora_config, config)
            write_adapter_weights(staging, model, weights, dtype, base)
            staged = StagedExport(staging, folder.path, loader, dtype)
            lost = self.checker.check_adapter(staged, reference, lora_config, weights)
            if lost > MAX_SHARE_LOST and dtype != torch.float32:
                notes["Precision"] = f"{_loss_note(dtype, lost)} {_ADVICE}"
            elif lost > MAX_SHARE_LOST:
                loader = loader.with_arguments(dtype="torch.float32")
                advice = "Load the adapter's base in float32, as its card does."
                notes["Precision"] = f"{advice} {_loss_note(config.dtype, lost)}"
            adds_tokens = config.get_text_config().vocab_size > base.vocabulary
            notes["Serving"] = adapter_serving_advice(lora_config, base, adds_tokens, merged)
            self._write_card(staging, folder, base, loader, notes)
        return notes

    def _write_base(self, folder: Destination) -> None:
        """Write the base as training loaded it, for an adapter whose base stock transformers would build otherwise."""
        tensors = _tensors_of_base(self.base.load(self.assets.config))
        with folder.publishing() as staging:
            self.assets.write(staging)
            write_weights(staging, tensors, self.assets.config.dtype)

    def _write_merged_files(self, staging: Path, dtype: torch.dtype, lora_config: Any, weights: Tensors) -> None:
        """Load the base, and write its files to `staging` with the adapter merged in, untying the head if need be."""
        gc.collect()  # peft's wrappers hold a base in cycles, so one that was loaded for a check may still be there.
        assets, model = self.assets.with_dtype(dtype), self.base.load(self.assets.config)
        tensors, tied = _tensors_of_base(model), tied_names(model)  # Before the adapter renames the model's parts.
        overrides = qlora_overrides(model, self.base, self.checker.device)
        merged = AdaptedModel(model, lora_config, weights, overrides).merged
        if not all(torch.equal(merged(name).float(), merged(owner).float()) for name, owner in tied.items()):
            logger.info("The adapter makes the head differ from the embedding, so the merged model has them untied.")
            assets = assets.untied()
            shapes = {**tensors.shapes, **{name: tensors.shapes[owner] for name, owner in tied.items()}}
            names = {stored: name for stored, name in tensors.stored_names.items() if name not in tied.values()}
            tensors = tensors._replace(shapes=shapes, stored_names=names)
        assets.write(staging)
        write_weights(staging, tensors._replace(weights=merged), dtype)

    def _publish_model(
        self, folder: Destination, write: _Write, reference: Reference | None, gain: Gain | None
    ) -> Notes:
        """Write, check and publish a whole model: in --export_dtype, or the base's dtype, or fp32 if that is lossy.

        `gain` is None where the first of these rounds nothing that the run computed with.
        """
        dtype, notes = self.dtype or self.assets.config.dtype, {}
        loader = Loader.for_model(self.assets.config, self.base.trust_remote_code)
        with folder.publishing() as staging:
            write(staging, dtype)
            staged = StagedExport(staging, folder.path, loader, dtype)
            lost = self.checker.check_model(staged, reference, gain, dtype_is_final=bool(self.dtype))
            if lost > MAX_SHARE_LOST and self.dtype:
                notes["Precision"] = f"{_loss_note(dtype, lost)} {_ADVICE}"
            elif lost > MAX_SHARE_LOST:
                notes["Precision"] = f"The whole model is in float32. {_loss_note(dtype, lost)} {SERVING_IN_FLOAT32}"
                dtype = torch.float32
                shutil.rmtree(staging)
                staging.mkdir()
                write(staging, dtype)
                self.checker.check_model(staged._replace(dtype=dtype), reference)
            notes["Serving"] = SERVING_A_MODEL
            weights = f"The weights are {torch.finfo(dtype).bits}-bit, and not quantized."
            self._write_card(staging, folder, self.base, loader, {"Weights": weights} | notes)
        return notes

    def _write_card(self, staging: Path, folder: Destination, base: BaseModelRef, loader: Loader, notes: Notes) -> None:
        """Write the model card, unless the folder has a README.md that this run did not write."""
        if not folder.is_foreign(CARD):
            facts = replace(self.facts, name=self.facts.name or folder.path.resolve().name)
            (staging / CARD).write_text(card_text(facts, self.assets, base, loader, notes.values()), encoding="utf-8")


def _loss_note(dtype: torch.dtype, lost: float) -> str:
    """Return the sentence that says what share of the run's gain rounding to `dtype` loses."""
    return f"Rounding to {str(dtype).removeprefix('torch.')} loses about {lost:.0%} of what the run gained."


def _tensors_of_base(model: Any) -> ModelTensors:
    """Return all tensors of a freshly loaded base. Its constants are the saved buffers and the unused tensors."""
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    constants = {name: value for name, value in load.constants(model).items() if name not in parameters}
    return ModelTensors(model, shapes, model.get_parameter, constants, model.stored_layout.names)
