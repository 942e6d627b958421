"""What rounding does to an export: how far it may move the outputs, and how much of the run's gain it loses.

A base's weights are values that its dtype can hold. An update of less than half the step to the next such value is
rounded back to the base, so a gentle run can lose most of its training.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ..model.parameters import DTYPES
from .check_batch import ModelRunner, Outputs, Reference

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


def export_dtype(name: str) -> torch.dtype | None:
    """Return the dtype that a value of --export_dtype names, or None for auto."""
    return None if name == "auto" else DTYPES.get(name) or getattr(torch, name)


def adapter_dtype(asked: torch.dtype | None, merged: bool) -> torch.dtype:
    """Return the dtype of an exported adapter. Beside a merged model it stays in fp32, as the exact copy."""
    return torch.float32 if merged or asked is None else asked


def loses_precision(stored: torch.dtype, computed: torch.dtype) -> bool:
    """Return whether weights that were computed with in one dtype lose digits when stored in another."""
    return torch.finfo(stored).eps > torch.finfo(computed).eps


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
