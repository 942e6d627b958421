"""Finds the checkpoint that a command resumes from. Nothing here changes a file."""

import logging
from contextlib import suppress
from dataclasses import replace
from os.path import relpath
from pathlib import Path
from typing import NamedTuple

from ..checkpoint import store
from ..checkpoint.model_files import holds_model
from ..checkpoint.run_state import RunState
from ..checkpoint.store import find_damage, verified_state
from ..config import Config
from ..distributed.world import World
from ..errors import UserError

logger = logging.getLogger(__name__)


def absolute(path: str | None) -> str | None:
    return str(Path(path).resolve()) if path else None


def names_again(given: str, recorded: str | None, state: RunState, config: Config) -> bool:
    """Whether a flag names the place that `state` has recorded, though a project's whole folder may have moved."""
    if not recorded:
        return False
    if absolute(given) == recorded:
        return True
    out = Path(config.output_dir).resolve()
    return state.folder is not None and relpath(Path(given).resolve(), out) == relpath(recorded, state.folder)


def names_own_start(config: Config, state: RunState) -> bool:
    """Whether --resume_from_checkpoint names a checkpoint from which the run of `state` has gone on already."""
    named, starts = config.resume_from_checkpoint, [state.named_start, *state.other_starts]
    return any(named and names_again(named, start, state, config) for start in starts)


def check_initial_weights(config: Config, saved: RunState, folder: Path) -> None:
    """A requeued job still carries --init_from_checkpoint, and goes on. Any other value asks for another run."""
    wanted = config.init_from_checkpoint
    if not wanted or names_again(wanted, saved.initial_weights, saved, config):
        return
    if saved.initial_weights is None:
        raise began_otherwise(config, folder, "belongs to a run that did not record which weights it began from")
    raise began_otherwise(config, folder, f"belongs to a run that began from {saved.initial_weights or 'its base'}")


def began_otherwise(config: Config, folder: Path, reason: str) -> UserError:
    return UserError(
        f"--init_from_checkpoint {config.init_from_checkpoint} starts a new run, but {folder} {reason}. Give a new "
        "--output_dir, or drop the flag to go on with that run."
    )


def choose(config: Config, world: World) -> tuple[Path | None, dict[Path, str]]:
    """The first good candidate, and what is wrong with those before it."""
    damaged: dict[Path, str] = {}
    for folder in world.on_rank_zero(lambda: _candidates(config)):
        problem = find_damage(folder, world) if store.is_ours(folder) else None
        if problem is None:
            named = absolute(config.resume_from_checkpoint)
            if named and not folder.resolve().is_relative_to(named):
                logger.info("%s continues --resume_from_checkpoint %s.", folder, config.resume_from_checkpoint)
            return folder, damaged
        damaged[folder] = problem
    with world.together():
        if config.resume_from_checkpoint and len(damaged) == 1:
            raise UserError("{} is damaged: {}.".format(*damaged.popitem()))
        if config.output_dir:
            for folder in sorted(Path(config.output_dir).glob("checkpoint-*.damaged*")):
                damaged[folder] = "it was set aside earlier"
        if damaged:
            listing = "".join(f"\n  {folder.name}: {problem}" for folder, problem in damaged.items())
            raise UserError(
                f"Every checkpoint in {config.output_dir} is damaged:{listing}\n"
                "Restore one, or give a new --output_dir to start over."
            )
    return None, {}


def _candidates(config: Config) -> list[Path]:
    """Newest first."""
    present = store.checkpoints(Path(config.output_dir)) if config.output_dir else []
    if not config.resume_from_checkpoint:
        return present
    # A requeued job names the checkpoint that it first started from, and must not lose what it has done since.
    states = filter(None, map(RunState.read, present))
    if any(names_own_start(config, state) for state in states):
        return list(filter(store.is_ours, present))
    return [store.locate(Path(config.resume_from_checkpoint))]


def verified(path: Path, world: World) -> Path:
    """The checkpoint at or in `path`, which must be good."""
    folder = world.on_rank_zero(lambda: store.locate(path))
    if store.is_ours(folder) and (problem := find_damage(folder, world)):
        raise UserError(f"{folder} is damaged: {problem}.", on_every_rank=True)
    return folder


def continued_state(config: Config) -> RunState | None:
    """That of the run which this command continues, if there is one. Its checkpoint may still prove damaged."""
    folders = []
    with suppress(UserError):  # A finished run no longer needs the checkpoint that its command names.
        folders = _candidates(config)
    for folder in folders:
        if state := verified_state(folder):
            return state
    state = RunState.read(Path(config.output_dir)) if config.output_dir else None
    return state if state and state.finished and holds_model(Path(config.output_dir)) else None


class DataSettings(NamedTuple):
    """What a run settles about its data when it begins, and keeps when it resumes."""

    seed: int  # Draws the held-out rows.
    day: str | None = None  # An ISO date to stand for today, which some templates write.


def data_settings(config: Config) -> DataSettings:
    state = continued_state(config)
    return DataSettings(state.plan.order_seed, state.identity.data.day) if state else DataSettings(config.order_seed)


def with_recorded_max_length(config: Config) -> Config:
    """Give the flags the max length of the run that they continue, unless they have one."""
    state = None if config.model_max_length else continued_state(config)
    if not (state and (length := state.identity.data.max_length)):
        return config
    logger.info("The run keeps the max length that it has had, as if given --model_max_length %d.", length)
    return replace(config, model_max_length=length)
