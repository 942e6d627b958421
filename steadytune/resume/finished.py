"""Whether a command asks for the result that a finished run already has."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from ..checkpoint import store
from ..checkpoint.destination import OutputRecord, is_whole_export
from ..checkpoint.files import holds_model
from ..checkpoint.run_state import RunState
from ..config import Config
from ..config.data import DataFlags
from ..config.hardware import HardwareFlags
from ..config.model import LoraFlags, ModelFlags
from ..config.public import public_settings
from ..config.run import ExportFlags, RunFlags
from ..errors import RefusedData, UserError
from ..export.weights import export_dtype
from ..identity import ContinuedRun, RunIdentity, describe_size_change, identity_differences, sources_changed
from ..model.architecture import read_architecture
from ..model.build import Inputs, data_identity, identity_before_loading
from ..model.loading.tokenizer import load_tokenizer
from ..schedule import Plan, new_plan
from .candidates import check_initial_weights, names_earlier_start
from .corrected import changed_data_flags, is_from_another_version, may_be_corrected
from .kept import KeptCheckpoints

logger = logging.getLogger(__name__)

Settings = Mapping[str, Any]


def _field_names(*groups: Any) -> set[str]:
    return {spec.name for group in groups for spec in fields(group)}


# Every setting is taken to change the result, except these two kinds.
# The run's identity knows the data, the model and the adapter's shape by their content, whichever flags name them.
_IN_IDENTITY = _field_names(DataFlags, ModelFlags, LoraFlags) - {"neftune_noise_alpha", "lora_dropout", "fp8_base"}
# These decide how fast a run is, and what it writes where.
_INCIDENTAL = _field_names(HardwareFlags, RunFlags, ExportFlags) - {"bf16", "fp16", "early_stopping_patience"}

# The fields of the plan that have no flag of their name, and the flags that each follows from.
_FLAGS_OF = {
    "total_steps": ["num_train_epochs", "max_steps"],
    "warmup_steps": ["warmup_steps", "warmup_ratio"],
    "order_seed": ["data_seed", "seed"],
    "global_batch": ["per_device_train_batch_size", "gradient_accumulation_steps", "global_batch_size"],
}
_MEANING_OF = {
    "total_steps": "the number of updates",
    "warmup_steps": "the number of warm-up updates",
    "order_seed": "the seed of the data order",
    "global_batch": "the global batch",
}
_IN_PLAN = _field_names(Plan).union(*_FLAGS_OF.values())


def result_settings(config: Config) -> dict[str, Any]:
    """Return, as JSON values, the settings that decide a run's result beside its data, model and adapter."""
    left_out = _IN_IDENTITY | _INCIDENTAL
    if config.needs_evaluation:  # The evaluations then choose the weights.
        left_out -= {"eval_strategy", "eval_steps"}
    settings = {name: value for name, value in public_settings(config).items() if name not in left_out}
    return settings | {"optim": "lean" if config.lean_optimizer else "adamw_torch"}  # Each has several names.


def finished_state(config: Config, settings: Settings, ranks: int, inputs: Inputs) -> RunState | None:
    """Return the state of the run in the output folder, if it has finished and this command would add nothing to it.

    Raises if the command has no update left to make, and yet asks for another result.
    """
    out = Path(config.output_dir)
    state = _read_finished_run(config)
    if state is None:
        return None
    saved, data = state.identity, data_identity(inputs.data)
    # Under the run's own flags, other examples or tokens may be the work of today's rules, which leave it finished.
    rules_may_differ = is_from_another_version(saved.data) and not changed_data_flags(state, data, config, out)
    corrected = rules_may_differ and may_be_corrected(saved.data, data, config)
    if _names_another_start(config, state) and not (corrected and _names_last_checkpoint(config, state)):
        return None
    identity = identity_before_loading(config, inputs.architecture, inputs.tokenizer, data, ContinuedRun.of(saved))
    if corrected:
        identity = replace(identity, data=saved.data)
    if not _asks_for_same_training(config, settings, ranks, state, identity):
        return None

    other_eval_data = _has_other_eval_data(state, inputs)
    if other_eval_data and not (rules_may_differ and state.eval_fingerprint):
        raise _other_run_error(out, ["it was not evaluated on this evaluation data, which `steadytune eval` can do"])
    has_more_tokens = identity.model.vocabulary != saved.model.vocabulary
    if (has_more_tokens and not rules_may_differ) or _needs_another_export(config, state):
        return None
    if corrected or other_eval_data:
        what, size_change = "evaluation data", ""
        if corrected:
            what, size_change = "data", f" ({describe_size_change(saved.data, identity.data)})"
        logger.warning(
            f"Today the {what} of the run in {out} differs{size_change}. Either the labels were corrected since an "
            "earlier version of steadytune made the run, or the data has changed. The model there has seen only the "
            "earlier labels."
        )
    return state


def finished_despite_refusal(
    refusal: RefusedData, config: Config, reading: Config, settings: Settings, ranks: int
) -> RunState | None:
    """Return the output folder's finished run, if an earlier version made it from the data that is refused today.

    `reading` has the flags under which to read the model's configuration and the tokenizer.
    """
    out = Path(config.output_dir)
    state = _read_finished_run(config) if config.output_dir and not config.dump_labels else None
    if state is None or not is_from_another_version(state.identity.data) or _names_another_start(config, state):
        return None
    saved = state.identity
    if sources_changed(saved.data, refusal.training_sources) or changed_data_flags(state, None, config, out):
        return None
    architecture, tokenizer = read_architecture(reading), load_tokenizer(reading)
    identity = identity_before_loading(config, architecture, tokenizer, saved.data, ContinuedRun.of(saved))
    if not _asks_for_same_training(config, settings, ranks, state, identity) or _needs_another_export(config, state):
        return None
    logger.warning("A new run would be refused: %s", refusal)
    return state


