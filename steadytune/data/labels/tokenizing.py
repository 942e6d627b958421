"""Tokenizes text with character offsets, keeps control tokens in messages as text, and skips what will be cut off."""

import json
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Encoding, Tokenizer

from ..examples import Ids, Offsets
from ..read.records import BadRow
from .chat_format import any_of

# The tokenizer needs over a hundred bytes for each character, so a long text goes through it a window at a time.
_WINDOW_CHARS = 250_000
_MARGIN_CHARS = 2_000
# The texts of a long conversation begin alike, so they are tokenized in blocks, which are kept.
_BLOCK_CHARS = 1_000
_KEPT_CHARS = 4_000_000
_SEPARATOR = "\U0010fffd"  # A private-use character, which no tokenizer joins to its neighbours.
_SPARE_TOKENS = 16  # Cutting a text can change its last few tokens.


class Literals:
    """Escapes control tokens that stand in a message, so that they are tokenized as text.

    Cutting the text around them would change how its pieces are split: SentencePiece marks the start of each piece.
    So the whole text goes through a copy of the tokenizer in which control tokens have aliases. Each alias is as
    long as its token, so that character offsets hold on both sides of the swap.
    """

    def __init__(self, backend: Tokenizer, controls: Iterable[str]) -> None:
        self._backend = backend
        self._aliases = {token: chr(0x10F000 + index) * len(token) for index, token in enumerate(sorted(controls))}
        self._swaps = self._aliases | {alias: token for token, alias in self._aliases.items()}
        self._controls = re.compile(any_of(self._aliases))
        self._either = re.compile(any_of(self._swaps))

    def occur_in(self, value: Any) -> bool:
        """Return whether a control token occurs in a string, or anywhere in nested lists and dicts."""
        if isinstance(value, str):
            return self._controls.search(value) is not None
        if isinstance(value, dict):
            return any(map(self.occur_in, value)) or any(map(self.occur_in, value.values()))
        return isinstance(value, list) and any(map(self.occur_in, value))

    def are_escaped_in(self, text: str) -> bool:
        """Return whether `text` holds the alias of an escaped control token."""
        return any(alias in text for alias in self._aliases.values())

    def escape(self, value: Any, counts: Counter[str]) -> Any:
        """Return `value` with aliases for the control tokens in all of its strings, and add those to `counts`."""
        if isinstance(value, dict):
            return {self.escape(key, counts): self.escape(item, counts) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item, counts) for item in value]
        if not isinstance(value, str):
            return value
        matches = self._either.findall(value)
        if any(match not in self._aliases for match in matches):
            raise BadRow("the row holds both a control token and a run of private-use characters from U+10F000 up")
        counts.update(matches)
        return self.swap(value)

    def unescape(self, text: str) -> str:
        """Return `text` with each alias turned back into its control token."""
        return self._either.sub(lambda match: match[0] if match[0] in self._aliases else self._swaps[match[0]], text)

    def swap(self, text: str) -> str:
        """Swap aliases and control tokens in a rendering, so that `tokenizer` takes only the template's as tokens."""
        return self._either.sub(lambda match: self._swaps[match[0]], text)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Return a copy of the tokenizer in which each control token is renamed to its alias."""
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


class Truncated(NamedTuple):
    """A text's first tokens. `total` counts all of its tokens, and is estimated unless `exact`."""

    ids: Ids
    offsets: Offsets
    total: int
    exact: bool


