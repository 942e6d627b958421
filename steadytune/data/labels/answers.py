"""Gives each answer the prompt that a server would send, and puts answers into one text where their prompts allow.

Answers are found by comparing renderings, never by searching for their text.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from os.path import commonprefix
from typing import Any, NamedTuple

from ..read.records import BadRow
from ..read.tools import Message
from ..read.turns import is_answer
from .chat_format import ChatFormat, Tools, any_of, check_nothing_dropped, mark
from .incremental import FEW_MESSAGES, IncrementalRenderer
from .other_fields import without_results
from .reasoning import ReasoningFormat, has_reasoning

_LAYOUT_MESSAGES = 64


class Chat(NamedTuple):
    """All that a template is given. `kwargs` are the row's own."""

    messages: list[Message]
    tools: Tools
    kwargs: dict[str, Any]


class Span(NamedTuple):
    """Characters start:end are an answer and its closing; the closing begins at `body_end`."""

    start: int
    body_end: int
    end: int

    def moved(self, by: int) -> "Span":
        return Span(self.start + by, self.body_end + by, self.end + by)


class Rendered(NamedTuple):
    """The answers in `spans` carry loss. With `whole` the rest of the text does too, but for `left_out`."""

    text: str
    spans: list[Span]
    whole: bool = False
    left_out: Sequence[Span] = ()


# For an answer's index: the prompt that a server sends, followed by the answer, and the answer's span in that text.
_Served = Callable[[int], tuple[str, Span]]


class _Layout(NamedTuple):
    """The template's own text around the messages, and how far each answer's span reaches into it."""

    between: list[str]
    answers: list[tuple[int, int, int]]  # message index, characters before it, characters after it


