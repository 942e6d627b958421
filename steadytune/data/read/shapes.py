"""Turns a row of any known shape into a conversation."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from .fields import as_list, as_object, as_text, fold_keys, pick
from .records import MAX_MESSAGES, BadRow
from .tools import Message, parse_calls, parse_tools

SHAPES_HELP = (
    'A row needs "messages", "conversations", "conversation", "instruction" and "output", '
    '"prompt" and "completion", or "text".'
)
_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "question")
_ANSWERS = ("output", "completion", "response", "answer")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}


@dataclass
class Conversation:
    """Messages in transformers' form. An assistant message with "weight": 0 is context, not an answer."""

    kind: Literal["sharegpt", "chat", "instruction", "text"]
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    input: str = ""  # Belongs to the last prompt; how it is joined on depends on the template.


def is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and "weight" not in message


def names_a_shape(columns: Iterable[str]) -> bool:
    names = {column.strip().lower() for column in columns}
    return bool(names & {*_CHATS, "text"} or (names & {*_PROMPTS, "input"} and names & {*_ANSWERS}))


def parse_row(row: Any) -> Conversation | None:
    """None for a row with nothing in it."""
    fields = {} if row is None else fold_keys(row, "the row")
    filled = {key for key, value in fields.items() if value != ""}
    if not filled:
        return None
    chats = [key for key in _CHATS if key in filled and fields[key] != []]
    if chats:
        conversation = _chat(fields, chats)
    elif filled & {*_ANSWERS, "instruction"} or (filled & {*_PROMPTS} and not _is_plain_text(fields)):
        conversation = _instruction(fields)
    elif "text" in filled:
        return Conversation("text", [{"role": "assistant", "content": as_text(fields["text"], '"text"')}])
    elif fields.keys() & {*_CHATS}:
        raise BadRow("the conversation is empty")
    else:
        raise BadRow(f"no known shape has the fields {', '.join(sorted(filled)[:8])[:200]}. {SHAPES_HELP[:-1]}")
    _add_system(conversation.messages, pick(fields, "system", "system_prompt"))
    conversation.tools = parse_tools(pick(fields, "tools", "functions"))
    if len(conversation.messages) > MAX_MESSAGES:
        raise BadRow(f"the row has more than the limit of {MAX_MESSAGES:,} messages")
    return conversation


def _is_plain_text(fields: dict[str, Any]) -> bool:
    """A "text" beside an empty answer is that row already formatted, and would put loss on its prompt."""
    return bool(fields.get("text")) and not fields.keys() & {*_ANSWERS}


def _add_system(messages: list[Message], value: Any) -> None:
    if value is None or not (system := as_text(value, '"system"')):
        return
    if not messages or messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    elif messages[0]["content"] != system:
        raise BadRow('the row has both a "system" field and a different system turn; remove one')


def _chat(fields: dict[str, Any], keys: list[str]) -> Conversation:
    turns = _turns(pick(fields, *keys), keys[0])
    if turns and "output" in turns[0] and not turns[0].keys() & {"role", "from"}:
        return _exchanges(turns)
    return Conversation("sharegpt" if turns and "from" in turns[0] else "chat", _messages(turns))


def _turns(value: Any, key: str) -> list[dict[str, Any]]:
    return [as_object(turn, f"turn {number}") for number, turn in enumerate(as_list(value, f'"{key}"'), 1)]


def _messages(turns: list[dict[str, Any]]) -> list[Message]:
    messages: list[Message] = []
    for number, turn in enumerate(turns, 1):
        name = as_text(pick(turn, "role", "from"), f"the role of turn {number}")
        role = _ROLES.get(name.strip().lower())
        if role is None:
            raise BadRow(f'turn {number} has the unknown role "{name[:40]}"; use system, user, assistant or tool')
        message = _message(role, turn, f"turn {number}")
        if role == "call" and messages and messages[-1]["role"] == "assistant":
            # ShareGPT spreads a remark and its calls over several turns, which a model writes as one.
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        else:
            messages.append(message)
    return messages


def _message(role: str, turn: dict[str, Any], what: str) -> Message:
    content = pick(turn, "content", "value", "text")
    calls = None
    if role == "call":
        role, content, calls = "assistant", "", parse_calls(content, f"the tool call in {what}")
    elif role == "assistant" and (given := pick(turn, "tool_calls", "function_call")):
        calls = parse_calls(given, f"the tool call in {what}")
    elif role == "tool" and _is_structured(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    message: Message = {
        "role": role,
        "content": "" if calls and content is None else as_text(content, f"the text of {what}"),
    }
    if calls:
        message["tool_calls"] = calls
    if role == "assistant":
        if reasoning := pick(turn, "reasoning_content", "thinking", "reasoning"):
            message["reasoning_content"] = as_text(reasoning, f"the reasoning of {what}")
        if turn.get("weight", 1) not in (0, 1):
            raise BadRow(f'{what} has a "weight" other than 0 or 1')
        if turn.get("weight") == 0:
            message["weight"] = 0
    elif role == "tool":
        message |= {key: as_text(turn[key], f'"{key}" of {what}') for key in ("name", "tool_call_id") if key in turn}
    return message


def _is_structured(result: Any) -> bool:
    if isinstance(result, list):
        return not (result and all(isinstance(part, dict) and part.get("type") == "text" for part in result))
    return isinstance(result, dict)


def _exchange(prompt: Any, answer: Any, what: str) -> list[Message]:
    return [
        {"role": "user", "content": as_text(prompt, f"the prompt of {what}")},
        {"role": "assistant", "content": as_text(answer, f"the answer of {what}")},
    ]


def _exchanges(turns: list[dict[str, Any]]) -> Conversation:
    """xtuner's list of system, input and output. An output alone is its spelling of plain text."""
    messages: list[Message] = []
    system = ""
    for number, turn in enumerate(turns, 1):
        given = as_text(turn.get("system", ""), f'"system" of turn {number}')
        if given and given != system:
            system = given
            messages.append({"role": "system", "content": system})
        messages += _exchange(turn.get("input", ""), turn.get("output"), f"turn {number}")
    if len(messages) == 2 and not messages[0]["content"]:
        return Conversation("text", messages[1:])
    return Conversation("chat", messages)


def _instruction(fields: dict[str, Any]) -> Conversation:
    prompt, answer = pick(fields, *_PROMPTS), pick(fields, *_ANSWERS)
    if answer is None:
        raise BadRow('the answer ("output" or "completion") is missing or null')
    if isinstance(prompt, list) and prompt and fold_keys(prompt[0], "turn 1").keys() & {"role", "from"}:
        context = _messages(_turns(prompt, "prompt"))
        reply = [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer
        context = [{**message, "weight": 0} if is_answer(message) else message for message in context]
        return Conversation("chat", context + _messages(_turns(reply, "completion")))
    instruction = as_text("" if prompt is None else prompt, "the instruction")
    extra = pick(fields, "input", "context")
    extra = as_text("" if extra is None else extra, '"input"')
    if not (instruction or extra):
        raise BadRow('the prompt ("instruction" or "prompt") is missing or empty')
    messages: list[Message] = []
    for pair in as_list(fields.get("history"), '"history"'):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRow('"history" must be a list of [prompt, answer] pairs')
        messages += _exchange(pair[0], pair[1], 'a pair in "history"')
    messages += _exchange(instruction or extra, answer, "the row")
    return Conversation("instruction", messages, input=extra if instruction else "")
