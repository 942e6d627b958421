"""Measures a model or an adapter on data, on any engine, and trains nothing."""

import logging
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..checkpoint import store
from ..checkpoint.run_state import RunState
from ..config import Config
from ..distributed.world import World
from ..engines.layout import choose_layout
from ..errors import UserError
from ..model.loading.load import stored_dtype
from ..model.loading.quantized import check_quantization
from ..model.objective import Objective
from ..model.parameters import DTYPES, trained
from ..model.prepare import prepare_model
from ..resume.given_adapter import check_given_adapter, resolve_adapter
from ..schedule import new_plan
from .answering import Answerer
from .hardware import build_engine, fit_to_device, make_batcher
from .inputs import Rows, read_inputs
from .loop import evaluation_batches
from .predictions import Predictions, Tally
from .process import joined_process

logger = logging.getLogger(__name__)


class Scores(NamedTuple):
    loss: float
    accuracy: float  # The share of supervised tokens that the model ranks first.
    tokens: int
    predictions: Tally | None

    @property
    def perplexity(self) -> float:
        return torch.tensor(self.loss, dtype=torch.float64).exp().item()  # math.exp raises where this gives infinity.


def trained_with(folder: Path) -> dict[str, Any]:
    """Return the flags that decide the labels, as the run that exported the model in `folder` had them."""
    if store.is_ours(folder):
        raise UserError(f"{folder} is a checkpoint. Write its model first: steadytune checkpoint export {folder}")
    state = RunState.of_model(folder)
    return state.label_flags if state else {}


def evaluate(config: Config, predictions: Predictions | None) -> Scores:
    """Return the model's loss and token accuracy on the data, and write `predictions` if they are asked for."""
    with joined_process(config, builds_engine=True) as world:
        if predictions:
            world.on_rank_zero(lambda: predictions.file.check(config))
        with world.together():
            config = resolve_adapter(config)
        world.on_rank_zero(lambda: check_quantization(config))
        config = _with_stored_precision(config, world)
        with world.together():
            layout = choose_layout(config, world.size)
        config = fit_to_device(config, layout, world.device)
        inputs = read_inputs(config, Rows(), world, full_report=False, purpose="evaluation")
        data = inputs.data
        if predictions:
            world.on_rank_zero(lambda: predictions.check(data))

        model = prepare_model(config, inputs.architecture, inputs.tokenizer, data, world)
        world.on_rank_zero(lambda: check_given_adapter(config, model.identity.model))
        logger.info("%-11s %s", "Path", model.mode)
        # Engines keep fp32 weights and optimizer state for whatever trains, and need at least one such parameter.
        for parameter in sorted(trained(model.model).values(), key=torch.Tensor.numel)[1:]:
            parameter.requires_grad_(False)
        objective = Objective(model.model, model.mode)
        plan = new_plan(config, len(data.train), world.size, {"global_batch": 1})
        batcher = make_batcher(data.train, config.per_device_eval_batch_size, data, model, world)
        with closing(build_engine(objective, config, plan, world, layout)) as engine:
            totals = torch.zeros(2, dtype=torch.float64, device=world.device)
            for batch in evaluation_batches(batcher, config, world):
                for pack in batch.packs:
                    totals += engine.infer(partial(objective.score, pack.to(world.device)))
            loss, correct = world.sum(totals).tolist()
            answerer = Answerer(model.assets, objective, engine, world, config.per_device_eval_batch_size)
            tally = predictions.write(data, answerer) if predictions else None
        tokens = int(data.train.supervised.sum())
        return Scores(loss / tokens, correct / tokens, tokens, tally)


def _with_stored_precision(config: Config, world: World) -> Config:
    """Return `config` with the 16-bit precision that the model is stored in, on a GPU and if no flag says otherwise.

    For an adapter, `config` names its base as the model.
    """
    if world.device.type != "cuda" or config.precision != "fp32":
        return config
    name = config.model_name_or_path
    dtype = world.on_rank_zero(lambda: stored_dtype(name, config.cache_dir, config.model_revision))
    allowed = [precision for precision in ("bf16", "fp16") if precision not in config.given]
    stored = next((precision for precision in allowed if DTYPES[precision] == dtype), None)
    if stored is None:
        return config
    logger.info("Computing in %s, as %s is stored. For fp32, give --%s False.", stored, name, stored)
    return replace(config, bf16=stored == "bf16", fp16=stored == "fp16")
