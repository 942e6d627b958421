"""Runs --auto_fit during training: refines the planned choice with probes, and shrinks it when memory runs out."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.distributed import DistError

from ..data.batching.plan import Batch, Batcher
from ..distributed.watchdog import is_lost_peer
from ..distributed.world import World
from ..engines.interface import Engine, StepDropped
from ..engines.replicated import ReplicatedEngine
from ..errors import RunError, UserError, one_line
from ..model.recompute import Recomputation
from ..schedule import Plan
from .advice import gigabytes, length_advice
from .choice import Choice, FitRecord, choose, leave_note, note_in, smaller_choice
from .gauge import Gauge, is_out_of_memory, usable
from .plan import MemoryPlan, StepShape, measure_steps
from .probes import InconclusiveProbes, Prober

logger = logging.getLogger(__name__)

_REMEDIES = "Lower --model_max_length, use --bf16 or --use_lora, or shard over more ranks."


class Fitter:
    def __init__(
        self,
        plan: MemoryPlan,
        world: World,
        engine: Engine,
        recomputation: Recomputation,
        gauge: Gauge | None,
        hardware: dict[str, Any],
    ) -> None:
        """Apply the plan's choice. `hardware` is what each checkpoint saves, and is kept up to date."""
        self._plan, self._world, self._engine, self._recomputation = plan.within_host(), world, engine, recomputation
        self._host_is_short = plan.costs.can_offload and not self._plan.costs.can_offload
        self.gauge, self._hardware = gauge, hardware
        self._adopt(plan.record)

    def start(self, batcher: Batcher, schedule: Plan) -> None:
        """Decide and log the choice before the first step: by probing memory, unless an earlier start has chosen."""
        if self.record.setbacks:
            logger.info("Auto fit    %s. An earlier start had to make do with this.", self.choice)
        elif not self.gauge:
            logger.info("Auto fit    On a CPU it needs --memory_limit, so the flags decide: %s.", self.choice)
        elif self._plan.earlier:
            logger.info("Auto fit    %s. This is the checkpoint's choice.", self.choice)
        else:
            self._measure(self.gauge, measure_steps(batcher, schedule))

    @property
    def choice(self) -> Choice:
        return self.record.choice

    def _apply(self, choice: Choice) -> None:
        """Set the model's activation checkpointing and the engine's options to those of `choice`."""
        self._recomputation.set(choice.recomputed, choice.tiled, choice.offloaded)
        self._engine.keep_between_micro_batches(choice.keep_weights, choice.keep_gradients)
        if not choice.replayed and isinstance(self._engine, ReplicatedEngine):
            self._engine.stop_replaying()

    def give_up_replay(self) -> None:
        """Choose again without CUDA graphs, within the memory that the choice with them would have taken."""
        plan, costs = self._plan, replace(self._plan.costs, most_replayed=0)
        choice = choose([costs], plan.workload.splits, costs.memory(self.choice), plan.config.checkpoints_activations)[
            1
        ]
        self._adopt(replace(self.record, choice=choice))
        logger.info("Auto fit    %s.", choice)

    def _adopt(self, record: FitRecord) -> None:
        """Make `record` the current one: apply its choice, and store it for checkpoints."""
        self.record = record
        note_in(self._hardware, record)
        self._apply(record.choice)

    def _measure(self, gauge: Gauge, shape: StepShape) -> None:
        """Probe memory and adopt the best choice, or raise if nothing fits. If the probes fail, the estimate stands."""
        prober = Prober(self._plan, self._world, self._engine, self._recomputation, self._apply, gauge, shape)
        try:
            self._plan, capacity = prober.refine()
        except (StepDropped, InconclusiveProbes) as error:
            logger.warning("--auto_fit could not measure (%s), so the estimate decides: %s.", error, self.choice)
            self._adopt(self.record)
            return
        except Exception as error:
            if isinstance(error, RunError | DistError) or is_lost_peer(error):
                raise
            one_example = replace(self.choice, tokens=shape.longest, replayed=0)
            cautious = smaller_choice(one_example, self._plan.costs, 0) or self.choice
            self._leave_note(cautious)
            raise RunError(
                f"--auto_fit could not measure ({one_line(error)[:200]}), and the engine cannot go on after that. "
                f"Rerun the same command, and it goes on without measuring: {cautious}."
            ) from None
        choice = self._plan.choice
        need = self._plan.costs.memory(choice)
        if need > capacity:
            advice = length_advice(self._plan, usable(self._world.device.type, capacity)) or _REMEDIES
            if self._host_is_short:
                free = gigabytes(self._plan.machine.host)
                advice = f"This node's {free} GB of free host memory are too few to offload activations. {advice}"
            raise UserError(
                f"The run will not fit {gigabytes(capacity)} GB: each rank needs about {gigabytes(need)} GB for its "
                f"longest example alone. {advice}",
                on_every_rank=True,
            )
        self._adopt(replace(self.record, choice=choice))
        logger.info("Auto fit    %s. About %.2f of %.2f GB at the peak.", choice, need / 1e9, capacity / 1e9)

    def back_off(self, step: int, batch: Batch, cause: StepDropped) -> None:
        """Adopt a smaller choice after every rank has dropped a step for lack of memory, or raise if none is left."""
        divisible = max(self._world.all_gather(_divisible_tokens(batch) if cause.here else 0))
        choice = smaller_choice(self.choice, self._plan.costs, divisible)
        if choice is None:
            raise _nothing_left(step, cause)
        logger.warning("Out of memory at step %d, which is redone with less: %s.", step + 1, choice)
        self._adopt(self._after_setback(choice))

    @contextmanager
    def guarding(self, step: int, batch: Batch) -> Iterator[None]:
        """Guard a step against running out of memory where it cannot be redone: note a smaller choice, and raise."""
        if self.gauge:
            self.gauge.reset_peak()
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            choice = smaller_choice(self.choice, self._plan.costs, _divisible_tokens(batch))
            if choice is None:
                raise _nothing_left(step, error) from None
            self._leave_note(choice)
            raise RunError(
                f"Out of memory at step {step + 1}. Saved checkpoints are intact. "
                f"Rerun the same command, and it goes on with less: {choice}."
            ) from None
        if self.gauge and self._world.device.type == "cpu":
            self._shrink_if_over_limit(step, batch, self.gauge)

    def _shrink_if_over_limit(self, step: int, batch: Batch, gauge: Gauge) -> None:
        """Adopt a smaller choice if the step's peak passed --memory_limit, at which a CPU raises no error."""
        peak = self._world.all_reduce_max(gauge.peak())
        if peak <= gauge.capacity():
            return
        divisible = max(self._world.all_gather(_divisible_tokens(batch)))
        if choice := smaller_choice(self.choice, self._plan.costs, divisible):
            logger.warning("Step %d took %.2f GB, so the run goes on with less: %s.", step + 1, peak / 1e9, choice)
            self._adopt(self._after_setback(choice))

    def _after_setback(self, choice: Choice) -> FitRecord:
        """Return the record with the smaller `choice`, and one more setback counted."""
        return replace(self.record, choice=choice, setbacks=self.record.setbacks + 1)

    def _leave_note(self, choice: Choice) -> None:
        """Write `choice` to the output folder, so that a rerun starts with it."""
        leave_note(Path(self._plan.config.output_dir), self._world.rank, self._after_setback(choice))


def _divisible_tokens(batch: Batch) -> int:
    """Return the tokens in the batch's largest micro-batch, or 0 if that is one example and cannot be split."""
    largest = max(batch.packs, key=lambda pack: len(pack.input_ids))
    return len(largest.input_ids) if len(largest.rows) > 1 else 0


def _nothing_left(step: int, cause: Exception) -> RunError:
    """Return the error for a step that has run out of memory under the smallest choice there is."""
    return RunError(
        f"Out of memory at step {step + 1}, even on a single example with every block recomputed. {_REMEDIES} "
        f"({one_line(cause)[:200]})",
        on_every_rank=isinstance(cause, StepDropped),
    )
