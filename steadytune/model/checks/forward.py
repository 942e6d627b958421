"""Chooses how a model runs: a fast path is used only once it has matched the plain one on this model and device.

The attention kernels are checked here, the fused ones in fusion.py, and packing in whole_model.py.
"""

import logging
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ...config import Config
from ...data.batching.pack import Pack, make_pack
from ...data.examples import Example
from ...distributed.world import World
from ...errors import UserError, one_line
from ..dropout import has_dropout
from ..families.recurrent import DECAY
from ..families.wrappers import language_model
from ..kernels import attention
from ..kernels.attention import Call, Kernel, attend, cudnn_supports, per_segment, reference, supports
from ..kernels.cuda_attention import CUDNN, CUDNN_MIN_LENGTH, attend_with_cudnn, cudnn_is_faster_on
from ..kernels.fused import forward_arguments
from ..kernels.recurrent import libraries_of, recurrent_layers
from ..kernels.replacing import forward_uses_global
from ..objective import ForwardMode, Neftune, backbone, can_chunk, wants_router_loss, without_peft_wrapper
from ..parameters import DTYPES
from .agreement import Disagreement, agree, pack_with_shared_prefix, passes, problem_on_any_rank, tolerance_for
from .fusion import applicable_kernels, check_fp8, verified_kernels
from .whole_model import check_model, check_settings, has_plain_logits, require_causal

logger = logging.getLogger(__name__)


class Packing(NamedTuple):
    """What the check of the whole model has found."""

    calls: list[Call] | None  # What the layers ask of attention, or None if the model cannot be packed.
    share: bool
    chunked: bool
    longest: int  # The longest example's length.


def check_packing(model: Any, config: Config, longest: int, world: World) -> Packing:
    """Test whether the base can run packs, shared prefixes and the chunked loss, for examples up to `longest`."""
    share, reason = config.share_prefixes, _why_not_share_prefixes(model, config)
    if share and reason:
        logger.info("Common prefixes are not shared, because %s.", reason)
        share = False

    def attention_calls_if_packable() -> list[Call] | None:
        try:
            return check_model(model, share, longest, world.device)
        except Exception as error:  # A model that does not expect packs can fail in any way.
            require_causal(model, world.device)  # One that can be packed is causal.
            logger.warning(
                "%s trains unpacked through its own forward, which is slower: %s.",
                type(model).__name__,
                error if isinstance(error, Disagreement) else f"it cannot run a pack ({one_line(error)[:200]})",
            )
            return None

    calls = world.on_rank_zero(attention_calls_if_packable)
    packed = calls is not None
    chunked = packed or world.on_rank_zero(partial(has_plain_logits, model, world.device))
    return Packing(calls, packed and share, chunked, longest)


def choose_forward_mode(model: Any, config: Config, packing: Packing, world: World) -> ForwardMode:
    """Return the mode with the kernels that pass their checks on every rank. `model` has its adapter already."""
    calls, dtype = packing.calls or [], DTYPES[config.precision]
    packed, chunked = packing.calls is not None, packing.chunked and can_chunk(model.get_output_embeddings())
    kernel = choose_kernel(config.flash_attn, calls, world, dtype) if calls else per_segment
    wanted = applicable_kernels(model, world.device, chunked, packed) if config.fused_kernels else []
    kernels = verified_kernels(model, wanted, world, dtype)
    if config.fused_kernels and packing.longest >= CUDNN_MIN_LENGTH and cudnn_is_faster_on(world.device):
        kernels |= verified_cudnn(kernel, calls, world, dtype)
    # FP8 changes the result, so a run that asks for it does not go on without.
    if config.fp8_base and (problem := problem_on_any_rank(partial(check_fp8, world.device, dtype), world)):
        raise UserError(f"--fp8_base cannot run on this device: {problem}. Leave the flag out.", on_every_rank=True)
    # CUDA graphs need attention that reads the pack's tensors, and `per_segment` reads its lists.
    all_varlen = kernel is not per_segment and all(supports(kernel, call) for call in calls)
    return ForwardMode(
        packed=packed,
        share=packing.share,
        kernel=kernel,
        fused=kernels,
        noise=Neftune(config.neftune_noise_alpha, config.seed) if config.neftune_noise_alpha else None,
        chunked=chunked,
        fp8=config.fp8_base,
        replayable=packed and all_varlen and _reads_only_tensors_outside_attention(model, config),
    )


