"""What the loop and the checkpoints know of an engine, and the helpers that all engines share."""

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


class StepDropped(Exception):
    """Raised on every rank after a step has failed on some, and all have dropped its gradient. It can be redone."""

    def __init__(self, cause: str, here: bool) -> None:
        super().__init__(cause)
        self.here = here  # Whether this rank is one of those that failed.


class Engine(Protocol):
    """Runs the model's passes and its optimizer under one parallel layout. Every rank makes the same calls."""

    replica: tuple[int, int]  # This rank's index among the ranks that hold the same slices, and their number.

    def keep_between_micro_batches(self, weights: bool, gradients: bool) -> None:
        """Set whether sharded weights are gathered, and gradients reduced, once a step and not for each micro-batch."""

    def backward(self, pack: Pack, weight: float, last: bool) -> torch.Tensor:
        """Run a micro-batch forward and backward, accumulating the gradient of `weight` times its loss.

        Returns that weighted loss. The pack is still on the host, and `last` marks the step's last one.
        """

    def attempt(self, passes: Callable[[], T], recoverable: Callable[[Exception], bool]) -> T:
        """Run a step's forward and backward passes, and return their result.

        One device and DDP turn a `recoverable` error on any rank into `StepDropped` on all. Under a sharded engine the
        error stays as it is, on its own rank: the others are inside a collective.
        """
        return passes()

    def update(self, loss: torch.Tensor, learning_rate: float) -> Update:
        """Sum `loss` over the ranks and, if it and the gradient are finite, clip and take an optimizer step."""

    def infer(self, work: Pack | Callable[[], torch.Tensor]) -> torch.Tensor:
        """Return a pack's loss, or the result of a function that calls the model, in eval mode without gradients."""

    def slices(self, kind: Kind) -> Iterator[Slice]:
        """Yield this rank's shard of each trained parameter's weight or Adam moment, to read or to write."""

    def counters(self) -> Counters:
        """Return the optimizer's step count and the fp16 loss scale."""

    def finish_restore(self, counters: Counters) -> None:
        """Finish loading a checkpoint that was written through `slices`: set `counters`, and refresh the weights."""

    def close(self) -> None:
        """Release the engine's hooks and memory."""


def move_and_cast(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype, copy: bool) -> torch.Tensor:
    """Move `tensor` to `device`, and then cast it. Asked for both at once, torch casts on the host, which is slow."""
    moved = tensor.to(device)
    return moved.to(dtype, copy=copy and moved is tensor)


def rounded_by(dtype: torch.dtype, parameters: Mapping[str, nn.Parameter]) -> dict[str, torch.Tensor]:
    """Return the weights, as they were loaded, that would lose precision if cast to `dtype`."""
    if dtype == torch.float32:
        return {}
    return {name: parameter.data for name, parameter in parameters.items() if parameter.dtype != dtype}


def write_weights(slices: Iterable[Slice], weights: Mapping[str, torch.Tensor]) -> None:
    """Write the full-precision `weights` into an optimizer's master `slices`, which began as 16-bit copies."""
    for part in slices:
        if part.name in weights:
            for piece in part.pieces():
                piece.write(weights[part.name].reshape(-1)[piece.start : piece.stop])


def infer(objective: nn.Module, run: Callable[[], Any]) -> Any:
    """Call `run` without gradients and with the model in eval mode, and return to training mode."""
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


def smallest_loss_scale_error() -> RunError:
    advice = "Use --bf16, or a lower learning rate."
    return RunError(f"The fp16 gradient overflows even at the smallest loss scale. {advice}", on_every_rank=True)
