"""`steadytune eval`: measures a model or an adapter on data, on any engine, and can write its own answers."""

import logging
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..checkpoint import store
from ..checkpoint.run_state import RunState
from ..config import Config
from ..data.prepare import Prepared
from ..data.read.tokens import IGNORE_INDEX
from ..data.result_file import PREDICTION_FIELDS, ResultFile
from ..data.tokenized import pluralize
from ..distributed.world import World
from ..engines.layout import choose_layout
from ..errors import UserError
from ..model.generation import Answer, Generator
from ..model.loading.load import stored_dtype
from ..model.loading.quantized import check_quantization
from ..model.objective import Objective
from ..model.parameters import DTYPES, trainable_parameters
from ..model.prepare import prepare_model
from ..resume.given_adapter import check_given_adapter, resolve_adapter
from ..schedule import new_plan
from .answering import Answerer
from .hardware import build_engine, fit_to_device, joined_process, make_batcher
from .loop import evaluation_batches
from .preflight import Rows, read_inputs

logger = logging.getLogger(__name__)

_LEAST_NEW_TOKENS = 64
_PROGRESS_SECONDS = 30


class Tally(NamedTuple):
    rows: int
    exact: int
    stopped: int  # By themselves, before the limit.
    limit: int


class Scores(NamedTuple):
    loss: float
    accuracy: float  # The share of supervised tokens that the model ranks first.
    tokens: int
    predictions: Tally | None

    @property
    def perplexity(self) -> float:
        return torch.tensor(self.loss, dtype=torch.float64).exp().item()  # math.exp raises where this gives infinity.


@dataclass(frozen=True)
class Predictions:
    path: Path
    max_new_tokens: int | None

    @property
    def file(self) -> ResultFile:
        return ResultFile("--predictions", self.path, PREDICTION_FIELDS)

    def check(self, data: Prepared) -> None:
        """Raise if some rows have no whole answer to compare a prediction with."""
        counts = data.summary.counts
        if counts["text"]:
            raise UserError(f"--predictions needs rows with a prompt and an answer, and {counts['text']:,} are text.")
        if cut := counts["truncated"] + counts["nothing_to_learn"]:
            raise UserError(f"--predictions needs whole answers, and --model_max_length cuts {cut:,}. Leave it out.")

    def write(self, data: Prepared, answerer: Answerer) -> Tally:
        """Generate an answer for each row, write the predictions file, and return the counts. Every rank calls this."""
        questions, world = _questions(data), answerer.world
        texts = world.on_rank_zero(lambda: _texts(questions, data, answerer.generator))
        limit = self.max_new_tokens or max(2 * max(len(each.answer) for each in questions.values()), _LEAST_NEW_TOKENS)
        predicted = _predict(answerer, [each.prompt for each in questions.values()], limit)
        lines, exact = [], 0
        for index, row in enumerate(questions):
            own, prediction = texts[row], predicted[index]
            lines.append((row, own.prompt, own.answer, prediction.text, prediction.stopped))
            exact += own.intact and prediction.text == own.answer
        world.on_rank_zero(lambda: self.file.write(lines))
        return Tally(len(lines), exact, sum(answer.stopped for answer in predicted.values()), limit)


def saved_label_flags(folder: Path) -> dict[str, Any]:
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
        with world.fail_together():
            config = resolve_adapter(config)
        world.on_rank_zero(lambda: check_quantization(config))
        config = _with_stored_precision(config, world)
        with world.fail_together():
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
        for parameter in sorted(trainable_parameters(model.model).values(), key=torch.Tensor.numel)[1:]:
            parameter.requires_grad_(False)
        objective = Objective(model.model, model.mode)
        plan = new_plan(config, len(data.train), world.size, {"global_batch": 1})
        batcher = make_batcher(data.train, config.per_device_eval_batch_size, data, model, world)
        with closing(build_engine(objective, config, plan, world, layout)) as engine:
            totals = torch.zeros(2, dtype=torch.float64, device=world.device)
            for batch in evaluation_batches(batcher, config, world):
                for pack in batch.packs:
                    totals += engine.infer(partial(objective.score, pack.to(world.device)))
            loss, correct = world.all_reduce_sum(totals).tolist()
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


class _Question(NamedTuple):
    prompt: np.ndarray  # Token ids.
    answer: np.ndarray  # With its stop token.


class _Texts(NamedTuple):
    prompt: str
    answer: str
    intact: bool = True  # False where the answer was given as token ids that decode to broken characters.


def _questions(data: Prepared) -> dict[int, _Question]:
    """Split each row's tokens into a prompt and its last answer. Of a row's examples, the last holds that answer."""
    examples, questions = data.train, {}
    last_of_row = {row: index for index, row in enumerate(examples.rows.tolist())}
    for index in last_of_row.values():
        row, ids, labels = examples[index]
        start, end = examples.answer_starts[index], np.flatnonzero(labels != IGNORE_INDEX)[-1] + 1
        questions[row] = _Question(ids[:start], ids[start:end])
    return questions


def _texts(questions: dict[int, _Question], data: Prepared, generator: Generator) -> dict[int, _Texts]:
    """Return each row's prompt and answer as the data spells them, by row number.

    Decoding would not do: where a tokenizer loses characters, it loses the same ones from a prediction.
    """
    texts, changed = {}, []
    for row, source in data.source_texts():
        if row not in questions:
            continue
        start, ids = len(questions[row].prompt), questions[row].answer.tolist()
        answer = source.text_of_tokens(start, start + len(generator.before_stop(ids))).strip()
        texts[row] = _Texts(source.text_of_tokens(0, start), answer)
        if generator.decode_answer(ids).text != answer:
            changed.append(row)
    if changed:
        logger.warning(
            "The tokenizer does not decode %s back to the same text, so the model may be unable to match exactly. "
            'The first has "row": %d in the predictions.',
            pluralize(len(changed), "answer"),
            changed[0],
        )
    for row in questions.keys() - texts.keys():  # Rows of token ids.
        prompt = generator.tokenizer.decode(questions[row].prompt.tolist(), clean_up_tokenization_spaces=False)
        answer = generator.decode_answer(questions[row].answer.tolist()).text
        texts[row] = _Texts(prompt, answer, intact="\N{REPLACEMENT CHARACTER}" not in answer)
    return texts


def _predict(answerer: Answerer, prompts: Sequence[np.ndarray], limit: int) -> dict[int, Answer]:
    """Generate an answer of up to `limit` tokens to each prompt, logging progress. Return them by index."""
    predicted, reported = {}, time.monotonic()
    for index, answer in answerer.answers(prompts, limit):
        predicted[index] = answer
        if time.monotonic() - reported > _PROGRESS_SECONDS:
            reported = time.monotonic()
            logger.info("Answered %s of %s rows.", f"{len(predicted):,}", f"{len(prompts):,}")
    return predicted
