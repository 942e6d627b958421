"""Templates ignore what they have no place for without a word. This makes it an error."""

from collections import Counter
from typing import Any

from ..read.records import BadRow, quoted
from ..read.tools import Message
from .chat_format import ChatFormat, Tools, mark, marks_in

_NAMES = {"system": "system turn", "user": "user turn", "assistant": "answer", "tool": "tool result"}
_ADVICE = "choose another template, such as --template chatml"  # Which writes every kind of turn.
# Each costs a rendering, and a template that shortens history does so in one way throughout.
_MOST_RECHECKS_OF_A_KIND = 8


def check_nothing_dropped(chat: ChatFormat, messages: list[Message], tools: Tools, kwargs: dict[str, Any]) -> None:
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
            role = message["role"]
            message["content"] = new_mark(_NAMES.get(role) or f"turn of {quoted(role)}", index)
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [renamed(call, "tool call", index) for call in calls]
        marked.append(message)

    try:
        written = marks_in(chat.render(marked, marked_tools, kwargs=kwargs))
    except BadRow as error:
        if tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            raise BadRow(f"{error}; {_ADVICE}") from None
        raise
    rechecks: Counter[str] = Counter()
    for number, (what, index) in enumerate(parts):
        if mark(number) in written or rechecks[what] == _MOST_RECHECKS_OF_A_KIND:
            continue
        rechecks[what] += 1
        # A template may shorten history, as long as the part is there for the answer that it belongs to.
        answer = next((i for i in range(index, len(marked)) if marked[i]["role"] == "assistant"), len(marked))
        if mark(number) not in chat.render(marked[: answer + 1], marked_tools, kwargs=kwargs):
            part = what if number < len(tools) else f"{what} (turn {index + 1})"
            raise BadRow(f"the template {chat.template.name} would drop the {part}; {_ADVICE}")
