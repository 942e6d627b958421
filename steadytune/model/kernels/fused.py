"""Forwards on fused kernels for the norms, MLPs and attention layers of Llama and the families that copy them.

Each linear layer is called as a module, which LoRA, 4-bit weights and ZeRO-3's hooks rely on.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from . import torch_kernels
from .attention import Options, Packed, attend
from .cpu_linear import compute_dtype

_FAMILIES = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3")


def uses_triton(device: torch.device) -> bool:
    return device.type == "cuda"


def _kernels(device: torch.device) -> Any:
    if not uses_triton(device):
        return torch_kernels
    from . import triton_kernels

    return triton_kernels


def _norm(layer: Any, hidden: torch.Tensor) -> torch.Tensor:
    """In the computing dtype at once. Autocast would make, and keep, a 16-bit copy for each layer that reads it."""
    return _kernels(hidden.device).rms_norm(hidden, layer.weight, layer.variance_epsilon, compute_dtype(layer.weight))


def _mlp(layer: Any, hidden: torch.Tensor) -> torch.Tensor:
    return layer.down_proj(_kernels(hidden.device).swiglu(layer.gate_proj(hidden), layer.up_proj(hidden)))


def _attention(layer: Any, *positional: Any, **named: Any) -> tuple[torch.Tensor, None]:
    packed: Packed | None = named.get("packed")
    if packed is None:  # Generation, with its cache and mask.
        return type(layer).forward(layer, *positional, **named)
    hidden, (cosines, sines) = named["hidden_states"], named["position_embeddings"]
    query, key, value = (
        projection(hidden).view(hidden.shape[1], -1, layer.head_dim)
        for projection in (layer.q_proj, layer.k_proj, layer.v_proj)
    )
    if hasattr(layer, "q_norm"):
        query, key = layer.q_norm(query), layer.k_norm(key)
    query, key = _kernels(hidden.device).rotary(query, key, cosines[0], sines[0])
    window = getattr(layer, "sliding_window", getattr(layer.config, "sliding_window", None))
    options = Options(layer.scaling, window, dropout=layer.attention_dropout if layer.training else 0.0)
    output = attend(packed.kernel, query, key, value, packed.pack, options)
    return layer.o_proj(output.reshape(1, len(output), -1)), None


_PARTS: dict[str, Callable[..., Any]] = {"RMSNorm": _norm, "MLP": _mlp, "Attention": _attention}
_FORWARDS = {family + part: forward for family in _FAMILIES for part, forward in _PARTS.items()}


def fusible(model: nn.Module) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
    """Each module that has a fused forward, with that forward. Remote code may reuse a name for something else."""
    module: Any
    for module in model.modules():
        forward = _FORWARDS.get(type(module).__name__)
        stock = type(module).__module__.startswith("transformers.models.")
        if forward and stock and (forward is not _mlp or module.config.hidden_act == "silu"):
            yield module, partial(forward, module)


def fuse(model: nn.Module) -> None:
    for module, forward in fusible(model):
        module.forward = forward
