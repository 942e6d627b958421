"""Writes a whole model, an adapter or the merge of the two into a draft, checks it there, and publishes it."""

import copy
import gc
import json
import logging
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..checkpoint.destination import Destination
from ..errors import RunError, one_line
from ..model.assets import ModelAssets
from ..model.loading.fingerprint import BaseModelRef
from ..model.loading.load import unused_tensors
from ..model.lora.adapter_weights import BASE_FLAGS
from ..model.lora.attach import adapter_tensors
from ..model.parameters import tied_names
from . import rounding
from .card import CARD, SERVING_A_MODEL, SERVING_IN_FLOAT32, RunFacts, card_text, serving_an_adapter
from .check import Checker, Draft
from .loader import Loader, stock_libraries_can_load
from .merge import AdaptedModel, rounded_weights
from .probe import Expected
from .rounding import Gain
from .weights import Shapes, Weights, write_adapter_config, write_adapter_weights, write_weights

logger = logging.getLogger(__name__)

Tensors = Mapping[str, torch.Tensor]

_ADVICE = "--export_dtype auto would keep it."
Notes = dict[str, str]  # What the card and a run's last lines say of an export, by label.


@dataclass(frozen=True)
class Exporter:
    assets: ModelAssets
    base: BaseModelRef
    facts: RunFacts
    checker: Checker
    dtype: torch.dtype | None = None  # --export_dtype, or None for the base's unless rounding to that costs too much.

    def write_model(
        self,
        folder: Destination,
        model: Any,
        shapes: Shapes,
        weights: Weights,
        fixed: Tensors,
        expected: Expected | None,
        trained_in: torch.dtype,
    ) -> Notes:
        """`weights` gives the trained parameters, and `fixed` the other tensors. `model` need hold no weights."""

        def write(draft: Path, dtype: torch.dtype) -> None:
            _in_dtype(self.assets, dtype).write(draft)
            write_weights(draft, model, dtype, shapes, weights, fixed, self.base.tensor_names or {})

        rounds = rounding.rounds(self.dtype or self.assets.config.dtype, trained_in)
        gain = self.checker.gain_of_model(expected, shapes, weights) if expected and rounds else None
        return self._publish_model(folder, write, expected, gain)

    def write_merged(self, folder: Destination, adapter: Any, weights: Tensors) -> Notes:
        """`adapter` is peft's configuration, and `weights` are the adapter's parameters."""

        def write(draft: Path, dtype: torch.dtype) -> None:
            try:
                self._write_merged_files(draft, dtype, adapter, weights)
            except (ValueError, RuntimeError) as error:
                raise RunError(f"peft cannot merge this adapter: {one_line(error)}") from None

        expected, gain = self.checker.of_adapter(adapter, weights)
        rounds = rounding.rounds(self.dtype or self.assets.config.dtype, torch.float32)
        return self._publish_model(folder, write, expected, gain if rounds else None)

    def write_adapter(
        self, folder: Destination, model: Any, weights: Tensors, expected: Expected | None, merged: bool = False
    ) -> Notes:
        """`model` is a peft model, and `weights` are the adapter's parameters. `merged` says that a merge follows."""
        base, config, settings = self.base, self.assets.config, copy.copy(model.active_peft_config)
        settings.inference_mode, settings.base_model_name_or_path, settings.revision = True, base.name, base.revision
        if base.altered or not stock_libraries_can_load(base.name, base.cache_dir, base.revision, base.quantized):
            self._write_base(folder.inside("base"))
            settings.base_model_name_or_path, settings.revision = str((folder.path / "base").resolve()), None
            base = replace(base, altered=True)
        base_flags = {"q_lora": base.quantized, "quantize_moe_experts": base.quantized_experts}
        dtype = rounding.adapter_dtype(self.dtype, merged)
        loader, notes = Loader.for_adapter(config, base), {}
        with folder.publishing() as draft:
            self.assets.write_for_adapter(draft)
            write_adapter_config(draft, settings, config)
            write_adapter_weights(draft, adapter_tensors(model, weights), dtype, {BASE_FLAGS: json.dumps(base_flags)})
            lost = self.checker.check_adapter(Draft(draft, folder.path, loader, dtype), expected, settings, weights)
            if lost > rounding.MOST_LOST and dtype != torch.float32:
                notes["Precision"] = f"{_cost(dtype, lost)} {_ADVICE}"
            elif lost > rounding.MOST_LOST:
                loader = loader.with_arguments(dtype="torch.float32")
                notes["Precision"] = (
                    f"Load the adapter's base in float32, as its card does. {_cost(config.dtype, lost)}"
                )
            adds_tokens = config.get_text_config().vocab_size > base.vocabulary
            notes["Serving"] = serving_an_adapter(settings, base, adds_tokens, merged)
            self._write_card(draft, folder, base, loader, notes)
        return notes

    def _write_base(self, folder: Destination) -> None:
        model = self.base.load(self.assets.config)
        with folder.publishing() as draft:
            self.assets.write(draft)
            dtype, names = self.assets.config.dtype, model.stored_layout.names
            write_weights(draft, model, dtype, _shapes(model), model.get_parameter, _fixed(model), names)

    def _write_merged_files(self, draft: Path, dtype: torch.dtype, adapter: Any, weights: Tensors) -> None:
        gc.collect()  # peft's wrappers hold a base in cycles, so one that was loaded for a check may still be there.
        assets, model = _in_dtype(self.assets, dtype), self.base.load(self.assets.config)
        # Taken first, since the adapter renames the model's parts.
        shapes, fixed, tied, names = _shapes(model), _fixed(model), tied_names(model), model.stored_layout.names
        merged = AdaptedModel(model, adapter, weights, rounded_weights(model, self.base, self.checker.device)).merged
        if not all(torch.equal(merged(name).float(), merged(owner).float()) for name, owner in tied.items()):
            logger.info("The adapter makes the head differ from the embedding, so the merged model has them untied.")
            assets = assets.untied()
            shapes |= {name: shapes[owner] for name, owner in tied.items()}
            names = {stored: name for stored, name in names.items() if name not in tied.values()}
        assets.write(draft)
        write_weights(draft, model, dtype, shapes, merged, fixed, names)

    def _publish_model(
        self,
        folder: Destination,
        write: Callable[[Path, torch.dtype], None],
        expected: Expected | None,
        gain: Gain | None,
    ) -> Notes:
        """Write a whole model in --export_dtype, or else in the base's dtype, or in fp32 if that loses too much.

        `gain` is None where the first of these rounds nothing that the run computed with.
        """
        dtype, notes = self.dtype or self.assets.config.dtype, {}
        loader = Loader.for_model(self.assets.config, self.base.trust_remote_code)
        with folder.publishing() as draft:
            write(draft, dtype)
            lost = self.checker.check_model(Draft(draft, folder.path, loader, dtype), expected, gain, bool(self.dtype))
            if lost > rounding.MOST_LOST and self.dtype:
                notes["Precision"] = f"{_cost(dtype, lost)} {_ADVICE}"
            elif lost > rounding.MOST_LOST:
                notes["Precision"] = f"The whole model is in float32. {_cost(dtype, lost)} {SERVING_IN_FLOAT32}"
                dtype = torch.float32
                shutil.rmtree(draft)
                draft.mkdir()
                write(draft, dtype)
                self.checker.check_model(Draft(draft, folder.path, loader, dtype), expected)
            notes["Serving"] = SERVING_A_MODEL
            weights = f"The weights are {torch.finfo(dtype).bits}-bit, and not quantized."
            self._write_card(draft, folder, self.base, loader, {"Weights": weights} | notes)
        return notes

    def _write_card(self, draft: Path, folder: Destination, base: BaseModelRef, loader: Loader, notes: Notes) -> None:
        if not folder.is_foreign(CARD):
            facts = replace(self.facts, name=self.facts.name or folder.path.resolve().name)
            (draft / CARD).write_text(card_text(facts, self.assets, base, loader, notes.values()), encoding="utf-8")


def _cost(dtype: torch.dtype, lost: float) -> str:
    return f"Rounding to {str(dtype).removeprefix('torch.')} loses about {lost:.0%} of what the run gained."


def _in_dtype(assets: ModelAssets, dtype: torch.dtype) -> ModelAssets:
    if dtype == assets.config.dtype:
        return assets
    config = copy.deepcopy(assets.config)
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part is not None:  # transformers gives each part of a wrapper the dtype that the part states.
            part.dtype = dtype
    return replace(assets, config=config)


def _shapes(model: Any) -> dict[str, tuple[int, ...]]:
    return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}


def _fixed(model: Any) -> dict[str, torch.Tensor]:
    """The tensors of a freshly loaded base that are no parameters."""
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    buffers = {name: value for name, value in model.state_dict().items() if name not in parameters}
    return buffers | unused_tensors(model)
