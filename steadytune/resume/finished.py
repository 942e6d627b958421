"""Whether a command asks for the result that a finished run already has."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from ..checkpoint import store
from ..checkpoint.destination import OutputRecord, is_whole_export
from ..checkpoint.model_files import holds_model
from ..checkpoint.run_state import RunState
from ..config import Config
from ..config.data import DataFlags
from ..config.hardware import HardwareFlags
from ..config.model import LoraFlags, ModelFlags
from ..config.public import public_settings
from ..config.run import ExportFlags, RunFlags
from ..data.data_identity import data_identity, describe_difference, sources_changed
from ..errors import RefusedData, UserError
from ..export.rounding import export_dtype
from ..identity import Continued, RunIdentity
from ..model.architecture import read_architecture
from ..model.build import Inputs, outline_identity
from ..model.loading.tokenizer import load_tokenizer
from ..model.model_identity import differences
from ..schedule import Plan, new_plan
from .candidates import check_initial_weights, names_own_start
from .corrected import changed_data_flags, is_from_another_version, may_be_corrected
from .kept import KeptCheckpoints

logger = logging.getLogger(__name__)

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


def finished_state(config: Config, settings: Settings, ranks: int, inputs: Inputs) -> RunState | None:
    """The state of the run in the output folder, if it has finished and this command would add nothing to it.

    Raises if the command has no update left to make, and yet asks for another result.
    """
    out = Path(config.output_dir)
    state = _finished_run(config)
    if state is None:
        return None
    data = data_identity(inputs.data)
    # Under the run's own flags, other examples or tokens may be the work of today's rules, which leave it finished.
    excused = is_from_another_version(state) and not changed_data_flags(state, data, config, out)
    corrected = excused and may_be_corrected(state, data, config)
    if _names_another_start(config, state) and not (corrected and _names_last_checkpoint(config, state)):
        return None
    known_as = state.identity.data if corrected else data
    identity = outline_identity(config, inputs.architecture, inputs.tokenizer, known_as, Continued.of(state.identity))
    if not _asks_for_same_training(config, settings, ranks, state, identity):
        return None

    held_out = inputs.data.eval
    was_recorded = state.eval_fingerprint is not None or not state.evaluations()
    other_evaluation = held_out is not None and was_recorded and held_out.fingerprint != state.eval_fingerprint
    if other_evaluation and not (excused and state.eval_fingerprint):
        raise _another_result(out, ["it was not evaluated on this evaluation data, which `steadytune eval` can do"])
    has_more_tokens = identity.model.vocabulary != state.identity.model.vocabulary
    if (has_more_tokens and not excused) or _needs_another_export(config, state):
        return None
    if corrected:
        _warn_of_other_data("data", f"differs ({describe_difference(state.identity.data, data)})", out)
    elif other_evaluation:
        _warn_of_other_data("evaluation data", "differs", out)
    return state


def finished_despite(
    refusal: RefusedData, config: Config, reading: Config, settings: Settings, ranks: int
) -> RunState | None:
    """As `finished_state`, where today's rules refuse the data. An earlier version may have trained on it to the end.

    `reading` has the flags under which to read the model's configuration and the tokenizer.
    """
    out = Path(config.output_dir)
    state = _finished_run(config) if config.output_dir and not config.dump_labels else None
    if state is None or not is_from_another_version(state) or _names_another_start(config, state):
        return None
    if sources_changed(state.identity.data, refusal.training_sources) or changed_data_flags(state, None, config, out):
        return None
    architecture, tokenizer = read_architecture(reading), load_tokenizer(reading)
    identity = outline_identity(config, architecture, tokenizer, state.identity.data, Continued.of(state.identity))
    if not _asks_for_same_training(config, settings, ranks, state, identity) or _needs_another_export(config, state):
        return None
    logger.warning("A new run would be refused: %s", refusal)
    return state


def _finished_run(config: Config) -> RunState | None:
    """The state in the output folder, if its run has finished and more than its log is left."""
    out = Path(config.output_dir)
    state = RunState.read(out)
    return state if state and state.finished and (holds_model(out) or store.checkpoints(out)) else None


def _names_another_start(config: Config, finished: RunState) -> bool:
    return bool(config.resume_from_checkpoint) and not names_own_start(config, finished)


def _names_last_checkpoint(config: Config, finished: RunState) -> bool:
    out = Path(config.output_dir).resolve()
    return Path(config.resume_from_checkpoint or "").resolve() in (out, (out / f"checkpoint-{finished.step}").resolve())


def _asks_for_same_training(
    config: Config, settings: Settings, ranks: int, finished: RunState, identity: RunIdentity
) -> bool:
    """Whether the command, whose run has `identity`, asks for the updates that the `finished` run has made.

    False leaves the command to a resume. Raises if it has no update left to make, and yet has other settings.
    """
    out, examples = Path(config.output_dir), finished.plan.examples
    if found := differences(finished.identity, identity):
        if store.checkpoints(out):
            return False  # Resuming them names the differences, and how to start from their weights.
        raise _another_result(out, found)
    plan = new_plan(config, examples, ranks, finished.plan.fixed_on_resume())
    if plan.total_steps > finished.step and not finished.out_of_patience(config.early_stopping_patience):
        return False
    check_initial_weights(config, finished, out)
    found = changed_settings(finished, settings, plan, new_plan(config, examples, ranks, {}))
    if finished.exported_step not in (None, finished.step) and not config.load_best_model_at_end:
        found.append("--load_best_model_at_end was True, and is False")
    if found:
        raise _another_result(out, found)
    return True


def _warn_of_other_data(what: str, how: str, out: Path) -> None:
    logger.warning(
        "Today the %s of the run in %s %s. Either the labels were corrected since an earlier version of steadytune "
        "made the run, or the data has changed. The model there has seen only the earlier labels.",
        *(what, out, how),
    )


def _another_result(out: Path, found: list[str]) -> UserError:
    return UserError(
        f"{out} holds a finished run, and this command asks for another: {'; '.join(found)}. Give another "
        "--output_dir, or the settings that the run had."
    )


def _needs_another_export(config: Config, finished: RunState) -> bool:
    """Whether the command asks for an export that the finished run lacks, and that its checkpoint must give."""
    out = Path(config.output_dir)
    if not is_whole_export(out) or export_dtype(config.export_dtype) != export_dtype(finished.export_dtype):
        return True
    if config.merge_lora and not (finished.merged and is_whole_export(out / "merged")):
        return True
    if config.lora and OutputRecord.read(out / "base") and not is_whole_export(out / "base"):
        return True
    return config.load_best_model_at_end and _has_a_better_evaluation(config, finished)


def _has_a_better_evaluation(config: Config, state: RunState) -> bool:
    available = sorted(state.evaluations())
    if config.allow_lost_best:
        available = KeptCheckpoints.find(Path(config.output_dir), state, inherited=True).best_first(state)
    exported = [each for each in state.evaluations() if each.step == (state.exported_step or state.step)]
    return bool(available) and (not exported or available[0] < min(exported))


def changed_settings(finished: RunState, settings: Settings, plan: Plan, fresh_plan: Plan) -> list[str]:
    """Describe each way in which a command's `settings` ask for another result than that of the `finished` run.

    `plan` is the command's plan if it resumes that run, and `fresh_plan` if it begins anew. Flags that lead to the
    same plan are no change, such as half the batch with twice the accumulation.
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
            asked[name] = getattr(fresh_plan, name)
    found += [f"{_label(name)} was {old[name]}, and is {asked[name]}" for name in old if old[name] != asked[name]]
    return found


def _label(plan_field: str) -> str:
    if plan_field not in _DERIVED:
        return f"--{plan_field}"
    meaning, flags = _DERIVED[plan_field]
    return f"{meaning} (--{', --'.join(flags)})"
