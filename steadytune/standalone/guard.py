"""Undo the two inference settings that `from_pretrained` leaves on. This file works when copied alone."""

from typing import Any


def prepare_for_training(model: Any) -> None:
    """Turn the KV cache off and train mode on, in a transformers model or in any module that holds one.

    An activation-checkpoint wrapper from outside transformers runs each layer twice, and the second run appends to the
    cache, so that the keys outgrow the attention mask. In eval mode dropout is off, and transformers' own
    checkpointing does nothing.
    """
    for module in model.modules():
        config = getattr(module, "config", None)
        if hasattr(config, "use_cache"):
            module.config.use_cache = False
    model.train()
