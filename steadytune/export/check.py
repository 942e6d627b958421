"""Checks an export as its user will meet it: loaded by its card's code, it must compute what was trained."""

import gc
import logging
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoTokenizer

from ..distributed.host_memory import available_bytes
from ..errors import RunError, with_type
from ..model.architecture import skeleton
from ..model.assets import ModelAssets
from ..model.loading.fingerprint import BaseModelRef
from ..model.lora.experts import stacked_experts
from ..standalone.resize import token_tables
from .loader import Loader
from .merge import AdaptedModel, rounded_weights
from .probe import CPU, SENTENCE, Expected, Probe, ProbedModel, mismatch
from .rounding import MOST_LOST, Gain, rounds
from .weights import Shapes, Weights, is_held_in_base_dtype

logger = logging.getLogger(__name__)

_SECOND_FACTOR = re.compile(r"\.lora_(embedding_)?B\.")
# Tokenizers differ in how they treat white space, digits and other scripts.
_HARD_TEXT = "def f(x):\n\n    return x**2  # It's 1234567.\r\n\tПривет, cafe\u0301 你好!"


class Draft(NamedTuple):
    """An export that is written and not yet published."""

    path: Path
    target: Path  # Its name in messages.
    loader: Loader
    dtype: torch.dtype


@dataclass
class Checker:
    assets: ModelAssets
    base: BaseModelRef
    probe: Probe | None  # With None, nothing is checked.
    device: torch.device = CPU  # Computes, and rounds a base to 4 bits. Only the CPU fails an export.
    most_gain: float = math.inf  # As `Gain.at_most`.
    _of_adapter: tuple[Expected | None, Gain | None] | None = field(default=None, init=False)

    def expected_of(self, trained: ProbedModel) -> Expected | None:
        """Run a trained model that no engine holds. Returns None if it does not run here."""
        on_cpu = trained.device == CPU
        try:
            return Expected(trained.outputs(), on_cpu or not torch.backends.cuda.matmul.allow_tf32, on_cpu)
        except RunError:
            raise
        except Exception as error:  # Code that needs a GPU can fail in any way without one.
            warn_unchecked(f"the model does not run on the CPU ({with_type(error)})")
            return None

    def of_adapter(self, settings: Any, weights: Mapping[str, torch.Tensor]) -> tuple[Expected | None, Gain | None]:
        """Run the base in fp32, with and without the trained adapter. The adapter and its merge share the result."""
        if self._of_adapter is None and self.probe:
            base = self._probed_base()
            adapted = AdaptedModel(base.model, settings, weights, base.values).peft_model
            expected = self.expected_of(ProbedModel(adapted, self.probe, self.device, base.values))
            gain = None
            if expected:
                # An adapter begins with its second factor at zero.
                factors = [each for name, each in adapted.named_parameters() if _SECOND_FACTOR.search(name)]
                zeros = {each: partial(torch.zeros, each.shape) for each in factors}
                untrained = ProbedModel(adapted, self.probe, self.device, {**base.values, **zeros})
                gain = Gain(untrained.outputs(), expected.outputs, self.most_gain)
            self._of_adapter = expected, gain
        return self._of_adapter or (None, None)

    def gain_of_model(self, expected: Expected, shapes: Shapes, weights: Weights) -> Gain:
        """Run the base that a whole model was trained from, if it is still there."""
        untrained = None
        with suppress(Exception):  # It has changed or gone, or is a model that runs only in its engine.
            base = self._probed_base()
            tables = {table: name for name, table in token_tables(base.model).items() if name in shapes}
            base.values = {table: cache(partial(weights, name)) for table, name in tables.items()}
            untrained = base.outputs()
        return Gain(untrained, expected.outputs, self.most_gain)

    def check_model(
        self, draft: Draft, expected: Expected | None, gain: Gain | None = None, dtype_is_final: bool = True
    ) -> float:
        """Raise if a whole model is wrong. With `gain`, return the share of it that the model's rounding loses."""
        self._check_tokenizer(draft)
        export = self._load(draft, expected)
        if export is None or expected is None:
            return 0.0
        lost = gain.share_lost(export.outputs()) if gain else 0.0
        if dtype_is_final or not lost > MOST_LOST:  # Otherwise it is written again.
            self._compare(export, expected.logits_only() if gain else expected, draft)
        return lost

    def check_adapter(
        self, draft: Draft, expected: Expected | None, settings: Any, weights: Mapping[str, torch.Tensor]
    ) -> float:
        """Raise if an adapter is wrong. Returns the share of the gain that it loses to rounding, as it loads."""
        self._check_tokenizer(draft)
        base_dtype = self.assets.config.dtype
        is_rounded = rounds(draft.dtype, torch.float32) or (
            is_held_in_base_dtype(settings) and rounds(base_dtype, torch.float32)
        )
        if rounds(base_dtype, draft.dtype):
            draft = draft._replace(dtype=base_dtype)
        try:
            export = self._load(draft, expected)
            if export is None or expected is None:
                return 0.0
            self._compare(export, expected.logits_only() if is_rounded else expected, draft)
            if not is_rounded:
                return 0.0
            as_loaded = export.outputs(stack_dtype=base_dtype)
            del export  # The host may have room for one base only.
            _, gain = self.of_adapter(settings, weights)
            return gain.share_lost(as_loaded) if gain else 0.0
        except RunError:
            if self.base.is_intact(self.assets.config):
                raise
        # The adapter is whole without its base, which may go or change while a run trains.
        warn_unchecked(f"{self.base.name} no longer holds the model that the adapter was trained on")
        return 0.0

    def _probed_base(self) -> ProbedModel:
        """Load the base. A sample of its weights tells most changes, so they are not all hashed."""
        assert self.probe is not None
        gc.collect()  # peft's wrappers hold a base in cycles, so one that was loaded before may still be there.
        model = replace(self.base, digest=None).load(self.assets.config)
        return ProbedModel(model, self.probe, self.device, rounded_weights(model, self.base, self.device))

    def _load(self, draft: Draft, expected: Expected | None) -> ProbedModel | None:
        """Load the export with its card's code. Returns None if it is not to be tried, or cannot be here."""
        if self.probe is None or expected is None:
            return None
        gc.collect()
        if self._converted_bytes(draft) > available_bytes():  # The system would kill the run, weights and all.
            warn_unchecked("the host has no room for a second copy of the experts")
            return None
        try:
            model = draft.loader.load(draft.path, self.base.cache_dir, self.device)
        except Exception as error:  # Whatever stops a model here would stop it in the user's hands.
            # transformers reports running out of memory while it quantizes as a plain RuntimeError.
            if draft.loader.four_bit and self.device != CPU:
                warn_unchecked(f"the GPU could not load the base again beside the run's ({with_type(error)})")
                return None
            raise _failure(draft, f"it does not load ({with_type(error)})") from None
        export = ProbedModel(model, self.probe, self.device)
        return export if _runs(export, expected, draft) else None

    def _converted_bytes(self, draft: Draft) -> int:
        """Count what loading takes of the host's memory: the experts, which transformers stacks. The rest is mapped."""
        dtype = self.assets.config.dtype if draft.loader.adapter else draft.dtype
        stacks = stacked_experts(skeleton(self.assets.config, self.base.trust_remote_code)).values()
        return sum(stack.numel() for stack in stacks) * dtype.itemsize

    def _compare(self, export: ProbedModel, expected: Expected, draft: Draft) -> None:
        if export.device != CPU:
            with suppress(Exception):  # The engine may have left no room, or the model may not run there in this way.
                if not mismatch(export, expected, draft.dtype, export.device):
                    return
        on_cpu = replace(export, device=CPU)
        if _runs(on_cpu, expected, draft) and (reason := mismatch(on_cpu, expected, draft.dtype, CPU)):
            raise _failure(draft, reason)

    def _check_tokenizer(self, draft: Draft) -> None:
        if self.probe is None:
            return
        try:
            alike = tokenizes_as_trained(draft.path, self.assets, self.base.trust_remote_code)
        except Exception as error:  # tokenizers raises a plain Exception.
            raise _failure(draft, f"its tokenizer does not load ({with_type(error)})") from None
        if not alike:
            raise _failure(draft, "its tokenizer splits text differently than in training")


