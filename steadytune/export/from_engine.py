"""The export at the end of a run: rank 0 writes, and the others send it their slices of one tensor at a time."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist

from ..checkpoint.destination import Destination
from ..checkpoint.slices import owned
from ..config import Config
from ..data.examples import Examples
from ..distributed.world import World
from ..engines.interface import Engine
from ..errors import RunError, with_type
from ..model.objective import Objective
from ..model.parameters import DTYPES
from ..model.prepare import PreparedModel
from ..state import Slice
from .card import RunFacts
from .check import Checker
from .exporter import Exporter, Notes
from .probe import Expected, Probe
from .rounding import export_dtype
from .weights import Weights

logger = logging.getLogger(__name__)


def export_run(
    out: Destination,
    prepared: PreparedModel,
    engine: Engine,
    world: World,
    config: Config,
    objective: Objective,
    facts: RunFacts,
    examples: Examples | None,
) -> Notes:
    """Export the engine's model, and check it on some of `examples`. With None, nothing is checked.

    Every rank calls this, and gets a `RunError` if anything fails. Only rank 0 gets the notes.
    """
    probe, expected, notes = None, None, {}
    if examples is not None:
        # Every rank runs the same tokens, so they fail alike, and none is left inside a collective.
        with world.together(), _as_run_error():
            probe = Probe.of(prepared.assets, examples)
            expected = outputs_in_engine(probe, engine, world, config, objective)
    checker = Checker(prepared.assets, prepared.base, probe, world.device)
    if expected and facts.state.first_probe_loss is not None:
        checker.most_gain = abs(facts.state.first_probe_loss - float(expected.outputs.losses.mean()))
    exporter = Exporter(prepared.assets, prepared.base, facts, checker, export_dtype(config.export_dtype))

    def write(weights: Weights) -> None:
        model, shapes, constants = prepared.model, prepared.shapes, prepared.constants
        if prepared.adapter is None:
            notes.update(
                exporter.write_model(out, model, shapes, weights, constants, expected, DTYPES[config.precision])
            )
            return
        tensors = {name: weights(name) for name in shapes} | constants
        notes.update(exporter.write_adapter(out, model, tensors, expected, config.merge_lora))
        if config.merge_lora:
            of_merge = exporter.write_merged(out.inside("merged"), prepared.adapter, tensors)
            if "Precision" in of_merge:
                notes["Precision"] = f"{notes.get('Precision', '')} {of_merge['Precision']}".strip()

    _with_weights(write, prepared, engine, world)
    return notes


@contextmanager
def _as_run_error() -> Iterator[None]:
    """Turn any failure into one that the ranks can agree on, so that they can still save the weights together."""
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        logger.debug("The export failed.", exc_info=True)
        raise RunError(f"The export failed ({with_type(error)}).") from error


def outputs_in_engine(probe: Probe, engine: Engine, world: World, config: Config, objective: Objective) -> Expected:
    """Run the engine's model on the probe. Every rank calls this."""

    def forward(ids: torch.Tensor) -> torch.Tensor:
        with objective.own_attention():
            return objective.inner(input_ids=ids[None].to(world.device), use_cache=False).logits[0]

    outputs = probe.outputs(engine.infer(partial(forward, ids)) for ids in probe.ids)
    # bitsandbytes may multiply in 16 bits, whatever the run's precision.
    rounds = config.precision != "fp32" or config.q_lora or torch.backends.cuda.matmul.allow_tf32
    return Expected(outputs, exact=not rounds, on_cpu=world.device.type == "cpu")


def _with_weights(write: Callable[[Weights], None], prepared: PreparedModel, engine: Engine, world: World) -> None:
    own = {part.name: part for part in owned(engine, "weight")}
    spans = world.gather({name: (part.start, len(part)) for name, part in own.items()})

    def weights(name: str) -> torch.Tensor:
        whole = torch.empty(math.prod(prepared.shapes[name]))
        holders = [(rank, *each[name]) for rank, each in enumerate(spans) if name in each]
        if sum(size for *_, size in holders) != len(whole):
            raise RunError(f"The export failed: the ranks do not hold all of {name}.")
        world.broadcast(name)
        for rank, start, size in holders:
            if rank:
                dist.recv(whole[start : start + size], rank, group=world.control)
            else:
                _read_to_host(own[name], whole[start : start + size])
        return whole.view(prepared.shapes[name])

    # The others are released whatever becomes of rank 0, so this block may hold collectives.
    with world.together():
        if world.is_rank_zero:
            try:
                with _as_run_error():
                    write(weights)
            finally:
                world.broadcast(None)
        else:
            while name := world.broadcast(""):
                if name in own:
                    dist.send(_read_to_host(own[name], torch.empty(len(own[name]))), 0, group=world.control)


def _read_to_host(part: Slice, target: torch.Tensor) -> torch.Tensor:
    for piece in part.pieces():
        target[piece.start - part.start : piece.stop - part.start] = piece.read()
    return target
