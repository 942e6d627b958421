"""Turns a loaded base into the model that trains. No other file gives a module another `forward` for good."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from ..config import Config
from ..distributed.world import World
from ..standalone.guard import prepare_for_training
from .checks.forward import check_packing, choose_forward_mode
from .kernels import fused, linear_layers, recurrent
from .lora import experts
from .objective import ForwardMode, without_peft_wrapper
from .recompute import Recomputation


class Transformed(NamedTuple):
    model: Any
    mode: ForwardMode
    recomputation: Recomputation


def transform(
    model: Any, config: Config, longest: int, world: World, add_adapter: Callable[[Any], Any] | None = None
) -> Transformed:
    """Apply the adapter, the kernels, the tiles and recomputation, in that order. The weights stay on the host.

    `longest` is the length of the longest example. Every rank calls this, and they all end on the same path.
    """
    # Whether examples stay apart in a pack is a property of the base, and shows only in unquantized weights.
    packing = check_packing(model, config, longest, world)
    prepare_for_training(model)
    if add_adapter:
        with world.together():
            model = add_adapter(model)
    # Each kernel is checked on the modules that it will serve, as the adapter has left them.
    mode = choose_forward_mode(without_peft_wrapper(model), config, packing, world)
    return Transformed(model, mode, replace_forwards(model, mode, world.device))


def replace_forwards(model: Any, mode: ForwardMode, device: torch.device) -> Recomputation:
    """Put the model on the kernels of `mode`. Returns the switches for tiles and recomputation, all off."""
    model = without_peft_wrapper(model)
    # These compute a module in place of its own code. No module is in two of them.
    kernels = {
        **linear_layers.forwards(model, fused.LINEAR in mode.fused, mode.fp8, device),
        **experts.forwards(model, fused.EXPERTS in mode.fused),
        **fused.forwards(model, mode.fused),
        **recurrent.forwards(model),
    }
    for module, forward in kernels.items():
        module.forward = forward
    # These wrap whatever a module computes by now.
    recomputation = Recomputation(model, mode.packed)
    for part in recomputation.tileable:
        part.forward = partial(recomputation.run_part, part.forward)
    for index, block in enumerate(recomputation.blocks):
        block.forward = partial(recomputation.run_block, index, block.forward)
    return recomputation