def _read_finished_run(config: Config) -> RunState | None:
    """Return the state in the output folder, if its run has finished and a model or a checkpoint is left."""
    out = Path(config.output_dir)
    state = RunState.read(out)
    return state if state and state.finished and (holds_model(out) or store.checkpoints(out)) else None


def _names_another_start(config: Config, finished: RunState) -> bool:
    """Return whether --resume_from_checkpoint names a checkpoint from which the run has not resumed before."""
    return bool(config.resume_from_checkpoint) and not names_earlier_start(config, finished)


def _names_last_checkpoint(config: Config, finished: RunState) -> bool:
    """Return whether --resume_from_checkpoint names the output folder, or its last step's checkpoint."""
    out = Path(config.output_dir).resolve()
    return Path(config.resume_from_checkpoint or "").resolve() in (out, (out / f"checkpoint-{finished.step}").resolve())


def _asks_for_same_training(
    config: Config, settings: Settings, ranks: int, finished: RunState, identity: RunIdentity
) -> bool:
    """Return whether the command, whose run has `identity`, asks for the updates that the `finished` run has made.

    False leaves the command to a resume. Raises if it has no update left to make, and yet has other settings.
    """
    out, examples = Path(config.output_dir), finished.plan.examples
    if changes := identity_differences(finished.identity, identity):
        if store.checkpoints(out):
            return False  # Resuming them names the differences, and how to start from their weights.
        raise _other_run_error(out, changes)
    plan = new_plan(config, examples, ranks, finished.plan.fixed_on_resume())
    if plan.total_steps > finished.step and not finished.out_of_patience(config.early_stopping_patience):
        return False
    check_initial_weights(config, finished, out)
    changes = _changed_settings(finished, settings, plan, new_plan(config, examples, ranks, {}))
    if finished.exported_step not in (None, finished.step) and not config.load_best_model_at_end:
        changes.append("--load_best_model_at_end was True, and is False")
    if changes:
        raise _other_run_error(out, changes)
    return True


def _has_other_eval_data(finished: RunState, inputs: Inputs) -> bool:
    """Return whether the command has evaluation data on which the run is known not to have been evaluated."""
    is_unknown = finished.eval_fingerprint is None and finished.evaluations()
    return inputs.data.eval is not None and not is_unknown and inputs.data.eval.fingerprint != finished.eval_fingerprint


def _other_run_error(out: Path, changes: list[str]) -> UserError:
    return UserError(
        f"{out} holds a finished run, and this command asks for another: {'; '.join(changes)}. Give another "
        "--output_dir, or the settings that the run had."
    )


def _needs_another_export(config: Config, finished: RunState) -> bool:
    """Return whether the export is missing or damaged, or the command asks for another form or better weights."""
    out = Path(config.output_dir)
    if not is_whole_export(out) or export_dtype(config.export_dtype) != export_dtype(finished.export_dtype):
        return True
    if config.merge_lora and not (finished.merged and is_whole_export(out / "merged")):
        return True
    if config.lora and OutputRecord.read(out / "base") and not is_whole_export(out / "base"):
        return True
    if not config.load_best_model_at_end:
        return False
    exportable = finished.evaluations()
    if config.allow_lost_best:
        exportable = KeptCheckpoints.find(out, finished, inherited=True).best_first(finished)
    exported = [each for each in finished.evaluations() if each.step == (finished.exported_step or finished.step)]
    return bool(exportable) and (not exported or min(exportable) < min(exported))


def _changed_settings(finished: RunState, settings: Settings, resumed_plan: Plan, fresh_plan: Plan) -> list[str]:
    """Return a phrase for each of a command's `settings` that asks for another result than the `finished` run's.

    The command has `resumed_plan` if it resumes that run, and `fresh_plan` if it begins anew. Flags that lead to the
    same plan are no change, such as half the batch with twice the accumulation.
    """
    before = finished.settings
    changed = [name for name in before if settings.get(name, before[name]) != before[name]]
    phrases = [f"--{name} was {before[name]}, and is {settings[name]}" for name in changed if name not in _IN_PLAN]

    # A resumed run keeps these whatever its flags say, and the batch also follows the number of ranks. So they can
    # differ under the very command that finished the run, and then count only if their flags have changed.
    asked = {}
    for name in ("global_batch", "seed", "order_seed"):
        is_from_flags = name != "global_batch" and not finished.resumes
        if is_from_flags or any(flag in changed for flag in _FLAGS_OF.get(name, [name])):
            asked[name] = getattr(fresh_plan, name)
    return phrases + plan_differences(finished.plan, replace(resumed_plan, **asked))


def plan_differences(old: Plan, new: Plan) -> list[str]:
    """Return a phrase for each field in which two plans differ, with the flags that decide it."""
    phrases = []
    for name, value in asdict(old).items():
        if value != getattr(new, name):
            label = f"{_MEANING_OF[name]} (--{', --'.join(_FLAGS_OF[name])})" if name in _FLAGS_OF else f"--{name}"
            phrases.append(f"{label} was {value}, and is {getattr(new, name)}")
    return phrases
