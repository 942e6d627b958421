"""The start-up check of the fused kernels, on each rank's device, against the model's own modules."""

import copy
import logging
from typing import Any

import torch
from torch import nn

from ...distributed.world import World
from ..architecture import blocks
from ..kernels import fused
from ..kernels.attention import IMPLEMENTATION, Kernel, Packed
from ..kernels.loss import Logits, chunked_loss, plain_loss
from .agreement import agree, pack_with_shared_prefix, problem_on_any_rank, rounding

logger = logging.getLogger(__name__)


def fusion_is_sound(model: Any, kernel: Kernel, world: World, dtype: torch.dtype) -> bool:
    triton = fused.uses_triton(world.device)

    def check() -> None:
        if triton:
            check_loss(len(model.get_output_embeddings().weight), world.device, dtype)
        check_modules(model, kernel, world.device, dtype if triton else torch.float32)  # A CPU may be slow in 16 bits.

    if problem := problem_on_any_rank(check, world):
        logger.warning("Not using the fused kernels: %s.", problem)
    elif triton:
        layers = "Norms, rotary embedding and the loss run" if any(fused.fusible(model)) else "The loss runs"
        logger.info("%s on Triton kernels.", layers)
    return not problem


def check_loss(vocabulary: int, device: torch.device, dtype: torch.dtype) -> None:
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (
        torch.randn(rows, 8, generator=generator).to(device, dtype).requires_grad_() for rows in (4, vocabulary)
    )
    targets = torch.tensor([0, 1, vocabulary // 2, vocabulary - 1], device=device)
    counts = torch.arange(1.0, 5.0, device=device)
    ours = chunked_loss(hidden, weight, None, targets, counts, Logits(), 1.0, triton=True)
    plain = plain_loss(hidden @ weight.t(), targets, counts)
    results = ([loss.detach(), *torch.autograd.grad(loss, (hidden, weight))] for loss in (ours, plain))
    for what, mine, theirs in zip(("loss", "hidden states' gradient", "head's gradient"), *results, strict=True):
        agree(what, mine, theirs, rounding(dtype))


def check_modules(model: Any, kernel: Kernel, device: torch.device, dtype: torch.dtype) -> None:
    """Each fused part of the first block by itself, since the residual stream would hide a small part's error."""
    pack = pack_with_shared_prefix().to(device)
    generator = torch.Generator().manual_seed(0)
    for name, child in [each for block in blocks(model)[:1] for each in block.named_children()]:
        if child not in dict(fused.fusible(child)):
            continue
        module: Any = copy.deepcopy(child).eval().to(device, dtype).requires_grad_()
        shape = (2, 1, len(pack.input_ids), model.config.hidden_size)
        hidden, upstream = torch.randn(shape, generator=generator).to(device, dtype)
        context = {}
        if name == "self_attn":
            module.config._attn_implementation = IMPLEMENTATION
            angles = copy.deepcopy(model.base_model.rotary_emb).to(device)(hidden, pack.position_ids[None])
            context = {"position_embeddings": angles, "attention_mask": None, "packed": Packed(pack, kernel)}
        plain = _output_and_gradients(module, hidden, upstream, context)
        fused.fuse(module)
        ours = _output_and_gradients(module, hidden, upstream, context)
        for what, mine, theirs in zip(("output", "input's gradient", "weights' gradient"), ours, plain, strict=True):
            # TF32, if it is on, magnifies the last bits in which the two differ.
            agree(f"{what} of {type(child).__name__}", mine, theirs, max(rounding(dtype), 3e-3))


def _output_and_gradients(
    module: nn.Module, hidden: torch.Tensor, upstream: torch.Tensor, context: dict[str, Any]
) -> list[torch.Tensor]:
    hidden = hidden.clone().requires_grad_()
    output = module(hidden_states=hidden, **context)[0] if context else module(hidden)
    d_hidden, *d_weights = torch.autograd.grad(output, [hidden, *module.parameters()], upstream)
    # A part of each is enough, and the whole of a 7B MLP's would take gigabytes to compare.
    return [output.detach(), d_hidden, torch.cat([each.flatten()[: 1 << 20] for each in d_weights])]
