"""Activation checkpointing: blocks run again in the backward pass, to save memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from ..model.architecture import blocks


class Recomputation:
    """Any number of a model's blocks, where transformers' own switch takes all of them or every n-th.

    Only a block's `forward` runs again, so the hooks with which an engine gathers its weights run once.
    """

    def __init__(self, model: Any) -> None:
        self.blocks = blocks(model) if model.supports_gradient_checkpointing else []
        self._forwards = [block.forward for block in self.blocks]

    def set(self, count: int) -> None:
        """The first blocks are the ones to recompute: by their turn, the later ones have freed their activations."""
        for index, (block, forward) in enumerate(zip(self.blocks, self._forwards, strict=True)):
            block.forward = partial(_checkpointed, forward) if index < count else forward


def _checkpointed(forward: Callable[..., Any], *positional: Any, **named: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*positional, **named)
    return checkpoint(partial(forward, **named), *positional, use_reentrant=False)
