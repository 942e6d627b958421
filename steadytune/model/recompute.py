"""Activation checkpointing of blocks, with tiled MLPs and with offloading of the blocks' inputs to the host."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from .architecture import blocks
from .objective import wants_router_loss

# The same for every length, since ZeRO-3 may gather a weight at each call, and the ranks' calls must match.
TILES = 16
_HOST_PIECE = 1 << 23  # Elements of an offloaded piece.


class Recomputation:
    """The switches for checkpointing any number of blocks. transformers' own takes all of them or every n-th.

    Only a module's `forward` runs again, so the hooks with which an engine gathers its weights run once.
    """

    def __init__(self, model: Any, packed: bool = True) -> None:
        self.blocks = blocks(model) if model.supports_gradient_checkpointing else []
        # Only the check that allows packing shows that no module mixes tokens unasked. A balancing loss reads the
        # router's output of a whole call.
        tiles = packed and not wants_router_loss(model.config)
        self.tileable = [part for block in self.blocks for part in block.children() if tiles and _is_tokenwise(part)]
        self._count, self._tiled, self._offloaded = 0, False, False

    def set(self, count: int, tiled: bool = False, offloaded: bool = False) -> None:
        """Checkpoint the first `count` blocks, which are recomputed last, and switch tiling and offloading."""
        self._count, self._tiled, self._offloaded = count, tiled, offloaded

    def run_block(self, index: int, forward: Callable[..., Any], /, *positional: Any, **named: Any) -> Any:
        """Call the `forward` of block `index`, under activation checkpointing if that block is recomputed."""
        if index < self._count:
            return _checkpointed(forward, self._offloaded, *positional, **named)
        return forward(*positional, **named)

    def run_part(self, forward: Callable[..., Any], /, *positional: Any, **named: Any) -> Any:
        """Call the `forward` of an MLP or a norm, in tiles of tokens if tiling is on."""
        return _in_tiles(forward, *positional, *named.values()) if self._tiled else forward(*positional, **named)


def _is_tokenwise(part: nn.Module) -> bool:
    """Return whether a part of a block treats each token alone, as the MLP, the experts and the norms do.

    A part that is given nothing but the hidden states cannot tell where examples meet, so it cannot mix tokens.
    """
    arguments = list(inspect.signature(type(part).forward).parameters.values())[1:]
    takes_one = len(arguments) == 1 and arguments[0].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD
    convolves = any(isinstance(module, nn.Conv1d) for module in part.modules())
    return takes_one and not convolves and any(True for _ in part.parameters())


def _checkpointed(forward: Callable[..., Any], offloaded: bool, /, *positional: Any, **named: Any) -> Any:
    """Call `forward` under activation checkpointing, with its inputs saved on the host if `offloaded`."""
    if not torch.is_grad_enabled():
        return forward(*positional, **named)
    with _saving_on_host() if offloaded else nullcontext():
        return checkpoint(partial(forward, **named), *positional, use_reentrant=False)


def _saving_on_host() -> saved_tensors_hooks:
    """Return hooks that move the tensors saved for the backward pass to pinned host memory, in pieces of one size.

    torch rounds a block of pinned memory up to a power of two, and keeps it for that size alone once it is freed. Whole
    inputs of mixed lengths would so come to hold up to four times what the longest needs.
    """
    on_cpu = save_on_cpu(pin_memory=True)

    def pack(tensor: torch.Tensor) -> tuple[torch.Size, list[Any]]:
        return tensor.shape, [on_cpu.pack_hook(piece) for piece in tensor.reshape(-1).split(_HOST_PIECE)]

    def unpack(packed: tuple[torch.Size, list[Any]]) -> torch.Tensor:
        shape, pieces = packed
        return torch.cat([on_cpu.unpack_hook(piece) for piece in pieces]).view(shape)

    return saved_tensors_hooks(pack, unpack)


def _in_tiles(forward: Callable[..., Any], hidden_states: torch.Tensor) -> Any:
    """Call `forward` on TILES slices of the tokens, each checkpointed by itself, and concatenate the outputs."""
    if hidden_states.shape[-2] == 1 and not torch.is_grad_enabled():  # Generation.
        return forward(hidden_states)
    # Some MLPs return flattened tokens, so a batch of prompts goes as one row, which keeps their order.
    batch, tokens = hidden_states.shape[:-1], hidden_states.shape[:-1].numel()
    hidden_states = hidden_states.reshape(1, tokens, -1) if len(batch) == 2 else hidden_states
    if tokens < TILES:
        hidden_states = F.pad(hidden_states, (0, 0, 0, TILES - tokens))

    def run(tile: torch.Tensor) -> Any:
        return forward(tile.clone())  # Some routers add noise to their input in place.

    def concatenated(tiles: Any) -> torch.Tensor:
        whole = torch.cat(tiles, dim=-2)
        whole = whole[..., :tokens, :] if tokens < TILES else whole
        return whole.reshape(*batch, -1) if whole.dim() == 3 else whole

    # The backward pass of `split` is one copy. That of `tensor_split` makes a whole tensor for each tile.
    length, longer = divmod(hidden_states.shape[-2], TILES)
    lengths = [length + 1] * longer + [length] * (TILES - longer)
    outputs = [_checkpointed(run, False, tile) for tile in hidden_states.split(lengths, dim=-2)]
    return (
        tuple(map(concatenated, zip(*outputs, strict=True))) if isinstance(outputs[0], tuple) else concatenated(outputs)
    )
