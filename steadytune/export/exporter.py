"""Writes a whole model, an adapter or the merge of the two into a draft, checks it there, and publishes it."""

import copy
import gc
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..checkpoint import files
from ..checkpoint.destination import Destination
from ..errors import RunError, UserError, one_line
from ..model.assets import ModelAssets, Sources
from ..model.base_model import BaseModelRef
from ..model.lora import adapter_tensors
from ..model.wrappers import auto_class
from .card import CARD, RunFacts, card_text
from .check import Expected, Values, check_logits, check_tokenizer, warn_unchecked
from .merge import AdaptedModel, rounded_weights
from .weights import Shapes, Weights, skipped_tensors, write_adapter_weights, write_weights

logger = logging.getLogger(__name__)

Tensors = Mapping[str, torch.Tensor]

# Written even at their defaults, for the servers that read adapter_config.json without peft.
_BASIC_ADAPTER_SETTINGS = """peft_type task_type base_model_name_or_path inference_mode r lora_alpha lora_dropout
    target_modules modules_to_save bias fan_in_fan_out""".split()  # noqa: SIM905


def sources_of(base: BaseModelRef) -> Sources:
    return Sources(base.name, revision=base.revision, cache_dir=base.cache_dir)


@dataclass(frozen=True)
class Exporter:
    assets: ModelAssets
    base: BaseModelRef
    facts: RunFacts
    expected: Expected | None  # None skips the check.
    device: torch.device = torch.device("cpu")  # Rounds a base to 4 bits. All else runs on the CPU.  # noqa: RUF009

    def write_model(self, folder: Destination, model: Any, shapes: Shapes, weights: Weights, fixed: Tensors) -> None:
        """`weights` gives the trained parameters, and `fixed` the other tensors. `model` need hold no weights."""
        with folder.publishing() as draft:
            self._write_files(draft, self.assets, model, shapes, weights, fixed)
            self._check_model(draft, folder)
            self._write_card(draft, folder, adapter=False)

    def write_merged(self, folder: Destination, adapter: Any, weights: Tensors) -> None:
        """`adapter` is peft's configuration, and `weights` are the adapter's parameters."""
        gc.collect()  # peft's wrappers hold a base in cycles, so one that was loaded for a check may still be there.
        with folder.publishing() as draft:
            try:
                self._write_merged_files(draft, adapter, weights)
            except (ValueError, RuntimeError) as error:
                raise RunError(f"peft cannot merge this adapter: {one_line(error)}") from None
            gc.collect()  # The merge's base goes before the check loads the export.
            self._check_model(draft, folder)
            self._write_card(draft, folder, adapter=False)

    def write_adapter(self, folder: Destination, model: Any, weights: Tensors) -> None:
        """`model` is a peft model, and `weights` are the adapter's parameters."""
        settings = copy.copy(model.active_peft_config)
        settings.inference_mode, settings.base_model_name_or_path = True, self.base.name
        settings.revision = self.base.revision
        if self.base.altered:  # Stock transformers would build another model from the original, or none.
            self._write_base(folder.inside("base"))
            settings.base_model_name_or_path, settings.revision = str((folder.path / "base").resolve()), None
        with folder.publishing() as draft:
            self.assets.write_for_adapter(draft)
            _write_adapter_settings(draft, settings)
            write_adapter_weights(draft, adapter_tensors(model, weights))
            self._check_adapter(draft, folder)
            self._write_card(draft, folder, adapter=True)

    def adapted(self, model: Any, adapter: Any, weights: Tensors) -> AdaptedModel:
        """`model`, a freshly loaded base, with the adapter as it trained."""
        return AdaptedModel(model, adapter, weights, self._rounded(model))

    def _rounded(self, model: Any) -> Values:
        return rounded_weights(model, self.device) if self.base.quantized else {}

    def _write_files(
        self, draft: Path, assets: ModelAssets, model: Any, shapes: Shapes, weights: Weights, fixed: Tensors
    ) -> None:
        assets.write(draft)
        fixed = {**skipped_tensors(model, sources_of(self.base)), **fixed}
        write_weights(draft, model, assets.config.dtype, shapes, weights, fixed)

    def _write_base(self, folder: Destination) -> None:
        model = self.base.load(self.assets.config)
        with folder.publishing() as draft:
            self._write_files(draft, self.assets, model, _shapes(model), model.get_parameter, _buffers(model))

    def _write_merged_files(self, draft: Path, adapter: Any, weights: Tensors) -> None:
        assets, model = self.assets, self.base.load(self.assets.config)
        # Taken first, since the adapter renames the model's parts.
        shapes, buffers, tied = _shapes(model), _buffers(model), _tied_names(model)
        merged = self.adapted(model, adapter, weights).merged
        if not all(torch.equal(merged(name).float(), merged(owner).float()) for name, owner in tied.items()):
            logger.info("The adapter makes the head differ from the embedding, so the merged model has them untied.")
            assets = assets.untied()
            shapes |= {name: shapes[owner] for name, owner in tied.items()}
        self._write_files(draft, assets, model, shapes, merged, buffers)

    def _check_model(self, draft: Path, folder: Destination) -> None:
        def load() -> tuple[Any, Values]:
            options = {"dtype": "auto", "trust_remote_code": self.base.trust_remote_code, "use_kernels": False}
            model, report = auto_class(self.assets.config).from_pretrained(draft, output_loading_info=True, **options)
            if report["missing_keys"]:
                raise KeyError(f"it lacks {min(report['missing_keys'])}")
            check_tokenizer(draft, self.assets, self.base.trust_remote_code)
            return model, {}

        if self.expected:
            check_logits(load, self.expected, self.assets.config.dtype, folder.path)

    def _check_adapter(self, draft: Path, folder: Destination) -> None:
        if not self.expected:
            return
        try:
            model = self.base.load(self.assets.config)
        except UserError:  # The adapter is whole without its base, which may go or change while a run trains.
            warn_unchecked(f"{self.base.name} no longer holds the model that the adapter was trained on")
            return

        def load() -> tuple[Any, Values]:
            from peft import PeftModel

            check_tokenizer(draft, self.assets, self.base.trust_remote_code)
            rounded = self._rounded(model)
            return PeftModel.from_pretrained(model, str(draft), torch_device="cpu"), rounded

        check_logits(load, self.expected, self.assets.config.dtype, folder.path)

    def _write_card(self, draft: Path, folder: Destination, adapter: bool) -> None:
        if not folder.is_foreign(CARD):
            facts = replace(self.facts, name=self.facts.name or folder.path.resolve().name)
            (draft / CARD).write_text(card_text(facts, self.assets, self.base, adapter), encoding="utf-8")


def _write_adapter_settings(draft: Path, settings: Any) -> None:
    """Without the settings that are at their defaults: peft before 0.14 refuses any name that it does not know."""
    settings.save_pretrained(str(draft))
    path, defaults = draft / "adapter_config.json", type(settings)().to_dict()
    kept = {
        name: value
        for name, value in files.read_json(path).items()
        if name in _BASIC_ADAPTER_SETTINGS or (name != "peft_version" and value != defaults.get(name))
    }
    files.write_json(path, kept)


def _shapes(model: Any) -> dict[str, tuple[int, ...]]:
    return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}


def _buffers(model: Any) -> dict[str, torch.Tensor]:
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    return {name: value for name, value in model.state_dict().items() if name not in parameters}


def _tied_names(model: Any) -> dict[str, str]:
    """For each further name of a shared parameter, its first name, which is the one that files hold."""
    first = {parameter: name for name, parameter in model.named_parameters()}
    named = model.named_parameters(remove_duplicate=False)
    return {name: first[parameter] for name, parameter in named if name != first[parameter]}
