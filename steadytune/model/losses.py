"""The losses that a run can train on, each a function of a pack's logits."""

from typing import Protocol

import torch
import torch.nn.functional as F

from ..data.batching.pack import Pack, PairPack
from ..distributed.world import World
from .kernels.loss import Logits

_REWARDS = ("rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies")  # As TRL logs them.


class Loss(Protocol):
    def __call__(self, logits: Logits, pack: Pack, expected: float) -> torch.Tensor:
        """Return the sum of the pack's terms of the loss. `expected` is the gradient that it will be given."""

    def reset_metrics(self) -> None:
        """Forget the packs so far."""

    def metrics(self, world: World) -> dict[str, float]:
        """Return the figures for the log, as means over the packs since the last reset. Every rank calls this."""


class CrossEntropy:
    """The negative log-likelihood, with a term for each supervised token."""

    def __call__(self, logits: Logits, pack: Pack, expected: float) -> torch.Tensor:
        return logits.cross_entropy(pack.targets, pack.counts, expected)

    def reset_metrics(self) -> None:
        pass

    def metrics(self, world: World) -> dict[str, float]:
        return {}


class Dpo:
    """Direct preference optimization (Rafailov et al., 2023), with a term for each pair.

    An answer's reward is beta times the log-probability that it has gained over the reference, and a pair's loss is
    -log sigmoid(chosen reward - rejected reward). Its gradient is that of a weighted cross-entropy, whose weights
    follow from the rewards. So the head runs twice, once for the rewards and once for the gradient.
    """

    def __init__(self, beta: float, device: torch.device) -> None:
        self._beta = beta
        # The sums of _REWARDS, and the number of pairs. A CUDA graph adds to it too, so it stays in place.
        self._totals = torch.zeros(len(_REWARDS) + 1, dtype=torch.float64, device=device)

    def __call__(self, logits: Logits, pack: Pack, expected: float) -> torch.Tensor:
        if not isinstance(pack, PairPack):  # A filler or a probe, which must only do as much work as a real pack.
            return logits.cross_entropy(pack.targets, pack.counts, expected)
        rewards = self._beta * (answer_log_probs(logits, pack) - pack.reference)  # (pairs, 2)
        chosen, rejected = rewards.unbind(dim=1)
        margins = chosen - rejected
        figures = torch.stack([chosen, rejected, margins, (margins > 0).double(), torch.ones_like(margins)])
        self._totals += (figures * (pack.weights != 0)).sum(dim=1)
        loss = (-F.logsigmoid(margins) * pack.weights).sum().float()
        if not torch.is_grad_enabled():
            return loss
        slopes = (
            self._beta * torch.sigmoid(-margins) * pack.weights
        )  # Of the loss, by the chosen answer's cross-entropy.
        answer_weights = torch.stack([slopes, -slopes], dim=1).flatten().float()
        weights = answer_weights.index_select(0, pack.answers) * pack.counts
        weighted = logits.cross_entropy(pack.targets, weights, expected)
        return loss + (weighted - weighted.detach())  # The value of the one, and the gradient of the other.

    def reset_metrics(self) -> None:
        self._totals.zero_()

    def metrics(self, world: World) -> dict[str, float]:
        *sums, pairs = world.all_reduce_sum(self._totals.clone()).tolist()
        return {name: total / pairs for name, total in zip(_REWARDS, sums, strict=True)}


def answer_log_probs(logits: Logits, pack: PairPack) -> torch.Tensor:
    """Return the log-probability of each pair's chosen and rejected answer, as (pairs, 2), without gradients.

    They are summed in float64, since a reward is a small difference of two large sums.
    """
    log_probs = -(logits.token_losses(pack.targets) * pack.counts).double()
    return torch.zeros_like(pack.reference).flatten().index_add_(0, pack.answers, log_probs).view(-1, 2)
