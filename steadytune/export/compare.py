"""Whether an export's outputs are the trained model's, within what rounding explains."""

from dataclasses import dataclass, replace

import torch

from .probe import Outputs, ProbedModel

# Differences that need no further look: relative in the logits, and absolute in the loss. In 16 bits, that is two units
# of bf16's last place.
_CLOSE_IN_32_BITS = 1e-3
_CLOSE_IN_16_BITS = 2**-6
# Two computations that round in different places differ by a small multiple of what either differs from the exact one.
_ROUNDING_MARGIN = 4
# Rounding moves the worst token's logit by up to this many times what it moves a typical one.
_WORST_TOKEN_MARGIN = 8


@dataclass(frozen=True)
class Expected:
    """What the trained model computes."""

    outputs: Outputs
    exact: bool  # Whether it was computed in full fp32.
    on_cpu: bool  # If not, the model may be one that runs only on a GPU.

    def logits_only(self) -> "Expected":
        """For an export whose loss may move by more than a computation's own rounding, and is judged by the gain."""
        return replace(self, outputs=self.outputs._replace(losses=torch.empty(0)))


def mismatch(export: ProbedModel, expected: Expected, stored: torch.dtype, device: torch.device) -> str | None:
    """Say how the export differs from the trained model, if by more than rounding explains."""
    own, wanted = export.outputs_on(device, torch.float32), expected.outputs
    in_logits = _difference(own.logits, wanted.logits)
    in_loss = abs(_mean(own.losses - wanted.losses)) if len(wanted.losses) else 0.0
    exact = expected.exact and stored == torch.float32
    allowed_in_logits = allowed_in_loss = _CLOSE_IN_32_BITS if exact else _CLOSE_IN_16_BITS
    if max(in_logits, in_loss) > allowed_in_logits and not exact:
        # How far rounding moves the outputs varies a hundredfold between models, so it is measured on this one.
        rounded = export.outputs_on(device, torch.bfloat16)
        allowed_in_logits = max(allowed_in_logits, _ROUNDING_MARGIN * _difference(rounded.logits, own.logits))
        allowed_in_loss = max(allowed_in_loss, _ROUNDING_MARGIN * _mean((rounded.losses - own.losses).abs()))
    if not in_logits <= allowed_in_logits:  # Written so, a difference that is NaN fails too.
        return (
            f"its logits differ from the trained model's by {in_logits:.2%}, and rounding explains "
            f"{allowed_in_logits:.2%}"
        )
    if not in_loss <= allowed_in_loss:
        return f"its loss on some examples is {_mean(own.losses):.4f}, and should be {_mean(wanted.losses):.4f}"
    return None


def _mean(losses: torch.Tensor) -> float:
    return float(losses.sum()) / max(len(losses), 1)


def _difference(logits: torch.Tensor, expected: torch.Tensor) -> float:
    """Relative to the spread of the logits, at the median position. Both have the shape (positions, vocabulary).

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
