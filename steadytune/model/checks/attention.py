"""The start-up check of the attention kernels, against plain arithmetic in fp32."""

import logging
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch

from ...data.batching.pack import Pack, make_pack
from ...data.examples import Example
from ...distributed.world import World
from ..kernels import attention
from ..kernels.attention import Call, Kernel, attend, cudnn_supports, per_segment, reference, supports
from ..kernels.cuda_attention import CUDNN, CUDNN_MIN_LENGTH, attend_with_cudnn
from .agreement import agree, pack_with_shared_prefix, passes, tolerance_for

logger = logging.getLogger(__name__)


def choose_kernel(prefer_flash: bool, calls: list[Call], world: World, dtype: torch.dtype) -> Kernel:
    """Return the attention kernel to train with: the best one for the device and dtype that passes its check."""
    candidates: dict[str, Kernel] = {}
    if world.device.type == "cuda" and dtype != torch.float32:
        # torch ships the same kernel, so a missing flash-attn costs nothing.
        if prefer_flash and find_spec("flash_attn"):
            candidates["flash-attn"] = attention.flash
        candidates["torch's variable-length kernel"] = attention.torch_varlen
    elif prefer_flash:
        reason = "a GPU" if world.device.type != "cuda" else "--bf16 or --fp16"
        logger.info("FlashAttention needs %s, so torch's own attention is used.", reason)
    return first_passing(candidates, calls, world, dtype)


def first_passing(candidates: dict[str, Kernel], calls: list[Call], world: World, dtype: torch.dtype) -> Kernel:
    """Return the first candidate that passes its check on every rank, or else `per_segment`. Log what will run."""
    chosen: Kernel = per_segment
    in_blocks, on_sdpa = "plain matmuls, in blocks", "torch's SDPA, an example at a time"  # `per_segment`'s two ways.
    names = {call: in_blocks if call.options.softcap else on_sdpa for call in calls}
    for name, kernel in candidates.items():
        served = [call for call in calls if supports(kernel, call)]
        if _serves(name, kernel, served, world, dtype):
            chosen, names = kernel, names | dict.fromkeys(served, name)
            break
    logger.info("Attention runs on %s.", ", and in other layers on ".join(dict.fromkeys(names.values())))
    return chosen


def verified_cudnn(kernel: Kernel, calls: list[Call], world: World, dtype: torch.dtype) -> frozenset[str]:
    """Return {CUDNN} if cuDNN can serve some layers beside `kernel` and passes on every rank, else an empty set."""
    served = [call for call in calls if kernel is not per_segment and supports(kernel, call) and cudnn_supports(call)]
    rows = [np.zeros(length, np.int64) for length in (20, CUDNN_MIN_LENGTH, 30)]
    pack = make_pack([Example(0, row, row) for row in rows], share=False)
    return frozenset([CUDNN] if _serves(CUDNN, partial(attend_with_cudnn, kernel), served, world, dtype, pack) else [])


def _serves(
    name: str, kernel: Kernel, calls: list[Call], world: World, dtype: torch.dtype, pack: Pack | None = None
) -> bool:
    """Return whether there are `calls`, and the attention kernel passes `check_kernel` for each on every rank."""

    def check() -> None:
        for call in calls:
            check_kernel(kernel, call, world.device, dtype, pack)

    return bool(calls) and passes(name, check, world)


def check_kernel(
    kernel: Kernel, call: Call, device: torch.device, dtype: torch.dtype, pack: Pack | None = None
) -> None:
    """Raise `Disagreement` unless an attention kernel's output and gradients match the reference on random inputs."""
    pack = (pack or pack_with_shared_prefix()).to(device)
    # A window that the examples outgrow shows whether its edge is in the right place.
    options = call.options._replace(dropout=0.0, window=call.options.window and min(call.options.window, 9))
    generator = torch.Generator().manual_seed(0)
    shapes = [(call.heads, call.head_size), (call.key_heads, call.head_size), (call.key_heads, call.value_size)]
    shapes.append((call.heads, call.value_size))  # Of a target for the output.
    positions = len(pack.input_ids)
    *inputs, target = (torch.randn(positions, *shape, generator=generator).to(device, dtype) for shape in shapes)
    if call.has_sinks:
        inputs.append(3 * torch.randn(call.heads, generator=generator).to(device))

    def run(candidate: Kernel) -> list[torch.Tensor]:
        query, key, value, *sinks = (each.clone().requires_grad_() for each in inputs)
        output = attend(candidate, query, key, value, pack, options._replace(sinks=sinks[0] if sinks else None))
        loss = (output.float() - target).square().sum()
        return [output.detach(), loss.detach(), *torch.autograd.grad(loss, (query, key, value, *sinks))]

    names = ("output", "loss", "queries' gradient", "keys' gradient", "values' gradient", "sinks' gradient")
    for name, ours, plain in zip(names, run(kernel), run(reference), strict=False):
        agree(name, ours, plain, tolerance_for(dtype))
