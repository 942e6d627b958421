"""Puts a model's norms, MLPs and RoPE on fused kernels, matching each module to a pattern by what it computes.

A pattern's `forward` takes first the kernels to run on: plain_kernels, torch_kernels or triton_kernels. It calls each
linear layer as a module, which LoRA, 4-bit weights and ZeRO-3's hooks rely on.
"""

import copy
import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import permutations, product
from typing import Any, NamedTuple

import torch
from torch import nn

from ..families.wrappers import language_model
from . import plain_kernels, torch_kernels
from .linear import recomputable
from .matmul import compute_dtype
from .recurrent import recurrent_layers
from .replacing import Forwards, forward_uses_global, globals_replaced, module_globals, undecorated

# The kernels, by the names that messages give them. A run uses those that have passed their start-up check.
NORM, ROTARY, SWIGLU, GEGLU, LOSS = "RMSNorm", "rotary embedding", "SwiGLU", "GeGLU", "cross-entropy"
LINEAR, EXPERTS = "linear layers", "experts"
KERNELS = (NORM, ROTARY, SWIGLU, GEGLU, LOSS, LINEAR, EXPERTS)

_ROTARY_FUNCTION = "apply_rotary_pos_emb"
_WIDTH = 16  # Of the random inputs on which modules are matched.


class Norm(NamedTuple):
    epsilon: float
    zero_centred: bool = False  # The scale is 1 + weight.
    gate_first: bool = False  # Where there is a gate: whether it comes before the norm, or after.
    groups: int = 1  # Parts of a row that are normalized each by itself.

    def forward(self, kernels: Any, layer: Any, hidden: torch.Tensor, gate: torch.Tensor | None = None) -> torch.Tensor:
        """Apply the layer's RMSNorm and any gate, in the computing dtype so that autocast keeps no copies of it."""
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
    """A gated MLP, by its layers' names. Where `gate` and `up` are one layer, the gate is its output's first half."""

    gate: str
    up: str
    down: str
    gelu: bool

    def forward(self, kernels: Any, layer: Any, hidden: torch.Tensor) -> torch.Tensor:
        """Compute the layer's `down(activation(gate(hidden)) * up(hidden))`, with a fused activation."""
        gate = getattr(layer, self.gate)(hidden)
        gate, up = gate.chunk(2, dim=-1) if self.up == self.gate else (gate, getattr(layer, self.up)(hidden))
        activation = kernels.geglu if self.gelu else kernels.swiglu
        return getattr(layer, self.down)(recomputable(activation, gate.contiguous(), up.contiguous()))


class Rotary(NamedTuple):
    """A model's function that applies RoPE, to (queries, keys, cos, sin) or to (heads, cos, sin)."""

    function: Callable[..., Any]
    signature: inspect.Signature
    half_angles: bool  # Whether cos and sin hold each angle once, and not once for each half of a head.

    def forward(self, kernels: Any, *positional: Any, **named: Any) -> Any:
        """Apply RoPE with the fused kernel, or with the model's own function for arguments that the kernel lacks."""
        call = self.signature.bind(*positional, **named)
        call.apply_defaults()
        *tensors, cosines, sines, heads_dim = call.args
        # Some layers apply RoPE to their queries alone, and give None for the keys.
        batch_of_one = all(each is not None and each.dim() == 4 and len(each) == 1 for each in tensors)
        if not batch_of_one or cosines.dim() != 3 or heads_dim not in (1, 2) or cosines.requires_grad:
            return self.function(*positional, **named)
        angles = [each[0].repeat(1, 2) if self.half_angles else each[0] for each in (cosines, sines)]
        rotated = [
            kernels.rotary(each.transpose(heads_dim, 2).squeeze(0), *angles)[None].transpose(heads_dim, 2)
            for each in tensors
        ]
        return rotated[0] if len(rotated) == 1 else tuple(rotated)


Pattern = Norm | Mlp | Rotary


def uses_triton(device: torch.device) -> bool:
    return device.type == "cuda"


def kernels_for(device: torch.device) -> Any:
    """Return the module of fused kernels for the device: `triton_kernels` on a GPU, else `torch_kernels`."""
    if not uses_triton(device):
        return torch_kernels
    from . import triton_kernels

    return triton_kernels


