"""How much memory a run will need, and the flags that would make it fit."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..config import Config
from ..distributed import host_memory
from ..engines.choice import choose, even_splits, may_shard, usable
from ..engines.layout import Layout, choose_layout
from ..engines.memory import GB, Sizes, estimate, estimated_costs, host_bytes, measure, ranks_in_a_node
from ..model.architecture import Architecture, read_architecture
from ..schedule import Plan
from .inputs import Inputs

logger = logging.getLogger(__name__)

_GIB = 2**30  # GPUs are sold in these, as "GB".
_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model", "*.tiktoken")


class Workload(NamedTuple):
    """What a run's memory depends on besides its flags."""

    architecture: Architecture
    tokenizer: Any
    lengths: np.ndarray  # Of the examples.
    max_length: int
    global_batch: int


@dataclass(frozen=True)
class Setup:
    """A way to run, and the flags that lead to it from the user's own."""

    config: Config
    layout: Layout
    sizes: Sizes
    flags: tuple[str, ...] = ()

    def adding(self, flag: str, **changes: Any) -> "Setup":
        return replace(self, config=replace(self.config, **changes), flags=(*self.flags, flag))

    def on_engine(self, deepspeed: str | None) -> "Setup":
        """Under this DeepSpeed file or, given None, with no engine flag."""
        flags = list(self.flags)
        if deepspeed:
            flags.append(f"--deepspeed {deepspeed}")
        elif self.config.deepspeed:
            flags.append("and no --deepspeed")
        if self.config.fsdp:
            flags.append("and no --fsdp")
        config = replace(self.config, deepspeed=deepspeed, fsdp="", fsdp_transformer_layer_cls_to_wrap=())
        return Setup(config, choose_layout(config, self.layout.ranks), self.sizes, tuple(flags))


class Planner:
    def __init__(self, setup: Setup, workload: Workload, device: torch.device) -> None:
        config = setup.config
        self._setup, self._workload = setup, workload
        self._for_elsewhere = bool(config.plan_gpus or config.plan_gpu_memory)
        self._device_type = "cuda" if self._for_elsewhere else device.type
        self._auto_fits = config.fits and (self._device_type == "cuda" or config.memory_limit is not None)
        self._capacity = math.inf  # Of a GPU, where that is known.
        if config.plan_gpu_memory:
            self._capacity = config.plan_gpu_memory * _GIB
        elif device.type == "cuda":
            self._capacity = torch.cuda.get_device_properties(device).total_memory

    def summary(self) -> str:
        parts = self._parts(self._setup)
        detail = ", ".join(f"{name} {size / GB:.1f}" for name, size in parts.items())
        holder = "GPU" if self._device_type == "cuda" else "process"
        text = f"about {sum(parts.values()) / GB:.1f} GB per {holder} ({detail}){self._host_need(self._setup)}"
        return f"{text}; --auto_fit uses more where there is room" if self._auto_fits else text

    def tell_whether_it_fits(self) -> None:
        if self._capacity == math.inf:
            return
        gpu = f"a GPU of {self._capacity / _GIB:.0f} GB"
        if self._limit() < self._capacity:
            gpu = f"in --memory_limit {self._setup.config.memory_limit:g}"
        if not self._fits(self._setup):
            logger.warning("The run will not fit %s. %s", gpu, self._advice())
        elif self._auto_fits and self._setup.config.dry_run:  # A real run goes on to say what it has chosen.
            logger.info("The run should fit %s. From --auto_fit, expect %s.", gpu, self._expected_choice())
        else:
            logger.info("The run should fit %s.", gpu)
        needed = self._host_bytes(self._setup)
        if not self._for_elsewhere and needed > (free := host_memory.available_bytes()):
            logger.warning(
                "Offload needs about %.0f GB of host memory, and this node has %.0f GB free. Ask for more, use more "
                "nodes, or train an adapter with --use_lora.",
                needed / GB,
                free / GB,
            )

    def _limit(self) -> float:
        limit = self._setup.config.memory_limit
        return min(self._capacity, limit * GB) if self._auto_fits and limit else self._capacity

    def _room(self) -> float:
        return usable(self._device_type, self._limit()) if self._limit() < math.inf else math.inf

    def _fits(self, setup: Setup) -> bool:
        return self._need(setup) <= self._room()

    def _expected_choice(self) -> str:
        setup, lengths = self._smallest(self._setup), self._workload.lengths
        costs = estimated_costs(setup.sizes, setup.config, setup.layout, self._device_type)
        splits = even_splits(math.ceil(self._workload.global_batch / setup.layout.ranks), math.ceil(lengths.mean()))
        return f"{setup.layout}; {choose(costs, splits, self._room(), self._setup.config.gradient_checkpointing)}"

    def _advice(self) -> str:
        def describe(setup: Setup) -> str:
            flags = " ".join(setup.flags)
            return f"With {flags} it needs about {self._need(setup) / GB:.1f} GB{self._host_need(setup)}."

        same_training = next(filter(self._fits, _savings(self._setup)), None)
        if same_training and not same_training.layout.offload_optimizer:
            return describe(same_training)
        # Offload is slow, and the host may be too small for it, so the user is shown an adapter as well.
        adapter = next(filter(self._fits, self._adapters()), None)
        options = [describe(setup) for setup in (same_training, adapter) if setup]
        return " ".join(options) or "Lower --model_max_length, or use larger GPUs."

    def _adapters(self) -> Iterator[Setup]:
        """Ways to run that change what is trained, from the fastest to the smallest."""
        if self._setup.config.q_lora:
            return
        setup = self._setup
        if not setup.config.lora:
            setup = setup.adding("--use_lora", use_lora=True)
            setup = replace(setup, sizes=measure(setup.config, self._workload.architecture, self._workload.tokenizer))
            yield setup
            yield from (saving for saving in _savings(setup) if not saving.layout.offload_optimizer)
        if self._setup.config.lora_bias == "none":  # Biases cannot train beside 4-bit weights, which cannot be sharded.
            setup = replace(setup, flags=()).adding("--q_lora", q_lora=True).on_engine(None)
            yield setup
            yield from _savings(setup)

    def _smallest(self, setup: Setup) -> Setup:
        """As far as --auto_fit would go: it recomputes every block, and shards a model whose copies do not fit."""
        config = replace(setup.config, gradient_checkpointing=True)
        copies = estimate(setup.sizes, config, setup.layout, int(self._workload.lengths.max()), self._device_type)
        if may_shard(config, setup.layout) and sum(copies.values()) > self._room():
            return replace(setup, config=config, layout=Layout("fsdp", setup.layout.ranks, stage=3))
        return replace(setup, config=config)

    def _parts(self, setup: Setup) -> dict[str, float]:
        if self._auto_fits:
            setup, tokens = self._smallest(setup), int(self._workload.lengths.max())
        else:
            tokens = _largest_micro_batch(setup, self._workload)
        return estimate(setup.sizes, setup.config, setup.layout, tokens, self._device_type)

    def _need(self, setup: Setup) -> float:
        return sum(self._parts(setup).values())

    def _host_bytes(self, setup: Setup) -> float:
        """Of one node."""
        if self._device_type == "cpu":
            return 0  # There the estimate has it all.
        return host_bytes(setup.sizes, setup.config, setup.layout) * ranks_in_a_node(setup.config, setup.layout)

    def _host_need(self, setup: Setup) -> str:
        size = self._host_bytes(setup)
        return f", and {math.ceil(size / GB):,} GB of host memory per node" if size else ""


