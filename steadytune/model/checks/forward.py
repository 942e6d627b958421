"""Chooses how a model runs: a fast path is used only once it has matched the plain one on this model and device."""

import logging
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ...config import Config
from ...distributed.world import World
from ...errors import UserError, one_line
from ..families.recurrent import DECAY
from ..families.wrappers import language_model
from ..kernels.attention import Call, per_segment, supports
from ..kernels.cuda_attention import CUDNN_MIN_LENGTH, cudnn_is_faster_on
from ..kernels.fused import forward_arguments
from ..kernels.recurrent import libraries_of, recurrent_layers
from ..kernels.replacing import forward_uses_global
from ..objective import ForwardMode, Neftune, backbone, can_chunk, wants_router_loss, without_peft_wrapper
from ..parameters import DTYPES
from .agreement import Disagreement, problem_on_any_rank
from .attention import choose_kernel, verified_cudnn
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
    if wants_router_loss(model.config):
        return "the router's loss is taken over each whole example"
    if config.neftune_noise_alpha:
        return "NEFTune draws its noise for each example"
    modules = list(language_model(model).modules())
    rates = [module.p for module in modules if isinstance(module, nn.Dropout)]
    rates += [
        value
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, float) and ("drop" in name or "jitter" in name)
    ]
    return "dropout draws for each example" if any(rates) or (config.lora and config.lora_dropout) else None
