"""What a run will do and need, told before it starts. The data's part is in data.py."""

import logging
import math
import shutil
from pathlib import Path

import torch

from ..checkpoint import store
from ..config import Config
from ..data.prepare import dump_labels
from ..engines.layout import Layout
from ..engines.memory import GB, Sizes, measure
from ..schedule import Plan
from .inputs import Inputs
from .memory_advice import MemoryAdvice
from .start import Start

logger = logging.getLogger(__name__)

_FEW_UPDATES = 20


def dry_run(config: Config, layout: Layout, inputs: Inputs, start: Start, device: torch.device) -> None:
    if not start.finished:
        before_run(config, layout, inputs, start, device)
    if config.dump_labels:
        dump_labels(inputs.data.train, config.dump_labels)
    logger.info("Dry run: no weights were loaded and nothing was trained.")


def before_run(config: Config, layout: Layout, inputs: Inputs, start: Start, device: torch.device) -> None:
    plan, step = start.state.plan, start.state.step
    sizes = measure(config, inputs.architecture, inputs.tokenizer)
    memory = MemoryAdvice(config, layout, inputs, plan, sizes, device)
    lines = {
        "Model": f"{sizes.total:,} parameters, {sizes.trained:,} trained; {config.precision}, {layout}",
        "Batch": _batch(config, layout, plan, resumed=step > 0),
        "Updates": f"{plan.total_steps:,}, at {plan.steps_per_epoch:,} an epoch; {plan.warmup_steps:,} of warm-up to "
        f"{plan.learning_rate:g}, then {plan.lr_scheduler_type}",
        "Memory": memory.summary(),
        "Disk": f"about {sizes.checkpoint_bytes / GB:.2f} GB per checkpoint",
    }
    logger.info("\n".join(f"{label:<11} {text}" for label, text in lines.items()))
    _warn_few_updates(config, layout, plan)
    _warn_disk(config, sizes, plan, step)
    memory.tell_whether_it_fits()


def _batch(config: Config, layout: Layout, plan: Plan, resumed: bool) -> str:
    factors = (config.per_device_train_batch_size, config.gradient_accumulation_steps, layout.ranks)
    asked = "batch x accumulation x ranks = {} x {} x {}".format(*factors)
    if config.global_batch_size:
        asked = "--global_batch_size"
    if plan.global_batch == config.global_batch(layout.ranks):
        return f"{plan.global_batch:,} examples an update ({asked})"
    reason = "as in the checkpoint" if resumed else "clamped to the data"
    return f"{plan.global_batch:,} examples an update, {reason} ({asked} = {config.global_batch(layout.ranks):,})"


def _warn_few_updates(config: Config, layout: Layout, plan: Plan) -> None:
    if plan.total_steps >= _FEW_UPDATES:
        return
    if config.max_steps > 0:
        advice = "Raise --max_steps."
    else:
        batch = max(min(config.per_device_train_batch_size, 8 // layout.ranks), 1)
        per_epoch = math.ceil(plan.examples / (batch * layout.ranks))
        epochs = max(math.ceil(config.num_train_epochs), math.ceil(2 * _FEW_UPDATES / per_epoch))
        flags = f"--per_device_train_batch_size {batch} --gradient_accumulation_steps 1"
        if config.global_batch_size:
            flags = f"--global_batch_size {batch * layout.ranks}"
        advice = f"For {epochs * per_epoch}, try {flags} --num_train_epochs {epochs}."
    updates = "1 update" if plan.total_steps == 1 else f"{plan.total_steps} updates"
    logger.warning("This run makes only %s, so the model will learn little. %s", updates, advice)


def _saves_left(config: Config, plan: Plan, step: int) -> int:
    if config.save_strategy == "no" or step >= plan.total_steps:
        return 0
    interval = plan.interval(config.save_strategy, config.save_steps)
    return math.ceil(plan.total_steps / interval) - step // interval


def _warn_disk(config: Config, sizes: Sizes, plan: Plan, step: int) -> None:
    if not config.output_dir:
        return
    out = Path(config.output_dir).resolve()
    saves = _saves_left(config, plan, step)
    if config.save_total_limit:  # The oldest goes only when the newest is complete.
        present = sum(map(store.is_ours, store.checkpoints(out)))
        saves = min(saves, max(config.save_total_limit + 1 - present, 1))
    needed = saves * sizes.checkpoint_bytes + 2 * (sizes.total if config.merge_lora else sizes.trained)
    free = shutil.disk_usage(next(folder for folder in (out, *out.parents) if folder.exists())).free
    if needed > free:
        logger.warning(
            "The disk has %.1f GB free, and %d checkpoints and the model need %.1f GB. Make room, or lower "
            "--save_total_limit.",
            free / GB,
            saves,
            needed / GB,
        )
