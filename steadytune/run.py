"""Wires a run together: flags, data, model, starting point, engine, loop, export."""

import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from .checkpoint import files, finished, resume, store
from .checkpoint.gather import export_run
from .checkpoint.save import Saver
from .checkpoint.slices import load_state
from .config import Config
from .data.batches import Batcher
from .data.examples import Examples
from .data.plan import Dealer
from .data.prepare import Prepared
from .engines import zero_config
from .engines.base import Engine
from .engines.fsdp import FsdpEngine
from .engines.layout import Layout, choose_layout
from .engines.replicated import ReplicatedEngine
from .engines.zero import ZeroEngine, allows_fp16
from .errors import RunError, one_line
from .inputs import Inputs, read_inputs
from .loop import Loop
from .model.architecture import blocks
from .model.objective import Objective
from .model.prepare import Trainee, prepare_model
from .report import preflight
from .report.console import console, quiet_libraries
from .report.history import History
from .report.plot import write_plot
from .report.samples import Sampler
from .report.trackers import Trackers
from .schedule import Plan, new_plan
from .signals import StopRequest
from .watchdog import PEER_FAILED
from .world import World, join_world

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
            config = _fit_to_device(config, layout, world.device)
            inputs = read_inputs(config, world)
            trainee = prepare_model(config, inputs.architecture, inputs.tokenizer, inputs.data, world)
            if (entries := world.on_leader(lambda: finished.log_if_finished(config, trainee.identity))) is not None:
                return entries
            with StopRequest(world) as stop:  # Not earlier, so that a download can still be interrupted.
                return _train(config, layout, inputs, trainee, world, stop)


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


def _fit_to_device(config: Config, layout: Layout, device: torch.device) -> Config:
    if config.tf32 is not None and device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = config.tf32
    elif config.tf32:
        logger.info("--tf32 has no effect without a GPU.")
    if config.fp16 and layout.engine == "zero" and not allows_fp16(device):
        logger.warning("DeepSpeed refuses fp16 on this device, so the run uses bf16.")
        return replace(config, fp16=False, bf16=True)
    return config


def _train(
    config: Config, layout: Layout, inputs: Inputs, trainee: Trainee, world: World, stop: StopRequest
) -> list[dict[str, Any]]:
    out, data = Path(config.output_dir), inputs.data
    start = resume.find_start(config, trainee.identity, trainee.model, world)
    with world.together():
        plan = new_plan(config, len(data.train), world.size, start.kept)
        finished.refuse_to_overwrite(out, start.folder, trainee.identity)
        if start.folder is None:
            zero_config.check_totals(layout.zero_settings, config, world.size, plan.total_steps)
        units = blocks(trainee.model, config.fsdp_transformer_layer_cls_to_wrap) if layout.engine == "fsdp" else []
    hardware = {
        "layout": str(layout),
        "precision": config.precision,
        "per_device_batch": config.per_device_train_batch_size,
    }
    resume.announce(start, config, plan, hardware, trainee.identity)
    world.on_leader(lambda: preflight.before_run(config, layout, inputs, plan, start.step, world.device))

    history = _history(config, plan, trainee, data, start)
    objective = Objective(trainee.model, trainee.path)
    with ExitStack() as stack:
        engine = stack.enter_context(closing(_engine(objective, config, plan, world, layout, units)))
        if start.state is not None:
            with world.together():
                load_state(engine, start.state, start.kinds)
            engine.restored(start.counters)
        saver = Saver(out, world, engine, trainee, plan, history, hardware, config.save_total_limit, start.step)
        loop = Loop(
            config=config,
            plan=plan,
            world=world,
            engine=engine,
            training=_batcher(data.train, config.per_device_train_batch_size, data, trainee, world),
            evaluation=_batcher(data.eval, config.per_device_eval_batch_size, data, trainee, world)
            if data.eval
            else None,
            history=history,
            saver=saver,
            sampler=Sampler(
                inputs.prompts, config.sample_max_new_tokens, history.plain_text, trainee.card, objective, engine, world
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
        export_run(out, trainee, engine, world, config.merge_lora)
    history.finished, history.merged = True, config.merge_lora
    with world.together(), files.writing(out):
        if world.leads:
            history.write(out)
            if history.step == start.step:
                write_plot(history, out)
    logger.info("Finished at step %d. The model is in %s. Try it with: steadytune chat %s", history.step, out, out)
    return history.entries


def _history(config: Config, plan: Plan, trainee: Trainee, data: Prepared, start: resume.Start) -> History:
    before = start.trainer_state.get("steadytune", {})
    return History(
        plan=plan,
        identity=trainee.identity,
        step=start.step,
        entries=list(start.trainer_state.get("log_history", [])),
        resumes=before.get("resumes", []) + [start.step] * (0 < start.step < plan.total_steps),
        named_start=resume.named_start(config) or before.get("named_start"),
        plain_text=data.plain_text,
    )


def _engine(
    objective: Objective, config: Config, plan: Plan, world: World, layout: Layout, units: list[torch.nn.Module]
) -> Engine:
    if layout.engine == "zero":
        return ZeroEngine(objective, config, plan, world, layout)
    if layout.engine == "fsdp":
        return FsdpEngine(objective, config, plan, world, layout, units)
    return ReplicatedEngine(objective, config, plan, world)


def _batcher(examples: Examples, per_device: int, data: Prepared, trainee: Trainee, world: World) -> Batcher:
    # A block costs about 24 h^2 a token, and causal attention 2 h for each token of the example.
    parity = 12 * trainee.card.config.get_text_config().hidden_size
    budget = per_device * data.max_length if trainee.path.packed else 0  # With no room, each example goes alone.
    return Batcher(examples, Dealer(world.size, budget, parity), world.rank, trainee.path.share)
