"""Keeps control tokens that stand in a message as text.

Cutting the text around them would change how its pieces are split: SentencePiece marks the start of each piece.
So the whole text goes through a copy of the tokenizer in which control tokens have other names. Each alias is as
long as its token, so that character positions hold on both sides of the exchange.

Tokenizes text with the characters that each token stands for, and spends little on text that will be cut off.
"""

import json
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Encoding, Tokenizer

from ..examples import Ids, Offsets
from ..read.records import BadRow
from .chat_format import any_of


class Literals:
    def __init__(self, backend: Tokenizer, controls: Iterable[str]) -> None:
        self._backend = backend
        self._aliases = {token: chr(0x10F000 + index) * len(token) for index, token in enumerate(sorted(controls))}
        self._exchange = self._aliases | {alias: token for token, alias in self._aliases.items()}
        self._controls = re.compile(any_of(self._aliases))
        self._either = re.compile(any_of(self._exchange))

    def occur_in(self, value: Any) -> bool:
        if isinstance(value, str):
            return self._controls.search(value) is not None
        if isinstance(value, dict):
            return any(map(self.occur_in, value)) or any(map(self.occur_in, value.values()))
        return isinstance(value, list) and any(map(self.occur_in, value))

    def are_hidden_in(self, text: str) -> bool:
        return any(alias in text for alias in self._aliases.values())

    def hide(self, value: Any, found: Counter[str]) -> Any:
        """`value` with aliases in place of control tokens, which are counted in `found`."""
        if isinstance(value, dict):
            return {self.hide(key, found): self.hide(item, found) for key, item in value.items()}
        if isinstance(value, list):
            return [self.hide(item, found) for item in value]
        if not isinstance(value, str):
            return value
        matches = self._either.findall(value)
        if any(match not in self._aliases for match in matches):
            raise BadRow("the row holds both a control token and a run of private-use characters from U+10F000 up")
        found.update(matches)
        return self.exchange(value)

    def reveal(self, text: str) -> str:
        """Undoes `hide`."""
        return self._either.sub(lambda match: match[0] if match[0] in self._aliases else self._exchange[match[0]], text)

    def exchange(self, text: str) -> str:
        """Gives a rendering its literal text back, and its real control tokens the names that `tokenizer` knows."""
        return self._either.sub(lambda match: self._exchange[match[0]], text)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        spec = json.loads(self._backend.to_str())
        rename, model = self._aliases.get, spec["model"]
        for token in spec["added_tokens"]:
            token["content"] = rename(token["content"], token["content"])
        # The model must not assemble a control token from its characters either.
        if isinstance(model["vocab"], dict):
            model["vocab"] = {rename(piece, piece): index for piece, index in model["vocab"].items()}
        else:
            model["vocab"] = [[rename(piece, piece), score] for piece, score in model["vocab"]]
        if "merges" in model:
            model["merges"] = [
                pair for pair in model["merges"] if self._aliases.keys().isdisjoint((*pair, "".join(pair)))
            ]
        if model.get("unk_token"):
            model["unk_token"] = rename(model["unk_token"], model["unk_token"])
        return Tokenizer.from_str(json.dumps(spec))


# The tokenizer needs over a hundred bytes for each character, so a long text goes through it a window at a time.
_WINDOW_CHARS = 250_000
_MARGIN_CHARS = 2_000
_SHORT_CHARS = 200
# The texts of a long conversation begin alike, so they are tokenized in blocks, which are kept.
_BLOCK_CHARS = 1_000
_KEPT_CHARS = 4_000_000
_SEPARATOR = "\U0010fffd"  # A private-use character, which no tokenizer joins to its neighbours.
_SPARE_TOKENS = 16  # Cutting a text can change its last few tokens.


class Truncated(NamedTuple):
    """A text's first tokens. `total` counts all of its tokens, and is estimated unless `exact`."""

    ids: Ids
    offsets: Offsets
    total: int
    exact: bool