class AnswerFinder:
    def __init__(
        self, chat_format: ChatFormat, reach: Callable[[str], int], check_length: Callable[[Rendered], None] | None
    ) -> None:
        """`reach` tells how many of a text's characters survive truncation.

        `check_length` refuses a text that is too long, and is None where texts are cut instead.
        """
        self.format, self._reach, self._check_length = chat_format, reach, check_length
        self.reasoning = ReasoningFormat(chat_format)
        self._layout = lru_cache(maxsize=1024)(self._learn_layout)

    def find(self, chat: Chat) -> Iterable[Rendered]:
        """The texts of a conversation, that of its last answer last. Each answer has a span in exactly one.

        They are put together one at a time, since all of them at once may be a thousand times the row's size.
        """
        if rendered := self._from_layout(chat):
            return [rendered]
        return self._compare(self._checked(chat), self._check_length)

    def everything(self, chat: Chat) -> Iterator[Rendered]:
        """As `find`, with loss on all of the last text but the answers that the row marks as not to be learned."""
        texts = iter(self.find(chat))
        last = next(texts)
        for following in texts:
            yield last
            last = following
        yield Rendered(last.text, last.spans, whole=True, left_out=self._marked_spans(chat, last))

    def _marked_spans(self, chat: Chat, last: Rendered) -> list[Span]:
        """Find the answers that are marked as not to be learned in the conversation's last text."""
        marked = [index for index, each in enumerate(chat.messages) if "weight" in each and "greeting" not in each]
        kwargs, left_out = self._kwargs(chat), []

        def as_written(messages: list[Message]) -> tuple[str, Span]:
            text = self.format.render(messages, chat.tools, kwargs=kwargs)
            if len(messages) == 1:
                return text, self._span_from(0, text, 1)
            return text, self._as_written(chat._replace(messages=messages), text, kwargs)[1]

        renderer = IncrementalRenderer(self.format.spell_calls(chat.messages), marked, as_written)
        for index in marked:
            if same := self._same_in(last.text, *renderer.up_to(index), closings=(self.format.inner_closing,)):
                left_out.append(same)
            elif last.spans[-1].end < len(last.text.rstrip()) or any(map(is_answer, chat.messages[index:])):
                raise self._cannot_leave_out()
        return left_out

    def _cannot_leave_out(self) -> BadRow:
        return BadRow(
            f"the template {self.format.template.name} rewrites an answer that is marked as not to be learned, "
            "so --train_on all cannot leave it out"
        )

    def _kwargs(self, chat: Chat) -> dict[str, Any]:
        """The template's arguments for the last answer."""
        return self.reasoning.kwargs_for(next(filter(is_answer, reversed(chat.messages))), chat.kwargs)

    def _checked(self, chat: Chat) -> Chat:
        messages = self.format.spell_calls(chat.messages)
        check_nothing_dropped(self.format, messages, chat.tools, self._kwargs(chat))
        return chat._replace(messages=messages)

    def _compare(self, chat: Chat, check_length: Callable[[Rendered], None] | None = None) -> Iterator[Rendered]:
        """Renders the conversation up to each answer, which is how the model meets that answer in use."""
        messages = chat.messages
        answers = [index for index, message in enumerate(messages) if is_answer(message)]
        whole = Rendered(self.format.render(messages, chat.tools, kwargs=self._kwargs(chat)), [])
        served = self._served(chat, answers, whole.text)
        is_long = len(messages) > FEW_MESSAGES
        if is_long and check_length:
            # The last answer's text is an example, so it alone can refuse the row. The whole text need not be one.
            text, span = served(answers[-1])
            found = self._same_in(whole.text, text, span, self._inner_closings())
            check_length(Rendered(whole.text, [found]) if found else Rendered(text, [span]))
        reach_in_whole = self._reach(whole.text) if is_long else len(whole.text)
        others: list[int] = []  # The answers that the whole text does not have after their prompts.
        past_the_limit, found = False, None
        for index in answers:
            # A template may shorten history when the user speaks again, which can bring later answers within reach.
            follows_user = index > 0 and messages[index - 1]["role"] == "user"
            if past_the_limit and not follows_user:
                continue
            text, span = served(index)
            if found := self._same_in(whole.text, text, span, self._inner_closings()):
                text, span = whole.text, found
                whole.spans.append(span)
            else:
                others.append(index)
            self.reasoning.check_kept(messages[index], text[span.start : span.end])
            past_the_limit = index > FEW_MESSAGES and span.start >= (reach_in_whole if found else self._reach(text))
            if past_the_limit and follows_user:
                break
        return _arranged(others, served, whole, has_last_answer=found is not None)

    def _served(self, chat: Chat, answers: list[int], whole: str) -> _Served:
        """Answers are rendered in one series for each setting of the thinking switch, which may change any turn."""

        def render(messages: list[Message]) -> tuple[str, Span]:
            is_whole = len(messages) == len(chat.messages)
            return self._last_answer(chat._replace(messages=messages), whole if is_whole else None)

        switched_on = {index for index in answers if self.reasoning.switch and has_reasoning(chat.messages[index])}
        on = IncrementalRenderer(chat.messages, sorted(switched_on), render)
        off = IncrementalRenderer(chat.messages, [index for index in answers if index not in switched_on], render)
        return lambda index: (on if index in switched_on else off).up_to(index)

    def _last_answer(self, chat: Chat, text: str | None = None) -> tuple[str, Span]:
        """The served prompt followed by all that the model must write. `text` is the chat, if it is rendered yet."""
        form, answer, kwargs = self.format, chat.messages[-1], self._kwargs(chat)
        prepared = self.reasoning.prepare_answer(without_results(answer))
        if prepared is not answer:
            chat, text = chat._replace(messages=[*chat.messages[:-1], prepared]), None
        text = text or form.render(chat.messages, chat.tools, kwargs=kwargs)
        prompt, span, header = self._as_written(chat, text, kwargs)
        written, trailing = text[span.start : span.end], text[span.end :]
        if not text.startswith(prompt):
            self.reasoning.check_kept(prepared, written)
            if self.reasoning.is_open(header):
                written = self.reasoning.continue_thought(written)
            elif has_reasoning(answer) and not text.endswith(header, 0, span.start):
                raise self.reasoning.no_room()
        written = self.reasoning.finish_answer(answer, prompt, written)
        if not written.endswith(form.end_tags):
            written += form.call_closing if answer.get("tool_calls") else form.closing
            trailing = ""
        if early := [tag for tag in form.end_tags if tag in written[:-1]]:
            raise BadRow(
                f"the template {form.template.name} writes {early[0]}, which ends generation, inside an answer"
            )
        end = len(prompt) + len(written)
        body_end = end - len(form.closing) if written.endswith(form.closing) else end
        return prompt + written + trailing, Span(len(prompt), body_end, end)

    def _as_written(self, chat: Chat, text: str, kwargs: dict[str, Any]) -> tuple[str, Span, str]:
        """The served prompt, and the last answer's place in `text`, which renders the chat.

        Where `text` does not begin with the prompt, also the prompt's header: what follows the previous message.
        """
        form, (*history, answer) = self.format, chat.messages
        prompt = form.render(history, chat.tools, prompt=True, kwargs=kwargs)
        start, header = len(prompt), ""
        if not text.startswith(prompt):
            # The two may write the history in different ways, so they are compared from its end on.
            history[-1] = {**history[-1], "content": history[-1]["content"] + mark(0)}
            _, marked, header = form.render(history, chat.tools, prompt=True, kwargs=kwargs).rpartition(mark(0))
            turn = form.render([*history, answer], chat.tools, kwargs=kwargs).rpartition(mark(0))[2]
            if not (marked and text.endswith(turn)):
                raise BadRow(
                    f"the template {form.template.name} does not keep turn {len(chat.messages)} apart from its prompt"
                )
            common = len(commonprefix([header, turn]))  # noqa: RUF071 - these are not paths
            for tag in (*form.tags.finditer(header), *form.tags.finditer(turn)):
                if tag.start() < common < tag.end():
                    common = tag.start()
            start = len(text) - len(turn) + common
        return prompt, self._span_from(start, text, len(chat.messages)), header

    def _span_from(self, start: int, text: str, turn: int) -> Span:
        form = self.format
        end = len(text) - len(form.trailing) if text.endswith(form.trailing) else len(text.rstrip())
        if end <= start and not form.closes_with_next_turn:
            raise BadRow(f"the template {form.template.name} writes nothing for turn {turn}")
        return Span(start, end - len(form.closing) if text.endswith(form.closing, start, end) else end, end)

    def _inner_closings(self) -> tuple[str, ...]:
        """How else an answer may end where another turn follows it: only with a token that stops generation."""
        closing = self.format.inner_closing
        return (closing,) if closing.endswith(self.format.end_tags) else ()

    @staticmethod
    def _same_in(whole: str, text: str, span: Span, closings: tuple[str, ...]) -> Span | None:
        """The span in `whole`, if that begins with `text` up to the span's end."""
        for closing in (text[span.body_end : span.end], *closings):
            if whole.startswith(text[: span.body_end] + closing):
                return span._replace(end=span.body_end + len(closing))
        return None

    def _from_layout(self, chat: Chat) -> Rendered | None:
        messages = chat.messages
        if chat.tools or chat.kwargs or len(messages) > _LAYOUT_MESSAGES or any(len(each) != 2 for each in messages):
            return None
        if self.reasoning.switch and any(map(has_reasoning, messages)):
            return None
        layout = self._layout(tuple(message["role"] for message in messages))
        return _fill(layout, messages, self.format.render(messages, kwargs=self._kwargs(chat))) if layout else None

    def _learn_layout(self, roles: tuple[str, ...]) -> _Layout | None:
        """Compares renderings once for a sequence of roles, so that most rows need only one rendering."""
        messages = [{"role": role, "content": mark(index)} for index, role in enumerate(roles)]
        answers = [index for index, role in enumerate(roles) if role == "assistant"]
        if not answers or answers[0] == 0 or "tool" in roles:
            return None
        chat = Chat(messages, [], {})
        try:
            *others, (text, spans, *_) = self._compare(chat)
            # Where the generation prompt writes more than the header, the span depends on how an answer begins.
            prompted = text.startswith(
                self.format.render(messages[: answers[0]], prompt=True, kwargs=self._kwargs(chat))
            )
        except BadRow:
            return None
        pieces = re.split(f"({any_of(message['content'] for message in messages)})", text)
        if others or not prompted or len(spans) < len(answers) or pieces[1::2] != [m["content"] for m in messages]:
            return None
        ends = list(accumulate(map(len, pieces)))
        if any(span.body_end != ends[2 * index + 1] for index, span in zip(answers, spans, strict=True)):
            return None
        reaches = [
            (index, ends[2 * index] - span.start, span.end - span.body_end)
            for index, span in zip(answers, spans, strict=True)
        ]
        return _Layout(pieces[::2], reaches)


def _arranged(others: list[int], served: _Served, whole: Rendered, has_last_answer: bool) -> Iterator[Rendered]:
    """Yield the texts in order. One that begins the next, as in a loop of tool calls, gives its answers to that."""
    from_whole: list[Span] = []  # The spans that the last of the others takes over.
    if whole.spans and not has_last_answer:
        start = whole.text[: whole.spans[-1].end]
        if served(others[-1])[0].startswith(start):
            from_whole = whole.spans
        else:
            yield Rendered(start, whole.spans)
    spans: list[Span] = []
    previous = ""
    for text, span in map(served, others):
        if spans and not text.startswith(previous[: spans[-1].end]):
            yield Rendered(previous, spans)
            spans = []
        previous = text
        spans.append(span)
    if spans:
        yield Rendered(previous, sorted(from_whole + spans))
    if has_last_answer:
        yield whole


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
