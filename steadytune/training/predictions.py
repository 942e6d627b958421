"""`steadytune eval --predictions`: the model's own answer to each row, beside the row's."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..data.prepare import Prepared
from ..data.read.tokens import IGNORED
from ..data.result_file import PREDICTION_FIELDS, ResultFile
from ..data.tokenized import counted
from ..errors import UserError
from ..model.generation import Answer, Generator
from .answering import Answerer

logger = logging.getLogger(__name__)

_LEAST_NEW_TOKENS = 64
_PROGRESS_SECONDS = 30


class Question(NamedTuple):
    row: int
    prompt: np.ndarray
    answer: np.ndarray  # With its stop token.


class Texts(NamedTuple):
    prompt: str
    answer: str
    intact: bool = True  # False where the answer was given as token ids that decode to broken characters.


class Tally(NamedTuple):
    rows: int
    exact: int
    stopped: int  # By themselves, before the limit.
    limit: int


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
        limit = self.max_new_tokens or max(2 * max(len(each.answer) for each in questions), _LEAST_NEW_TOKENS)
        predicted = _predict(answerer, questions, limit)
        lines, exact = [], 0
        for index, question in enumerate(questions):
            own, prediction = texts[question.row], predicted[index]
            lines.append((question.row, own.prompt, own.answer, prediction.text, prediction.stopped))
            exact += own.intact and prediction.text == own.answer
        world.on_rank_zero(lambda: self.file.write(lines))
        return Tally(len(lines), exact, sum(answer.stopped for answer in predicted.values()), limit)


def _questions(data: Prepared) -> list[Question]:
    """Split each row's tokens into a prompt and its last answer. Of a row's examples, the last holds that answer."""
    examples, questions = data.train, []
    last_of_row = {row: index for index, row in enumerate(examples.rows.tolist())}
    for index in last_of_row.values():
        row, ids, labels = examples[index]
        start, end = examples.answer_starts[index], np.flatnonzero(labels != IGNORED)[-1] + 1
        questions.append(Question(row, ids[:start], ids[start:end]))
    return questions


def _texts(questions: Sequence[Question], data: Prepared, generator: Generator) -> dict[int, Texts]:
    """Return each row's prompt and answer as the data spells them, by row number.

    Decoding would not do: where a tokenizer loses characters, it loses the same ones from a prediction.
    """
    by_row = {question.row: question for question in questions}
    texts, changed = {}, []
    for row, source in data.source_texts():
        if row not in by_row:
            continue
        start, ids = len(by_row[row].prompt), by_row[row].answer.tolist()
        answer = source.of_tokens(start, start + len(generator.before_stop(ids))).strip()
        texts[row] = Texts(source.of_tokens(0, start), answer)
        if generator.read(ids).text != answer:
            changed.append(row)
    if changed:
        logger.warning(
            "The tokenizer does not decode %s back to the same text, so the model may be unable to match exactly. "
            'The first has "row": %d in the predictions.',
            counted(len(changed), "answer"),
            changed[0],
        )
    for row in by_row.keys() - texts.keys():  # Rows of token ids.
        prompt = generator.tokenizer.decode(by_row[row].prompt.tolist(), clean_up_tokenization_spaces=False)
        answer = generator.read(by_row[row].answer.tolist()).text
        texts[row] = Texts(prompt, answer, intact="\N{REPLACEMENT CHARACTER}" not in answer)
    return texts


def _predict(answerer: Answerer, questions: Sequence[Question], limit: int) -> dict[int, Answer]:
    """Generate an answer of up to `limit` tokens to each question, logging progress. Return them by index."""
    predicted, reported = {}, time.monotonic()
    for index, answer in answerer.answers([each.prompt for each in questions], limit):
        predicted[index] = answer
        if time.monotonic() - reported > _PROGRESS_SECONDS:
            reported = time.monotonic()
            logger.info("Answered %s of %s rows.", f"{len(predicted):,}", f"{len(questions):,}")
    return predicted
