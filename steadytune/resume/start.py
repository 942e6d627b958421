"""Decides where a run starts. It only reads, so the real run, the dry run and a finished rerun all ask it."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ..checkpoint import files, store
from ..checkpoint.destination import OutputRecord
from ..checkpoint.foreign.reader import Foreign, open_foreign
from ..checkpoint.manifest import read_manifest
from ..checkpoint.run_state import RunState
from ..checkpoint.slices import SavedState
from ..config import Config
from ..data.data_identity import data_identity
from ..distributed.world import World
from ..engines.layout import Layout
from ..engines.zero import config as zero_config
from ..errors import UserError
from ..identity import Continued, RunIdentity
from ..model.build import Inputs, outline_identity, outline_model
from ..model.loading.vocabulary import untrained_in_checkpoint, without_spare_rows
from ..model.model_identity import adapter_differences, differences, misfits, weights_differ
from ..schedule import Plan, new_plan, refuse_ignored_arguments
from ..state import KINDS, Counters, Kind, StateReader
from . import candidates, output_folder
from .candidates import absolute
from .corrected import is_from_another_version, may_be_corrected, with_corrected_labels
from .finished import Settings, changed_settings, finished_state
from .given_adapter import check_given_adapter
from .kept import KeptCheckpoints, best_checkpoint

logger = logging.getLogger(__name__)

_REWARM_STEPS = 10


@dataclass(frozen=True)
class Start:
    state: RunState  # As the run begins, under this command's plan.
    finished: bool = False  # The output folder already holds all that this command would make.
    checkpoint: Path | None = None  # The one that is resumed.
    continued: Continued | None = None  # The run whose weights are taken up.
    must_match: RunIdentity | None = None  # As it was saved, where this very run has begun before.
    saved: RunState | None = None  # As one of our own checkpoints has it.
    reader: StateReader | None = None
    kinds: tuple[Kind, ...] = KINDS  # What to load from `reader`.
    counters: Counters = field(default_factory=lambda: Counters(adam_step=0))
    hardware: dict[str, Any] = field(default_factory=dict)  # The checkpoint's record.
    before: dict[str, Any] = field(default_factory=dict)  # The checkpoint's settings, to tell of changes.
    damaged: dict[Path, str] = field(default_factory=dict)  # Newer checkpoints that were skipped, and why.
    record: OutputRecord | None = None  # What the run may replace in the output folder.
    kept: KeptCheckpoints = field(default_factory=KeptCheckpoints)

    @property
    def corrected(self) -> bool:
        """Whether the examples differ from the checkpoint's, and the run goes on with today's."""
        return bool(self.continued and self.continued.corrected)


def decide_start(config: Config, settings: Settings, layout: Layout, inputs: Inputs, world: World) -> Start:
    """Raises for all that can be refused without the model's weights. `confirm_start` checks those.

    `settings` are the command's `result_settings`.
    """
    if config.output_dir:
        world.on_rank_zero(lambda: output_folder.check_inputs_are_safe(config, inputs.architecture))
        if finished := world.on_rank_zero(lambda: finished_state(config, settings, layout.ranks, inputs)):
            return Start(
                finished, finished=True, continued=Continued.of(finished.identity), must_match=finished.identity
            )

    checkpoint, damaged = candidates.choose(config, world)
    weights = None
    if checkpoint is None and config.init_from_checkpoint:
        weights = candidates.verified(Path(config.init_from_checkpoint), world)
    with world.together():
        if checkpoint is None:
            start = _anew(config, layout, inputs, weights)
        elif store.is_ours(checkpoint):
            start = _from_ours(config, layout, inputs, checkpoint)
        else:
            start = _from_foreign(config, layout, inputs, checkpoint)
        _check_length(start)
        _check_schedule(start)
    held_out = inputs.data.eval
    if start.saved and _only_exports_older_run(start, config):
        # Its evaluations still choose the best weights, and its record still says which version labelled the data.
        start.state.identity = replace(start.state.identity, data=start.saved.identity.data)
    elif held_out is not None and start.state.evaluates_on(held_out.fingerprint):
        logger.warning("The evaluation data has changed, so earlier evaluations no longer count toward the best.")
    if not config.output_dir:
        return start
    # The folder knows a run by the data that it has trained on so far.
    known = replace(start.state, identity=start.saved.identity) if start.saved and start.corrected else start.state
    record = world.on_rank_zero(lambda: output_folder.judge(config, inputs.architecture, known, checkpoint))
    if start.corrected:
        record.accepted_data = start.state.identity.data.fingerprint
    trains = start.state.step < start.state.plan.total_steps
    state = replace(start.state, run_id=record.run_id, settings=dict(settings) if trains else start.state.settings)
    kept = world.on_rank_zero(
        lambda: KeptCheckpoints.find(Path(config.output_dir), state, record.inherited, checkpoint)
    )
    if config.load_best_model_at_end:
        best_checkpoint(config, state, kept, world)
    return replace(start, state=state, damaged=damaged, record=record, kept=kept)


def _only_exports_older_run(start: Start, config: Config) -> bool:
    """Whether the run has made its updates and evaluations under another version, whose labels may have differed."""
    state = start.state
    has_ended = state.step >= state.plan.total_steps or state.out_of_patience(config.early_stopping_patience)
    return has_ended and state.evaluated and start.saved is not None and is_from_another_version(start.saved)


def _check_length(start: Start) -> None:
    step, total = start.state.step, start.state.plan.total_steps
    if step > total:
        raise UserError(
            f"{start.checkpoint} is at step {step}, past the {total} that the flags ask for. Give --max_steps {step} "
            "to export it as it is, or name an earlier checkpoint with --resume_from_checkpoint."
        )


def _check_schedule(start: Start) -> None:
    """A run that resumes may keep the schedule that it has had."""
    plan = asdict(start.state.plan)
    if any(start.before.get(name) != plan[name] for name in ("lr_scheduler_type", "lr_scheduler_kwargs")):
        refuse_ignored_arguments(start.state.plan)


def confirm_start(start: Start, config: Config, identity: RunIdentity) -> None:
    """`identity` is that of the loaded model."""
    if start.must_match:
        folder = start.checkpoint or Path(config.output_dir)
        _refuse_differences(folder, replace(start.must_match, data=identity.data), identity)  # The data is decided.
    else:
        check_given_adapter(config, identity.model)


def _outline(config: Config, inputs: Inputs, continued: Continued | None) -> RunIdentity:
    return outline_identity(config, inputs.architecture, inputs.tokenizer, data_identity(inputs.data), continued)


def _anew(config: Config, layout: Layout, inputs: Inputs, weights: Path | None) -> Start:
    """`weights` is the checkpoint that --init_from_checkpoint names."""
    plan = new_plan(config, len(inputs.data.train), layout.ranks, {})
    zero_config.check_totals(layout.zero_settings, config, layout.ranks, plan.total_steps)
    origin = absolute(config.init_from_checkpoint) or ""
    if weights is None:
        return Start(RunState(plan, _outline(config, inputs, None), initial_weights=origin))

    manifest = read_manifest(weights) if store.is_ours(weights) else None
    continued = Continued.of(manifest.identity) if manifest else _foreign_run(weights)
    identity = _outline(config, inputs, continued)
    model = outline_model(config, inputs.architecture, inputs.tokenizer, continued)
    if manifest:
        reader: StateReader = SavedState(weights, manifest)
        if found := adapter_differences(manifest.identity.adapter, identity.adapter) or misfits(reader, model):
            raise UserError(f"The weights in {weights} do not fit this run: {'; '.join(found[:3])}.")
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
    return Start(
        RunState(plan, identity, initial_weights=origin), continued=continued, reader=reader, kinds=("weight",)
    )


def _from_ours(config: Config, layout: Layout, inputs: Inputs, checkpoint: Path) -> Start:
    manifest, saved = read_manifest(checkpoint), RunState.read(checkpoint)
    if saved is None:
        raise UserError(f"Cannot resume from {checkpoint}: its trainer_state.json is not one that steadytune wrote.")
    continued = Continued.of(saved.identity)
    identity = _outline(config, inputs, continued)
    corrected = may_be_corrected(saved, identity.data, config)
    expected = replace(saved.identity, data=identity.data) if corrected else saved.identity
    _refuse_differences(checkpoint, expected, identity)
    candidates.check_initial_weights(config, saved, checkpoint)
    if later := RunState.read(checkpoint.parent):
        saved.take_evaluations_from(later)
    reader: StateReader = SavedState(checkpoint, manifest)
    if corrected:
        state = with_corrected_labels(saved, identity.data, config, layout.ranks, checkpoint)
        continued = replace(continued, corrected=True)
        model = outline_model(config, inputs.architecture, inputs.tokenizer, continued)
        reader = without_spare_rows(reader, checkpoint, config, model, inputs.tokenizer)
    else:
        plan = new_plan(config, identity.data.examples, layout.ranks, saved.plan.fixed_on_resume())
        state = replace(saved, plan=plan)
    state = replace(state, identity=identity, named_start=absolute(config.resume_from_checkpoint) or saved.named_start)
    if saved.step == saved.plan.total_steps == state.plan.total_steps:
        _refuse_another_plan(checkpoint, saved, state.plan)
    if config.init_from_checkpoint and saved.initial_weights:
        state.initial_weights = absolute(config.init_from_checkpoint)
    return Start(
        state,
        checkpoint=checkpoint,
        continued=continued,
        must_match=saved.identity,
        saved=saved,
        reader=reader,
        counters=Counters(manifest.adam_step, manifest.loss_scale),
        hardware=manifest.hardware,
        before=manifest.hardware | manifest.plan | {"vocabulary": saved.identity.model.vocabulary},
    )


def _refuse_another_plan(checkpoint: Path, saved: RunState, plan: Plan) -> None:
    """Refuse a plan that the last step's checkpoint was not trained by. Any hardware and precision may export it."""
    if found := changed_settings(replace(saved, settings={}), {}, plan, plan):
        raise UserError(
            f"{checkpoint} is of its run's last step, and this command asks for another run: {'; '.join(found)}. "
            "Give the settings that the run had, or start anew in another --output_dir."
        )