def forwards(model: nn.Module, kernels: Collection[str]) -> Forwards:
    """Return a fused forward for each norm, MLP and attention layer whose kernel is among `kernels`."""
    replacements: Forwards = {}
    for module, pattern in matched_patterns(model) if kernels else ():
        if kernel_name(pattern) in kernels:
            forward: Any = _attention_forward if isinstance(pattern, Rotary) else _fused_forward
            replacements[module] = partial(forward, pattern, module)
    return replacements


def _fused_forward(pattern: Norm | Mlp, layer: nn.Module, *positional: Any, **named: Any) -> torch.Tensor:
    """Run a norm or an MLP on the fused kernels of its input's device."""
    hidden, *others = (*positional, *named.values())  # Modules have various names for their input.
    return pattern.forward(kernels_for(hidden.device), layer, hidden, *others)


def _attention_forward(pattern: Rotary, layer: nn.Module, *positional: Any, **named: Any) -> Any:
    """Run an attention layer's own forward, with its RoPE function replaced by the fused one."""

    def apply_rope(heads: torch.Tensor, *others: Any, **options: Any) -> Any:
        return pattern.forward(kernels_for(heads.device), heads, *others, **options)

    with globals_replaced(layer, {_ROTARY_FUNCTION: apply_rope}):
        return type(layer).forward(layer, *positional, **named)


def kernel_name(pattern: Pattern) -> str:
    if isinstance(pattern, Mlp):
        return GEGLU if pattern.gelu else SWIGLU
    return NORM if isinstance(pattern, Norm) else ROTARY


def matched_patterns(model: nn.Module) -> Iterator[tuple[nn.Module, Pattern]]:
    """Yield each module of the language model that a fused kernel can compute, with its pattern."""
    cached: dict[Any, Pattern | None] = {}  # Modules that are alike are matched once.
    recurrent = set(recurrent_layers(model))  # Their forward is taken already.
    for module in language_model(model).modules():
        settings = [(name, value) for name, value in vars(module).items() if isinstance(value, int | float | str)]
        parts = [(type(part), part.extra_repr()) for part in (module, *module.children())]
        key = (*settings, *parts, *(parameter.shape for parameter in module.parameters(recurse=False)))
        if key not in cached:
            cached[key] = _match_pattern(module)
        if (pattern := cached[key]) is not None and module not in recurrent:
            yield module, pattern


def _match_pattern(module: nn.Module) -> Pattern | None:
    """Return the pattern that computes what the module does, or None. Both run on random weights and inputs."""
    # A module that is something else can fail in any way on these inputs.
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"), suppress(Exception):
        torch.default_generator.manual_seed(0)
        if forward_uses_global(module, _ROTARY_FUNCTION):
            return _match_rotary(module)
        if next(module.children(), None) is None and _epsilon(module) is not None:
            return _match_norm(module)
        if len(linear_children(module)) in (2, 3):
            return _match_mlp(module)
    return None


def linear_children(module: nn.Module) -> dict[str, Any]:
    """Return the module's direct children that are linear layers, with or without an adapter, by name."""
    return {name: child for name, child in module.named_children() if hasattr(child, "in_features")}


