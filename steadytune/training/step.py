"""One update: the step's examples go through the engine in micro-batches, and the optimizer takes a step."""

import logging
import math
from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ..config import Config
from ..data.batching.batches import Batch, Batcher
from ..data.batching.plan import RankBalancer, step_examples
from ..distributed.world import World
from ..engines.interface import Engine, Update
from ..errors import RunError
from ..memory.failures import Dropped, attempt, is_out_of_memory
from ..memory.fitter import Fitter
from ..schedule import Plan

logger = logging.getLogger(__name__)

_ROWS_SHOWN = 20


class StepResult(NamedTuple):
    loss: float  # Before the update.
    grad_norm: float | None  # None where an fp16 overflow skipped the update.
    learning_rate: float
    tokens: int


@dataclass
class Stepper:
    config: Config
    plan: Plan
    world: World
    engine: Engine
    batcher: Batcher  # With a fitter, its budget gives way to the fitter's choice.
    fitter: Fitter | None = None
    _prepared: tuple[int, RankBalancer, Batch] | None = None

    def updates(self, first_step: int) -> Generator[StepResult, None, None]:
        """Makes one update each time that it is advanced, from `first_step` to the end of the plan."""
        for step in range(first_step, self.plan.total_steps):
            yield self.take(step, self._batch(step))

    def _batch(self, step: int) -> Batch:
        """The step's batch under the present budget, which may have been prepared already."""
        batcher = self._batcher()
        if self._prepared is None or self._prepared[:2] != (step, batcher.balancer):
            self._prepared = step, batcher.balancer, batcher.batch(self._examples(step))
        return self._prepared[2]

    def _batcher(self) -> Batcher:
        return self.batcher.resized(self.fitter.choice.tokens) if self.fitter else self.batcher

    def _examples(self, step: int) -> np.ndarray:
        plan = self.plan
        groups = self.batcher.examples.groups if plan.shuffle_by_row else None
        return step_examples(plan.examples, plan.global_batch, plan.order_seed, plan.position(step), groups)

    def take(self, step: int, batch: Batch) -> StepResult:
        if not self.fitter:
            return self._update(step, batch, self._backward(step, batch))
        while True:
            try:
                with self.fitter.watching(step, batch):
                    losses = attempt(partial(self._backward, step, batch), self.engine, self.world, is_out_of_memory)
                    return self._update(step, batch, losses)
            except Dropped as cause:
                self.fitter.back_off(step, batch, cause)
                batch = self._batch(step)

    def _backward(self, step: int, batch: Batch) -> list[torch.Tensor]:
        # Dropout is a function of the step, so a resumed run needs no saved generator.
        seed = int(np.random.SeedSequence([self.plan.seed, step, self.world.rank]).generate_state(1)[0])
        # torch.manual_seed would take a millisecond, to note a traceback for each kind of device that is not in use.
        torch.default_generator.manual_seed(seed)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        packs = [replace(pack, step=step) for pack in batch.packs]
        return [self.engine.backward(pack, 1 / batch.supervised, pack is packs[-1]) for pack in packs]

    def _update(self, step: int, batch: Batch, losses: list[torch.Tensor]) -> StepResult:
        if step + 1 < self.plan.total_steps:
            # Now, while a GPU works through the passes. A thread would take the GIL just as they are being launched.
            self._batch(step + 1)
        learning_rate = self.plan.learning_rate_at(step)
        update = self.engine.update(torch.stack(losses).sum(), learning_rate)
        if math.isfinite(update.grad_norm):
            return StepResult(update.loss, update.grad_norm, learning_rate, batch.tokens)
        if not (self.config.fp16 and math.isfinite(update.loss)):
            raise self._not_finite(step, batch, losses, update)
        logger.info("Step %d: the fp16 gradient overflowed, so the update is skipped and the scale lowered.", step + 1)
        return StepResult(update.loss, None, learning_rate, batch.tokens)

    def _not_finite(self, step: int, batch: Batch, losses: list[torch.Tensor], update: Update) -> RunError:
        if math.isfinite(update.loss):
            what, packs = "gradient", batch.packs
        else:
            what, packs = "loss", [pack for pack, loss in zip(batch.packs, losses, strict=True) if not loss.isfinite()]
        own_rows = [row for pack in packs for row in pack.rows]
        rows = sorted({row for each in self.world.gather(own_rows) for row in each})
        listed = ", ".join(map(str, rows[:_ROWS_SHOWN]))
        if len(rows) > _ROWS_SHOWN:
            listed += f" and {len(rows) - _ROWS_SHOWN} more"
        return RunError(
            f"The {what} is not finite at step {step + 1}, in rows {listed} (from 0, across all files). "
            "Nothing of this step is kept. Look at those rows, lower --learning_rate, or use --bf16 for --fp16.",
            on_every_rank=True,
        )
