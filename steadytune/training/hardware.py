"""Sets a run up on the hardware at hand: its precision, its engine and the size of its micro-batches."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..config import Config
from ..data.batching.batches import Batcher
from ..data.batching.plan import Dealer
from ..data.examples import Examples
from ..data.prepare import Prepared
from ..distributed.world import World
from ..engines.base import Engine
from ..engines.fsdp import FsdpEngine
from ..engines.layout import Layout
from ..engines.recompute import enable_activation_checkpointing
from ..engines.replicated import ReplicatedEngine
from ..engines.zero.engine import ZeroEngine, allows_fp16
from ..model.architecture import blocks
from ..model.objective import Objective
from ..model.prepare import PreparedModel
from ..schedule import Plan
from .step import Stepper

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    objective: Objective
    engine: Engine
    stepper: Stepper
    evaluation: Batcher | None
    record: dict[str, Any]  # The manifest's "hardware".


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
    if config.gradient_checkpointing:
        enable_activation_checkpointing(objective.inner)
    with world.together():
        units = blocks(prepared.model, config.fsdp_transformer_layer_cls_to_wrap) if layout.engine == "fsdp" else []
    training = make_batcher(data.train, config.per_device_train_batch_size, data, prepared, world)
    evaluation = None
    if data.eval is not None:
        evaluation = make_batcher(data.eval, config.per_device_eval_batch_size, data, prepared, world)
    record = {
        "layout": str(layout),
        "precision": config.precision,
        "per_device_batch": config.per_device_train_batch_size,
    }
    with closing(build_engine(objective, config, plan, world, layout, units)) as engine:
        yield Hardware(objective, engine, Stepper(config, plan, world, engine, training), evaluation, record)


def fit_to_device(config: Config, layout: Layout, device: torch.device) -> Config:
    if config.tf32 is not None and device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = config.tf32
    elif config.tf32:
        logger.info("--tf32 has no effect without a GPU.")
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
