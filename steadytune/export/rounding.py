"""How much of what a run gained is lost when its weights are rounded.

A base's weights are values that its dtype can hold. An update of less than half the step to the next such value is
rounded back to the base, so a gentle run can lose most of its training.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ..model.parameters import DTYPES
from .probe import Outputs

MOST_LOST = 0.1  # Of the gain.
_NO_CHANGE = 1e-5  # In the loss. Below this, fp32's own rounding may be the cause.


def export_dtype(name: str) -> torch.dtype | None:
    """The dtype that a value of --export_dtype names, or None for auto."""
    return None if name == "auto" else DTYPES.get(name) or getattr(torch, name)


def adapter_dtype(asked: torch.dtype | None, merged: bool) -> torch.dtype:
    """The dtype of an exported adapter. Beside a merged model it stays in fp32, as the exact copy."""
    return torch.float32 if merged or asked is None else asked


def rounds(stored: torch.dtype, computed: torch.dtype) -> bool:
    """Whether weights that were computed with in one dtype lose digits when stored in another."""
    return torch.finfo(stored).eps > torch.finfo(computed).eps


class Gain(NamedTuple):
    """What a model makes of a probe with and without its training.

    The untrained model keeps the trained rows of tokens. A new token's first rows are not recorded, and what they are
    better than a placeholder is no gain of the run's.
    """

    untrained: Outputs | None  # None if the base has changed or gone. Any cost then counts as the whole gain.
    trained: Outputs
    at_most: float = math.inf  # For a run that began from other weights than the base's, which had gained already.

    def share_lost(self, rounded: Outputs) -> float:
        """Return the share of the gain that the rounded model lacks, at most 1."""
        cost = _distance(rounded, self.trained)
        gain = min(_distance(self.untrained, self.trained), self.at_most) if self.untrained else 0.0
        return cost / max(gain, cost) if cost > _NO_CHANGE else 0.0


def _distance(outputs: Outputs, trained: Outputs) -> float:
    """Measure how far a model is from the trained one: by the loss on the examples, or else by the sentence."""
    if len(trained.losses):
        return abs(float(outputs.losses.mean() - trained.losses.mean()))
    own, wanted = (each.logits.double().log_softmax(-1) for each in (outputs, trained))
    divergence = F.kl_div(own, wanted, reduction="batchmean", log_target=True)
    return math.sqrt(max(float(divergence), 0))  # The divergence grows with the square of a small change.
