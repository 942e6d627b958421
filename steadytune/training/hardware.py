"""Sets a run up on the hardware at hand: its precision, its engine and the size of its micro-batches."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..config import Config
from ..data.batching.batches import Batcher
from ..data.batching.plan import Dealer
from ..data.examples import Examples
from ..data.prepare import Prepared
from ..distributed.device import warn_if_bf16_is_emulated
from ..distributed.world import World
from ..engines.base import Engine
from ..engines.choice import Choice
from ..engines.fsdp import FsdpEngine
from ..engines.layout import Layout
from ..engines.recompute import Recomputation
from ..engines.replicated import ReplicatedEngine
from ..engines.zero.engine import ZeroEngine, allows_fp16
from ..model.architecture import blocks
from ..model.objective import Objective
from ..model.prepare import PreparedModel
from ..schedule import Plan
from .fitting.start import auto_fit
from .step import Stepper

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    objective: Objective
    engine: Engine
    stepper: Stepper
    evaluation: Batcher | None
    record: dict[str, Any]  # The manifest's "hardware". Running out of memory changes it between steps.

    def fitted(self, batcher: Batcher) -> Batcher:
        """With training's micro-batch size, where memory has decided that. What fits with gradients fits without."""
        fitter = self.stepper.fitter
        if fitter and (fitter.gauge or fitter.record.setbacks):
            return batcher.resized(fitter.choice.tokens)
        return batcher


@contextmanager
def set_up_hardware(
    config: Config,
    layout: Layout,
    data: Prepared,
    prepared: PreparedModel,
    plan: Plan,
    world: World,
    saved: Mapping[str, Any],
) -> Iterator[Hardware]:
    """`saved` is the record of the checkpoint that the run resumes from, or empty. No state is loaded yet."""
    objective = Objective(prepared.model, prepared.mode)
    recomputation = Recomputation(objective.inner)
    if config.gradient_checkpointing and not recomputation.blocks:
        logger.warning("%s has no activation checkpointing, so it trains without.", type(objective.inner).__name__)
    flagged = Choice(
        tokens=config.per_device_train_batch_size * data.max_length,
        recomputed=len(recomputation.blocks) if config.gradient_checkpointing else 0,
    )
    recomputation.set(flagged.recomputed)
    training = make_batcher(data.train, config.per_device_train_batch_size, data, prepared, world)
    evaluation = None
    if data.eval is not None:
        evaluation = make_batcher(data.eval, config.per_device_eval_batch_size, data, prepared, world)

    with ExitStack() as stack:
        auto = None
        if config.fits and not config.dry_run:  # `steadytune eval` trains nothing, and says so with dry_run.
            auto = stack.enter_context(auto_fit(config, layout, objective, training, plan, world, saved))
            layout = auto.layout
        elif config.memory_limit:
            logger.info("--memory_limit has no effect %s.", "here" if config.fits else "with --auto_fit False")
        with world.together():
            named = config.fsdp_transformer_layer_cls_to_wrap if config.fsdp else ()
            units = blocks(prepared.model, named) if layout.engine == "fsdp" else []
        engine = stack.enter_context(closing(build_engine(objective, config, plan, world, layout, units)))
        record = {
            "layout": str(layout),
            "precision": config.precision,
            "per_device_batch": config.per_device_train_batch_size,
        }
        fitter = auto.start(engine, recomputation, flagged, record) if auto else None
        stepper = Stepper(config, plan, world, engine, training, fitter)
        yield Hardware(objective, engine, stepper, evaluation, record)


def fit_to_device(config: Config, layout: Layout, device: torch.device) -> Config:
    if config.tf32 is not None and device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = config.tf32
    elif config.tf32:
        logger.info("--tf32 has no effect without a GPU.")
    if config.bf16:
        warn_if_bf16_is_emulated(device)
    if config.fp16 and layout.engine == "zero" and not allows_fp16(device):
        logger.warning("DeepSpeed refuses fp16 on this device, so the run uses bf16.")
        return replace(config, fp16=False, bf16=True)
    return config


def build_engine(
    objective: Objective, config: Config, plan: Plan, world: World, layout: Layout, units: list[torch.nn.Module]
) -> Engine:
    if layout.engine == "zero":
        return ZeroEngine(objective, config, plan, world, layout)
    if layout.engine == "fsdp":
        return FsdpEngine(objective, config, plan, world, layout, units)
    return ReplicatedEngine(objective, config, plan, world)


def make_batcher(examples: Examples, per_device: int, data: Prepared, prepared: PreparedModel, world: World) -> Batcher:
    # A block costs about 24 h^2 a token, and causal attention 2 h for each token of the example.
    parity = 12 * prepared.assets.config.get_text_config().hidden_size
    budget = per_device * data.max_length if prepared.mode.packed else 0  # With no room, each example goes alone.
    return Batcher(examples, Dealer(world.size, budget, parity), world.rank, prepared.mode.share)
