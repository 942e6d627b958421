"""The end of a run: the choice of weights, their export, and the final trainer state and loss plot."""

import logging
from contextlib import suppress
from dataclasses import replace

from ..checkpoint.destination import Destination
from ..checkpoint.format import SavedState, load_state, read_manifest
from ..checkpoint.run_state import RunState
from ..config import Config
from ..data.prepare import Prepared
from ..distributed.world import World
from ..engines.interface import Engine
from ..errors import RunError, one_line
from ..export.card import RunFacts
from ..export.check_batch import CheckBatch
from ..export.from_engine import export_run, run_in_engine
from ..resume import output_folder
from ..resume.output_folder import best_checkpoint
from .hardware import PreparedEngine
from .saving import Saver

logger = logging.getLogger(__name__)


def record_start_loss(
    config: Config, state: RunState, prepared: PreparedEngine, data: Prepared, world: World, corrected: bool
) -> None:
    """Record in `state` the starting loss of a run that does not begin from the base model's weights.

    The export measures the run's gain from that loss. A loss on the earlier labels says nothing of `corrected` ones, so
    the gain then counts from here.
    """
    begins = state.step == 0 and (config.lora_weight_path or config.init_from_checkpoint)
    if begins or (corrected and state.first_probe_loss is not None):
        batch = CheckBatch.of(prepared.model.assets, data.train)
        first = run_in_engine(batch, prepared.engine, world, config, prepared.objective)
        state.first_probe_loss = float(first.outputs.losses.mean())


def export(state: RunState, saver: Saver, data: Prepared) -> dict[str, str]:
    """Export the final or the best weights, and return the run summary's lines on the export, by label."""
    config, out, world = saver.config, saver.out, saver.world
    _raise_if_fp16_skipped_every_step(config, state, saver.prepared.engine)
    state.best_checkpoint = saver.kept.path_of_best(state)
    state.exported_step = state.step
    try:
        if config.load_best_model_at_end:
            _load_best_weights(state, saver)
        world.on_rank_zero(lambda: output_folder.begin_export(config, out))
        return _export_to(replace(out, step=state.step), config, state, saver, data, checked=True)
    except RunError as error:
        # The weights of an earlier step came from a checkpoint, and the last step's are in one too.
        if error.on_every_rank and state.exported_step == state.step:
            _rescue_weights(state, saver, data)
        raise


def _export_to(
    folder: Destination, config: Config, state: RunState, saver: Saver, data: Prepared, checked: bool
) -> dict[str, str]:
    """Export the engine's weights to `folder`. If `checked`, the export is verified on training examples."""
    assert state.exported_step is not None
    prepared, facts = saver.prepared, RunFacts.of_run(config, data, state, state.exported_step)
    examples = data.train if checked else None
    return export_run(folder, prepared.model, prepared.engine, saver.world, config, prepared.objective, facts, examples)


def _rescue_weights(state: RunState, saver: Saver, data: Prepared) -> None:
    """Keep the weights after a failed export, since under --save_strategy no the engine has the only copy.

    A checkpoint takes 12 bytes a parameter. Where that fails, an export without its check may fit in 4, or else in 2.
    """
    with suppress(RunError):
        saver.save(state, wait=True)
        return
    folder = Destination(saver.out.path / "unchecked")
    for dtype in ("float32", "bfloat16"):
        with suppress(RunError):
            unmerged = replace(saver.config, export_dtype=dtype, merge_lora=False)
            _export_to(folder, unmerged, state, saver, data, checked=False)
            logger.warning("No checkpoint could be saved. The trained weights are in %s, in %s.", folder.path, dtype)
            return
    logger.warning("The trained weights could not be saved in any form.")


def _raise_if_fp16_skipped_every_step(config: Config, state: RunState, engine: Engine) -> None:
    if config.fp16 and state.figures.step and not engine.counters().adam_step:
        raise RunError(
            f"The fp16 gradient overflowed in all {len(state.figures.step)} steps, so no update was made and there is "
            "no model to export. Use --bf16, or train for more steps: the loss scale halves at each overflow.",
            on_every_rank=True,
        )


def _load_best_weights(state: RunState, saver: Saver) -> None:
    """Load the best evaluation's checkpoint into the engine, and record its step as the exported one."""
    engine, world = saver.prepared.engine, saver.world
    if folder := best_checkpoint(saver.config, state, saver.kept, world):
        with world.fail_together():
            manifest = read_manifest(folder)
        state.exported_step = manifest.step
        with world.fail_together():
            load_state(engine, SavedState(folder, manifest), ("weight",))
        engine.finish_restore(engine.counters())
    best, step = state.best(), state.exported_step
    if best and best.step != step:
        logger.info("The best evaluation, at step %d, has no good checkpoint. Step %d is exported.", best.step, step)
        world.on_rank_zero(lambda: saver.out.note(superseded=True))  # Its model may be the last copy of the best.


def write_state_and_plot(state: RunState, out: Destination) -> None:
    """Write `trainer_state.json` and the loss plot to the output folder. A failed plot is only a warning."""
    with out.publishing(advice="") as draft:
        state.write(draft)
    try:
        from ..report.plot import write_plot

        with out.publishing(advice="") as draft:
            write_plot(state, draft)
    except Exception as error:  # matplotlib can fail in many ways, and none is worth the run.
        logger.warning("The plot of the losses was not written: %s", one_line(error))
