"""Turns a conversation, a document or given tokens into examples: token ids and the ranges that carry loss."""

import json
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ..examples import Encoded
from ..read.names import columns_flag
from ..read.records import BadRow, Document, UnclearRow, quoted
from ..read.shapes import Content, Conversation
from ..read.thoughts import REASONING_TAGS
from ..read.tokens import Tokens
from ..read.tools import Message
from ..read.turns import is_answer
from ..summary import Summary, add_counts
from .answers import AnswerFinder, Chat, Rendered
from .chat_format import ChatFormat, Span
from .other_fields import OtherFields, Passed
from .reasoning import has_reasoning
from .templates import Template, bos_text
from .token_labels import TokenLabeller, TooLongError, count_truncation, mask_of, ranges_of
from .tokenizing import TextTokenizer

_TEXT_FILE_PIECE = 2048  # A text file is a stream with no length of its own, and a whole context may not fit a GPU.


@dataclass(frozen=True)
class Labelling:
    """Everything but the tokenizer and the row that decides tokens and labels."""

    templates: tuple[Template, Template]  # For chats, and for instruction rows.
    max_length: int | None  # Examples are cut to it.
    context: int | None = None  # Without a max length, longer text is split and any other longer row is refused.
    block_size: int | None = None
    mask_passages: bool = False
    train_on: str = "answers"
    drop_reasoning: bool = False
    tags_in_text: str | None = None

    @property
    def limit(self) -> int | None:
        """Return the most tokens that an example may have: the max length, or else the model's context."""
        return self.max_length or self.context


class PreparedChat(NamedTuple):
    finder: AnswerFinder
    chat: Chat
    escaped: bool  # Whether control tokens in its texts have been replaced by their aliases.
    passed: Passed
    answers: list[Message]  # Those that carry loss, before any escaping.