def _from_foreign(config: Config, layout: Layout, inputs: Inputs, checkpoint: Path) -> Start:
    if config.init_from_checkpoint:
        raise candidates.began_otherwise(config, checkpoint, "is another trainer's checkpoint")
    continued = _foreign_run(checkpoint)
    foreign = open_foreign(checkpoint, outline_model(config, inputs.architecture, inputs.tokenizer, continued))
    fixed = {"global_batch": foreign.global_batch} if foreign.global_batch else {}
    if foreign.moments_lost:
        fixed |= {"rewarm_from": foreign.step, "rewarm_steps": _REWARM_STEPS}
    plan = new_plan(config, len(inputs.data.train), layout.ranks, fixed)
    losses = " ".join(_lost_by_import(foreign, plan))
    if losses and not config.resume_from_checkpoint:
        raise UserError(
            f"{checkpoint} is another trainer's checkpoint, and cannot be resumed exactly. {losses} To accept that, "
            f"give --resume_from_checkpoint {checkpoint}; to start over, give a new --output_dir."
        )
    logger.info("Importing %s (%s). From here on the data order is steadytune's.", checkpoint, foreign.origin)
    if losses:
        logger.warning(losses)
    state = RunState(
        plan=plan,
        identity=_outline(config, inputs, continued),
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


def _lost_by_import(foreign: Foreign, plan: Plan) -> list[str]:
    if foreign.step >= plan.total_steps:  # Nothing is left to train.
        return []
    losses = []
    epochs, steps_into_epoch = divmod(foreign.step, plan.steps_per_epoch)
    # Trainers differ in how many updates make an epoch, so both counts must show that one has just ended.
    if plan.steps_per_epoch > 1 and (steps_into_epoch or foreign.epoch not in (None, epochs)):
        losses.append("The data order changes within an epoch, so some examples come twice and others not at all.")
    if foreign.moments_lost:
        losses.append(f"{foreign.moments_lost} A new optimizer warms up for {_REWARM_STEPS} updates.")
    return losses


def _foreign_run(checkpoint: Path) -> Continued:
    return Continued(files.read_json(checkpoint / "config.json"), by_another_trainer=True)


def _refuse_differences(folder: Path, saved: RunIdentity, current: RunIdentity) -> None:
    found = differences(saved, current)
    if found and saved.adapter and weights_differ(saved.model, current.model):
        raise UserError(
            f"The adapter in {folder} was trained on another base: {'; '.join(found)}. Give a copy of the model that "
            "the run began from as --model_name_or_path; to train an adapter on this one, give a new --output_dir."
        )
    if found:
        raise UserError(
            f"Cannot resume from {folder}: {'; '.join(found)}. To start a new run from its weights, give "
            f"--init_from_checkpoint {folder} and a new --output_dir; to start over, just a new --output_dir."
        )


def announce(start: Start, config: Config) -> None:
    state, plan = start.state, start.state.plan
    for folder, problem in start.damaged.items():
        logger.warning("%s is damaged: %s. It is skipped.", folder, problem)
    if start.finished:
        limit = "--num_train_epochs or --max_steps"
        if state.out_of_patience(config.early_stopping_patience):
            limit = "--early_stopping_patience, which ended it"
        logger.info(
            "The run in %s already finished, at step %d, and is left as it is. To extend it, raise %s; to train anew, "
            "give another --output_dir.",
            config.output_dir,
            state.step,
            limit,
        )
    elif start.checkpoint:
        wording = "%s would be resumed at step %d of %d." if config.dry_run else "Resuming from %s at step %d of %d."
        logger.info(wording, start.checkpoint, state.step, plan.total_steps)
        announce_changes(start, asdict(plan) | {"vocabulary": state.identity.model.vocabulary})
        if (config.seed, config.order_seed) != (plan.seed, plan.order_seed):
            logger.warning("The checkpoint's seed, %d, stays in force, so that no example is skipped.", plan.order_seed)


def announce_changes(start: Start, settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        if name != "auto_fit" and start.before.get(name, value) != value:  # Fitting tells of its own changes.
            logger.info("  Changed: %s, from %s to %s.", name.replace("_", " "), start.before[name], value)
