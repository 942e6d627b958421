"""Runs --auto_fit: refines the planned choice with probe steps, and shrinks it when memory runs out in training."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed import DistError

from ..data.batching.pack import Pack, PairPack
from ..data.batching.plan import Batch, Batcher
from ..distributed.watchdog import is_lost_peer
from ..distributed.world import World
from ..engines.interface import Engine, StepDropped
from ..engines.replicated import ReplicatedEngine
from ..errors import RunError, UserError, one_line
from ..model.recompute import Recomputation
from ..schedule import Plan
from .advice import gigabytes, length_advice
from .choice import Choice, Costs, FitRecord, choose, leave_note, note_in, smaller_choice
from .gauge import Gauge, is_out_of_memory, usable
from .plan import MemoryPlan, StepShape, measure_steps

logger = logging.getLogger(__name__)

_REMEDIES = "Lower --model_max_length, use --bf16 or --use_lora, or shard over more ranks."
_COUNTED_BLOCKS = 4  # Enough for a model that alternates kinds of layer.
_FEWEST_TOKENS, _MOST_TOKENS = 32, 4096  # Of the micro-batch whose saved tensors are counted.
_LOGIT_COPIES = 3  # A whole table of logits is held as logits, log-probabilities and a gradient.
_CLEARLY_LONGER = 1.3  # A GPU's time grows with the tokens only once they take longer than the host does.
_MOST_PROBED = 8192  # Tokens. Attention's time grows with their square, while memory grows in step with them.
_CHECKS = 3


@dataclass
class Saved:
    """Bytes saved for the backward pass: before, inside and after some consecutive blocks."""

    before: int = 0
    inside: int = 0
    after: int = 0


@contextmanager
def count_saved(blocks: Sequence[nn.Module]) -> Iterator[Saved]:
    """Count the bytes that autograd saves for the backward pass within the `with` block: exactly, and on any rank."""
    saved, seen, stages = Saved(), set(), ["before"]

    def count(tensor: torch.Tensor) -> torch.Tensor:
        """Add a saved tensor's storage to the count, unless it is a weight or has been counted."""
        if isinstance(tensor, nn.Parameter):
            return tensor  # Not a copy, since ZeRO-3 empties the parameter and fills it again.
        storage = tensor.untyped_storage()
        # A view of a weight costs nothing, except under ZeRO-3, where it keeps the gathered weight alive.
        is_free = isinstance(tensor._base, nn.Parameter) and not hasattr(tensor._base, "ds_id")
        if not is_free and storage.data_ptr() not in seen:
            seen.add(storage.data_ptr())
            setattr(saved, stages[-1], getattr(saved, stages[-1]) + storage.nbytes())
        return tensor.detach()

    with ExitStack() as stack:
        if blocks:
            stack.enter_context(blocks[0].register_forward_pre_hook(lambda *_: stages.append("inside")))
            stack.enter_context(blocks[-1].register_forward_hook(lambda *_: stages.append("after")))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor))
        yield saved


class InconclusiveProbes(Exception):
    """The probes ran, but nothing can be concluded from them. Every rank raises this."""


class Reading(NamedTuple):
    tokens: int
    seconds: float
    saved: Saved


