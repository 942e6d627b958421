"""Reads a list of turns, in any of its spellings, into messages in transformers' form."""

import json
import re
from typing import Any

from .fields import Fields, as_list, as_object, as_text, fold_keys, is_filled, take, yes_or_no
from .names import CONTENTS, LOSS, NO_LOSS, REASONINGS, ROLES, ReadOptions, RowNotes
from .records import MAX_MESSAGES, TOO_MANY_MESSAGES, BadRow, UnclearRow, quoted
from .tools import Message, ToolReader

ROLE_NAMES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
# A turn with no role may hold a prompt and its answer under one of these pairs of keys.
_EXCHANGE_KEYS = (("input", "output"), ("human", "assistant"), ("user", "assistant"), ("query", "response"))
LOSS_MARKS = ("weight", LOSS, "loss_weight", "loss_mask", "loss_scale", "train", "trainable")
_COUNTER = re.compile(r"(.*[_ -])?(id|idx|index|number|turn|round|step)")  # 0 for one answer, and 1 for the next.
_ABOUT_LOSS = re.compile("mask|loss|train|learn|skip|ignore")
OTHER_FIELDS = "other_fields"  # The key under which a message keeps its turn's fields of unknown name.
_MEDIA = {
    **dict.fromkeys(("image", "images", "image_url", "image_urls", "image_path"), "images"),
    **dict.fromkeys(("video", "videos"), "video"),
    **dict.fromkeys(("audio", "audios"), "audio"),
}
# In OpenAI's harmony format one answer is several messages, each on a channel.
_HARMONY_CHANNELS = ("analysis", "commentary", "final")
_HARMONY_TOOLS = "functions."  # The namespace of the tools that a row declares.


def is_answer(message: Message) -> bool:
    """Return whether the message is an assistant's that carries loss. One with "weight": 0 is only context."""
    return message["role"] == "assistant" and "weight" not in message


def role_of(fields: Fields) -> str | None:
    """Return our name for the role in a turn's fields, or None if it has no known one."""
    names = (fields[key].strip().lower() for key in ROLES if isinstance(fields.get(key), str))
    return next((ROLE_NAMES[name] for name in names if name in ROLE_NAMES), None)


def refuse_media(fields: Fields, what: str) -> None:
    for key in sorted(fields.keys() & _MEDIA):
        if fields[key] and is_filled(fields[key]):
            raise BadRow(
                f"{what} has {_MEDIA[key]}, and only text can be trained on; "
                f"if the text stands by itself, give --columns unused={key}"
            )


def exchange(prompt: Any, answer: Any, what: str) -> list[Message]:
    """Return a user's message and an assistant's, with these texts."""
    return [
        {"role": "user", "content": as_text(prompt, f"the prompt of {what}")},
        {"role": "assistant", "content": as_text(answer, f"the answer of {what}")},
    ]


