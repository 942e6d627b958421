"""The norms, MLPs and rotary embeddings that the fused kernels can compute, each as a forward.

A forward takes first the module of kernels to run on: plain_kernels, torch_kernels or triton_kernels. Each linear layer
is called as a module, which LoRA, 4-bit weights and ZeRO-3's hooks rely on.

Finds out what a module computes, by running it on small random inputs beside each form that it might have.

No weight is read, so a model on the meta device gives the same answers.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import permutations, product
from typing import Any, NamedTuple

import torch
from torch import nn

from . import plain_kernels
from .linear import rebuildable
from .matmul import compute_dtype
from .replacing import functions_of, refers_to, undecorated

ROTARY_FUNCTION = "apply_rotary_pos_emb"
_WIDTH = 16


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


def form_of(module: nn.Module) -> Form | None:
    if refers_to(module, ROTARY_FUNCTION):
        match: Callable[[Any], Form | None] = _rotary_form
    elif next(module.children(), None) is None and _epsilon(module) is not None:
        match = _norm_form
    elif len(linear_children(module)) in (2, 3):
        match = _mlp_form
    else:
        return None
    # A module that is something else can fail in any way on these inputs.
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"), suppress(Exception):
        torch.default_generator.manual_seed(0)
        return match(module)
    return None


def linear_children(module: nn.Module) -> dict[str, Any]:
    """With or without an adapter."""
    return {name: child for name, child in module.named_children() if hasattr(child, "in_features")}


def arguments_of(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def _epsilon(module: nn.Module) -> float | None:
    return next((value for name, value in vars(module).items() if "eps" in name and isinstance(value, float)), None)


def _rows(width: int) -> torch.Tensor:
    """Small rows show a norm's epsilon, and large ones a limit on the activations."""
    return torch.randn(1, 8, width) * torch.logspace(-4, 2, 8)[:, None]


def _same(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    return ours.shape == theirs.shape and bool(((ours - theirs).norm(dim=-1) <= 1e-5 * theirs.norm(dim=-1)).all())


def _stand_in(module: Any, parameters: dict[str, torch.Tensor], children: dict[str, nn.Module]) -> Any:
    """The module with other parts, in training mode, where any dropout shows."""
    twin = copy.copy(module)
    twin._parameters = module._parameters | parameters
    twin._modules = {
        name: children[name] if name in children else copy.deepcopy(child) for name, child in module.named_children()
    }
    return twin.train()


def _norm_form(module: Any) -> Norm | None:
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    if set(shapes) - {"weight"} or arguments_of(module)[1:] not in ([], ["gate"]) or list(module.buffers()):
        return None
    (width,) = shapes.get("weight", [_WIDTH])
    twin = _stand_in(module, dict.fromkeys(shapes, torch.randn(width)), {})
    inputs = [_rows(width), torch.randn(1, 8, width)][: len(arguments_of(module))]
    expected = type(module).forward(twin, *inputs)
    # It holds the number of its groups, or their size.
    counts = [value for value in vars(module).values() if type(value) is int and value > 0 and width % value == 0]
    groups = sorted({1, *counts, *(width // count for count in counts)}) if shapes else [1]
    forms = (Norm(_epsilon(module) or 0.0, *choices) for choices in product((False, True), (False, True), groups))
    return next((form for form in forms if _same(form.forward(plain_kernels, twin, *inputs), expected)), None)


def _mlp_form(module: Any) -> Mlp | None:
    linear = linear_children(module)
    others = [child for name, child in module.named_children() if name not in linear]
    has_more = list(module.parameters(recurse=False)) or any(child.state_dict() for child in others)
    if has_more or len(arguments_of(module)) != 1:
        return None
    hidden = _rows(_WIDTH)
    for form in _mlp_candidates(linear):
        twin = mlp_stand_in(module, form, _WIDTH, _WIDTH, "cpu")
        if _same(form.forward(plain_kernels, twin, hidden), type(module).forward(twin, hidden)):
            return form
    return None


def mlp_stand_in(module: Any, form: Mlp, width: int, inner: int, device: str = "meta") -> Any:
    """The MLP with plain linear layers of other sizes."""
    first = 2 * inner if form.gate == form.up else inner
    layers = {name: nn.Linear(width, first, bias=False, device=device) for name in (form.gate, form.up)}
    return _stand_in(module, {}, layers | {form.down: nn.Linear(inner, width, bias=False, device=device)})


def gated_width(module: nn.Module) -> int:
    """The inner width of a module that has the layers of a gated MLP, or else 0. Nothing is run to find it."""
    linear = linear_children(module)
    form = next(_mlp_candidates(linear), None) if len(linear) in (2, 3) else None
    return linear[form.down].in_features if form else 0


def _mlp_candidates(linear: dict[str, Any]) -> Iterator[Mlp]:
    for (*first, down), gelu in product(permutations(linear), (False, True)):
        if sum(linear[name].out_features for name in first) == 2 * linear[down].in_features:
            yield Mlp(first[0], first[-1], down, gelu)


def _rotary_form(module: Any) -> Rotary | None:
    function = functions_of(module)[ROTARY_FUNCTION]
    signature = inspect.signature(undecorated(function))
    if list(signature.parameters)[-3:] != ["cos", "sin", "unsqueeze_dim"]:
        return None
    heads = torch.randn(len(signature.parameters) - 3, 1, 2, 3, _WIDTH)
    results = []
    for width in (_WIDTH, _WIDTH // 2, _WIDTH // 4):
        inputs = (*heads, *torch.randn(2, 1, 3, width), 1)
        with suppress(RuntimeError):  # A function that turns whole heads only.
            results.append((inputs, _stacked(function(*inputs))))
    for form in (Rotary(function, signature, half_angles) for half_angles in (False, True)):
        run = partial(form.forward, plain_kernels)
        if results and all(_same(_stacked(run(*inputs)), expected) for inputs, expected in results):
            return form
    return None


def _stacked(outputs: Any) -> torch.Tensor:
    """A rotary function's one or two results."""
    return torch.stack(outputs) if isinstance(outputs, tuple) else outputs
