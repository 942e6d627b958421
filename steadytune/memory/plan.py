"""A run's memory plan: its machine, its workload and the choice that fits them. A dry run makes the same plan."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from ..config import Config
from ..data.batching.pack import Pack, make_pack
from ..data.batching.plan import Batcher, step_examples
from ..data.examples import Example
from ..data.prepare import Prepared
from ..distributed import host_memory
from ..distributed.world import World
from ..engines.layout import Layout
from ..schedule import Plan
from .choice import Choice, Costs, FitRecord, Split, choose, setting_of
from .estimate import GB, estimate, host_bytes
from .gauge import free_gpu_bytes, resident_bytes, usable
from .sizes import LoadingBytes, ModelSizes

GIB = 2**30  # GPUs are sold in these, as "GB".
_ACTIVATIONS_ERROR = 1.5  # How far their estimate may be too high. That of the state is a plain count.
# Roughly, by compute capability: A100, H100, B200 and B300, and all other cards.
_SPEEDS, _OTHER_SPEED = {(8, 0): 0.4, (9, 0): 1.0, (10, 0): 2.0, (10, 3): 2.0}, 0.25
_SAMPLED_STEPS, _SAMPLED_EXAMPLES = 8, 1024  # At most, though one step is always sized.
_SPARE = 1.3  # Budgets go this far past the sampled steps, for the longer steps that were not sampled.
_MOST_TOKENS = 1 << 17  # No device gains from a larger micro-batch.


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
        """Return the bytes that a plan may fill on each rank."""
        return usable(self.device, self.capacity) - self.taken if self.capacity < math.inf else math.inf


def find_machine(config: Config, world: World) -> Machine:
    """Return the machine of the rank with the least memory, or the one that a dry run plans for."""
    if config.plans_for_another_machine:
        present = free_gpu_bytes(world.device) if world.device.type == "cuda" else math.inf
        capacity = config.plan_gpu_memory * GIB if config.plan_gpu_memory else present
        machine = Machine(device="cuda", name="planned", capacity=capacity)
    elif world.device.type == "cuda":
        name, capacity = torch.cuda.get_device_name(world.device), free_gpu_bytes(world.device)
        speed = _SPEEDS.get(torch.cuda.get_device_capability(world.device), _OTHER_SPEED)
        machine = Machine(device="cuda", name=name, capacity=capacity, host=host_memory.available_bytes(), speed=speed)
    else:
        taken = resident_bytes() if config.memory_limit else 0
        machine = Machine(device="cpu", name="cpu", capacity=math.inf, taken=taken)
    if config.auto_fits and config.memory_limit and config.memory_limit * GB < machine.capacity:
        machine = replace(machine, capacity=config.memory_limit * GB, limited=True)
    machines = world.all_gather(machine)
    smallest = min(machines, key=lambda each: each.room)
    return replace(smallest, name=machines[0].name, host=min(each.host for each in machines))


@dataclass(frozen=True)
class StepShape:
    """What a run's steps ask of a rank, learned by sizing a few of them at each micro-batch size."""

    splits: list[Split]
    longest: int  # The smallest micro-batch that holds any example, or any pair.
    keys_per_token: float  # Above 1 where examples share prefixes, whose keys are copied for each of them.
    highest_id: int
    longest_example: int

    def dummy_pack(self, tokens: int) -> Pack:
        """Return a dummy micro-batch of about `tokens`, as costly in memory as any real one, with a zero gradient.

        Its examples are as long as the longest, are supervised throughout, and share as much as any do.
        """
        draw, examples = np.random.default_rng(0), []
        sharers = math.ceil(self.keys_per_token) - 1
        for start in range(0, tokens, self.longest_example):
            ids = draw.integers(self.highest_id + 1, size=max(min(self.longest_example, tokens - start), 2))
            examples.append(ids)
            for _ in range(sharers):
                shared = min(int(len(ids) * (self.keys_per_token - 1) / sharers), len(ids) - 2)
                examples.append(np.append(ids[:shared], draw.integers(self.highest_id + 1, size=2)))
        pack = make_pack([Example(0, ids, ids) for ids in examples], share=sharers > 0)
        return replace(pack, counts=pack.counts * 0, rows=[], supervised=[0] * len(examples))


def examples_at(position: int, plan: Plan, batcher: Batcher) -> np.ndarray:
    """Return the indices of the examples in the global batch at `position` of the run's data order."""
    groups = batcher.groups if plan.shuffle_by_row else None
    return step_examples(plan.examples, plan.global_batch, plan.order_seed, position, groups)


