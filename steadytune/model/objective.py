"""The module that engines wrap: a pack goes in, and its summed loss comes out."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from ..data.batching.pack import Pack
from .kernels import fused
from .kernels.attention import IMPLEMENTATION, Call, Kernel, Packed, per_segment
from .kernels.linear_layers import is_plain_lora
from .kernels.loss import ChunkedLogits, Logits, LogitTransform, WholeLogits
from .kernels.replacing import forwards_replaced
from .losses import CrossEntropy, Loss
from .parameters import ADAPTER, trains_in_full

_PRIME = 2**31 - 1
Metric = Callable[[Logits, Any], torch.Tensor]  # Of a pack's logits and the pack.


@dataclass(frozen=True)
class Neftune:
    """NEFTune (Jain et al., 2023): uniform noise on the token embeddings, in training only."""

    alpha: float
    seed: int

    def hook(self, model: Any, pack: Pack) -> AbstractContextManager[Any]:
        """Return a context in which the model's embedding adds the noise of `pack` to its output."""
        return model.get_input_embeddings().register_forward_hook(lambda _, __, embeddings: self.add(embeddings, pack))

    def add(self, embeddings: torch.Tensor, pack: Pack) -> torch.Tensor:
        """Return `embeddings` of (1, positions, width) with each example's noise added. The pack shares no prefixes."""
        if not pack.rows:  # A filler, which weighs nothing.
            return embeddings
        examples = zip(pack.rows, embeddings[0].split(pack.query_lengths), strict=True)
        return embeddings + torch.cat([self.noise(pack.step, row, example) for row, example in examples])

    def noise(self, step: int, row: int, example: torch.Tensor) -> torch.Tensor:
        """Return the noise for one example's (length, width) embeddings, the same in any pack, rank or device.

        torch's generators differ between devices, and drawing every value on the host would hold a GPU up. So the host
        draws two numbers for each position and one for each column, and the device computes (a * c + b) mod p from
        them. Those values are uniform and pairwise independent.
        """
        length, width = example.shape
        draw = np.random.default_rng([self.seed, step, row, length])
        slopes, offsets, columns = (
            torch.from_numpy(draw.integers(_PRIME, size=shape)).to(example.device, non_blocking=True)
            for shape in ((length, 1), (length, 1), (1, width))
        )
        uniform = (slopes * columns).add_(offsets).remainder_(_PRIME).float().div_(_PRIME)
        bound = self.alpha / math.sqrt(length * width)
        return uniform.mul_(2 * bound).sub_(bound).to(example.dtype)


@dataclass(frozen=True)
class ForwardMode:
    """How a model is run. Without `packed`, each example is a row of its own in the model's own layers."""

    packed: bool
    share: bool = False  # Examples that begin alike compute that prefix once.
    kernel: Kernel = per_segment
    fused: frozenset[str] = frozenset()  # The fused kernels that passed their check.
    noise: Neftune | None = None
    chunked: bool = True  # Without it a whole table of logits is made: if unpacked, by the model's own forward.
    fp8: bool = False  # The blocks' frozen matrices compute in FP8.
    replayable: bool = False  # A pass reads nothing of a pack but its tensors, as a CUDA graph needs.
    replayed: bool = False  # Small micro-batches are CUDA graphs. The engine decides this, once it knows the memory.

    def __str__(self) -> str:
        """List the features that are on, for the log's line that starts with "Path"."""
        parts = {
            "packed": self.packed,
            "one example at a time": not self.packed,
            "shared prefixes": self.share,
            "chunked loss": self.chunked,
            f"fused {', '.join(sorted(self.fused, key=str.lower))}": self.fused,
            "FP8 base": self.fp8,
            "CUDA graphs": self.replayed,
        }
        return ", ".join(name for name, on in parts.items() if on)


