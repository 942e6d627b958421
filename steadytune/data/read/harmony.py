"""Reads answers in OpenAI's harmony format, where one answer is several messages, each on a channel."""

from .fields import Fields, as_text, take
from .names import CONTENTS
from .records import BadRow
from .tools import Message

_CHANNELS = ("analysis", "commentary", "final")
_FUNCTIONS = "functions."  # The namespace of the tools that a row declares.


def respell(turn: Fields, what: str) -> bool:
    """Gives a harmony message the usual fields, and returns whether its answer goes on in the next message."""
    if str(turn.get("role")).startswith(_FUNCTIONS):
        turn["role"], turn["name"] = "tool", turn["role"]
    channel = str(turn.get("channel")).strip().lower()
    if channel not in _CHANNELS:  # Other data has channels such as "email".
        return False
    del turn["channel"]
    turn.pop("content_type", None)
    recipient = as_text(take(turn, "recipient", "to") or "all", f"the recipient of {what}").strip()
    if str(turn.get("role")).strip().lower() != "assistant":
        if isinstance(turn.get("name"), str):
            turn["name"] = turn["name"].removeprefix(_FUNCTIONS)
        return False
    if recipient not in ("all", "user"):
        arguments = take(turn, *CONTENTS)
        if not isinstance(arguments, dict):
            arguments = as_text(arguments, f"the text of {what}")
        turn["tool_calls"] = [{"name": recipient.removeprefix(_FUNCTIONS), "arguments": arguments}]
    elif channel == "analysis":
        turn["content"], turn["reasoning_content"] = "", take(turn, *CONTENTS)
    return channel != "final"


def join(answer: Message, rest: Message, what: str) -> None:
    """Adds the next message of an answer to it."""
    if answer.get("weight") != rest.get("weight"):
        raise BadRow(f"{what} is marked for loss in another way than the start of its answer")
    for key in ("reasoning_content", "content"):
        if rest.get(key):
            answer[key] = f"{answer[key]}\n\n{rest[key]}" if answer.get(key) else rest[key]
    if "tool_calls" in rest:
        answer.setdefault("tool_calls", []).extend(rest["tool_calls"])


def check_complete(answer: Message, what: str) -> None:
    if not (answer["content"] or "tool_calls" in answer):
        raise BadRow(f'{what} is on the "analysis" channel, and no final answer or tool call follows it')
