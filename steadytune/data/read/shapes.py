"""Turns a row of any known shape into conversations, plain text or tokens. `_SHAPES` lists the shapes."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile, takewhile
from typing import Any, Literal, NamedTuple

from .fields import Fields, as_bool, as_list, as_object, as_text, describe_type, fold_keys, is_filled, take, yes_or_no
from .names import (
    ANSWERS,
    CHATS,
    CONTENTS,
    INPUTS,
    PROMPTS,
    REASONINGS,
    ROLES,
    SYSTEMS,
    TEMPLATE_KWARGS,
    TOOLS,
    ReadOptions,
    RowNotes,
    columns_advice,
)
from .records import MAX_MESSAGES, TOO_MANY_MESSAGES, BadRow, Cell, Document, UnclearRow, parse_json, quoted
from .thoughts import split_thought
from .tokens import LOSS_MASKS, Tokens, read_tokens
from .tools import Message
from .turns import LOSS_MARKS, OTHER_FIELDS, ROLE_NAMES, TurnReader, exchange, is_answer, refuse_media, role_of

_ANY_PROMPT = (*PROMPTS, *INPUTS, "query")
_NO_PROMPT = 'the prompt ("instruction" or "prompt") is missing or empty'
_ZEROS = (0, "0", "0.0")
_LONG_QUERY = 20  # Characters.
CANDIDATE_IDS = ("0", "1", "2", "A", "B")  # How rows that have a field for each candidate say which one won.
# Messages as text, in JSON or as Python prints them. Other JSON can have keys such as "from" or "value" too.
_OPENS_A_MESSAGE = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|from|content|value)["']\s*:""", re.IGNORECASE)
_ROLE_IN_TEXT = re.compile(r"""["'](?:role|from)["']\s*:\s*["'](\w+)["']""", re.IGNORECASE)
_CONTENT_IN_TEXT = re.compile(r"""["'](content|value|text|parts|tool_calls)["']\s*:""", re.IGNORECASE)


@dataclass
class Conversation:
    """Messages in transformers' form. Answers that a row gives as part of its prompt are marked "in_prompt"."""

    kind: Literal["sharegpt", "chat", "instruction"]
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    input: str = ""  # Belongs to the last prompt; how it is joined on depends on the template.
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    other_fields: Fields = field(default_factory=dict)  # The row's fields of unknown name, for the template.
    other_prompts: list[str] = field(default_factory=list)  # Those that are named as a prompt, and are not in it.
    notes: RowNotes = field(default_factory=RowNotes)
    unanswered: bool = False  # The row is a prompt alone. Its last message is a placeholder, which shows where it ends.


Content = Conversation | Document | Tokens


def parse_row(row: Any, options: ReadOptions, notes: RowNotes) -> Sequence[Content] | None:
    """Return a row's conversations, plain text or tokens: None for a blank row, and [] for one marked as rejected."""
    fields = row_fields(row, options, notes)
    return None if fields is None else read_contents(fields, row, options, notes)


def row_fields(row: Any, options: ReadOptions, notes: RowNotes) -> Fields | None:
    """Return a row's fields under their lower-case names and those that --columns gives, or None if it is blank."""
    if isinstance(row, list) and row and all(isinstance(turn, dict) for turn in row):
        row = {"messages": row}
    fields = {} if row is None else fold_keys(row, "the row")
    if all(value == "" for value in fields.values()):
        return None
    options.apply_to_row(fields, row, notes)
    refuse_media(fields, "the row")
    return fields


def read_contents(fields: Fields, row: Any, options: ReadOptions, notes: RowNotes) -> Sequence[Content] | None:
    """Return what `parse_row` does, from the `row_fields` of `row`, which it uses up."""
    keys = row if isinstance(row, dict) else ["messages"]
    ratings = _take_ratings(fields)
    filled = {key for key, value in fields.items() if value not in ("", [])}
    shape = next((shape for shape in _SHAPES if shape.fits(filled)), None)
    if shape is None and options.keeps_unanswered and _PROMPT_ALONE.fits(filled):
        shape = _PROMPT_ALONE
    if shape is None:
        if not filled and options.names_in_row(keys) & {"text"}:
            return None
        if notes.absent:
            absent = quoted(notes.absent[0], 80)
            raise BadRow(f"the row has no field {absent}, which --columns names: {columns_advice(keys)}")
        raise BadRow(_why_no_shape(fields, filled, keys))
    turns = TurnReader(options, notes)
    contents = shape.read(fields, turns)
    conversations = [content for content in contents if isinstance(content, Conversation)]
    if conversations:
        _add_row_fields(conversations, fields, turns)
        if options.keeps_unanswered:
            for conversation in conversations:
                _mark_if_unanswered(conversation)
    else:
        notes.unused.update(ratings)  # Beside plain text, a label is the text's class.
    notes.unused.update(key for key, value in fields.items() if is_filled(value))
    return [] if conversations and not all(ratings.values()) else contents


