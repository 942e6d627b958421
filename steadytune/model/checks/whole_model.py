"""Checks the objective against the model's own forward, in fp32, on its real weights and a few short examples."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from ...data.batching.pack import Pack, make_pack
from ...data.examples import Example
from ...data.read.tokens import IGNORE_INDEX
from ...errors import UserError
from ..architecture import blocks
from ..kernels import recurrent
from ..kernels.attention import Call
from ..kernels.loss import LogitTransform, plain_loss
from ..kernels.recurrent import recurrent_layers, without_libraries
from ..kernels.replacing import forwards_replaced
from ..kernels.spans import FORK_STEP
from ..objective import ForwardMode, Objective, backbone, router_loss, wants_router_loss
from .agreement import Disagreement, agree

logger = logging.getLogger(__name__)

_PREFIX, _OWN = 3, 5  # The tokens that two examples have in common, and those that follow.
_ATTENTION = {"full_attention", "sliding_attention"}
# Whether these keep to the bounds of an example shows in short ones. Attention in chunks, for one, would not.
_OTHER_LAYERS = {"linear_attention", "conv", "mamba", "attention", "hybrid", "mlp", "moe"}


def check_settings(settings: Any, longest: int) -> None:
    """Raise `Disagreement` if the configuration rules out packing in a way that short examples would not show."""
    if others := set(getattr(settings, "layer_types", None) or ()) - _ATTENTION - _OTHER_LAYERS:
        raise Disagreement(f"it has {', '.join(sorted(others))} layers")
    rope = getattr(settings, "rope_parameters", None) or {}
    for each in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if each.get("rope_type") in ("dynamic", "longrope"):
            original = each.get("original_max_position_embeddings") if each["rope_type"] == "longrope" else None
            if longest > (limit := original or settings.max_position_embeddings):
                raise Disagreement(f"beyond {limit} tokens its RoPE scaling depends on the longest example of a batch")


def check_model(model: Any, share: bool, longest: int, device: torch.device) -> list[Call]:
    """Raise unless the model gives the same results on a pack. Return the distinct attention calls of its layers."""
    settings = model.config.get_text_config()
    check_settings(settings, longest)
    prefix = _PREFIX + (FORK_STEP if share and recurrent_layers(model) else 0)
    rows = _random_rows(model, 3, prefix + _OWN)
    rows[2, :prefix] = rows[1, :prefix]
    # The first example's embedding becomes NaN, which shows a leak into the others however faint it is.
    poisoned = Example(0, rows[1, :2] + 1, np.full(2, IGNORE_INDEX))
    pack = make_pack([poisoned, *(Example(0, row, row) for row in rows[1:])], share)
    calls = _compare_with_stock_forward(model, rows, pack.to(device), packed=True)
    kinds = getattr(settings, "layer_types", None) or ["sliding_attention"]
    window = getattr(settings, "sliding_window", None) if "sliding_attention" in kinds else None
    if window and window < longest and not any(call.options.window for call in calls):
        raise Disagreement("it applies its sliding window only through the attention mask")
    return list(dict.fromkeys(calls))


def has_plain_logits(model: Any, device: torch.device) -> bool:
    """Return whether the chunked loss gives the model's own loss on one unpacked example."""
    with suppress(Exception):  # Its logits are not simply its head's output.
        rows = _random_rows(model, 2, _PREFIX + _OWN)
        pack = make_pack([Example(0, rows[1], rows[1])], share=False)
        _compare_with_stock_forward(model, rows, pack.to(device), packed=False)
        return True
    return False


@torch.no_grad()
def require_causal(model: Any, device: torch.device) -> None:
    """Raise a `UserError` if a change to later tokens moves the logits of earlier ones."""
    try:
        rows = _random_rows(model, 2, _PREFIX + _OWN)
        rows[1, :_PREFIX] = rows[0, :_PREFIX]
        with _exact_arithmetic(model, device):
            first, second = model(input_ids=torch.from_numpy(rows).to(device), use_cache=False).logits[:, :_PREFIX]
        agree("logits of earlier tokens", first, second, 1e-3)
    except Disagreement:
        raise UserError(
            f"{type(model).__name__} attends to later tokens, so it would see the tokens that it must predict. Name a "
            "causal model. An encoder such as BERT is one only with is_decoder in its config.json."
        ) from None
    except Exception as error:  # Not every model can run with its blocks brought to the device one at a time.
        logger.debug("Cannot check that the model is causal: %s", error)