def measure_steps(batcher: Batcher, plan: Plan) -> StepShape:
    """Count the micro-batches and tokens of the first steps at each candidate size, on rank 0's share."""
    batcher = replace(batcher, rank=0)
    count = max(min(_SAMPLED_STEPS, _SAMPLED_EXAMPLES // plan.global_batch, plan.total_steps), 1)
    steps = [examples_at(position, plan, batcher) for position in range(count)]
    longest = int(batcher.lengths.max())
    most = longest * math.ceil(plan.global_batch / batcher.balancer.ranks) if batcher.packs_examples else longest
    candidates = list(budgets(longest, most))
    sizes = np.array([batcher.sizes(indices, candidates) for indices in steps])  # (steps, fields of Sizes, budgets)
    splits, keys_per_token = [], 1.0
    for tokens, (micro_batches, computed, most_tokens, most_keys) in zip(candidates, sizes.T, strict=True):
        splits.append(Split(tokens, float(micro_batches.mean()), float(computed.mean())))
        keys_per_token = max(keys_per_token, int(most_keys.max()) / tokens)
        if micro_batches.max() == 1 and tokens >= _SPARE * most_tokens.max():
            break
    highest_id = max(1, *(int(batcher.examples[index].input_ids.max()) for index in np.concatenate(steps)))
    return StepShape(splits, longest, keys_per_token, highest_id, int(batcher.examples.lengths.max()))


def budgets(longest: int, most: int) -> Iterator[int]:
    """Yield micro-batch sizes worth trying, from the longest example up to `most` tokens, about a fifth apart."""
    yield longest
    for power in itertools.count():
        for tokens in (4 << power, 5 << power, 6 << power, 7 << power):
            if tokens > longest:
                if most > longest:
                    yield min(tokens, most)
                if tokens >= min(most, _MOST_TOKENS):
                    return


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
        """Return the workload of a rank that gets `examples` examples a step, all of one length."""
        counts = range(1, examples + 1)
        splits = [Split(count * length, math.ceil(examples / count), examples * length) for count in counts]
        return cls(longest=length, micro_batch_tokens=lambda n: n * length, heavy_step=examples * length, splits=splits)

    @classmethod
    def from_data(cls, data: Prepared, plan: Plan, batcher: Batcher, machine: Machine) -> "Workload":
        """Return the workload that the run's training data puts on a rank."""
        lengths, count = batcher.lengths, math.ceil(plan.global_batch / batcher.balancer.ranks)
        longest, usual = int(lengths.max()), count * lengths.mean()
        heavy = min(usual + 3 * math.sqrt(count) * lengths.std(), count * longest)
        # Packing steps takes time, which only a size to fit repays.
        splits = measure_steps(batcher, plan).splits if machine.capacity < math.inf else []
        if splits:
            heavy *= min(splits[-1].computed / usual, 1)  # Shared prefixes are computed once.
        return cls(
            longest=longest,
            longest_row=batcher.row_of(int(lengths.argmax())),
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
        """Return the earlier start's record, or else a new one of this plan's choice."""
        setting = setting_of(self.config, self.asked, self.machine.name, self.sizes.total, self.workload.longest)
        return self.earlier or FitRecord(setting, self.choice, sharded=self.layout != self.asked)

    def without_replay(self) -> "MemoryPlan":
        """Return this plan without CUDA graphs, for a model whose start-up checks have ruled them out."""
        earlier = self.earlier and replace(self.earlier, choice=replace(self.earlier.choice, replayed=0))
        costs, choice = replace(self.costs, most_replayed=0), replace(self.choice, replayed=0)
        return replace(self, costs=costs, choice=choice, earlier=earlier)

    def instead_of_replay(self, choice: Choice) -> Choice:
        """Return the best choice without CUDA graphs, within the memory that `choice` would have taken with them."""
        costs = replace(self.costs, most_replayed=0)
        return choose([costs], self.workload.splits, costs.memory(choice), self.config.checkpoints_activations)[1]

    @property
    def heaviest(self) -> Choice:
        """Return the choice, with the size of the largest micro-batch that is likely to come."""
        tokens = min(self.choice.tokens, self.workload.heavy_step)
        return replace(self.choice, tokens=max(tokens, self.workload.longest))

    @property
    def need(self) -> float:
        """Return a rank's estimated peak bytes on its device."""
        return self.costs.memory(self.heaviest)

    @property
    def least_need(self) -> float:
        """Return the peak bytes without the memory that --auto_fit fills only to be faster."""
        smallest = Choice(self.workload.longest, self.costs.blocks) if self.config.auto_fits else self.heaviest
        return min(self.need, self.costs.memory(smallest))

    @property
    def host_need(self) -> float:
        """Return a node's estimated peak bytes of host memory."""
        return self._host_bytes(self.heaviest)

    @property
    def fits(self) -> bool:
        """Return whether the estimate fits both the device's and the host's memory."""
        return self._holds(self.heaviest, self.machine.room)

    @property
    def cannot_fit(self) -> bool:
        """Return whether the run needs too much memory even with every uncertainty taken in its favour."""
        parts, machine = self.costs.parts(self.heaviest), self.machine
        gradients, activations = parts["gradients"], parts["activations"] / _ACTIVATIONS_ERROR
        # In a sharded step of one micro-batch, the gradients may come only as the activations go.
        passing = gradients + activations if self.layout.engine == "torch" else max(gradients, activations)
        on_device = machine.taken + parts["weights"] + parts["optimizer"] + passing
        return on_device > machine.capacity or self._host_bytes(self.heaviest, least=True) > machine.host

    def most_tokens(self, room: float) -> int:
        """Return the largest micro-batch size, up to the heaviest, that fits both `room` bytes and the host."""

        def is_too_large(tokens: int) -> bool:
            choices = (
                self.costs.last_resorts(tokens) if self.config.auto_fits else [replace(self.choice, tokens=tokens)]
            )
            return not any(self._holds(choice, room) for choice in choices)

        return bisect_left(range(1, self.heaviest.tokens + 1), True, key=is_too_large)

    def fits_on_host(self, choice: Choice) -> bool:
        return self._host_bytes(choice) <= self.machine.host

    def within_host(self) -> "MemoryPlan":
        """Return this plan, with activation offloading ruled out if the host cannot hold the longest example's."""
        after_loading = replace(self, sizes=replace(self.sizes, loading=LoadingBytes(0, 0)))
        if after_loading.fits_on_host(Choice(self.workload.longest, self.costs.blocks, offloaded=True)):
            return self
        return replace(self, costs=replace(self.costs, can_offload=False))

    def _holds(self, choice: Choice, room: float) -> bool:
        """Return whether `choice` fits in `room` bytes of the device, and in the host's memory."""
        return self.costs.memory(choice) <= room and self.fits_on_host(choice)

    def _host_bytes(self, choice: Choice, least: bool = False) -> float:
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
    """Estimate the run's costs, and choose a layout and micro-batches: as `earlier`, by --auto_fit or by the flags."""
    options = [estimate(sizes, config, layout, machine.device, machine.speed)]
    # The engine is ours to choose if the flags name none. 4-bit weights cannot be sharded.
    if config.auto_fits and layout.ranks > 1 and not (config.deepspeed or config.fsdp or config.q_lora):
        options.append(estimate(sizes, config, Layout("fsdp", layout.ranks, stage=3), machine.device, machine.speed))
    if earlier and config.auto_fits:
        costs, choice = options[-1 if earlier.sharded else 0], earlier.choice
    elif config.auto_fits and machine.capacity < math.inf:
        costs, choice = choose(options, workload.splits, machine.room, config.checkpoints_activations)
    elif config.auto_fits and machine.device == "cuda":  # For GPUs of an unknown size: the least that they must hold.
        costs, choice = options[-1], Choice(workload.longest, sizes.blocks)
    else:
        tokens = workload.micro_batch_tokens(config.per_device_train_batch_size)
        costs, recomputed = options[0], sizes.blocks if config.checkpoints_activations else 0
        choice = Choice(tokens, recomputed, tiled=config.tiled_mlp, offloaded=config.activation_offloading)
    plan = MemoryPlan(config, sizes, workload, machine, layout, costs, choice, earlier)
    if config.auto_fits:
        return plan
    replayed = earlier.choice.replayed if earlier else _graph_size_without_fit(plan)
    return replace(plan, choice=replace(choice, replayed=replayed))


def _graph_size_without_fit(plan: MemoryPlan) -> int:
    """Return the largest CUDA graph size that fits without --auto_fit, or 0. Offloading cannot be captured.

    No probe refines this estimate and no step can be redone, so the pool takes at most half of the room that is left.
    """
    if plan.choice.offloaded or plan.machine.capacity == math.inf:
        return 0
    room, sizes = (plan.need + plan.machine.room) / 2, plan.costs.replay_sizes(plan.heaviest.tokens)
    return next((size for size in sizes if plan.costs.memory(replace(plan.heaviest, replayed=size)) <= room), 0)