def is_known_header(columns: Iterable[str], options: ReadOptions) -> bool:
    names = options.names_in_row(columns)
    return any(shape.fits(names) for shape in _SHAPES if shape.can_be_a_header)


def _mark_if_unanswered(conversation: Conversation) -> None:
    """If the conversation asks for an answer and has none after its first question, end it with a placeholder."""
    messages = conversation.messages
    if messages[-1:] == [{"role": "assistant", "content": ""}]:
        messages = messages[:-1]
    since_first_question = list(dropwhile(lambda message: message["role"] != "user", messages))
    if not since_first_question or messages[-1]["role"] == "assistant" or any(map(is_answer, since_first_question)):
        return
    history = [{**message, "weight": 0} if message["role"] == "assistant" else message for message in messages]
    for message in history:
        message.pop("in_prompt", None)  # Or --train_on all would put loss on it.
    conversation.messages, conversation.unanswered = [*history, {"role": "assistant", "content": "?"}], True


def _take_ratings(fields: Fields) -> dict[str, bool]:
    """Pop the yes-or-no fields that rate the row, such as "label", and return whether each calls it good."""
    ratings = {}
    for key in fields.keys() & {"label", "kto_tag", "chosen", "rejected"}:
        value = fields[key]
        if key in ("chosen", "rejected") and not isinstance(value, bool):
            continue  # As text, "True" is an answer.
        truth = as_bool(value)
        if key == "kto_tag" and value in (*_ZEROS, 1, "1"):
            truth = value not in _ZEROS
        if truth is not None:
            ratings[key] = not truth if key == "rejected" else truth
            del fields[key]
    return ratings


def _refuse_row_loss_marks(fields: Fields) -> None:
    """Raise `UnclearRow` for a field beside a conversation that may say that some or all of it is not to be learned."""
    if fields.get("label") in _ZEROS:
        raise UnclearRow(
            'it has a "label" of 0, which may mark a bad answer or a class. To drop such rows, give --columns '
            "keep=FIELD, as in keep=label. To train on them, give --columns unused=FIELD"
        )
    for name in sorted(fields.keys() & LOSS_MARKS):
        value = fields[name]
        if isinstance(value, list | Cell) and is_filled(value):
            raise UnclearRow(
                f'its "{name}" may say which turns to learn. Put a "weight" of 0 on each answer that is not to be '
                f"learned, or give --columns unused={name} to learn them all"
            )
        if yes_or_no(value) is False:
            raise UnclearRow(
                f'its "{name}" is 0 or false. Give --columns keep={name} to drop such rows, or --columns unused={name} '
                "to train on them"
            )


def _other_prompts(conversation: Conversation, others: Fields) -> list[str]:
    """Return the names of the fields that are named like a prompt, and whose text the conversation lacks.

    TRL's data sets repeat a chat's first message as "prompt", and not always to the letter.
    """
    names = [name for name in _ANY_PROMPT if name in others and name != "prompt"]
    if not names:
        return []
    texts = [message["content"] or "" for message in conversation.messages]
    all_text = _normalized("".join(texts) + conversation.input)
    return [name for name in names if any(_normalized(text) not in all_text for text in _texts_in(others[name]))]


def _texts_in(value: Any) -> list[str]:
    """Return all texts and numbers nested in a value, as text, without the roles and types of any messages."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in (*ROLES, "type")]
    if isinstance(value, list):
        return [text for item in value for text in _texts_in(item)]
    return [] if value is None else [str(value)]


def _normalized(text: str) -> str:
    """Return the text case-folded and without white space, for comparisons."""
    return "".join(text.casefold().split())


def _repeats(query: str, instruction: str) -> bool:
    """Return whether the instruction holds the query already. A short query must equal it, or it may be chance."""
    query, instruction = _normalized(query), _normalized(instruction)
    return query == instruction or (len(query) >= _LONG_QUERY and query in instruction)


def _add_row_fields(conversations: list[Conversation], fields: Fields, turns: TurnReader) -> None:
    """Give each conversation its row's system prompt, tools, template arguments and fields of unknown name."""
    system, tools = take(fields, *SYSTEMS), turns.tools.read_tools(take(fields, *TOOLS))
    if isinstance(system, dict):  # Vertex AI's has the form of a turn.
        system = fold_keys(system, '"system"').get("parts", system)
    system = "" if system is None else as_text(system, '"system"')
    template_kwargs = _template_kwargs(fields.pop(TEMPLATE_KWARGS, {}))
    others = {key: value for key, value in fields.items() if is_filled(value)}
    for conversation in conversations:
        messages = conversation.messages
        if system and (not messages or messages[0]["role"] != "system"):
            messages.insert(0, {"role": "system", "content": system})
        elif system and messages[0]["content"] != system:
            raise BadRow('the row has both a "system" field and a different system turn; remove one')
        if len(messages) > MAX_MESSAGES:
            raise BadRow(TOO_MANY_MESSAGES)
        conversation.tools, conversation.template_kwargs = tools, template_kwargs
        conversation.other_fields, conversation.notes = others, turns.notes
        conversation.other_prompts = _other_prompts(conversation, others)
    _refuse_row_loss_marks(fields)


