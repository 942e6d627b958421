"""AdamW in fp32, on torch's fused kernel. ZeRO steps flat tensors of its own, and uses only the functions here."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from ..config.hardware import Precision
from ..schedule import Plan
from ..state import MOMENTS, Kind, Slice
from .optimizer import Cost, Local, Optimizer, takes_weight_decay


class AdamW(Optimizer):
    """It calls the kernel itself, since torch's optimizer spends 2 ms a step on an adapter's many small tensors."""

    name = "adamw"

    def __init__(self, parameters: Mapping[str, nn.Parameter], plan: Plan, local: Local) -> None:
        super().__init__(parameters, plan, local)
        weights = {name: local(each)[1] for name, each in parameters.items()}
        self._moments = {kind: {name: each.new_zeros(each.shape) for name, each in weights.items()} for kind in MOMENTS}
        self._groups = {
            decay: [name for name, each in parameters.items() if takes_weight_decay(each) == decay]
            for decay in (True, False)
        }

    @staticmethod
    def cost(precision: Precision) -> Cost:
        return Cost(weight=4, gradient=4, state=8)

    @torch.no_grad()
    def step(self, learning_rate: float, gradient_scale: float = 1.0) -> None:
        self.steps += 1
        for decay, names in self._groups.items():
            if not names:
                continue
            parameters: list[Any] = [self._parameters[name] for name in names]
            weights = [self._local(each)[1] for each in parameters]
            torch._fused_adamw_(
                weights,
                [self._local(each.grad)[1] for each in parameters],
                [self._moments["exp_avg"][name] for name in names],
                [self._moments["exp_avg_sq"][name] for name in names],
                [],
                [weights[0].new_full((), self.steps)] * len(names),
                lr=learning_rate,
                beta1=self._plan.adam_beta1,
                beta2=self._plan.adam_beta2,
                weight_decay=self._plan.weight_decay if decay else 0.0,
                eps=self._plan.adam_epsilon,
                amsgrad=False,
                maximize=False,
                grad_scale=None if gradient_scale == 1 else weights[0].new_full((), 1 / gradient_scale),  # A divisor.
            )

    def slice(self, kind: Kind, name: str) -> Slice:
        start, weight = self._local(self._parameters[name])
        return Slice(name, start, ((weight if kind == "weight" else self._moments[kind][name]).detach().view(-1),))

    def close(self) -> None:
        self._moments.clear()


def torch_adamw(parameters: Collection[nn.Parameter], plan: Plan) -> torch.optim.AdamW:
    """Return torch's fused AdamW for these parameters, with no weight decay on norms and biases."""
    groups = [
        {"params": [each for each in parameters if takes_weight_decay(each)], "weight_decay": plan.weight_decay},
        {"params": [each for each in parameters if not takes_weight_decay(each)], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(
        [group for group in groups if group["params"]],
        lr=plan.learning_rate,
        betas=(plan.adam_beta1, plan.adam_beta2),
        eps=plan.adam_epsilon,
        fused=True,
    )


def create_moments(optimizer: torch.optim.Optimizer, weights: Iterable[torch.Tensor]) -> None:
    """Give each weight zeroed Adam state. torch makes it at the first step, which is too late to load it."""
    for weight in weights:
        moments = {kind: torch.zeros_like(weight, requires_grad=False) for kind in MOMENTS}
        optimizer.state[weight] = {"step": torch.zeros((), dtype=torch.float32, device=weight.device), **moments}
