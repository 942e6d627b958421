"""Finds the answers in a rendered conversation, each after the prompt that a server would send for it.

Answers are found by comparing renderings, never by searching for their text. An answer's *served text* is
`apply_chat_template(history, add_generation_prompt=True)` followed by the answer. If the whole conversation begins with
every served text, it is one example, with loss on the spans in brackets:

    U:q1 A:⟦a1</s>⟧U:q2 A:⟦a2</s>⟧

Give both answers reasoning, under a template that drops it from earlier turns as Qwen3's does. The whole conversation
no longer begins with the first served text, which becomes an example of its own:

    U:q1 A:⟦<think>r1</think>a1</s>⟧
    U:q1 A:a1</s>U:q2 A:⟦<think>r2</think>a2</s>⟧

That takes two renderings for each answer. So for plain chats it is done once for each sequence of roles, and the result
is kept as a `_Layout`, which saves up to 40% of the time to prepare them.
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
from .chat_format import ChatFormat, Span, Tools, any_of, check_nothing_dropped, sentinel, sentinel_turns
from .incremental import FEW_MESSAGES, IncrementalRenderer
from .other_fields import without_results
from .reasoning import ReasoningFormat, has_reasoning

_MAX_LAYOUT_MESSAGES = 64


class Chat(NamedTuple):
    """All that a template is given. `kwargs` are the row's own."""

    messages: list[Message]
    tools: Tools
    kwargs: dict[str, Any]


class Rendered(NamedTuple):
    """The answers in `spans` carry loss. With `whole` the rest of the text does too, but for `left_out`."""

    text: str
    spans: list[Span]
    whole: bool = False
    left_out: Sequence[Span] = ()


_Served = Callable[[int], tuple[str, Span]]  # From an answer's index to its served text, and its span there.


class _Layout(NamedTuple):
    """The template's own text around the messages, and how far each answer's span reaches into it."""

    pieces: list[str]  # The template's text and a message's in turn, beginning and ending with the template's.
    answers: list[tuple[int, int, int]]  # The index of the piece, and the span's characters before and after it.