class TextTokenizer:
    """A tokenizer for rendered text. A text is `escaped` if `literals.escape` has been over the messages in it."""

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
        self._cut_at = {
            token.content: index
            for index, token in tokenizer.added_tokens_decoder.items()
            if token.content in controls and not token.lstrip
        }
        self._cuts = re.compile(any_of(self._cut_at))
        self._blocks: dict[tuple[str, int, int, bool], tuple[np.ndarray, np.ndarray] | None] = {}
        self._kept_chars = 0

    def truncated(self, text: str, escaped: bool) -> Truncated:
        """Tokenize `text` up to the max length. Of a far longer text only the start is read, for an estimated total."""
        _check_unicode(text)
        ids, offsets = self._tokens(text[: self._enough_chars], escaped)
        total, exact = len(ids), len(text) <= self._enough_chars
        if not exact and total < self._max_length + _SPARE_TOKENS:  # An unknown token can stand for any amount of text.
            ids, offsets = self._tokens(text, escaped)
            total, exact = len(ids), True
        if not exact:
            total = round(total * len(text) / self._enough_chars)
        return Truncated(ids[: self._max_length], offsets, total, exact)

    def keeps_prompt(self, text: str, start: int, tokens: Truncated, count: int, escaped: bool) -> bool:
        """Return whether the first `count` of the text's tokens are those that text[:start] has by itself."""
        # Text is split at added tokens before all else, so only what follows the last one can differ.
        last_tag = count - 1
        while last_tag > 0 and tokens.ids[last_tag] not in self.tag_ids:
            last_tag -= 1
        if last_tag > 0:
            header = text[tokens.offsets[last_tag][0] : start]
            if self._encode(header, escaped).ids == list(tokens.ids[last_tag:count]):
                return True
        return np.array_equal(self._tokens(text[:start], escaped)[0], tokens.ids[:count])

    def split_at(self, text: str, start: int, escaped: bool) -> Truncated:
        """Tokenize text[:start] and the rest separately, so that no token spans `start`, up to the max length."""
        prompt_ids, prompt_offsets = self._tokens(text[:start], escaped)
        # SentencePiece puts a word mark before a text's start.
        rest_ids, rest_offsets = _to_arrays(self._encode(_SEPARATOR + text[start:], escaped), start - 1)
        skipped = np.count_nonzero(rest_offsets[:, 0] < start)
        ids = np.concatenate([np.asarray(prompt_ids, np.int32), rest_ids[skipped:]])
        offsets = np.concatenate([np.asarray(prompt_offsets, np.int32).reshape(-1, 2), rest_offsets[skipped:]])
        return Truncated(ids[: self._max_length], offsets, len(ids), exact=True)

    def reach(self, text: str) -> int:
        """Return how many of the text's characters survive truncation."""
        ids, offsets, total, _ = self.truncated(text, self.literals.are_escaped_in(text))
        return len(text) if total <= self._max_length else int(offsets[len(ids) - 1][1])

    def in_windows(self, text: str, start: int, end: int, escaped: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids and offsets of all tokens that begin in text[start:end], tokenizing a window at a time."""
        _check_unicode(text)
        ids, offsets = [], []
        for first in range(start, end, _WINDOW_CHARS):
            last, window_start = min(first + _WINDOW_CHARS, end), max(first - _MARGIN_CHARS, 0)
            window = text[window_start : last + _MARGIN_CHARS]
            window_ids, window_offsets = _to_arrays(self._encode(window, escaped), window_start)
            inside = (first <= window_offsets[:, 0]) & (window_offsets[:, 0] < last)
            ids.append(window_ids[inside])
            offsets.append(window_offsets[inside])
        return np.concatenate(ids), np.concatenate(offsets)

    def _tokens(self, text: str, escaped: bool) -> tuple[Ids, Offsets]:
        """Return the ids and character offsets of all of `text`, from cached blocks if it is long."""
        if len(text) > 2 * _BLOCK_CHARS and (tokens := self._tokens_by_blocks(text, escaped)):
            return tokens
        encoding = self._encode(text, escaped)
        return encoding.ids, encoding.offsets

    def _tokens_by_blocks(self, text: str, escaped: bool) -> tuple[np.ndarray, np.ndarray] | None:
        """Tokenize `text` in cached blocks, cut at control tokens. Return None if a cut would change a token."""
        if self._kept_chars > max(_KEPT_CHARS, 4 * len(text)):
            self._blocks, self._kept_chars = {}, 0
        blocks, start = [], 0
        while start < len(text):
            cut = self._cuts.search(text, start + _BLOCK_CHARS)
            end, part_end = cut.span() if cut else (len(text), len(text))
            key = (text[start:part_end], start, end, escaped)
            if key not in self._blocks:
                self._blocks[key] = self._block_tokens(*key)
                self._kept_chars += part_end - start
            if (block := self._blocks[key]) is None:
                return None
            blocks.append(block)
            start = end
        ids, offsets = zip(*blocks, strict=True)
        return np.concatenate(ids), np.concatenate(offsets)

    def _block_tokens(self, part: str, start: int, end: int, escaped: bool) -> tuple[np.ndarray, np.ndarray] | None:
        """Tokenize a text's characters start:end. `part` is those, and the control token that follows, if any.

        Text is split at added tokens before all else, so a cut before a control token changes nothing. To be sure of
        that, the blocks on both sides of the cut must have it as one token, in its place. None if this one does not.
        """
        ids, offsets = _to_arrays(self._encode(part, escaped), start)
        opening, following = self._cuts.match(part), part[end - start :]
        if start and opening and ids[0] != self._cut_at[opening[0]]:
            return None
        if not following:
            return ids, offsets
        return (ids[:-1], offsets[:-1]) if ids[-1] == self._cut_at[following] and offsets[-1, 0] == end else None

    def _encode(self, text: str, escaped: bool) -> Encoding:
        """Tokenize `text` with no special tokens added, and with escaped control tokens as ordinary text."""
        if escaped:
            return self.literals.tokenizer.encode(self.literals.swap(text), add_special_tokens=False)
        return self._backend.encode(text, add_special_tokens=False)


def _to_arrays(encoding: Encoding, start: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids (tokens,) and the character offsets (tokens, 2), the latter shifted by `start`."""
    offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int32, 2 * len(encoding))
    return np.array(encoding.ids, np.int32), offsets.reshape(-1, 2) + start


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = text[max(0, error.start - 20) : error.start + 10]
        raise BadRow(f"the text near {near!a} is not valid Unicode; save the file as UTF-8") from None
