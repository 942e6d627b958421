"""The one view of training state that engines, checkpoints and importers share: flat slices, by parameter name."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, Protocol

import torch

Kind = Literal["weight", "exp_avg", "exp_avg_sq"]
KINDS: tuple[Kind, ...] = ("weight", "exp_avg", "exp_avg_sq")


class StateReader(Protocol):
    """Saved weights and Adam moments, readable in any slices whatever layout wrote them."""

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """The full shape of each trained parameter, named as in `model.named_parameters()`."""

    def read(self, kind: Kind, name: str, start: int, stop: int) -> torch.Tensor:
        """Elements `start` to `stop` of the flattened tensor, on the CPU. The caller copies and never writes to it."""


class Slice(NamedTuple):
    """Elements of a flattened tensor, from `start` on. `values` is a view, through which the state can be written."""

    name: str
    start: int
    values: torch.Tensor


class Counters(NamedTuple):
    adam_step: int
    loss_scale: dict[str, float] | None = None
