"""What a run will do about memory, decided before its weights load. The dry run and the real run make the same plan."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from ..config import Config
from ..data.batching.batches import Batcher
from ..data.prepare import Prepared
from ..distributed import host_memory
from ..distributed.world import World
from ..engines.layout import Layout
from ..schedule import Plan
from .choice import Choice, Costs, FitRecord, Split, choose, setting_of
from .estimate import GB, estimate, host_bytes
from .gauge import free_gpu_bytes, resident_bytes, usable
from .sizes import LoadingBytes, ModelSizes
from .step_shape import measure_steps

GIB = 2**30  # GPUs are sold in these, as "GB".
_ACTIVATIONS_ERROR = 1.5  # How far their estimate may be too high. That of the state is a plain count.
# Roughly, by compute capability: A100, H100, B200 and B300, and all other cards.
_SPEEDS, _OTHER_SPEED = {(8, 0): 0.4, (9, 0): 1.0, (10, 0): 2.0, (10, 3): 2.0}, 0.25


@dataclass(frozen=True, kw_only=True)
class Machine:
    """What each rank has to run on. Sizes are in bytes, and infinite where they are not known."""

    device: str  # "cuda" or "cpu"
    name: str
    capacity: float
    limited: bool = False  # Whether the capacity is --memory_limit.
    taken: float = 0  # By the process itself, where that counts against the capacity.
    host: float = math.inf  # Free on a node with GPUs.
    speed: float = 1.0  # Of a GPU's 16-bit matmuls, relative to an H100's.

    @property
    def room(self) -> float:
        """What a plan may fill."""
        return usable(self.device, self.capacity) - self.taken if self.capacity < math.inf else math.inf


def find_machine(config: Config, world: World) -> Machine:
    """The smallest of the ranks' machines, or the one that a dry run plans for."""
    if config.plans_for_another_machine:
        present = free_gpu_bytes(world.device) if world.device.type == "cuda" else math.inf
        capacity = config.plan_gpu_memory * GIB if config.plan_gpu_memory else present
        machine = Machine(device="cuda", name="planned", capacity=capacity)
    elif world.device.type == "cuda":
        name, capacity = torch.cuda.get_device_name(world.device), free_gpu_bytes(world.device)
        speed = _SPEEDS.get(torch.cuda.get_device_capability(world.device), _OTHER_SPEED)
        machine = Machine(device="cuda", name=name, capacity=capacity, host=host_memory.available_bytes(), speed=speed)
    else:
        machine = Machine(
            device="cpu", name="cpu", capacity=math.inf, taken=resident_bytes() if config.memory_limit else 0
        )
    if config.fits and config.memory_limit and config.memory_limit * GB < machine.capacity:
        machine = replace(machine, capacity=config.memory_limit * GB, limited=True)
    machines = world.gather(machine)
    smallest = min(machines, key=lambda each: each.room)
    return replace(smallest, name=machines[0].name, host=min(each.host for each in machines))


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What the data asks of a rank. Lengths are in tokens."""

    longest: int
    longest_row: int | None = None
    micro_batch_tokens: Callable[[int], int]  # For a per-device batch size, where the flags decide.
    heavy_step: int  # The rank's share of a step that is three standard deviations above the mean.
    splits: Sequence[Split]

    @classmethod
    def even(cls, examples: int, length: int) -> "Workload":
        """For a rank with `examples` examples a step, all of one length."""
        counts = range(1, examples + 1)
        splits = [Split(count * length, math.ceil(examples / count), examples * length) for count in counts]
        return cls(longest=length, micro_batch_tokens=lambda n: n * length, heavy_step=examples * length, splits=splits)

    @classmethod
    def of(cls, data: Prepared, plan: Plan, batcher: Batcher, machine: Machine) -> "Workload":
        lengths, count = data.train.lengths, math.ceil(plan.global_batch / batcher.balancer.ranks)
        longest, usual = int(lengths.max()), count * lengths.mean()
        heavy = min(usual + 3 * math.sqrt(count) * lengths.std(), count * longest)
        # Packing steps takes time, which only a size to fit repays.
        splits = measure_steps(batcher, plan).splits if machine.capacity < math.inf else []
        if splits:
            heavy *= min(splits[-1].computed / usual, 1)  # Shared prefixes are computed once.
        return cls(
            longest=longest,
            longest_row=data.train[int(lengths.argmax())].row,
            micro_batch_tokens=data.micro_batch_tokens,
            heavy_step=int(heavy) if batcher.packs_examples else longest,
            splits=splits,
        )


@dataclass(frozen=True)
class MemoryPlan:
    config: Config
    sizes: ModelSizes
    workload: Workload
    machine: Machine
    asked: Layout  # By the flags.
    costs: Costs  # Under the layout that will run.
    choice: Choice
    earlier: FitRecord | None  # The record of an earlier start, if the choice is taken from that.

    @property
    def layout(self) -> Layout:
        return self.costs.layout

    @property
    def record(self) -> FitRecord:
        """The earlier start's record, or else one of this plan's choice."""
        setting = setting_of(self.config, self.asked, self.machine.name, self.sizes.total, self.workload.longest)
        return self.earlier or FitRecord(setting, self.choice, sharded=self.layout != self.asked)

    def without_replay(self) -> "MemoryPlan":
        """For a model that its start-up checks have put on a path that no graph can hold."""
        earlier = self.earlier and replace(self.earlier, choice=replace(self.earlier.choice, replayed=0))
        costs, choice = replace(self.costs, most_replayed=0), replace(self.choice, replayed=0)
        return replace(self, costs=costs, choice=choice, earlier=earlier)

    @property
    def heaviest(self) -> Choice:
        """The choice, with the largest micro-batch that is likely to come."""
        tokens = min(self.choice.tokens, self.workload.heavy_step)
        return replace(self.choice, tokens=max(tokens, self.workload.longest))

    @property
    def need(self) -> float:
        return self.costs.memory(self.heaviest)

    @property
    def least_need(self) -> float:
        """Without the room that --auto_fit fills only to be faster."""
        smallest = Choice(self.workload.longest, self.costs.blocks) if self.config.fits else self.heaviest
        return min(self.need, self.costs.memory(smallest))

    @property
    def host_need(self) -> float:
        return self._on_host(self.heaviest)

    @property
    def fits(self) -> bool:
        return self._holds(self.heaviest, self.machine.room)

    @property
    def cannot_fit(self) -> bool:
        """Not even with all that is uncertain in the estimate taken in the run's favour."""
        parts, machine = self.costs.parts(self.heaviest), self.machine
        gradients, activations = parts["gradients"], parts["activations"] / _ACTIVATIONS_ERROR
        # In a sharded step of one micro-batch, the gradients may come only as the activations go.
        passing = gradients + activations if self.layout.engine == "torch" else max(gradients, activations)
        on_device = machine.taken + parts["weights"] + parts["optimizer"] + passing
        return on_device > machine.capacity or self._on_host(self.heaviest, least=True) > machine.host

    def most_tokens(self, room: float) -> int:
        """The largest micro-batch, up to the heaviest, that fits both `room` and the host."""

        def is_too_large(tokens: int) -> bool:
            choices = self.costs.last_resorts(tokens) if self.config.fits else [replace(self.choice, tokens=tokens)]
            return not any(self._holds(choice, room) for choice in choices)

        return bisect_left(range(1, self.heaviest.tokens + 1), True, key=is_too_large)

    def host_holds(self, choice: Choice) -> bool:
        return self._on_host(choice) <= self.machine.host

    def within_host(self) -> "MemoryPlan":
        """Rule offloaded activations out of all later choices, if the host cannot hold the longest example's."""
        after_loading = replace(self, sizes=replace(self.sizes, loading=LoadingBytes(0, 0)))
        if after_loading.host_holds(Choice(self.workload.longest, self.costs.blocks, offloaded=True)):
            return self
        return replace(self, costs=replace(self.costs, can_offload=False))

    def _holds(self, choice: Choice, room: float) -> bool:
        return self.costs.memory(choice) <= room and self.host_holds(choice)

    def _on_host(self, choice: Choice, least: bool = False) -> float:
        if self.machine.device == "cpu":
            return 0  # There the estimate has it all.
        return host_bytes(self.sizes, self.config, self.costs, choice, least)


