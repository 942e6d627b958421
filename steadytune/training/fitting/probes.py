"""Learns what memory and time a micro-batch costs, from steps that change nothing, on the run's own engine."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...config import Config
from ...data.batching.pack import Pack
from ...distributed.world import World
from ...engines.base import Engine
from ...engines.choice import Choice, Costs, choose, usable
from ...engines.recompute import Recomputation
from ...model.kernels.loss import CHUNK_LOGITS
from ...model.parameters import DTYPES
from .activations import Saved, count_saved
from .demand import Demand
from .failures import attempt
from .gauge import Gauge

# A block's backward pass holds its activations and some of their gradients, and a whole table of logits is held as
# logits, log-probabilities and a gradient.
_BLOCK_AT_WORK, _HEAD_AT_WORK = 1.5, 3
_LEAST_OVERHEAD, _MOST_OVERHEAD = 16, {"cpu": 512, "cuda": 2048}  # Tokens' worth. Timings outside these are noise.
_CHECKS = 2


class Senseless(Exception):
    """The probes ran, but nothing can be concluded from them. Every rank raises this."""


class Fitted(NamedTuple):
    choice: Choice
    memory: float  # Expected at the peak.
    capacity: float


class _Reading(NamedTuple):
    tokens: int
    seconds: float
    saved: Saved


@dataclass(frozen=True)
class Prober:
    config: Config
    world: World
    engine: Engine
    recomputation: Recomputation
    adopt: Callable[[Choice], None]
    gauge: Gauge
    demand: Demand
    vocabulary: int
    keepable: tuple[int, int]

    def fit(self) -> Fitted:
        """Each probe is either as small as a real step can be, or expected to fit by the probes before it."""
        if not self.config.adam_epsilon:
            raise Senseless("with --adam_epsilon 0, an update on a zero gradient would divide by zero")
        costs = self._first_costs()
        capacity = min(self.world.gather(self.gauge.capacity()))  # After a step, when NCCL has taken its buffers.
        room = usable(self.world.device.type, capacity)
        least = Choice(self.demand.longest, costs.blocks)

        def best() -> Choice:
            return choose(costs, self.demand.splits, room, self.config.gradient_checkpointing)

        choice = best()
        for _ in range(_CHECKS):
            fits_twice = 2 * costs.memory(choice) - costs.memory(least) <= room  # The part that is extrapolated does.
            if fits_twice or choice == least:
                break
            peak, _ = self._step(choice, [self._small(), self.demand.stand_in(choice.tokens)])
            costs, checked = costs.matching(choice, peak), choice
            if (choice := best()) == checked:
                break
        return Fitted(choice, costs.memory(choice), capacity)

    def _small(self) -> Pack:
        return self.demand.stand_in(max(self.demand.longest // 16, 2))

    def _first_costs(self) -> Costs:
        """From one example of the longest length, with every block but the last recomputed."""
        blocks, device = len(self.recomputation.blocks), self.world.device.type
        probed = Choice(self.demand.longest, max(blocks - 1, 0))
        # Each size runs twice, and the first time only warms up: kernels compile for its shape, the allocator takes its
        # blocks, and ZeRO-3 learns the order of the layers. A step's last micro-batch also carries the reductions that
        # come once a step, so an untimed one takes that place.
        sizes = [self._small(), self.demand.stand_in(probed.tokens)]
        peak, (_, _, small, large, _) = self._step(probed, [*sizes, *sizes, self._small()])
        added = large.tokens - small.tokens
        before, inside, after = (
            (getattr(large.saved, stage) - getattr(small.saved, stage)) / max(added, 1)
            for stage in ("before", "inside", "after")
        )
        if min(peak, added, inside if blocks else before) <= 0:
            raise Senseless("a longer micro-batch took no more memory than a shorter one")
        recomputed_block = before / blocks if blocks else 0  # It saves only its input.
        per_token = (large.seconds - small.seconds) / added
        overhead = small.seconds / per_token - small.tokens if per_token > 0 else _MOST_OVERHEAD[device]
        costs = Costs(
            blocks=blocks,
            fixed=0,
            token=before + _BLOCK_AT_WORK * inside + _HEAD_AT_WORK * after,
            block=max(large.saved.inside - inside * large.tokens, 0),
            block_token=max(inside - recomputed_block, 0),
            logit_token=self.vocabulary * (4 + DTYPES[self.config.precision].itemsize),
            chunk_tokens=max(CHUNK_LOGITS[device] // self.vocabulary, 1),
            weights=self.keepable[0],
            gradients=self.keepable[1],
            overhead=min(max(overhead, _LEAST_OVERHEAD), _MOST_OVERHEAD[device]),
        )
        return costs.matching(probed, peak)

    def _step(self, choice: Choice, packs: list[Pack]) -> tuple[int, list[_Reading]]:
        """The highest peak of any rank, and rank 0's readings.

        No state is loaded yet, so Adam's moments are zero. A zero gradient at a learning rate of zero leaves them and
        the weights as they are.
        """
        engine, device = self.engine, self.world.device
        self.adopt(choice)
        counters = engine.counters()
        with self.gauge.exact(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            self.gauge.reset_peak()
            readings = attempt(
                lambda: [self._read(pack, pack is packs[-1]) for pack in packs], engine, self.world, _any
            )
            engine.update(torch.zeros((), device=device), 0.0)
            peak = self.gauge.peak()
        engine.restored(counters)
        return self.world.largest(peak), self.world.broadcast(readings)

    def _read(self, pack: Pack, last: bool) -> _Reading:
        blocks, began = self.recomputation.blocks, time.perf_counter()
        with count_saved(blocks[-1] if blocks else None) as saved:
            self.engine.backward(pack, 1.0, last).item()  # Reading the loss waits for the device.
        return _Reading(len(pack.input_ids), time.perf_counter() - began, saved)


def _any(_: Exception) -> bool:
    return True
