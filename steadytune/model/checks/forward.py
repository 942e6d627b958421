"""The start-up check: a fast path is used only after it has reproduced the plain one on this model and this device."""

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
from ..kernels.attention import (
    Call,
    Kernel,
    attend,
    flash,
    per_segment,
    per_segment_name,
    reference,
    takes,
    torch_varlen,
)
from ..kernels.matching import arguments_of
from ..kernels.recurrent import libraries_of, recurrent_layers
from ..kernels.replacing import refers_to
from ..noise import Neftune
from ..objective import ForwardMode, body_of, wants_router_loss
from ..parameters import DTYPES
from .agreement import Disagreement, agree, pack_with_shared_prefix, problem_on_any_rank, rounding
from .fusion import kernels_of, sound_kernels
from .recurrent import installed_libraries, sound_libraries
from .whole_model import check_causal, check_head, check_model, check_settings

logger = logging.getLogger(__name__)


class Packing(NamedTuple):
    """What the check of the whole model has found."""

    calls: list[Call] | None  # What the layers ask of attention, or None if the model cannot be packed.
    share: bool
    chunked: bool


def check_packing(model: Any, config: Config, longest: int, world: World) -> Packing:
    """Find out whether the base can take packs and the chunked loss. `longest` is the longest example's length."""
    share, reason = config.share_prefixes, _why_not_share(model, config)
    if share and reason:
        logger.info("Common prefixes are not shared, because %s.", reason)
        share = False

    def can_pack() -> list[Call] | None:
        try:
            return check_model(model, share, longest, world.device)
        except Exception as error:  # A model that does not expect packs can fail in any way.
            _require_causal(model, world.device)
            logger.warning(
                "%s trains unpacked through its own forward, which is slower: %s.",
                type(model).__name__,
                error if isinstance(error, Disagreement) else f"it cannot run a pack ({one_line(error)[:200]})",
            )
            return None

    def can_chunk() -> bool:
        try:
            check_head(model, world.device)
        except Exception:  # Its logits are not simply its head's output.
            return False
        return True

    calls = world.on_leader(can_pack)
    packed = calls is not None
    return Packing(calls, packed and share, packed or world.on_leader(can_chunk))


def choose_forward_mode(model: Any, config: Config, packing: Packing, world: World) -> ForwardMode:
    """Choose the kernels that pass their checks on every rank. `model` has its adapter, and its own forwards still."""
    calls, share, chunked = packing
    packed, dtype = calls is not None, DTYPES[config.precision]
    kernel = choose_kernel(config.flash_attn, calls, world, dtype) if calls else per_segment
    kernels = sound_kernels(model, _wanted_kernels(model, config, world.device, chunked), world, dtype)
    kernels |= sound_libraries(model, _wanted_libraries(model, config, world.device, packed), world, dtype)
    noise = Neftune(config.neftune_noise_alpha, config.seed) if config.neftune_noise_alpha else None
    mode = ForwardMode(packed, share, kernel, kernels, noise, chunked)
    logger.info("%-11s %s", "Path", mode)
    return mode


def _wanted_kernels(model: Any, config: Config, device: torch.device, chunked: bool) -> list[str]:
    return kernels_of(model, device, chunked) if config.fused_kernels else []


def _wanted_libraries(model: Any, config: Config, device: torch.device, packed: bool) -> list[str]:
    return installed_libraries(model, device) if config.fused_kernels and packed else []


def _require_causal(model: Any, device: torch.device) -> None:
    """A model that can be packed is causal, so only the others need this."""
    try:
        check_causal(model, device)
    except Disagreement:
        raise UserError(
            f"{type(model).__name__} attends to later tokens, so it would see the tokens that it must predict. Name a "
            "causal model. An encoder such as BERT is one only with is_decoder in its config.json."
        ) from None
    except Exception as error:  # Not every model can run with its blocks brought to the device one at a time.
        logger.debug("Cannot check that the model is causal: %s", error)


