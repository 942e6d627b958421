"""Writes a whole model, an adapter or the merge of the two into a draft, checks it there, and publishes it."""

import copy
import gc
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..checkpoint import files
from ..checkpoint.destination import Destination
from ..errors import RunError, UserError, one_line
from ..file_names import ADAPTER_CONFIG
from ..model.assets import ModelAssets
from ..model.families.wrappers import auto_class
from ..model.loading.base_model import BaseModelRef
from ..model.loading.lending import Values
from ..model.loading.load import unused_tensors
from ..model.lora.adapter_weights import BASE_FLAGS
from ..model.lora.attach import adapter_tensors
from ..model.parameters import tied_names
from .card import CARD, RunFacts, card_text
from .check import CPU, Expected, check_logits, check_tokenizer, warn_unchecked
from .merge import AdaptedModel, rounded_weights
from .weights import Shapes, Weights, write_adapter_weights, write_weights

logger = logging.getLogger(__name__)

Tensors = Mapping[str, torch.Tensor]

# Written even at their defaults, for the servers that read adapter_config.json without peft.
_BASIC_ADAPTER_SETTINGS = """peft_type task_type base_model_name_or_path inference_mode r lora_alpha lora_dropout
    target_modules modules_to_save bias fan_in_fan_out""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Exporter:
    assets: ModelAssets
    base: BaseModelRef
    facts: RunFacts
    expected: Expected | None  # None skips the check of the logits.
    device: torch.device = CPU  # Computes the check, and rounds a base to 4 bits. All else runs on the CPU.
    checks: bool = True  # False skips the check of the tokenizer too.

    def write_model(self, folder: Destination, model: Any, shapes: Shapes, weights: Weights, fixed: Tensors) -> None:
        """`weights` gives the trained parameters, and `fixed` the other tensors. `model` need hold no weights."""
        with folder.publishing() as draft:
            self.assets.write(draft)
            write_weights(draft, model, self.assets.config.dtype, shapes, weights, fixed, self.base.tensor_names or {})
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
        base_flags = {"q_lora": self.base.quantized, "quantize_moe_experts": self.base.quantized_experts}
        with folder.publishing() as draft:
            self.assets.write_for_adapter(draft)
            _write_adapter_settings(draft, settings)
            write_adapter_weights(draft, adapter_tensors(model, weights), {BASE_FLAGS: json.dumps(base_flags)})
            self._check_adapter(draft, folder)
            self._write_card(draft, folder, adapter=True)

    def adapted(self, model: Any, adapter: Any, weights: Tensors) -> AdaptedModel:
        """`model`, a freshly loaded base, with the adapter as it trained."""
        return AdaptedModel(model, adapter, weights, self._rounded(model))

    def _rounded(self, model: Any) -> Values:
        return rounded_weights(model, self.device, self.base.quantized_experts) if self.base.quantized else {}

    def _write_base(self, folder: Destination) -> None:
        model = self.base.load(self.assets.config)
        with folder.publishing() as draft:
            self.assets.write(draft)
            dtype, names = self.assets.config.dtype, model.stored_layout.names
            write_weights(draft, model, dtype, _shapes(model), model.get_parameter, _fixed(model), names)

    def _write_merged_files(self, draft: Path, adapter: Any, weights: Tensors) -> None:
        assets, model = self.assets, self.base.load(self.assets.config)
        # Taken first, since the adapter renames the model's parts.
        shapes, fixed, tied, names = _shapes(model), _fixed(model), tied_names(model), model.stored_layout.names
        merged = self.adapted(model, adapter, weights).merged
        if not all(torch.equal(merged(name).float(), merged(owner).float()) for name, owner in tied.items()):
            logger.info("The adapter makes the head differ from the embedding, so the merged model has them untied.")
            assets = assets.untied()
            shapes |= {name: shapes[owner] for name, owner in tied.items()}
            names = {stored: name for stored, name in names.items() if name not in tied.values()}
        assets.write(draft)
        write_weights(draft, model, assets.config.dtype, shapes, merged, fixed, names)

    def _check_tokenizer(self, draft: Path, folder: Destination) -> None:
        if self.checks:
            check_tokenizer(draft, self.assets, self.base.trust_remote_code, folder.path)

    def _check_model(self, draft: Path, folder: Destination) -> None:
        def load() -> tuple[Any, Values]:
            options = {"dtype": "auto", "trust_remote_code": self.base.trust_remote_code, "use_kernels": False}
            model, report = auto_class(self.assets.config).from_pretrained(draft, output_loading_info=True, **options)
            if report["missing_keys"]:
                raise KeyError(f"it lacks {min(report['missing_keys'])}")
            return model, {}

        self._check_tokenizer(draft, folder)
        if self.expected:
            check_logits(load, self.expected, self.assets.config.dtype, folder.path, self.device)

    def _check_adapter(self, draft: Path, folder: Destination) -> None:
        self._check_tokenizer(draft, folder)
        if not self.expected:
            return
        try:
            # The sample of the weights tells most changed bases, so all of them are hashed only to explain a failure.
            if failure := self._adapter_failure(replace(self.base, digest=None), draft, folder, self.expected):
                gc.collect()  # The check's base goes before it is loaded again.
                self.base.load(self.assets.config)
                raise RunError(failure)
        except UserError:  # The adapter is whole without its base, which may go or change while a run trains.
            warn_unchecked(f"{self.base.name} no longer holds the model that the adapter was trained on")

    def _adapter_failure(self, base: BaseModelRef, draft: Path, folder: Destination, expected: Expected) -> str | None:
        """Check the adapter's logits on `base`, and return the message if they are wrong."""
        model = base.load(self.assets.config)

        def load() -> tuple[Any, Values]:
            from peft import PeftModel

            rounded = self._rounded(model)
            return PeftModel.from_pretrained(model, str(draft), torch_device="cpu"), rounded

        try:
            check_logits(load, expected, self.assets.config.dtype, folder.path, self.device)
        except RunError as error:
            return str(error)
        return None

    def _write_card(self, draft: Path, folder: Destination, adapter: bool) -> None:
        if not folder.is_foreign(CARD):
            facts = replace(self.facts, name=self.facts.name or folder.path.resolve().name)
            (draft / CARD).write_text(card_text(facts, self.assets, self.base, adapter), encoding="utf-8")


def _write_adapter_settings(draft: Path, settings: Any) -> None:
    """Without the settings that are at their defaults: peft before 0.14 refuses any name that it does not know."""
    settings.save_pretrained(str(draft))
    path, defaults = draft / ADAPTER_CONFIG, type(settings)().to_dict()
    kept = {
        name: value
        for name, value in files.read_json(path).items()
        if name in _BASIC_ADAPTER_SETTINGS or (name != "peft_version" and value != defaults.get(name))
    }
    files.write_json(path, kept)


def _shapes(model: Any) -> dict[str, tuple[int, ...]]:
    return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}


def _fixed(model: Any) -> dict[str, torch.Tensor]:
    """The tensors of a freshly loaded base that are no parameters."""
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    buffers = {name: value for name, value in model.state_dict().items() if name not in parameters}
    return buffers | unused_tensors(model)
