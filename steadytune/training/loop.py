"""For each step: update, log, evaluate, save. The loop decides when, and the engine how."""

import logging
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..checkpoint.run_state import RunState
from ..config import Config
from ..data.batching.pack import PairPack
from ..data.batching.pairs import PairBatcher
from ..data.batching.plan import Batch, Batcher
from ..distributed.world import World
from ..errors import Stopped
from ..model.build import Inputs
from ..model.losses import answer_log_probs
from ..report.progress import CountProgress, Progress, describe_rewards
from ..report.trackers import Trackers
from .answering import sample
from .callbacks import Callback
from .hardware import PreparedEngine
from .saving import Saver
from .step import StepResult

logger = logging.getLogger(__name__)

_EVAL_MICRO_BATCHES = 16  # Examples are assigned to ranks this many per-device batches at a time.


def evaluation_batches(batcher: Batcher, config: Config, world: World) -> Iterator[Batch]:
    """Yield this rank's batches of all the batcher's examples or pairs, in their own order."""
    count, size = len(batcher.lengths), config.per_device_eval_batch_size * world.size * _EVAL_MICRO_BATCHES
    return batcher.batches(np.arange(first, min(first + size, count)) for first in range(0, count, size))


@dataclass
class Listeners:
    """Passes what happens in a run to its trackers and callbacks, and collects the callbacks' wish to stop."""

    trackers: Trackers
    callbacks: Sequence[Callback]
    want_stop: bool = False  # On this rank.

    def log(self, entry: Mapping[str, Any]) -> None:
        """Pass a training or an evaluation entry of the log history to the trackers and the callbacks."""
        self.trackers.log_entry(entry)
        for callback in self.callbacks:
            handle = callback.on_evaluate if "eval_loss" in entry else callback.on_log
            self.want_stop |= bool(handle(dict(entry)))

    def on_save(self, step: int, folder: Path) -> None:
        for callback in self.callbacks:
            self.want_stop |= bool(callback.on_save(step, folder))


