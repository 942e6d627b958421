"""The start-up check of the fused kernels, on each rank's device, against the model's own modules.

It takes the modules' classes and shapes, and never their weights. Trained attention saturates on random inputs, and
then magnifies rounding until two correct 16-bit computations differ by a fifth.
"""

import copy
import logging
from functools import partial
from typing import Any

import torch
from torch import nn

from ...distributed.world import World
from ..kernels import fused
from ..kernels.attention import IMPLEMENTATION, Kernel, Packed
from ..kernels.loss import Logits, chunked_loss, plain_loss
from .agreement import agree, pack_with_shared_prefix, problem_on_any_rank, rounding

logger = logging.getLogger(__name__)

_TF32_ROUNDING = 3e-3  # TF32, if it is on, magnifies the last bits in which two fp32 computations differ.
_GRADIENT_SAMPLE = 1 << 20  # Elements of each weight's gradient. The whole of a 7B MLP's would take gigabytes.


def sound_kernels(model: Any, attention: Kernel, world: World, dtype: torch.dtype) -> frozenset[str]:
    """The fused kernels that `model` has a use for, and that pass on every rank."""
    triton = fused.uses_triton(world.device)
    if not triton:
        dtype = torch.float32  # A CPU may be slow in 16 bits.
    sound = []
    for kernel in _kernels_of(model, world.device):
        check = partial(check_fused_kernel, kernel, model, attention, world.device, dtype)
        if problem := problem_on_any_rank(check, world):
            logger.warning("Not using the fused %s kernel: %s.", kernel, problem)
        else:
            sound.append(kernel)
    if triton and sound:
        logger.info("Running on Triton kernels: %s.", ", ".join(sound))
    return frozenset(sound)


def _kernels_of(model: Any, device: torch.device) -> list[str]:
    used = {kernel for _, kernel in fused.fusible(model)}
    if fused.uses_triton(device):  # Elsewhere the chunked loss runs on torch's own operations.
        used.add(fused.LOSS)
    return [kernel for kernel in fused.KERNELS if kernel in used]


def check_fused_kernel(kernel: str, model: Any, attention: Kernel, device: torch.device, dtype: torch.dtype) -> None:
    """Raises `Disagreement` unless the kernel's outputs and gradients are the plain ones, at this model's widths."""
    if kernel == fused.LOSS:
        check_loss(len(model.get_output_embeddings().weight), device, dtype)
        return
    one_of_each_shape = {
        (type(module), *(parameter.shape for parameter in module.parameters())): module
        for module, its_kernel in fused.fusible(model)
        if its_kernel == kernel
    }
    for module in one_of_each_shape.values():
        _check_module(module, kernel, model, attention, device, dtype)


def check_loss(vocabulary: int, device: torch.device, dtype: torch.dtype) -> None:
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (
        torch.randn(rows, 8, generator=generator).to(device, dtype).requires_grad_() for rows in (4, vocabulary)
    )
    targets = torch.tensor([0, 1, vocabulary // 2, vocabulary - 1], device=device)
    counts = torch.arange(1.0, 5.0, device=device)
    ours = chunked_loss(hidden, weight, None, targets, counts, Logits(), 1.0, fused.uses_triton(device))
    plain = plain_loss(hidden @ weight.t(), targets, counts)
    results = ([loss.detach(), *torch.autograd.grad(loss, (hidden, weight))] for loss in (ours, plain))
    for what, mine, theirs in zip(("loss", "hidden states' gradient", "head's gradient"), *results, strict=True):
        agree(what, mine, theirs, rounding(dtype))


def _check_module(
    original: Any, kernel: str, model: Any, attention: Kernel, device: torch.device, dtype: torch.dtype
) -> None:
    """A module by itself, since the residual stream of a whole block would hide a small part's error."""
    generator = torch.Generator(device).manual_seed(0)
    module = _with_random_weights(original, generator, dtype)
    pack = pack_with_shared_prefix().to(device)
    width = len(module.weight) if kernel == fused.NORM else module.config.hidden_size
    hidden, upstream = torch.randn(2, 1, len(pack.input_ids), width, generator=generator, device=device).to(dtype)
    context = {}
    if kernel == fused.ROTARY:
        module.config._attn_implementation = IMPLEMENTATION
        angles = copy.deepcopy(model.base_model.rotary_emb).to(device)(hidden, pack.position_ids[None])
        context = {"position_embeddings": angles, "attention_mask": None, "packed": Packed(pack, attention)}
    plain = _output_and_gradients(module, hidden, upstream, context)
    fused.fuse(module, [kernel])  # Qwen3's attention holds norms, whose kernel is not the one on trial.
    ours = _output_and_gradients(module, hidden, upstream, context)
    for what, mine, theirs in zip(("output", "input's gradient", "weights' gradient"), ours, plain, strict=True):
        agree(f"{what} of {type(module).__name__}", mine, theirs, max(rounding(dtype), _TF32_ROUNDING))


def _with_random_weights(module: nn.Module, generator: torch.Generator, dtype: torch.dtype) -> Any:
    """A copy on the generator's device, whose layers keep unit noise at about unit size."""
    replacements = {}
    for name, parameter in module.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator, device=generator.device)
        if parameter.dim() > 1:
            values = noise.mul_(parameter.shape[-1] ** -0.5)
        elif name.endswith("bias"):
            values = 0.2 * noise
        else:  # A norm's weight.
            values = 1 + 0.2 * noise
        replacements[id(parameter)] = nn.Parameter(values.to(dtype))
    # deepcopy takes what its memo holds for an object as that object's copy, so the weights are never read.
    return copy.deepcopy(module, replacements).eval()


def _output_and_gradients(
    module: nn.Module, hidden: torch.Tensor, upstream: torch.Tensor, context: dict[str, Any]
) -> list[torch.Tensor]:
    hidden = hidden.clone().requires_grad_()
    output = module(hidden_states=hidden, **context)[0] if context else module(hidden)
    d_hidden, *d_weights = torch.autograd.grad(output, [hidden, *module.parameters()], upstream)
    return [output.detach(), d_hidden, torch.cat([each.flatten()[:_GRADIENT_SAMPLE] for each in d_weights])]