class Encoder:
    def __init__(self, tokenizer: Any, labelling: Labelling) -> None:
        self._labelling = labelling
        self._bos_text, self._eos, self._vocabulary = bos_text(tokenizer), tokenizer.eos_token, len(tokenizer)
        added = tokenizer.added_tokens_decoder
        formats = {template: ChatFormat(template, tokenizer) for template in labelling.templates}
        named = {tokenizer.bos_token, self._eos, tokenizer.unk_token, tokenizer.pad_token}
        controls = (named & {token.content for token in added.values()}).union(*(f.markers for f in formats.values()))
        controls.update(tag for chat in formats.values() for tag in chat.end_tags if chat.added.fullmatch(tag))
        self._tokenizer = TextTokenizer(tokenizer, controls, labelling.limit)
        self._literals = self._tokenizer.literals
        self._labeller = TokenLabeller(self._tokenizer, labelling.max_length, labelling.mask_passages)
        check_length = None if labelling.max_length else self._labeller.check_length
        self._chats, self._instructions = (
            AnswerFinder(formats[template], self._tokenizer.reach, check_length) for template in labelling.templates
        )
        self._other_fields = {chat: OtherFields(chat) for chat in formats.values()}
        self._bos = tokenizer.bos_token or ""
        self._turn_tags = _turn_tags(self._chats.format, self._eos)
        self._answer_header = self._chats.format.header.partition(REASONING_TAGS[0])[0].strip()
        self._end_tokens = (self._eos, *(token for chat in formats.values() for token in chat.stop_tokens))

    def encode(self, content: Content, summary: Summary) -> list[Encoded]:
        """Return a row's examples, without those that have nothing to learn from, and count them in `summary`."""
        if isinstance(content, Document):
            kind, examples = "text", self._encode_document(content, summary)
        elif isinstance(content, Tokens):
            kind, examples = "tokens", self._encode_tokens(content, summary)
        elif self._has_rendered_prompt(content):
            kind, examples = "chat", self._labeller.examples([self._with_completion(content)], False, summary)
        else:
            kind, examples = content.kind, self._encode_conversation(content, summary)
        if isinstance(content, Conversation) and content.unanswered:
            examples = [Encoded(example.ids[: example.answer_start], ranges=[]) for example in examples]
            summary.counts["unanswered"] += 1
        summary.counts[kind] += 1
        summary.counts["tokens_kept"] += sum(example.length for example in examples)
        return examples

    def _prepare_chat(self, conversation: Conversation, summary: Summary) -> PreparedChat:
        """Clean a conversation in place, choose its answers, and return it as the template is to be given it."""
        finder = self._instructions if conversation.kind == "instruction" else self._chats
        if conversation.kind == "sharegpt" or (conversation.kind == "chat" and finder.format.template.built_in):
            _drop_leading_answers(conversation.messages, summary)
        passed = self._other_fields[finder.format].pass_on(conversation)
        messages = self._clean_messages(conversation, finder, passed, summary)
        answers = self._choose_answers(messages, passed, summary)
        chat = Chat(messages, conversation.tools, passed.variables | conversation.template_kwargs)
        parts = [message["content"] if len(message) == 2 else message for message in messages]
        escaped = bool(answers) and any(map(self._literals.occur_in, [*parts, *chat.tools, *chat.kwargs.values()]))
        if escaped:
            chat = Chat(*self._literals.escape(list(chat), summary.literals))
        return PreparedChat(finder, chat, escaped, passed, answers)

    def _encode_conversation(self, conversation: Conversation, summary: Summary) -> list[Encoded]:
        finder, chat, escaped, passed, answers = self._prepare_chat(conversation, summary)
        if not answers:
            summary.counts["all_marked_out"] += 1
            return []
        find = finder.find_with_prompts if self._labelling.train_on == "all" else finder.find
        try:
            examples = self._labeller.examples(find(chat), escaped, summary)
        except BadRow as error:
            if not passed.names or isinstance(error, TooLongError):
                raise
            listed, flag = ", ".join(map(quoted, passed.names[:12])), columns_flag("unused", passed.names[0])
            raise BadRow(f"{error}. The template was also given {listed}; {flag} leaves a field out") from None
        # A row's fields are its own text, and no argument to serve the model with, unless they are switches.
        switches = {name: value for name, value in passed.variables.items() if _is_switch(name, value)}
        _count_kwargs(finder, answers, switches | conversation.template_kwargs, summary)
        first = conversation.messages[0]
        add_counts(summary.system_prompts, [(first["content"] if first["role"] == "system" else "", 1)])
        if len(examples) > 1:
            summary.counts["split"] += 1
        return examples

    def _clean_messages(
        self, conversation: Conversation, finder: AnswerFinder, passed: Passed, summary: Summary
    ) -> list[Message]:
        """Return the messages with input joined, reasoning placed and greetings masked. Raise if none is an answer."""
        messages, template = conversation.messages, finder.format.template
        if conversation.input:
            messages[-2]["content"] += template.input_separator + conversation.input
        replies = [message for message in messages if message["role"] == "assistant"]
        for reply in replies:
            reply["content"] = self._without_end_token(reply["content"])
            if self._labelling.drop_reasoning:
                finder.reasoning.remove(reply)
            finder.reasoning.move_to_field(reply)
        # A greeting stays as context. No server asks for an answer to no message, or where the template refuses to.
        first_user = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
        opening_turns = messages[: max(first_user, 1) if finder.format.needs_a_user else 1]
        for greeting in (message for message in opening_turns if message["role"] == "assistant"):
            del replies[0]
            if is_answer(greeting) or greeting.pop("in_prompt", False):
                greeting.update(weight=0, greeting=True)
                summary.counts["greetings"] += 1
        if all("in_prompt" in reply for reply in replies):
            raise BadRow("there is no assistant turn after a user turn, so nothing to learn")
        answers = list(filter(is_answer, replies))
        # An answer of white space alone is only masked.
        if answers and all(_is_empty(answer, passed) and not answer["content"] for answer in answers):
            raise BadRow("the answer is empty")
        return messages

    def _choose_answers(self, messages: list[Message], passed: Passed, summary: Summary) -> list[Message]:
        """Return the assistant turns that carry loss under --train_on, and give the others "weight": 0."""
        train_on, answers = self._labelling.train_on, []
        for message in messages:
            if message["role"] != "assistant":
                continue
            if message.pop("in_prompt", False) and train_on == "all":
                del message["weight"]
            if not is_answer(message):
                continue
            if train_on != "all" and _is_empty(message, passed):
                message["weight"] = 0
                summary.counts["empty_answers"] += 1
            else:
                answers.append(message)
        if train_on == "last_answer":
            for answer in answers[:-1]:
                answer["weight"] = 0
            return answers[-1:]
        return answers

    def _without_end_token(self, text: str) -> str:
        """Return `text` without a final end token, since one is added later."""
        end_token = next((token for token in self._end_tokens if text.endswith(token)), "")
        return text.removesuffix(end_token)

    def _opens_with_bos(self, text: str) -> bool:
        return bool(self._bos) and text.startswith(self._bos)

    def _tags_are_tokens(self, looks_rendered: bool, what: str) -> bool:
        """Return whether --tags_in_text makes tags tokens. Raise if it is not given and the text looks rendered."""
        if looks_rendered and not self._labelling.tags_in_text:
            raise UnclearRow(
                f"the {what} holds the template's own tags, so it may be rendered already. Give --tags_in_text tokens "
                "if it is, or --tags_in_text characters if it only speaks of them. A chat that is given as messages "
                "needs neither, and has loss on its answers alone"
            )
        return self._labelling.tags_in_text == "tokens"

    def _has_rendered_prompt(self, conversation: Conversation) -> bool:
        """Return whether an instruction row's prompt is rendered already, up to the template's answer header."""
        if conversation.kind != "instruction":
            return False
        prompt, header = conversation.messages[-2]["content"], self._answer_header
        if not (header and header in prompt and self._literals.occur_in(prompt)):
            return False
        after_header = prompt.rpartition(header)[2]
        asks = not self._chats.format.tags.sub("", after_header).strip()  # The prompt may open a thought too.
        return asks and self._tags_are_tokens(True, "prompt")

    def _with_completion(self, conversation: Conversation) -> Rendered:
        """Return the text of a prompt that is rendered already and its completion, with no template applied."""
        *context, question, reply = conversation.messages
        if self._labelling.drop_reasoning:
            self._chats.reasoning.remove(reply)
        if context or conversation.input or conversation.tools or "reasoning_content" in reply:
            raise BadRow(
                "a rendered prompt leaves no place for the row's system prompt, history, input, tools or reasoning; "
                "if the prompt has them already, leave those fields out with --columns unused=FIELD"
            )
        prompt, answer, chat = question["content"], reply["content"], self._chats.format
        if chat.writes_bos and not self._opens_with_bos(prompt):
            prompt = self._bos + prompt
        if answer.rstrip().endswith(self._end_tokens):
            answer = self._without_end_token(answer.rstrip())
        text = prompt + answer + chat.closing
        span = Span(len(prompt), len(prompt + answer), len(text))
        return Rendered(text, [span], self._labelling.train_on == "all")

    def _encode_document(self, document: Document, summary: Summary) -> list[Encoded]:
        """Return the examples of a plain text, truncated or cut into pieces, with loss on every token."""
        opens, closes = document.start == 0, document.end == len(document.text)
        body = self._without_end_token(document.text) if closes else document.text
        if not body:
            raise BadRow("the text is empty")
        before, after = self._bos_text if opens else "", self._eos if closes else ""
        escaped = self._literals.occur_in(body)
        has_turns = escaped and any(tag in body for tag in self._turn_tags)
        if escaped and self._tags_are_tokens(has_turns or (opens and self._opens_with_bos(body)), "text"):
            escaped = False
            summary.counts["rendered"] += has_turns
            if self._opens_with_bos(body) or (has_turns and not self._chats.format.writes_bos):
                before = ""
            if closes and document.text.rstrip().endswith(self._end_tokens):
                body, after = document.text, ""
        if escaped:
            body = self._literals.escape(body, summary.literals)
        text = before + body + after
        span = Span(0, len(before + body), len(text))
        size = self._labelling.block_size
        if document.in_pieces and not size:
            size = self._labelling.max_length or min(_TEXT_FILE_PIECE, self._labelling.context or _TEXT_FILE_PIECE)
        if self._labelling.max_length and not size:
            return self._labeller.examples([Rendered(text, [span])], escaped, summary)
        end = len(text) if closes else len(before) + document.end
        ids, offsets = self._tokenizer.in_windows(text, document.start, end, escaped)
        supervised = mask_of(len(ids), self._labeller.token_ranges(text, [span], ids, offsets))
        return self._pieces(ids, supervised, size, summary)

    def _encode_tokens(self, tokens: Tokens, summary: Summary) -> list[Encoded]:
        if tokens.ids and not 0 <= min(tokens.ids) <= max(tokens.ids) < self._vocabulary:
            stray = next(token for token in tokens.ids if not 0 <= token < self._vocabulary)
            raise BadRow(
                f'"input_ids" has {stray}, outside the vocabulary of {self._vocabulary:,} tokens; '
                "name the tokenizer that made it with --tokenizer_name"
            )
        if not any(tokens.supervised[1:]):
            raise BadRow("no token after the first has a label, so there is nothing to learn")
        supervised = np.array(tokens.supervised)
        size, limit = self._labelling.block_size, self._labelling.limit
        if (size or not self._labelling.max_length) and supervised[1:].all():  # A prompt is not cut from its answer.
            return self._pieces(np.array(tokens.ids), supervised, size, summary)
        if limit and len(tokens.ids) > limit and not self._labelling.max_length:
            raise TooLongError(len(tokens.ids))
        ranges = ranges_of(supervised[:limit])
        examples = [Encoded(tokens.ids[:limit], ranges)] if ranges else []
        count_truncation(examples, len(tokens.ids) - sum(len(example.ids) for example in examples), summary)
        return examples

    def _pieces(self, ids: np.ndarray, supervised: np.ndarray, size: int | None, summary: Summary) -> list[Encoded]:
        """Cut a document into examples of `size` tokens, or else of the length limit, and drop those without loss."""
        starts = list(range(0, len(ids), size or self._labelling.limit or len(ids)))
        if len(starts) > 1 and starts[-1] == len(ids) - 1:
            starts[-1] -= 1  # The last token, which is EOS, could not be learned alone.
        pieces = []
        for number, (start, following) in enumerate(pairwise([*starts, len(ids)])):
            end = max(following, start + 2)
            if ranges := ranges_of(supervised[start:end]):
                pieces.append(Encoded(ids[start:end].tolist(), ranges, number))
        if len(pieces) > 1:
            summary.counts["in_pieces"] += 1
        return pieces