def _template_kwargs(given: Any) -> dict[str, Any]:
    """Return a row's chat_template_kwargs, which may be JSON text, as a dict without nulls."""
    if isinstance(given, str):
        given = parse_json(given.strip() or "{}", f'"{TEMPLATE_KWARGS}"')
    if not isinstance(given, dict):
        raise BadRow(f'"{TEMPLATE_KWARGS}" is {describe_type(given)}, not an object')
    return {key: value for key, value in given.items() if value is not None}


def _why_no_shape(fields: Fields, filled: set[str], keys: Iterable[str]) -> str:
    if _is_one_message(fields):
        return 'the row is one message, not a conversation; gather each conversation\'s messages under "messages"'
    if fields.keys() & CHATS:
        return "the conversation is empty"
    if filled & {*PROMPTS} and fields.keys() & ANSWERS:
        return "the answer is empty"
    if filled & {*PROMPTS}:
        return _with_advice('the answer ("output" or "completion") is missing or null', ANSWERS, keys)
    if filled & {*ANSWERS}:
        return _with_advice(_NO_PROMPT, PROMPTS, keys)
    return f"no known shape fits: {columns_advice(keys)}"


def _with_advice(cause: str, names: tuple[str, ...], keys: Iterable[str]) -> str:
    """Return `cause`, with advice on --columns unless the row has one of `names`, though empty."""
    return cause if ReadOptions().names_in_row(keys) & {*names} else f"{cause}: {columns_advice(keys)}"


def _is_one_message(fields: Fields) -> bool:
    return role_of(fields) is not None and bool(fields.keys() & CONTENTS)


def _holds_messages(value: Any) -> bool:
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    return bool(fold_keys(value[0], "turn 1").keys() & ROLES)


def _is_messages_text(value: Any, first_role: str | None = None) -> bool:
    """Return whether `value` is text that looks like one or more messages, opening with `first_role` if given."""
    if not (isinstance(value, str) and _OPENS_A_MESSAGE.match(value) and _CONTENT_IN_TEXT.search(value)):
        return False
    match = _ROLE_IN_TEXT.search(value)
    role = ROLE_NAMES.get(match[1].lower()) if match else None
    return role is not None and first_role in (None, role)


def _parse_if_messages(value: Any, key: str) -> Any:
    return parse_json(value, f'"{key}"') if _is_messages_text(value) else value


def _read_tokenized_row(fields: Fields, turns: TurnReader) -> Sequence[Content]:
    return read_tokens(fields, turns.notes)


def _read_text_row(fields: Fields, turns: TurnReader) -> Sequence[Content]:
    """Read a row's "text" as a document. Raise `BadRow` if the row is one message or half an instruction row."""
    # A "text" beside half of an instruction row is that row already formatted, and would put loss on its prompt.
    filled = {key for key, value in fields.items() if value != ""}
    half_a_row = filled & {"instruction", *ANSWERS} or (filled & {*PROMPTS} and fields.keys() & ANSWERS)
    if half_a_row or _is_one_message(fields):
        raise BadRow(_why_no_shape(fields, filled, fields))
    text = as_text(fields.pop("text"), '"text"')
    return [Document(text, 0, len(text))]


