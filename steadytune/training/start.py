"""Decides where a run starts. It only reads, so the real run, the dry run and a finished rerun all ask it."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ..checkpoint import files, store
from ..checkpoint.foreign import open_foreign
from ..checkpoint.manifest import read_manifest
from ..checkpoint.run_state import RunState
from ..checkpoint.slices import SavedState
from ..checkpoint.written import Written, is_whole_export
from ..config import Config
from ..config.declaration import LARGEST_COUNT
from ..data.identity import data_identity
from ..distributed.world import World
from ..engines.layout import Layout
from ..engines.zero import config as zero_config
from ..errors import UserError
from ..model.identity import adapter_differences
from ..model.outline import outline_identity, outline_model
from ..schedule import Plan, new_plan
from ..state import KINDS, Counters, Kind, StateReader
from . import candidates, output_folder
from .candidates import absolute, names_again
from .identity import differences, misfits
from .inputs import Inputs
from .kept import KeptCheckpoints

logger = logging.getLogger(__name__)

# The fields of the plan that a resumed run takes from its checkpoint, whatever the flags say.
FIXED_BY_CHECKPOINT = ("global_batch", "seed", "order_seed", "rewarm_from", "rewarm_steps")
_REWARM_STEPS = 10


@dataclass(frozen=True)
class Start:
    state: RunState  # As the run begins, under this command's plan.
    finished: bool = False  # The output folder already holds all that this command would make.
    checkpoint: Path | None = None  # The one that is resumed.
    continued: Mapping[str, Any] | None = None  # The identity of the run whose weights are taken up.
    must_match: bool = False  # Whether `continued` is this very run's, and so must equal it.
    reader: StateReader | None = None
    kinds: tuple[Kind, ...] = KINDS  # What to load from `reader`.
    counters: Counters = field(default_factory=lambda: Counters(adam_step=0))
    hardware: dict[str, Any] = field(default_factory=dict)  # The checkpoint's record.
    before: dict[str, Any] = field(default_factory=dict)  # The checkpoint's settings, to tell of changes.
    damaged: dict[Path, str] = field(default_factory=dict)  # Newer checkpoints that were passed over, and why.
    record: Written | None = None  # What the run may replace in the output folder.


def decide_start(config: Config, layout: Layout, inputs: Inputs, world: World) -> Start:
    """Raises for all that can be refused without the model's weights. `confirm_start` checks those."""
    if config.output_dir:
        world.on_leader(lambda: output_folder.check_inputs_are_safe(config, inputs.architecture))
        if finished := world.on_leader(lambda: _finished_state(config, inputs)):
            return Start(finished, finished=True, continued=finished.identity, must_match=True)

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
    if not config.output_dir:
        return start
    record = world.on_leader(lambda: output_folder.judge(config, inputs.architecture, start.state, checkpoint))
    return replace(start, state=replace(start.state, run_id=record.run_id), damaged=damaged, record=record)


def confirm_start(start: Start, config: Config, identity: Mapping[str, Any]) -> None:
    """`identity` is that of the loaded model."""
    if start.continued and start.must_match:
        _refuse_differences(start.checkpoint or Path(config.output_dir), start.continued, identity)


def _identity(config: Config, inputs: Inputs, continued: Mapping[str, Any] | None) -> dict[str, Any]:
    model = outline_identity(config, inputs.architecture, inputs.tokenizer, continued)
    return {"data": data_identity(inputs.data), **model}


def _plan(config: Config, ranks: int, inputs: Inputs, fixed: Mapping[str, int]) -> Plan:
    plan = new_plan(config, len(inputs.data.train), ranks, fixed)
    if plan.total_steps > LARGEST_COUNT:
        raise UserError(f"--num_train_epochs asks for more than the limit of {LARGEST_COUNT:g} updates.")
    return plan


def _fixed_by(plan: Plan) -> dict[str, int]:
    return {name: getattr(plan, name) for name in FIXED_BY_CHECKPOINT}