def _reads_only_tensors_outside_attention(model: Any, config: Config) -> bool:
    """Return whether the run has no NEFTune, router loss or recurrent layer, which each loop over a pack's examples."""
    return not (config.neftune_noise_alpha or wants_router_loss(model.config) or recurrent_layers(model))


def expected_forward_mode(
    base: Any, config: Config, longest: int, device: torch.device, adapted: Any = None
) -> ForwardMode:
    """Predict the mode that `choose_forward_mode` gives if its checks pass, from the model's structure alone.

    `base` is a meta-device model, and `adapted` another with the run's adapter, if it has one.
    """
    model = base if adapted is None else without_peft_wrapper(adapted)
    head = base.get_output_embeddings()
    others = [child for child in base.children() if child not in (head, backbone(base))]
    plain_logits = isinstance(head, nn.Linear) and not any(child.state_dict() for child in others)
    packed = plain_logits and _looks_packable(base, longest)
    chunked = plain_logits and can_chunk(model.get_output_embeddings())
    kernels = applicable_kernels(model, device, chunked, packed) if config.fused_kernels else []
    return ForwardMode(
        packed=packed,
        share=packed and config.share_prefixes and not _why_not_share_prefixes(base, config),
        fused=frozenset(kernels),
        chunked=chunked,
        fp8=config.fp8_base,
        replayable=packed and config.precision != "fp32" and _reads_only_tensors_outside_attention(base, config),
    )


def _looks_packable(model: Any, longest: int) -> bool:
    """Guess from a model's configuration and code, without running it, whether it can run packs."""
    try:
        check_settings(model.config.get_text_config(), longest)
    except Disagreement:
        return False
    recurrent = recurrent_layers(model)
    for layer in recurrent:  # It needs a known function for its convolution, and one for any recurrence.
        recurs = any(name.endswith(DECAY) for name, _ in layer.named_parameters())
        if len(libraries_of(layer)) != 1 + recurs:
            return False
    if recurrent:
        return True
    takes_positions = "position_ids" in forward_arguments(model.get_decoder())
    modules = language_model(model).modules()
    return takes_positions and any(forward_uses_global(module, "ALL_ATTENTION_FUNCTIONS") for module in modules)


def _why_not_share_prefixes(model: Any, config: Config) -> str | None:
    """Return the reason why sharing prefixes would change this run's result, or None."""
    if config.objective == "dpo":  # It trains without any of the following.
        return None
    if wants_router_loss(model.config):
        return "the router's loss is taken over each whole example"
    if config.neftune_noise_alpha:
        return "NEFTune draws its noise for each example"
    return "dropout draws for each example" if has_dropout(model) or (config.lora and config.lora_dropout) else None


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
    in_blocks = "plain matmuls, in blocks"
    on_sdpa = "torch's SDPA, an example at a time"
    names = {call: in_blocks if call.options.softcap else on_sdpa for call in calls}
    for name, kernel in candidates.items():
        served = [call for call in calls if supports(kernel, call)]
        if _passes_for_calls(name, kernel, served, world, dtype):
            chosen = kernel
            names.update(dict.fromkeys(served, name))
            break
    logger.info("Attention runs on %s.", ", and in other layers on ".join(dict.fromkeys(names.values())))
    return chosen


def verified_cudnn(kernel: Kernel, calls: list[Call], world: World, dtype: torch.dtype) -> frozenset[str]:
    """Return {CUDNN} if cuDNN can serve some layers beside `kernel` and passes on every rank, else an empty set."""
    served = [call for call in calls if kernel is not per_segment and supports(kernel, call) and cudnn_supports(call)]
    rows = [np.zeros(length, np.int64) for length in (20, CUDNN_MIN_LENGTH, 30)]
    pack = make_pack([Example(0, row, row) for row in rows], share=False)
    passed = _passes_for_calls(CUDNN, partial(attend_with_cudnn, kernel), served, world, dtype, pack)
    return frozenset([CUDNN] if passed else [])


def _passes_for_calls(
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