def _read_chat_row(fields: Fields, turns: TurnReader) -> Sequence[Content]:
    """Read a row's list of turns as a conversation, and append its "chosen" if it ends without an answer."""
    key = next((key for key in CHATS if is_filled(fields.get(key))), "messages")
    messages = turns.read(take(fields, *CHATS), key)
    if turns.style == "exchanges" and len(messages) == 2 and not messages[0]["content"]:
        text = messages[1]["content"]  # An output alone is xtuner's spelling of plain text.
        return [Document(text, 0, len(text))]
    conversation = Conversation("sharegpt" if turns.style == "sharegpt" else "chat", messages)
    has_chosen = is_filled(fields.get("chosen"))
    if has_chosen and turns.options.preferences and messages and messages[-1]["role"] == "assistant":
        del messages[-1]  # Preference data often has the whole chosen conversation too, for supervised training.
    if has_chosen and messages and messages[-1]["role"] != "assistant":
        messages += _reply(_parse_if_messages(fields.pop("chosen"), "chosen"), messages, turns, "chosen")
    return [conversation]


def _read_vertex_row(fields: Fields, turns: TurnReader) -> Sequence[Content]:
    if isinstance(fields["contents"], str) and not fields["contents"].lstrip().startswith("["):
        raise BadRow(f"no known shape fits: {columns_advice(fields)}")
    return [Conversation("chat", turns.read(fields.pop("contents"), "contents"))]


def _reply(value: Any, prompt: list[Message], turns: TurnReader, key: str) -> list[Message]:
    """Return the messages that follow `prompt`, from text, one message, or a list, which may repeat the prompt."""
    if isinstance(value, dict):
        value = [value]
    if not _holds_messages(value):
        return [{"role": "assistant", "content": as_text(value, f'"{key}"')}]
    reply = turns.read(value, key)
    if prompt and prompt[0]["role"] == "system" and reply[0]["role"] != "system":
        prompt = prompt[1:]  # The reply may repeat the prompt without it.
    if common_turns(prompt, reply) == len(prompt):
        return reply[len(prompt) :]
    if turns.options.preferences and reply[0]["role"] != "assistant":
        raise BadRow('"chosen" or "rejected" begins with neither an answer nor the prompt\'s own turns')
    return reply


def common_turns(first: list[Message], second: list[Message]) -> int:
    """Return how many turns two conversations begin with alike, whatever their fields of unknown name."""
    ignored = {OTHER_FIELDS: None}
    alike = (one | ignored == other | ignored for one, other in zip(first, second, strict=False))
    return len(list(takewhile(bool, alike)))


def _read_instruction_row(fields: Fields, turns: TurnReader) -> Sequence[Content]:
    return [_prompt_and_answer(fields, take(fields, *ANSWERS), turns, "completion")]


def _read_prompt_alone(fields: Fields, turns: TurnReader) -> Sequence[Content]:
    return [_prompt_and_answer(fields, "", turns, "completion")]


def _read_preference_row(fields: Fields, turns: TurnReader) -> Sequence[Content]:
    """Read a preference row as a conversation that ends in its "chosen" answer."""
    chosen = _parse_if_messages(fields["chosen"], "chosen")
    has_prompt = any(is_filled(fields.get(key)) for key in _ANY_PROMPT)
    if not (has_prompt or _holds_messages(chosen)):
        raise BadRow(_with_advice(_NO_PROMPT, PROMPTS, fields))
    if str(chosen) in CANDIDATE_IDS and "rejected" not in fields and not turns.options.preferences:
        raise BadRow(f'"chosen" seems to point to an answer, and not to be one: {columns_advice(fields)}')
    del fields["chosen"]
    if _holds_messages(chosen) and not any(_holds_messages(fields.get(key)) for key in PROMPTS):
        messages = turns.read(chosen, "chosen")
        if any(message["role"] == "user" for message in messages):  # It is the whole conversation.
            return [Conversation("chat", messages)]
    return [_prompt_and_answer(fields, [chosen] if isinstance(chosen, dict) else chosen, turns, "chosen")]


def _read_self_instruct_row(fields: Fields, turns: TurnReader) -> Sequence[Content]:
    """Read a Self-Instruct row as one conversation for each of its "instances", which share the instruction."""
    instruction, conversations = take(fields, *PROMPTS), []
    for number, item in enumerate(as_list(fields.pop("instances"), '"instances"'), 1):
        instance = as_object(item, f"instance {number}") | {"instruction": instruction}
        conversations.append(_prompt_and_answer(instance, take(instance, *ANSWERS), turns, "output"))
        turns.notes.unused.update(key for key, value in instance.items() if is_filled(value))
    if not conversations:
        raise BadRow('"instances" is empty')
    return conversations


def _read_user_assistant_row(fields: Fields, turns: TurnReader) -> Sequence[Content]:
    return [Conversation("chat", exchange(take(fields, "human", "user"), fields.pop("assistant"), "the row"))]


