"""Finds the answers in a rendered conversation by comparing renderings, never by searching for their text."""

import re
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate
from os.path import commonprefix
from typing import NamedTuple

from ..read.records import BadRow
from ..read.shapes import is_answer
from ..read.tools import Message
from .chat_format import REASONING_TAGS, ChatFormat, Tools, any_of, mark
from .dropped import check_nothing_dropped

_LAYOUT_MESSAGES = 64
_REASONING = re.compile(any_of(REASONING_TAGS))


class Span(NamedTuple):
    """Characters start:end are an answer and its closing; the closing begins at `body_end`."""

    start: int
    body_end: int
    end: int


class Rendered(NamedTuple):
    text: str
    spans: list[Span]


class _Layout(NamedTuple):
    """The template's own text around the messages, and how far each answer's span reaches into it."""

    between: list[str]
    answers: list[tuple[int, int, int]]  # message index, characters before it, characters after it


class AnswerFinder:
    def __init__(self, chat: ChatFormat, fits: Callable[[str], bool]) -> None:
        """`fits` tells whether a text is short enough for anything after it to survive truncation."""
        self.chat, self._fits = chat, fits
        self._layout = lru_cache(maxsize=1024)(self._learn_layout)

    def find(self, messages: list[Message], tools: Tools, counts: Counter[str]) -> list[Rendered]:
        """The examples of a conversation, the whole of it last. Each answer has a span in exactly one."""
        if not tools and len(messages) <= _LAYOUT_MESSAGES and all(len(message) == 2 for message in messages):
            layout = self._layout(tuple(message["role"] for message in messages))
            if layout and (rendered := _fill(layout, messages, self.chat.render(messages))):
                return [rendered]
        messages = self.chat.spell_calls(messages)
        check_nothing_dropped(self.chat, messages, tools)
        return self.compare(messages, tools, counts)

    def compare(self, messages: list[Message], tools: Tools, counts: Counter[str]) -> list[Rendered]:
        """Renders the conversation up to each answer, which is how the model meets that answer in use."""
        whole, earlier = Rendered(self.chat.render(messages, tools), []), []
        answers = [index for index, message in enumerate(messages) if is_answer(message)]
        for number, index in enumerate(answers, 1):
            text = self.chat.render(messages[: index + 1], tools) if index + 1 < len(messages) else whole.text
            span = self._last_answer(text, messages[: index + 1], tools)
            counts["answers_cut"] += _is_cut(messages[index], text[span.start :])
            if whole.text.startswith(text[: span.end]):
                whole.spans.append(span)
            elif whole.text.startswith(text[: span.body_end] + self.chat.inner_closing):
                whole.spans.append(span._replace(end=span.body_end + len(self.chat.inner_closing)))
            else:
                earlier.append(Rendered(text, [span]))
            # The work grows with the square of the turns, so it stops where truncation takes the rest anyway.
            if number % 16 == 0 and messages[index - 1]["role"] == "user" and not self._fits(text[: span.start]):
                break
        return [*earlier, whole]

    def _last_answer(self, text: str, messages: list[Message], tools: Tools) -> Span:
        chat = self.chat
        prompt = chat.render(messages[:-1], tools, prompt=True) if len(messages) > 1 else ""
        prompted = bool(prompt) and text.startswith(prompt)
        start = len(prompt)
        # Some templates have a generation prompt after a user's turn, but none after a tool's result.
        if not (prompted and chat.has_prompt) or (
            messages[-2]["role"] != "user" and prompt == chat.render(messages[:-1], tools)
        ):
            own = self._own_start(text, messages, tools)
            # Without a generation prompt the model writes the space before its answer, but not a role's header.
            start = start if prompted and start <= own and not text[start:own].strip() else own
        end = len(text) - len(chat.trailing) if text.endswith(chat.trailing) else len(text.rstrip())
        if end <= start:
            raise BadRow(f"the template {chat.template.name} writes nothing for turn {len(messages)}")
        return Span(start, end - len(chat.closing) if text.endswith(chat.closing, start, end) else end, end)

    def _own_start(self, text: str, messages: list[Message], tools: Tools) -> int:
        """Where the text starts to depend on the last message."""
        history, start = messages[:-1], len(text)
        for stand_in in (mark(0), "x"):  # An answer can begin like one of these, but not like both.
            other = self.chat.render([*history, {"role": "assistant", "content": stand_in}], tools)
            start = min(start, len(commonprefix([text, other])))  # noqa: RUF071 - these are not paths
        for token in self.chat.added.finditer(text, max(0, start - 64), start + 64):
            if token.start() < start < token.end():
                start = token.start()
        if history and history[-1]["role"] != "assistant":
            changed = {**history[-1], "content": history[-1]["content"] + mark(0)}
            after_prompt = self.chat.render([*history[:-1], changed, messages[-1]], tools).rpartition(mark(0))[2]
            if len(text) - start > len(after_prompt):
                raise BadRow(
                    f"the template {self.chat.template.name} does not keep turn {len(messages)} apart from its prompt"
                )
        return start

    def _learn_layout(self, roles: tuple[str, ...]) -> _Layout | None:
        """Compares renderings once for a sequence of roles, so that most rows need only one rendering."""
        messages = [{"role": role, "content": mark(index)} for index, role in enumerate(roles)]
        answers = [index for index, role in enumerate(roles) if role == "assistant"]
        if answers[0] == 0 or "tool" in roles:
            return None
        try:
            *earlier, (text, spans) = self.compare(messages, [], Counter())
            # Where the generation prompt writes more than the header, the span depends on how an answer begins.
            prompted = text.startswith(self.chat.render(messages[: answers[0]], prompt=True))
        except BadRow:
            return None
        pieces = re.split(f"({any_of(message['content'] for message in messages)})", text)
        if earlier or not prompted or len(spans) < len(answers) or pieces[1::2] != [m["content"] for m in messages]:
            return None
        ends = list(accumulate(map(len, pieces)))
        if any(span.body_end != ends[2 * index + 1] for index, span in zip(answers, spans, strict=True)):
            return None
        reaches = [
            (index, ends[2 * index] - span.start, span.end - span.body_end)
            for index, span in zip(answers, spans, strict=True)
        ]
        return _Layout(pieces[::2], reaches)


def _fill(layout: _Layout, messages: list[Message], text: str) -> Rendered | None:
    """The spans, if the real rendering is the layout with the messages in it, all as they are or all trimmed."""
    pieces = [""] * (2 * len(messages) + 1)
    pieces[::2] = layout.between
    pieces[1::2] = [message["content"] for message in messages]
    if "".join(pieces) != text:
        pieces[1::2] = [message["content"].strip() for message in messages]
        if "".join(pieces) != text:
            return None
    ends = list(accumulate(map(len, pieces)))
    spans = [
        Span(ends[2 * i] - before, ends[2 * i + 1], ends[2 * i + 1] + after) for i, before, after in layout.answers
    ]
    return Rendered(text, spans)


def _is_cut(answer: Message, written: str) -> bool:
    parts = [*_REASONING.split(answer["content"]), answer.get("reasoning_content", "")]
    return any(part.strip() not in written for part in parts)
