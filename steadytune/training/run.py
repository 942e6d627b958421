"""Wires a run together: flags, data, starting point, model, engine, loop, export."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..checkpoint.destination import Destination
from ..checkpoint.format import load_state, read_manifest
from ..checkpoint.lock import claim
from ..checkpoint.run_state import RunState
from ..config import Config
from ..config.public import config_as_yaml
from ..data.prepare import dump_labels
from ..distributed.signals import catching_stop_signals
from ..distributed.world import World
from ..engines.layout import Layout, choose_layout
from ..errors import RefusedData, RunError, UserError
from ..export.prechecks import precheck_export
from ..export.upload import check_upload, upload
from ..file_names import RUN_CONFIG
from ..model.architecture import Architecture
from ..model.build import Inputs, base_name, continued_architecture
from ..model.loading.quantized import flags_for_quantized_base
from ..model.prepare import PreparedModel, prepare_model
from ..report import console
from ..report.progress import run_summary
from ..report.trackers import Trackers
from ..resume import output_folder
from ..resume.base_model import Base, find_base, load_without_base
from ..resume.candidates import absolute, with_recorded_max_length
from ..resume.finished import finished_despite_refusal, result_settings
from ..resume.given_adapter import resolve_adapter
from ..resume.start import Start, confirm_start, decide_start, log_changes, log_start
from . import saving
from .callbacks import Callback
from .hardware import check_backend, fit_to_device, joined_process, prepare_engine
from .loop import Listeners, Loop
from .preflight import Rows, has_only_a_config, label_flags, plan_from_config, plan_run, read_inputs
from .saving import Saver

logger = logging.getLogger(__name__)


def run(config: Config, rows: Rows | None = None, callbacks: Sequence[Callback] = ()) -> list[dict[str, Any]]:
    """Train, resume or dry-run as `config` says, and return the log history. Every rank calls this."""
    as_given = config
    with joined_process(config, builds_engine=not config.dry_run) as world, ExitStack() as stack:
        with world.fail_together():
            if not (config.output_dir or config.dry_run):
                raise UserError("--output_dir is required.")
            config = with_recorded_max_length(flags_for_quantized_base(resolve_adapter(config)))
            config = _without_dropout_under_dpo(config)
            settings = result_settings(config)  # Before the device can change the precision, as in a dry run.
            layout = choose_layout(config, config.plan_gpus or world.size)
            check_backend(layout, world)
        own_uploads = world.on_rank_zero(lambda: check_upload(config))
        if config.dry_run and has_only_a_config(config):
            plan_from_config(config, layout, world)
            return []
        if not config.dry_run:
            stack.enter_context(claim(Path(config.output_dir), world))
            config = fit_to_device(config, layout, world.device)
        base = find_base(config, world)
        config = base.pinned(config)
        reading = base.for_reading(config)
        try:
            inputs = read_inputs(reading, rows or Rows(), world, full_report=config.dry_run)
        except RefusedData as refusal:
            finished = world.on_rank_zero(
                partial(finished_despite_refusal, refusal, config, reading, settings, layout.ranks)
            )
            if finished is None:
                raise
            log_start(Start(finished, finished=True), config)
            return [] if config.dry_run else _finish(finished, config, own_uploads, world)
        start = decide_start(config, settings, layout, inputs, world)
        if not start.saved_identity:  # A run that has begun goes on.
            world.on_rank_zero(lambda: precheck_export(config, inputs.architecture, inputs.tokenizer, inputs.data))
        if config.dry_run:
            log_start(start, config)
            if path := config.dump_labels:
                world.on_rank_zero(lambda: dump_labels(inputs.data.train, path))
            if not start.finished:
                plan_run(config, layout, inputs, start, world)
            logger.info("Dry run: no weights were loaded and nothing was trained.")
            return []
        job = _Run(config, as_given, layout, inputs, base, start, world, callbacks, stack)
        state = job.confirm_finished() if start.finished else job.train()
        return _finish(state, config, own_uploads, world)


def _without_dropout_under_dpo(config: Config) -> Config:
    """Return `config` without the LoRA dropout that its flags, or an adapter that it goes on with, may have."""
    if config.objective != "dpo" or not config.lora_dropout:
        return config
    logger.info("--lora_dropout has no effect: DPO trains without dropout.")
    return replace(config, lora_dropout=0.0)


def _finish(finished: RunState, config: Config, own_uploads: set[str], world: World) -> list[dict[str, Any]]:
    """Upload the model if the flags ask for that, and return the run's log."""
    if config.push_to_hub:
        world.on_rank_zero(lambda: upload(config, own_uploads))
    return finished.log_history


