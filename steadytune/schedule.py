"""A run's plan: its number of updates, its global batch, its learning rates, and when it saves or evaluates."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from transformers.optimization import TYPE_TO_SCHEDULER_FUNCTION, SchedulerType, get_scheduler

from .config import Config
from .config.declaration import LARGEST_COUNT
from .errors import UserError, one_line
from .standalone.accumulation import clamp_accumulation

# Arguments of transformers' schedules that the plan and the loop set.
_OWN_ARGUMENTS = ("optimizer", "num_warmup_steps", "num_training_steps", "last_epoch")
_FIXED_ON_RESUME = (
    *("global_batch", "seed", "order_seed", "shuffle_by_row", "data_offset"),
    *("rewarm_from", "rewarm_steps"),
)


@dataclass(frozen=True)
class Plan:
    examples: int  # Under DPO, this and the batch count pairs.
    global_batch: int
    seed: int
    order_seed: int
    total_steps: int
    warmup_steps: int
    learning_rate: float
    lr_scheduler_type: str
    lr_scheduler_kwargs: Mapping[str, Any]
    weight_decay: float
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float
    max_grad_norm: float
    rewarm_from: int = 0  # A second warm-up, for an optimizer that was rebuilt without its moments.
    rewarm_steps: int = 0
    shuffle_by_row: bool = True  # Whether the examples of one row stay together in the data order.
    data_offset: int = 0  # The step less the position in the data. Not 0 only where the examples changed in mid-run.
    beta: float | None = None  # DPO's. None in supervised training.

    @property
    def items(self) -> str:
        """Return the word for what the batch counts."""
        return "pairs" if self.beta else "examples"

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.examples / self.global_batch)

    def position(self, step: int) -> int:
        """Return how many batches of the data order, counted through all epochs, a run at `step` has used."""
        return step - self.data_offset

    def fixed_on_resume(self) -> dict[str, int]:
        """Return the fields that a resumed run takes from its checkpoint, whatever the flags say."""
        return {name: getattr(self, name) for name in _FIXED_ON_RESUME}

    def learning_rate_at(self, step: int) -> float:
        """Return the learning rate of update `step`, counted from 0."""
        factor = self._warmup_factor(step) if step < self.warmup_steps else self._schedule(step)
        since_rewarm = step - self.rewarm_from
        if 0 <= since_rewarm < self.rewarm_steps:
            factor *= (since_rewarm + 1) / self.rewarm_steps
        return self.learning_rate * factor

    def _warmup_factor(self, step: int) -> float:
        """Return the share of the peak learning rate, a step ahead of transformers, which wastes an update at 0."""
        if self.lr_scheduler_type == "cosine_warmup_with_min_lr":  # Ahead already, or it starts at warmup_lr_rate.
            return self._schedule(step)
        if self.lr_scheduler_type == "constant" or step + 1 == self.warmup_steps:
            return (step + 1) / self.warmup_steps
        return self._schedule(step + 1)

    @cached_property
    def _schedule(self) -> Callable[[int], float]:
        """Return transformers' function from a step to the share of the peak learning rate."""
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=self.learning_rate)
        scheduler = get_scheduler(
            self.lr_scheduler_type, optimizer, self.warmup_steps, self.total_steps, dict(self.lr_scheduler_kwargs)
        )
        return scheduler.lr_lambdas[0]

    def due(self, strategy: str, every: float, done: int) -> bool:
        """Return whether a save, log or evaluation under `strategy` follows `done` updates. All follow the last."""
        if strategy == "no":
            return False
        counted = self.position(done) if strategy == "epoch" else done
        return done == self.total_steps or counted % self.interval(strategy, every) == 0

    def interval(self, strategy: str, every: float) -> int:
        """Return the number of updates between two saves, logs or evaluations under `strategy`."""
        return self.steps_per_epoch if strategy == "epoch" else max(_as_updates(every, self.total_steps), 1)


def new_plan(config: Config, examples: int, ranks: int, kept: Mapping[str, Any]) -> Plan:
    """Compute the global batch, updates and schedule from the flags. `kept` has the fields that a resume keeps."""
    batch = config.per_device_train_batch_size
    wanted = kept.get("global_batch") or config.global_batch_size
    if not wanted:
        wanted = batch * ranks * clamp_accumulation(examples, batch, config.gradient_accumulation_steps, ranks)
    global_batch = min(wanted, examples)
    total = config.max_steps
    if total <= 0:
        in_epochs = math.ceil(config.num_train_epochs * math.ceil(examples / global_batch))
        total = max(in_epochs + kept.get("data_offset", 0), 1)
    if total > LARGEST_COUNT:
        raise UserError(f"--num_train_epochs asks for more than the limit of {LARGEST_COUNT:g} updates.")
    warmup = _as_updates(config.warmup_steps, total) if config.warmup_steps else math.ceil(config.warmup_ratio * total)
    plan = Plan(
        examples=examples,
        total_steps=total,
        warmup_steps=warmup,
        learning_rate=config.learning_rate,
        lr_scheduler_type=config.lr_scheduler_type,
        lr_scheduler_kwargs=dict(config.lr_scheduler_kwargs or {}),
        weight_decay=config.weight_decay,
        adam_beta1=config.adam_beta1,
        adam_beta2=config.adam_beta2,
        adam_epsilon=config.adam_epsilon,
        max_grad_norm=config.max_grad_norm,
        seed=config.seed,
        order_seed=config.order_seed,
        global_batch=global_batch,
        beta=config.beta if config.objective == "dpo" else None,
    )
    plan = replace(plan, **{**kept, "global_batch": global_batch})
    try:
        for step in (0, total - 1):  # transformers finds fault with a schedule's arguments only when it is used.
            plan.learning_rate_at(step)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(
            f"--lr_scheduler_type {plan.lr_scheduler_type} does not work with --lr_scheduler_kwargs "
            f"{plan.lr_scheduler_kwargs}: {one_line(error)}"
        ) from None
    return plan


def refuse_ignored_arguments(plan: Plan) -> None:
    """Refuse the keys of --lr_scheduler_kwargs that transformers accepts and then does not use."""
    kind, arguments = plan.lr_scheduler_type, plan.lr_scheduler_kwargs
    accepted = inspect.signature(TYPE_TO_SCHEDULER_FUNCTION[SchedulerType(kind)]).parameters
    for key in arguments:
        if key not in accepted or key in _OWN_ARGUMENTS:
            when = f"with --lr_scheduler_type {kind}"
        elif key.startswith("warmup_") and not plan.warmup_steps:
            when = "without --warmup_steps or --warmup_ratio"
        elif key == "num_cycles" and arguments.get("decay_type", "cosine") != "cosine":
            when = "unless decay_type is cosine"
        else:
            continue
        raise UserError(f"{key} in --lr_scheduler_kwargs would be ignored {when}. Leave it out.")


def _as_updates(value: float, total: int) -> int:
    """Return `value` as a number of updates. As in transformers, a value below 1 is a share of `total`."""
    return math.ceil(value * total) if value < 1 else int(value)
