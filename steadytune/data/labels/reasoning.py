"""Where an answer keeps its reasoning, and how a template writes it and switches it on and off."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ..read.records import BadRow
from ..read.thoughts import REASONING_TAGS, InlineThought, split_thought
from ..read.tools import Message
from .chat_format import ChatFormat, any_of, sentinel

_FIELDS = ("reasoning_content", "thinking", "reasoning")  # Under which templates look for a message's reasoning.
_VARIABLE = re.compile(r"\b\w*(?:think|reason)\w*\b")
_NEGATIVE = ("no_", "disable_", "skip_")
_ON_AND_OFF = ((True, False), ("high", "none"), ("on", "off"), ("thinking", "chat"))
# Whoever gives one of these has said whether the model thinks, under any template.
_USUAL_SWITCHES = ("enable_thinking", "thinking", "reasoning_effort")
_QUESTION: Message = {"role": "user", "content": sentinel(0)}
_OPENING, _CLOSING = REASONING_TAGS
_INLINE_ANSWER: Message = {"content": f"{_OPENING}{sentinel(8)}{_CLOSING}{sentinel(1)}"}
# Many templates cut an answer at every reasoning tag. They are given these in place of the tags that are mere text.
_ALIASES = {_OPENING: "<\U0010efff>", _CLOSING: "</\U0010efff>"}


def has_reasoning(answer: Message) -> bool:
    inline = split_thought(answer["content"])
    return bool(answer.get("reasoning_content", "").strip() or (inline and inline.thought))


class Switch(NamedTuple):
    """The template arguments under which a model is asked to think, and not to."""

    on: dict[str, Any]
    off: dict[str, Any]


class ReasoningFormat:
    """How a template takes and writes reasoning, learned by rendering sentinels.

    Most templates for reasoning models write a field of the message. Some know the tags but have no field, and write
    an inline thought as it stands or cut it out. For those, `finish_answer` writes the thought.
    """

    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        switches = self._find_switches()
        self.switch = switches[0] if switches else None
        self._switch_names = {name for switch in switches for name in switch.off}
        self._off_by_default = bool(switches) and self._prompt({}) == self._prompt(switches[0].off)
        self._thinking_on = self.switch.on if self.switch else {}
        self._prompt_opens_thought = _OPENING in chat.try_render([_QUESTION], prompt=True, kwargs=self._thinking_on)
        self._field = _FIELDS[0]
        self._inline_only = False  # The template knows the tags, but has no field.
        # Whether it writes an inline thought as the model would: with both tags, and with the closing one alone.
        self._writes_opened = self._writes_unopened = True
        self._opening_tag, self._closing_tag = REASONING_TAGS
        self._opening, self._closing = "<think>", "\n</think>\n\n"  # With the text that belongs to the tags.
        for field in _FIELDS:
            if sentinel(8) in (text := self._render_answer({"content": sentinel(1), field: sentinel(8)})):
                self._learn_field(field, text)
                break
        else:
            self._learn_inline()
        self._tags = re.compile(any_of({*REASONING_TAGS, self._opening_tag, self._closing_tag}))

    def is_automatic(self, row_kwargs: Mapping[str, Any]) -> bool:
        """Return whether the template has a thinking switch that neither the row nor the flag sets."""
        given = {*self._chat.kwargs, *row_kwargs}
        return self.switch is not None and given.isdisjoint([*self._switch_names, *_USUAL_SWITCHES])

    def kwargs_for(self, answer: Message, row_kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the row's template arguments, with an automatic thinking switch on just if `answer` has reasoning."""
        if self.switch is None:
            return row_kwargs
        if self.is_automatic(row_kwargs):
            return row_kwargs | (self.switch.on if has_reasoning(answer) else self.switch.off)
        is_off = self._off_by_default and self._switch_names.isdisjoint(self._chat.kwargs | row_kwargs)
        if is_off and has_reasoning(answer):
            raise BadRow(
                f"an answer has reasoning, and the template {self._chat.template.name} turns thinking on only with "
                f"{json.dumps(self.switch.on)}; add that to chat_template_kwargs, or give --drop_reasoning"
            )
        return row_kwargs

    def move_to_field(self, answer: Message) -> None:
        """Move an answer's reasoning, in place, to where the template looks for it, and drop it if it is blank."""
        reasoning = answer.pop("reasoning_content", "")
        if inline := self._split_inline(answer["content"]):
            thought, rest, _ = inline
            needs_field = not (self._inline_only or self._writes_inline(answer["content"], inline))
            if reasoning.strip():
                if thought in ("", reasoning.strip()):  # The row has it in both places.
                    answer["content"] = rest
            elif needs_field or (self.switch and not thought):
                reasoning, answer["content"] = thought, rest
        if reasoning.strip():
            answer["reasoning_content"] = answer[self._field] = reasoning

    def remove(self, answer: Message) -> None:
        """Remove an answer's reasoning in place, from its field and from its text."""
        answer.pop("reasoning_content", None)
        if inline := self._split_inline(answer["content"]):
            answer["content"] = inline.rest

    def prepare_answer(self, answer: Message) -> Message:
        """Return the answer with its literal think tags escaped, and without any thought that the template would cut.

        `finish_answer` undoes both. History needs neither: a server renders it as it is.
        """
        content = answer["content"]
        if "think>" not in content and not (self._inline_only and "reasoning_content" in answer):
            return answer
        inline = None if "reasoning_content" in answer else split_thought(content)
        if inline is None:
            content = _escape_tags(content)
        elif self._inline_only and not self._writes_inline(content, inline):
            content = _escape_tags(inline.rest)
        else:
            before, after = content[: inline.closed_at], content[inline.closed_at + len(_CLOSING) :]
            start = before.index(_OPENING) + len(_OPENING) if before.lstrip().startswith(_OPENING) else 0
            content = before[:start] + _escape_tags(before[start:]) + _CLOSING + _escape_tags(after)
        prepared = answer | {"content": content}
        if self._inline_only:
            prepared.pop("reasoning_content", None)
        return answer if prepared == answer else prepared

    def finish_answer(self, answer: Message, prompt: str, written: str) -> str:
        """Return `written`, the rendering of `prepare_answer(answer)`, with its thought and literal tags restored."""
        thought = self._withheld_thought(answer)
        if thought is not None:
            written = self._with_thought(thought, prompt, written)
        for tag, alias in _ALIASES.items():
            written = written.replace(alias, tag)
        return written

    def check_kept(self, answer: Message, written: str) -> None:
        """Raise `BadRow` if `written`, the template's text for `answer`, lacks part of its reasoning or its text."""
        content, reasoning = answer["content"], answer.get("reasoning_content", "")
        if not (reasoning or self._tags.search(content)):
            return
        if inline := self._split_inline(content):
            content, reasoning = inline.rest, reasoning or inline.thought
        template, squeezed = self._chat.template.name, _without_spaces(written)
        if any(_without_spaces(part) not in squeezed for part in self._tags.split(reasoning)):
            raise BadRow(
                f"the template {template} leaves out an answer's reasoning; "
                "give --template chatml, which writes it, or --drop_reasoning to train without it"
            )
        if any(_without_spaces(part) not in squeezed for part in self._tags.split(content)):
            raise BadRow(
                f"the template {template} leaves out part of an answer's text; give --template chatml, which keeps it"
            )

    def thinking_off_error(self) -> BadRow:
        """Return the error for an answer with reasoning after a prompt that has turned thinking off."""
        return BadRow(
            f"an answer has reasoning, but the prompt of the template {self._chat.template.name} leaves no room for "
            "it; turn thinking on in chat_template_kwargs, or give --drop_reasoning"
        )

    def ends_in_thought(self, text: str) -> bool:
        """Return whether `text` has opened a thought and not closed it."""
        return text.rfind(self._opening_tag) > text.rfind(self._closing_tag)

    def continue_thought(self, written: str) -> str:
        """Adapt an answer's text to a prompt that has opened a thought: drop its own opening, or close the thought."""
        if self._closing_tag not in written:
            return self._closing + written
        return written.removeprefix(self._opening)

    def _split_inline(self, content: str) -> InlineThought | None:
        """Split a leading thought off `content`, in the template's own tags or the usual ones. None if it has none."""
        if content.startswith(self._opening) and self._opening_tag not in self._chat.markers:
            return split_thought(content, self._opening, self._closing_tag)
        return split_thought(content)

    def _writes_inline(self, content: str, inline: InlineThought) -> bool:
        """Return whether the template, given this content with its inline thought, writes what the model would."""
        if not content.startswith(_CLOSING, inline.closed_at):  # The thought is in the template's own tags.
            return False
        return self._writes_opened if content.lstrip().startswith(_OPENING) else self._writes_unopened

    def _withheld_thought(self, answer: Message) -> str | None:
        """Return the reasoning that `prepare_answer` keeps from the template, if any."""
        if not self._inline_only:
            return None
        if "reasoning_content" in answer:
            return str(answer["reasoning_content"]).strip()
        inline = split_thought(answer["content"])
        return inline.thought if inline and not self._writes_inline(answer["content"], inline) else None

    def _with_thought(self, thought: str, prompt: str, written: str) -> str:
        """Put the thought before an answer that was written without one, with those tags that are not there yet."""
        if prompt.rstrip().endswith(_CLOSING):
            raise self.thinking_off_error()
        if not written.lstrip().startswith(_CLOSING):
            written = self._closing + written
        opening = "" if prompt.rstrip().endswith(_OPENING) else _OPENING
        if written.startswith("\n") and not (prompt + opening).endswith("\n"):
            opening += "\n"  # Both tags have a line of their own, or neither has.
        return opening + thought + written

    def _learn_field(self, field: str, text: str) -> None:
        """Learn the template's reasoning tags from `text`, its rendering of an answer with reasoning in `field`."""
        self._field = field
        before, _, after = text.partition(sentinel(8))
        self._closing = after.partition(sentinel(1))[0]
        opening_tags, closing_tags = self._chat.tags.findall(before), self._chat.tags.findall(self._closing)
        if opening_tags and closing_tags:
            self._opening_tag, self._closing_tag = opening_tags[-1], closing_tags[0]
            self._opening = before[before.rfind(self._opening_tag) :]
        self._writes_opened = _without_spaces(self._render_answer(_INLINE_ANSWER)) == _without_spaces(text)
        unopened = self._render_answer({"content": f"{sentinel(8)}{_CLOSING}{sentinel(1)}"})
        self._writes_unopened = self._writes_opened and (_OPENING in unopened or self._prompt_opens_thought)

    def _learn_inline(self) -> None:
        """Learn whether a template without a reasoning field knows the think tags, and keeps inline thoughts.

        It knows them if its prompt has one, or if it cuts the thought out of an earlier answer.
        """
        last = self._render_answer(_INLINE_ANSWER)
        earlier = self._render_answer(_INLINE_ANSWER, [_QUESTION, {"role": "assistant", "content": sentinel(2)}])
        cuts_thoughts = sentinel(1) in earlier and sentinel(8) not in earlier
        self._inline_only = cuts_thoughts or self._prompt_opens_thought
        if self._inline_only:
            self._writes_unopened = sentinel(8) in last
            # One that opens a thought before every answer would write the opening tag twice.
            self._writes_opened = sentinel(8) in last and last.partition(sentinel(0))[2].count(_OPENING) == 1

    def _render_answer(self, fields: Message, later: Sequence[Message] = ()) -> str:
        """Render a probe question, an answer of `fields` and `later` turns with thinking on. Return "" on failure."""
        return self._chat.try_render([_QUESTION, {"role": "assistant", **fields}, *later], kwargs=self._thinking_on)

    def _find_switches(self) -> list[Switch]:
        """Return the template's thinking switches: variables named for thinking that change the first prompt."""
        source, switches = self._chat.template.source, []
        for on, off in _ON_AND_OFF:
            # A template that only prints a level, as in "Reasoning: none", does not know that one.
            if isinstance(off, str) and not re.search(f"[\"']{off}[\"']", source):
                continue
            for name in sorted(set(_VARIABLE.findall(source))):
                switch = Switch({name: on}, {name: off})
                if name.startswith(_NEGATIVE):
                    switch = Switch(on=switch.off, off=switch.on)
                with suppress(BadRow):
                    default, thinking, plain = (self._prompt(kwargs) for kwargs in ({}, *switch))
                    if thinking != plain and thinking.count("True") == plain.count("True"):
                        keeps_its_level = isinstance(on, str) and default != plain
                        switches.append(switch._replace(on={}) if keeps_its_level else switch)
        return switches

    def _prompt(self, kwargs: dict[str, Any]) -> str:
        """Return the generation prompt for a probe question under the template arguments `kwargs`."""
        return self._chat.render([_QUESTION], prompt=True, kwargs=kwargs)


def _escape_tags(text: str) -> str:
    """Replace the think tags in `text` with aliases that no template acts on."""
    for tag, alias in _ALIASES.items():
        text = text.replace(tag, alias)
    return text


def _without_spaces(text: str) -> str:
    return "".join(text.split())
