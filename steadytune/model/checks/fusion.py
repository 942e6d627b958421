"""The start-up check of the fused kernels, on each rank's device, against the model's own modules.

It takes the modules' classes and shapes, and never their weights. Trained attention saturates on random inputs, and
then magnifies rounding until two correct 16-bit computations differ by a fifth.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ...distributed.world import World
from ..kernels import fused, plain_kernels
from ..kernels.forms import Form, Mlp, arguments_of, linear_children, mlp_stand_in
from ..kernels.loss import Logits, chunked_loss, plain_loss
from ..objective import head_bias
from .agreement import Trial, passing_kernels, trials_in, with_random_weights
from .linear import check_experts, check_linear, grouped_modules

_POSITIONS = 150
_HEAD_SIZE = 64  # Also the width of a norm that has no weight to tell its own.


def kernels_of(model: Any, device: torch.device, chunked: bool = True) -> list[str]:
    """The fused kernels that the model has a use for on this device."""
    used = {fused.LINEAR, *(fused.kernel_of(form) for _, form in fused.forms(model))}
    if grouped_modules(model):
        used.add(fused.EXPERTS)
    takes_loss = fused.uses_triton(device) and chunked  # Elsewhere the chunked loss runs on torch's own operations.
    logits = Logits.of(model.config.get_text_config())
    if takes_loss and logits == Logits() and head_bias(model.get_output_embeddings()) is None:
        used.add(fused.LOSS)
    return [kernel for kernel in fused.KERNELS if kernel in used]


def sound_kernels(model: Any, kernels: Sequence[str], world: World, dtype: torch.dtype) -> frozenset[str]:
    """Those of `kernels` that pass on every rank."""
    if not fused.uses_triton(world.device):
        dtype = torch.float32  # A CPU may be slow in 16 bits.
    return passing_kernels(kernels, partial(check_fused_kernel, model=model, device=world.device, dtype=dtype), world)


def check_fused_kernel(kernel: str, model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Raises `Disagreement` unless the kernel's outputs and gradients are the plain ones, at this model's widths."""
    trials: dict[Any, Callable[[Trial], None]] = {}  # One for each shape.
    for module, form in fused.forms(model) if kernel in (fused.NORM, fused.SWIGLU, fused.GEGLU) else ():
        if fused.kernel_of(form) == kernel:
            trials[form, *(each.shape for each in module.parameters())] = partial(_check_module, module, form)
    if kernel == fused.ROTARY:
        trials[kernel] = _check_rotary
    if kernel == fused.LOSS:
        trials[kernel] = partial(_check_loss, model.config.get_text_config().vocab_size)
    if kernel == fused.LINEAR:
        trials[kernel] = partial(check_linear, model)
    if kernel == fused.EXPERTS:  # Frozen stacks are always held in the computing dtype.
        check_experts(model, Trial(device, dtype, dtype))
    for trial in trials_in(device, dtype):
        for run in trials.values():
            run(trial)


def _check_loss(vocabulary: int, trial: Trial) -> None:
    """On two whole chunks and a part of one."""
    hidden, weight = trial.noise(5, 8), trial.noise(vocabulary, 8)
    targets = torch.tensor([0, 1, vocabulary // 2, vocabulary - 2, vocabulary - 1], device=trial.device)
    counts, triton = torch.arange(1.0, 6.0, device=trial.device), fused.uses_triton(trial.device)
    trial.compare(
        "the loss",
        lambda: chunked_loss(hidden, weight, None, targets, counts, Logits(), 1.0, triton, rows=2),
        lambda: plain_loss(hidden @ weight.t(), targets, counts),
        [hidden, weight],
    )


def _check_module(original: Any, form: Form, trial: Trial) -> None:
    """A norm or an MLP by itself, since the residual stream of a whole block would hide a small part's error."""
    if isinstance(form, Mlp):  # The kernel sees only the inner width, so the layers around it are narrow stand-ins.
        inner, width = linear_children(original)[form.down].in_features, _HEAD_SIZE
        original = mlp_stand_in(original, form, width, inner)
    else:
        width = next((len(weight) for weight in original.parameters()), _HEAD_SIZE)
    module = with_random_weights(original, trial.generator, trial.stored)
    inputs = [trial.noise(1, _POSITIONS, width) for _ in arguments_of(module)]
    trial.compare(
        type(module).__name__,
        partial(form.forward, fused.kernels_for(trial.device), module, *inputs),
        partial(module, *inputs),
        [*inputs, *module.parameters()],
    )


def _check_rotary(trial: Trial) -> None:
    """On whole heads, and on their first half. `plain_kernels` has been held to the model's function already."""
    heads = trial.noise(_POSITIONS, 3, _HEAD_SIZE)
    for width in (_HEAD_SIZE, _HEAD_SIZE // 2):
        angles = trial.noise(_POSITIONS, width).detach()
        ours, plain = (
            partial(kernels.rotary, heads, angles.cos(), angles.sin())
            for kernels in (fused.kernels_for(trial.device), plain_kernels)
        )
        trial.compare("the rotary embedding", ours, plain, [heads])