class AnswerFinder:
    def __init__(
        self, chat_format: ChatFormat, reach: Callable[[str], int], check_length: Callable[[Rendered], None] | None
    ) -> None:
        """Set up for one template. `reach` tells how many of a text's characters survive truncation.

        `check_length` refuses a text that is too long, and is None where texts are cut instead.
        """
        self.format, self._reach, self._check_length = chat_format, reach, check_length
        self.reasoning = ReasoningFormat(chat_format)
        self._layout = lru_cache(maxsize=1024)(self._learn_layout)
        # An answer that another turn follows may end in another way, but only with a token that stops generation.
        closing = chat_format.inner_closing
        self._inner_closings = [closing] if closing.endswith(chat_format.end_tags) else []

    def find(self, chat: Chat) -> Iterable[Rendered]:
        """Return the texts to train on for a conversation, its last answer's last. Each answer has a span in just one.

        They are put together one at a time, since all of them at once may be a thousand times the row's size.
        """
        if rendered := self._find_by_layout(chat):
            return [rendered]
        chat = chat._replace(messages=self.format.format_calls(chat.messages))
        check_nothing_dropped(self.format, chat.messages, chat.tools, self._kwargs(chat))
        return self._find_by_comparing(chat, self._check_length)

    def find_with_prompts(self, chat: Chat) -> Iterator[Rendered]:
        """Yield the texts of `find`, with loss on all of the last but its masked answers, for --train_on all."""
        texts = iter(self.find(chat))
        last = next(texts)
        for following in texts:
            yield last
            last = following
        yield Rendered(last.text, last.spans, whole=True, left_out=self._masked_spans(chat, last))

    def _masked_spans(self, chat: Chat, last: Rendered) -> list[Span]:
        """Return where the answers that the row marks as not to be learned stand in the conversation's last text."""
        masked = [index for index, each in enumerate(chat.messages) if "weight" in each and "greeting" not in each]
        kwargs, spans = self._kwargs(chat), []

        def render(messages: list[Message]) -> tuple[str, Span]:
            text = self.format.render(messages, chat.tools, kwargs=kwargs)
            if len(messages) == 1:
                return text, self._span_from(0, text, 1)
            _, span, _ = self._locate_last_answer(chat._replace(messages=messages), text, kwargs)
            return text, span

        renderer = IncrementalRenderer(self.format.format_calls(chat.messages), masked, render)
        for index in masked:
            if span := _span_in_whole(last.text, *renderer.up_to(index), [self.format.inner_closing]):
                spans.append(span)
            elif last.spans[-1].end < len(last.text.rstrip()) or any(map(is_answer, chat.messages[index:])):
                raise BadRow(
                    f"the template {self.format.template.name} rewrites an answer that is marked as not to be learned, "
                    "so --train_on all cannot leave it out"
                )
        return spans

    def _kwargs(self, chat: Chat) -> dict[str, Any]:
        """Return the template's arguments for the last answer: the row's own, and the thinking switch."""
        last_answer = next(filter(is_answer, reversed(chat.messages)))
        return self.reasoning.kwargs_for(last_answer, chat.kwargs)

    def _find_by_comparing(self, chat: Chat, check_length: Callable[[Rendered], None] | None) -> Iterator[Rendered]:
        """Return the texts to train on, by comparing each answer's served text with the whole conversation's."""
        messages = chat.messages
        answers = [index for index, message in enumerate(messages) if is_answer(message)]
        whole = self.format.render(messages, chat.tools, kwargs=self._kwargs(chat))
        served = self._served_texts(chat, answers, whole)

        def locate(index: int) -> tuple[bool, str, Span]:
            """Return whether an answer is trained in the whole text, the text that it is trained in, and its span."""
            text, span = served(index)
            in_whole = _span_in_whole(whole, text, span, self._inner_closings)
            return (True, whole, in_whole) if in_whole else (False, text, span)

        is_long = len(messages) > FEW_MESSAGES
        if is_long and check_length:
            # The last answer's text is an example, so it alone can refuse the row. The whole text need not be one.
            _, text, span = locate(answers[-1])
            check_length(Rendered(text, [span]))
        reach_in_whole = self._reach(whole) if is_long else len(whole)
        spans_in_whole, separate_answers = [], []
        is_cut_off = is_in_whole = False
        for index in answers:
            # A template may shorten history when the user speaks again, which can bring later answers within reach.
            follows_user = index > 0 and messages[index - 1]["role"] == "user"
            if is_cut_off and not follows_user:
                continue
            is_in_whole, text, span = locate(index)
            if is_in_whole:
                spans_in_whole.append(span)
            else:
                separate_answers.append(index)
            self.reasoning.check_kept(messages[index], text[span.start : span.end])
            is_cut_off = index > FEW_MESSAGES and span.start >= (reach_in_whole if is_in_whole else self._reach(text))
            if is_cut_off and follows_user:
                break
        return _merge_texts(separate_answers, served, Rendered(whole, spans_in_whole), has_last_answer=is_in_whole)

    def _served_texts(self, chat: Chat, answers: list[int], whole: str) -> _Served:
        """Return a function from an answer's index to its served text and span, which renders each only once."""

        def render(messages: list[Message]) -> tuple[str, Span]:
            is_whole = len(messages) == len(chat.messages)
            return self._served_text(chat._replace(messages=messages), whole if is_whole else None)

        # The thinking switch may change any turn, so each of its settings has a renderer.
        switched_on = {index for index in answers if self.reasoning.switch and has_reasoning(chat.messages[index])}
        on = IncrementalRenderer(chat.messages, sorted(switched_on), render)
        off = IncrementalRenderer(chat.messages, [index for index in answers if index not in switched_on], render)
        return lambda index: (on if index in switched_on else off).up_to(index)

    def _served_text(self, chat: Chat, text: str | None) -> tuple[str, Span]:
        """Return the generation prompt for the chat's last answer followed by all that the model writes, and its span.

        `text` is the chat's rendering, if the caller has it already.
        """
        form, answer, kwargs = self.format, chat.messages[-1], self._kwargs(chat)
        prepared = self.reasoning.prepare_answer(without_results(answer))
        if prepared is not answer:
            chat, text = chat._replace(messages=[*chat.messages[:-1], prepared]), None
        text = text or form.render(chat.messages, chat.tools, kwargs=kwargs)
        prompt, span, header = self._locate_last_answer(chat, text, kwargs)
        written, trailing = text[span.start : span.end], text[span.end :]
        if not text.startswith(prompt):
            self.reasoning.check_kept(prepared, written)
            if self.reasoning.ends_in_thought(header):
                written = self.reasoning.continue_thought(written)
            elif has_reasoning(answer) and not text.endswith(header, 0, span.start):
                raise self.reasoning.thinking_off_error()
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

    def _locate_last_answer(self, chat: Chat, text: str, kwargs: dict[str, Any]) -> tuple[str, Span, str]:
        """Return the last answer's generation prompt, its span in the rendered chat `text`, and the prompt's header.

        The header is what follows the previous message, and is given only if `text` does not begin with the prompt.
        """
        form, (*history, answer) = self.format, chat.messages
        prompt = form.render(history, chat.tools, prompt=True, kwargs=kwargs)
        start, header = len(prompt), ""
        if not text.startswith(prompt):
            # The two may write the history in different ways, so they are compared from its end on.
            history[-1] = {**history[-1], "content": history[-1]["content"] + sentinel(0)}
            marked_prompt = form.render(history, chat.tools, prompt=True, kwargs=kwargs)
            _, has_sentinel, header = marked_prompt.rpartition(sentinel(0))
            turn = form.render([*history, answer], chat.tools, kwargs=kwargs).rpartition(sentinel(0))[2]
            if not (has_sentinel and text.endswith(turn)):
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
        """Return the span of the answer that begins at `start` and ends `text`. `turn` is its number, for errors."""
        form = self.format
        end = len(text) - len(form.trailing) if text.endswith(form.trailing) else len(text.rstrip())
        if end <= start and not form.closes_with_next_turn:
            raise BadRow(f"the template {form.template.name} writes nothing for turn {turn}")
        return Span(start, end - len(form.closing) if text.endswith(form.closing, start, end) else end, end)

    def _find_by_layout(self, chat: Chat) -> Rendered | None:
        """Return a plain chat's text and spans from one rendering, or None if the cached layout does not apply."""
        messages = chat.messages
        has_other_fields = any(len(message) != 2 for message in messages)
        if chat.tools or chat.kwargs or has_other_fields or len(messages) > _MAX_LAYOUT_MESSAGES:
            return None
        if self.reasoning.switch and any(map(has_reasoning, messages)):
            return None
        layout = self._layout(tuple(message["role"] for message in messages))
        return layout and _fill_layout(layout, messages, self.format.render(messages, kwargs=self._kwargs(chat)))

    def _learn_layout(self, roles: tuple[str, ...]) -> _Layout | None:
        """Return where the template puts the messages of a chat with these roles, or None if that is not fixed."""
        answers = [index for index, role in enumerate(roles) if role == "assistant"]
        if not answers or answers[0] == 0 or "tool" in roles:
            return None
        chat = Chat(sentinel_turns(*roles), [], {})
        try:
            *other_texts, whole = self._find_by_comparing(chat, check_length=None)
            first_prompt = self.format.render(chat.messages[: answers[0]], prompt=True, kwargs=self._kwargs(chat))
        except BadRow:
            return None
        # Where the generation prompt writes more than the header, the span depends on how an answer begins.
        if other_texts or len(whole.spans) < len(answers) or not whole.text.startswith(first_prompt):
            return None
        contents = [message["content"] for message in chat.messages]
        layout = _Layout(re.split(f"({any_of(contents)})", whole.text), [])
        if layout.pieces[1::2] != contents:
            return None
        ends = list(accumulate(map(len, layout.pieces)))
        for index, span in zip(answers, whole.spans, strict=True):
            piece = 2 * index + 1
            if span.body_end != ends[piece]:
                return None
            layout.answers.append((piece, ends[piece - 1] - span.start, span.end - span.body_end))
        return layout