class TurnReader:
    """Reads the turns of one row. `style` is how the last list was spelled: "chat", "sharegpt" or "exchanges"."""

    def __init__(self, options: ReadOptions, notes: RowNotes) -> None:
        self.notes, self.options = notes, options
        self.tools = ToolReader(options, notes)
        self.style = "chat"

    def read(self, value: Any, key: str) -> list[Message]:
        """Convert the turns in a row's field `key` into messages, and set `style` to their spelling."""
        items = as_list(value, f'"{key}"')
        if len(items) > 2 * MAX_MESSAGES:  # Calls join the turn before them, so there may be more turns than messages.
            raise BadRow(TOO_MANY_MESSAGES)
        self.style = "chat"
        if not self.options.pairs and all(map(_is_plain_message, items)):
            return list(items)  # They stay as they are, down to the order of their keys.
        if all(isinstance(item, str) for item in items) and not all(item.startswith("{") for item in items):
            return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(items)]
        turns = [self._fields(item, f"turn {number}") for number, item in enumerate(items, 1)]
        first = turns[0] if turns else {}
        if keys := _exchange_keys(first):
            self.style = "exchanges"
            return self._exchanges(turns, *keys)
        self.style = "sharegpt" if "from" in first else "chat"
        return self._messages(turns)

    def _fields(self, item: Any, what: str) -> Fields:
        """Return one turn's fields, with lower-case keys and --columns applied. Raise `BadRow` for media."""
        turn = as_object(item, what)
        if self.options.pairs:
            self.options.apply_to_turn(turn, self.notes)
        refuse_media(turn, what)
        return turn

    def _exchanges(self, turns: list[Fields], prompt_key: str, answer_key: str) -> list[Message]:
        """Convert turns that each hold a prompt and its answer into messages."""
        messages: list[Message] = []
        system = ""
        for number, turn in enumerate(turns, 1):
            what = f"turn {number}"
            given = as_text(turn.pop("system", ""), f'"system" of {what}')
            if given and given != system:
                system = given
                messages.append({"role": "system", "content": system})
            messages += exchange(turn.pop(prompt_key, ""), turn.pop(answer_key, None), what)
            self._read_marks_and_others(turn, messages[-1], what)
        self._note_possible_marks(turns, turns)
        return messages

    def _messages(self, turns: list[Fields]) -> list[Message]:
        """Convert turns that have roles into messages, joining those that are parts of one answer."""
        messages: list[Message] = []
        answers: list[Fields] = []
        goes_on = False  # Whether the last message is the start of an answer in harmony's form.
        for number, turn in enumerate(turns, 1):
            what = f"turn {number}"
            continues, goes_on = goes_on, _convert_harmony(turn, what)
            role = _pop_role(turn, what)
            if continues and role != "assistant":
                _check_answer_complete(messages[-1], f"turn {number - 1}")
            if results := _function_responses(turn, what):
                messages += results
                self._read_marks_and_others(turn, messages[-1], what)
                continue
            build_message = self._answer_message if role in ("assistant", "call") else _input_message
            message = build_message(role, turn, what)
            self._read_marks_and_others(turn, message, what)
            if message["content"] is None and not message.get(OTHER_FIELDS):
                raise BadRow(f"the text of {what} is missing or null")
            if message["role"] == "assistant":
                answers.append(turn)
            if continues and role == "assistant":
                _extend_answer(messages[-1], message, what)
            elif role == "call" and messages and messages[-1]["role"] == "assistant":
                # ShareGPT spreads a remark and its calls over several turns, which a model writes as one.
                messages[-1].setdefault("tool_calls", []).extend(message.get("tool_calls", []))
                if "weight" in message:
                    messages[-1]["weight"] = 0
            else:
                messages.append(message)
                continue
            if OTHER_FIELDS in message:
                messages[-1].setdefault(OTHER_FIELDS, {}).update(message[OTHER_FIELDS])
        if goes_on:
            _check_answer_complete(messages[-1], f"turn {len(turns)}")
        self._note_possible_marks(answers, turns)
        return messages

    def _answer_message(self, role: str, turn: Fields, what: str) -> Message:
        """Build an assistant's message with its calls and reasoning. Its content is None without text or calls."""
        content = _pop_content(turn)
        given, reasoning = [take(turn, "tool_calls", "function_call")], ""
        if role == "call":
            given, content = [content] if content else given, ""
        elif isinstance(content, list) and all(isinstance(part, dict) for part in content):
            content, reasoning, call_parts = _split_parts(content, what)
            given = [*call_parts, *given]
        calls = [call for each in given if each for call in self.tools.read_calls(each, f"the tool call in {what}")]
        if content is None and calls:
            content = ""
        message: Message = {"role": "assistant", "content": _text_if_any(content, what)}
        if calls:
            message["tool_calls"] = calls
        if thought := take(turn, *REASONINGS):
            reasoning = as_text(thought, f"the reasoning of {what}") + reasoning
        if reasoning:
            message["reasoning_content"] = reasoning
        return message

    def _read_marks_and_others(self, turn: Fields, message: Message, what: str) -> None:
        """Apply the turn's loss marks to the message, and store its fields of unknown name there."""
        for key in (*LOSS_MARKS, NO_LOSS):
            if is_filled(value := turn.pop(key, None)):
                self._apply_mark(key, value, message, what)
        others = {key: value for key, value in turn.items() if is_filled(value)}
        if others or message["role"] not in ROLE_NAMES:
            message[OTHER_FIELDS] = others
            self.notes.unused_in_turns.update(others)

    def _apply_mark(self, key: str, value: Any, message: Message, what: str) -> None:
        """Give an answer "weight": 0 if this loss mark masks it. Raise if the mark is invalid or ambiguous."""
        learned = yes_or_no(value)
        if learned is not None and key == NO_LOSS:
            learned = not learned
        if message["role"] != "assistant":
            asks_for_loss = learned is not False
            if asks_for_loss != self.options.trains_prompts and not self.options.names_loss_marks():
                ours = NO_LOSS if key == NO_LOSS else LOSS
                raise UnclearRow(
                    f'a turn that is not an answer has a loss mark, "{key}", which only answers can follow. Give '
                    f"--columns {ours}={key} to read it for answers alone. --train_on all then puts loss on all prompts"
                )
        elif learned is None:
            raise BadRow(f'{what} has a "{key}" other than 0 or 1; to ignore it, give --columns unused={key}')
        elif not learned and "weight" not in message:
            message["weight"] = 0
            self.notes.events.append("marked_out")

    def _note_possible_marks(self, answers: list[Fields], turns: list[Fields]) -> None:
        """Record the yes-or-no fields that may be loss marks: those named for the loss, or differing by answer."""
        for name in {name for answer in answers for name in answer if is_filled(answer[name])}:
            is_flag = all(yes_or_no(turn[name]) is not None for turn in turns if is_filled(turn.get(name)))
            values = {yes_or_no(answer.get(name)) for answer in answers}
            if is_flag and (_ABOUT_LOSS.search(name) or len(values) > 1) and not _COUNTER.fullmatch(name):
                self.notes.possible_marks.add(name)