def _prompt_and_answer(fields: Fields, answer: Any, turns: TurnReader, answer_key: str) -> Conversation:
    """Build a conversation from the row's prompt and `answer`, each of which is text or messages."""
    prompt = take(fields, *PROMPTS)
    if not is_filled(prompt) and "query" in fields:
        prompt = fields.pop("query")
    if messages := _prompt_as_messages(prompt, answer):
        prompt, answer = messages, _parse_if_messages(answer, answer_key)
    elif isinstance(answer, Cell) and _is_messages_text(answer, first_role="assistant"):  # Others may be meant as text.
        answer = _parse_if_messages(answer, answer_key)
    if _holds_messages(prompt):
        context = turns.read(prompt, "prompt")
        reply = _reply(answer, context, turns, answer_key)
        context = [{**turn, "weight": 0, "in_prompt": True} if is_answer(turn) else turn for turn in context]
        conversation = Conversation("chat", context + reply)
    else:
        conversation = _instruction_in_text(fields, prompt, answer, turns, answer_key)
    _add_reasoning(conversation.messages[-1], fields)
    return conversation


def _add_reasoning(answer: Message, fields: Fields) -> None:
    """Move the row's reasoning field onto the answer, unless the answer holds reasoning already."""
    if answer["role"] != "assistant" or "reasoning_content" in answer or split_thought(answer["content"] or ""):
        return
    if names := [name for name in REASONINGS if isinstance(fields.get(name), str) and fields[name].strip()]:
        answer["reasoning_content"] = take(fields, *names)


def _prompt_as_messages(prompt: Any, answer: Any) -> list[Any] | None:
    """Parse a prompt that is messages as JSON text. Return None for other text, or a transcript to judge."""
    if not _is_messages_text(prompt):
        return None
    try:
        messages = parse_json(prompt, "the list of messages in the prompt")
    except BadRow:
        if _is_messages_text(answer):
            raise
        return None
    if not _holds_messages(messages):
        return None
    awaits_an_answer = role_of(fold_keys(messages[-1], "the prompt's last turn")) != "assistant"
    return messages if awaits_an_answer or _is_messages_text(answer) else None


def _instruction_in_text(fields: Fields, prompt: Any, answer: Any, turns: TurnReader, answer_key: str) -> Conversation:
    """Build a conversation from a prompt that is text, the row's input and history, and `answer`."""
    instruction = as_text("" if prompt is None else prompt, "the instruction")
    input_text = take(fields, *INPUTS)
    input_text = as_text("" if input_text is None else input_text, '"input"')
    query = fields.get("query")
    if not input_text and isinstance(query, str | int | float) and not _repeats(str(query), instruction):
        input_text = as_text(fields.pop("query"), '"query"')
    if not (instruction or input_text):
        raise BadRow(_NO_PROMPT)
    messages: list[Message] = []
    for pair in as_list(fields.pop("history", None), '"history"'):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRow('"history" must be a list of [prompt, answer] pairs')
        messages += exchange(pair[0], pair[1], 'a pair in "history"')
    if _holds_messages(answer):
        question = {"role": "user", "content": "\n\n".join(filter(None, [instruction, input_text]))}
        return Conversation("chat", [*messages, question, *_reply(answer, [question], turns, answer_key)])
    messages += exchange(instruction or input_text, answer, "the row")
    return Conversation("instruction", messages, input=input_text if instruction else "")


class _Shape(NamedTuple):
    needs: tuple[tuple[str, ...], ...]  # One field of each group is filled.
    read: Callable[[Fields, TurnReader], Sequence[Content]]  # Removes the fields that it uses.
    can_be_a_header: bool = True  # False if its one field is a word that a title or a cell could well be.

    def fits(self, filled: set[str]) -> bool:
        return all(not filled.isdisjoint(group) for group in self.needs)


_PROMPT_ALONE = _Shape((_ANY_PROMPT,), _read_prompt_alone)
# The first that fits is taken.
_SHAPES = (
    _Shape((("input_ids",), ("labels", *LOSS_MASKS)), _read_tokenized_row),
    _Shape((CHATS,), _read_chat_row),
    _Shape((_ANY_PROMPT, ANSWERS), _read_instruction_row),
    _Shape((PROMPTS, ("instances",)), _read_self_instruct_row),
    _Shape((_ANY_PROMPT, ("chosen",)), _read_preference_row),
    _Shape((("input_ids",),), _read_tokenized_row),  # Unlike those above, it does not tell a prompt from its answer.
    _Shape((("text",),), _read_text_row),
    _Shape((("chosen",),), _read_preference_row, can_be_a_header=False),
    _Shape((("contents",),), _read_vertex_row, can_be_a_header=False),
    _Shape((("human", "user"), ("assistant",)), _read_user_assistant_row),
)
