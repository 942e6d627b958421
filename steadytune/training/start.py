"""Decides where a run starts: from nothing, from a checkpoint of ours, or from another trainer's."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

from ..checkpoint import store
from ..checkpoint.foreign import open_foreign
from ..checkpoint.manifest import find_damage, read_manifest
from ..checkpoint.run_state import read_state
from ..checkpoint.slices import SavedState
from ..config import Config
from ..data.identity import data_differences
from ..distributed.world import World
from ..errors import UserError
from ..model import identity
from ..model.identity import adapter_differences, model_differences
from ..model.parameters import trained
from ..schedule import Plan
from ..state import KINDS, Counters, Kind, StateReader

logger = logging.getLogger(__name__)

FIXED_BY_CHECKPOINT = (
    "global_batch",
    "seed",
    "order_seed",
    "rewarm_from",
    "rewarm_steps",
)  # A checkpoint's say on the plan.
_REWARM_STEPS = 10


@dataclass(frozen=True)
class Start:
    step: int = 0
    state: StateReader | None = None
    kinds: tuple[Kind, ...] = KINDS
    counters: Counters = Counters(0)  # noqa: RUF009
    kept: dict[str, int] = field(default_factory=dict)
    trainer_state: dict[str, Any] = field(default_factory=dict)
    folder: Path | None = None
    before: dict[str, Any] = field(default_factory=dict)  # Settings of the run that saved it, to tell of changes.


def named_start(config: Config) -> str | None:
    return str(Path(config.resume_from_checkpoint).resolve()) if config.resume_from_checkpoint else None


def first_day(config: Config) -> str:
    """The date on which the run that this command continues began, or today's."""
    places = [Path(place) for place in (config.resume_from_checkpoint, config.output_dir) if place]
    states = (read_state(folder) for place in places for folder in (place, *store.checkpoints(place)))
    days = (state["steadytune"]["identity"]["data"].get("day") for state in states if "steadytune" in state)
    with suppress(KeyError, ValueError):  # These files are not verified yet.
        return date.fromisoformat(next(filter(None, days), "")).isoformat()
    return date.today().isoformat()


def find_start(config: Config, current: Mapping[str, Any], model: Any, world: World) -> Start:
    """`current` is this run's identity, and `model` is whole."""
    folder = _choose(config, world)
    if folder is None and config.init_from_checkpoint:
        return _weights_only(_verified(Path(config.init_from_checkpoint), world), current, model, world)
    if folder is None:
        return Start()
    with world.together():
        return _ours(folder, current) if store.is_ours(folder) else _foreign(folder, model)


def _choose(config: Config, world: World) -> Path | None:
    out, named = Path(config.output_dir), named_start(config)
    candidates = world.on_leader(lambda: store.checkpoints(out))
    if named:
        # A requeued job names the checkpoint that it first started from, and must not lose what it has done since.
        origins = (read_state(folder).get("steadytune", {}).get("named_start") for folder in candidates)
        if not world.on_leader(lambda: named in origins):
            return _verified(Path(named), world)
        candidates = list(filter(store.is_ours, candidates))
        logger.info("%s has checkpoints that continue --resume_from_checkpoint %s.", out, named)
    damaged: dict[Path, str] = {}
    for folder in candidates:
        if store.is_ours(folder) and (problem := find_damage(folder, world)):
            damaged[folder] = problem
            continue
        world.on_leader(lambda: _set_aside(damaged))
        return folder
    with world.together():
        damaged |= dict.fromkeys(sorted(out.glob("checkpoint-*.damaged*")), "it was set aside earlier")
        if damaged:
            listing = "".join(f"\n  {folder.name}: {problem}" for folder, problem in damaged.items())
            raise UserError(
                f"Every checkpoint in {out} is damaged:{listing}\n"
                "Restore one, or give a new --output_dir to start over."
            )
    return None


def _set_aside(damaged: Mapping[Path, str]) -> None:
    for folder, problem in damaged.items():
        logger.warning("%s is damaged: %s. It is kept as %s.", folder, problem, store.set_aside(folder, "damaged").name)


def _verified(path: Path, world: World) -> Path:
    folder = world.on_leader(lambda: store.locate(path))
    problem = store.is_ours(folder) and find_damage(folder, world)
    with world.together():
        if problem:
            raise UserError(f"{folder} is damaged: {problem}.")
    return folder


