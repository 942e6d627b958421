"""What engines and the memory estimate know of an optimizer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple

import torch
from torch import nn

from ..config.hardware import Precision
from ..distributed.world import World
from ..schedule import Plan
from ..state import Kind, Slice

# For a parameter, or a tensor that is sharded as one: where this rank's rows start in the flat tensor, and those rows.
Local = Callable[[torch.Tensor], tuple[int, torch.Tensor]]


class Cost(NamedTuple):
    """Bytes for each trained parameter, before any sharding."""

    weight: float
    gradient: float
    state: float


class Optimizer(ABC):
    """The class says what it needs before a model is loaded. An instance keeps the state of one rank's parameters."""

    name: ClassVar[str]
    steps = 0  # Updates so far, for the bias correction.

    def __init__(self, parameters: Mapping[str, nn.Parameter], plan: Plan, local: Local) -> None:
        """Create zeroed state for parameters that are on their device already, in `weight_dtype`."""
        self._parameters, self._plan, self._local = parameters, plan, local

    @staticmethod
    def weight_dtype(precision: Precision) -> torch.dtype:
        """Return the dtype that the model's trained parameters must have. Their gradients are always fp32."""
        return torch.float32

    @staticmethod
    @abstractmethod
    def cost(precision: Precision) -> Cost: ...

    @abstractmethod
    def step(self, learning_rate: float, gradient_scale: float = 1.0) -> None:
        """Update the weights from their summed gradients, times `gradient_scale`, which clips and unscales them."""

    def compile(self, world: World) -> None:  # noqa: B027
        """Make the update one GPU kernel, if it is not one yet and that passes its check. Every rank calls this."""

    @abstractmethod
    def slice(self, kind: Kind, name: str) -> Slice:
        """Return this rank's part of a parameter's weight or of one of its moments, to read or write as fp32."""

    @abstractmethod
    def close(self) -> None:
        """Free the state."""


def takes_weight_decay(parameter: nn.Parameter) -> bool:
    """Return whether the parameter has several dimensions, unlike norms and biases. ZeRO-3 keeps its shape aside."""
    return len(getattr(parameter, "ds_shape", parameter.shape)) > 1
