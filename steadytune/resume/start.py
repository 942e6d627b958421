"""Where a run starts. Nothing here writes, so the real run, the dry run and a finished rerun get the same answer."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from ..checkpoint import files, store
from ..checkpoint.destination import OutputRecord
from ..checkpoint.foreign.reader import ForeignCheckpoint, open_foreign
from ..checkpoint.format import SavedState, read_manifest, shape_mismatches
from ..checkpoint.run_state import RunState
from ..config import Config
from ..data.batching.pairs import References
from ..distributed.world import World
from ..engines.layout import Layout
from ..engines.zero import config as zero_config
from ..errors import UserError
from ..file_names import REFERENCE
from ..identity import ContinuedRun, RunIdentity, adapter_differences, identity_differences, weights_differ
from ..model.build import Inputs, data_identity, identity_before_loading, trainable_meta_model
from ..model.new_tokens import untrained_in_checkpoint, without_spare_rows
from ..schedule import Plan, new_plan, refuse_ignored_arguments
from ..state import KINDS, Counters, Kind, StateReader
from . import candidates, output_folder
from .candidates import absolute
from .corrected import is_from_another_version, may_be_corrected, with_corrected_labels
from .finished import Settings, finished_state, plan_differences
from .given_adapter import check_given_adapter
from .kept import KeptCheckpoints, best_checkpoint

logger = logging.getLogger(__name__)

_REWARM_STEPS = 10


@dataclass(frozen=True)
class Start:
    state: RunState  # As the run begins, under this command's plan.
    finished: bool = False  # The output folder already holds all that this command would make.
    checkpoint: Path | None = None  # The one that is resumed.
    continued: ContinuedRun | None = None  # The run whose weights are taken up.
    saved_identity: RunIdentity | None = None  # The saved identity, if this very run has begun before.
    reader: StateReader | None = None
    kinds: tuple[Kind, ...] = KINDS  # What to load from `reader`.
    counters: Counters = field(default_factory=lambda: Counters(adam_step=0))
    hardware: dict[str, Any] = field(default_factory=dict)  # The checkpoint's record.
    before: dict[str, Any] = field(default_factory=dict)  # The checkpoint's settings, to tell of changes.
    damaged: dict[Path, str] = field(default_factory=dict)  # Newer checkpoints that were skipped, and why.
    references: References = field(default_factory=dict)  # The checkpoint's, under DPO.
    record: OutputRecord | None = None  # What the run may replace in the output folder.
    kept: KeptCheckpoints = field(default_factory=KeptCheckpoints)

    @property
    def corrected(self) -> bool:
        """Return whether the examples differ from the checkpoint's, and the run goes on with today's labels."""
        return bool(self.continued and self.continued.corrected)


def decide_start(config: Config, settings: Settings, layout: Layout, inputs: Inputs, world: World) -> Start:
    """Decide whether the run has finished, resumes a checkpoint or begins anew. No file is changed.

    Raises for all that can be refused without the model's weights, which `confirm_start` checks. `settings` are the
    command's `result_settings`.
    """
    if config.output_dir:
        world.on_rank_zero(lambda: output_folder.check_inputs_are_safe(config, inputs.architecture))
        if state := world.on_rank_zero(lambda: finished_state(config, settings, layout.ranks, inputs)):
            return Start(state, finished=True, continued=ContinuedRun.of(state.identity), saved_identity=state.identity)

    checkpoint, damaged = candidates.choose_checkpoint(config, world)
    weights = None
    if checkpoint is None and config.init_from_checkpoint:
        weights = world.on_rank_zero(partial(store.locate, Path(config.init_from_checkpoint)))
        if store.is_ours(weights) and (problem := store.find_damage(weights, world)):
            raise UserError(f"{weights} is damaged: {problem}.", on_every_rank=True)
    with world.fail_together():
        if checkpoint is None:
            start = _start_new_run(config, layout, inputs, weights)
        elif store.is_ours(checkpoint):
            start = _resume_own(config, layout, inputs, checkpoint)
        else:
            start = _import_foreign(config, layout, inputs, checkpoint)
        _check_plan(start)
    _update_evaluation_data(start, config, inputs)
    if not config.output_dir:
        return start
    return _with_output_folder(replace(start, damaged=damaged), config, settings, inputs, world)


def _check_plan(start: Start) -> None:
    """Raise if the checkpoint is past the plan's last step, or if a new schedule has arguments that it would ignore."""
    step, plan = start.state.step, start.state.plan
    if step > plan.total_steps:
        raise UserError(
            f"{start.checkpoint} is at step {step}, past the {plan.total_steps} that the flags ask for. Give "
            f"--max_steps {step} to export it as it is, or name an earlier checkpoint with --resume_from_checkpoint."
        )
    if any(start.before.get(name) != getattr(plan, name) for name in ("lr_scheduler_type", "lr_scheduler_kwargs")):
        refuse_ignored_arguments(plan)


