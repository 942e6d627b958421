"""The export at the end of a run: rank 0 writes, and the others send it their slices of one tensor at a time."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist

from ..checkpoint.destination import Destination
from ..checkpoint.format import owned
from ..config import Config
from ..data.examples import Examples
from ..distributed.world import World
from ..engines.interface import Engine
from ..errors import RunError, type_and_message
from ..model.objective import Objective
from ..model.parameters import DTYPES
from ..model.prepare import PreparedModel
from ..state import Slice
from .card import RunFacts
from .check import Checker
from .check_batch import CheckBatch, Reference
from .exporter import Exporter, Notes
from .weights import ModelTensors, Weights, export_dtype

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
    batch, reference = None, None
    if examples is not None:
        # Every rank runs the same tokens, so they fail alike, and none is left inside a collective.
        with world.fail_together(), _as_run_error():
            batch = CheckBatch.of(prepared.assets, examples)
            reference = run_in_engine(batch, engine, world, config, objective)
    checker = Checker(prepared.assets, prepared.base, batch, world.device)
    if reference and facts.state.first_probe_loss is not None:
        checker.gain_limit = abs(facts.state.first_probe_loss - float(reference.outputs.losses.mean()))
    exporter = Exporter(prepared.assets, prepared.base, facts, checker, export_dtype(config.export_dtype))

    def write_export(weights: Weights) -> Notes:
        model, shapes, constants = prepared.model, prepared.shapes, prepared.constants
        if prepared.adapter is None:
            whole = ModelTensors(model, shapes, weights, constants, prepared.base.tensor_names or {})
            return exporter.write_model(out, whole, reference, DTYPES[config.precision])
        tensors = {name: weights(name) for name in shapes} | constants
        notes = exporter.write_adapter(out, model, tensors, reference, config.merge_lora)
        if config.merge_lora:
            merge_notes = exporter.write_merged(out.inside("merged"), prepared.adapter, tensors)
            if "Precision" in merge_notes:
                notes["Precision"] = f"{notes.get('Precision', '')} {merge_notes['Precision']}".strip()
        return notes

    return _write_on_rank_zero(write_export, prepared, engine, world)


@contextmanager
def _as_run_error() -> Iterator[None]:
    """Turn any failure into one that the ranks can agree on, so that they can still save the weights together."""
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        logger.debug("The export failed.", exc_info=True)
        raise RunError(f"The export failed ({type_and_message(error)}).") from error


def run_in_engine(batch: CheckBatch, engine: Engine, world: World, config: Config, objective: Objective) -> Reference:
    """Run the engine's model on the batch, and return its outputs. Every rank calls this."""

    def row_logits(ids: torch.Tensor) -> torch.Tensor:
        with objective.own_attention():
            return objective.inner(input_ids=ids[None].to(world.device), use_cache=False).logits[0]

    outputs = batch.reduce_logits(engine.infer(partial(row_logits, ids)) for ids in batch.ids)
    # bitsandbytes may multiply in 16 bits, whatever the run's precision.
    is_rounded = config.precision != "fp32" or config.q_lora or torch.backends.cuda.matmul.allow_tf32
    return Reference(outputs, exact=not is_rounded, on_cpu=world.device.type == "cpu")


def _write_on_rank_zero(write: Callable[[Weights], Notes], model: PreparedModel, engine: Engine, world: World) -> Notes:
    """Call `write` on rank 0, while the other ranks send their slices of each weight that it asks for."""
    local_slices = {part.name: part for part in owned(engine, "weight")}
    spans = world.all_gather({name: (part.start, len(part)) for name, part in local_slices.items()})

    def gather_weight(name: str) -> torch.Tensor:
        flat = torch.empty(math.prod(model.shapes[name]))
        holders = [(rank, *each[name]) for rank, each in enumerate(spans) if name in each]
        if sum(size for *_, size in holders) != len(flat):
            raise RunError(f"The export failed: the ranks do not hold all of {name}.")
        world.broadcast(name)
        for rank, start, size in holders:
            if rank:
                dist.recv(flat[start : start + size], rank, group=world.control)
            else:
                _copy_slice_to(local_slices[name], flat[start : start + size])
        return flat.view(model.shapes[name])

    # The others are released whatever becomes of rank 0, so this block may hold collectives.
    with world.fail_together():
        if world.is_rank_zero:
            try:
                with _as_run_error():
                    return write(gather_weight)
            finally:
                world.broadcast(None)
        while name := world.broadcast(""):
            if name in local_slices:
                part = local_slices[name]
                dist.send(_copy_slice_to(part, torch.empty(len(part))), 0, group=world.control)
    return {}


def _copy_slice_to(part: Slice, target: torch.Tensor) -> torch.Tensor:
    for piece in part.pieces():
        target[piece.start - part.start : piece.stop - part.start] = piece.read()
    return target
