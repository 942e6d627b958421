"""Generates each supervised answer of the data from its served prompt, and counts those that are right."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..data.labels.questions import Question
from ..data.labels.token_labels import ranges_of
from ..data.prepare import Prepared
from ..data.read.tokens import IGNORE_INDEX
from ..data.tokenized import pluralize
from ..errors import UserError
from ..model.generation import Answer, Generator
from ..report.progress import CountProgress
from .answering import Answerer
from .scoring import count_right_calls, is_exact, without_stop

logger = logging.getLogger(__name__)

Prediction = dict[str, Any]  # A line of --predictions.
_LEAST_NEW_TOKENS = 64
_NEW_TOKENS_WITHOUT_ANSWER = 256


def check_answers(data: Prepared, allows_text: bool) -> None:
    """Raise if rows have no whole answer to compare a prediction with, and warn if answers may have been missed."""
    counts = data.summary.counts
    if counts["unanswered"] and data.summary.unused:
        rows = pluralize(counts["unanswered"], "row")
        logger.warning("No answer was found in %s. If an unused field holds it, give --columns output=FIELD.", rows)
    if counts["text"] and not allows_text:
        raise UserError(f"--predictions needs rows with a prompt and an answer, and {counts['text']:,} are text.")
    if counts["text"] < counts["rows"] and (cut := counts["truncated"] + counts["nothing_to_learn"]):
        raise UserError(
            f"Scoring predictions needs whole answers, and --model_max_length cuts {pluralize(cut, 'row')}. Leave it "
            "out, or give --max_new_tokens 0 for the loss alone."
        )


def predict(data: Prepared, answerer: Answerer, max_new_tokens: int | None) -> tuple[list[Prediction], dict[str, int]]:
    """Return a prediction for each of the data's questions, and the counts of them. Every rank calls this."""
    generator = answerer.generator
    questions = _questions(data, generator)
    needed = (_NEW_TOKENS_WITHOUT_ANSWER if each.answer is None else 2 * len(each.answer_ids) for _, each in questions)
    limit = max_new_tokens or max([_LEAST_NEW_TOKENS, *needed])
    generated = _generate(answerer, [question.prompt_ids for _, question in questions], limit)
    stop_texts = [generator.tokenizer.decode([token]) for token in generator.stops]
    lines, counts, undecodable = [], Counter(answers=0, exact=0, unanswered=0, stopped=0), []
    for (row, question), (text, stopped) in zip(questions, generated, strict=True):
        answer = question.answer and without_stop(question.answer, stop_texts)
        line = {"row": row, "turn": question.turn, "prompt": question.prompt, "answer": answer}
        lines.append(line | {"prediction": text, "stopped": stopped})
        counts.update(stopped=int(stopped), unanswered=int(answer is None))
        if answer is None:
            continue
        exact = question.intact and is_exact(text, answer, bool(question.calls))
        counts.update(answers=1, exact=int(exact))
        if question.calls:
            right = len(question.calls) if exact else count_right_calls(text, question, stop_texts)
            counts.update(calls=len(question.calls), right_calls=right)
        if generator.decode_answer(question.answer_ids.tolist()).text != answer:
            undecodable.append(row)
    if undecodable:
        logger.warning(
            "The tokenizer does not decode %s back to the same text, so the model may be unable to match exactly. "
            'The first has "row": %d in the predictions.',
            pluralize(len(undecodable), "answer"),
            undecodable[0],
        )
    return lines, {**counts, "max_new_tokens": limit}


def _questions(data: Prepared, generator: Generator) -> list[tuple[int, Question]]:
    """Return the questions of the data's conversations and of its rows of token ids, each with its row, in order."""
    questions = list(data.questions())
    conversations = {row for row, _ in questions}
    least_prompt = 2 if data.summary.counts["text"] else 1  # Only the first token of plain text has no loss.
    for index in np.flatnonzero(data.train.prompt_lengths >= least_prompt):
        row, ids, labels = data.train[index]
        if row not in conversations:
            questions += [(row, question) for question in _token_questions(ids, labels, generator)]
    return sorted(questions, key=lambda each: each[0])


def _token_questions(ids: np.ndarray, labels: np.ndarray, generator: Generator) -> Iterator[Question]:
    """Yield a question for each run of tokens that have loss."""
    for turn, (start, end) in enumerate(ranges_of(labels != IGNORE_INDEX)):
        prompt = generator.tokenizer.decode(ids[:start].tolist(), clean_up_tokenization_spaces=False)
        answer = generator.decode_answer(ids[start:end].tolist()).text
        intact = "\N{REPLACEMENT CHARACTER}" not in answer
        yield Question(turn, ids[:start], ids[start:end], prompt, answer, intact=intact)


def _generate(answerer: Answerer, prompts: Sequence[np.ndarray], limit: int) -> list[Answer]:
    """Generate an answer of up to `limit` tokens to each prompt, logging progress."""
    generated, progress = {}, CountProgress("Generated %s of %s answers.", len(prompts))
    for index, answer in answerer.answers(prompts, limit):
        generated[index] = answer
        progress.advance(1)
    return [generated[index] for index in range(len(prompts))]
