"""Wires a run together: flags, data, model, starting point, engine, loop, export."""

import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from ..checkpoint import files, store
from ..checkpoint.destination import Destination
from ..checkpoint.run_state import History
from ..checkpoint.slices import load_state
from ..config import Config
from ..data.prepare import Prepared
from ..distributed.signals import StopRequest
from ..distributed.watchdog import PEER_FAILED
from ..distributed.world import World, join_world
from ..engines.layout import Layout, choose_layout
from ..engines.zero import config as zero_config
from ..errors import RunError, one_line
from ..export.from_engine import export_run
from ..model.prepare import PreparedModel, prepare_model
from ..report.console import console, quiet_libraries
from ..report.plot import write_plot
from ..report.trackers import Trackers
from ..schedule import Plan, new_plan
from . import finished, preflight
from . import start as resume
from .hardware import fit_to_device, set_up_hardware
from .inputs import Inputs, read_inputs
from .loop import Loop
from .samples import Sampler
from .saving import Saver

logger = logging.getLogger(__name__)


def run(config: Config) -> list[dict[str, Any]]:
    sharded = bool(config.deepspeed or config.fsdp) and not config.dry_run
    with (
        quiet_libraries(),
        _explained(),
        join_world(config.use_cpu, config.ddp_timeout, needs_group=sharded) as world,
        console(speaks=world.leads),
    ):
        with world.together():
            layout = choose_layout(config, config.plan_gpus or world.size)
        if config.dry_run:
            inputs = read_inputs(config, world)
            world.on_leader(lambda: preflight.dry_run(config, layout, inputs, world.device))
            return []
        with store.claim(Path(config.output_dir), world):
            config = fit_to_device(config, layout, world.device)
            inputs = read_inputs(config, world)
            prepared = prepare_model(config, inputs.architecture, inputs.tokenizer, inputs.data, world)
            if (entries := world.on_leader(lambda: finished.log_if_finished(config, prepared.identity))) is not None:
                return entries
            with StopRequest(world) as stop:  # Not earlier, so that a download can still be interrupted.
                return _train(config, layout, inputs, prepared, world, stop)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RunError(
            f"Out of memory. --dry_run suggests flags that fit, and a resume may use them. ({one_line(error)[:200]})"
        ) from None
    except torch.distributed.DistBackendError as error:
        raise RunError(f"The ranks cannot communicate. Saved checkpoints are intact. ({one_line(error)})") from None
    except RuntimeError as error:
        if not re.search(r"Connection (closed|reset) by (remote )?peer|gloo.*(Broken pipe|Timed out)", str(error)):
            raise
        raise RunError(PEER_FAILED) from None


def _train(
    config: Config, layout: Layout, inputs: Inputs, prepared: PreparedModel, world: World, stop: StopRequest
) -> list[dict[str, Any]]:
    out, data = Path(config.output_dir), inputs.data
    start = resume.find_start(config, prepared.identity, prepared.model, world)
    with world.together():
        plan = new_plan(config, len(data.train), world.size, start.kept)
        finished.refuse_to_overwrite(out, start.folder, prepared.identity)
        if start.folder is None:
            zero_config.check_totals(layout.zero_settings, config, world.size, plan.total_steps)
    world.on_leader(lambda: preflight.before_run(config, layout, inputs, plan, start.step, world.device))

    history = _history(config, plan, prepared, data, start)
    with ExitStack() as stack:
        hardware = stack.enter_context(set_up_hardware(config, layout, data, prepared, plan, world, start.before))
        objective, engine = hardware.objective, hardware.engine
        resume.announce(start, config, plan, hardware.record, prepared.identity)
        if start.state is not None:
            with world.together():
                load_state(engine, start.state, start.kinds)
            engine.restored(start.counters)
        saver = Saver(out, world, engine, prepared, plan, history, hardware.record, config.save_total_limit, start.step)
        loop = Loop(
            config=config,
            plan=plan,
            world=world,
            engine=engine,
            stepper=hardware.stepper,
            evaluation=hardware.evaluation,
            history=history,
            saver=saver,
            sampler=Sampler(
                inputs.prompts,
                config.sample_max_new_tokens,
                history.plain_text,
                prepared.assets,
                objective,
                engine,
                world,
            ),
            trackers=stack.enter_context(closing(Trackers(config, start.step, world.leads))),
            stop=stop,
        )
        try:
            loop.run()
        finally:
            if world.leads and history.step > start.step:
                with suppress(OSError):  # A full disk has its own message, which this must not replace.
                    history.write(out)
                    write_plot(history, out)
        export_run(Destination(out), prepared, engine, world, config.merge_lora)
    history.finished, history.merged = True, config.merge_lora
    with world.together(), files.writing(out):
        if world.leads:
            history.write(out)
            if history.step == start.step:
                write_plot(history, out)
    logger.info("Finished at step %d. The model is in %s. Try it with: steadytune chat %s", history.step, out, out)
    return history.entries


def _history(config: Config, plan: Plan, prepared: PreparedModel, data: Prepared, start: resume.Start) -> History:
    before = start.trainer_state.get("steadytune", {})
    return History(
        plan=plan,
        identity=prepared.identity,
        step=start.step,
        entries=list(start.trainer_state.get("log_history", [])),
        resumes=before.get("resumes", []) + [start.step] * (0 < start.step < plan.total_steps),
        named_start=resume.named_start(config) or before.get("named_start"),
        plain_text=data.plain_text,
    )