def _ours(folder: Path, current: Mapping[str, Any]) -> Start:
    manifest = read_manifest(folder)
    if found := differences(manifest.identity, current):
        raise UserError(
            f"Cannot resume from {folder}: {'; '.join(found)}. To start a new run from its weights, give "
            f"--init_from_checkpoint {folder} and a new --output_dir; to start over, just a new --output_dir."
        )
    return Start(
        step=manifest.step,
        state=SavedState(folder, manifest),
        counters=Counters(manifest.adam_step, manifest.loss_scale),
        kept={name: manifest.plan[name] for name in FIXED_BY_CHECKPOINT},
        trainer_state=read_state(folder),
        folder=folder,
        before=manifest.hardware | manifest.plan | {"vocabulary": manifest.identity["model"]["vocabulary"]},
    )


def _foreign(folder: Path, model: Any) -> Start:
    foreign = open_foreign(folder, model)
    logger.info(
        "Importing %s (%s). From here on the data order is steadytune's, so in this epoch some examples may come "
        "twice and others not at all.",
        folder,
        foreign.origin,
    )
    kept = {"global_batch": foreign.global_batch} if foreign.global_batch else {}
    if foreign.moments_lost:
        logger.warning(
            "%s The weights and the schedule position are kept, and a new optimizer warms up for %d updates.",
            foreign.moments_lost,
            _REWARM_STEPS,
        )
        kept |= {"rewarm_from": foreign.step, "rewarm_steps": _REWARM_STEPS}
    return Start(
        step=foreign.step,
        state=foreign,
        kinds=("weight",) if foreign.moments_lost else KINDS,
        counters=Counters(foreign.adam_step, {"scale": foreign.loss_scale} if foreign.loss_scale else None),
        kept=kept,
        trainer_state={"log_history": foreign.log_history},
        folder=folder,
        before={"total_steps": foreign.total_steps} if foreign.total_steps else {},
    )


def _weights_only(folder: Path, current: Mapping[str, Any], model: Any, world: World) -> Start:
    state: StateReader
    with world.together():
        if store.is_ours(folder):
            manifest = read_manifest(folder)
            state = SavedState(folder, manifest)
            if found := identity.adapter_differences(manifest.identity, current) or _misfits(state, model):
                raise UserError(f"The weights in {folder} do not fit this run: {'; '.join(found[:3])}.")
        else:
            state = open_foreign(folder, model)
    logger.info("Starting a new run from the weights in %s.", folder)
    return Start(state=state, kinds=("weight",))


def _misfits(state: StateReader, model: Any) -> list[str]:
    ours = {name: tuple(parameter.shape) for name, parameter in trained(model).items()}
    vocabulary = model.config.get_text_config().vocab_size
    found = [f"they lack {name}" for name in ours if name not in state.shapes and not hasattr(model, "peft_config")]
    for name, shape in state.shapes.items():
        grows = name in ours and (ours[name][:1] == (vocabulary,) or "trainable_tokens" in name)
        if ours.get(name) != shape and not (grows and shape[1:] == ours[name][1:] and shape < ours[name]):
            found.append(f"{name} has the shape {shape} there, and {ours.get(name, 'no place')} here")
    return found


def announce(start: Start, config: Config, plan: Plan, hardware: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    if start.folder is None:
        return
    if start.step > plan.total_steps:
        logger.warning(
            "%s is at step %d, past the %d that the flags ask for. It is exported as it is.",
            start.folder,
            start.step,
            plan.total_steps,
        )
        return
    logger.info("Resuming from %s at step %d of %d.", start.folder, start.step, plan.total_steps)
    before = start.before
    after = {**hardware, **asdict(plan), "vocabulary": current["model"]["vocabulary"]}
    for name, value in after.items():
        if before.get(name, value) != value:
            logger.info("  Changed: %s, from %s to %s.", name.replace("_", " "), before[name], value)
    if (config.seed, config.order_seed) != (plan.seed, plan.order_seed):
        logger.warning("The checkpoint's seed, %d, stays in force, so that no example is skipped.", plan.order_seed)


def differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    return [
        *data_differences(saved["data"], current["data"]),
        *model_differences(saved["model"], current["model"]),
        *adapter_differences(saved, current),
    ]
