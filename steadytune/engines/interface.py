"""What the loop and the checkpoints know of an engine, and what the engines share.

Dynamic loss scaling for fp16, by DeepSpeed's rule, so that its state moves between engines.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import nn

from ..data.batching.pack import Pack
from ..errors import RunError
from ..state import Counters, Kind, Slice

T = TypeVar("T")


class Update(NamedTuple):
    loss: float
    grad_norm: float  # Before clipping. Not finite if the update was withheld.


class Dropped(Exception):
    """A rank's passes failed. Every rank has dropped its gradient and raises this, so the run can go on."""

    def __init__(self, cause: str, here: bool) -> None:
        super().__init__(cause)
        self.here = here  # Whether this rank is one of those that failed.


class Engine(Protocol):
    replica: tuple[int, int]  # This rank's index among the ranks that hold the same slices, and their number.

    def keep(self, weights: bool, gradients: bool) -> None:
        """From the next step on, gather sharded weights, or reduce gradients, once a step and not each micro-batch."""

    def backward(self, pack: Pack, weight: float, last: bool) -> torch.Tensor:
        """Add `weight` times the pack's loss to the gradient, summed over ranks. Returns that share of the loss.

        The pack is still on the host.
        """

    def attempt(self, passes: Callable[[], T], recoverable: Callable[[Exception], bool]) -> T:
        """Run a step's forward and backward passes, and return their result.

        One device and DDP turn a `recoverable` error on any rank into `Dropped` on all. Under a sharded engine the
        error stays as it is, on its own rank: the others are inside a collective.
        """
        return passes()

    def update(self, loss: torch.Tensor, learning_rate: float) -> Update:
        """Sum `loss` over the ranks and, if it and the gradient are finite, take a step."""

    def infer(self, work: Pack | Callable[[], torch.Tensor]) -> torch.Tensor:
        """Run the objective in evaluation mode."""

    def slices(self, kind: Kind) -> Iterator[Slice]:
        """This rank's part of one kind of state, for each trained parameter."""

    def counters(self) -> Counters: ...

    def restored(self, counters: Counters) -> None:
        """Take up the state that has been written through `slices`."""

    def close(self) -> None: ...


def placed(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype, copy: bool) -> torch.Tensor:
    """Moved first and cast there. Asked for both at once, torch converts on the host, while the GPU waits."""
    moved = tensor.to(device)
    return moved.to(dtype, copy=copy and moved is tensor)


def rounded_by(dtype: torch.dtype, parameters: Mapping[str, nn.Parameter]) -> dict[str, torch.Tensor]:
    """The weights, as they were loaded, that would lose digits in `dtype`."""
    if dtype == torch.float32:
        return {}
    return {name: parameter.data for name, parameter in parameters.items() if parameter.dtype != dtype}


def write_weights(slices: Iterable[Slice], weights: Mapping[str, torch.Tensor]) -> None:
    """An optimizer starts from the model's 16-bit weights. This gives it those of `rounded_by` in full."""
    for part in slices:
        if part.name in weights:
            for piece in part.pieces():
                piece.write(weights[part.name].reshape(-1)[piece.start : piece.stop])


def infer(objective: nn.Module, run: Callable[[], Any]) -> Any:
    objective.eval()
    try:
        with torch.no_grad():
            return run()
    finally:
        objective.train()


@contextmanager
def optimizer_threads(offloaded: bool) -> Iterator[None]:
    """Lend an offloaded update this rank's share of the node's cores.

    torchrun sets OMP_NUM_THREADS to 1 unless the user has set it, and AdamW would then crawl while the GPUs wait.
    """
    if not offloaded or "TORCHELASTIC_RUN_ID" not in os.environ or torch.get_num_threads() > 1:
        yield
        return
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    torch.set_num_threads(max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1))
    try:
        yield
    finally:
        torch.set_num_threads(1)


def overflow_at_smallest_scale() -> RunError:
    advice = "Use --bf16, or a lower rate."
    return RunError(f"The fp16 gradient overflows even at the smallest loss scale. {advice}", on_every_rank=True)
