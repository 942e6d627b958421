"""What the loop and the checkpoints know of an engine."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from ..data.batching.pack import Pack
from ..model.parameters import trained
from ..schedule import Plan
from ..state import Counters, Kind, Slice


class Update(NamedTuple):
    loss: float
    grad_norm: float  # Before clipping. Not finite if the update was withheld.


class Engine(Protocol):
    replica: tuple[int, int]
    """This rank's place among the ranks that hold the same slices, and their number."""

    def keep(self, weights: bool, gradients: bool) -> None:
        """From the next step on, gather sharded weights, or reduce gradients, once a step and not each micro-batch."""

    def backward(self, pack: Pack, weight: float, last: bool) -> torch.Tensor:
        """Add `weight` times the pack's loss to the gradient, summed over ranks. Returns that share of the loss.

        The pack is still on the host.
        """

    def update(self, loss: torch.Tensor, rate: float) -> Update:
        """Sum `loss` over the ranks and, if it and the gradient are finite, take a step."""

    def infer(self, work: Pack | Callable[[], torch.Tensor]) -> torch.Tensor:
        """Run the objective in evaluation mode."""

    def slices(self, kind: Kind) -> Iterator[Slice]:
        """This rank's part of the fp32 state of each trained parameter."""

    def counters(self) -> Counters: ...

    def restored(self, counters: Counters) -> None:
        """Take up the state that has been written through `slices`."""

    def close(self) -> None: ...


def make_adamw(model: nn.Module, plan: Plan) -> torch.optim.AdamW:
    """Norms and biases, which are the parameters of one dimension, do not decay."""
    parameters = trained(model).values()
    matrices = [each for each in parameters if len(getattr(each, "ds_shape", each.shape)) > 1]
    vectors = [each for each in parameters if len(getattr(each, "ds_shape", each.shape)) <= 1]
    groups = [{"params": matrices, "weight_decay": plan.weight_decay}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(
        [group for group in groups if group["params"]],
        lr=plan.learning_rate,
        betas=(plan.adam_beta1, plan.adam_beta2),
        eps=plan.adam_epsilon,
        fused=True,
    )


def create_moments(optimizer: torch.optim.Optimizer, parameters: list[Any]) -> None:
    """torch makes these at the first step, which is too late to load them."""
    for parameter in parameters:
        optimizer.state[parameter] = {
            "step": torch.zeros((), dtype=torch.float32, device=parameter.device),
            "exp_avg": torch.zeros_like(parameter, requires_grad=False),
            "exp_avg_sq": torch.zeros_like(parameter, requires_grad=False),
        }


def adam_step(optimizer: torch.optim.Optimizer) -> int:
    return max(int(state["step"]) for state in optimizer.state.values())


def set_adam_step(optimizer: torch.optim.Optimizer, step: int) -> None:
    for state in optimizer.state.values():
        state["step"].fill_(step)


def infer(objective: nn.Module, run: Callable[[], Any]) -> Any:
    objective.eval()
    try:
        with torch.no_grad():
            return run()
    finally:
        objective.train()