@dataclass(frozen=True)
class _Run:
    """A run whose start has been decided. No weights are loaded yet."""

    config: Config
    as_given: Config  # Before an adapter or the device changed any flag.
    layout: Layout
    inputs: Inputs
    base: Base
    start: Start
    world: World
    callbacks: Sequence[Callback]
    cleanup: ExitStack

    def confirm_finished(self) -> RunState:
        """Check that a finished run in the output folder had this base model, say it is done, and return its state."""
        name = base_name(self.config)
        may_differ = name != self.start.state.identity.model.name or Path(name).is_dir()  # A Hub name is pinned.
        if may_differ and not self.base.full_run:
            self._load_model()  # Only its weights can tell whether the base is the same.
        log_start(self.start, self.config)
        return self.start.state

    def train(self) -> RunState:
        """Load the model and any checkpoint, run the training loop, export the result, and return the final state."""
        config, start, world = self.config, self.start, self.world
        memory = plan_run(config, self.layout, self.inputs, start, world)
        model = self._load_model()
        log_start(start, config)
        state = self._first_state(model)
        out = Destination(Path(config.output_dir), state.run_id)
        with (
            catching_stop_signals() as signals,  # Not earlier, so that a download can still be interrupted.
            prepare_engine(model, self.inputs.data, state.plan, memory, world) as prepared,
        ):
            log_changes(start, prepared.record)
            if start.reader is not None:
                with world.fail_together():
                    load_state(prepared.engine, start.reader, start.kinds)
                    prepared.references.update(start.references)
                prepared.engine.finish_restore(start.counters)
            saving.record_start_loss(config, state, prepared, self.inputs.data, world, start.corrected)
            world.on_rank_zero(lambda: self._take_over(out, state))
            with Trackers(config, state, world.is_rank_zero) as trackers, self._keeping_log_on_error(state, out):
                listeners = Listeners(trackers, self.callbacks)
                # However this block ends, the executor first finishes a save that is under way.
                with world.for_another_thread() as group, ThreadPoolExecutor(1) as thread:
                    saver = Saver(
                        config, out, prepared, start.kept, world, group, thread, listeners.on_save, state.step
                    )
                    Loop(config, state, world, prepared, saver, self.inputs, listeners, signals).run()
                    exported = saving.export(state, saver, self.inputs.data)
                state.finished, state.merged, state.export_dtype = True, config.merge_lora, config.export_dtype
                world.on_rank_zero(lambda: saving.write_state_and_plot(state, out))
                world.on_rank_zero(lambda: out.note(exporting=False))
        logger.info(run_summary(state, out.path, start.kept.folder, exported))
        return state

    def _load_model(self) -> PreparedModel:
        """Load and verify the model. If a full fine-tune's base is gone or has changed, its checkpoint stands in."""
        checkpoint, architecture = self.start.checkpoint, self.inputs.architecture
        if not (checkpoint and self.base.full_run):
            return self._confirmed(self._prepare_model(self.config, architecture))
        if not self.base.stand_in:
            try:
                return self._confirmed(self._prepare_model(self.config, architecture))
            except UserError:
                if self.world.on_rank_zero(lambda: self._base_is_intact(checkpoint)):
                    raise
                logger.info("%s has changed, so the checkpoint stands in for it.", self.config.model_name_or_path)
        return self._confirmed(
            load_without_base(checkpoint, self.config, self._prepare_model, self.world, self.cleanup)
        )

    def _base_is_intact(self, checkpoint: Path) -> bool:
        """Return whether the base model still loads, and has the weights that the checkpoint's run began from."""
        config = self.config
        base = replace(
            read_manifest(checkpoint).base,
            name=config.model_name_or_path,
            revision=config.model_revision,
            cache_dir=config.cache_dir,
            trust_remote_code=config.trust_remote_code,
        )
        return base.is_intact(continued_architecture(self.inputs.architecture, self.start.continued).config)

    def _prepare_model(self, config: Config, architecture: Architecture) -> PreparedModel:
        inputs, start = self.inputs, self.start
        config = replace(config, seed=start.state.plan.seed)  # A resumed run keeps its checkpoint's.
        is_new = not (start.checkpoint or start.finished)
        return prepare_model(config, architecture, inputs.tokenizer, inputs.data, self.world, start.continued, is_new)

    def _confirmed(self, model: PreparedModel) -> PreparedModel:
        """Return `model`, after checking on every rank that it is the model of the run that is being resumed."""
        with self.world.fail_together():
            confirm_start(self.start, self.config, model.identity)
        return model

    def _first_state(self, model: PreparedModel) -> RunState:
        """Return the state to train from: the start's, with this run's model identity, folder and label settings."""
        state = replace(
            self.start.state,
            identity=replace(model.identity, data=self.start.state.identity.data),
            folder=absolute(self.config.output_dir),
            base=replace(self.base.record, eos_token=self.inputs.tokenizer.eos_token),
            plain_text=self.inputs.data.plain_text,
            system_prompt=self.inputs.data.system_prompt,
            chat_template_kwargs=self.inputs.data.chat_template_kwargs,
            label_flags=label_flags(self.config, self.inputs),
        )
        if 0 < state.step < state.plan.total_steps:
            state.resumes.append(state.step)
        return state

    def _take_over(self, out: Destination, state: RunState) -> None:
        """Make the output folder this run's, start the log file there, and write `run_config.yaml`."""
        record = self.start.record
        assert record is not None
        output_folder.take_over(out.path, record, state.step, self.start.damaged)
        console.start_log_file(out.path)
        with out.publishing(advice="") as draft:
            (draft / RUN_CONFIG).write_text(config_as_yaml(self.as_given), encoding="utf-8")

    @contextmanager
    def _keeping_log_on_error(self, state: RunState, out: Destination) -> Iterator[None]:
        """Write the trainer state and the loss plot if the block raises after it has trained a step."""
        first_step = state.step
        try:
            yield
        except Exception:
            if self.world.is_rank_zero and state.step > first_step:
                with suppress(RunError):  # The run's own error must not give way to one from here.
                    saving.write_state_and_plot(state, out)
            raise