def plan_memory(
    config: Config,
    layout: Layout,
    sizes: ModelSizes,
    workload: Workload,
    machine: Machine,
    earlier: FitRecord | None = None,
) -> MemoryPlan:
    options = [estimate(sizes, config, layout, machine.device, machine.speed)]
    # The engine is ours to choose if the flags name none. 4-bit weights cannot be sharded.
    if config.fits and layout.ranks > 1 and not (config.deepspeed or config.fsdp or config.q_lora):
        options.append(estimate(sizes, config, Layout("fsdp", layout.ranks, stage=3), machine.device, machine.speed))
    if earlier and config.fits:
        costs, choice = options[-1 if earlier.sharded else 0], earlier.choice
    elif config.fits and machine.capacity < math.inf:
        costs, choice = choose(options, workload.splits, machine.room, config.recomputes)
    elif config.fits and machine.device == "cuda":  # For GPUs of an unknown size: the least that they must hold.
        costs, choice = options[-1], Choice(workload.longest, sizes.blocks)
    else:
        tokens = workload.micro_batch_tokens(config.per_device_train_batch_size)
        costs, choice = options[0], Choice.of_flags(config, tokens, sizes.blocks)
    plan = MemoryPlan(config, sizes, workload, machine, layout, costs, choice, earlier)
    if config.fits:
        return plan
    replayed = earlier.choice.replayed if earlier else _replay_size_beside_flags(plan)
    return replace(plan, choice=replace(choice, replayed=replayed))


def _replay_size_beside_flags(plan: MemoryPlan) -> int:
    """The largest graphs whose pool fits beside what the flags decide, or 0. Offloading cannot be recorded.

    No probe refines this estimate and no step can be redone, so the pool takes at most half of the room that is left.
    """
    if plan.choice.offloaded or plan.machine.capacity == math.inf:
        return 0
    room, sizes = (plan.need + plan.machine.room) / 2, plan.costs.replay_sizes(plan.heaviest.tokens)
    return next((size for size in sizes if plan.costs.memory(replace(plan.heaviest, replayed=size)) <= room), 0)
