"""Turns rendered text, and the characters of it that carry loss, into token ids and ranges of tokens.

Cuts a long run of tokens into examples.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import Any

import numpy as np

from ..examples import Encoded, SourceText
from ..read.records import BadRow
from ..summary import Summary
from .answers import Rendered, Span
from .tokenizing import TextTokenizer, Truncated

_PASSAGE = re.compile(r"<paragraph>(.*?)(?=</?paragraph>|\Z)", re.DOTALL)
_START, _END = itemgetter(0), itemgetter(1)


class TooLongError(BadRow):
    def __init__(self, tokens: int, exact: bool = True) -> None:
        super().__init__(f"it has {'' if exact else 'about '}{tokens:,} tokens, more than the model's context")


class TokenLabeller:
    def __init__(self, tokenizer: TextTokenizer, max_length: int | None, mask_passages: bool, keeps_text: bool) -> None:
        self._tokenizer, self._max_length = tokenizer, max_length
        self._mask_passages, self._keeps_text = mask_passages, keeps_text

    def examples(self, renderings: Iterable[Rendered], hidden: bool, summary: Summary) -> list[Encoded]:
        """Tokenize and label a row's texts, cut to the max length. Only the last example may keep its text."""
        examples: list[Encoded] = []
        blocks: dict[bytes, bytes] = {}
        lost, source = 0, None
        for rendering in renderings:
            for rendered, tokens in self._tokenized(rendering, hidden):
                self._check_fits(tokens)
                if example := self._labelled(rendered, tokens):
                    examples.append(example.sharing(blocks) if examples else example)
                    source = SourceText(rendered.text, tokens.offsets)
                had_loss = rendered.spans or rendered.whole
                lost += tokens.total if had_loss and not example else tokens.total - len(tokens.ids)
                if not tokens.exact:
                    summary.counts["estimated"] += 1
        if source and self._keeps_text:
            text = self._tokenizer.literals.reveal(source.text) if hidden else source.text
            examples[-1] = examples[-1]._replace(source=source._replace(text=text))
        count_truncation(examples, lost, summary)
        return examples

    def check_length(self, rendered: Rendered) -> None:
        """Raise `TooLongError` if `examples` would for this text."""
        for _, tokens in self._tokenized(rendered, self._tokenizer.literals.are_hidden_in(rendered.text)):
            self._check_fits(tokens)

    def _check_fits(self, tokens: Truncated) -> None:
        if tokens.total > len(tokens.ids) and not self._max_length:
            raise TooLongError(tokens.total, tokens.exact)

    def _tokenized(self, rendered: Rendered, hidden: bool) -> Iterator[tuple[Rendered, Truncated]]:
        """An answer that would change the last tokens of its prompt, as by merging with them, is taken apart."""
        text, tokenizer = rendered.text, self._tokenizer
        tokens = tokenizer.truncated(text, hidden)
        apart = [span for span in rendered.spans if self._changes_prompt(text, span, tokens, hidden)]
        if not apart:
            yield rendered, tokens
            return
        *earlier, last = rendered.spans
        kept = [span for span in earlier if span not in apart]
        for span in apart:
            if span != last:
                yield Rendered(text, [span]), tokenizer.apart(text[: span.end], span.start, hidden)
        if last not in apart:
            yield rendered._replace(spans=[*kept, last]), tokens
            return
        if kept:
            yield Rendered(text, kept), tokenizer.truncated(text[: kept[-1].end], hidden)
        yield rendered._replace(spans=[last]), tokenizer.apart(text, last.start, hidden)

    def _changes_prompt(self, text: str, span: Span, tokens: Truncated, hidden: bool) -> bool:
        first = self._first_token(span.start, tokens.ids, tokens.offsets)
        return first < len(tokens.ids) and not self._tokenizer.keeps_prompt(text, span.start, tokens, first, hidden)

    def _labelled(self, rendered: Rendered, tokens: Truncated) -> Encoded | None:
        (text, spans, whole, left_out), ids, offsets = rendered, tokens.ids, tokens.offsets
        taught = [Span(0, len(text), len(text))] if whole else spans
        ranges = list(self.token_ranges(text, taught, ids, offsets))
        if left_out:
            unwanted = mask_of(len(ids), self.token_ranges(text, left_out, ids, offsets))
            ranges = ranges_of(mask_of(len(ids), ranges) & ~unwanted)
        if not ranges:
            return None
        starts = (self._first_token(span.start, ids, offsets) for span in reversed(spans))
        return Encoded(ids, ranges, answer_start=next((start for start in starts if start < len(ids)), None))

    def _first_token(self, start: int, ids: Any, offsets: Any) -> int:
        """The first that holds any character from `start` on."""
        first = bisect_right(offsets, start, hi=len(ids), key=_END)
        if first < len(ids) and offsets[first][0] < start and ids[first] in self._tokenizer.tag_ids:
            return first + 1  # A role's tag that swallows the white space after it is still the prompt's.
        return first

    def token_ranges(self, text: str, spans: Iterable[Span], ids: Any, offsets: Any) -> Iterator[tuple[int, int]]:
        """The tokens that hold any character of an answer. The first token has nothing to be predicted from."""
        for span in spans:
            stretches = _outside_passages(text, span) if self._mask_passages else [(span.start, span.end)]
            for start, end in stretches:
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


def ranges_of(supervised: np.ndarray) -> list[tuple[int, int]]:
    """The runs of True, without the first token, which has nothing to be predicted from."""
    padded = np.concatenate([[False, False], supervised[1:], [False]])
    edges = np.flatnonzero(padded[1:] != padded[:-1]).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def cut_into_pieces(ids: np.ndarray, supervised: np.ndarray, size: int) -> list[Encoded]:
    """Pieces of `size` tokens and a shorter last one, without those that have nothing to learn from."""
    starts = list(range(0, len(ids), size))
    if len(starts) > 1 and starts[-1] == len(ids) - 1:
        starts[-1] -= 1  # The last token, which is EOS, could not be learned alone.
    pieces = []
    for number, (start, following) in enumerate(zip(starts, [*starts[1:], len(ids)], strict=False)):
        end = max(following, start + 2)
        if ranges := ranges_of(supervised[start:end]):
            pieces.append(Encoded(ids[start:end].tolist(), ranges, number))
    return pieces