class TextTokenizer:
    """Where a method is told that a text is `hidden`, `literals.hide` has been over the messages in it."""

    def __init__(self, tokenizer: Any, controls: Collection[str], max_length: int | None) -> None:
        self._max_length = max_length or sys.maxsize
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_padding()
        self._backend.no_truncation()
        # A post-processor would trim spaces off the offsets, which leaves a token of spaces with no position.
        self._backend.post_processor = None
        self._enough_chars = (self._max_length + _SPARE_TOKENS) * max(map(len, self._backend.get_vocab()))
        self.literals = Literals(self._backend, controls)
        self.tag_ids = {index for index, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self._header_ids = lru_cache(maxsize=256)(self._ids)
        self._cut_at = {
            token.content: index
            for index, token in tokenizer.added_tokens_decoder.items()
            if token.content in controls and not token.lstrip
        }
        self._cuts = re.compile(any_of(self._cut_at))
        self._blocks: dict[tuple[str, int, int, bool], tuple[np.ndarray, np.ndarray] | None] = {}
        self._kept_chars = 0

    def truncated(self, text: str, hidden: bool) -> Truncated:
        _check_unicode(text)
        ids, offsets = self._tokens(text[: self._enough_chars], hidden)
        total, exact = len(ids), len(text) <= self._enough_chars
        if not exact and total < self._max_length + _SPARE_TOKENS:  # An unknown token can stand for any amount of text.
            ids, offsets = self._tokens(text, hidden)
            total, exact = len(ids), True
        if not exact:
            total = round(total * len(text) / self._enough_chars)
        return Truncated(ids[: self._max_length], offsets, total, exact)

    def keeps_prompt(self, text: str, start: int, tokens: Truncated, count: int, hidden: bool) -> bool:
        """Whether the first `count` of the text's tokens are those that text[:start] has by itself."""
        # Text is split at added tokens before all else, so only what follows the last one can differ.
        last_tag = count - 1
        while last_tag > 0 and tokens.ids[last_tag] not in self.tag_ids:
            last_tag -= 1
        if last_tag > 0:
            header = text[tokens.offsets[last_tag][0] : start]
            encode = self._header_ids if len(header) <= _SHORT_CHARS else self._ids
            if encode(header, hidden) == list(tokens.ids[last_tag:count]):
                return True
        return np.array_equal(self._tokens(text[:start], hidden)[0], tokens.ids[:count])

    def apart(self, text: str, start: int, hidden: bool) -> Truncated:
        """The tokens of text[:start] by itself, followed by tokens that spell the rest."""
        prompt_ids, prompt_offsets = self._tokens(text[:start], hidden)
        # SentencePiece puts a word mark before a text's start.
        rest_ids, rest_offsets = _arrays(self._encode(_SEPARATOR + text[start:], hidden), start - 1)
        skipped = np.count_nonzero(rest_offsets[:, 0] < start)
        ids = np.concatenate([np.asarray(prompt_ids, np.int32), rest_ids[skipped:]])
        offsets = np.concatenate([np.asarray(prompt_offsets, np.int32).reshape(-1, 2), rest_offsets[skipped:]])
        return Truncated(ids[: self._max_length], offsets, len(ids), exact=True)

    def reach(self, text: str) -> int:
        """How many of the text's characters survive truncation."""
        ids, offsets, total, _ = self.truncated(text, self.literals.are_hidden_in(text))
        return len(text) if total <= self._max_length else int(offsets[len(ids) - 1][1])

    def whole(self, text: str, start: int, end: int, hidden: bool) -> tuple[np.ndarray, np.ndarray]:
        """The ids and offsets of all the tokens that begin in text[start:end]."""
        _check_unicode(text)
        ids, offsets = [], []
        for first in range(start, end, _WINDOW_CHARS):
            last, seen_from = min(first + _WINDOW_CHARS, end), max(first - _MARGIN_CHARS, 0)
            seen, places = _arrays(self._encode(text[seen_from : last + _MARGIN_CHARS], hidden), seen_from)
            inside = (first <= places[:, 0]) & (places[:, 0] < last)
            ids.append(seen[inside])
            offsets.append(places[inside])
        return np.concatenate(ids), np.concatenate(offsets)

    def _tokens(self, text: str, hidden: bool) -> tuple[Ids, Offsets]:
        if len(text) > 2 * _BLOCK_CHARS and (tokens := self._in_blocks(text, hidden)):
            return tokens
        encoding = self._encode(text, hidden)
        return encoding.ids, encoding.offsets

    def _in_blocks(self, text: str, hidden: bool) -> tuple[np.ndarray, np.ndarray] | None:
        """Tokenize only those blocks of the text that no recent text had. None if the text cannot be cut so."""
        if self._kept_chars > max(_KEPT_CHARS, 4 * len(text)):
            self._blocks, self._kept_chars = {}, 0
        blocks, start = [], 0
        while start < len(text):
            cut = self._cuts.search(text, start + _BLOCK_CHARS)
            end, seen_to = cut.span() if cut else (len(text), len(text))
            key = (text[start:seen_to], start, end, hidden)
            if key not in self._blocks:
                self._blocks[key] = self._block(*key)
                self._kept_chars += seen_to - start
            if (block := self._blocks[key]) is None:
                return None
            blocks.append(block)
            start = end
        ids, offsets = zip(*blocks, strict=True)
        return np.concatenate(ids), np.concatenate(offsets)

    def _block(self, part: str, start: int, end: int, hidden: bool) -> tuple[np.ndarray, np.ndarray] | None:
        """The tokens of a text's characters start:end. `part` is those, and the control token that follows, if any.

        Text is split at added tokens before all else, so a cut before a control token changes nothing. To be sure of
        that, the blocks on both sides of the cut must have it as one token, in its place. None if this one does not.
        """
        ids, offsets = _arrays(self._encode(part, hidden), start)
        opening, following = self._cuts.match(part), part[end - start :]
        if start and opening and ids[0] != self._cut_at[opening[0]]:
            return None
        if not following:
            return ids, offsets
        return (ids[:-1], offsets[:-1]) if ids[-1] == self._cut_at[following] and offsets[-1, 0] == end else None

    def _ids(self, text: str, hidden: bool) -> list[int]:
        return self._encode(text, hidden).ids

    def _encode(self, text: str, hidden: bool) -> Encoding:
        if hidden:
            return self.literals.tokenizer.encode(self.literals.exchange(text), add_special_tokens=False)
        return self._backend.encode(text, add_special_tokens=False)


def _arrays(encoding: Encoding, start: int) -> tuple[np.ndarray, np.ndarray]:
    """The ids, and the offsets in a text where the encoded part begins at `start`."""
    offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int32, 2 * len(encoding))
    return np.array(encoding.ids, np.int32), offsets.reshape(-1, 2) + start


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = text[max(0, error.start - 20) : error.start + 10]
        raise BadRow(f"the text near {near!a} is not valid Unicode; save the file as UTF-8") from None