def _random_rows(model: Any, count: int, length: int) -> np.ndarray:
    """Return (count, length) seeded random token ids."""
    return np.random.default_rng(0).integers(len(model.get_input_embeddings().weight) // 2, size=(count, length))


@torch.no_grad()
def _compare_with_stock_forward(model: Any, rows: np.ndarray, pack: Pack, packed: bool) -> list[Call]:
    """Raise unless `Objective` on `pack` matches the stock forward on `rows`. Return the layers' attention calls.

    `pack` supervises all rows but the first, whose place in the model's own batch is used to probe the logits.
    """
    device = pack.input_ids.device
    ids = torch.from_numpy(rows).to(device)
    head, head_inputs, outputs = model.get_output_embeddings(), [], []
    probe = torch.linspace(-100, 100, len(head.weight), device=device)

    def watch(_: nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        head_inputs.append(inputs[0])
        if len(head_inputs) == 1:
            output[0] = probe  # Large logits show a cap that the model's present ones would not reach.

    def poison(_: nn.Module, __: Any, embeddings: torch.Tensor) -> None:
        embeddings[0, 0] = torch.nan

    calls: list[Call] = []
    with ExitStack() as stack:
        stack.callback(setattr, model.config, "_attn_implementation", model.config._attn_implementation)
        stack.enter_context(head.register_forward_hook(watch))
        stack.enter_context(_exact_arithmetic(model, device))
        model.config._attn_implementation = "eager"
        balanced = {"output_router_logits": True} if wants_router_loss(model.config) else {}
        own = model(input_ids=ids, use_cache=False, **balanced)
        if packed:
            stack.enter_context(model.get_input_embeddings().register_forward_hook(poison))
        stack.enter_context(backbone(model).register_forward_hook(lambda *call: outputs.append(call[-1])))
        stack.enter_context(forwards_replaced(recurrent.forwards(model)))
        objective = Objective(model, ForwardMode(packed)).eval()
        objective.calls = calls
        loss = objective(pack)

    if packed and (head_inputs[1].isnan().any() or not outputs[0].last_hidden_state[0, 0].isnan().any()):
        raise Disagreement("not all of its layers keep to the bounds of an example")
    agree("logits", LogitTransform.from_config(model.config.get_text_config())(probe), own.logits[0, 0], 1e-4)
    agree("hidden states", head_inputs[1][1 - _OWN :], head_inputs[0][-1, -_OWN:-1], 1e-3)
    targets = ids[1:, 1:].flatten()
    agree("loss", loss, plain_loss(own.logits[1:, :-1].flatten(0, 1), targets, torch.ones_like(targets)), 1e-4)
    if balanced:
        agree("router's loss", router_loss(model, own.router_logits), own.aux_loss, 1e-4)
        agree("router's logits", outputs[0].router_logits[-1][-_OWN:], own.router_logits[-1][-_OWN:], 1e-3)
    return calls


@contextmanager
def _exact_arithmetic(model: Any, device: torch.device) -> Iterator[None]:
    """Run the model in fp32 in this context, without dropout, TF32 or the libraries' kernels."""
    with ExitStack() as stack:
        stack.callback(model.train, model.training)
        matmul = torch.backends.cuda.matmul
        if matmul.fp32_precision == "tf32":
            # Only this switch sets both of torch's two, and torch raises an error while they disagree.
            matmul.allow_tf32 = False
            stack.callback(setattr, matmul, "allow_tf32", True)
        stack.enter_context(_in_fp32(model.eval(), device))
        stack.enter_context(without_libraries(model))
        yield


@contextmanager
def _in_fp32(model: Any, device: torch.device) -> Iterator[None]:
    """Move each block to the device in fp32 only while its forward runs, so that the whole model is never there.

    The embedding and the head stay throughout, as some models read their weights without calling them.
    """
    units = blocks(model)
    inside = {module for unit in units for module in unit.modules()}
    outside = [module for module in model.modules() if module not in inside]
    tensors = {unit: [*unit.parameters(), *unit.buffers()] for unit in units}
    tensors |= {module: [*module.parameters(False), *module.buffers(False)] for module in outside}
    stored = {tensor: tensor.data for own in tensors.values() for tensor in own}
    staying = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    tensors = {module: [tensor for tensor in own if tensor not in staying] for module, own in tensors.items()}
    # A table with a row for each token and layer can be half of a model, so only the rows that it gives are upcast.
    largest = max(weight.numel() for weight in staying)
    tables = [module for module in outside if isinstance(module, nn.Embedding) and module.weight.numel() > largest]

    def to_device(own: Iterable[torch.Tensor], upcast: bool, *_: Any) -> None:
        for tensor in own:
            moved = stored[tensor].to(device)  # One call that also changed the dtype would convert on the host.
            tensor.data = moved.float() if upcast and moved.is_floating_point() else moved

    def put_back(own: Iterable[torch.Tensor], *_: Any) -> None:
        for tensor in own:
            tensor.data = stored[tensor]

    with ExitStack() as stack:
        stack.callback(put_back, stored)
        to_device(staying, True)
        for module, own in tensors.items():
            stack.enter_context(module.register_forward_pre_hook(partial(to_device, own, module not in tables)))
            stack.enter_context(module.register_forward_hook(partial(put_back, own)))
        for table in tables:
            stack.enter_context(table.register_forward_hook(lambda _, __, rows: rows.float()))
        yield
