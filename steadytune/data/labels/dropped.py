"""Templates pass over what they have no place for without a word. This makes it an error."""

from typing import Any

from ..read.records import BadRow
from ..read.tools import Message
from .chat_format import ChatFormat, Tools, mark

_NAMES = {"system": "system turn", "user": "user turn", "assistant": "answer", "tool": "tool result"}


def check_nothing_dropped(chat: ChatFormat, messages: list[Message], tools: Tools) -> None:
    """Puts a mark in every part of the conversation, and looks for each one in the rendering."""
    parts: list[tuple[str, int]] = []

    def new_mark(what: str, index: int) -> str:
        parts.append((what, index))
        return mark(len(parts) - 1)

    def renamed(item: dict[str, Any], what: str, index: int) -> dict[str, Any]:
        return {**item, "function": {**item["function"], "name": "f" + new_mark(what, index)}}

    marked_tools = [renamed(tool, "tool definitions", 0) for tool in tools]
    marked = []
    for index, message in enumerate(messages):
        message = dict(message)
        if message["content"].strip():
            message["content"] = new_mark(f"{_NAMES[message['role']]} (turn {index + 1})", index)
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [renamed(call, f"tool call (turn {index + 1})", index) for call in calls]
        marked.append(message)

    text = chat.render(marked, marked_tools)
    for number, (what, index) in enumerate(parts):
        if mark(number) in text:
            continue
        # A template may shorten history, as long as the part is there for the answer that it belongs to.
        answer = next((i for i in range(index, len(marked)) if marked[i]["role"] == "assistant"), len(marked))
        if mark(number) not in chat.render(marked[: answer + 1], marked_tools):
            raise BadRow(f"the template {chat.template.name} would drop the {what}; choose another with --template")
