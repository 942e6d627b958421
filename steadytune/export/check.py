"""Checks an export as its user will meet it: loaded by its card's code, it must compute what was trained.

It also measures how much of the run's gain rounding loses. A base's weights are values that its dtype can hold. An
update of less than half the step to the next such value is rounded back, so a gentle run can lose most of its training.
"""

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
import torch.nn.functional as F
from transformers import AutoTokenizer

from ..distributed.host_memory import available_bytes
from ..errors import RunError, type_and_message
from ..model.architecture import meta_model
from ..model.assets import ModelAssets
from ..model.loading.fingerprint import BaseModelRef
from ..model.lora.experts import stacked_experts
from ..standalone.resize import token_tables
from .card import Loader
from .check_batch import CPU, SENTENCE, CheckBatch, ModelRunner, Outputs, Reference
from .weights import AdaptedModel, ModelTensors, Tensors, loses_precision, qlora_overrides

logger = logging.getLogger(__name__)

_LORA_B = re.compile(r"\.lora_(embedding_)?B\.")
# Tokenizers differ in how they treat white space, digits and other scripts.
_HARD_TEXT = "def f(x):\n\n    return x**2  # It's 1234567.\r\n\tПривет, cafe\u0301 你好!"

MAX_SHARE_LOST = 0.1  # Of the gain.
_NO_CHANGE = 1e-5  # In the loss. Below this, fp32's own rounding may be the cause.
# Differences that need no further look: relative in the logits, and absolute in the loss. In 16 bits, that is two units
# of bf16's last place.
_CLOSE_IN_32_BITS = 1e-3
_CLOSE_IN_16_BITS = 2**-6
# Two computations that round in different places differ by a small multiple of what either differs from the exact one.
_ROUNDING_MARGIN = 4
# Rounding moves the worst token's logit by up to this many times what it moves a typical one.
_WORST_TOKEN_MARGIN = 8


class StagedExport(NamedTuple):
    """An export that is written and not yet published."""

    path: Path
    target: Path  # Its name in messages.
    loader: Loader
    dtype: torch.dtype


class Gain(NamedTuple):
    """A model's outputs with and without its training.

    The untrained model keeps the trained rows of tokens. A new token's first rows are not recorded, and what they are
    better than a placeholder is no gain of the run's.
    """

    untrained: Outputs | None  # None if the base has changed or gone. Any cost then counts as the whole gain.
    trained: Outputs
    limit: float = math.inf  # For a run that began from other weights than the base's, which had gained already.

    def share_lost(self, rounded: Outputs) -> float:
        """Return the share of the gain that the rounded model lacks, at most 1."""
        cost = _distance(rounded, self.trained)
        gain = min(_distance(self.untrained, self.trained), self.limit) if self.untrained else 0.0
        return cost / max(gain, cost) if cost > _NO_CHANGE else 0.0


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

    def measure_gain(self, reference: Reference, trained: ModelTensors) -> Gain:
        """Return a whole model's gain, by running the base that it was trained from if that is still there."""
        untrained = None
        with suppress(Exception):  # It has changed or gone, or is a model that runs only in its engine.
            base = self._load_base()
            tables = {table: name for name, table in token_tables(base.model).items() if name in trained.shapes}
            base.overrides = {table: cache(partial(trained.weights, name)) for table, name in tables.items()}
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
        stacks = stacked_experts(meta_model(self.assets.config, self.base.trust_remote_code)).values()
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


def _distance(outputs: Outputs, trained: Outputs) -> float:
    """Measure how far a model is from the trained one: by the loss on the examples, or else by the sentence."""
    if len(trained.losses):
        return abs(float(outputs.losses.mean() - trained.losses.mean()))
    actual, expected = (each.logits.double().log_softmax(-1) for each in (outputs, trained))
    divergence = F.kl_div(actual, expected, reduction="batchmean", log_target=True)
    return math.sqrt(max(float(divergence), 0))  # The divergence grows with the square of a small change.


def find_mismatch(export: ModelRunner, reference: Reference, dtype: torch.dtype, device: torch.device) -> str | None:
    """Return how an export stored in `dtype` differs from the reference, or None if rounding explains it."""
    actual, expected = export.run_on(device, torch.float32), reference.outputs
    logit_error = _logit_error(actual.logits, expected.logits)
    loss_error = abs(_mean(actual.losses - expected.losses)) if len(expected.losses) else 0.0
    exact = reference.exact and dtype == torch.float32
    logit_tolerance = loss_tolerance = _CLOSE_IN_32_BITS if exact else _CLOSE_IN_16_BITS
    if max(logit_error, loss_error) > logit_tolerance and not exact:
        # How far rounding moves the outputs varies a hundredfold between models, so it is measured on this one.
        rounded = export.run_on(device, torch.bfloat16)
        logit_tolerance = max(logit_tolerance, _ROUNDING_MARGIN * _logit_error(rounded.logits, actual.logits))
        loss_tolerance = max(loss_tolerance, _ROUNDING_MARGIN * _mean((rounded.losses - actual.losses).abs()))
    if not logit_error <= logit_tolerance:  # Written so, a difference that is NaN fails too.
        explained = f"rounding explains {logit_tolerance:.2%}"
        return f"its logits differ from the trained model's by {logit_error:.2%}, and {explained}"
    if not loss_error <= loss_tolerance:
        return f"its loss on some examples is {_mean(actual.losses):.4f}, and should be {_mean(expected.losses):.4f}"
    return None


def _mean(losses: torch.Tensor) -> float:
    return float(losses.sum()) / max(len(losses), 1)


def _logit_error(logits: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the error of `logits`, (positions, vocabulary), relative to their spread, at the median position.

    The median, because rounding can send a single token to another expert of a mixture, which changes all its logits.
    """
    logits, expected = (each - each.mean(-1, keepdim=True) for each in (logits, expected))
    errors = (logits - expected).abs() / _root_mean_square(expected).clamp(min=1e-20)
    overall = _root_mean_square(errors).median()
    # One wrong row of the head, such as the end token's, would be lost in the mean over a whole vocabulary.
    worst_token = errors.median(dim=0).values.max()
    return float(torch.maximum(overall, worst_token / _WORST_TOKEN_MARGIN))


def _root_mean_square(rows: torch.Tensor) -> torch.Tensor:
    return rows.square().mean(-1, keepdim=True).sqrt()
