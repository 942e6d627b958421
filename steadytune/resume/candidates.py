"""Finds the checkpoint that a command resumes from. Nothing here changes a file."""

import logging
from contextlib import suppress
from dataclasses import replace
from os.path import relpath
from pathlib import Path

from ..checkpoint import store
from ..checkpoint.files import holds_model
from ..checkpoint.run_state import RunState
from ..config import Config
from ..distributed.world import World
from ..errors import UserError

logger = logging.getLogger(__name__)


def absolute(path: str | None) -> str | None:
    return str(Path(path).resolve()) if path else None


def names_recorded_path(given: str, recorded: str | None, state: RunState, config: Config) -> bool:
    """Return whether the path `given` is the `recorded` one, also if it has moved along with the output folder."""
    if not recorded:
        return False
    if absolute(given) == recorded:
        return True
    out = Path(config.output_dir).resolve()
    return state.folder is not None and relpath(Path(given).resolve(), out) == relpath(recorded, state.folder)


def names_earlier_start(config: Config, state: RunState) -> bool:
    """Return whether --resume_from_checkpoint names a checkpoint from which the run has resumed before."""
    named, starts = config.resume_from_checkpoint, [state.named_start, *state.other_starts]
    return any(named and names_recorded_path(named, start, state, config) for start in starts)


def check_initial_weights(config: Config, saved: RunState, folder: Path) -> None:
    """Raise if --init_from_checkpoint names other weights than the `saved` run began from."""
    wanted = config.init_from_checkpoint
    if not wanted or names_recorded_path(wanted, saved.initial_weights, saved, config):
        return
    if saved.initial_weights is None:
        raise init_flag_error(config, folder, "belongs to a run that did not record which weights it began from")
    raise init_flag_error(config, folder, f"belongs to a run that began from {saved.initial_weights or 'its base'}")


def init_flag_error(config: Config, folder: Path, reason: str) -> UserError:
    """Return the error that says --init_from_checkpoint cannot apply, since `folder` holds another run."""
    return UserError(
        f"--init_from_checkpoint {config.init_from_checkpoint} starts a new run, but {folder} {reason}. Give a new "
        "--output_dir, or drop the flag to go on with that run."
    )


def choose_checkpoint(config: Config, world: World) -> tuple[Path | None, dict[Path, str]]:
    """Return the newest good checkpoint to resume from, if any, and the faults of newer ones. Raise if all are bad."""
    damaged: dict[Path, str] = {}
    for folder in world.on_rank_zero(lambda: _candidate_checkpoints(config)):
        problem = store.find_damage(folder, world) if store.is_ours(folder) else None
        if problem is None:
            named = absolute(config.resume_from_checkpoint)
            if named and not folder.resolve().is_relative_to(named):
                logger.info("%s continues --resume_from_checkpoint %s.", folder, config.resume_from_checkpoint)
            return folder, damaged
        damaged[folder] = problem
    with world.fail_together():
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


def _candidate_checkpoints(config: Config) -> list[Path]:
    """Return the checkpoints that the command may resume from, newest first."""
    present = store.checkpoints(Path(config.output_dir)) if config.output_dir else []
    if not config.resume_from_checkpoint:
        return present
    # A requeued job names the checkpoint that it first started from, and must not lose what it has done since.
    states = filter(None, map(RunState.read, present))
    if any(names_earlier_start(config, state) for state in states):
        return list(filter(store.is_ours, present))
    return [store.locate(Path(config.resume_from_checkpoint))]


def continued_state(config: Config) -> RunState | None:
    """Return the saved state of the run that this command continues, or None for a new run."""
    folders = []
    with suppress(UserError):  # A finished run no longer needs the checkpoint that its command names.
        folders = _candidate_checkpoints(config)
    for folder in folders:
        if state := store.verified_state(folder):
            return state
    state = RunState.read(Path(config.output_dir)) if config.output_dir else None
    return state if state and state.finished and holds_model(Path(config.output_dir)) else None


def data_settings(config: Config) -> tuple[int, str | None]:
    """Return the seed that draws held-out rows, and the ISO date for templates if a continued run has fixed one."""
    state = continued_state(config)
    return (state.plan.order_seed, state.identity.data.day) if state else (config.order_seed, None)


def with_recorded_max_length(config: Config) -> Config:
    """Return `config` with the max length of the run that it continues, unless it has one."""
    state = None if config.model_max_length else continued_state(config)
    if not (state and (length := state.identity.data.max_length)):
        return config
    logger.info("The run keeps the max length that it has had, as if given --model_max_length %d.", length)
    return replace(config, model_max_length=length)
