"""Gives a template the fields of a row and of its turns that the reader has no meaning for.

A row's fields become the template's variables, and a turn's stay on its message, as in `apply_chat_template`. A field
that the template does not read is left out, unless that might change what the row teaches: then the run stops.
"""

import re
from contextlib import suppress
from typing import Any, NamedTuple

import jinja2
import jinja2.meta
from jinja2 import nodes

from ..read.fields import as_bool
from ..read.names import LOSS, NO_LOSS, TOOLS, columns_flag
from ..read.records import BadRow, Cell, UnclearRow, parse_json, quoted
from ..read.shapes import Conversation
from ..read.tools import Message
from ..read.turns import OTHER_FIELDS, ROLE_NAMES
from .chat_format import RESERVED_VARIABLES, ChatFormat, sentinel

# transformers adds these tags and functions to Jinja.
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")
_FUNCTIONS = {"raise_exception", "strftime_now"}
_OWN_KEYS = {"weight", "in_prompt", "greeting", "results", OTHER_FIELDS}  # Which steadytune puts on messages.
_RESULTS = re.compile(r"(tool|function)_?(response|result|output)s?", re.IGNORECASE)
_TOOL_USE = re.compile(rf"(tool|function)(s|_?calls?)|{_RESULTS.pattern}", re.IGNORECASE)


class _Field(NamedTuple):
    name: str  # In lower case, as the reader has it.
    in_turns: bool


class Passed(NamedTuple):
    """What a conversation's other fields gave the template."""

    variables: dict[str, Any]
    message_keys: set[str]  # The keys of messages that it proved to read.
    names: list[str]  # Of all that it was given, those in tools and calls included, as --columns takes them.


