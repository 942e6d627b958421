"""The one view of training state that engines, checkpoints and importers share: flat slices, by parameter name."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Protocol

import torch

# The tensors that checkpoint format 1 holds for each parameter, all in fp32.
Kind = Literal["weight", "exp_avg", "exp_avg_sq"]
MOMENTS: tuple[Kind, ...] = ("exp_avg", "exp_avg_sq")
KINDS: tuple[Kind, ...] = ("weight", *MOMENTS)

_PIECE = 1 << 22  # Elements.


class StateReader(Protocol):
    """Saved weights and optimizer state, readable in any slices whatever layout wrote them."""

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """Return the full shape of each trained parameter, named as in `model.named_parameters()`."""

    def read(self, kind: Kind, name: str, start: int, stop: int) -> torch.Tensor:
        """Return elements `start` to `stop` of the flattened tensor, on the CPU. The caller must not write to them."""


class Encoding:
    """How fp32 values are stored in tensors. This base class stores them as they are."""

    def decode(self, tensors: tuple[torch.Tensor, ...]) -> torch.Tensor:
        """Return the fp32 values that the stored `tensors` stand for."""
        return tensors[0]

    def encode(self, values: torch.Tensor, offset: float | torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return tensors that store fp32 `values`. Rounding adds `offset` of a unit and truncates: 0.5 is nearest."""
        return (values,)


@dataclass(frozen=True)
class Slice:
    """Elements of a flattened tensor, from `start` on, which read and write as fp32 however an optimizer keeps them.

    The first dimension of each of `tensors` counts blocks, and the first tensor has an entry for each element. A slice
    can be cut only between blocks, which never cross a row of the parameter. In fp32, each element is a block.
    """

    name: str
    start: int
    tensors: tuple[torch.Tensor, ...]
    encoding: Encoding = field(default_factory=Encoding)

    def __len__(self) -> int:
        return self.tensors[0].numel()

    @property
    def stop(self) -> int:
        return self.start + len(self)

    @property
    def block(self) -> int:
        """Return the number of elements in one block."""
        return math.prod(self.tensors[0].shape[1:])

    def between(self, start: int, stop: int) -> "Slice":
        """Return a view of elements `start` to `stop` of the whole tensor, each rounded down to a block's start."""
        first, last = (max(index - self.start, 0) // self.block for index in (start, stop))
        tensors = tuple(tensor[first:last] for tensor in self.tensors)
        return replace(self, start=self.start + first * self.block, tensors=tensors)

    def pieces(self, size: int = _PIECE) -> Iterator["Slice"]:
        """Yield consecutive views of about `size` elements, so that each takes little memory in fp32."""
        size = max(size // self.block, 1) * self.block
        return (self.between(start, start + size) for start in range(self.start, self.stop, size))

    def read(self) -> torch.Tensor:
        """Return the values as flat fp32, on their device. This may be a copy or a view: use `write` to change them."""
        return self.encoding.decode(self.tensors).view(-1)

    def write(self, values: torch.Tensor, offset: float = 0.5) -> None:
        """Encode `values` and store them in place, rounded by `offset` as in `Encoding.encode`."""
        shaped = values.to(self.tensors[0].device).float().reshape(self.tensors[0].shape)
        for tensor, encoded in zip(self.tensors, self.encoding.encode(shaped, offset), strict=True):
            tensor.copy_(encoded)


class Counters(NamedTuple):
    adam_step: int
    loss_scale: dict[str, float] | None = None


def is_finite(values: torch.Tensor) -> bool:
    """Return whether no value is NaN or infinite. A sum is quickest, but may overflow, so a failure is rechecked."""
    return bool(values.sum().isfinite()) or bool(torch.stack(values.aminmax()).isfinite().all())