class MemoryAdvice(Planner):
    """The planner for a run whose data has been read."""

    def __init__(
        self, config: Config, layout: Layout, inputs: Inputs, plan: Plan, sizes: Sizes, device: torch.device
    ) -> None:
        data = inputs.data
        workload = Workload(
            inputs.architecture, inputs.tokenizer, data.train.lengths, data.max_length, plan.global_batch
        )
        super().__init__(Setup(config, layout, sizes), workload, device)


def has_only_a_config(config: Config) -> bool:
    """Whether a dry run plans for other hardware, with a model folder that has no tokenizer to read the data with."""
    folder = Path(config.model_name_or_path)
    if not (config.plan_gpus or config.plan_gpu_memory) or config.tokenizer_name or config.dump_labels:
        return False
    return folder.is_dir() and not any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES)


def plan_from_config(config: Config, layout: Layout, device: torch.device) -> None:
    architecture = read_architecture(config)
    sizes, length = measure(config, architecture, None), architecture.max_length
    workload = Workload(architecture, None, np.array([length]), length, config.global_batch(layout.ranks))
    planner = Planner(Setup(config, layout, sizes), workload, device)
    lines = {
        "Data": f"not read, as {config.model_name_or_path} has no tokenizer (see --tokenizer_name); "
        f"every example is taken to have {length:,} tokens",
        "Model": f"{sizes.total:,} parameters, {sizes.trained:,} trained; {config.precision}, {layout}",
        "Memory": planner.summary(),
        "Disk": f"about {sizes.checkpoint_bytes / GB:.2f} GB per checkpoint",
    }
    logger.info("\n".join(f"{label:<11} {text}" for label, text in lines.items()))
    planner.tell_whether_it_fits()


def _largest_micro_batch(setup: Setup, workload: Workload) -> int:
    """A rank's tokens in a step that is three standard deviations above the mean, within the budget."""
    lengths, count = workload.lengths, math.ceil(workload.global_batch / setup.layout.ranks)
    likely = min(count * lengths.mean() + 3 * np.sqrt(count) * lengths.std(), count * lengths.max())
    budget = setup.config.per_device_train_batch_size * workload.max_length
    return int(min(max(likely, lengths.max()), budget))


def _savings(setup: Setup) -> Iterator[Setup]:
    """Ever more flags that save memory and keep the loss curve, the cheapest first."""
    if setup.config.precision == "fp32":
        setup = setup.adding("--bf16", bf16=True)
        yield setup
    # --auto_fit already recomputes, and shrinks the micro-batch, as far as it must.
    if not setup.config.gradient_checkpointing and not setup.config.fits:
        setup = setup.adding("--gradient_checkpointing", gradient_checkpointing=True)
        yield setup
    if setup.config.per_device_train_batch_size > 1 and not setup.config.fits:
        steps = setup.config.per_device_train_batch_size * setup.config.gradient_accumulation_steps
        flags = f"--per_device_train_batch_size 1 --gradient_accumulation_steps {steps}"
        setup = setup.adding(flags, per_device_train_batch_size=1, gradient_accumulation_steps=steps)
        yield setup
    if not setup.config.q_lora:
        yield setup.on_engine("zero3")
        yield setup.on_engine("zero3_offload")
