"""How a run spreads its state over ranks, decided from the flags alone."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ..config import Config
from ..config.hardware import FSDP_STRATEGIES
from ..errors import UserError
from ..optimizers.adamw import AdamW
from ..optimizers.lean import LeanAdamW
from ..optimizers.optimizer import Optimizer
from .zero import config as zero_config

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Layout:
    engine: Literal["torch", "zero", "fsdp"]
    ranks: int
    stage: int = 0  # ZeRO's numbering of what is sharded: 1 the optimizer, 2 gradients too, 3 weights too.
    offload_optimizer: bool = False
    offload_weights: bool = False
    hybrid: bool = False  # FSDP2 shards within each node and replicates across nodes.
    zero_settings: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        if self.engine == "torch" and self.ranks == 1:
            return "one process"
        name = {"torch": "DDP", "zero": f"ZeRO-{self.stage}", "fsdp": "FSDP2"}[self.engine]
        if self.offload_optimizer or self.offload_weights:
            name += " with offload"
        return f"{name} on 1 rank" if self.ranks == 1 else f"{name} on {self.ranks} ranks"

    def optimizer(self, config: Config) -> type[Optimizer]:
        """Return the class of the optimizer to use. ZeRO steps flat fp32 tensors of its own, so it gets AdamW."""
        return LeanAdamW if config.lean_optimizer and self.engine != "zero" else AdamW


def choose_layout(config: Config, ranks: int) -> Layout:
    """Return the engine and sharding that --deepspeed or --fsdp ask for, and raise if other flags rule it out."""
    layout = _zero_layout(config, config.deepspeed, ranks) if config.deepspeed else _fsdp_layout(config.fsdp, ranks)
    if config.q_lora and (layout.stage == 3 or layout.engine == "fsdp"):
        raise UserError(
            f"--q_lora cannot run under {layout}: 4-bit weights cannot be sharded. "
            "Use ds_configs/zero2.json or no engine flag, or drop --q_lora."
        )
    if config.fsdp_transformer_layer_cls_to_wrap and layout.engine != "fsdp":
        logger.info("--fsdp_transformer_layer_cls_to_wrap has no effect without --fsdp.")
    _log_optimizer(config, layout)
    return layout


def _log_optimizer(config: Config, layout: Layout) -> None:
    """Log what --optim runs as, and its bytes a parameter, where its name would suggest something else."""
    size = sum(layout.optimizer(config).cost(config.precision))
    if layout.optimizer(config) is LeanAdamW:
        how = "the lean optimizer: AdamW with 8-bit moments"
    elif config.lean_optimizer:
        how = "32-bit AdamW under ZeRO (for the lean optimizer, use --fsdp or no engine flag)"
    elif config.optim in ("paged_adamw_32bit", "adamw_anyprecision"):
        how = "32-bit AdamW, whose state is not paged out to host memory"
    else:
        return
    logger.info("--optim %s runs as %s. It takes %.0f bytes for each trained parameter.", config.optim, how, size)


def _zero_layout(config: Config, deepspeed_file: str, ranks: int) -> Layout:
    settings = zero_config.read(deepspeed_file)
    zero_config.check(settings, config)
    stage = zero_config.stage(settings)
    if not stage:
        logger.info("The DeepSpeed file shards nothing (stage 0), so torch does the same work.")
        return Layout("torch", ranks, zero_settings=settings)
    offload_weights = stage == 3 and zero_config.offloads(settings, "param")
    return Layout("zero", ranks, stage, zero_config.offloads(settings, "optimizer"), offload_weights, False, settings)


def _fsdp_layout(fsdp_flag: str, ranks: int) -> Layout:
    options = set(fsdp_flag.lower().replace(",", " ").split()) - {"false"}
    valid = (*FSDP_STRATEGIES, "auto_wrap", "offload")
    if unknown := options - {*valid, "true"}:
        raise UserError(f"--fsdp does not know {', '.join(sorted(unknown))}. Choose from: {', '.join(valid)}.")
    strategies = [name for name in FSDP_STRATEGIES if name in options]
    if len(strategies) > 1:
        raise UserError(f"--fsdp takes one strategy, not {' and '.join(strategies)}.")
    strategy, offload = strategies[0] if strategies else "full_shard", "offload" in options
    if strategy == "no_shard" and offload:
        raise UserError("--fsdp offload needs a strategy that shards, such as full_shard.")
    if not options or strategy == "no_shard":
        return Layout("torch", ranks)
    stage = 2 if strategy in ("shard_grad_op", "hybrid_shard_zero2") else 3
    return Layout("fsdp", ranks, stage, offload, offload, hybrid=strategy.startswith("hybrid"))