def _update_evaluation_data(start: Start, config: Config, inputs: Inputs) -> None:
    """Record this command's evaluation data in the run's state, unless it only exports another version's run."""
    state, saved = start.state, start.saved_identity
    has_ended = state.step >= state.plan.total_steps or state.out_of_patience(config.early_stopping_patience)
    if has_ended and state.evaluated and saved and is_from_another_version(saved.data):
        # Its evaluations still choose the best weights, and its record still says which version labelled the data.
        state.identity = replace(state.identity, data=saved.data)
    elif inputs.data.eval is not None and state.set_eval_data(inputs.data.eval.fingerprint):
        logger.warning("The evaluation data has changed, so earlier evaluations no longer count toward the best.")


def _with_output_folder(start: Start, config: Config, settings: Settings, inputs: Inputs, world: World) -> Start:
    """Return `start` with the run's id, the output folder's record and the checkpoints that the run still has."""
    out, state, checkpoint = Path(config.output_dir), start.state, start.checkpoint
    # The folder knows a run by the data that it has trained on so far.
    so_far = replace(state, identity=start.saved_identity) if start.saved_identity and start.corrected else state
    record = world.on_rank_zero(lambda: output_folder.decide_record(config, inputs.architecture, so_far, checkpoint))
    if start.corrected:
        record.accepted_data = state.identity.data.fingerprint
    state.run_id = record.run_id
    if state.step < state.plan.total_steps:
        state.settings = dict(settings)
    kept = world.on_rank_zero(lambda: KeptCheckpoints.find(out, state, record.inherited, checkpoint))
    if config.load_best_model_at_end:
        best_checkpoint(config, state, kept, world)  # Raises now, and not after training, if it is lost.
    return replace(start, record=record, kept=kept)


def _run_identity(config: Config, inputs: Inputs, continued: ContinuedRun | None) -> RunIdentity:
    """Return the identity of this command's data, model and adapter, without the hashes of the weights."""
    return identity_before_loading(config, inputs.architecture, inputs.tokenizer, data_identity(inputs.data), continued)


def _start_new_run(config: Config, layout: Layout, inputs: Inputs, weights: Path | None) -> Start:
    """Return the start of a new run at step 0, from the base or from the checkpoint `weights`."""
    plan = new_plan(config, inputs.data.train.item_count, layout.ranks, {})
    zero_config.check_totals(layout.zero_settings, config, layout.ranks, plan.total_steps)
    origin = absolute(config.init_from_checkpoint) or ""
    if weights is None:
        return Start(RunState(plan, _run_identity(config, inputs, None), initial_weights=origin))

    manifest = read_manifest(weights) if store.is_ours(weights) else None
    continued = ContinuedRun.of(manifest.identity) if manifest else _continued_foreign_run(weights)
    identity = _run_identity(config, inputs, continued)
    model = trainable_meta_model(config, inputs.architecture, inputs.tokenizer, continued)
    if manifest:
        reader: StateReader = SavedState(weights, manifest)
        problems = adapter_differences(manifest.identity.adapter, identity.adapter) or shape_mismatches(reader, model)
        if problems:
            raise UserError(f"The weights in {weights} do not fit this run: {'; '.join(problems[:3])}.")
    else:
        reader = open_foreign(weights, model)
    reader = without_spare_rows(reader, weights, config, model, inputs.tokenizer)
    if not config.lora and (untrained := untrained_in_checkpoint(inputs.data.template_token_ids, reader, model)):
        raise UserError(
            f"The embeddings of {', '.join(inputs.tokenizer.convert_ids_to_tokens(untrained))} look untrained in "
            f"{weights}, so the model would not learn to stop. Export those weights, and give the export as "
            "--model_name_or_path in place of --init_from_checkpoint: a model's rows get new values."
        )
    logger.info("Starting a new run from the weights in %s.", weights)
    state = RunState(plan, identity, initial_weights=origin)
    return Start(state, continued=continued, reader=reader, kinds=("weight",))


