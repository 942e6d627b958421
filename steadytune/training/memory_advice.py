"""How much memory a run will need, and the flags that would make it fit."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from ..config import Config
from ..engines.layout import Layout
from ..engines.memory import GB, USABLE, Sizes, estimate
from ..schedule import Plan
from .inputs import Inputs

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MemoryAdvice:
    config: Config
    layout: Layout
    inputs: Inputs
    plan: Plan
    sizes: Sizes
    device: torch.device

    @property
    def _device_type(self) -> str:
        return "cuda" if self.config.plan_gpus or self.config.plan_gpu_memory else self.device.type

    def _parts(self, config: Config, layout: Layout) -> dict[str, float]:
        tokens = largest_micro_batch(config, layout, self.inputs, self.plan)
        return estimate(self.sizes, config, layout, tokens, self._device_type)

    def summary(self) -> str:
        parts = self._parts(self.config, self.layout)
        detail = ", ".join(f"{name} {size / GB:.1f}" for name, size in parts.items())
        holder = "GPU" if self._device_type == "cuda" else "process"
        return f"about {sum(parts.values()) / GB:.1f} GB per {holder} ({detail})"

    def tell_whether_it_fits(self) -> None:
        if self.config.plan_gpu_memory:
            capacity = self.config.plan_gpu_memory * 2**30  # GPUs are sold in GiB.
        elif self.device.type == "cuda":
            capacity = torch.cuda.get_device_properties(self.device).total_memory
        else:
            return
        if sum(self._parts(self.config, self.layout).values()) <= USABLE * capacity:
            logger.info("The run should fit a GPU of %.0f GB.", capacity / 2**30)
            return
        advice = "Lower --model_max_length, train an adapter with --use_lora or --q_lora, or use larger GPUs."
        for flags, config, layout in savings(self.config, self.layout):
            size = sum(self._parts(config, layout).values())
            if size <= USABLE * capacity:
                advice = f"With {' '.join(flags)} it needs about {size / GB:.1f} GB."
                break
        logger.warning("The run will not fit a GPU of %.0f GB. %s", capacity / 2**30, advice)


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
