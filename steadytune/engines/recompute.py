"""Activation checkpointing: blocks run again in the backward pass, to save memory."""

import logging
from typing import Any

logger = logging.getLogger(__name__)


def enable_activation_checkpointing(model: Any) -> None:
    # transformers renamed this after 5.17.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    try:
        enable({"use_reentrant": False})
    except ValueError:
        logger.warning("%s has no activation checkpointing, so it trains without.", type(model).__name__)
