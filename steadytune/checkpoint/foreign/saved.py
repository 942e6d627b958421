"""Tensors that stay on disk until a slice is asked for, and the optimizer state that is made of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ...state import Kind

MOMENTS: tuple[Kind, ...] = ("exp_avg", "exp_avg_sq")


class Unreadable(Exception):
    """Part of a checkpoint cannot be used. The message is a clause that says why; the caller knows what follows."""


@dataclass(frozen=True)
class Saved:
    shape: tuple[int, ...]
    read: Callable[[int, int], torch.Tensor]
    """Elements `start` to `stop` of the flattened tensor."""


@dataclass(frozen=True)
class AdamState:
    moments: dict[Kind, dict[str, Saved]]
    step: int


def from_tensor(tensor: torch.Tensor) -> Saved:
    return from_pieces(tensor.shape, [tensor])


def from_pieces(shape: Sequence[int], pieces: Sequence[torch.Tensor]) -> Saved:
    """The tensor whose elements are those of `pieces`, laid end to end."""

    def read(start: int, stop: int) -> torch.Tensor:
        parts = cut(pieces, start, stop)
        return parts[0] if len(parts) == 1 else torch.cat(parts or [torch.empty(0)])

    return Saved(tuple(shape), read)


def zeros(shape: Sequence[int]) -> Saved:
    return Saved(tuple(shape), lambda start, stop: torch.zeros(stop - start))


def cut(pieces: Sequence[torch.Tensor], start: int, stop: int) -> list[torch.Tensor]:
    """Views that make up elements `start` to `stop` of `pieces` laid end to end. No data is touched."""
    parts, offset = [], 0
    for piece in pieces:
        low, high = max(start - offset, 0), min(stop - offset, piece.numel())
        if low < high:
            parts.append(piece.detach().reshape(-1)[low:high])
        offset += piece.numel()
    return parts
