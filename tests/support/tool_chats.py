"""Model-written conversations with tools and reasoning, as rows hold them and as a server's clients send them."""

import copy
import json

from tests.support.rows import turn

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Today's <°C> & sky.", "parameters": CITY}}
]


def call(city):
    return {"type": "function", "function": {"name": "weather", "arguments": {"city": city}}}


# A system turn, a remark before two calls, two results in a row, and text that JSON or HTML might escape.
TALK = [
    turn("system", "Be brief."),
    turn("user", "Zürich or 東京?"),
    turn("assistant", "Let me see.", reasoning_content="I need both.", tool_calls=[call("Zürich"), call("東京")]),
    turn("tool", '{"sky": "clear"}'),
    turn("tool", "rain"),
    turn("assistant", "Zürich.", reasoning_content="It is dry there."),
    turn("user", "And Oslo?"),
    turn("assistant", "", tool_calls=[call('Oslo "O\'Hare"\n')]),
    turn("tool", "snow"),
    turn("assistant", "It snows."),
]


def as_a_client_sends(messages):
    """OpenAI's form: arguments as JSON text, and null for no content."""
    messages = copy.deepcopy(messages)
    for message in messages:
        message["content"] = message["content"] or None
        for each in message.get("tool_calls", []):
            each["function"]["arguments"] = json.dumps(each["function"]["arguments"], ensure_ascii=False)
    return messages