def tokenizes_as_trained(draft: Path, assets: ModelAssets, trust_remote_code: bool) -> bool:
    """For some model types, AutoTokenizer overrules the tokenizer's class whatever the files say."""
    trained = assets.tokenizer
    text = f" {SENTENCE}\n{trained.eos_token}{_HARD_TEXT}{trained.convert_ids_to_tokens(len(trained) - 1)} "
    exported = AutoTokenizer.from_pretrained(draft, trust_remote_code=trust_remote_code)
    return exported.encode(text) == trained.encode(text)


def warn_unchecked(reason: str) -> None:
    logger.warning("What the export computes is not checked, because %s.", reason)


def _runs(export: ProbedModel, expected: Expected, draft: Draft) -> bool:
    """Whether the export can be run here. Raises if it cannot where the trained model could."""
    try:
        export.outputs()
    except Exception as error:
        if expected.on_cpu:
            raise _failure(draft, f"it does not run ({with_type(error)})") from None
        warn_unchecked(f"the model does not run on the CPU ({with_type(error)})")
        return False
    return True


def _failure(draft: Draft, reason: str) -> RunError:
    return RunError(
        f"The export for {draft.target} failed its check, and was not kept: {reason}. "
        "`steadytune checkpoint export` tries again from a checkpoint, and with --skip_check writes it regardless."
    )