def _finished_state(config: Config, inputs: Inputs) -> RunState | None:
    out = Path(config.output_dir)
    state = RunState.read(out)
    if not (state and state.finished and is_whole_export(out)):
        return None
    if config.merge_lora and not (state.merged and is_whole_export(out / "merged")):
        return None
    if config.lora and Written.read(out / "base") and not is_whole_export(out / "base"):
        return None
    named = config.resume_from_checkpoint
    if named and not names_again(named, state.named_start, state, config):
        return None
    identity = _identity(config, inputs, state.identity)
    if differences(state.identity, identity):
        return None
    if identity["model"]["vocabulary"] != state.identity["model"]["vocabulary"]:
        return None
    plan = _plan(config, 1, inputs, _fixed_by(state.plan))
    if plan.total_steps > state.step and not state.out_of_patience(config.early_stopping_patience):
        return None
    if config.load_best_model_at_end and _has_a_better_checkpoint(out, state):
        return None
    _check_initial_weights(config, state, out)
    return state


def _has_a_better_checkpoint(out: Path, state: RunState) -> bool:
    available = KeptCheckpoints.find(out, state, inherited=True).best_first(state)
    exported = [each for each in state.evaluations() if each.step == (state.exported_step or state.step)]
    return bool(available) and (not exported or available[0] < min(exported))


def _anew(config: Config, layout: Layout, inputs: Inputs, weights: Path | None) -> Start:
    """`weights` is the checkpoint that --init_from_checkpoint names."""
    plan = _plan(config, layout.ranks, inputs, {})
    zero_config.check_totals(layout.zero_settings, config, layout.ranks, plan.total_steps)
    origin = absolute(config.init_from_checkpoint) or ""
    if weights is None:
        return Start(RunState(plan, _identity(config, inputs, None), initial_weights=origin))

    reader: StateReader
    if store.is_ours(weights):
        manifest = read_manifest(weights)
        continued = manifest.identity | {"model": manifest.identity["model"] | {"weights": None}}
        identity, reader = _identity(config, inputs, continued), SavedState(weights, manifest)
        model = outline_model(config, inputs.architecture, inputs.tokenizer, continued)
        if found := adapter_differences(manifest.identity, identity) or misfits(reader, model):
            raise UserError(f"The weights in {weights} do not fit this run: {'; '.join(found[:3])}.")
    else:
        continued = _foreign_identity(weights)
        identity = _identity(config, inputs, continued)
        reader = open_foreign(weights, outline_model(config, inputs.architecture, inputs.tokenizer, continued))
    logger.info("Starting a new run from the weights in %s.", weights)
    return Start(
        RunState(plan, identity, initial_weights=origin), continued=continued, reader=reader, kinds=("weight",)
    )


def _from_ours(config: Config, layout: Layout, inputs: Inputs, checkpoint: Path) -> Start:
    manifest, saved = read_manifest(checkpoint), RunState.read(checkpoint)
    if saved is None:
        raise UserError(f"Cannot resume from {checkpoint}: its trainer_state.json is not one that steadytune wrote.")
    identity = _identity(config, inputs, saved.identity)
    _refuse_differences(checkpoint, saved.identity, identity)
    _check_initial_weights(config, saved, checkpoint)
    state = replace(
        saved,
        plan=_plan(config, layout.ranks, inputs, _fixed_by(saved.plan)),
        identity=identity,
        named_start=absolute(config.resume_from_checkpoint) or saved.named_start,
    )
    if config.init_from_checkpoint and saved.initial_weights:
        state.initial_weights = absolute(config.init_from_checkpoint)
    return Start(
        state,
        checkpoint=checkpoint,
        continued=saved.identity,
        must_match=True,
        reader=SavedState(checkpoint, manifest),
        counters=Counters(manifest.adam_step, manifest.loss_scale),
        hardware=manifest.hardware,
        before=manifest.hardware | manifest.plan | {"vocabulary": saved.identity["model"]["vocabulary"]},
    )


