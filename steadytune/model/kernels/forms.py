"""The norms, MLPs and rotary embeddings that the fused kernels can compute, each as a forward.

A forward takes first the module of kernels to run on: plain_kernels, torch_kernels or triton_kernels. Each linear layer
is called as a module, which LoRA, 4-bit weights and ZeRO-3's hooks rely on.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .linear import rebuildable
from .matmul import compute_dtype


class Norm(NamedTuple):
    epsilon: float
    zero_centred: bool = False  # The scale is 1 + weight.
    gate_first: bool = False  # Where there is a gate: whether it comes before the norm, or after.
    groups: int = 1  # Parts of a row that are normalized each by itself.

    def forward(self, kernels: Any, layer: Any, hidden: torch.Tensor, gate: torch.Tensor | None = None) -> torch.Tensor:
        """In the computing dtype at once. Autocast would make, and keep, a 16-bit copy for each layer that reads it."""
        dtype, weight = compute_dtype(hidden), getattr(layer, "weight", None)
        if weight is not None and self.zero_centred:
            weight = 1 + weight.float()
        if gate is not None and self.gate_first:
            hidden = kernels.swiglu(gate.to(hidden.dtype), hidden)
        if weight is not None and self.groups == 1:
            hidden = kernels.rms_norm(hidden, weight, self.epsilon, dtype)
        else:
            groups = hidden.unflatten(-1, (self.groups, -1))
            hidden = kernels.rms_norm(groups, groups.new_ones(groups.shape[-1]), self.epsilon, dtype).flatten(-2)
            hidden = hidden if weight is None else hidden * weight.to(dtype)
        return hidden if gate is None or self.gate_first else kernels.swiglu(gate.to(dtype), hidden)


class Mlp(NamedTuple):
    """The names of its linear layers. Where `gate` and `up` are one layer, the gate is the first half of its output."""

    gate: str
    up: str
    down: str
    gelu: bool

    def forward(self, kernels: Any, layer: Any, hidden: torch.Tensor) -> torch.Tensor:
        gate = getattr(layer, self.gate)(hidden)
        gate, up = gate.chunk(2, dim=-1) if self.up == self.gate else (gate, getattr(layer, self.up)(hidden))
        activation = kernels.geglu if self.gelu else kernels.swiglu
        return getattr(layer, self.down)(rebuildable(activation, gate.contiguous(), up.contiguous()))


class Rotary(NamedTuple):
    """For the function that turns an attention layer's heads, of (queries, keys, cos, sin) or (heads, cos, sin)."""

    function: Callable[..., Any]
    signature: inspect.Signature
    half_angles: bool  # It is given each angle once, and not for both halves of a head.

    def forward(self, kernels: Any, *positional: Any, **named: Any) -> Any:
        call = self.signature.bind(*positional, **named)
        call.apply_defaults()
        *tensors, cosines, sines, heads_at = call.args
        if any(each is None for each in tensors):  # Some layers turn their queries alone, and give no keys.
            return self.function(*positional, **named)
        batch_of_one = cosines.dim() == 3 and all(each.dim() == 4 and len(each) == 1 for each in tensors)
        if not batch_of_one or heads_at not in (1, 2) or cosines.requires_grad:
            return self.function(*positional, **named)
        angles = [each[0].repeat(1, 2) if self.half_angles else each[0] for each in (cosines, sines)]
        turned = [
            kernels.rotary(each.transpose(heads_at, 2).squeeze(0), *angles)[None].transpose(heads_at, 2)
            for each in tensors
        ]
        return turned[0] if len(turned) == 1 else tuple(turned)


Form = Norm | Mlp | Rotary