def _drop_leading_answers(messages: list[Message], summary: Summary) -> None:
    """Delete the assistant turns that open a chat. ShareGPT cut long chats, which left answers to lost questions."""
    first = 1 if messages and messages[0]["role"] == "system" else 0
    while first < len(messages) and messages[first]["role"] == "assistant":
        del messages[first]
        summary.counts["leading_answers"] += 1


def _count_kwargs(finder: AnswerFinder, answers: list[Message], row_kwargs: dict[str, Any], summary: Summary) -> None:
    """Count in `summary` the template arguments and the thinking setting that each answer is rendered with."""
    automatic = finder.reasoning.is_automatic(row_kwargs)
    for answer in answers:
        kwargs = finder.format.kwargs | finder.reasoning.kwargs_for(answer, row_kwargs)
        add_counts(summary.template_kwargs, [(json.dumps(kwargs, sort_keys=True, default=str) if kwargs else "{}", 1)])
        if automatic:
            summary.counts["thinking_on" if has_reasoning(answer) else "thinking_off"] += 1


def _is_switch(name: str, value: Any) -> bool:
    """Return whether a template variable is a setting, as a bool or a reasoning effort is, and not a row's text."""
    return isinstance(value, bool) or (name == "reasoning_effort" and str(value).isalpha())


def _turn_tags(chat: ChatFormat, eos: str) -> set[str]:
    """Return what shows that a text is a rendered chat: the tags before an answer, or else words such as [/INST]."""
    tags = set(chat.tags.findall(chat.header)) - {eos, *REASONING_TAGS}
    return tags or {chat.header.strip()} - {""}


def _is_empty(answer: Message, passed: Passed) -> bool:
    """Return whether the answer has no text, call or reasoning, nor any other text or list that the template writes."""
    others = (answer.get(name) for name in passed.message_keys - {"name"})
    has_other = any(isinstance(value, str | list | dict) for value in others)
    return not (answer["content"].strip() or answer.get("tool_calls") or answer.get("reasoning_content") or has_other)