def expected_forward_mode(skeleton: Any, config: Config, longest: int, device: torch.device) -> ForwardMode:
    """What `choose_forward_mode` gives if its checks pass, as far as the model's structure tells without weights."""
    head = skeleton.get_output_embeddings()
    others = [child for child in skeleton.children() if child not in (head, body_of(skeleton))]
    chunked = isinstance(head, nn.Linear) and not any(child.state_dict() for child in others)
    packed = chunked and _looks_packable(skeleton, longest)
    share = packed and config.share_prefixes and not _why_not_share(skeleton, config)
    kernels = _wanted_kernels(skeleton, config, device, chunked) + _wanted_libraries(skeleton, config, device, packed)
    return ForwardMode(packed, share, fused=frozenset(kernels), chunked=chunked)


def _looks_packable(skeleton: Any, longest: int) -> bool:
    try:
        check_settings(skeleton.config.get_text_config(), longest)
    except Disagreement:
        return False
    recurrent = recurrent_layers(skeleton)
    for layer in recurrent:  # It needs a known function for its convolution, and one for any recurrence.
        recurs = any(name.endswith(DECAY) for name, _ in layer.named_parameters())
        if len(libraries_of(layer)) != 1 + recurs:
            return False
    if recurrent:
        return True
    takes_positions = "position_ids" in arguments_of(skeleton.get_decoder())
    modules = language_model(skeleton).modules()
    return takes_positions and any(refers_to(module, "ALL_ATTENTION_FUNCTIONS") for module in modules)


def _why_not_share(model: Any, config: Config) -> str | None:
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


def choose_kernel(prefer_flash: bool, calls: list[Call], world: World, dtype: torch.dtype) -> Kernel:
    candidates: dict[str, Kernel] = {}
    if world.device.type == "cuda" and dtype != torch.float32:
        candidates = {"flash-attn": flash} if prefer_flash else {}
        candidates["torch's variable-length kernel"] = torch_varlen
    elif prefer_flash:
        reason = "a GPU" if world.device.type != "cuda" else "--bf16 or --fp16"
        logger.info("FlashAttention needs %s, so torch's own attention is used.", reason)
    return first_sound(candidates, calls, world, dtype)


def first_sound(candidates: dict[str, Kernel], calls: list[Call], world: World, dtype: torch.dtype) -> Kernel:
    """The first kernel that passes on every rank's device, for the calls that it takes. `per_segment` has the rest."""

    def check(kernel: Kernel, taken: list[Call]) -> None:
        for call in taken:
            check_kernel(kernel, call, world.device, dtype)

    for name, kernel in candidates.items():
        if not (taken := [call for call in calls if takes(kernel, call)]):
            continue
        if problem := problem_on_any_rank(partial(check, kernel, taken), world):
            logger.warning("Not using %s: %s.", name, problem)
            continue
        _name_kernels([name if call in taken else per_segment_name(call) for call in calls])
        return kernel
    _name_kernels([per_segment_name(call) for call in calls])
    return per_segment


def _name_kernels(names: list[str]) -> None:
    logger.info("Attention runs on %s.", ", and in other layers on ".join(dict.fromkeys(names)))


def check_kernel(kernel: Kernel, call: Call, device: torch.device, dtype: torch.dtype) -> None:
    """Hold a kernel's loss and gradients to the reference, on a pack with a shared prefix."""
    pack = pack_with_shared_prefix().to(device)
    # A window that the examples outgrow shows whether its edge is in the right place.
    options = call.options._replace(dropout=0.0, window=call.options.window and min(call.options.window, 9))
    generator = torch.Generator().manual_seed(0)
    shapes = [(call.heads, call.head_size), (call.key_heads, call.head_size), (call.key_heads, call.value_size)]
    *inputs, target = (
        torch.randn(len(pack.input_ids), *shape, generator=generator).to(device, dtype)
        for shape in [*shapes, (call.heads, call.value_size)]
    )

    def run(candidate: Kernel) -> list[torch.Tensor]:
        query, key, value = (each.clone().requires_grad_() for each in inputs)
        output = attend(candidate, query, key, value, pack, options)
        loss = (output.float() - target).square().sum()
        return [output.detach(), loss.detach(), *torch.autograd.grad(loss, (query, key, value))]

    names = ("output", "loss", "queries' gradient", "keys' gradient", "values' gradient")
    for name, ours, plain in zip(names, run(kernel), run(reference), strict=True):
        agree(name, ours, plain, rounding(dtype))