class OtherFields:
    def __init__(self, chat_format: ChatFormat) -> None:
        """Parse the template to find the variables, message keys and roles that it may read."""
        self._format = chat_format
        environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
        tree = environment.parse(_GENERATION_TAG.sub("", chat_format.template.source))
        variables = jinja2.meta.find_undeclared_variables(tree) - RESERVED_VARIABLES - _FUNCTIONS
        keys = _strings_in(tree) | {node.attr for node in tree.find_all(nodes.Getattr)}
        role_tests = (test for test in tree.find_all(nodes.Compare) if "role" in repr(test.expr))
        self._roles = {*ROLE_NAMES}.union(*(_strings_in(operand) for test in role_tests for operand in test.ops))
        # Each maps a name in lower case to the template's spelling of it.
        self._variables = {name.lower(): name for name in sorted(variables)}
        self._keys = {name.lower(): name for name in sorted(keys)}
        probe = [{"role": role, "content": "x", sentinel(0): sentinel(1)} for role in ("user", "assistant")]
        self._writes_whole_messages = sentinel(1) in chat_format.try_render(probe)

    def pass_on(self, conversation: Conversation) -> Passed:
        """Move the turns' other fields onto their messages, and return the row's as template variables."""
        notes = conversation.notes
        has_others = [message for message in conversation.messages if OTHER_FIELDS in message]
        if has_others:
            self._check_roles(conversation.messages)
        offered = {_Field(name, False) for name in conversation.other_fields if name in self._variables}
        in_turns = {name for message in has_others for name in message[OTHER_FIELDS]}
        offered |= {_Field(name, True) for name in in_turns if self._may_read(name)}
        read = self._fields_read(conversation, offered)
        for field in read:
            notes.note_passed_on(field.name, field.in_turns)
        self._check_unread(conversation, in_turns, read)
        if not (has_others or offered):
            return Passed({}, set(), sorted(notes.in_functions))
        messages, variables = self._with_fields(conversation, offered)
        written = {self._keys.get(field.name, field.name) for field in read if field.in_turns}
        conversation.messages = [part for message in messages for part in _split_at_results(message, written)]
        return Passed(variables, written, sorted({field.name for field in offered} | notes.in_functions))

    def _may_read(self, name: str) -> bool:
        """Return whether the template might read a message's field `name`, going by its source."""
        return (name in self._keys or self._writes_whole_messages) and name not in _OWN_KEYS

    def _check_roles(self, messages: list[Message]) -> None:
        """Raise `BadRow` for a turn whose role neither steadytune nor the template knows."""
        for number, message in enumerate(messages, 1):
            if message["role"] not in self._roles:
                role = quoted(message["role"])
                raise BadRow(f"turn {number} has the unknown role {role}; use system, user, assistant or tool")

    def _with_fields(self, conversation: Conversation, fields: set[_Field]) -> tuple[list[Message], dict[str, Any]]:
        """Return the messages and the variables that the template gets if it is given just these other `fields`."""
        messages = []
        for message in conversation.messages:
            message = dict(message)
            for name, value in message.pop(OTHER_FIELDS, {}).items():
                if (name, True) in fields:
                    message.setdefault(self._keys.get(name, name), value)
            if message["content"] is None:
                message["content"] = ""
            messages.append(message)
        variables = {
            self._variables[name]: _as_variable(value)
            for name, value in conversation.other_fields.items()
            if (name, False) in fields
        }
        return messages, variables

    def _fields_read(self, conversation: Conversation, offered: set[_Field]) -> set[_Field]:
        """Return those of the `offered` fields without which the template writes something else."""
        if not offered:
            return set()
        with_all = self._renderings(conversation, offered)
        if with_all == self._renderings(conversation, set()):
            return set() if with_all else offered  # If the template fails, the row is bad for a cause of its own.
        if len(offered) == 1:
            return offered
        # Where either of two fields would have the effect, neither is missed alone.
        return {field for field in offered if self._renderings(conversation, offered - {field}) != with_all} or offered

    def _renderings(self, conversation: Conversation, fields: set[_Field]) -> list[str]:
        """Render the conversation and its last prompt with just these other `fields`, as far as the template can."""
        messages, variables = self._with_fields(conversation, fields)
        messages, kwargs = self._format.format_calls(messages), variables | conversation.template_kwargs
        texts = []
        with suppress(BadRow):
            texts.append(self._format.render(messages, conversation.tools, kwargs=kwargs))
            texts.append(self._format.render(messages[:-1], conversation.tools, prompt=True, kwargs=kwargs))
        return texts

    def _check_unread(self, conversation: Conversation, in_turns: set[str], read: set[_Field]) -> None:
        """Raise an error if the template ignores a field without which the row may teach something else."""
        unread = sorted(name for name in in_turns if (name, True) not in read)
        for name in unread:
            if name in conversation.notes.possible_marks:
                raise UnclearRow(
                    f"the yes-or-no field {quoted(name)} may say which answers to learn. Give "
                    f"{columns_flag(LOSS, name)} to mask those where it is false, {columns_flag(NO_LOSS, name)} to "
                    f"mask those where it is true, or {columns_flag('unused', name)} to learn them all"
                )
            is_listed_twice = name in TOOLS and conversation.tools
            if _TOOL_USE.fullmatch(name) and not is_listed_twice:
                raise self._unread_tool_error(name, conversation)
        for name in conversation.other_prompts:
            if (name, False) not in read:
                raise UnclearRow(
                    f"{quoted(name)} looks like a part of the prompt, and the prompt lacks its text. Put it there, or "
                    f"train without it by {columns_flag('unused', name)}"
                )
        written = {field.name for field in read if field.in_turns} - {"name"}
        for number, message in enumerate(conversation.messages, 1):
            if message["content"] is None and written.isdisjoint(message[OTHER_FIELDS]):
                raise BadRow(f"the text of turn {number} is missing or null")

    def _unread_tool_error(self, name: str, conversation: Conversation) -> UnclearRow:
        cause = (
            f"the template {self._format.template.name} does not read a turn's {quoted(name)}. Choose the --template "
            'that the rows were written for, or give them "tools", "tool_calls" and turns of the role "tool"'
        )
        # Without its results, an answer would be taught before its calls. Without its calls, one may have no text.
        if _RESULTS.fullmatch(name) or any(message["content"] is None for message in conversation.messages):
            return UnclearRow(cause)
        return UnclearRow(f"{cause}. To train without it, give {columns_flag('unused', name)}")


def _strings_in(node: nodes.Node) -> set[str]:
    return {constant.value for constant in node.find_all(nodes.Const) if isinstance(constant.value, str)}


def _as_variable(value: Any) -> Any:
    """Return a field as Jinja needs it: a table cell's JSON parsed, and text such as "false" as a bool."""
    if isinstance(value, Cell):
        with suppress(BadRow):
            return parse_json(value)
    truth = as_bool(value)
    return value if truth is None else truth


def without_results(answer: Message) -> Message:
    """Return the answer without its tool calls' results, which the model does not write."""
    if "results" not in answer:
        return answer
    return {key: value for key, value in answer.items() if key not in answer["results"]}


def _split_at_results(message: Message, written: set[str]) -> list[Message]:
    """Split an answer that holds its own calls' results into the calls and what the model writes after the results.

    The first part names the fields with the results under "results", since they are no part of what it teaches.
    """
    results = [name for name in written if name in message and _RESULTS.fullmatch(name)]
    if message["role"] != "assistant" or not results:
        return [message]
    calls = {**message, "content": "", "results": results}
    if "tool_calls" not in message:
        calls["weight"] = 0
    if not message["content"]:
        return [calls]
    return [calls, {key: message[key] for key in ("role", "content", "weight", "in_prompt") if key in message}]
