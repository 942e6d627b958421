"""For each step: backward, update, log, evaluate, save. The loop decides when, and the engine how."""

import logging
import time
from dataclasses import dataclass

import numpy as np
import torch

from ..checkpoint.run_state import History
from ..config import Config
from ..data.batching.batches import Batcher
from ..distributed.signals import StopRequest
from ..distributed.world import World
from ..engines.base import Engine
from ..errors import Stopped
from ..report.progress import Progress
from ..report.trackers import Trackers
from ..schedule import Plan
from .samples import Sampler
from .saving import Saver
from .step import Stepper, StepResult

logger = logging.getLogger(__name__)

_EVAL_MICRO_BATCHES = 16  # Examples are dealt this many per-device batches at a time.


@dataclass
class Loop:
    config: Config
    plan: Plan
    world: World
    engine: Engine
    stepper: Stepper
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
        progress = Progress(history.step, plan.total_steps, self.world.leads and not self.config.disable_tqdm)
        try:
            began = time.monotonic()
            for result in self.stepper.updates(history.step):
                history.step += 1
                logged = self._log(result)
                seconds = time.monotonic() - began
                progress.advance(history.step, result.loss, result.learning_rate, result.tokens, seconds, logged)
                last = history.step == plan.total_steps
                if not last:
                    self._stop_if_asked()  # Before evaluating, which could outlast the launcher's grace period.
                save = plan.due(self.config.save_strategy, self.config.save_steps, history.step)
                self._review(self._evaluation_due(), sample=save or last)
                if save:
                    self.saver.save(history.step)
                began = time.monotonic()
        finally:
            progress.close()

    def _log(self, result: StepResult) -> bool:
        config, step = self.config, self.history.step
        due = self.plan.due(config.logging_strategy, config.logging_steps, step) or (
            step == 1 and config.logging_first_step
        )
        if due:
            entry = self.history.add(loss=result.loss, learning_rate=result.learning_rate, grad_norm=result.grad_norm)
            self.trackers.entry(entry)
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
