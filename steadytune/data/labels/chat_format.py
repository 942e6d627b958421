"""Learns how a chat template writes turns, by rendering chats of sentinels, and checks that it drops nothing."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import date
from typing import Any, NamedTuple

from ...errors import UserError
from ..read.records import BadRow, quoted
from ..read.thoughts import REASONING_TAGS
from ..read.tools import Message, with_call_ids, with_text_arguments
from .templates import Template

Tools = list[dict[str, Any]]
_TAG = re.compile(r"<[^<>\s]+>")
# Arguments of `apply_chat_template` that say what is rendered, and so are not the data's to give.
RESERVED_VARIABLES = {
    *("messages", "conversations", "tools", "chat_template", "add_generation_prompt"),
    *("continue_final_message", "return_assistant_tokens_mask"),
}
_SENTINEL = re.compile(r"70419\d{5}58263")
_TODAY = re.compile(r"""strftime_now\(\s*(['"])([^'"\\]*)\1\s*\)""")
_TURN_NAMES = {"system": "system turn", "user": "user turn", "assistant": "answer", "tool": "tool result"}
_ADVICE = "choose another template, such as --template chatml"  # Which writes every kind of turn.
# Each costs a rendering, and a template that shortens history does so in one way throughout.
_MOST_RECHECKS_OF_A_KIND = 8


class Span(NamedTuple):
    """Characters start:end are an answer and its closing; the closing begins at `body_end`."""

    start: int
    body_end: int
    end: int

    def shifted(self, by: int) -> "Span":
        return Span(self.start + by, self.body_end + by, self.end + by)


def sentinel(index: int) -> str:
    """Return a numbered placeholder text that a template's trimming, escaping or change of case leaves whole."""
    return f"70419{index:05d}58263"


def any_of(texts: Iterable[str]) -> str:
    """Return a regex that matches any of `texts`, longest first as tokenizers match them."""
    return "|".join(map(re.escape, sorted(texts, key=lambda text: (-len(text), text)))) or "(?!)"


def sentinel_turns(*roles: str) -> list[Message]:
    """Return a conversation with these roles, whose texts are numbered sentinels."""
    return [{"role": role, "content": sentinel(index)} for index, role in enumerate(roles)]


_TOOLS: Tools = [
    {
        "type": "function",
        "function": {
            "name": "probe",
            "description": "A probe.",
            "parameters": {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}},
        },
    }
]
_CALL = {"type": "function", "function": {"name": "probe", "arguments": {"x": sentinel(9)}}}
_TOOL_CHAT = sentinel_turns("user", "assistant", "tool", "assistant")
_TOOL_CHAT[1] = {"role": "assistant", "content": "", "tool_calls": [_CALL]}


class ChatFormat:
    """A template as one tokenizer renders it.

    closing: what follows the last answer, up to and including its end token.
    closes_with_next_turn: whether that token is the tag of the next turn, which a last answer therefore lacks.
    trailing: what follows the closing.
    inner_closing: the closing of an answer that another turn follows.
    call_closing: the closing of a tool call, if the template writes none after the last message.
    added: a pattern for the tokenizer's added tokens.
    tags: a pattern for those, and for any other text in angle brackets.
    emitted: the added tokens that the template writes.
    format_calls: converts messages' tool calls to the form that the template takes.
    markers: the added tokens that delimit turns. Reasoning tags do not, and the data writes them too.
    stop_tokens: the added tokens that end an answer.
    end_tags: the tags that end an answer or a tool call, whether or not they are tokens.
    header: what stands between a user's text and the answer to it.
    writes_bos: whether a conversation begins with BOS.
    needs_a_user: whether the template refuses to ask for an answer before a user has spoken.
    """

    def __init__(self, template: Template, tokenizer: Any) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template

        self.template = template
        self._render = render_jinja_template
        self._variables = tokenizer.special_tokens_map
        self.kwargs: dict[str, Any] = json.loads(template.kwargs)
        self._source = template.source
        if template.day:  # Written into the source, because transformers passes a template no functions.
            day = date.fromisoformat(template.day)
            self._source = _TODAY.sub(lambda call: repr(day.strftime(call[2])), template.source)
        added = {token.content: token.special for token in tokenizer.added_tokens_decoder.values()}
        self._special = {token for token in added if added[token]}
        self.added = re.compile(any_of(token for token in added if token.strip()))
        self.tags = re.compile(f"{self.added.pattern}|{_TAG.pattern}")
        try:
            self._learn_turns(tokenizer.bos_token, tokenizer.eos_token)
        except BadRow as error:
            raise UserError(f"Cannot train with --template {template.name}: {error}.") from None
        self.needs_a_user = True
        with suppress(BadRow):
            self.render(sentinel_turns("system"), prompt=True)
            self.needs_a_user = False
        self._learn_call_format()
        with suppress(BadRow):
            self._learn_call_ending()

    def render(
        self,
        messages: list[Message],
        tools: Tools | None = None,
        prompt: bool = False,
        kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """Return the text of `apply_chat_template`, without its per-call set-up. `kwargs` add to the flag's."""
        variables = {**self._variables, **self.kwargs, **(kwargs or {})}
        if reserved := RESERVED_VARIABLES.intersection(variables):
            raise BadRow(f'chat_template_kwargs cannot set "{min(reserved)}"')
        try:
            texts, _ = self._render(
                [messages], tools=tools or None, chat_template=self._source, add_generation_prompt=prompt, **variables
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadRow(f"the template {self.template.name} fails: {str(error).rstrip('.')}") from None
        return str(texts[0])

    def try_render(self, messages: list[Message], **arguments: Any) -> str:
        """Return what `render` does, or "" if the template fails."""
        with suppress(BadRow):
            return self.render(messages, **arguments)
        return ""

    def _learn_turns(self, bos: str | None, eos: str | None) -> None:
        """Learn the header, closings, markers and stop tokens by rendering short chats, or raise `BadRow`."""
        chat = sentinel_turns("user", "assistant", "user", "assistant")
        single, double = self.render(chat[:2]), self.render(chat)
        if not 0 <= single.find(sentinel(0)) < single.find(sentinel(1)):
            raise BadRow("it does not write a user's text followed by an answer, given each as a string")
        self.render(chat[:1], prompt=True)  # A template that cannot write a prompt is refused here.
        header, _, tail = single.partition(sentinel(0))[2].partition(sentinel(1))
        self.header, self.writes_bos = header, single.startswith(bos or ())
        inner_tail = double.partition(sentinel(1))[2].partition(sentinel(2))[0]
        terminators = {eos, *self.added.findall(header)[:1]}
        before = single.partition(sentinel(1))[0]
        self.closing = self._extend_closing(self._find_closing(tail, inner_tail, terminators), tail, inner_tail, before)
        self.trailing = tail[len(self.closing) :]
        next_tag = self.tags.match(inner_tail, len(inner_tail) - len(inner_tail.lstrip()))
        self.closes_with_next_turn = False
        if next_tag and not tail.strip():
            self.closing, self.closes_with_next_turn = inner_tail[: next_tag.end()], True
        if not self.closing:
            raise BadRow(
                "it writes no end token after the last answer, so the model would not learn to stop. "
                "Use a copy that writes one, such as {{ eos_token }}, after each answer"
            )
        inner_closing = self._extend_closing(
            self._find_closing(inner_tail, tail, terminators), tail, inner_tail, before
        )
        self.inner_closing = inner_closing or self.closing

        with_system = self.try_render(sentinel_turns("system", "user", "assistant"))
        self.emitted = set(self.added.findall(single + double + with_system))
        history = double.partition(sentinel(2))[0] + header[: _first_end(self.added, header)] + tail
        self.markers = ({*self.added.findall(history)} | (self.emitted & self._special)) - {*REASONING_TAGS}
        self.stop_tokens = self._final_token(self.closing)
        with suppress(BadRow):
            # A token that also closes reasoning would stop generation before the answer.
            reasoned = self.render([chat[0], {**chat[1], "reasoning_content": sentinel(8), "thinking": sentinel(8)}])
            within = reasoned.partition(sentinel(8))[2].partition(sentinel(1))[0]
            self.stop_tokens += [token for token in self._final_token(self.inner_closing) if token not in within]
        self.end_tags = tuple(dict.fromkeys([*self.tags.findall(self.closing)[-1:], *self.stop_tokens]))
        self.call_closing = self.closing

    def _find_closing(self, tail: str, other_tail: str, terminators: set[str | None]) -> str:
        """Return the start of `tail`, the text after an answer, that closes the answer.

        It reaches to one of `terminators` if `other_tail` begins alike, and else to the first tag.
        """
        for token in self.added.finditer(tail):
            if token[0] in terminators and other_tail.startswith(tail[: token.end()]):
                return tail[: token.end()]
        ends = [_first_end(self.added, tail), _first_end(_TAG, tail)]
        end = min(filter(None, ends), default=0)
        # A closing tag of plain text, as in "</answer></s>", is followed by the real end token.
        return tail[: ends[0] if self.added.match(tail, end) and end != ends[0] else end]

    def _extend_closing(self, closing: str, tail: str, inner_tail: str, before: str) -> str:
        """Return `closing` with any further tokens that follow every answer and no prompt, such as a turn's end."""
        while (token := self.added.match(tail, len(closing))) and token[0] not in before:
            if not inner_tail.startswith(tail[: token.end()]):
                break
            closing = tail[: token.end()]
        return closing

    def _final_token(self, text: str) -> list[str]:
        """Return a list of the added token that ends `text`, which is empty if none does."""
        return [token for token in self.added.findall(text)[-1:] if text.endswith(token)]

    def _learn_call_format(self) -> None:
        """Set `format_calls` to the plainest form of tool calls that the template writes properly."""
        formats: list[Callable[[list[Message]], list[Message]]] = [
            list,
            with_call_ids,
            with_text_arguments,
            lambda messages: with_text_arguments(with_call_ids(messages)),
        ]
        self.format_calls = formats[0]
        for convert in formats:
            text = self.try_render(convert(_TOOL_CHAT), tools=_TOOLS)
            if sentinel(9) in text and sentinel(2) in text and f"{{'x': '{sentinel(9)}'}}" not in text:
                self.format_calls = convert
                if not self.template.built_in:  # Its tags for tools are the data's too, as reasoning tags are.
                    self.markers |= (set(self.added.findall(text)) & self._special) - {*REASONING_TAGS}
                return

    def _learn_call_ending(self) -> None:
        """Learn the tag that ends a tool call, which may be its own or the one that opens the tool's result."""
        question, call, result, _ = self.format_calls(_TOOL_CHAT)
        text = self.render([question, call], _TOOLS).removesuffix(self.trailing)
        tail = text.partition(sentinel(9))[2].rstrip()
        if not tail or tail.endswith(self.end_tags):
            return
        if self.closes_with_next_turn:
            following = self.render([question, call, result], _TOOLS).removeprefix(text)
            if tag := self.tags.match(following, len(following) - len(following.lstrip())):
                self.call_closing = following[: tag.end()]
                self.end_tags += (tag[0],)
        elif (tags := self.tags.findall(tail)) and tail.endswith(tags[-1]):
            with suppress(BadRow):  # A tag that follows each of several calls would stop generation after the first.
                text = self.render([question, {**call, "tool_calls": call["tool_calls"] * 2}], _TOOLS)
            if text.partition(sentinel(9))[2].count(tags[-1]) == 1:
                self.end_tags += (tags[-1],)


def _first_end(pattern: re.Pattern[str], text: str) -> int:
    """Return where the first match of `pattern` in `text` ends, or 0 if there is none."""
    match = pattern.search(text)
    return match.end() if match else 0


def check_nothing_dropped(chat: ChatFormat, messages: list[Message], tools: Tools, kwargs: dict[str, Any]) -> None:
    """Raise `BadRow` if the template would leave out a turn, a tool definition or a call, as many do silently."""
    parts: list[tuple[str, int]] = []

    def new_sentinel(what: str, index: int) -> str:
        """Return a new sentinel, and record that it stands for the part `what` of turn `index`."""
        parts.append((what, index))
        return sentinel(len(parts) - 1)

    def with_sentinel_name(item: dict[str, Any], what: str, index: int) -> dict[str, Any]:
        return {**item, "function": {**item["function"], "name": "f" + new_sentinel(what, index)}}

    probe_tools = [with_sentinel_name(tool, "tool definitions", 0) for tool in tools]
    probe = []
    for index, message in enumerate(messages):
        message = dict(message)
        if message["content"].strip():
            role = message["role"]
            message["content"] = new_sentinel(_TURN_NAMES.get(role) or f"turn of {quoted(role)}", index)
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [with_sentinel_name(call, "tool call", index) for call in calls]
        probe.append(message)

    try:
        written = set(_SENTINEL.findall(chat.render(probe, probe_tools, kwargs=kwargs)))
    except BadRow as error:
        if tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            raise BadRow(f"{error}; {_ADVICE}") from None
        raise
    rechecks: Counter[str] = Counter()
    for number, (what, index) in enumerate(parts):
        if sentinel(number) in written or rechecks[what] == _MOST_RECHECKS_OF_A_KIND:
            continue
        rechecks[what] += 1
        # A template may shorten history, as long as the part is there for the answer that it belongs to.
        answer = next((i for i in range(index, len(probe)) if probe[i]["role"] == "assistant"), len(probe))
        if sentinel(number) not in chat.render(probe[: answer + 1], probe_tools, kwargs=kwargs):
            part = what if number < len(tools) else f"{what} (turn {index + 1})"
            raise BadRow(f"the template {chat.template.name} would drop the {part}; {_ADVICE}")
