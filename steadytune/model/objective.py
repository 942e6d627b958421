"""The module that engines wrap: a pack goes in, and its summed loss comes out."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..data.batching.pack import Pack
from .kernels import fused
from .kernels.attention import IMPLEMENTATION, Call, Kernel, Packed, per_segment
from .kernels.loss import Logits, chunked_loss, plain_loss
from .noise import Neftune


@dataclass(frozen=True)
class ForwardMode:
    """How a model is run. Without `packed`, each example goes alone through the model's own forward."""

    packed: bool
    share: bool = False
    kernel: Kernel = per_segment
    fused: frozenset[str] = frozenset()  # The fused kernels that passed their check.
    noise: Neftune | None = None


class Objective(nn.Module):
    def __init__(self, model: Any, mode: ForwardMode) -> None:
        super().__init__()
        self.model: Any = model
        self.mode = mode
        self.calls: list[Call] | None = None
        config = self.inner.config
        # transformers' SDPA mode ignores soft-capping.
        capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        self._own_attention = "eager" if capped else config._attn_implementation
        config._attn_implementation = IMPLEMENTATION if mode.packed else self._own_attention

    @property
    def inner(self) -> Any:
        """The transformers model, which peft's wrapper would hide."""
        return self.model.get_base_model() if hasattr(self.model, "peft_config") else self.model

    @contextmanager
    def own_attention(self) -> Iterator[None]:
        config = self.inner.config
        before, config._attn_implementation = config._attn_implementation, self._own_attention
        try:
            yield
        finally:
            config._attn_implementation = before

    def forward(self, work: Pack | Callable[[], torch.Tensor], expected: float = 1.0) -> torch.Tensor:
        """The loss summed over a pack's supervised tokens; `expected` is the gradient that it will be given.

        A function is run instead, for work such as generation that needs the engine to gather the weights.
        """
        if not isinstance(work, Pack):
            return work()
        with self._noise(work):
            return self._packed(work, expected) if self.mode.packed else self._unpacked(work)

    def _noise(self, pack: Pack) -> AbstractContextManager[Any]:
        noise = self.mode.noise
        if noise is None or not self.training:
            return nullcontext()

        def add(_module: nn.Module, _inputs: Any, embeddings: torch.Tensor) -> torch.Tensor:
            return noise.add(embeddings, pack)

        return self.inner.get_input_embeddings().register_forward_hook(add)

    def _packed(self, pack: Pack, expected: float) -> torch.Tensor:
        model = self.inner
        outputs = model.base_model(
            input_ids=pack.input_ids[None],
            position_ids=pack.position_ids[None],
            use_cache=False,
            packed=Packed(pack, self.mode.kernel, self.calls),
        )
        hidden = outputs.last_hidden_state.squeeze(0).index_select(0, pack.sources)
        text, triton = model.config.get_text_config(), fused.LOSS in self.mode.fused
        loss = _head_loss(model.get_output_embeddings(), hidden, pack, Logits.of(text), expected, triton)
        if wants_router_loss(model.config):
            examples = zip(*(layer.split(pack.query_lengths) for layer in outputs.router_logits), strict=True)
            for router_logits, supervised in zip(examples, pack.supervised, strict=True):
                loss = loss + router_loss(model, router_logits) * (text.router_aux_loss_coef * supervised)
        return loss

    def _unpacked(self, pack: Pack) -> torch.Tensor:
        model = self.inner
        _forget_longest(model)
        balanced = wants_router_loss(model.config)
        # A wrapper does not read this setting from its language model's configuration.
        options = {"output_router_logits": True} if balanced else {}
        outputs = model(input_ids=pack.input_ids[None], use_cache=False, **options)
        loss = plain_loss(outputs.logits[0, pack.sources], pack.targets, pack.counts)
        if balanced:
            loss = loss + outputs.aux_loss * (model.config.get_text_config().router_aux_loss_coef * pack.supervised[0])
        return loss


def wants_router_loss(config: Any) -> bool:
    text = config.get_text_config()
    return bool(getattr(text, "output_router_logits", False) and getattr(text, "router_aux_loss_coef", 0))


def router_loss(model: Any, router_logits: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """A mixture of experts' balancing loss, by the function that stands beside the model's class."""
    function = sys.modules[type(model).__module__].load_balancing_loss_func
    return function(router_logits, model.num_experts, model.num_experts_per_tok).float()


def _head_loss(
    head: Any, hidden: torch.Tensor, pack: Pack, transform: Logits, expected: float, triton: bool
) -> torch.Tensor:
    if isinstance(getattr(head, "modules_to_save", None), nn.ModuleDict):  # peft's copy, which trains in full.
        head = head.modules_to_save["default"]
    # peft's wrapper for trained token rows presents the merged matrix as its weight.
    plain = head.original_module if hasattr(head, "token_adapter") else head
    if type(plain) is not nn.Linear:
        return plain_loss(transform(head(hidden)), pack.targets, pack.counts)

    def forward(inputs: torch.Tensor) -> torch.Tensor:
        return chunked_loss(inputs, head.weight, plain.bias, pack.targets, pack.counts, transform, expected, triton)

    # The module is called, and called once, because ZeRO-3 gathers its weight in the module's hooks.
    own, head.forward = head.forward, forward
    try:
        return head(hidden)
    finally:
        head.forward = own


def _forget_longest(model: nn.Module) -> None:
    """Dynamic RoPE keeps the scaling of the longest input so far, which would make a loss depend on its rank."""
    module: Any
    for module in model.modules():
        if getattr(module, "rope_type", None) == "dynamic" and hasattr(module, "original_inv_freq"):
            module.max_seq_len_cached = module.original_max_seq_len
            module.inv_freq = module.original_inv_freq
