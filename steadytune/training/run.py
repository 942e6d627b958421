"""Wires a run together: flags, data, starting point, model, engine, loop, export."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..checkpoint.destination import Destination
from ..checkpoint.lock import claim
from ..checkpoint.run_state import RunState
from ..checkpoint.slices import load_state
from ..config import Config
from ..config.as_yaml import config_as_yaml
from ..distributed.signals import StopRequest
from ..distributed.world import World
from ..engines.layout import Layout, choose_layout
from ..errors import RunError
from ..export.card import RunFacts
from ..export.from_engine import export_run
from ..export.upload import check_upload, upload
from ..model.adapters import resolve_adapter
from ..model.outline import base_name
from ..model.prepare import PreparedModel, prepare_model
from ..report.summary import closing_lines
from ..report.trackers import Trackers
from . import finish, memory_advice, output_folder, preflight
from .background import background_writer
from .callbacks import Callback
from .candidates import absolute
from .hardware import fit_to_device, set_up_hardware
from .inputs import Inputs, Rows, label_flags, read_inputs
from .kept import KeptCheckpoints
from .listeners import Listeners
from .loop import Loop
from .process import joined_process
from .samples import Sampler
from .saving import Saver
from .start import Start, announce, announce_changes, confirm_start, decide_start

logger = logging.getLogger(__name__)


def run(config: Config, rows: Rows | None = None, callbacks: Sequence[Callback] = ()) -> list[dict[str, Any]]:
    as_given = config
    with joined_process(config, builds_engine=not config.dry_run) as world, ExitStack() as stack:
        with world.together():
            config = resolve_adapter(config)
            check_upload(config)
            layout = choose_layout(config, config.plan_gpus or world.size)
        if config.dry_run and memory_advice.has_only_a_config(config):
            world.on_leader(lambda: memory_advice.plan_from_config(config, layout, world.device))
            return []
        if not config.dry_run:
            stack.enter_context(claim(Path(config.output_dir), world))
            config = fit_to_device(config, layout, world.device)
        inputs = read_inputs(config, rows or Rows(), world, full_report=config.dry_run)
        start = decide_start(config, layout, inputs, world)
        if config.dry_run:
            announce(start, config)
            world.on_leader(lambda: preflight.dry_run(config, layout, inputs, start, world.device))
            return []
        job = _Run(config, as_given, layout, inputs, start, world, callbacks)
        state = job.confirm_finished() if start.finished else job.train()
        finish.mention_stale_merge(state, Path(config.output_dir))
        if config.push_to_hub:
            world.on_leader(lambda: upload(config))
        return state.log_history


@dataclass(frozen=True)
class _Run:
    """A run whose start has been decided. No weights are loaded yet."""

    config: Config
    as_given: Config  # Before an adapter or the device had their say.
    layout: Layout
    inputs: Inputs
    start: Start
    world: World
    callbacks: Sequence[Callback]

    def confirm_finished(self) -> RunState:
        if base_name(self.config) != self.start.state.identity["model"]["name"]:
            self._load_model()  # Only its weights can tell whether this is the same model, moved.
        announce(self.start, self.config)
        return self.start.state

    def train(self) -> RunState:
        config, start, world = self.config, self.start, self.world
        model = self._load_model()
        announce(start, config)
        world.on_leader(lambda: preflight.before_run(config, self.layout, self.inputs, start, world.device))
        state = self._first_state(model)
        out = Destination(Path(config.output_dir), state.run_id)
        with (
            StopRequest(world) as stop,  # Not earlier, so that a download can still be interrupted.
            set_up_hardware(
                config, self.layout, self.inputs.data, model, state.plan, world, start.hardware
            ) as hardware,
        ):
            announce_changes(start, hardware.record)
            if start.reader is not None:
                with world.together():
                    load_state(hardware.engine, start.reader, start.kinds)
                hardware.engine.restored(start.counters)
            kept = world.on_leader(lambda: self._take_over(out, state))
            with Trackers(config, state, world.leads) as trackers, self._leaving_a_log(state, out):
                listeners = Listeners(trackers, self.callbacks)
                prompts, most = self.inputs.prompts, config.sample_max_new_tokens
                sampler = Sampler(prompts, most, state.plain_text, model.assets, hardware, world)
                with background_writer(config, world) as background:
                    saver = Saver(out, model, hardware, kept, background, listeners.saved, state.step)
                    Loop(config, state, world, hardware, saver, sampler, listeners, stop).run()
                    self._export(state, saver)
                state.finished, state.merged = True, config.merge_lora
                world.on_leader(lambda: finish.write_state_and_plot(state, out))
                world.on_leader(lambda: out.note(exporting=False))
        logger.info(closing_lines(state, out.path, kept.folder))
        return state

    def _load_model(self) -> PreparedModel:
        inputs, start, world = self.inputs, self.start, self.world
        config = replace(self.config, seed=start.state.plan.seed)  # A resumed run keeps its checkpoint's.
        model = prepare_model(config, inputs.architecture, inputs.tokenizer, inputs.data, world, start.continued)
        with world.together():
            confirm_start(start, self.config, model.identity)
        return model

    def _first_state(self, model: PreparedModel) -> RunState:
        state = replace(
            self.start.state,
            identity=model.identity,
            folder=absolute(self.config.output_dir),
            plain_text=self.inputs.data.plain_text,
            label_flags=label_flags(self.config, self.inputs),
        )
        held_out = self.inputs.data.eval
        if held_out is not None and state.evaluates_on(held_out.fingerprint):
            logger.warning("The evaluation data has changed, so earlier evaluations no longer count toward the best.")
        if 0 < state.step < state.plan.total_steps:
            state.resumes.append(state.step)
        return state

    def _take_over(self, out: Destination, state: RunState) -> KeptCheckpoints:
        record = self.start.record
        assert record is not None
        output_folder.take_over(out.path, record, state.step, self.start.damaged)
        with out.publishing(advice="") as draft:
            (draft / "run_config.yaml").write_text(config_as_yaml(self.as_given), encoding="utf-8")
        kept = KeptCheckpoints.find(out.path, state, record.inherited, self.start.checkpoint)
        return replace(kept, limit=self.config.save_total_limit)

    @contextmanager
    def _leaving_a_log(self, state: RunState, out: Destination) -> Iterator[None]:
        first_step = state.step
        try:
            yield
        except Exception:
            if self.world.leads and state.step > first_step:
                with suppress(RunError):  # The run's own error must not give way to one from here.
                    finish.write_state_and_plot(state, out)
            raise

    def _export(self, state: RunState, saver: Saver) -> None:
        config, engine, out = self.config, saver.hardware.engine, saver.out
        finish.check_updates_were_made(config, state, engine)
        state.best_checkpoint = saver.kept.path_of_best(state)
        state.exported_step = state.step
        if config.load_best_model_at_end:
            state.exported_step = finish.load_best_weights(state, saver.kept, out, engine, self.world)
        self.world.on_leader(lambda: out.note(exporting=True))
        facts = RunFacts.of_run(config, self.inputs.data, state.exported_step, state.log_history)
        try:
            export_run(
                replace(out, step=state.step), saver.model, engine, self.world, config, saver.hardware.objective, facts
            )
        except RunError as error:
            if error.on_every_rank:  # Under --save_strategy no, the engine has the only copy of the weights.
                with suppress(RunError):
                    saver.save(state, wait=True)
            raise
