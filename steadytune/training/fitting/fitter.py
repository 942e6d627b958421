"""Holds a run's choice: takes it from the probes or from an earlier start, and makes it smaller when it has to."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch.distributed import DistError

from ...config import Config
from ...data.batching.batches import Batch
from ...distributed.world import World
from ...engines.base import Engine
from ...engines.choice import Choice, smaller
from ...engines.recompute import Recomputation
from ...errors import RunError, UserError, one_line
from .failures import Dropped, is_lost_peer, is_out_of_memory
from .gauge import Gauge
from .probes import Fitted, Senseless
from .record import KEY, FitRecord, leave_note

logger = logging.getLogger(__name__)

_CURES = "Lower --model_max_length, use --bf16 or --use_lora, or shard over more ranks; --dry_run estimates what fits."


@dataclass
class Fitter:
    config: Config
    world: World
    engine: Engine
    recomputation: Recomputation
    gauge: Gauge | None
    record: FitRecord
    hardware: dict[str, Any]  # What each checkpoint saves, which is kept up to date.

    @property
    def choice(self) -> Choice:
        return self.record.choice

    def apply(self, choice: Choice) -> None:
        self.recomputation.set(choice.recomputed)
        self.engine.keep(choice.keep_weights, choice.keep_gradients)

    def adopt(self, record: FitRecord) -> None:
        self.record = record
        self.hardware[KEY] = asdict(record)
        self.apply(record.choice)

    def measure(self, probe: Callable[[], Fitted]) -> None:
        """Adopt what `probe` finds. If it fails, the choice stays that of the flags."""
        try:
            choice, memory, capacity = probe()
        except (Dropped, Senseless) as error:
            logger.warning("--auto_fit could not measure (%s), so the flags decide: %s.", error, self.choice)
            self.adopt(self.record)
            return
        except Exception as error:
            if isinstance(error, RunError | DistError) or is_lost_peer(error):
                raise
            self._leave_note(self.choice)
            raise RunError(
                f"--auto_fit could not measure ({one_line(error)[:200]}), and the engine cannot go on after that. "
                f"Rerun the same command, and the flags will decide: {self.choice}."
            ) from None
        if memory > capacity and self.world.device.type == "cpu":  # A GPU has just held the smallest step.
            refusal = UserError(
                f"--memory_limit {self.config.memory_limit:g} is too low: each rank needs about {memory / 1e9:.2f} GB "
                f"for its longest example alone. Raise the limit. Or: {_CURES}"
            )
            refusal.on_every_rank = True
            raise refusal
        self.adopt(replace(self.record, choice=choice))
        logger.info("Auto fit    %s. About %.2f of %.2f GB at the peak.", choice, memory / 1e9, capacity / 1e9)

    def back_off(self, step: int, batch: Batch, cause: Dropped) -> None:
        """After every rank has dropped the step."""
        choice = self._smaller(max(self.world.gather(_divisible(batch) if cause.here else 0)))
        if choice is None:
            error = _nothing_left(step, cause)
            error.on_every_rank = True
            raise error
        logger.warning("Out of memory at step %d, which is redone with less: %s.", step + 1, choice)
        self._shrink_to(choice)

    @contextmanager
    def watching(self, step: int, batch: Batch) -> Iterator[None]:
        """Around a whole step. A failure that reaches this is one that the ranks cannot go on from."""
        if self.gauge:
            self.gauge.reset_peak()
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            choice = self._smaller(_divisible(batch))
            if choice is None:
                raise _nothing_left(step, error) from None
            self._leave_note(choice)
            raise RunError(
                f"Out of memory at step {step + 1}. Saved checkpoints are intact. "
                f"Rerun the same command, and it goes on with less: {choice}."
            ) from None
        if self.gauge and self.world.device.type == "cpu":
            self._mind_the_limit(step, batch, self.gauge)

    def _mind_the_limit(self, step: int, batch: Batch, gauge: Gauge) -> None:
        """A CPU raises no error at the limit, so a step that has passed it makes the later ones smaller."""
        peak = self.world.largest(gauge.peak())
        if peak > gauge.capacity() and (choice := self._smaller(max(self.world.gather(_divisible(batch))))):
            logger.warning("Step %d took %.2f GB, so the run goes on with less: %s.", step + 1, peak / 1e9, choice)
            self._shrink_to(choice)

    def _smaller(self, divisible: int) -> Choice | None:
        return smaller(self.choice, len(self.recomputation.blocks), divisible)

    def _after_setback(self, choice: Choice) -> FitRecord:
        return replace(self.record, choice=choice, setbacks=self.record.setbacks + 1)

    def _shrink_to(self, choice: Choice) -> None:
        self.adopt(self._after_setback(choice))

    def _leave_note(self, choice: Choice) -> None:
        leave_note(Path(self.config.output_dir), self.world.rank, self._after_setback(choice))


def _divisible(batch: Batch) -> int:
    largest = max(batch.packs, key=lambda pack: len(pack.input_ids))
    return len(largest.input_ids) if len(largest.rows) > 1 else 0


def _nothing_left(step: int, cause: Exception) -> RunError:
    return RunError(
        f"Out of memory at step {step + 1}, even on a single example with every block recomputed. {_CURES} "
        f"({one_line(cause)[:200]})"
    )
