"""AdamW in fp32, on torch's fused kernel. ZeRO steps flat tensors of its own, so it uses the functions alone."""

from collections.abc import Collection, Iterable, Mapping

import torch
from torch import nn

from ..config.hardware import Precision
from ..schedule import Plan
from ..state import MOMENTS, Kind, Slice
from .base import Cost, Local, Optimizer, decays


class AdamW(Optimizer):
    name = "adamw"

    def __init__(self, parameters: Mapping[str, nn.Parameter], plan: Plan, local: Local) -> None:
        super().__init__(parameters, plan, local)
        self._torch = torch_adamw(parameters.values(), plan)
        create_moments(self._torch, parameters.values())

    @staticmethod
    def weight_dtype(precision: Precision) -> torch.dtype:
        return torch.float32

    @staticmethod
    def cost(precision: Precision) -> Cost:
        return Cost(weight=4, gradient=4, state=8)

    @property
    def steps(self) -> int:
        return steps_of(self._torch)

    @steps.setter
    def steps(self, count: int) -> None:
        set_steps(self._torch, count)

    def step(self, rate: float, gradient_scale: float = 1.0) -> None:
        set_rate(self._torch, rate)
        # The fused kernel divides by this, which is how it serves torch's GradScaler.
        device = next(iter(self._parameters.values())).device
        vars(self._torch)["grad_scale"] = (
            None if gradient_scale == 1 else torch.full((), 1 / gradient_scale, device=device)
        )
        self._torch.step()

    def slice(self, kind: Kind, name: str) -> Slice:
        parameter = self._parameters[name]
        start, values = self._local(parameter if kind == "weight" else self._torch.state[parameter][kind])
        return Slice(name, start, (values.detach().view(-1),))

    def close(self) -> None:
        self._torch.state.clear()


def torch_adamw(parameters: Collection[nn.Parameter], plan: Plan) -> torch.optim.AdamW:
    groups = [
        {"params": [each for each in parameters if decays(each)], "weight_decay": plan.weight_decay},
        {"params": [each for each in parameters if not decays(each)], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(
        [group for group in groups if group["params"]],
        lr=plan.learning_rate,
        betas=(plan.adam_beta1, plan.adam_beta2),
        eps=plan.adam_epsilon,
        fused=True,
    )


def create_moments(optimizer: torch.optim.Optimizer, weights: Iterable[torch.Tensor]) -> None:
    """torch makes these at the first step, which is too late to load them."""
    for weight in weights:
        moments = {kind: torch.zeros_like(weight, requires_grad=False) for kind in MOMENTS}
        optimizer.state[weight] = {"step": torch.zeros((), dtype=torch.float32, device=weight.device), **moments}


def steps_of(optimizer: torch.optim.Optimizer) -> int:
    return max(int(state["step"]) for state in optimizer.state.values())


def set_steps(optimizer: torch.optim.Optimizer, count: int) -> None:
    for state in optimizer.state.values():
        state["step"].fill_(count)


def set_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate
