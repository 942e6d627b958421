"""Checks an export as its user will meet it: loaded by its card's code, it must compute what was trained."""

import gc
import logging
import math
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoTokenizer

from ..distributed.host_memory import available_bytes
from ..errors import RunError, type_and_message
from ..model.architecture import meta_device_model
from ..model.assets import ModelAssets
from ..model.loading.fingerprint import BaseModelRef
from ..model.lora.experts import stacked_experts
from ..standalone.resize import token_tables
from .adapter import AdaptedModel, qlora_overrides
from .card import Loader
from .check_batch import CPU, SENTENCE, CheckBatch, ModelRunner, Reference
from .rounding import MAX_SHARE_LOST, Gain, find_mismatch, loses_precision
from .weights import Shapes, Tensors, Weights

logger = logging.getLogger(__name__)

_LORA_B = re.compile(r"\.lora_(embedding_)?B\.")
# Tokenizers differ in how they treat white space, digits and other scripts.
_HARD_TEXT = "def f(x):\n\n    return x**2  # It's 1234567.\r\n\tПривет, cafe\u0301 你好!"


class StagedExport(NamedTuple):
    """An export that is written and not yet published."""

    path: Path
    target: Path  # Its name in messages.
    loader: Loader
    dtype: torch.dtype


@dataclass
class Checker:
    assets: ModelAssets
    base: BaseModelRef
    batch: CheckBatch | None  # With None, nothing is checked.
    device: torch.device = CPU  # Computes, and rounds a base to 4 bits. Only the CPU fails an export.
    gain_limit: float = math.inf  # As `Gain.limit`.
    _adapter_reference: tuple[Reference | None, Gain | None] | None = field(default=None, init=False)

    def compute_reference(self, trained: ModelRunner) -> Reference | None:
        """Run a trained model that no engine holds, and return its outputs, or None if it does not run here."""
        on_cpu = trained.device == CPU
        try:
            return Reference(trained.run(), on_cpu or not torch.backends.cuda.matmul.allow_tf32, on_cpu)
        except RunError:
            raise
        except Exception as error:  # Code that needs a GPU can fail in any way without one.
            _warn_unchecked(f"the model does not run on the CPU ({type_and_message(error)})")
            return None

    def adapter_reference(self, lora_config: Any, weights: Tensors) -> tuple[Reference | None, Gain | None]:
        """Return the base's fp32 outputs with the adapter, and its gain. Cached for the adapter and its merge."""
        if self._adapter_reference is None and self.batch:
            base = self._load_base()
            adapted = AdaptedModel(base.model, lora_config, weights, base.overrides).peft_model
            reference = self.compute_reference(ModelRunner(adapted, self.batch, self.device, base.overrides))
            gain = None
            if reference:
                # An adapter begins with B at zero.
                factors = [each for name, each in adapted.named_parameters() if _LORA_B.search(name)]
                zeros = {each: partial(torch.zeros, each.shape) for each in factors}
                untrained = ModelRunner(adapted, self.batch, self.device, {**base.overrides, **zeros})
                gain = Gain(untrained.run(), reference.outputs, self.gain_limit)
            self._adapter_reference = reference, gain
        return self._adapter_reference or (None, None)

    def measure_gain(self, reference: Reference, shapes: Shapes, weights: Weights) -> Gain:
        """Return a whole model's gain, by running the base that it was trained from if that is still there."""
        untrained = None
        with suppress(Exception):  # It has changed or gone, or is a model that runs only in its engine.
            base = self._load_base()
            tables = {table: name for name, table in token_tables(base.model).items() if name in shapes}
            base.overrides = {table: cache(partial(weights, name)) for table, name in tables.items()}
            untrained = base.run()
        return Gain(untrained, reference.outputs, self.gain_limit)

    def check_model(
        self, staged: StagedExport, reference: Reference | None, gain: Gain | None = None, dtype_is_final: bool = True
    ) -> float:
        """Raise if a whole model differs from the reference. Returns the share of `gain` that its rounding loses."""
        self._check_tokenizer(staged)
        export = self._load_export(staged, reference)
        if export is None or reference is None:
            return 0.0
        lost = gain.share_lost(export.run()) if gain else 0.0
        if dtype_is_final or not lost > MAX_SHARE_LOST:  # Otherwise it is written again.
            self._compare(export, reference.logits_only() if gain else reference, staged)
        return lost

    def check_adapter(
        self, staged: StagedExport, reference: Reference | None, lora_config: Any, weights: Tensors
    ) -> float:
        """Raise if an adapter differs from the reference. Returns the share of the gain that its rounding loses."""
        self._check_tokenizer(staged)
        base_dtype = self.assets.config.dtype
        # peft computes with these parts in the base's dtype, and not beside it in fp32.
        parts = (lora_config.target_parameters, lora_config.modules_to_save, lora_config.trainable_token_indices)
        uses_base_dtype = any(parts) or lora_config.bias != "none"
        is_rounded = staged.dtype != torch.float32 or (uses_base_dtype and loses_precision(base_dtype, torch.float32))
        if loses_precision(base_dtype, staged.dtype):
            staged = staged._replace(dtype=base_dtype)
        try:
            export = self._load_export(staged, reference)
            if export is None or reference is None:
                return 0.0
            self._compare(export, reference.logits_only() if is_rounded else reference, staged)
            if not is_rounded:
                return 0.0
            as_loaded = export.run(experts_dtype=base_dtype)
            del export  # The host may have room for one base only.
            _, gain = self.adapter_reference(lora_config, weights)
            return gain.share_lost(as_loaded) if gain else 0.0
        except RunError:
            if self.base.is_intact(self.assets.config):
                raise
        # The adapter is whole without its base, which may go or change while a run trains.
        _warn_unchecked(f"{self.base.name} no longer holds the model that the adapter was trained on")
        return 0.0

    def _load_base(self) -> ModelRunner:
        """Load the base, ready to run. A sample of its weights tells most changes, so they are not all hashed."""
        assert self.batch is not None
        gc.collect()  # peft's wrappers hold a base in cycles, so one that was loaded before may still be there.
        model = replace(self.base, digest=None).load(self.assets.config)
        return ModelRunner(model, self.batch, self.device, qlora_overrides(model, self.base, self.device))

    def _load_export(self, staged: StagedExport, reference: Reference | None) -> ModelRunner | None:
        """Load the export with its card's code. Returns None if it is not to be tried, or cannot be here."""
        if self.batch is None or reference is None:
            return None
        gc.collect()
        if self._stacked_expert_bytes(staged) > available_bytes():  # The system would kill the run, weights and all.
            _warn_unchecked("the host has no room for a second copy of the experts")
            return None
        try:
            model = staged.loader.load(staged.path, self.base.cache_dir, self.device)
        except Exception as error:  # Whatever stops a model here would stop it in the user's hands.
            # transformers reports running out of memory while it quantizes as a plain RuntimeError.
            if staged.loader.four_bit and self.device != CPU:
                _warn_unchecked(f"the GPU could not load the base again beside the run's ({type_and_message(error)})")
                return None
            raise _failed_check_error(staged, f"it does not load ({type_and_message(error)})") from None
        export = ModelRunner(model, self.batch, self.device)
        return export if _can_run(export, reference, staged) else None

    def _stacked_expert_bytes(self, staged: StagedExport) -> int:
        """Return the host memory that loading takes: the experts, which transformers stacks. The rest is mapped."""
        dtype = self.assets.config.dtype if staged.loader.is_adapter else staged.dtype
        stacks = stacked_experts(meta_device_model(self.assets.config, self.base.trust_remote_code)).values()
        return sum(stack.numel() for stack in stacks) * dtype.itemsize

    def _compare(self, export: ModelRunner, reference: Reference, staged: StagedExport) -> None:
        """Raise if the export's outputs differ from the reference. The GPU can pass it, and only the CPU fail it."""
        if export.device != CPU:
            with suppress(Exception):  # The engine may have left no room, or the model may not run there in this way.
                if not find_mismatch(export, reference, staged.dtype, export.device):
                    return
        on_cpu = replace(export, device=CPU)
        if _can_run(on_cpu, reference, staged) and (reason := find_mismatch(on_cpu, reference, staged.dtype, CPU)):
            raise _failed_check_error(staged, reason)

    def _check_tokenizer(self, staged: StagedExport) -> None:
        """Raise if the exported tokenizer does not load, or splits text differently than in training."""
        if self.batch is None:
            return
        try:
            same_ids = tokenizes_as_trained(staged.path, self.assets, self.base.trust_remote_code)
        except Exception as error:  # tokenizers raises a plain Exception.
            raise _failed_check_error(staged, f"its tokenizer does not load ({type_and_message(error)})") from None
        if not same_ids:
            raise _failed_check_error(staged, "its tokenizer splits text differently than in training")


