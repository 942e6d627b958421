"""Runs a model in another dtype or on another device than its weights have, without converting it as a whole."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

# For some of a model's parameters, a function that gives the value to compute with instead.
Overrides = Mapping[torch.Tensor, Callable[[], torch.Tensor]]


class OneWeightAtATime(TorchFunctionMode):
    """Hands each operation its `weights` on `device` and in `dtype`, and keeps none of them. For use without gradients.

    So the model itself can stay mapped from its files in 16 bits, or with `overrides` hold no weights at all.
    `buffers` go to the device in their own dtype.
    """

    def __init__(
        self,
        weights: Iterable[torch.Tensor],
        dtype: torch.dtype,
        device: torch.device,
        overrides: Overrides | None = None,
        buffers: Iterable[torch.Tensor] = (),
    ) -> None:
        super().__init__()
        self._weights, self._buffers, self._overrides = set(weights), set(buffers), overrides or {}
        self._dtype, self._device = dtype, device

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, self._move_and_cast, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _move_and_cast(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor not in self._weights:
            return tensor.to(self._device) if tensor in self._buffers else tensor
        value = self._overrides[tensor]() if tensor in self._overrides else tensor
        moved = value.to(self._device)  # One call that also changed the dtype would convert on the host.
        return moved.to(self._dtype) if moved.is_floating_point() else moved