@dataclass
class Loop:
    config: Config
    state: RunState
    world: World
    prepared: PreparedEngine
    saver: Saver
    inputs: Inputs
    listeners: Listeners
    signals: list[int]  # The stop signals that this rank has received so far.

    def run(self) -> None:
        """Train from the state's step to the last, or to an early stop, and wait for the last checkpoint."""
        state, first_step, total = self.state, self.state.step, self.state.plan.total_steps
        self._stop_if_signalled()
        if state.plan.beta and state.step == 0:
            for batcher in filter(None, (self.prepared.stepper.batcher, self.prepared.evaluation)):
                self._take_reference(batcher)
        # Imported weights have no checkpoint of ours, so their evaluation must not become the best.
        exportable = not self.config.load_best_model_at_end or self.saver.kept.folder(state.step) is not None
        if state.step == 0:
            self._evaluate_untrained()
        elif self._evaluation_due() and exportable:
            self._evaluate_and_log()  # A signal came between this step and its evaluation.
        self._sample()

        stepper = self.prepared.stepper
        progress = Progress(state.step, total, bar=self.world.is_rank_zero and not self.config.disable_tqdm)
        with closing(progress):
            while state.step < total and not self._ends_early():
                began = time.monotonic()
                self._record(stepper.train_step(state.step, stepper.batch(state.step)), progress, began)
                if state.step == first_step + 1:  # Not earlier, so that the memory which a step takes is known.
                    self.saver.prepare(state, time.monotonic() - began)
                self._after_update()
                state.seconds += time.monotonic() - began
        if state.step < total:
            self._finish_early()
        self.saver.wait()
        self.saver.free_staging_buffers()

    def _finish_early(self) -> None:
        """Run the final evaluation and save, after stopping early."""
        if self.prepared.evaluation is not None and self.config.eval_strategy != "no" and not self.state.evaluated:
            self._evaluate_and_log()
        if self.config.save_strategy != "no":
            self.saver.save(self.state, wait=True)

    def _record(self, result: StepResult, progress: Progress, began: float) -> None:
        """Add a step's result to the run state and the progress bar, and log it if that is due."""
        config, state = self.config, self.state
        state.add_step(result.loss, result.learning_rate, result.grad_norm, result.tokens)
        due = state.plan.due(config.logging_strategy, config.logging_steps, state.step)
        logged = due or (state.step == 1 and config.logging_first_step)
        seconds = time.monotonic() - began
        figures = f"loss {state.mean_loss():.4f}{describe_rewards(result.metrics)}  lr {result.learning_rate:.2e}"
        progress.advance(state.step, figures, result.tokens, seconds, logged)
        if logged:
            self.listeners.log(state.log_step(result.metrics))

    def _after_update(self) -> None:
        """Do what is due after an optimizer step: stop on a signal, evaluate, sample and save."""
        config, state = self.config, self.state
        last = state.step == state.plan.total_steps
        self.saver.check()
        if not last:
            self._stop_if_signalled()  # Before evaluating, which could outlast the launcher's grace period.
        evaluate = self._evaluation_due()
        if evaluate:
            self._evaluate_and_log()
        save = state.plan.due(config.save_strategy, config.save_steps, state.step)
        if evaluate and config.load_best_model_at_end and self.saver.is_best_so_far(state):
            save = True  # Whatever the schedule, or these weights could not be exported.
        if evaluate or save or last:
            self._sample()
        if save:
            self.saver.save(state, wait=last)
        elif not last:
            self.saver.save_if_overdue(state)

    def _ends_early(self) -> bool:
        """Return whether early stopping, or a callback on any rank, ends the run now."""
        patience = self.config.early_stopping_patience
        if self.state.evaluated and self.state.out_of_patience(patience):
            logger.info("Stopping early at step %d: no better evaluation in the last %d.", self.state.step, patience)
            return True
        # At step 0 there is nothing to keep.
        if self.state.step and self.world.all_reduce_max(self.listeners.want_stop):
            logger.info("Stopping early at step %d, as a callback has asked.", self.state.step)
            return True
        return False

    def _evaluation_due(self) -> bool:
        config, state = self.config, self.state
        if self.prepared.evaluation is None or state.evaluated:
            return False
        return state.plan.due(*config.eval_schedule, state.step)

    def _evaluate_untrained(self) -> None:
        """Evaluate before step 1, for the final summary. As in transformers, only --eval_on_start logs the loss."""
        config, state = self.config, self.state
        if self.prepared.evaluation is None or (config.eval_strategy == "no" and not config.eval_on_start):
            return
        state.first_eval_loss, metrics = self._evaluate()
        if config.eval_on_start:
            self.listeners.log(state.log_evaluation(state.first_eval_loss, metrics))

    def _evaluate_and_log(self) -> None:
        self.listeners.log(self.state.log_evaluation(*self._evaluate()))

    def _evaluate(self) -> tuple[float, dict[str, float]]:
        """Return the mean loss on the evaluation data and the loss's own metrics, and print them."""
        prepared, state, device = self.prepared, self.state, self.world.device
        assert prepared.evaluation is not None
        total, terms = torch.zeros((), dtype=torch.float64, device=device), 0
        prepared.objective.loss.reset_metrics()
        for batch in evaluation_batches(prepared.fitted(prepared.evaluation), self.config, self.world):
            for pack in batch.packs:
                total += prepared.engine.infer(pack.to(device))
            terms += batch.terms
            self._stop_if_signalled()  # A resumed run makes up for the evaluation.
        loss, metrics = self.world.all_reduce_sum(total).item() / terms, prepared.objective.loss.metrics(self.world)
        logger.info("step %d/%d  eval_loss %.4f%s", state.step, state.plan.total_steps, loss, describe_rewards(metrics))
        return loss, metrics

    def _take_reference(self, batcher: Batcher) -> None:
        """Record the log-probabilities of the batcher's pairs under the model as it is now, as DPO's reference."""
        assert isinstance(batcher, PairBatcher)
        prepared, device, key = self.prepared, self.world.device, batcher.examples.fingerprint
        count = len(batcher.lengths)
        progress = CountProgress("Done %s of %s pairs.", count)
        logger.info("Taking the reference's log-probabilities of %s pairs.", f"{count:,}")
        unknown = torch.zeros(count, 2, dtype=torch.float64)
        found, batcher = unknown.to(device, copy=True), replace(batcher, references={key: unknown})
        for batch in evaluation_batches(prepared.fitted(batcher), self.config, self.world):
            for pack in batch.packs:
                if isinstance(pack, PairPack):
                    measure = partial(prepared.objective.measure, pack.to(device), answer_log_probs)
                    found[pack.pairs] = prepared.engine.infer(measure)
                else:  # A filler, which keeps the ranks' collectives matched.
                    prepared.engine.infer(pack.to(device))
            progress.advance(batch.terms)
            self._stop_if_signalled()
        prepared.references[key] = self.world.all_reduce_sum(found).cpu()

    def _sample(self) -> None:
        """Generate and log answers to --sample_prompts, if there are any."""
        if prompts := self.inputs.prompts:
            text = sample(prompts, self.inputs.data, self.prepared.answerer, self.config.sample_max_new_tokens)
            logger.info("Samples at step %d:\n%s", self.state.step, text)
            self.listeners.trackers.log_text(self.state.step, text)

    def _stop_if_signalled(self) -> None:
        """Save a checkpoint and raise `Stopped`, if any rank has received a signal to stop."""
        number = self.world.all_reduce_max(self.signals[0] if self.signals else 0)
        if not number:
            return
        self.saver.save(self.state, wait=True)
        when = f"after step {self.state.step}, which is saved" if self.state.step else "before the first step"
        name = signal.Signals(number).name
        raise Stopped(f"Stopped by {name} {when}. Rerun the same command to go on.", 128 + number)
