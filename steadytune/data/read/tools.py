"""Tool definitions and calls, brought into the form that transformers' chat templates expect."""

import json
from copy import deepcopy
from typing import Any

from .fields import Fields, as_list, as_text, describe_type, fold_keys, is_filled, take
from .names import ARGUMENTS, PARAMETERS, ReadOptions, RowNotes, columns_flag
from .records import BadRow, UnclearRow, parse_json, quoted

Message = dict[str, Any]
_CALL_METADATA = ("id", "type", "index", "call_id")
_DECLARATIONS = ("functiondeclarations", "function_declarations")  # Vertex AI has several functions in one tool.
# The known fields of a call and of a tool, by the name of the one that each needs most.
_KNOWN_FIELDS = {
    "arguments": {"function", "name", *_CALL_METADATA, *ARGUMENTS},
    "parameters": {"function", "name", "id", "type", "description", "strict", *_DECLARATIONS, *PARAMETERS},
}


class ToolReader:
    """Reads the tools and the calls of one row. Their fields of unknown name are kept for the template."""

    def __init__(self, options: ReadOptions, notes: RowNotes) -> None:
        self._options, self._notes = options, notes

    def read_tools(self, value: Any) -> list[dict[str, Any]]:
        """Return a row's tool definitions, in any spelling, as {"type": "function", "function": {...}}."""
        tools = []
        for tool in as_list(value, '"tools"'):
            fields = self._fields(tool, "parameters", "a tool")
            if functions := as_list(take(fields, *_DECLARATIONS), "a tool"):
                tools += [self._tool(self._fields(each, "parameters", "a tool"), {}) for each in functions]
            elif "function" in fields:
                tools.append(self._tool(self._fields(fields.pop("function"), "parameters", "a tool"), fields))
            else:
                tools.append(self._tool(fields, {}))
        return tools

    def read_calls(self, value: Any, what: str) -> list[dict[str, Any]]:
        """Return one tool call or several, given as objects or JSON text, as a list in transformers' form."""
        if isinstance(value, str) and value.strip():
            value = parse_json(value, what)
        return [self._call(call, what) for call in ([value] if isinstance(value, dict) else as_list(value, what))]

    def _fields(self, value: Any, own_name: str, what: str) -> Fields:
        """Return a tool's or a call's fields after --columns. Unknown keys keep their case, as templates print them."""
        if isinstance(value, str) and value.startswith("{"):
            value = parse_json(value, what)
        fields, known = fold_keys(value, what), _KNOWN_FIELDS[own_name]
        self._options.apply_to_function(fields, own_name, known, self._notes)
        self._notes.in_functions.update(fields.keys() - known)
        spellings = {key.strip().lower(): key for key in value}
        return {name if name in known else spellings[name]: item for name, item in fields.items()}

    def _tool(self, function: Fields, beside: Fields) -> dict[str, Any]:
        """Build one tool definition in transformers' form. `beside` are the fields next to "function"."""
        as_text(function.get("name"), "a tool's name")
        key = next((key for key in PARAMETERS if key in function or key in beside), None)
        if key is None:
            _refuse_unknown(function | beside, "tool", "parameters")
        elif key not in function:
            function[key] = beside.pop(key)
        function = {"parameters" if name == key else name: item for name, item in function.items()}
        beside.pop("type", None)
        return {"type": "function", "function": function, **beside}

    def _call(self, value: Any, what: str) -> dict[str, Any]:
        """Build one tool call in transformers' form, with its arguments as a dict."""
        call = self._fields(value, "arguments", what)
        if "function" in call:
            function = self._fields(call.pop("function"), "arguments", what)
        else:
            function, call = call, {key: call.pop(key) for key in _CALL_METADATA if key in call}
        name = as_text(function.pop("name", None), f"the name in {what}")
        given = [(fields, key) for fields in (function, call) for key in ARGUMENTS if key in fields]
        if not given:
            _refuse_unknown(function | call, "call", "arguments")
        candidates = [fields.pop(key) for fields, key in given]
        arguments: Any = next((each for each in candidates if each not in ("", "{}", {})), {})
        if isinstance(arguments, str):
            arguments = parse_json(arguments, f'"arguments" of {what}') if arguments.strip() else {}
        if not isinstance(arguments, dict):
            raise BadRow(f'"arguments" of {what} is {describe_type(arguments)}, not an object')
        identity = {"id": as_text(call.pop("id"), f"the id of {what}")} if "id" in call else {}
        call.pop("type", None)
        return {**identity, "type": "function", "function": {"name": name, "arguments": arguments, **function}, **call}


def _refuse_unknown(fields: Fields, kind: str, lacking: str) -> None:
    """Raise `UnclearRow` if a tool or call that lacks its parameters or arguments has an unknown field instead."""
    for name in sorted(fields.keys() - _KNOWN_FIELDS[lacking]):
        if is_filled(fields[name]):
            raise UnclearRow(
                f'a {kind} has no "{lacking}", but it has {quoted(name)}. Give {columns_flag(lacking, name)} if that '
                f"field holds them, or {columns_flag('unused', name)} if the {kind} has none"
            )


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Return the messages with an id on each call, and its id and name on each result, as some templates require."""
    linked, count = [], 0
    unanswered: list[dict[str, Any]] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            # Nine letters and digits satisfy the strictest templates.
            unanswered = [{"id": f"call{count + index:05d}", **call} for index, call in enumerate(calls)]
            count += len(calls)
            message = {**message, "tool_calls": list(unanswered)}
        elif message["role"] == "tool" and unanswered:
            call = next((call for call in unanswered if call["id"] == message.get("tool_call_id")), unanswered[0])
            unanswered.remove(call)
            message = {"tool_call_id": call["id"], "name": call["function"]["name"], **message}
        linked.append(message)
    return linked


def with_text_arguments(messages: list[Message]) -> list[Message]:
    """Return the messages with each call's arguments as JSON text, for templates that expect the OpenAI API's form."""
    messages = deepcopy(messages)
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return messages
