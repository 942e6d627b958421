"""Whether a command asks for the result that a finished run already has."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

from ..checkpoint.run_state import RunState
from ..config import Config
from ..config.data import DataFlags
from ..config.export import ExportFlags
from ..config.hardware import HardwareFlags
from ..config.lora import LoraFlags
from ..config.model import ModelFlags
from ..config.run import RunFlags
from ..config.secrets import public_settings
from ..schedule import Plan

Settings = Mapping[str, Any]


def _names(*groups: Any) -> set[str]:
    return {spec.name for group in groups for spec in fields(group)}


# Every setting is taken to change the result, except these two kinds.
# The run's identity knows the data, the model and the adapter's shape by their content, whichever flags name them.
_IN_IDENTITY = _names(DataFlags, ModelFlags, LoraFlags) - {"neftune_noise_alpha", "lora_dropout", "fp8_base"}
# These decide how fast a run is, and what it writes where.
_INCIDENTAL = _names(HardwareFlags, RunFlags, ExportFlags) - {"bf16", "fp16", "early_stopping_patience"}

# The fields of the plan that have no flag of their name: what to call each, and the flags that it follows from.
_DERIVED = {
    "total_steps": ("the number of updates", ("num_train_epochs", "max_steps")),
    "warmup_steps": ("the number of warm-up updates", ("warmup_steps", "warmup_ratio")),
    "order_seed": ("the seed of the data order", ("data_seed", "seed")),
    "global_batch": (
        "the global batch",
        ("per_device_train_batch_size", "gradient_accumulation_steps", "global_batch_size"),
    ),
}
_IN_PLAN = _names(Plan) | {flag for _, flags in _DERIVED.values() for flag in flags}


def result_settings(config: Config) -> dict[str, Any]:
    """The settings that decide a run's result beside its identity, as JSON values."""
    left_out = _IN_IDENTITY | _INCIDENTAL
    if config.needs_evaluation:  # The evaluations then choose the weights.
        left_out -= {"eval_strategy", "eval_steps"}
    settings = {name: value for name, value in public_settings(config).items() if name not in left_out}
    return settings | {"optim": "lean" if config.lean_optimizer else "adamw_torch"}  # Each has several names.


def changed_settings(finished: RunState, settings: Settings, plan: Plan, new_plan: Plan) -> list[str]:
    """Describe each way in which a command's `settings` ask for another result than that of the `finished` run.

    `plan` is the command's plan if it resumes that run, and `new_plan` if it begins anew. Flags that lead to the same
    plan are no change, such as half the batch with twice the accumulation.
    """
    before = finished.settings  # Empty where an earlier release has recorded only the plan.
    changed = [name for name in before if settings.get(name, before[name]) != before[name]]
    found = [f"--{name} was {before[name]}, and is {settings[name]}" for name in changed if name not in _IN_PLAN]

    old, asked = asdict(finished.plan), asdict(plan)
    # A resumed run keeps these whatever its flags say, and the batch also follows the number of ranks. So they can
    # differ under the very command that finished the run, and then count only if their flags have changed.
    for name in ("global_batch", "seed", "order_seed"):
        flags = _DERIVED[name][1] if name in _DERIVED else (name,)
        is_from_flags = name != "global_batch" and not finished.resumes
        if is_from_flags or any(flag in changed for flag in flags):
            asked[name] = getattr(new_plan, name)
    found += [f"{_label(name)} was {old[name]}, and is {asked[name]}" for name in old if old[name] != asked[name]]
    return found


def _label(plan_field: str) -> str:
    if plan_field not in _DERIVED:
        return f"--{plan_field}"
    meaning, flags = _DERIVED[plan_field]
    return f"{meaning} (--{', --'.join(flags)})"