def _from_foreign(config: Config, layout: Layout, inputs: Inputs, checkpoint: Path) -> Start:
    if config.init_from_checkpoint:
        raise _began_otherwise(config, checkpoint, "is another trainer's checkpoint")
    continued = _foreign_identity(checkpoint)
    foreign = open_foreign(checkpoint, outline_model(config, inputs.architecture, inputs.tokenizer, continued))
    logger.info(
        "Importing %s (%s). From here on the data order is steadytune's, so in this epoch some examples may come "
        "twice and others not at all.",
        checkpoint,
        foreign.origin,
    )
    fixed = {"global_batch": foreign.global_batch} if foreign.global_batch else {}
    if foreign.moments_lost:
        logger.warning(
            "%s The weights and the schedule position are kept, and a new optimizer warms up for %d updates.",
            foreign.moments_lost,
            _REWARM_STEPS,
        )
        fixed |= {"rewarm_from": foreign.step, "rewarm_steps": _REWARM_STEPS}
    state = RunState(
        plan=_plan(config, layout.ranks, inputs, fixed),
        identity=_identity(config, inputs, continued),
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


def _foreign_identity(checkpoint: Path) -> dict[str, Any]:
    """The little that another trainer records."""
    return {"model": {"settings": files.read_json(checkpoint / "config.json")}}


def _refuse_differences(folder: Path, saved: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    if found := differences(saved, current):
        raise UserError(
            f"Cannot resume from {folder}: {'; '.join(found)}. To start a new run from its weights, give "
            f"--init_from_checkpoint {folder} and a new --output_dir; to start over, just a new --output_dir."
        )


def _check_initial_weights(config: Config, saved: RunState, folder: Path) -> None:
    """A requeued job still carries --init_from_checkpoint, and goes on. Any other value asks for another run."""
    wanted = config.init_from_checkpoint
    if not wanted or names_again(wanted, saved.initial_weights, saved, config):
        return
    if saved.initial_weights is not None:
        origin = saved.initial_weights or "the base model"
        raise _began_otherwise(config, folder, f"belongs to a run that began from {origin}")
    if store.locate(Path(wanted)).resolve().parent == Path(config.output_dir).resolve():
        raise _began_otherwise(config, folder, "belongs to the run that saved those weights")
    logger.warning(
        "%s does not record which weights its run began from. That run goes on, and --init_from_checkpoint %s is not "
        "read. For a new run from those weights, give a new --output_dir.",
        folder,
        config.init_from_checkpoint,
    )


def _began_otherwise(config: Config, folder: Path, reason: str) -> UserError:
    return UserError(
        f"--init_from_checkpoint {config.init_from_checkpoint} starts a new run, but {folder} {reason}. Give a new "
        "--output_dir, or drop the flag to go on with that run."
    )


def announce(start: Start, config: Config) -> None:
    state, plan = start.state, start.state.plan
    for folder, problem in start.damaged.items():
        logger.warning("%s is damaged: %s. It is passed over.", folder, problem)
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
    elif start.checkpoint and state.step > plan.total_steps:
        logger.warning(
            "%s is at step %d, past the %d that the flags ask for. It is exported as it is.",
            start.checkpoint,
            state.step,
            plan.total_steps,
        )
    elif start.checkpoint:
        wording = "%s would be resumed at step %d of %d." if config.dry_run else "Resuming from %s at step %d of %d."
        logger.info(wording, start.checkpoint, state.step, plan.total_steps)
        announce_changes(start, asdict(plan) | {"vocabulary": state.identity["model"]["vocabulary"]})
        if (config.seed, config.order_seed) != (plan.seed, plan.order_seed):
            logger.warning("The checkpoint's seed, %d, stays in force, so that no example is skipped.", plan.order_seed)


def announce_changes(start: Start, settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        if name != "auto_fit" and start.before.get(name, value) != value:  # Fitting tells of its own changes.
            logger.info("  Changed: %s, from %s to %s.", name.replace("_", " "), start.before[name], value)
