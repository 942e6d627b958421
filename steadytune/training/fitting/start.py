"""The start of a run under --auto_fit: the engine is settled before it is built, and the rest of the choice after."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...config import Config
from ...data.batching.batches import Batcher
from ...distributed.world import World
from ...engines.base import Engine
from ...engines.choice import Choice, keepable, may_shard, usable
from ...engines.layout import Layout
from ...engines.recompute import Recomputation
from ...model.kernels.loss import CHUNK_LOGITS
from ...model.objective import Objective
from ...model.parameters import DTYPES, trained
from ...schedule import Plan
from .demand import measure_demand
from .fitter import Fitter
from .gauge import Gauge, open_gauge
from .probes import Prober
from .record import FitRecord, earlier_record, remove_notes

logger = logging.getLogger(__name__)

# If one of these differs on a resume, the choice is made anew.
_DECIDING_FLAGS = (
    "precision",
    "memory_limit",
    "per_device_train_batch_size",
    "gradient_checkpointing",
    "fsdp",
    "flash_attn",
    "share_prefixes",
    "fused_kernels",
)
_BLOCK_WIDTHS = 80  # A block at work holds about this many hidden states for each token.


@dataclass(frozen=True)
class _Size:
    """Taken while the model is whole. Engines replace or empty its parameters."""

    total: int
    trained: int
    layers: int
    hidden: int
    vocabulary: int

    @classmethod
    def of(cls, objective: Objective) -> "_Size":
        text = objective.inner.config.get_text_config()
        total = sum(parameter.numel() for parameter in objective.parameters())
        learned = sum(parameter.numel() for parameter in trained(objective).values())
        return cls(total, learned, text.num_hidden_layers, text.hidden_size, text.vocab_size)


@dataclass(frozen=True)
class AutoFit:
    config: Config
    layout: Layout
    batcher: Batcher
    plan: Plan
    world: World
    size: _Size
    gauge: Gauge | None
    setting: dict[str, Any]
    earlier: FitRecord | None
    sharded: bool

    def start(self, engine: Engine, recomputation: Recomputation, flagged: Choice, hardware: dict[str, Any]) -> Fitter:
        """`flagged` is what the flags would give without --auto_fit."""
        config, world, size = self.config, self.world, self.size
        record = self.earlier or FitRecord(self.setting, flagged, self.sharded)
        fitter = Fitter(config, world, engine, recomputation, self.gauge, record, hardware)
        fitter.adopt(record)
        if record.setbacks:
            logger.info("Auto fit    %s. An earlier start had to make do with this.", record.choice)
        elif not self.gauge:
            logger.info("Auto fit    On a CPU it needs --memory_limit, so the flags decide: %s.", record.choice)
        elif self.earlier:
            logger.info("Auto fit    %s. This is the checkpoint's choice.", record.choice)
        else:
            demand = measure_demand(self.batcher, self.plan)
            keeps = keepable(self.layout, config.precision, size.total, size.trained)
            prober = Prober(
                config, world, engine, recomputation, fitter.apply, self.gauge, demand, size.vocabulary, keeps
            )
            fitter.measure(prober.fit)
        return fitter


@contextmanager
def auto_fit(
    config: Config,
    layout: Layout,
    objective: Objective,
    batcher: Batcher,
    plan: Plan,
    world: World,
    saved: Mapping[str, Any],
) -> Iterator[AutoFit]:
    out, size, longest = Path(config.output_dir), _Size.of(objective), int(batcher.examples.lengths.max())
    device = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "cpu"
    setting = {"device": device, "layout": str(layout), "parameters": size.total, "longest": longest}
    setting = world.broadcast(setting | {name: getattr(config, name) for name in _DECIDING_FLAGS})
    earlier = world.on_leader(lambda: earlier_record(out, saved, setting))
    gauge = open_gauge(world.device, config.memory_limit)
    with closing(gauge) if gauge else nullcontext():
        sharded = earlier.sharded if earlier else False
        if gauge and not earlier and may_shard(config, layout):
            need = gauge.in_use() + _replica_bytes(size, config, longest, world.device)
            sharded = any(world.gather(need > usable(world.device.type, gauge.capacity())))
        if sharded:
            layout = Layout("fsdp", layout.ranks, stage=3)
            logger.info("Auto fit    A whole model on each rank would not fit, so it is sharded: %s.", layout)
        yield AutoFit(config, layout, batcher, plan, world, size, gauge, setting, earlier, sharded)
    world.on_leader(lambda: remove_notes(out))  # The run has finished.


def _replica_bytes(size: _Size, config: Config, tokens: int, device: torch.device) -> int:
    """What DDP's smallest step takes. This alone is not measured, since a replica that is too large cannot be built."""
    state = 16 * size.trained + DTYPES[config.precision].itemsize * (size.total - size.trained)
    activations = 4 * tokens * size.hidden * (size.layers + _BLOCK_WIDTHS)
    logits = 8 * min(tokens * size.vocabulary, CHUNK_LOGITS[device.type])
    head_gradients = 12 * min(size.hidden * size.vocabulary, size.trained)
    return state + activations + logits + head_gradients
