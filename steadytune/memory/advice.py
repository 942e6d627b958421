"""A memory plan in words: what the run needs, whether it fits, and the flags that would make it fit."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..config import Config
from ..engines.layout import choose_layout
from ..errors import UserError
from .estimate import GB
from .plan import GIB, MemoryPlan, plan_memory
from .sizes import ModelSizes

logger = logging.getLogger(__name__)

_SHORTEST_USEFUL = 32  # Tokens.

Measure = Callable[[Config], ModelSizes]


def gigabytes(size: float) -> str:
    """Format a number of bytes as gigabytes, without the unit."""
    return f"{size / GB:,.1f}" if size >= 10 * GB else f"{size / GB:.2f}"


def describe_memory(plan: MemoryPlan) -> str:
    """Describe the estimated peak memory of a rank, broken down by use, and the host memory that it needs."""
    machine = plan.machine
    detail = ", ".join(f"{name} {gigabytes(size)}" for name, size in plan.costs.parts(plan.heaviest).items())
    text = f"about {gigabytes(plan.need)} GB per {'GPU' if machine.device == 'cuda' else 'process'} ({detail})"
    if machine.capacity < math.inf:
        text += f", of {gigabytes(max(machine.room, 0))} GB usable"
    return text + _host_need(plan)


def check_fit(plan: MemoryPlan, measure: Measure) -> None:
    """Log whether the run fits, with flags that would help, and raise if it cannot. A hypothetical plan only warns."""
    config, machine = plan.config, plan.machine
    # An earlier start has shown what the device holds, but this node may have less host memory free.
    proven = plan.earlier and config.auto_fits
    if machine.capacity == math.inf or (proven and plan.fits_on_host(plan.heaviest)):
        return
    planned = config.plan_gpu_memory
    card = f"{planned:g} GB" if planned else f"which {machine.capacity / GIB:.0f} GB are free"
    place = f"in --memory_limit {config.memory_limit:g}" if machine.limited else f"a GPU of {card}"
    if plan.fits:
        expected = f" From --auto_fit, expect {plan.layout}; {plan.choice}." if config.auto_fits else ""
        logger.info("The run should fit %s.%s", place, expected)
        return
    if proven or plan.need <= machine.room:
        place = f"this node's {machine.host / GB:,.0f} GB of free host memory"
    advice = _advice(plan, measure)
    if machine.limited:
        advice = f"Each rank needs about {gigabytes(plan.need + machine.taken)} GB. {advice}"
    if config.plans_for_another_machine:
        logger.warning("The run will not fit %s. %s", place, advice)
    elif plan.cannot_fit:
        raise UserError(f"The run will not fit {place}. {advice}")
    else:
        logger.warning("The run may not fit %s. %s", place, advice)


def length_advice(plan: MemoryPlan, room: float) -> str:
    """Return a sentence that suggests a --model_max_length which fits `room`, or "" if length is not the trouble."""
    length, workload = plan.most_tokens(room), plan.workload
    if not plan.config.auto_fits:
        length //= plan.config.per_device_train_batch_size
    if not _SHORTEST_USEFUL <= length < workload.longest:
        return ""
    row = workload.longest_row
    example = "An example" if row is None else f"Row {row} (from 0, across all files)"
    cut = length // 2 if plan.config.objective == "dpo" else length  # Both of a pair's examples must fit.
    return (
        f"{example} has {workload.longest:,} tokens, and the longest that would fit has about {length:,}: "
        f"--model_max_length {cut} cuts examples to that."
    )


def _host_need(plan: MemoryPlan) -> str:
    """Return the clause on the plan's host memory per node, or "" if that is under 1 GB."""
    return f", and {math.ceil(plan.host_need / GB):,} GB of host memory per node" if plan.host_need >= GB else ""


@dataclass(frozen=True)
class _Suggestion:
    """A way to run, and the flags that lead to it from the user's own."""

    plan: MemoryPlan
    flags: tuple[str, ...] = ()

    def adding(self, flags: str, sizes: ModelSizes | None = None, /, **changes: Any) -> "_Suggestion":
        """Return this suggestion with `flags` added, planned again with their `changes` to the config."""
        old = self.plan
        config = replace(old.config, **changes)
        layout = choose_layout(config, old.asked.ranks) if changes.keys() & {"deepspeed", "fsdp"} else old.asked
        plan = plan_memory(config, layout, sizes or old.sizes, old.workload, old.machine)
        return _Suggestion(plan, (*self.flags, flags))

    def on_engine(self, flags: str = "", **changes: Any) -> "_Suggestion":
        """Return this suggestion with the engine that `changes` name, or none, in place of the user's."""
        named = [name for name in ("deepspeed", "fsdp") if getattr(self.plan.config, name) and name not in changes]
        flags = " ".join([flags, *(f"and no --{name}" for name in named)]).strip()
        no_engine: dict[str, Any] = {"deepspeed": None, "fsdp": "", "fsdp_transformer_layer_cls_to_wrap": ()}
        return self.adding(flags, **no_engine | changes)

    def __str__(self) -> str:
        flags = " ".join(sorted(filter(None, self.flags), key=lambda each: each.startswith("and no")))
        return f"With {flags} it needs about {gigabytes(self.plan.least_need)} GB{_host_need(self.plan)}."


