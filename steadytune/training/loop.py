"""For each step: backward, update, log, evaluate, save. The loop decides when, and the engine how."""

import logging
import math
import time
from dataclasses import dataclass

import numpy as np
import torch

from ..checkpoint.run_state import History
from ..config import Config
from ..data.batching.batches import Batch, Batcher
from ..data.batching.plan import step_examples
from ..distributed.signals import StopRequest
from ..distributed.world import World
from ..engines.base import Engine, Update
from ..errors import RunError, Stopped
from ..report.progress import Progress
from ..report.trackers import Trackers
from ..schedule import Plan
from .samples import Sampler
from .saving import Saver

logger = logging.getLogger(__name__)

_EVAL_MICRO_BATCHES = 16  # Examples are dealt this many per-device batches at a time.
_ROWS_SHOWN = 20


@dataclass
class Loop:
    config: Config
    plan: Plan
    world: World
    engine: Engine
    training: Batcher
    evaluation: Batcher | None
    history: History
    saver: Saver
    sampler: Sampler
    trackers: Trackers
    stop: StopRequest

    def run(self) -> None:
        plan, history = self.plan, self.history
        self._stop_if_asked()
        self._review(self.config.eval_on_start if not history.step else self._evaluation_due(), sample=True)
        steps = range(history.step, plan.total_steps)
        batches = self.training.batches(
            step_examples(plan.examples, plan.global_batch, plan.order_seed, step) for step in steps
        )
        progress = Progress(history.step, plan.total_steps, self.world.leads and not self.config.disable_tqdm)
        try:
            for step, batch in zip(steps, batches, strict=True):
                began, rate = time.monotonic(), plan.rate(step)
                update = self._update(step, batch, rate)
                history.step = step + 1
                logged = self._log(update, rate)
                progress.advance(history.step, update.loss, rate, batch.tokens, time.monotonic() - began, logged)
                last = history.step == plan.total_steps
                if not last:
                    self._stop_if_asked()  # Before evaluating, which could outlast the launcher's grace period.
                save = plan.due(self.config.save_strategy, self.config.save_steps, history.step)
                self._review(self._evaluation_due(), sample=save or last)
                if save:
                    self.saver.save(history.step)
        finally:
            progress.close()

    def _update(self, step: int, batch: Batch, rate: float) -> Update:
        # Dropout is a function of the step, so a resumed run needs no saved generator.
        torch.manual_seed(int(np.random.SeedSequence([self.plan.seed, step, self.world.rank]).generate_state(1)[0]))
        losses = [self.engine.backward(pack, 1 / batch.supervised, pack is batch.packs[-1]) for pack in batch.packs]
        update = self.engine.update(torch.stack(losses).sum(), rate)
        if math.isfinite(update.grad_norm):
            return update
        if not (self.config.fp16 and math.isfinite(update.loss)):
            raise self._not_finite(step, batch, losses, update)
        logger.info("Step %d: the fp16 gradient overflowed, so the update is skipped and the scale lowered.", step + 1)
        return update

    def _not_finite(self, step: int, batch: Batch, losses: list[torch.Tensor], update: Update) -> RunError:
        what = "gradient" if math.isfinite(update.loss) else "loss"
        packs = [pack for pack, loss in zip(batch.packs, losses, strict=True) if what != "loss" or not loss.isfinite()]
        rows = sorted({row for each in self.world.gather([row for pack in packs for row in pack.rows]) for row in each})
        listed = ", ".join(map(str, rows[:_ROWS_SHOWN])) + f" and {len(rows) - _ROWS_SHOWN} more" * (
            len(rows) > _ROWS_SHOWN
        )
        error = RunError(
            f"The {what} is not finite at step {step + 1}, in rows {listed} (numbered as by --dump_labels). "
            "Nothing of this step is kept. Look at those rows, lower --learning_rate, or use --bf16 for --fp16."
        )
        error.on_every_rank = True
        return error

    def _log(self, update: Update, rate: float) -> bool:
        config, step = self.config, self.history.step
        due = self.plan.due(config.logging_strategy, config.logging_steps, step) or (
            step == 1 and config.logging_first_step
        )
        if due:
            norm = update.grad_norm if math.isfinite(update.grad_norm) else None
            self.trackers.entry(self.history.add(loss=update.loss, learning_rate=rate, grad_norm=norm))
        return due

    def _evaluation_due(self) -> bool:
        config, step = self.config, self.history.step
        if any(entry.get("step") == step and "eval_loss" in entry for entry in self.history.entries[-2:]):
            return False  # The checkpoint that this run resumed from has it.
        strategy = config.eval_strategy or ("steps" if config.eval_steps else "epoch")
        return self.plan.due(strategy, config.eval_steps or config.logging_steps, step)

    def _review(self, evaluate: bool, sample: bool) -> None:
        step = self.history.step
        if evaluate and self.evaluation:
            loss = self._evaluate(self.evaluation)
            logger.info("step %d/%d  eval_loss %.4f", step, self.plan.total_steps, loss)
            self.trackers.entry(self.history.add(eval_loss=loss))
            sample = True
        if sample and self.sampler.prompts:
            text = self.sampler.sample()
            logger.info("Samples at step %d:\n%s", step, text)
            self.trackers.text(step, text)

    def _evaluate(self, batcher: Batcher) -> float:
        indices = np.arange(len(batcher.examples))
        size = self.config.per_device_eval_batch_size * self.world.size * _EVAL_MICRO_BATCHES
        total = torch.zeros((), dtype=torch.float64, device=self.world.device)
        for batch in batcher.batches(np.split(indices, range(size, len(indices), size))):
            for pack in batch.packs:
                total += self.engine.infer(pack.to(self.world.device))
            self._stop_if_asked()  # A resumed run makes up for the evaluation.
        return self.world.sum(total).item() / int(batcher.examples.supervised.sum())

    def _stop_if_asked(self) -> None:
        if received := self.stop.agreed():
            step = self.history.step
            self.saver.save(step)
            state = f"after step {step}, which is saved" if step else "before the first step"
            raise Stopped(f"Stopped by {received.name} {state}. Rerun the same command to go on.", 128 + received)