class Objective(nn.Module):
    def __init__(self, model: Any, mode: ForwardMode, loss: Loss | None = None) -> None:
        super().__init__()
        self.model: Any = model
        self.mode, self.loss = mode, loss or CrossEntropy()
        self.calls: list[Call] | None = None
        config = self.inner.config
        # transformers' SDPA mode ignores soft-capping.
        capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        self._own_attention = "eager" if capped else config._attn_implementation
        config._attn_implementation = IMPLEMENTATION if mode.packed else self._own_attention

    @property
    def inner(self) -> Any:
        """Return the transformers model, without peft's outer wrapper."""
        return without_peft_wrapper(self.model)

    @property
    def _makes_own_logits(self) -> bool:
        """Return whether the logits come from the model's stock forward, as when neither packed nor chunked."""
        return not (self.mode.packed or self.mode.chunked)

    @contextmanager
    def own_attention(self) -> Iterator[None]:
        """Switch the model back to its stock attention in this context, for calls without a pack."""
        config = self.inner.config
        before, config._attn_implementation = config._attn_implementation, self._own_attention
        try:
            yield
        finally:
            config._attn_implementation = before

    def forward(self, work: Pack | Callable[[], torch.Tensor], expected: float = 1.0) -> torch.Tensor:
        """Return the sum of a pack's terms of the loss. `expected` is the gradient that it will be given.

        A mixture's balancing loss is part of it in supervised training only.
        A function is run instead, for work such as generation that needs the engine to gather the weights.
        """
        # On an H100 SDPA prefers cuDNN, which builds a plan for each new length. This is not undone on the way out,
        # because a recomputed block must take the same backend again in the backward pass.
        torch.backends.cuda.enable_cudnn_sdp(False)
        if not isinstance(work, Pack):
            _reset_dynamic_rope(self.inner)
            return work()
        noise = self.mode.noise if self.training else None
        with noise.hook(self.inner, work) if noise else nullcontext():
            loss, outputs = self._run(work, partial(self.loss, expected=expected))
        if self.training and isinstance(self.loss, CrossEntropy) and wants_router_loss(self.inner.config):
            loss = loss + self._balancing_loss(work, outputs)
        return loss

    def measure(self, pack: Pack, metric: Metric) -> torch.Tensor:
        """Return `metric` of the pack's logits.

        Call it as `engine.infer(partial(objective.measure, pack, metric))`, with the pack on the device.
        """
        return self._run(pack, metric)[0]

    def _run(self, pack: Pack, metric: Metric) -> tuple[torch.Tensor, Any]:
        """Run the model on a pack. Return `metric` of the logits at the pack's sources, and the model's outputs."""
        model = self.inner
        ids, sources = (pack.input_ids[None], pack.sources) if self.mode.packed else _as_padded_rows(pack)
        inputs: dict[str, Any] = {"input_ids": ids, "use_cache": False}
        if wants_router_loss(model.config):  # A wrapper does not read this from its language model's configuration.
            inputs["output_router_logits"] = True
        if self.mode.packed:
            inputs["position_ids"] = pack.position_ids[None]
            inputs["packed"] = Packed(pack, self.mode.kernel, self.mode.fused, self.calls)
        else:
            _reset_dynamic_rope(model)
        if self._makes_own_logits:
            outputs = model(**inputs)
            return metric(WholeLogits(outputs.logits.flatten(0, 1)[sources]), pack), outputs
        outputs = backbone(model)(**inputs)
        hidden = outputs.last_hidden_state.flatten(0, 1).index_select(0, sources)
        return self._through_head(hidden, pack, metric), outputs

    def _through_head(self, hidden: torch.Tensor, pack: Pack, metric: Metric) -> torch.Tensor:
        """Return `metric` of the logits of `hidden`, which are made in chunks if the output head allows."""
        head = self.inner.get_output_embeddings()
        transform = LogitTransform.from_config(self.inner.config.get_text_config())
        if not can_chunk(head):
            return metric(WholeLogits(transform(head(hidden))), pack)
        head, linear = _unwrap_head(head)

        def forward(inputs: torch.Tensor) -> torch.Tensor:
            adapter = None
            if is_plain_lora(head):
                low = head.lora_A[ADAPTER](head.lora_dropout[ADAPTER](inputs)) * head.scaling[ADAPTER]
                adapter = low, head.lora_B[ADAPTER].weight
            triton = fused.LOSS in self.mode.fused
            return metric(ChunkedLogits(inputs, head.weight, linear.bias, transform, triton, adapter), pack)

        # The module is called, and called once, because ZeRO-3 gathers its weight in the module's hooks.
        with forwards_replaced({head: forward}):
            return head(hidden)

    def _balancing_loss(self, pack: Pack, outputs: Any) -> torch.Tensor:
        """Return a mixture's load-balancing loss, taken for each example and weighted by its supervised tokens."""
        model = self.inner
        if self._makes_own_logits:
            losses = [outputs.aux_loss]
        else:
            examples = zip(*(layer.split(pack.query_lengths) for layer in outputs.router_logits), strict=True)
            losses = [router_loss(model, router_logits) for router_logits in examples]
        weighted = [loss * supervised for loss, supervised in zip(losses, pack.supervised, strict=True)]
        return torch.stack(weighted).sum() * model.config.get_text_config().router_aux_loss_coef


