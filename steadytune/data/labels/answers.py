"""Finds the answers in a rendered conversation by comparing renderings, never by searching for their text."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from os.path import commonprefix
from typing import NamedTuple

from ..read.records import BadRow
from ..read.tools import Message
from ..read.turns import is_answer
from .chat_format import REASONING_TAGS, ChatFormat, Tools, any_of, mark
from .dropped import check_nothing_dropped

_LAYOUT_MESSAGES = 64
_FEW_MESSAGES = 16  # Up to here, rendering all that comes before each answer costs less than avoiding it.
_REASONING = re.compile(any_of(REASONING_TAGS))


class Span(NamedTuple):
    """Characters start:end are an answer and its closing; the closing begins at `body_end`."""

    start: int
    body_end: int
    end: int

    def moved(self, by: int) -> "Span":
        return Span(self.start + by, self.body_end + by, self.end + by)


class Rendered(NamedTuple):
    """`spans` carry loss, but for the parts of them that are in `left_out`."""

    text: str
    spans: list[Span]
    left_out: Sequence[Span] = ()


class _Layout(NamedTuple):
    """The template's own text around the messages, and how far each answer's span reaches into it."""

    between: list[str]
    answers: list[tuple[int, int, int]]  # message index, characters before it, characters after it


class AnswerFinder:
    def __init__(self, chat: ChatFormat, reach: Callable[[str], int]) -> None:
        """`reach` tells how many of a text's characters survive truncation."""
        self.chat, self._reach = chat, reach
        self._layout = lru_cache(maxsize=1024)(self._learn_layout)

    def find(self, messages: list[Message], tools: Tools, counts: Counter[str]) -> list[Rendered]:
        """The examples of a conversation, the whole of it last. Each answer has a span in exactly one."""
        if rendered := self._from_layout(messages, tools):
            return [rendered]
        messages = self.chat.spell_calls(messages)
        check_nothing_dropped(self.chat, messages, tools)
        return self.compare(messages, tools, counts)

    def everything(self, messages: list[Message], tools: Tools, counts: Counter[str]) -> Rendered:
        """The whole conversation as one span, without the answers that the row itself marks as not to be learned."""
        if rendered := self._from_layout(messages, tools):
            text = rendered.text
            return Rendered(text, [Span(0, len(text), len(text))])
        messages = self.chat.spell_calls(messages)
        check_nothing_dropped(self.chat, messages, tools)
        only_marked = []
        for message in messages:
            if is_answer(message):
                only_marked.append({**message, "weight": 0})
            else:
                only_marked.append({key: value for key, value in message.items() if key != "weight"})
        *earlier, (text, marked, _) = self.compare(only_marked, tools, Counter())
        if earlier:
            raise BadRow(
                f"the template {self.chat.template.name} rewrites an answer that is marked as not to be learned, "
                "so --train_on all cannot leave it out"
            )
        reasoned = (message for message in filter(is_answer, messages) if "reasoning_content" in message)
        counts["answers_cut"] += sum(_is_cut(answer, text) for answer in reasoned)
        return Rendered(text, [Span(0, len(text), len(text))], marked)

    def compare(self, messages: list[Message], tools: Tools, counts: Counter[str]) -> list[Rendered]:
        """Renders the conversation up to each answer, which is how the model meets that answer in use."""
        whole = Rendered(self.chat.render(messages, tools), [])
        earlier: list[Rendered] = []
        in_whole: list[int] = []  # The messages that `whole.spans` belong to.
        reach_in_whole = self._reach(whole.text) if len(messages) > _FEW_MESSAGES else len(whole.text)
        past_the_limit = False
        for index, message in enumerate(messages):
            # A template may shorten history when the user speaks again, which can bring later answers within reach.
            follows_user = index > 0 and messages[index - 1]["role"] == "user"
            if not is_answer(message) or (past_the_limit and not follows_user):
                continue
            far = index > _FEW_MESSAGES
            found = None
            if far and len(in_whole) > 1 and not earlier:
                found = self._after_previous_answer(messages, tools, index, whole, in_whole)
            if found:
                text, span = whole.text, found
            else:
                text, span = self._from_the_start(messages, tools, index, whole.text)
            if text is whole.text:
                whole.spans.append(span)
                in_whole.append(index)
                past_the_limit = far and span.start >= reach_in_whole
            else:
                earlier.append(Rendered(text, [span]))
                past_the_limit = far and span.start >= self._reach(text)
            if _is_cut(message, text[span.start : span.end]):
                counts["answers_cut"] += 1
            if past_the_limit and follows_user:
                break
        return [*earlier, whole]

    def _from_layout(self, messages: list[Message], tools: Tools) -> Rendered | None:
        if tools or len(messages) > _LAYOUT_MESSAGES or any(len(message) != 2 for message in messages):
            return None
        layout = self._layout(tuple(message["role"] for message in messages))
        return _fill(layout, messages, self.chat.render(messages)) if layout else None

    def _from_the_start(self, messages: list[Message], tools: Tools, index: int, whole: str) -> tuple[str, Span]:
        """An answer's span in `whole`, or in a text of its own if the template rewrites it or what comes before it."""
        text = self.chat.render(messages[: index + 1], tools) if index + 1 < len(messages) else whole
        span = self._last_answer(text, messages[: index + 1], tools)
        if same := self._same_in_whole(text, span, whole, start=0, shift=0):
            return whole, same
        return text, span

    def _after_previous_answer(
        self, messages: list[Message], tools: Tools, index: int, whole: Rendered, in_whole: list[int]
    ) -> Span | None:
        """An answer's span in the whole text, from a rendering without the middle of the conversation.

        Rendering all that comes before each answer takes time quadratic in the turns. So the previous answer is put
        in the place of the first, and what is rendered from there on must match the whole text from that answer on.
        """
        shortened = [*messages[: in_whole[0]], *messages[in_whole[-1] : index + 1]]
        first, previous = whole.spans[0].start, whole.spans[-1].start
        with suppress(BadRow):
            text = self.chat.render(shortened, tools)
            span = self._last_answer(text, shortened, tools)
            if span.start > first and whole.text.startswith(text[:first]):
                return self._same_in_whole(text, span, whole.text, start=first, shift=previous - first)
        return None

    def _same_in_whole(self, text: str, span: Span, whole: str, start: int, shift: int) -> Span | None:
        """The span in `whole`, if `text` from `start` to the span's end stands there, `shift` characters later."""
        if whole.startswith(text[start : span.end], start + shift):
            return span.moved(shift)
        if whole.startswith(text[start : span.body_end] + self.chat.inner_closing, start + shift):
            return span._replace(end=span.body_end + len(self.chat.inner_closing)).moved(shift)
        return None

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
        if not answers or answers[0] == 0 or "tool" in roles:
            return None
        try:
            *earlier, (text, spans, _) = self.compare(messages, [], Counter())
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
