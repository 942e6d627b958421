"""Measures a model or an adapter on data, on any engine, and trains nothing."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..checkpoint import store
from ..checkpoint.run_state import RunState
from ..config import Config
from ..data.batching.batches import Batcher
from ..data.batching.pack import Pack
from ..data.batching.plan import Dealer
from ..engines.layout import choose_layout
from ..errors import UserError
from ..model.adapters import resolve_adapter
from ..model.kernels.loss import plain_loss
from ..model.objective import Objective
from ..model.parameters import trained
from ..model.prepare import prepare_model
from ..schedule import new_plan
from .hardware import fit_to_device, set_up_hardware
from .inputs import Rows, read_inputs
from .loop import evaluation_batches
from .process import joined_process


class Scores(NamedTuple):
    loss: float
    accuracy: float  # The share of supervised tokens that the model ranks first.
    tokens: int

    @property
    def perplexity(self) -> float:
        return torch.tensor(self.loss, dtype=torch.float64).exp().item()  # math.exp raises where this gives infinity.


def trained_with(folder: Path) -> dict[str, Any]:
    """The flags that decide the labels, as the run that wrote `folder` had them."""
    if store.is_ours(folder):
        raise UserError(f"{folder} is a checkpoint. Write its model first: steadytune checkpoint export {folder}")
    state = RunState.read(folder)
    return state.label_flags if state else {}


def evaluate(config: Config) -> Scores:
    with joined_process(config, builds_engine=True) as world:
        with world.together():
            config = resolve_adapter(config)
            layout = choose_layout(config, world.size)
        config = fit_to_device(config, layout, world.device)
        inputs = read_inputs(config, Rows(), world, full_report=False)
        examples = inputs.data.train
        model = prepare_model(config, inputs.architecture, inputs.tokenizer, inputs.data, world)
        _freeze_nearly_all(model.model)
        plan = new_plan(config, len(examples), world.size, {"global_batch": 1})
        totals = torch.zeros(2, dtype=torch.float64, device=world.device)
        with set_up_hardware(config, layout, inputs.data, model, plan, world, {}) as hardware:
            # With no budget each example goes alone, as the model's own forward pass needs.
            batcher = Batcher(examples, Dealer(world.size, budget=0, attention_parity=float("inf")), world.rank, False)
            for batch in evaluation_batches(batcher, config, world):
                for pack in batch.packs:
                    totals += hardware.engine.infer(partial(_score, hardware.objective, pack.to(world.device)))
        tokens = int(examples.supervised.sum())
        loss, correct = world.sum(totals).tolist()
        return Scores(loss / tokens, correct / tokens, tokens)


def _freeze_nearly_all(model: Any) -> None:
    """Engines keep fp32 weights and Adam's moments for whatever trains, and need at least one such parameter."""
    parameters = sorted(trained(model).values(), key=torch.Tensor.numel)
    for parameter in parameters[1:]:
        parameter.requires_grad_(False)


def _score(objective: Objective, pack: Pack) -> torch.Tensor:
    """The summed loss, and the number of correct tokens."""
    with objective.own_attention():
        logits = objective.inner(input_ids=pack.input_ids[None], use_cache=False).logits[0, pack.sources]
    correct = (logits.argmax(dim=1) == pack.targets) * pack.counts
    return torch.stack([plain_loss(logits, pack.targets, pack.counts), correct.sum()])
