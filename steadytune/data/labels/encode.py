"""Turns a conversation, a document or given tokens into examples: token ids and the ranges that carry loss."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from ..examples import Encoded
from ..read.records import BadRow, Document
from ..read.shapes import Content, Conversation
from ..read.tokens import Tokens
from ..read.tools import Message
from ..read.turns import is_answer
from ..summary import Summary
from .answers import AnswerFinder, Rendered, Span
from .chat_format import ChatFormat
from .pieces import cut_into_pieces, ranges_of
from .templates import Template, opening
from .tokenizing import TextTokenizer

_PASSAGE = re.compile(r"<paragraph>(.*?)(?=</?paragraph>|\Z)", re.DOTALL)
_START, _END = itemgetter(0), itemgetter(1)


@dataclass(frozen=True)
class Labelling:
    """Everything but the tokenizer and the row that decides tokens and labels."""

    templates: tuple[Template, Template]  # For chats, and for instruction rows.
    max_length: int
    block_size: int | None
    mask_passages: bool
    train_on: str


class Encoder:
    def __init__(self, tokenizer: Any, labelling: Labelling) -> None:
        self._labelling = labelling
        self._opening, self._eos, self._vocabulary = opening(tokenizer), tokenizer.eos_token, len(tokenizer)
        added = tokenizer.added_tokens_decoder
        self._tag_ids = {index for index, token in added.items() if token.content.strip()}
        formats = {template: ChatFormat(template, tokenizer) for template in labelling.templates}
        named = {tokenizer.bos_token, self._eos, tokenizer.unk_token, tokenizer.pad_token}
        controls = (named & {token.content for token in added.values()}).union(*(f.markers for f in formats.values()))
        self._tokenizer = TextTokenizer(tokenizer, controls, labelling.max_length)
        self._literals = self._tokenizer.literals
        self._chats, self._instructions = (
            AnswerFinder(formats[template], self._tokenizer.reach) for template in labelling.templates
        )
        self._endings = (self._eos, *(token for chat in formats.values() for token in chat.stop_tokens))

    def encode(self, content: Content, summary: Summary) -> list[Encoded]:
        """The examples, without those that have nothing to learn from."""
        if isinstance(content, Document):
            kind, examples = "text", self._document(content, summary)
        elif isinstance(content, Tokens):
            kind, examples = "tokens", self._tokens(content, summary)
        else:
            kind, examples = content.kind, self._conversation(content, summary)
        summary.counts[kind] += 1
        summary.counts["tokens_kept"] += sum(len(example.ids) for example in examples)
        return examples

    def _conversation(self, conversation: Conversation, summary: Summary) -> list[Encoded]:
        finder = self._instructions if conversation.kind == "instruction" else self._chats
        messages, tools = self._messages(conversation, finder.chat.template, summary), conversation.tools
        if not self._choose_answers(messages, summary):
            summary.counts["all_marked_out"] += 1
            return []
        parts = [message["content"] if len(message) == 2 else message for message in messages]
        hidden = any(map(self._literals.occur_in, [*parts, *tools]))
        if hidden:
            messages, tools = self._literals.hide([messages, tools], summary.literals)
        if self._labelling.train_on == "all":
            renderings = [finder.everything(messages, tools, summary.counts)]
        else:
            renderings = finder.find(messages, tools, summary.counts)
        examples = self._truncated(renderings, hidden, summary)
        if len(examples) > 1:
            summary.counts["split"] += 1
        return examples

    def _messages(self, conversation: Conversation, template: Template, summary: Summary) -> list[Message]:
        messages = conversation.messages
        if conversation.input:
            messages[-2]["content"] += template.input_separator + conversation.input
        if conversation.kind == "sharegpt" or (conversation.kind == "chat" and template.built_in):
            # ShareGPT's long chats were cut into pieces, some of which open with the answer to a lost question.
            first = 1 if messages and messages[0]["role"] == "system" else 0
            while first < len(messages) and messages[first]["role"] == "assistant":
                del messages[first]
                summary.counts["leading_answers"] += 1
        replies = [message for message in messages if message["role"] == "assistant"]
        for reply in replies:
            reply["content"] = self._without_ending(reply["content"])
        if all("in_prompt" in reply for reply in replies):
            raise BadRow("there is no assistant turn after a user turn, so nothing to learn")
        answers = list(filter(is_answer, replies))
        if answers and all(_is_empty(answer) and not answer["content"] for answer in answers):  # White space is masked.
            raise BadRow("the answer is empty")
        return messages

    def _choose_answers(self, messages: list[Message], summary: Summary) -> bool:
        """Gives "weight": 0 to just the assistant turns that are to carry no loss. Returns whether any is left."""
        train_on, answers = self._labelling.train_on, []
        for message in messages:
            if message["role"] != "assistant":
                continue
            if message.pop("in_prompt", False) and train_on == "all":
                del message["weight"]
            if not is_answer(message):
                continue
            if train_on != "all" and _is_empty(message):
                message["weight"] = 0
                summary.counts["empty_answers"] += 1
            else:
                answers.append(message)
        if train_on == "last_answer":
            for answer in answers[:-1]:
                answer["weight"] = 0
        return bool(answers)

    def _without_ending(self, text: str) -> str:
        """An end token that the data spells out is the one that we add."""
        if not text.endswith(self._endings):
            return text
        return text.removesuffix(next(token for token in self._endings if text.endswith(token)))

    def _document(self, document: Document, summary: Summary) -> list[Encoded]:
        opens, closes = document.start == 0, document.end == len(document.text)
        body = self._without_ending(document.text) if closes else document.text
        if not body:
            raise BadRow("the text is empty")
        hidden = self._literals.occur_in(body)
        if hidden:
            body = self._literals.hide(body, summary.literals)
        before, after = self._opening if opens else "", self._eos if closes else ""
        text = before + body + after
        span = Span(0, len(before + body), len(text))
        if not (document.in_pieces or self._labelling.block_size):
            return self._truncated([Rendered(text, [span])], hidden, summary)
        end = len(text) if closes else len(before) + document.end
        ids, offsets = self._tokenizer.whole(text, document.start, end, hidden)
        supervised = _mask(len(ids), self._token_ranges(text, [span], ids, offsets))
        return self._pieces(ids, supervised, summary)

    def _tokens(self, tokens: Tokens, summary: Summary) -> list[Encoded]:
        if tokens.ids and not 0 <= min(tokens.ids) <= max(tokens.ids) < self._vocabulary:
            stray = next(token for token in tokens.ids if not 0 <= token < self._vocabulary)
            raise BadRow(
                f'"input_ids" has {stray}, outside the vocabulary of {self._vocabulary:,} tokens; '
                "name the tokenizer that made it with --tokenizer_name"
            )
        if not any(tokens.supervised[1:]):
            raise BadRow("no token after the first has a label, so there is nothing to learn")
        supervised = np.array(tokens.supervised)
        if self._labelling.block_size and supervised[1:].all():  # A prompt is not cut from its answer.
            return self._pieces(np.array(tokens.ids), supervised, summary)
        limit = self._labelling.max_length
        ranges = ranges_of(supervised[:limit])
        examples = [Encoded(tokens.ids[:limit], ranges)] if ranges else []
        _count_truncation(examples, len(tokens.ids) - sum(len(example.ids) for example in examples), summary)
        return examples

    def _pieces(self, ids: np.ndarray, supervised: np.ndarray, summary: Summary) -> list[Encoded]:
        pieces = cut_into_pieces(ids, supervised, self._labelling.block_size or self._labelling.max_length)
        if len(pieces) > 1:
            summary.counts["in_pieces"] += 1
        return pieces

    def _truncated(self, renderings: list[Rendered], hidden: bool, summary: Summary) -> list[Encoded]:
        examples, lost = [], 0
        for text, spans, left_out in renderings:
            ids, offsets, total, exact = self._tokenizer.truncated(text, hidden)
            ranges = list(self._token_ranges(text, spans, ids, offsets))
            if left_out:
                unwanted = _mask(len(ids), self._token_ranges(text, left_out, ids, offsets))
                ranges = ranges_of(_mask(len(ids), ranges) & ~unwanted)
            if ranges:
                examples.append(Encoded(ids, ranges))
            lost += total if spans and not ranges else total - len(ids)
            if not exact:
                summary.counts["estimated"] += 1
        _count_truncation(examples, lost, summary)
        return examples

    def _token_ranges(self, text: str, spans: Iterable[Span], ids: Any, offsets: Any) -> Iterator[tuple[int, int]]:
        """The tokens that hold any character of an answer. The first token has nothing to be predicted from."""
        for span in spans:
            stretches = _outside_passages(text, span) if self._labelling.mask_passages else [(span.start, span.end)]
            for start, end in stretches:
                first = bisect_right(offsets, start, hi=len(ids), key=_END)
                if first < len(ids) and offsets[first][0] < start and ids[first] in self._tag_ids:
                    first += 1  # A role's tag that swallows the white space after it is still the prompt's.
                first, last = max(first, 1), bisect_left(offsets, end, hi=len(ids), key=_START)
                if first < last:
                    yield first, last


def _is_empty(answer: Message) -> bool:
    return not (answer["content"].strip() or answer.get("tool_calls") or answer.get("reasoning_content"))


def _mask(length: int, ranges: Iterable[tuple[int, int]]) -> np.ndarray:
    mask = np.zeros(length, bool)
    for first, last in ranges:
        mask[first:last] = True
    return mask


def _count_truncation(examples: list[Encoded], lost: int, summary: Summary) -> None:
    summary.counts["tokens_lost"] += lost
    if not examples:
        summary.counts["nothing_to_learn"] += 1
    elif lost:
        summary.counts["truncated"] += 1


def _outside_passages(text: str, span: Span) -> Iterator[tuple[int, int]]:
    start = span.start
    for passage in _PASSAGE.finditer(text, span.start, span.body_end):
        yield start, passage.start(1)
        start = passage.end()
    yield start, span.end