def _resume_own(config: Config, layout: Layout, inputs: Inputs, checkpoint: Path) -> Start:
    """Return the start that resumes a steadytune checkpoint. Raise if this command is not that checkpoint's run."""
    manifest, saved = read_manifest(checkpoint), RunState.read(checkpoint)
    if saved is None:
        raise UserError(f"Cannot resume from {checkpoint}: its trainer_state.json is not one that steadytune wrote.")
    continued = ContinuedRun.of(saved.identity)
    identity = _run_identity(config, inputs, continued)
    corrected = may_be_corrected(saved.identity.data, identity.data, config)
    expected = replace(saved.identity, data=identity.data) if corrected else saved.identity
    _refuse_differences(checkpoint, expected, identity)
    candidates.check_initial_weights(config, saved, checkpoint)
    references = _saved_references(checkpoint, inputs) if config.objective == "dpo" else {}
    if later := RunState.read(checkpoint.parent):
        saved.take_evaluations_from(later)
    reader: StateReader = SavedState(checkpoint, manifest)
    if corrected:
        state = with_corrected_labels(saved, identity.data, config, layout.ranks, checkpoint)
        continued = replace(continued, corrected=True)
        model = trainable_meta_model(config, inputs.architecture, inputs.tokenizer, continued)
        reader = without_spare_rows(reader, checkpoint, config, model, inputs.tokenizer)
    else:
        plan = new_plan(config, identity.data.examples, layout.ranks, saved.plan.fixed_on_resume())
        state = replace(saved, plan=plan)
    if state.plan.beta != saved.plan.beta and saved.evaluations():
        logger.warning("--beta scales the loss, so earlier evaluations no longer count toward the best.")
        state.comparable_from = len(state.log_history)
    state = replace(state, identity=identity, named_start=absolute(config.resume_from_checkpoint) or saved.named_start)
    only_exports = saved.step == saved.plan.total_steps == state.plan.total_steps
    if only_exports and (changes := plan_differences(saved.plan, state.plan)):
        raise UserError(
            f"{checkpoint} is of its run's last step, and this command asks for another run: {'; '.join(changes)}. "
            "Give the settings that the run had, or start anew in another --output_dir."
        )
    if config.init_from_checkpoint and saved.initial_weights:
        state.initial_weights = absolute(config.init_from_checkpoint)
    return Start(
        state,
        checkpoint=checkpoint,
        continued=continued,
        saved_identity=saved.identity,
        reader=reader,
        counters=Counters(manifest.adam_step, manifest.loss_scale),
        hardware=manifest.hardware,
        references=references,
        before=manifest.hardware | manifest.plan | {"vocabulary": saved.identity.model.vocabulary},
    )


def _saved_references(checkpoint: Path, inputs: Inputs) -> References:
    """Return the reference's log-probabilities from a checkpoint. Raise unless they cover this command's pairs."""
    references = load_file(checkpoint / REFERENCE) if (checkpoint / REFERENCE).is_file() else {}
    if inputs.data.train.fingerprint not in references:
        raise _no_reference_error(checkpoint, "training data.")
    if inputs.data.eval is not None and inputs.data.eval.fingerprint not in references:
        raise _no_reference_error(checkpoint, "evaluation data. Give the evaluation data that it had, or none.")
    # safetensors maps the file, and the run may delete this checkpoint.
    return {fingerprint: values.clone() for fingerprint, values in references.items()}


def _no_reference_error(checkpoint: Path, data: str) -> UserError:
    return UserError(
        f"Cannot resume DPO from {checkpoint}: it lacks the reference's log-probabilities of this {data} To start a "
        f"new run from its weights, give --init_from_checkpoint {checkpoint} and a new --output_dir."
    )


def _import_foreign(config: Config, layout: Layout, inputs: Inputs, checkpoint: Path) -> Start:
    """Return the start that resumes another trainer's checkpoint. An inexact one needs --resume_from_checkpoint."""
    if config.init_from_checkpoint:
        raise candidates.init_flag_error(config, checkpoint, "is another trainer's checkpoint")
    if config.objective == "dpo":
        raise _no_reference_error(checkpoint, "training data.")
    continued = _continued_foreign_run(checkpoint)
    foreign = open_foreign(checkpoint, trainable_meta_model(config, inputs.architecture, inputs.tokenizer, continued))
    fixed = {"global_batch": foreign.global_batch} if foreign.global_batch else {}
    if foreign.moments_lost:
        fixed |= {"rewarm_from": foreign.step, "rewarm_steps": _REWARM_STEPS}
    plan = new_plan(config, len(inputs.data.train), layout.ranks, fixed)
    drawbacks = " ".join(_import_drawbacks(foreign, plan))
    if drawbacks and not config.resume_from_checkpoint:
        raise UserError(
            f"{checkpoint} is another trainer's checkpoint, and cannot be resumed exactly. {drawbacks} To accept that, "
            f"give --resume_from_checkpoint {checkpoint}; to start over, give a new --output_dir."
        )
    logger.info("Importing %s, of another trainer. From here on the data order is steadytune's.", checkpoint)
    if drawbacks:
        logger.warning(drawbacks)
    state = RunState(
        plan=plan,
        identity=_run_identity(config, inputs, continued),
        step=foreign.step,
        log_history=list(foreign.log_history),
        comparable_from=len(foreign.log_history),  # Another trainer weighs the tokens of an evaluation in its own way.
        named_start=absolute(config.resume_from_checkpoint),
        initial_weights="",
    )
    return Start(
        state,
        checkpoint=checkpoint,
        continued=continued,
        reader=foreign,
        kinds=("weight",) if foreign.moments_lost else KINDS,
        counters=Counters(foreign.adam_step, {"scale": foreign.loss_scale} if foreign.loss_scale else None),
        before={"total_steps": foreign.total_steps} if foreign.total_steps else {},
    )


