"""Turns rendered text, and the characters of it that carry loss, into examples: token ids and ranges of tokens."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import Any

import numpy as np

from ..examples import Encoded
from ..read.records import BadRow
from ..summary import Summary
from .answers import Rendered
from .chat_format import Span
from .tokenizing import TextTokenizer, Truncated

_PASSAGE = re.compile(r"<paragraph>(.*?)(?=</?paragraph>|\Z)", re.DOTALL)
_START, _END = itemgetter(0), itemgetter(1)


class TooLongError(BadRow):
    def __init__(self, tokens: int, exact: bool = True) -> None:
        super().__init__(f"it has {'' if exact else 'about '}{tokens:,} tokens, more than the model's context")


class TokenLabeller:
    def __init__(self, tokenizer: TextTokenizer, max_length: int | None, mask_passages: bool) -> None:
        self._tokenizer, self._max_length, self._mask_passages = tokenizer, max_length, mask_passages

    def examples(self, renderings: Iterable[Rendered], escaped: bool, summary: Summary) -> list[Encoded]:
        """Tokenize and label a row's texts, cut to the max length."""
        examples: list[Encoded] = []
        blocks: dict[bytes, bytes] = {}
        lost = 0
        for rendering in renderings:
            for rendered, tokens in self._tokenized(rendering, escaped):
                if tokens.total > len(tokens.ids) and not self._max_length:
                    raise TooLongError(tokens.total, tokens.exact)
                if example := self._to_example(rendered, tokens):
                    examples.append(example.with_shared_prefix(blocks) if examples else example)
                had_loss = rendered.spans or rendered.whole
                lost += tokens.total if had_loss and not example else tokens.total - len(tokens.ids)
                if not tokens.exact:
                    summary.counts["estimated"] += 1
        count_truncation(examples, lost, summary)
        return examples

    def check_length(self, rendered: Rendered) -> None:
        """Raise `TooLongError` if the text gives an example that is longer than the model's context."""
        self.examples([rendered], self._tokenizer.literals.are_escaped_in(rendered.text), Summary())

    def _tokenized(self, rendered: Rendered, escaped: bool) -> Iterator[tuple[Rendered, Truncated]]:
        """Yield the text with its tokens, in several parts if an answer would merge with its prompt's last tokens.

        Each such answer is tokenized separately from its prompt, in an example of its own.
        """
        text, tokenizer = rendered.text, self._tokenizer
        tokens = tokenizer.truncated(text, escaped)
        merging = [span for span in rendered.spans if self._changes_prompt(text, span, tokens, escaped)]
        if not merging:
            yield rendered, tokens
            return
        *earlier, last = rendered.spans
        kept = [span for span in earlier if span not in merging]
        for span in merging:
            if span != last:
                yield Rendered(text, [span]), tokenizer.split_at(text[: span.end], span.start, escaped)
        if last not in merging:
            yield rendered._replace(spans=[*kept, last]), tokens
            return
        if kept:
            yield Rendered(text, kept), tokenizer.truncated(text[: kept[-1].end], escaped)
        yield rendered._replace(spans=[last]), tokenizer.split_at(text, last.start, escaped)

    def _changes_prompt(self, text: str, span: Span, tokens: Truncated, escaped: bool) -> bool:
        """Return whether the answer at `span` makes its prompt tokenize otherwise than the prompt does alone."""
        first = self._first_token(span.start, tokens.ids, tokens.offsets)
        return first < len(tokens.ids) and not self._tokenizer.keeps_prompt(text, span.start, tokens, first, escaped)

    def _to_example(self, rendered: Rendered, tokens: Truncated) -> Encoded | None:
        """Return the tokens as an example with its ranges of loss, or None if no token has loss."""
        (text, spans, whole, left_out), ids, offsets = rendered, tokens.ids, tokens.offsets
        with_loss = [Span(0, len(text), len(text))] if whole else spans
        ranges = list(self.token_ranges(text, with_loss, ids, offsets))
        if left_out:
            unwanted = mask_of(len(ids), self.token_ranges(text, left_out, ids, offsets))
            ranges = ranges_of(mask_of(len(ids), ranges) & ~unwanted)
        if not ranges:
            return None
        starts = (self._first_token(span.start, ids, offsets) for span in reversed(spans))
        return Encoded(ids, ranges, answer_start=next((start for start in starts if start < len(ids)), None))

    def _first_token(self, start: int, ids: Any, offsets: Any) -> int:
        """Return the index of the first token that holds any character from `start` on."""
        first = bisect_right(offsets, start, hi=len(ids), key=_END)
        if first < len(ids) and offsets[first][0] < start and ids[first] in self._tokenizer.tag_ids:
            return first + 1  # A role's tag that swallows the white space after it is still the prompt's.
        return first

    def token_ranges(self, text: str, spans: Iterable[Span], ids: Any, offsets: Any) -> Iterator[tuple[int, int]]:
        """Yield the ranges of tokens that overlap `spans`, without masked passages and the text's first token."""
        for span in spans:
            parts = _outside_passages(text, span) if self._mask_passages else [(span.start, span.end)]
            for start, end in parts:
                first = max(self._first_token(start, ids, offsets), 1)
                last = bisect_left(offsets, end, hi=len(ids), key=_START)
                if first < last:
                    yield first, last


def mask_of(length: int, ranges: Iterable[tuple[int, int]]) -> np.ndarray:
    mask = np.zeros(length, bool)
    for first, last in ranges:
        mask[first:last] = True
    return mask


def count_truncation(examples: list[Encoded], lost: int, summary: Summary) -> None:
    """Add to `summary` the `lost` tokens of one row, and whether it was truncated or has no example left."""
    summary.counts["tokens_lost"] += lost
    if not examples:
        summary.counts["nothing_to_learn"] += 1
    elif lost:
        summary.counts["truncated"] += 1


def _outside_passages(text: str, span: Span) -> Iterator[tuple[int, int]]:
    """Yield the character ranges of `span` that are not inside Self-RAG's <paragraph> tags."""
    start = span.start
    for passage in _PASSAGE.finditer(text, span.start, span.body_end):
        yield start, passage.start(1)
        start = passage.end()
    yield start, span.end


def ranges_of(supervised: np.ndarray) -> list[tuple[int, int]]:
    """Return the (start, stop) of each run of True, without the first token, which nothing predicts."""
    padded = np.concatenate([[False, False], supervised[1:], [False]])
    edges = np.flatnonzero(padded[1:] != padded[:-1]).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
