"""Sets a run up on the hardware at hand: its process among the ranks, its precision, engine and micro-batch size.

Setting the process up includes its console, its garbage collector, and plain messages for the machine's failures.
"""

import errno
import gc
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..config import Config
from ..data.batching.pairs import References, new_batcher
from ..data.batching.plan import Batcher, RankBalancer
from ..data.examples import Examples
from ..data.prepare import Prepared
from ..distributed.device import warn_if_bf16_is_emulated
from ..distributed.watchdog import PEER_FAILED, is_lost_peer
from ..distributed.world import World, join_world
from ..engines.fsdp import FsdpEngine
from ..engines.interface import Engine
from ..engines.layout import Layout
from ..engines.replicated import ReplicatedEngine
from ..engines.zero.engine import ZeroEngine, import_deepspeed
from ..errors import RunError, UserError, one_line
from ..memory.choice import note_in, remove_notes
from ..memory.fitter import Fitter
from ..memory.gauge import is_out_of_memory, open_gauge
from ..memory.plan import MemoryPlan
from ..model.losses import CrossEntropy, Dpo
from ..model.objective import Objective
from ..model.prepare import PreparedModel
from ..report.console import console, quiet_libraries
from ..schedule import Plan
from .answering import Answerer
from .step import Stepper

logger = logging.getLogger(__name__)

_ENGINES: dict[str, Callable[..., Engine]] = {"torch": ReplicatedEngine, "fsdp": FsdpEngine, "zero": ZeroEngine}
# These allocate outside torch's allocator, and raise a plain RuntimeError.
_GPU_LIBRARY = re.compile(r"CUDA|CUBLAS|CUDNN|Triton")


@contextmanager
def joined_process(config: Config, builds_engine: bool) -> Iterator[World]:
    """Join the process group and set up the console and plain error messages, for the length of the block."""
    sharded = bool(config.deepspeed or config.fsdp) and builds_engine
    with (
        _old_objects_frozen(),
        quiet_libraries(),
        _plain_errors(),
        join_world(config.use_cpu, config.ddp_timeout, needs_group=sharded) as world,
        console(is_rank_zero=world.is_rank_zero),
    ):
        yield world


def check_backend(layout: Layout, world: World) -> None:
    """Raise for ZeRO-3 on GPUs over gloo, which is known to compute wrong gradients."""
    if not (layout.engine == "zero" and layout.stage == 3 and world.device.type == "cuda" and dist.is_initialized()):
        return
    if "cuda:gloo" in dist.get_backend_config().split(","):
        raise UserError(
            "ZeRO-3 computes wrong gradients on GPUs when the process group uses gloo. Make the group with the nccl "
            "backend, or leave it to steadytune."
        )


@contextmanager
def _old_objects_frozen() -> Iterator[None]:
    """Keep the garbage collector away from the objects that exist already, unless the caller has frozen its own.

    The libraries bring about a million, and every full collection would stop the run to walk them again.
    """
    if gc.get_freeze_count():
        yield
        return
    gc.collect()  # The model of an earlier run in this process may be garbage, and would stay in memory.
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Turn errors of memory and of communication between ranks into a `RunError` with a plain message."""
    try:
        yield
    except dist.DistBackendError as error:
        raise RunError(f"The ranks cannot communicate. Saved checkpoints are intact. ({one_line(error)})") from None
    except (MemoryError, OSError, RuntimeError) as error:
        if is_out_of_memory(error) or getattr(error, "errno", None) == errno.ENOMEM:
            on_gpu = isinstance(error, torch.OutOfMemoryError) or _GPU_LIBRARY.search(str(error))
            raise RunError(
                f"Out of {'GPU' if on_gpu else 'host'} memory. Saved checkpoints are intact. --dry_run suggests flags "
                f"that fit, and a resume may use them. ({one_line(error)[:200]})"
            ) from None
        if is_lost_peer(error):
            raise RunError(PEER_FAILED) from None
        raise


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
    references: dict[str, torch.Tensor]  # The batchers' `References`. A checkpoint or the reference pass fills them in.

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
    objective = Objective(model.model, model.mode, Dpo(plan.beta, world.device) if plan.beta else CrossEntropy())
    recomputation = model.recomputation
    if config.checkpoints_activations and not recomputation.blocks:
        logger.warning("%s has no activation checkpointing, so it trains without.", type(objective.inner).__name__)
    recomputation.set(memory.choice.recomputed, memory.choice.tiled, memory.choice.offloaded)
    references: dict[str, torch.Tensor] = {}
    training = make_batcher(data.train, config.per_device_train_batch_size, data, model, world, references)
    evaluation = None
    if data.eval is not None:
        evaluation = make_batcher(data.eval, config.per_device_eval_batch_size, data, model, world, references)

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
        replayed = _start_replaying(engine, memory, fitter, record, int(data.train.lengths.max()))
        logger.info("%-11s %s", "Path", replace(model.mode, replayed=replayed))
        stepper = Stepper(config, plan, world, engine, objective.loss, training, fitter)
        answerer = Answerer(model.assets, objective, engine, world, config.per_device_eval_batch_size)
        yield PreparedEngine(model, objective, engine, stepper, answerer, evaluation, record, references)
    if fitter:
        world.on_rank_zero(lambda: remove_notes(Path(config.output_dir)))  # The run has finished.


def _start_replaying(
    engine: Engine, memory: MemoryPlan, fitter: Fitter | None, hardware: dict[str, Any], longest_example: int
) -> bool:
    """Turn CUDA graphs on if the memory plan has them and they pass their check. Return whether they are on."""
    tokens = (fitter.choice if fitter else memory.choice).replayed
    if tokens:
        assert isinstance(engine, ReplicatedEngine)
        if problem := engine.start_replaying(tokens, longest_example):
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


def make_batcher(
    examples: Examples, per_device: int, data: Prepared, model: PreparedModel, world: World, references: References
) -> Batcher:
    """Return a `Batcher` that packs `examples` into this rank's micro-batches, with room for `per_device` each."""
    budget = data.micro_batch_tokens(per_device) if model.mode.packed else 0  # With no room, each example goes alone.
    balancer = RankBalancer.for_model(world.size, budget, model.assets.config.get_text_config().hidden_size)
    return new_batcher(examples, balancer, world.rank, model.mode.share, references)


def build_engine(objective: Objective, config: Config, plan: Plan, world: World, layout: Layout) -> Engine:
    """Build the engine that `layout` names. Every rank calls this, with the whole model on the host."""
    return _ENGINES[layout.engine](objective, config, plan, world, layout)
