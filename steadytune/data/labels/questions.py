"""Splits a conversation into its supervised answers, each with the prompt that a server would send for it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..read.shapes import Conversation
from ..read.tools import Message
from ..read.turns import is_answer
from ..summary import Summary
from .answers import Rendered
from .encode import Encoder, PreparedChat

Call = dict[str, Any]  # A tool call in transformers' form.


class Question(NamedTuple):
    """A prompt to generate from, and the answer to compare the result with. The answer includes its stop token."""

    turn: int  # The answer's index among its row's messages.
    prompt_ids: np.ndarray
    answer_ids: np.ndarray
    prompt: str  # The texts are the row's own. Decoding the ids gives them back only if the tokenizer is exact.
    answer: str | None  # None if the row has no answer.
    calls: Sequence[Call] = ()
    write_calls: Callable[[Sequence[Call]], str] = str  # Returns the text of an answer that makes only these calls.
    intact: bool = True  # False where the answer was given as token ids that decode to broken characters.


class QuestionFinder(Encoder):
    def questions(self, conversation: Conversation) -> Iterator[Question]:
        """Yield a question for each of the conversation's answers that training would put loss on, in order."""
        turns = len(conversation.messages)
        if self._has_rendered_prompt(conversation):
            question = self._question(turns - 1, self._with_completion(conversation), escaped=False)
            yield question._replace(answer=None) if conversation.unanswered else question
            return
        prepared = self._prepare_chat(conversation, Summary())
        dropped = turns - len(conversation.messages)  # Answers that the conversation opened with.
        for index, message in enumerate(prepared.chat.messages):
            if is_answer(message):
                question = self._question(dropped + index, _render_turn(prepared, index, message), prepared.escaped)
                yield question._replace(
                    answer=None if conversation.unanswered else question.answer,
                    calls=message.get("tool_calls", ()),
                    write_calls=partial(self._write_calls, prepared, index),
                )

    def _question(self, turn: int, rendered: Rendered, escaped: bool) -> Question:
        """Tokenize a text that has one answer, and split it there."""
        (example,) = self._labeller.examples([rendered], escaped, Summary())
        ids, (span,) = np.asarray(example.ids, np.int32), rendered.spans
        start, end = example.answer_start, example.ranges[-1][1]
        texts = rendered.text[: span.start], rendered.text[span.start : span.end]
        prompt, answer = map(self._literals.unescape, texts)
        return Question(turn, ids[:start], ids[start:end], prompt, answer)

    def _write_calls(self, prepared: PreparedChat, index: int, calls: Sequence[Call]) -> str:
        rendered = _render_turn(prepared, index, {"role": "assistant", "content": "", "tool_calls": list(calls)})
        (span,) = rendered.spans
        return self._literals.unescape(rendered.text[span.start : span.end])


def _render_turn(prepared: PreparedChat, index: int, answer: Message) -> Rendered:
    """Render the messages before `index` as a prompt, and `answer` after it."""
    history = [message | {"weight": 0} if is_answer(message) else message for message in prepared.chat.messages[:index]]
    (rendered,) = prepared.finder.find(prepared.chat._replace(messages=[*history, answer]))
    return rendered