def tokenizes_as_trained(folder: Path, assets: ModelAssets, trust_remote_code: bool) -> bool:
    """Return whether AutoTokenizer gives training's ids from `folder`. It may overrule the class that files name."""
    trained = assets.tokenizer
    text = f" {SENTENCE}\n{trained.eos_token}{_HARD_TEXT}{trained.convert_ids_to_tokens(len(trained) - 1)} "
    exported = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    return exported.encode(text) == trained.encode(text)


def _warn_unchecked(reason: str) -> None:
    logger.warning("What the export computes is not checked, because %s.", reason)


def _can_run(export: ModelRunner, reference: Reference, staged: StagedExport) -> bool:
    """Return whether the export runs here. Raises if it does not, though the trained model did."""
    try:
        export.run()
    except Exception as error:
        if reference.on_cpu:
            raise _failed_check_error(staged, f"it does not run ({type_and_message(error)})") from None
        _warn_unchecked(f"the model does not run on the CPU ({type_and_message(error)})")
        return False
    return True


def _failed_check_error(staged: StagedExport, reason: str) -> RunError:
    return RunError(
        f"The export for {staged.target} failed its check, and was not kept: {reason}. "
        "`steadytune checkpoint export` tries again from a checkpoint, and with --skip_check writes it regardless."
    )