def _fill_layout(layout: _Layout, messages: list[Message], text: str) -> Rendered | None:
    """Return `text` with its answers' spans if it is `layout` filled with `messages`, all verbatim or all trimmed."""
    pieces = layout.pieces.copy()
    pieces[1::2] = [message["content"] for message in messages]
    if "".join(pieces) != text:
        pieces[1::2] = [message["content"].strip() for message in messages]
    if "".join(pieces) != text:
        return None
    ends = list(accumulate(map(len, pieces)))
    spans = [Span(ends[i - 1] - before, ends[i], ends[i] + after) for i, before, after in layout.answers]
    return Rendered(text, spans)


def _span_in_whole(whole: str, text: str, span: Span, other_closings: list[str]) -> Span | None:
    """Return an answer's span in `whole`, if that begins with `text` up to the answer's end or another closing."""
    for closing in (text[span.body_end : span.end], *other_closings):
        if whole.startswith(text[: span.body_end] + closing):
            return span._replace(end=span.body_end + len(closing))
    return None


def _merge_texts(separate: list[int], served: _Served, whole: Rendered, has_last_answer: bool) -> Iterator[Rendered]:
    """Yield the `separate` answers' served texts and the whole text, in order, merging each that begins the next.

    That happens in a loop of tool calls. `has_last_answer` says whether the last answer is among the spans of `whole`.
    """
    from_whole: list[Span] = []  # The spans that the last separate text takes over.
    if whole.spans and not has_last_answer:
        start = whole.text[: whole.spans[-1].end]
        last_text, _ = served(separate[-1])
        if last_text.startswith(start):
            from_whole = whole.spans
        else:
            yield Rendered(start, whole.spans)
    spans: list[Span] = []
    previous = ""
    for text, span in map(served, separate):
        if spans and not text.startswith(previous[: spans[-1].end]):
            yield Rendered(previous, spans)
            spans = []
        previous = text
        spans.append(span)
    if spans:
        yield Rendered(previous, sorted(from_whole + spans))
    if has_last_answer:
        yield whole
