"""Sets a run up on the hardware at hand: its precision, its engine and the size of its micro-batches."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..config import Config
from ..data.batching.plan import Batcher, RankBalancer
from ..data.examples import Examples
from ..data.prepare import Prepared
from ..distributed.device import warn_if_bf16_is_emulated
from ..distributed.world import World
from ..engines.fsdp import FsdpEngine
from ..engines.interface import Engine
from ..engines.layout import Layout
from ..engines.replicated import ReplicatedEngine
from ..engines.zero.engine import ZeroEngine, import_deepspeed
from ..memory.choice import note_in, remove_notes
from ..memory.fitter import Fitter
from ..memory.gauge import open_gauge
from ..memory.plan import MemoryPlan
from ..model.objective import Objective
from ..model.prepare import PreparedModel
from ..schedule import Plan
from .answering import Answerer
from .step import Stepper

logger = logging.getLogger(__name__)

_ENGINES: dict[str, Callable[..., Engine]] = {"torch": ReplicatedEngine, "fsdp": FsdpEngine, "zero": ZeroEngine}


@dataclass(frozen=True)
class PreparedEngine:
    """A model on its engine, with all that trains, evaluates and samples from it."""

    model: PreparedModel
    objective: Objective
    engine: Engine
    stepper: Stepper
    answerer: Answerer
    evaluation: Batcher | None
    record: dict[str, Any]  # The manifest's "hardware". Running out of memory changes it between steps.

    def fitted(self, batcher: Batcher) -> Batcher:
        """Resize `batcher` to training's micro-batch size, if --auto_fit chose that. What fits training fits here."""
        fitter = self.stepper.fitter
        if fitter and (fitter.gauge or fitter.record.setbacks):
            return batcher.resized(fitter.choice.tokens)
        return batcher


@contextmanager
def prepare_engine(
    model: PreparedModel, data: Prepared, plan: Plan, memory: MemoryPlan, world: World
) -> Iterator[PreparedEngine]:
    """Build the engine, run --auto_fit and start CUDA graphs, and close them on exit. No checkpoint is loaded yet."""
    memory = memory if model.mode.replayable else memory.without_replay()
    config, layout = memory.config, memory.layout
    objective = Objective(model.model, model.mode)
    recomputation = model.recomputation
    if config.checkpoints_activations and not recomputation.blocks:
        logger.warning("%s has no activation checkpointing, so it trains without.", type(objective.inner).__name__)
    recomputation.set(memory.choice.recomputed, memory.choice.tiled, memory.choice.offloaded)
    training = make_batcher(data.train, config.per_device_train_batch_size, data, model, world)
    evaluation = None
    if data.eval is not None:
        evaluation = make_batcher(data.eval, config.per_device_eval_batch_size, data, model, world)

    with ExitStack() as stack:
        gauge = open_gauge(world.device, config.memory_limit) if config.auto_fits else None
        if gauge:
            stack.callback(gauge.close)
        elif config.memory_limit:
            logger.info("--memory_limit has no effect %s.", "here" if config.auto_fits else "with --auto_fit False")
        engine = stack.enter_context(closing(build_engine(objective, config, plan, world, layout)))
        record = {
            "layout": str(layout),
            "precision": config.precision,
            "fp8_base": config.fp8_base,
            "per_device_batch": config.per_device_train_batch_size,
            "optimizer": layout.optimizer(config).name,
        }
        fitter = Fitter(memory, world, engine, recomputation, gauge, record) if config.auto_fits else None
        if fitter:
            fitter.start(training, plan)
        replayed = _start_replaying(engine, memory, fitter, record)
        logger.info("%-11s %s", "Path", replace(model.mode, replayed=replayed))
        stepper = Stepper(config, plan, world, engine, training, fitter)
        answerer = Answerer(model.assets, objective, engine, world, config.per_device_eval_batch_size)
        yield PreparedEngine(model, objective, engine, stepper, answerer, evaluation, record)
    if fitter:
        world.on_rank_zero(lambda: remove_notes(Path(config.output_dir)))  # The run has finished.


def _start_replaying(engine: Engine, memory: MemoryPlan, fitter: Fitter | None, hardware: dict[str, Any]) -> bool:
    """Turn CUDA graphs on if the memory plan has them and they pass their check. Return whether they are on."""
    tokens = (fitter.choice if fitter else memory.choice).replayed
    if tokens:
        assert isinstance(engine, ReplicatedEngine)
        if problem := engine.start_replaying(tokens, memory.workload.longest):
            logger.info("Not using CUDA graphs: %s.", problem)
            tokens = 0
            if fitter:
                fitter.give_up_replay()
    if not fitter and memory.costs.most_replayed:  # Free memory has had a say, and may differ on a resume.
        note_in(hardware, replace(memory.record, choice=replace(memory.choice, replayed=tokens)))
    return tokens > 0


def fit_to_device(config: Config, layout: Layout, device: torch.device) -> Config:
    """Apply --tf32, warn of emulated bf16, and return `config` with bf16 for fp16 where DeepSpeed refuses that."""
    if config.tf32 is not None and device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = config.tf32
    elif config.tf32:
        logger.info("--tf32 has no effect without a GPU.")
    if config.bf16:
        warn_if_bf16_is_emulated(device)
    if config.fp16 and layout.engine == "zero" and not import_deepspeed(device).get_accelerator().is_fp16_supported():
        logger.warning("DeepSpeed refuses fp16 on this device, so the run uses bf16.")
        return replace(config, fp16=False, bf16=True)
    return config


def make_batcher(examples: Examples, per_device: int, data: Prepared, model: PreparedModel, world: World) -> Batcher:
    """Return a `Batcher` that packs `examples` into this rank's micro-batches, with room for `per_device` each."""
    budget = data.micro_batch_tokens(per_device) if model.mode.packed else 0  # With no room, each example goes alone.
    balancer = RankBalancer.for_model(world.size, budget, model.assets.config.get_text_config().hidden_size)
    return Batcher(examples, balancer, world.rank, model.mode.share)


def build_engine(objective: Objective, config: Config, plan: Plan, world: World, layout: Layout) -> Engine:
    """Build the engine that `layout` names. Every rank calls this, with the whole model on the host."""
    return _ENGINES[layout.engine](objective, config, plan, world, layout)
