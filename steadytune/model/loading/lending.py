"""Runs a model in another dtype or on another device than its weights have, without converting it as a whole."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

# Stand-ins for a model's parameters: each function gives the value to compute with.
Values = Mapping[torch.Tensor, Callable[[], torch.Tensor]]

# Values of a matrix that a CPU upcasts at a time. More would miss its cache, and fewer have its threads meet too often.
_PIECE = 1 << 22


class OneWeightAtATime(TorchFunctionMode):
    """Hands each operation its `weights` on `device` and in `dtype`, and keeps none of them. For use without gradients.

    So the model itself can stay mapped from its files in 16 bits, or with `values` hold no weights at all. `buffers` go
    to the device in their own dtype.
    """

    def __init__(
        self,
        weights: Iterable[torch.Tensor],
        dtype: torch.dtype,
        device: torch.device,
        values: Values | None = None,
        buffers: Iterable[torch.Tensor] = (),
    ) -> None:
        super().__init__()
        self._weights, self._buffers, self._values = set(weights), set(buffers), values or {}
        self._dtype, self._device = dtype, device

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        in_pieces = self._device.type == "cpu" and self._dtype == torch.float32
        if in_pieces and function is F.linear and not kwargs and args[1] in self._weights:
            inputs, weight, *bias = args
            return _linear_in_fp32(inputs, self._value(weight), *map(self._lent, bias))
        args, kwargs = tree_map_only(torch.Tensor, self._lent, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _value(self, weight: torch.Tensor) -> torch.Tensor:
        return self._values[weight]() if weight in self._values else weight

    def _lent(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor not in self._weights:
            return tensor.to(self._device) if tensor in self._buffers else tensor
        moved = self._value(tensor).to(self._device)  # One call that also changed the dtype would convert on the host.
        return moved.to(self._dtype) if moved.is_floating_point() else moved


def _linear_in_fp32(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`F.linear` with the weight upcast in pieces. For a few tokens, a whole copy takes far longer than the matmul."""
    if weight.dtype == torch.float32 or weight.dim() != 2:
        return F.linear(inputs, weight.float(), bias)
    columns = inputs.reshape(-1, inputs.shape[-1]).t()  # (in_features, tokens)
    pieces = weight.split(max(_PIECE // weight.shape[1], 1))
    buffer = torch.empty(pieces[0].shape)
    outputs = torch.cat([buffer[: len(piece)].copy_(piece) @ columns for piece in pieces])  # (out_features, tokens)
    outputs = outputs.t().contiguous().view(*inputs.shape[:-1], len(weight))
    return outputs if bias is None else outputs + bias