def _is_plain_message(item: Any) -> bool:
    """Return whether the item has just a standard "role" and a "content" of text."""
    if not (isinstance(item, dict) and len(item) == 2):
        return False
    return item.get("role") in ("user", "assistant", "system") and isinstance(item.get("content"), str)


def _exchange_keys(turn: Fields) -> tuple[str, str] | None:
    """Return the keys of the prompt and the answer if the turn holds both, or an "output" alone, and has no role."""
    if turn.keys() & ROLES:
        return None
    complete = (keys for keys in _EXCHANGE_KEYS if keys[0] in turn and keys[1] in turn)
    return next(complete, ("input", "output") if "output" in turn else None)


def _pop_role(turn: Fields, what: str) -> str:
    """Pop the turn's role, and return our name for it, or its own if it is unknown. Raise `BadRow` if it has none."""
    name = take(turn, *ROLES)
    if name is None:
        listed = ", ".join(map(quoted, sorted(turn)[:8]))
        raise BadRow(f"{what} has no role, but the fields {listed}; name them with --columns role=FIELD content=FIELD")
    name = as_text(name, f"the role of {what}").strip().lower()
    return ROLE_NAMES.get(name, name)  # A template may have roles of its own.


def _pop_content(turn: Fields) -> Any:
    content = take(turn, *CONTENTS)
    return turn.pop("parts", None) if content is None else content


def _text_if_any(content: Any, what: str) -> str | None:
    """Return the content as text, or None if it is None. The template may write another field of such a turn."""
    return None if content is None else as_text(content, f"the text of {what}")


