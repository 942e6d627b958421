"""Turns a loaded base into the model that trains. No other file gives a module another `forward` for good."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from ..config import Config
from ..distributed.world import World
from ..standalone.guard import prepare_for_training
from .checks.forward import check_packing, choose_forward_mode
from .dropout import disable_dropout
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
    """Add the adapter, choose the kernels by their start-up checks, and install them with activation checkpointing.

    The weights stay on the host. `longest` is the length of the longest example. Every rank calls this, and they all
    end on the same path.
    """
    if config.objective == "dpo":  # Or the rewards would be noise, since the reference has none.
        disable_dropout(model)
    # Whether examples stay apart in a pack is a property of the base, and shows only in unquantized weights.
    packing = check_packing(model, config, longest, world)
    prepare_for_training(model)
    if add_adapter:
        with world.fail_together():
            model = add_adapter(model)
    # Each kernel is checked on the modules that it will serve, as the adapter has left them.
    mode = choose_forward_mode(without_peft_wrapper(model), config, packing, world)
    return Transformed(model, mode, replace_forwards(model, mode, world.device))


def replace_forwards(model: Any, mode: ForwardMode, device: torch.device) -> Recomputation:
    """Install the kernels of `mode` in the model, and return the switches for tiling and recomputation, all off.

    Forwards are replaced in this order, so that at run time each step wraps those before it:
    1. Kernels take the place of the modules' own code. No module gets two.
    2. Tiling wraps each block's MLP and norms.
    3. Activation checkpointing wraps each block.
    An engine's hooks go around all of these. `Objective` selects the attention kernel, which replaces no forward.
    """
    model = without_peft_wrapper(model)
    kernels = {
        **linear_layers.forwards(model, fused.LINEAR in mode.fused, mode.fp8, device),
        **experts.forwards(model, fused.EXPERTS in mode.fused),
        **fused.forwards(model, mode.fused),
        **recurrent.forwards(model),
    }
    for module, forward in kernels.items():
        module.forward = forward

    recomputation = Recomputation(model, mode.packed)
    for part in recomputation.tileable:
        part.forward = partial(recomputation.run_part, part.forward)
    for index, block in enumerate(recomputation.blocks):
        block.forward = partial(recomputation.run_block, index, block.forward)
    return recomputation
