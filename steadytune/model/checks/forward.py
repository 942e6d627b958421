"""The start-up check: a fast path is used only after it has reproduced the plain one on this model and this device."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from ...config import Config
from ...data.batching.pack import make_pack
from ...data.examples import Example
from ...distributed.world import World
from ...errors import one_line
from ..architecture import blocks
from ..kernels.attention import Call, Kernel, attend, flash, per_segment, reference, torch_varlen
from ..kernels.loss import Logits, plain_loss
from ..noise import Neftune
from ..objective import ForwardMode, Objective, router_loss, wants_router_loss
from ..wrappers import language_model
from .agreement import Disagreement, agree, pack_with_shared_prefix, problem_on_any_rank, rounding
from .fusion import sound_kernels

logger = logging.getLogger(__name__)

_LENGTH, _PREFIX = 8, 3


def choose_forward_mode(model: Any, config: Config, longest: int, world: World, dtype: torch.dtype) -> ForwardMode:
    """`model` is whole and not yet wrapped, and `longest` is the length of the longest example."""
    share, reason = config.share_prefixes, _why_not_share(model, config)
    if share and reason:
        logger.info("Common prefixes are not shared, because %s.", reason)
        share = False

    def compare() -> list[Call] | None:
        try:
            return check_model(model, share, longest, world.device)
        except Exception as error:  # A model that does not expect packs can fail in any way.
            logger.warning(
                "%s trains unpacked through its own forward, which is slower: %s.",
                type(model).__name__,
                error if isinstance(error, Disagreement) else f"it cannot run a pack ({one_line(error)[:200]})",
            )
            return None

    noise = Neftune(config.neftune_noise_alpha, config.seed) if config.neftune_noise_alpha else None
    calls = world.on_leader(compare)
    if calls is None:
        return ForwardMode(packed=False, noise=noise)
    kernel = _choose_kernel(config.flash_attn, calls, world, dtype)
    kernels = sound_kernels(model, kernel, world, dtype) if config.fused_kernels else frozenset()
    return ForwardMode(True, share, kernel, kernels, noise)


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


@torch.no_grad()
def check_model(model: Any, share: bool, longest: int, device: torch.device) -> list[Call]:
    """Compare our packed, chunked loss with the model's own, in fp32. Returns what its layers ask of attention."""
    settings = model.config.get_text_config()
    _check_settings(settings, longest)
    rows = np.random.default_rng(0).integers(len(model.get_input_embeddings().weight) // 2, size=(3, _LENGTH))
    rows[1, :_PREFIX] = rows[0, :_PREFIX]
    ids = torch.from_numpy(rows).to(device)
    pack = make_pack([Example(0, row, row) for row in rows[:2]], share).to(device)

    calls: list[Call] = []
    head, seen = model.get_output_embeddings(), []
    probe = torch.linspace(-100, 100, len(head.weight), device=device)

    def watch(_: nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        seen.append(inputs[0])
        if len(seen) == 1:
            output[2] = probe  # Large logits show a cap that the model's present ones would not reach.

    before = model.config._attn_implementation
    with ExitStack() as stack:
        stack.callback(setattr, model.config, "_attn_implementation", before)
        stack.callback(model.train, model.training)
        matmul = torch.backends.cuda.matmul
        if matmul.fp32_precision == "tf32":  # Its rounding is as large as the differences that the check looks for.
            # Only this switch sets both of torch's two, and torch raises an error while they disagree.
            matmul.allow_tf32 = False
            stack.callback(setattr, matmul, "allow_tf32", True)
        stack.enter_context(head.register_forward_hook(watch))
        stack.enter_context(_in_fp32(model.eval(), device))
        model.config._attn_implementation = "eager"
        own = model(input_ids=ids, use_cache=False)
        objective = Objective(model, ForwardMode(packed=True))
        objective.calls = calls
        loss = objective(replace(pack, supervised=[0, 0]))  # Leaves out the router's loss, which is compared below.

    if len(calls) != settings.num_hidden_layers:
        raise Disagreement("not all of its layers are attention that keeps to the bounds of an example")
    kinds = getattr(settings, "layer_types", None) or ["sliding_attention"]
    window = getattr(settings, "sliding_window", None) if "sliding_attention" in kinds else None
    if window and window < longest and not any(call.options.window for call in calls):
        raise Disagreement("it applies its sliding window only through the attention mask")
    agree("logits", Logits.of(settings)(probe), own.logits[2, 0], 1e-4)
    agree("hidden states", seen[1][-1], seen[0][1, -2], 1e-3)  # Of the last supervised position.
    targets = ids[:2, 1:].flatten()
    agree("loss", loss, plain_loss(own.logits[:2, :-1].flatten(0, 1), targets, torch.ones_like(targets)), 1e-4)
    if wants_router_loss(model.config):
        agree("router's loss", router_loss(model, own.router_logits), own.aux_loss, 1e-4)
    return list(dict.fromkeys(calls))


def _check_settings(settings: Any, longest: int) -> None:
    """What two short examples cannot show."""
    if others := set(getattr(settings, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise Disagreement(f"it has {', '.join(sorted(others))} layers")
    rope = getattr(settings, "rope_parameters", None) or {}
    for each in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if each.get("rope_type") in ("dynamic", "longrope"):
            original = each.get("original_max_position_embeddings") if each["rope_type"] == "longrope" else None
            if longest > (limit := original or settings.max_position_embeddings):
                raise Disagreement(f"beyond {limit} tokens its RoPE scaling depends on the longest example of a batch")


@contextmanager
def _in_fp32(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Bring each block to the device in fp32 for the length of its forward, so that the whole model is never there."""
    units = blocks(model)
    inside = {module for unit in units for module in unit.modules()}
    outside = [module for module in model.modules() if module not in inside]
    tensors = {unit: [*unit.parameters(), *unit.buffers()] for unit in units}
    tensors |= {module: [*module.parameters(False), *module.buffers(False)] for module in outside}
    stored = {tensor: tensor.data for own in tensors.values() for tensor in own}

    def bring(module: nn.Module, *_: Any) -> None:
        for tensor in tensors[module]:
            tensor.data = stored[tensor].to(device, torch.float32 if tensor.is_floating_point() else None)

    def put_back(module: nn.Module, *_: Any) -> None:
        for tensor in tensors[module]:
            tensor.data = stored[tensor]

    with ExitStack() as stack:
        for module in tensors:
            stack.callback(put_back, module)
            stack.enter_context(module.register_forward_pre_hook(bring))
            stack.enter_context(module.register_forward_hook(put_back))
        yield


def _choose_kernel(prefer_flash: bool, calls: list[Call], world: World, dtype: torch.dtype) -> Kernel:
    if any(call.has_sinks for call in calls):
        logger.info("Attention runs on torch's SDPA, an example at a time, as the other kernels take no sinks.")
        return per_segment
    if world.device.type != "cuda" or dtype == torch.float32:
        if prefer_flash:
            reason = "a GPU" if world.device.type != "cuda" else "--bf16 or --fp16"
            logger.info("FlashAttention needs %s, so torch's own attention is used.", reason)
        return per_segment
    candidates: dict[str, Kernel] = {"flash-attn": flash} if prefer_flash else {}
    return first_sound(candidates | {"torch's variable-length kernel": torch_varlen}, calls, world, dtype)


def first_sound(candidates: dict[str, Kernel], calls: list[Call], world: World, dtype: torch.dtype) -> Kernel:
    """The first kernel that passes on every rank's device, or else one SDPA call for each example."""

    def check(kernel: Kernel) -> None:
        for call in calls:
            check_kernel(kernel, call, world.device, dtype)

    for name, kernel in candidates.items():
        if not (problem := problem_on_any_rank(partial(check, kernel), world)):
            logger.info("Attention runs on %s.", name)
            return kernel
        logger.warning("Not using %s: %s.", name, problem)
    logger.info("Attention runs on torch's SDPA, an example at a time.")
    return per_segment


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