def without_peft_wrapper(model: Any) -> Any:
    """Return the transformers model inside a PeftModel, its LoRA layers still in place, or else the model itself."""
    return model.get_base_model() if hasattr(model, "peft_config") else model


def backbone(model: Any) -> Any:
    """Return the model without its head. transformers' `base_model` is the whole where its prefix names no part."""
    return model.get_decoder() if model.base_model is model else model.base_model


def wants_router_loss(config: Any) -> bool:
    """Return whether the model's configuration turns on a mixture of experts' load-balancing loss."""
    text = config.get_text_config()
    return bool(getattr(text, "output_router_logits", False) and getattr(text, "router_aux_loss_coef", 0))


def router_loss(model: Any, router_logits: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """Return the load-balancing loss of these router logits, by the function in the model's own file."""
    function = sys.modules[type(model).__module__].load_balancing_loss_func
    return function(router_logits, model.num_experts, model.num_experts_per_tok).float()


def can_chunk(head: Any) -> bool:
    """Return whether the chunked loss can compute this output head, with whatever an adapter has made of it."""
    return type(_unwrap_head(head)[1]) is nn.Linear


def head_bias(head: Any) -> torch.Tensor | None:
    return _unwrap_head(head)[1].bias


def _unwrap_head(head: Any) -> tuple[Any, Any]:
    """Return the head's module that runs, and the layer that has its bias, looking through peft's wrappers."""
    if trains_in_full(head):
        head = head.modules_to_save[ADAPTER]
    if hasattr(head, "token_adapter"):  # peft's wrapper for trained token rows gives the merged matrix as its weight.
        return head, head.original_module
    return head, head.base_layer if is_plain_lora(head) else head


def _as_padded_rows(pack: Pack) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a pack's examples as rows of a batch, and its sources as indices into the flattened batch.

    Only a preference pair makes several rows. The padding is on the right, where a causal model does not see it.
    """
    rows = pad_sequence(list(pack.input_ids.split(pack.query_lengths)), batch_first=True)
    row_numbers = torch.bucketize(pack.sources, pack.query_offsets[1:].long(), right=True)
    return rows, row_numbers * rows.shape[1] + pack.position_ids[pack.sources]


def _reset_dynamic_rope(model: nn.Module) -> None:
    """Reset dynamic RoPE scaling. It follows the longest input so far, which would make a loss depend on its rank."""
    module: Any
    for module in model.modules():
        if getattr(module, "rope_type", None) == "dynamic" and hasattr(module, "original_inv_freq"):
            module.max_seq_len_cached = module.original_max_seq_len
            module.inv_freq = module.original_inv_freq
