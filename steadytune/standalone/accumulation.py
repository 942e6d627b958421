"""Fit gradient accumulation to a small data set. This file works when copied alone."""

import logging
import math

logger = logging.getLogger(__name__)


def clamp_accumulation(examples: int, per_device_batch: int, accumulation: int, ranks: int) -> int:
    """Return `accumulation`, or with a warning an epoch's micro-batches per rank where those are fewer.

    With a larger count an epoch never completes an accumulation cycle. transformers 4.28 then steps on gradients that
    FSDP has not reduced, and crashes in AdamW; later releases train on a smaller batch than the flags say.
    """
    given = {"examples": examples, "per_device_batch": per_device_batch, "accumulation": accumulation, "ranks": ranks}
    for name, value in given.items():
        if value < 1:
            raise ValueError(f"{name} must be at least 1, not {value}")
    micro_batches = math.ceil(examples / (per_device_batch * ranks))
    if accumulation <= micro_batches:
        return accumulation
    logger.warning(
        f"Gradient accumulation lowered from {accumulation} to {micro_batches}: one update would take "
        f"{ranks * per_device_batch * accumulation} examples (ranks x batch x accumulation = "
        f"{ranks} x {per_device_batch} x {accumulation}), and the data has only {examples}."
    )
    return micro_batches
