"""One update: the step's examples go through the engine in micro-batches, and the optimizer takes a step."""

import logging
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ..config import Config
from ..data.batching.plan import Batch, Batcher, RankBalancer
from ..distributed.world import World
from ..engines.interface import Engine, Update
from ..errors import RunError
from ..memory.fitter import Fitter
from ..memory.gauge import is_out_of_memory
from ..memory.plan import examples_at
from ..model.losses import Loss
from ..schedule import Plan

logger = logging.getLogger(__name__)

_ROWS_SHOWN = 20


class StepResult(NamedTuple):
    loss: float  # Before the update.
    grad_norm: float | None  # None where an fp16 overflow skipped the update.
    learning_rate: float
    tokens: int
    metrics: dict[str, float]  # The loss's own, such as DPO's rewards.


@dataclass
class Stepper:
    """Runs training steps: gradient accumulation over micro-batches, and then the optimizer."""

    config: Config
    plan: Plan
    world: World
    engine: Engine
    loss: Loss
    batcher: Batcher  # With a fitter, its budget gives way to the fitter's choice.
    fitter: Fitter | None = None
    _cached: tuple[int, RankBalancer, Batch] | None = None

    def batch(self, step: int) -> Batch:
        """Return this rank's micro-batches for `step` at the present micro-batch size. The last result is cached."""
        batcher = self.batcher.resized(self.fitter.choice.tokens) if self.fitter else self.batcher
        if self._cached is None or self._cached[:2] != (step, batcher.balancer):
            indices = examples_at(self.plan.position(step), self.plan, batcher)
            self._cached = step, batcher.balancer, batcher.batch(indices)
        return self._cached[2]

    def train_step(self, step: int, batch: Batch) -> StepResult:
        """Run one training step on `batch`. Under --auto_fit, redo it with less memory if it runs out."""
        if not self.fitter:
            return self._update(step, batch, self._backward(step, batch))
        while True:
            with self.fitter.guarding(step, batch):
                losses = self.engine.attempt(partial(self._backward, step, batch), is_out_of_memory)
                return self._update(step, batch, losses)
            # `guarding` has caught a step that ran out of memory, and has chosen less.
            batch = self.batch(step)

    def _backward(self, step: int, batch: Batch) -> list[torch.Tensor]:
        """Seed dropout, accumulate the gradients of the step's micro-batches, and return their shares of the loss."""
        # Dropout is a function of the step, so a resumed run needs no saved generator.
        seed = int(np.random.SeedSequence([self.plan.seed, step, self.world.rank]).generate_state(1)[0])
        # torch.manual_seed would take a millisecond, to note a traceback for each kind of device that is not in use.
        torch.default_generator.manual_seed(seed)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        self.loss.reset_metrics()
        packs = [replace(pack, step=step) for pack in batch.packs]
        return [self.engine.backward(pack, 1 / batch.terms, pack is packs[-1]) for pack in packs]

    def _update(self, step: int, batch: Batch, losses: list[torch.Tensor]) -> StepResult:
        """Take the optimizer step and return its result. Raise if the loss or gradient is not finite.

        An fp16 overflow only skips the step.
        """
        if step + 1 < self.plan.total_steps:
            # Now, while a GPU works through the passes. A thread would take the GIL just as they are being launched.
            self.batch(step + 1)
        learning_rate = self.plan.learning_rate_at(step)
        update = self.engine.update(torch.stack(losses).sum(), learning_rate)
        metrics = self.loss.metrics(self.world)
        if math.isfinite(update.grad_norm):
            return StepResult(update.loss, update.grad_norm, learning_rate, batch.tokens, metrics)
        if not (self.config.fp16 and math.isfinite(update.loss)):
            raise self._not_finite_error(step, batch, losses, update)
        logger.info("Step %d: the fp16 gradient overflowed, so the update is skipped and the scale lowered.", step + 1)
        return StepResult(update.loss, None, learning_rate, batch.tokens, metrics)

    def _not_finite_error(self, step: int, batch: Batch, losses: list[torch.Tensor], update: Update) -> RunError:
        if math.isfinite(update.loss):
            what, packs = "gradient", batch.packs
        else:
            what, packs = "loss", [pack for pack, loss in zip(batch.packs, losses, strict=True) if not loss.isfinite()]
        own_rows = [row for pack in packs for row in pack.rows]
        rows = sorted({row for each in self.world.all_gather(own_rows) for row in each})
        listed = ", ".join(map(str, rows[:_ROWS_SHOWN]))
        if len(rows) > _ROWS_SHOWN:
            listed += f" and {len(rows) - _ROWS_SHOWN} more"
        return RunError(
            f"The {what} is not finite at step {step + 1}, in rows {listed} (from 0, across all files). "
            "Nothing of this step is kept. Look at those rows, lower --learning_rate, or use --bf16 for --fp16.",
            on_every_rank=True,
        )