@dataclass(frozen=True)
class Prober:
    """Measures memory and time with steps on the run's own engine, which change no weight or optimizer state."""

    plan: MemoryPlan
    world: World
    engine: Engine
    recomputation: Recomputation
    apply: Callable[[Choice], None]
    gauge: Gauge
    shape: StepShape

    def refine(self) -> tuple[MemoryPlan, float]:
        """Run the probes. Return the plan with measured costs and the best choice, and each rank's capacity in bytes.

        Each probe is expected to fit, by the estimate or by the probes before it.
        """
        if not self.plan.config.adam_epsilon:
            raise InconclusiveProbes("with --adam_epsilon 0, an update on a zero gradient would divide by zero")
        costs, measured = self._counted_costs()
        capacity = min(self.world.all_gather(self.gauge.capacity()))  # After a step, when NCCL has taken its buffers.
        # Replicas keep their state in place, and can redo a step that has run out of memory.
        persistent = costs.weights + costs.gradients + costs.optimizer if costs.layout.engine == "torch" else 0
        room = usable(self.world.device.type, capacity, persistent)

        def best_choice() -> Choice:
            return choose([costs], self.shape.splits, room, self.plan.config.checkpoints_activations)[1]

        choice = best_choice()
        for _ in range(_CHECKS):
            expected = costs.memory(choice)
            if expected + (expected - measured) <= room or expected > capacity:
                break  # It fits even if the part that is extrapolated is twice as large, or it cannot fit.
            costs, checked = self._corrected(costs, choice, capacity), choice
            if (choice := best_choice()) == checked:
                break
        return replace(self.plan, costs=costs, choice=choice), capacity

    def _corrected(self, costs: Costs, choice: Choice, capacity: float) -> Costs:
        """Probe `choice`, and return `costs` corrected to its measured peak. A long micro-batch is probed in part."""
        plain = replace(choice, replayed=0)
        probed = replace(plain, tokens=min(choice.tokens, _MOST_PROBED))
        packs = [self.shape.dummy_pack(2), self.shape.dummy_pack(probed.tokens)]  # The second finds gradients in place.
        try:
            error = self._step(probed, packs, is_out_of_memory)[0] - costs.memory(probed)
        except StepDropped:
            return costs.matching(probed, capacity + 1)
        # An estimate that was too low may be so for each token.
        return costs.matching(plain, costs.memory(plain) + max(error, error * choice.tokens / probed.tokens))

    def _counted_costs(self) -> tuple[Costs, float]:
        """Probe what the last blocks really save and how long they take. Return the updated costs and the peak."""
        costs = self.plan.costs
        kept = min(costs.blocks, _COUNTED_BLOCKS)
        probed = Choice(min(self.shape.longest, _MOST_TOKENS), costs.blocks - kept)
        half_full = (costs.memory(replace(probed, tokens=0)) + self.plan.machine.room) / 2
        tokens = min(max(costs.most_tokens(probed, half_full), _FEWEST_TOKENS), probed.tokens)
        probed = replace(probed, tokens=tokens)
        # Each size runs twice, and the first time only warms up: kernels compile for its shape, the allocator takes its
        # blocks, and ZeRO-3 learns the order of the layers. A step's last micro-batch also carries the reductions that
        # come once a step, so an untimed one takes that place.
        packs = [self.shape.dummy_pack(size) for size in (tokens // 16, tokens, tokens // 16, tokens, tokens // 16)]
        peak, (_, _, small, large, _) = self._step(probed, packs, lambda _: True)
        added = large.tokens - small.tokens
        if min(peak, added, sum(vars(large.saved).values()) - sum(vars(small.saved).values())) <= 0:
            raise InconclusiveProbes("a longer micro-batch took no more memory than a shorter one")

        costs = replace(costs, overhead=_overhead(costs, small, large))
        if kept:
            inside = (large.saved.inside - small.saved.inside) / added
            after = (large.saved.after - small.saved.after) / added
            scale = max(inside / kept - costs.input_token, 0) / costs.block_token
            can_tile = costs.tiled_token is not None and self.recomputation.tileable
            costs = replace(
                costs,
                block=max(large.saved.inside - inside * large.tokens, 0) / kept,
                block_token=scale * costs.block_token,
                backward_token=scale * costs.backward_token,
                tiled_token=scale * (costs.tiled_token or 0) if can_tile else None,
                head_token=max(_LOGIT_COPIES * after, costs.head_token),
            )
        return costs.matching(probed, peak), peak

    def _step(
        self, choice: Choice, packs: list[Pack], recoverable: Callable[[Exception], bool]
    ) -> tuple[float, list[Reading]]:
        """Run a probe step on `packs` under `choice`. Return the highest peak of any rank, and rank 0's readings.

        No optimizer state is loaded yet, so a zero gradient at a learning rate of zero leaves it and the weights as
        they are. Each real step seeds its own random numbers.
        """
        engine, device = self.engine, self.world.device
        self.apply(choice)
        counters = engine.counters()
        with self.gauge.exact():
            self.gauge.reset_peak()
            readings = engine.attempt(lambda: [self._read(pack, pack is packs[-1]) for pack in packs], recoverable)
            engine.update(torch.zeros((), device=device), 0.0)
            peak = self.gauge.peak()
        engine.finish_restore(counters)
        return self.world.all_reduce_max(peak), self.world.broadcast(readings)

    def _read(self, pack: Pack, last: bool) -> Reading:
        """Run one micro-batch forward and backward, and return its tokens, seconds and saved bytes."""
        began = time.perf_counter()
        with count_saved(self.recomputation.blocks[-_COUNTED_BLOCKS:]) as saved:
            self.engine.backward(pack, 1.0, last).item()  # Reading the loss waits for the device.
        return Reading(len(pack.input_ids), time.perf_counter() - began, saved)


def _overhead(costs: Costs, small: Reading, large: Reading) -> float:
    """Return the host's time to launch a micro-batch, as the number of tokens that the device computes in that time.

    The small probe took the host's time, and the large one the longer of the host's and the device's.
    """
    if large.seconds < _CLEARLY_LONGER * small.seconds:
        return max(costs.overhead, large.tokens)
    return large.tokens * small.seconds / large.seconds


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
        """Choose again, after CUDA graphs have failed their check."""
        choice = self._plan.instead_of_replay(self.choice)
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

    @contextmanager
    def guarding(self, step: int, batch: Batch) -> Iterator[None]:
        """Handle a step that runs out of memory inside the block.

        If every rank has dropped the step, adopt a smaller choice and swallow the error, so that the caller redoes it.
        Otherwise note a smaller choice for the rerun, and raise.
        """
        if self.gauge:
            self.gauge.reset_peak()
        try:
            yield
        except StepDropped as cause:
            if not self._shrink(_divisible_tokens(batch) if cause.here else 0):
                raise _nothing_left(step, cause) from None
            logger.warning("Out of memory at step %d, which is redone with less: %s.", step + 1, self.choice)
            return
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
        if self.gauge and self._world.device.type == "cpu":  # There, passing --memory_limit raises no error.
            peak = self._world.all_reduce_max(self.gauge.peak())
            if peak <= self.gauge.capacity():
                return
            if self._shrink(_divisible_tokens(batch)):
                message = "Step %d took %.2f GB, so the run goes on with less: %s."
                logger.warning(message, step + 1, peak / 1e9, self.choice)

    def _shrink(self, divisible: int) -> bool:
        """Adopt the same smaller choice on every rank, and return whether one was left."""
        choice = smaller_choice(self.choice, self._plan.costs, max(self._world.all_gather(divisible)))
        if choice:
            self._adopt(self._after_setback(choice))
        return choice is not None

    def _after_setback(self, choice: Choice) -> FitRecord:
        """Return the record with the smaller `choice`, and one more setback counted."""
        return replace(self.record, choice=choice, setbacks=self.record.setbacks + 1)

    def _leave_note(self, choice: Choice) -> None:
        """Write `choice` to the output folder, so that a rerun starts with it."""
        leave_note(Path(self._plan.config.output_dir), self._world.rank, self._after_setback(choice))


def _divisible_tokens(batch: Batch) -> int:
    """Return the tokens in the batch's largest micro-batch, or 0 if that is one example or one pair."""
    largest = max(batch.packs, key=lambda pack: len(pack.input_ids))
    items = largest.pairs if isinstance(largest, PairPack) else largest.rows
    return len(largest.input_ids) if len(items) > 1 else 0


def _nothing_left(step: int, cause: Exception) -> RunError:
    """Return the error for a step that has run out of memory under the smallest choice there is."""
    return RunError(
        f"Out of memory at step {step + 1}, even on a single example with every block recomputed. {_REMEDIES} "
        f"({one_line(cause)[:200]})",
        on_every_rank=isinstance(cause, StepDropped),
    )
