"""The start-up checks of the fused kernels, FP8 and the recurrent layers' libraries, against the model's own code.

They take the modules' classes and shapes, and never their weights. Trained attention saturates on random inputs, and
then magnifies rounding until two correct 16-bit computations differ by a fifth.
"""

import copy
import logging
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from ...distributed.world import World
from ..families.recurrent import DELTA_RULE
from ..kernels import fused, linear_layers, plain_kernels, recurrent
from ..kernels.attention import Packed, per_segment
from ..kernels.grouped_experts import can_group, grouped_experts, stack_names
from ..kernels.linear import Dense, Fp8, embedding_forward, linear
from ..kernels.loss import LogitTransform, chunked_loss, plain_loss
from ..lora.experts import frozen_experts
from ..objective import head_bias
from ..parameters import make_resident
from .agreement import Disagreement, Trial, agree, pack_with_shared_prefix, passes, tolerance_for, with_random_weights

logger = logging.getLogger(__name__)

_TOKENS, _WIDTH, _RANK, _EXPERTS = 150, 256, 8, 3
_FP8_ROUNDING = 0.08  # Each factor keeps three bits, which moves a matmul by about 4%.
_HEAD_SIZE = 64  # Also the width of a norm that has no weight to tell its own.


def applicable_kernels(model: Any, device: torch.device, chunked: bool = True, packed: bool = True) -> list[str]:
    """Return the names of the fused kernels and installed libraries that the model could use on this device."""
    used = {fused.LINEAR, *(fused.kernel_name(pattern) for _, pattern in fused.matched_patterns(model))}
    if any(map(can_group, frozen_experts(model).values())):
        used.add(fused.EXPERTS)
    takes_loss = fused.uses_triton(device) and chunked  # Elsewhere the chunked loss runs on torch's own operations.
    logits = LogitTransform.from_config(model.config.get_text_config())
    if takes_loss and logits == LogitTransform() and head_bias(model.get_output_embeddings()) is None:
        used.add(fused.LOSS)
    libraries = _installed_libraries(model, device) if packed else []
    return [kernel for kernel in fused.KERNELS if kernel in used] + libraries


def verified_kernels(model: Any, kernels: Sequence[str], world: World, dtype: torch.dtype) -> frozenset[str]:
    """Return those of the named `kernels` that pass their check on every rank, and warn of the others."""
    if not fused.uses_triton(world.device):
        dtype = torch.float32  # A CPU may be slow in 16 bits.
    check = partial(check_fused_kernel, model=model, device=world.device, dtype=dtype)
    return frozenset(name for name in kernels if passes(f"the fused {name} kernel", partial(check, name), world))


