"""The end of a run: the choice of weights, their export, and the files that tell how it went."""

import logging
from pathlib import Path

from ..checkpoint.destination import Destination
from ..checkpoint.manifest import read_manifest
from ..checkpoint.model_files import holds_model
from ..checkpoint.run_state import RunState
from ..checkpoint.slices import SavedState, load_state
from ..checkpoint.verify import find_damage
from ..config import Config
from ..distributed.world import World
from ..engines.base import Engine
from ..errors import RunError, one_line
from .kept import KeptCheckpoints

logger = logging.getLogger(__name__)


def check_updates_were_made(config: Config, state: RunState, engine: Engine) -> None:
    if config.fp16 and state.figures.step and not engine.counters().adam_step:
        error = RunError(
            f"The fp16 gradient overflowed in all {len(state.figures.step)} steps, so no update was made and there is "
            "no model to export. Use --bf16, or train for more steps: the loss scale halves at each overflow."
        )
        error.on_every_rank = True
        raise error


def load_best_weights(state: RunState, kept: KeptCheckpoints, out: Destination, engine: Engine, world: World) -> int:
    """Put the weights of the best evaluation into the engine, and return their step."""
    chosen = state.step
    for evaluation, folder in world.on_leader(
        lambda: [(each, kept.folder(each.step)) for each in kept.best_first(state)]
    ):
        assert folder is not None
        if evaluation.step == state.step:
            break
        if problem := find_damage(folder, world):
            logger.warning("%s is damaged (%s), so its weights cannot be exported.", folder, problem)
            continue
        with world.together():
            load_state(engine, SavedState(folder, read_manifest(folder)), ("weight",))
        engine.restored(engine.counters())
        chosen = evaluation.step
        break
    best = state.best()
    if best and best.step != chosen:
        logger.warning(
            "The best evaluation, at step %d, has no good checkpoint. Step %d is exported.", best.step, chosen
        )
        world.on_leader(lambda: out.note(superseded=True))  # The folder's model may be the last copy of the best.
    return chosen


def write_state_and_plot(state: RunState, out: Destination) -> None:
    with out.publishing(advice="") as draft:
        state.write(draft)
    try:
        from ..report.plot import write_plot

        with out.publishing(advice="") as draft:
            write_plot(state, draft)
    except Exception as error:  # matplotlib can fail in many ways, and none is worth the run.
        logger.warning("The plot of the losses was not written: %s", one_line(error))


def mention_stale_merge(state: RunState, out: Path) -> None:
    merged = out / "merged"
    if holds_model(merged) and not state.merged:
        logger.warning("%s is not the model that this run ended with. For LoRA, --merge_lora writes it anew.", merged)
