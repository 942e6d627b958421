"""Tool definitions and calls, brought into the form that transformers' chat templates expect."""

import json
from typing import Any

from .fields import as_list, as_object, as_text, kind_of
from .records import BadRow, parse_json

Message = dict[str, Any]


def parse_tools(value: Any) -> list[dict[str, Any]]:
    tools = []
    for tool in as_list(value, '"tools"'):
        fields = as_object(tool, "a tool")
        # Vertex AI declares several functions in one tool.
        declared = fields.get("functiondeclarations", fields.get("function_declarations"))
        for each in as_list(declared, "a tool") or [fields.get("function", tool)]:
            function = as_object(each, "a tool")
            as_text(function.get("name"), "a tool's name")
            tools.append({"type": "function", "function": function})
    return tools


def parse_calls(value: Any, what: str) -> list[dict[str, Any]]:
    """One call or several, as objects or as JSON text."""
    if isinstance(value, str) and value.strip():
        value = parse_json(value, what)
    return [_parse_call(call, what) for call in ([value] if isinstance(value, dict) else as_list(value, what))]


def _parse_call(value: Any, what: str) -> dict[str, Any]:
    call = as_object(value, what)
    function = as_object(call.get("function", call), what)
    arguments = function.get("arguments", function.get("parameters", function.get("args", {})))
    if isinstance(arguments, str):
        arguments = parse_json(arguments, f'"arguments" of {what}') if arguments.strip() else {}
    if not isinstance(arguments, dict):
        raise BadRow(f'"arguments" of {what} is {kind_of(arguments)}, not an object')
    name = as_text(function.get("name"), f"the name in {what}")
    identity = {"id": as_text(call["id"], f"the id of {what}")} if "id" in call else {}
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Ties each result to its call by id and name, which some templates require and ShareGPT does not record."""
    linked, count = [], 0
    waiting: list[dict[str, Any]] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            # Nine letters and digits satisfy the strictest templates.
            waiting = [{"id": f"call{count + index:05d}", **call} for index, call in enumerate(calls)]
            count += len(calls)
            message = {**message, "tool_calls": list(waiting)}
        elif message["role"] == "tool" and waiting:
            call = next((call for call in waiting if call["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message = {"tool_call_id": call["id"], "name": call["function"]["name"], **message}
        linked.append(message)
    return linked


def with_text_arguments(messages: list[Message]) -> list[Message]:
    """Arguments as JSON text, for templates that paste them in as the OpenAI API gives them."""

    def as_json(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": arguments}}

    return [
        {**message, "tool_calls": list(map(as_json, message["tool_calls"]))} if "tool_calls" in message else message
        for message in messages
    ]