def check_fused_kernel(kernel: str, model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Raise `Disagreement` unless the named kernel's outputs and gradients match the plain code's on this model."""
    if kernel not in fused.KERNELS:
        return _check_library(kernel, model, device, dtype)
    if kernel == fused.EXPERTS:  # Frozen stacks are always held in the computing dtype.
        return _check_experts(model, Trial(device, dtype, dtype))
    for trial in _trials_for(device, dtype):
        if kernel == fused.ROTARY:
            _check_rotary(trial)
        elif kernel == fused.LOSS:
            _check_loss(model.config.get_text_config().vocab_size, trial)
        elif kernel == fused.LINEAR:
            _check_linear(model, trial)
        else:
            _check_modules(kernel, model, trial)


def _trials_for(device: torch.device, dtype: torch.dtype) -> list[Trial]:
    """Return a trial for each way to compute in `dtype`: on weights in it, and on fp32 weights under autocast."""
    return [Trial(device, stored, dtype) for stored in dict.fromkeys([dtype, torch.float32])]


def _check_modules(kernel: str, model: Any, trial: Trial) -> None:
    """Check the fused `kernel` on one norm or MLP of each pattern and shape, against the module's own forward."""
    distinct = {}  # Single modules, since a whole block's residual would hide an error.
    for module, pattern in fused.matched_patterns(model):
        if fused.kernel_name(pattern) == kernel:
            distinct[pattern, *(each.shape for each in module.parameters())] = module, pattern
    for original, pattern in distinct.values():
        if isinstance(pattern, fused.Mlp):  # The kernel sees only the inner width, so the other can be narrow.
            inner, width = fused.linear_children(original)[pattern.down].in_features, _HEAD_SIZE
            original = fused.resized_mlp(original, pattern, width, inner)
        else:
            width = next((len(weight) for weight in original.parameters()), _HEAD_SIZE)
        module = with_random_weights(original, trial)
        inputs = [trial.noise(1, _TOKENS, width) for _ in fused.forward_arguments(module)]
        trial.compare(
            type(module).__name__,
            partial(pattern.forward, fused.kernels_for(trial.device), module, *inputs),
            partial(module, *inputs),
            [*inputs, *module.parameters()],
        )


def _check_loss(vocabulary: int, trial: Trial) -> None:
    """Check the fused cross-entropy against the plain one, on two whole chunks and a part of one."""
    hidden, weight = trial.noise(5, 8), trial.noise(vocabulary, 8)
    targets = torch.tensor([0, 1, vocabulary // 2, vocabulary - 2, vocabulary - 1], device=trial.device)
    counts, triton = torch.arange(1.0, 6.0, device=trial.device), fused.uses_triton(trial.device)
    trial.compare(
        "the loss",
        lambda: chunked_loss(hidden, weight, None, targets, counts, LogitTransform(), 1.0, triton, rows=2),
        lambda: plain_loss(hidden @ weight.t(), targets, counts),
        [hidden, weight],
    )


def _check_rotary(trial: Trial) -> None:
    """Check the fused RoPE against `plain_kernels`, on whole heads and on their first half."""
    heads = trial.noise(_TOKENS, 3, _HEAD_SIZE)
    for width in (_HEAD_SIZE, _HEAD_SIZE // 2):
        angles = trial.noise(_TOKENS, width).detach()
        ours, plain = (
            partial(kernels.rotary, heads, angles.cos(), angles.sin())
            for kernels in (fused.kernels_for(trial.device), plain_kernels)
        )
        trial.compare("the rotary embedding", ours, plain, [heads])


def _check_linear(model: nn.Module, trial: Trial) -> None:
    """Check the fused linear layer on the smallest LoRA layer of each kind, and on a layer and embedding that train."""
    adapted = linear_layers.adapted_layers(model)
    adapted.sort(key=lambda layer: -layer.in_features * layer.out_features)
    for original in {(type(each.base_layer), each.base_layer.bias is None): each for each in adapted}.values():
        layer = with_random_weights(original, trial)
        rows = trial.noise(1, _TOKENS, layer.in_features)
        ours = partial(linear_layers.adapted_forward, layer, Dense(layer.base_layer), rows)
        factors = [*layer.lora_A.parameters(), *layer.lora_B.parameters()]
        trial.compare("an adapted layer", ours, partial(layer, rows), [rows, *factors])

    rows, ids = trial.noise(_TOKENS, _WIDTH), torch.arange(_TOKENS, device=trial.device) % 7
    layer = with_random_weights(nn.Linear(_WIDTH, _WIDTH, device="meta"), trial)
    table = with_random_weights(nn.Embedding(7, _WIDTH, device="meta"), trial)
    _check_accumulation("a linear layer", partial(linear, Dense(layer)), layer, rows, trial)
    _check_accumulation("an embedding", partial(embedding_forward, table), table, ids, trial)


def _check_accumulation(what: str, ours: Any, layer: Any, inputs: torch.Tensor, trial: Trial) -> None:
    """Check that two backward passes of `ours` leave twice the layer's own gradient in its fp32 accumulator."""
    weight, upstream = layer.weight, trial.noise(_TOKENS, _WIDTH).detach()
    (expected,) = torch.autograd.grad(layer(inputs), weight, upstream)
    weight.grad_dtype = torch.float32
    weight.grad = torch.zeros_like(weight, dtype=torch.float32)
    make_resident(weight)
    for _ in range(2):
        with trial.autocast():
            output = ours(inputs)
        output.backward(upstream.to(output.dtype))
    agree(f"summed gradient of {what}", weight.grad, 2 * expected, trial.tolerance)


def check_fp8(device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless a LoRA layer in FP8 comes as close to the 16-bit one as FP8's rounding allows."""
    trial = Trial(device, dtype, dtype, tolerance=_FP8_ROUNDING + tolerance_for(dtype))
    layer = with_random_weights(nn.Linear(_WIDTH, 2 * _WIDTH, device="meta"), trial)
    rows, a, b = trial.noise(_TOKENS, _WIDTH), trial.noise(_RANK, _WIDTH), trial.noise(2 * _WIDTH, _RANK)
    layer.train().requires_grad_(False)
    ours, plain = (partial(linear, base(layer), rows, a, b, 0.01) for base in (Fp8, Dense))
    trial.compare("an FP8 layer", ours, plain, [rows, a, b])


def _check_experts(model: nn.Module, trial: Trial) -> None:
    """Check the grouped matmuls with adapters against the module's own forward, on a few experts of each class."""
    for original in {type(each): each for each in frozen_experts(model).values() if can_group(each)}.values():
        experts, adapters = _few_experts(original, trial), {}
        for name in stack_names(experts):
            inputs, outputs = getattr(experts, name).shape[1:][:: 1 if experts.is_transposed else -1]
            a, b = trial.noise(_EXPERTS, inputs, _RANK), trial.noise(_EXPERTS, _RANK, outputs)
            adapters[name] = (a.detach().mul_((inputs * _RANK) ** -0.5).requires_grad_(), b)
        hidden = trial.noise(_TOKENS, outputs)
        weights, chosen = trial.noise(_TOKENS, _EXPERTS).detach().softmax(1).topk(2)
        inputs = (hidden, chosen, weights.requires_grad_())
        trial.compare(
            type(experts).__name__,
            partial(grouped_experts, experts, adapters, *inputs),
            partial(_merged_experts_forward, experts, adapters, *inputs),
            [hidden, weights, *(factor for pair in adapters.values() for factor in pair)],
        )


def _few_experts(original: Any, trial: Trial) -> Any:
    """Return a copy of a module of experts that has only `_EXPERTS` of them, with random frozen weights."""
    experts = copy.copy(original)
    experts.num_experts, experts._parameters = _EXPERTS, {}
    for name, parameter in original.named_parameters(recurse=False):
        shape = getattr(parameter, "quant_state", parameter).shape[1:]
        values = trial.noise(_EXPERTS, *shape).detach().mul_(max(shape) ** -0.5)
        experts._parameters[name] = nn.Parameter(values, requires_grad=False)
    return experts


def _merged_experts_forward(
    experts: Any, adapters: dict[str, Any], hidden: torch.Tensor, chosen: Any, weights: Any
) -> torch.Tensor:
    """Run the experts' own forward with the adapters merged in. It is in fp32, so that only the other side rounds."""
    clone = copy.copy(experts)
    clone._parameters = {name: parameter.float() for name, parameter in experts._parameters.items()}
    with torch.autocast(hidden.device.type, enabled=False):
        for name, (a, b) in adapters.items():
            change = a.float() @ b.float()
            clone._parameters[name] = clone._parameters[name] + (change if experts.is_transposed else change.mT)
        return type(experts).forward(clone, hidden.float(), chosen, weights.float())


def _installed_libraries(model: Any, device: torch.device) -> list[str]:
    """Return the names of the installed libraries with kernels for the recurrent layers, and log any missing ones."""
    layers = recurrent.recurrent_layers(model) if fused.uses_triton(device) else []
    libraries = list(dict.fromkeys(library for layer in layers for library in recurrent.libraries_of(layer)))
    if missing := [library.name for library in libraries if not recurrent.is_installed(library)]:
        advice = "The recurrent layers lack some GPU kernels, and are slower: pip install --no-build-isolation %s"
        logger.info(advice, " ".join(missing))
    return [library.name for library in libraries if library.name not in missing]


def _check_library(name: str, model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Check a library's kernels against transformers' torch code, in each kind of recurrent layer that it serves.

    The layers have the model's shapes and call the library as training does, so the run reuses what this compiles.
    """
    kinds = {type(layer): layer for layer in recurrent.recurrent_layers(model)}.values()
    (library,) = {library for layer in kinds for library in recurrent.libraries_of(layer) if library.name == name}
    import_module(library.module)  # If this fails, transformers says nothing and runs its own arithmetic.
    if library == DELTA_RULE and _delta_rule_refuses_triton():
        raise Disagreement(
            "this version of it refuses Triton below 3.7.1 on Hopper GPUs. "
            "For several times the speed, run `pip install -U flash-linear-attention`, or install Triton 3.7.1 or later"
        )
    if library.compiles:
        logger.info("Checking %s. The first start compiles its kernels, which takes minutes.", name)
    for layer in kinds:
        if library in recurrent.libraries_of(layer):
            for trial in _trials_for(device, dtype):
                _check_recurrent(layer, name, model.config.get_text_config().hidden_size, trial)


def _delta_rule_refuses_triton() -> bool:
    """Tell whether flash-linear-attention would raise in its backward pass, after minutes of compiling.

    This mirrors the condition in its `chunk_bwd_dqkwg`, which the gated delta rule calls up to version 0.6.0, and
    which tilelang replaces where that is installed. transformers has imported these modules, if it uses them.
    """
    if not hasattr(sys.modules.get("fla.ops.gated_delta_rule.chunk"), "chunk_bwd_dqkwg") or find_spec("tilelang"):
        return False
    flags = sys.modules["fla.ops.common.chunk_o"]
    return flags.IS_NVIDIA_HOPPER and flags.TRITON_ABOVE_3_4_0 and not flags.TRITON_ABOVE_3_7_1


def _check_recurrent(original: nn.Module, library: str, width: int, trial: Trial) -> None:
    """Check one recurrent layer with the library against itself without, on a pack with a shared prefix."""
    layer = with_random_weights(_with_plain_children(original), trial)
    pack = pack_with_shared_prefix().to(trial.device)
    hidden = trial.noise(1, len(pack.input_ids), width)
    ours, plain = (
        partial(recurrent.forward, layer, hidden, packed=Packed(pack, per_segment, frozenset(kernels)))
        for kernels in ([library], [])
    )
    trial.compare(type(layer).__name__, ours, plain, [hidden, *layer.parameters()])


def _with_plain_children(layer: nn.Module) -> nn.Module:
    """Return a shallow copy of a layer without peft's wrappers, whose projections are `nn.Linear`s without weights."""
    plain = copy.copy(layer)
    plain._modules = {}
    child: Any
    for name, child in layer.named_children():
        child = getattr(child, "original_module", child)
        child = getattr(child, "base_layer", child)
        if hasattr(child, "in_features"):
            child = nn.Linear(child.in_features, child.out_features, child.bias is not None, device="meta")
        plain._modules[name] = child
    return plain
