"""How much memory a run will need, and the flags that would make it fit."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..config import Config
from ..engines.layout import Layout
from ..schedule import Plan
from .inputs import Inputs


def largest_micro_batch(config: Config, layout: Layout, inputs: Inputs, plan: Plan) -> int:
    """A rank's tokens in a step that is three standard deviations above the mean, within the budget."""
    lengths, count = inputs.data.train.lengths, math.ceil(plan.global_batch / layout.ranks)
    likely = min(count * lengths.mean() + 3 * np.sqrt(count) * lengths.std(), count * lengths.max())
    return int(min(max(likely, lengths.max()), config.per_device_train_batch_size * inputs.data.max_length))


def savings(config: Config, layout: Layout) -> Iterator[tuple[list[str], Config, Layout]]:
    """Ever more flags that save memory. Those that keep the loss curve come first."""
    flags: list[str] = []
    if config.precision == "fp32":
        config = replace(config, bf16=True)
        yield (flags := [*flags, "--bf16"]), config, layout
    if not config.gradient_checkpointing:
        config = replace(config, gradient_checkpointing=True)
        yield (flags := [*flags, "--gradient_checkpointing"]), config, layout
    if (batch := config.per_device_train_batch_size) > 1:
        steps = batch * config.gradient_accumulation_steps
        config = replace(config, per_device_train_batch_size=1, gradient_accumulation_steps=steps)
        yield (
            (flags := [*flags, f"--per_device_train_batch_size 1 --gradient_accumulation_steps {steps}"]),
            config,
            layout,
        )
    if config.q_lora:
        return
    instead = " (in place of --fsdp)" * bool(config.fsdp)
    settings = {"zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "stage3_max_reuse_distance": 0}}
    for name, offload in (("zero3", False), ("zero3_offload", True)):
        sharded = Layout("zero", layout.ranks, 3, offload, offload, zero_settings=settings)
        yield [*flags, f"--deepspeed ds_configs/{name}.json{instead}"], config, sharded