def _input_message(role: str, turn: Fields, what: str) -> Message:
    """Build the message for a turn of any role but the assistant's. A tool's structured result becomes JSON text."""
    content = _pop_content(turn)
    if role != "tool":
        return {"role": role, "content": _text_if_any(content, what)}
    if _is_structured(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    message = {"role": role, "content": _text_if_any(content, what)}
    for key in ("name", "tool_call_id"):
        if key in turn:
            message[key] = as_text(turn.pop(key), f'"{key}" of {what}')
    return message


def _split_parts(parts: list[Fields], what: str) -> tuple[list[Fields], str, list[Any]]:
    """Split an answer's parts into text parts, reasoning and calls, as LLaMA-Factory and Vertex AI spell them."""
    texts, reasoning, calls = [], "", []
    for part in (fold_keys(part, what) for part in parts):
        kind = str(part.get("type", "")).lower()
        if kind in ("reasoning", "thinking") or part.get("thought") is True:
            reasoning += as_text(take(part, "text", "value", *REASONINGS), f"the reasoning of {what}")
        elif kind == "tool_call":
            calls.append(part.get("value", part))
        elif call := take(part, "functioncall", "function_call"):
            calls.append(call)
        else:
            texts.append(part)
    return texts, reasoning, calls


def _function_responses(turn: Fields, what: str) -> list[Message]:
    """Return a tool message for each of the turn's parts if all are Vertex AI function responses, or else none."""
    parts = turn.get("parts")
    if not isinstance(parts, list):
        return []
    results = [take(as_object(part, f"a part of {what}"), "functionresponse", "function_response") for part in parts]
    if not all(results):
        return []
    del turn["parts"]
    named = (as_object(result, f"a part of {what}") for result in results)
    messages = [_input_message("tool", {"content": result.pop("response", None), **result}, what) for result in named]
    if any(message["content"] is None for message in messages):
        raise BadRow(f"the text of {what} is missing or null")
    return messages


def _is_structured(result: Any) -> bool:
    """Return whether a tool's result is an object or a list, other than a list of text parts."""
    if isinstance(result, list):
        return not (result and all(isinstance(part, dict) and part.get("type") == "text" for part in result))
    return isinstance(result, dict)


def _convert_harmony(turn: Fields, what: str) -> bool:
    """Give a turn in harmony's format the usual fields, in place. Return whether its answer goes on in the next."""
    if str(turn.get("role")).startswith(_HARMONY_TOOLS):
        turn["role"], turn["name"] = "tool", turn["role"]
    channel = str(turn.get("channel")).strip().lower()
    if channel not in _HARMONY_CHANNELS:  # Other data has channels such as "email".
        return False
    del turn["channel"]
    turn.pop("content_type", None)
    recipient = as_text(take(turn, "recipient", "to") or "all", f"the recipient of {what}").strip()
    if str(turn.get("role")).strip().lower() != "assistant":
        if isinstance(turn.get("name"), str):
            turn["name"] = turn["name"].removeprefix(_HARMONY_TOOLS)
        return False
    if recipient not in ("all", "user"):
        arguments = take(turn, *CONTENTS)
        if not isinstance(arguments, dict):
            arguments = as_text(arguments, f"the text of {what}")
        turn["tool_calls"] = [{"name": recipient.removeprefix(_HARMONY_TOOLS), "arguments": arguments}]
    elif channel == "analysis":
        turn["content"], turn["reasoning_content"] = "", take(turn, *CONTENTS)
    return channel != "final"


def _extend_answer(answer: Message, rest: Message, what: str) -> None:
    """Append the text, reasoning and calls of the next harmony message to `answer`."""
    if answer.get("weight") != rest.get("weight"):
        raise BadRow(f"{what} is marked for loss in another way than the start of its answer")
    for key in ("reasoning_content", "content"):
        if rest.get(key):
            answer[key] = f"{answer[key]}\n\n{rest[key]}" if answer.get(key) else rest[key]
    if "tool_calls" in rest:
        answer.setdefault("tool_calls", []).extend(rest["tool_calls"])


def _check_answer_complete(answer: Message, what: str) -> None:
    """Raise `BadRow` if a harmony answer has only reasoning, and neither final text nor a call."""
    if not (answer["content"] or "tool_calls" in answer):
        raise BadRow(f'{what} is on the "analysis" channel, and no final answer or tool call follows it')