def _advice(plan: MemoryPlan, measure: Measure) -> str:
    """Return sentences that name flags with which the run would fit, preferring those that keep the loss curve."""

    def first_that_fits(suggestions: Iterator[_Suggestion]) -> _Suggestion | None:
        return next((each for each in suggestions if each.plan.fits), None)

    own = _Suggestion(plan)
    if same_training := first_that_fits(_on_device(own)):
        options = [same_training]
    else:  # Each of these has its price: a slightly different curve, speed and host memory, or another model.
        kinds = _suggest_8bit_optimizer(own), _suggest_zero3_offload(own), _suggest_lora(own, measure)
        options = list(filter(None, map(first_that_fits, kinds)))
    sentences = [*map(str, options), length_advice(plan, plan.machine.room)]
    return " ".join(sentences).strip() or "Use more memory, or a smaller model."


def _smaller_steps(way: _Suggestion) -> list[_Suggestion]:
    """Return `way`, and then `way` with ever more of bf16, activation checkpointing and gradient accumulation."""
    ways, config = [way], way.plan.config
    if config.precision == "fp32":
        ways.append(ways[-1].adding("--bf16", bf16=True))
    if config.auto_fits:  # --auto_fit already goes as far as it must.
        return ways
    if not config.checkpoints_activations:
        ways.append(ways[-1].adding("--gradient_checkpointing", gradient_checkpointing=True))
    if config.per_device_train_batch_size > 1:
        steps = config.per_device_train_batch_size * config.gradient_accumulation_steps
        flags = f"--per_device_train_batch_size 1 --gradient_accumulation_steps {steps}"
        ways.append(ways[-1].adding(flags, per_device_train_batch_size=1, gradient_accumulation_steps=steps))
    return ways


def _for_long_rows(way: _Suggestion) -> Iterator[_Suggestion]:
    """Yield `way`, and then `way` with --tiled_mlp and --activation_offloading, unless --auto_fit decides those."""
    yield way
    for name in ("tiled_mlp", "activation_offloading"):
        if not way.plan.config.auto_fits and not getattr(way.plan.config, name):
            way = way.adding(f"--{name}", **{name: True})
            yield way


def _on_device(way: _Suggestion) -> Iterator[_Suggestion]:
    """Yield ever leaner variants of `way` that keep the training state on the GPUs, ending with sharding."""
    *larger, way = _smaller_steps(way)
    yield from larger
    yield from _for_long_rows(way)
    if way.plan.asked.ranks == 1 or way.plan.config.q_lora:
        return
    if way.plan.config.lean_optimizer:  # ZeRO would run it in 32 bits.
        yield from _for_long_rows(way.on_engine("--fsdp full_shard", fsdp="full_shard"))
    else:
        yield from _for_long_rows(way.on_engine("--deepspeed zero3", deepspeed="zero3"))


def _suggest_8bit_optimizer(way: _Suggestion) -> Iterator[_Suggestion]:
    way = way.on_engine() if way.plan.config.deepspeed else way
    yield from _on_device(way.adding("--optim adamw_8bit", optim="adamw_8bit"))


def _suggest_zero3_offload(way: _Suggestion) -> Iterator[_Suggestion]:
    if not way.plan.config.q_lora:
        way = _smaller_steps(way)[-1]
        yield from _for_long_rows(way.on_engine("--deepspeed zero3_offload", deepspeed="zero3_offload"))


def _suggest_lora(way: _Suggestion, measure: Measure) -> Iterator[_Suggestion]:
    config, sizes = way.plan.config, way.plan.sizes
    if not config.lora:
        sizes = measure(replace(config, use_lora=True))
        yield from _on_device(way.adding("--use_lora", sizes, use_lora=True))
    if not config.q_lora and config.lora_bias == "none":  # Biases cannot train beside 4-bit weights.
        yield from _on_device(way.on_engine().adding("--q_lora", sizes, q_lora=True))