def _import_drawbacks(foreign: ForeignCheckpoint, plan: Plan) -> list[str]:
    """Return a sentence for each way in which the import of `foreign` is not an exact resume."""
    if foreign.step >= plan.total_steps:  # Nothing is left to train.
        return []
    drawbacks = []
    epochs, steps_into_epoch = divmod(foreign.step, plan.steps_per_epoch)
    # Trainers differ in how many updates make an epoch, so both counts must show that one has just ended.
    if plan.steps_per_epoch > 1 and (steps_into_epoch or foreign.epoch not in (None, epochs)):
        drawbacks.append("The data order changes within an epoch, so some examples come twice and others not at all.")
    if foreign.moments_lost:
        drawbacks.append(f"{foreign.moments_lost} A new optimizer warms up for {_REWARM_STEPS} updates.")
    return drawbacks


def _continued_foreign_run(checkpoint: Path) -> ContinuedRun:
    """Return what a run inherits from another trainer's checkpoint: only the settings in its config.json."""
    return ContinuedRun(files.read_json(checkpoint / "config.json"), by_another_trainer=True)


def confirm_start(start: Start, config: Config, identity: RunIdentity) -> None:
    """Raise if the loaded model, which has `identity`, is not the one that the checkpoint or given adapter is for."""
    if start.saved_identity:
        folder = start.checkpoint or Path(config.output_dir)
        _refuse_differences(folder, replace(start.saved_identity, data=identity.data), identity)  # The data is decided.
    else:
        check_given_adapter(config, identity.model)


def _refuse_differences(folder: Path, saved: RunIdentity, current: RunIdentity) -> None:
    """Raise if the data, model or adapter differs from that of the run that was saved in `folder`."""
    changes = identity_differences(saved, current)
    if changes and saved.adapter and weights_differ(saved.model, current.model):
        raise UserError(
            f"The adapter in {folder} was trained on another base: {'; '.join(changes)}. Give a copy of the model that "
            "the run began from as --model_name_or_path; to train an adapter on this one, give a new --output_dir."
        )
    if changes:
        raise UserError(
            f"Cannot resume from {folder}: {'; '.join(changes)}. To start a new run from its weights, give "
            f"--init_from_checkpoint {folder} and a new --output_dir; to start over, just a new --output_dir."
        )


def log_start(start: Start, config: Config) -> None:
    """Log the damaged checkpoints that are skipped, and that the run has finished or where it resumes."""
    state, plan = start.state, start.state.plan
    for folder, problem in start.damaged.items():
        logger.warning("%s is damaged: %s. It is skipped.", folder, problem)
    if start.finished:
        limit = "--num_train_epochs or --max_steps"
        if state.out_of_patience(config.early_stopping_patience):
            limit = "--early_stopping_patience, which ended it"
        logger.info(
            f"The run in {config.output_dir} already finished, at step {state.step}, and is left as it is. To extend "
            f"it, raise {limit}; to train anew, give another --output_dir."
        )
    elif start.checkpoint:
        wording = "%s would be resumed at step %d of %d." if config.dry_run else "Resuming from %s at step %d of %d."
        logger.info(wording, start.checkpoint, state.step, plan.total_steps)
        log_changes(start, asdict(plan) | {"vocabulary": state.identity.model.vocabulary})
        if (config.seed, config.order_seed) != (plan.seed, plan.order_seed):
            logger.warning("The checkpoint's seed, %d, stays in force, so that no example is skipped.", plan.order_seed)


def log_changes(start: Start, settings: Mapping[str, Any]) -> None:
    """Log each of `settings` whose value differs from the checkpoint's."""
    for name, value in settings.items():
        if name != "auto_fit" and start.before.get(name, value) != value:  # Fitting tells of its own changes.
            logger.info("  Changed: %s, from %s to %s.", name.replace("_", " "), start.before[name], value)
