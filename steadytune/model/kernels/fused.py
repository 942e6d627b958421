"""Forwards on fused kernels for the norms, MLPs and attention layers of Llama and the families that copy them.

Each linear layer is called as a module, which LoRA, 4-bit weights and ZeRO-3's hooks rely on.
"""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from . import torch_kernels
from .attention import Options, Packed, attend
from .cpu_linear import compute_dtype

_FAMILIES = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3")

# The kernels, by the names that messages give them. A run uses those that have passed their start-up check.
NORM, ROTARY, SWIGLU, LOSS = "RMSNorm", "rotary embedding", "SwiGLU", "cross-entropy"
KERNELS = (NORM, ROTARY, SWIGLU, LOSS)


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
    # Under autocast a norm that is not fused gives fp32, and attention needs all three in one dtype.
    query, key, value = (each.to(compute_dtype(value)) for each in (query, key, value))
    query, key = _kernels(hidden.device).rotary(query, key, cosines[0], sines[0])
    window = getattr(layer, "sliding_window", getattr(layer.config, "sliding_window", None))
    options = Options(layer.scaling, window, dropout=layer.attention_dropout if layer.training else 0.0)
    output = attend(packed.kernel, query, key, value, packed.pack, options)
    return layer.o_proj(output.reshape(1, len(output), -1)), None


_KERNEL_OF_PART = {"RMSNorm": NORM, "MLP": SWIGLU, "Attention": ROTARY}
_KERNEL_OF_CLASS = {family + part: kernel for family in _FAMILIES for part, kernel in _KERNEL_OF_PART.items()}
_FORWARDS: dict[str, Callable[..., Any]] = {NORM: _norm, SWIGLU: _mlp, ROTARY: _attention}


def fusible(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Each module that has a fused forward, with the kernel that this forward runs on."""
    module: Any
    for module in model.modules():
        kernel = _KERNEL_OF_CLASS.get(type(module).__name__)
        if kernel is None or not type(module).__module__.startswith("transformers.models."):
            continue  # Remote code may reuse a name for something else.
        if kernel == SWIGLU and module.config.hidden_act != "silu":
            continue
        yield module, kernel


def fuse(model: nn.Module, kernels: Collection[str] = KERNELS) -> None:
    """Modules whose kernel is not among `kernels` keep their own forward."""
    for module, kernel in fusible(model):
        if kernel in kernels:
            module.forward = partial(_FORWARDS[kernel], module)
