"""Turns a conversation into token ids and the ranges of them that carry loss."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

from tokenizers import Encoding, Tokenizer

from ..read.records import BadRow
from ..read.shapes import Conversation, is_answer
from ..read.tools import Message
from .answers import AnswerFinder, Rendered, Span
from .chat_format import ChatFormat
from .literals import Literals
from .templates import Template, opening

_PASSAGE = re.compile(r"<paragraph>(.*?)(?=</?paragraph>|\Z)", re.DOTALL)
_START, _END = itemgetter(0), itemgetter(1)


class Encoded(NamedTuple):
    ids: list[int]
    ranges: list[tuple[int, int]]


@dataclass
class Tally:
    """What happened to the rows: events by name, and literal control tokens by their text."""

    counts: Counter[str] = field(default_factory=Counter)
    literals: Counter[str] = field(default_factory=Counter)

    def add(self, other: "Tally") -> None:
        self.counts.update(other.counts)
        self.literals.update(other.literals)


class Encoder:
    def __init__(
        self, tokenizer: Any, templates: tuple[Template, Template], max_length: int, mask_passages: bool
    ) -> None:
        self._max_length, self._mask_passages = max_length, mask_passages
        self._opening, self._bos, self._eos = opening(tokenizer), tokenizer.bos_token, tokenizer.eos_token
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_padding()
        self._backend.no_truncation()
        # A post-processor would trim spaces off the offsets, which leaves a token of spaces with no position.
        self._backend.post_processor = None
        self._enough_chars = (max_length + 16) * max(map(len, self._backend.get_vocab()))
        added = tokenizer.added_tokens_decoder
        self._tag_ids = {index for index, token in added.items() if token.content.strip()}
        formats = {template: ChatFormat(template, tokenizer) for template in templates}
        self._chats, self._instructions = (AnswerFinder(formats[template], self._fits) for template in templates)
        named = {self._bos, self._eos, tokenizer.unk_token, tokenizer.pad_token}
        controls = (named & {token.content for token in added.values()}).union(*(f.markers for f in formats.values()))
        self._literals = Literals(self._backend, controls)
        self._endings = (self._eos, *(token for chat in formats.values() for token in chat.stop_tokens))

    def encode(self, conversation: Conversation, tally: Tally) -> list[Encoded]:
        """The row's examples, without those that truncation leaves nothing to learn from."""
        finder = self._instructions if conversation.kind == "instruction" else self._chats
        messages = self._messages(conversation, finder.chat.template, tally)
        tools = conversation.tools
        literal = any(
            self._literals.occur_in(message["content"] if len(message) == 2 else message) for message in messages
        ) or self._literals.occur_in(tools)
        if literal:
            messages, tools = self._literals.hide([messages, tools], tally.literals)
        if conversation.kind == "text":
            text = self._opening + messages[0]["content"]
            end = len(text) + len(self._eos)
            renderings = [Rendered(text + self._eos, [Span(0, len(text), end)])]
        else:
            renderings = finder.find(messages, tools, tally.counts)

        examples, truncated = [], False
        for text, spans in renderings:
            if not spans:
                continue
            if literal:
                encoding = self._tokenize(self._literals.tokenizer, self._literals.exchange(text))
            else:
                encoding = self._tokenize(self._backend, text)
            ids = encoding.ids
            truncated |= len(ids) > self._max_length
            del ids[self._max_length :]
            if ranges := list(self._token_ranges(text, spans, ids, encoding.offsets)):
                examples.append(Encoded(ids, ranges))
        tally.counts[conversation.kind] += 1
        if not examples:
            tally.counts["nothing_to_learn"] += 1
        elif truncated:
            tally.counts["truncated"] += 1
        if len(examples) > 1:
            tally.counts["split"] += 1
        return examples

    def _messages(self, conversation: Conversation, template: Template, tally: Tally) -> list[Message]:
        messages = conversation.messages
        if conversation.input:
            messages[-2]["content"] += template.input_separator + conversation.input
        if conversation.kind == "sharegpt" or (conversation.kind == "chat" and template.built_in):
            # ShareGPT's long chats were cut into pieces, some of which open with the answer to a lost question.
            first = int(bool(messages) and messages[0]["role"] == "system")
            while first < len(messages) and messages[first]["role"] == "assistant":
                del messages[first]
                tally.counts["leading_answers"] += 1
        for message in messages:
            if message["role"] == "assistant" and message["content"].endswith(self._endings):
                ending = next(token for token in self._endings if message["content"].endswith(token))
                message["content"] = message["content"].removesuffix(ending)
        answers = list(filter(is_answer, messages))
        if not answers:
            raise BadRow("there is no assistant turn after a user turn, so nothing to learn")
        if not any(answer["content"] or len(answer) > 2 for answer in answers):
            raise BadRow("the answer is empty")
        return messages

    def _fits(self, text: str) -> bool:
        return len(self._tokenize(self._backend, text)) <= self._max_length

    def _tokenize(self, tokenizer: Tokenizer, text: str) -> Encoding:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            near = text[max(0, error.start - 20) : error.end + 10]
            raise BadRow(f"the text near {near!a} is not valid Unicode; save the file as UTF-8") from None
        # The tokenizer needs over a hundred bytes for each character, so text far past the limit is left out.
        encoding = tokenizer.encode(text[: self._enough_chars], add_special_tokens=False)
        if len(text) > self._enough_chars and len(encoding) < self._max_length + 16:
            return tokenizer.encode(text, add_special_tokens=False)
        return encoding

    def _token_ranges(
        self, text: str, spans: list[Span], ids: list[int], offsets: list[tuple[int, int]]
    ) -> Iterator[tuple[int, int]]:
        """The tokens that hold any character of an answer. The first token has nothing to be predicted from."""
        for span in spans:
            for start, end in _outside_passages(text, span) if self._mask_passages else [(span.start, span.end)]:
                first = bisect_right(offsets, start, hi=len(ids), key=_END)
                if first < len(ids) and offsets[first][0] < start and ids[first] in self._tag_ids:
                    first += 1  # A role's tag that swallows the white space after it is still the prompt's.
                first, last = max(first, 1), bisect_left(offsets, end, hi=len(ids), key=_START)
                if first < last:
                    yield first, last


def _outside_passages(text: str, span: Span) -> Iterator[tuple[int, int]]:
    start = span.start
    for passage in _PASSAGE.finditer(text, span.start, span.body_end):
        yield start, passage.start(1)
        start = passage.end()
    yield start, span.end