def forward_arguments(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def _epsilon(module: nn.Module) -> float | None:
    """Return the module's first float attribute with "eps" in its name, or None."""
    return next((value for name, value in vars(module).items() if "eps" in name and isinstance(value, float)), None)


def _test_rows(width: int) -> torch.Tensor:
    """Return (1, 8, width) random rows, from tiny ones that show a norm's epsilon to large ones that show a clamp."""
    return torch.randn(1, 8, width) * torch.logspace(-4, 2, 8)[:, None]


def _is_close(ours: Any, theirs: Any) -> bool:
    """Return whether two tensors, or two tuples of them, are equal in each row to fp32's rounding."""
    ours = torch.stack(ours) if isinstance(ours, tuple) else ours
    theirs = torch.stack(theirs) if isinstance(theirs, tuple) else theirs
    return ours.shape == theirs.shape and bool(((ours - theirs).norm(dim=-1) <= 1e-5 * theirs.norm(dim=-1)).all())


def _copy_with(module: Any, parameters: dict[str, torch.Tensor], children: dict[str, nn.Module]) -> Any:
    """Return a copy of the module with these parameters and children, in training mode, where any dropout shows."""
    clone = copy.copy(module)
    clone._parameters = module._parameters | parameters
    clone._modules = {
        name: children[name] if name in children else copy.deepcopy(child) for name, child in module.named_children()
    }
    return clone.train()


def _match_norm(module: Any) -> Norm | None:
    """Return the `Norm` that gives the module's output on random inputs, or None."""
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    if set(shapes) - {"weight"} or forward_arguments(module)[1:] not in ([], ["gate"]) or list(module.buffers()):
        return None
    (width,) = shapes.get("weight", [_WIDTH])
    clone = _copy_with(module, dict.fromkeys(shapes, torch.randn(width)), {})
    inputs = [_test_rows(width), torch.randn(1, 8, width)][: len(forward_arguments(module))]
    expected = type(module).forward(clone, *inputs)
    # It holds the number of its groups, or their size.
    counts = [value for value in vars(module).values() if type(value) is int and value > 0 and width % value == 0]
    groups = sorted({1, *counts, *(width // count for count in counts)}) if shapes else [1]
    candidates = (Norm(_epsilon(module) or 0.0, *choices) for choices in product((False, True), (False, True), groups))
    return next((norm for norm in candidates if _is_close(norm.forward(plain_kernels, clone, *inputs), expected)), None)


def _match_mlp(module: Any) -> Mlp | None:
    """Return the `Mlp` that gives the module's output on random inputs, or None."""
    linear = linear_children(module)
    others = [child for name, child in module.named_children() if name not in linear]
    has_more = list(module.parameters(recurse=False)) or any(child.state_dict() for child in others)
    if has_more or len(forward_arguments(module)) != 1:
        return None
    hidden = _test_rows(_WIDTH)
    for pattern in _mlp_candidates(linear):
        clone = resized_mlp(module, pattern, _WIDTH, _WIDTH, "cpu")
        if _is_close(pattern.forward(plain_kernels, clone, hidden), type(module).forward(clone, hidden)):
            return pattern
    return None


def resized_mlp(module: Any, pattern: Mlp, width: int, inner: int, device: str = "meta") -> Any:
    """Return a copy of a gated MLP with new plain linear layers, of hidden size `width` and inner size `inner`."""
    first = 2 * inner if pattern.gate == pattern.up else inner
    layers = {name: nn.Linear(width, first, bias=False, device=device) for name in (pattern.gate, pattern.up)}
    return _copy_with(module, {}, layers | {pattern.down: nn.Linear(inner, width, bias=False, device=device)})


def gated_width(module: nn.Module) -> int:
    """Return the intermediate size of a module whose layers have a gated MLP's shapes, or else 0."""
    linear = linear_children(module)
    pattern = next(_mlp_candidates(linear), None) if len(linear) in (2, 3) else None
    return linear[pattern.down].in_features if pattern else 0


def _mlp_candidates(linear: dict[str, Any]) -> Iterator[Mlp]:
    """Yield each assignment of these layers to gate, up and down that fits their sizes, with each activation."""
    for (*first, down), gelu in product(permutations(linear), (False, True)):
        if sum(linear[name].out_features for name in first) == 2 * linear[down].in_features:
            yield Mlp(first[0], first[-1], down, gelu)


def _match_rotary(module: Any) -> Rotary | None:
    """Return the `Rotary` that matches the RoPE function which an attention module calls, or None."""
    function = module_globals(module)[_ROTARY_FUNCTION]
    signature = inspect.signature(undecorated(function))
    if list(signature.parameters)[-3:] != ["cos", "sin", "unsqueeze_dim"]:
        return None
    heads = torch.randn(len(signature.parameters) - 3, 1, 2, 3, _WIDTH)
    results = []
    for width in (_WIDTH, _WIDTH // 2, _WIDTH // 4):
        inputs = (*heads, *torch.randn(2, 1, 3, width), 1)
        with suppress(RuntimeError):  # A function that does not support partial RoPE.
            results.append((inputs, function(*inputs)))
    for pattern in (Rotary(function, signature, half_angles) for half_angles in (False, True)):
        run = partial(pattern.forward, plain_kernels)
        if results and all(_is_close(run(*inputs), expected) for inputs, expected in results):
            return pattern
    return None
