"""The data's part of the preflight."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np

from ..data.examples import Example, Examples
from ..data.prepare import Prepared, describe_thinking
from ..data.read.tokens import IGNORED
from ..data.selection import count_overlap
from ..data.summary import Summary
from .console import GREEN, RESET, printable

_BARS = " ▁▂▃▄▅▆▇█"
_DROPPED = {
    "bad": "dropped as bad",
    "rejected": "dropped as rejected",
    "all_marked_out": "dropped with every answer masked",
    "nothing_to_learn": "dropped with nothing to learn after truncation",
}
_CHANGED = {
    "split": "split so that each answer follows the prompt that a server sends",
    "in_pieces": "cut into pieces",
    "packed": "unpacked into their examples",
    "packed_without_loss": "packed examples dropped as they have no loss",
    "leading_answers": "leading assistant turns skipped",
}
_MASKED = {
    "marked_out": "masked as marked",
    "empty_answers": "masked as empty",
    "greetings": "masked as greetings",
}
_SHOWN_FIELDS = 12
Line = tuple[str, str]


def describe_data(prepared: Prepared, tokenizer: Any, *, full: bool, colour: bool) -> str:
    train = prepared.train
    lines = [(label, _one_line(text)) for label, text in _facts(prepared, tokenizer)]
    lines += _lengths(prepared, full)
    marks = "green" if colour else "between ⟦ and ⟧"
    lines.append(("Labels", f"supervised text is {marks}; rows count from 0, across all files"))
    for example in _samples(train) if full else [train[0]]:
        lines.append((f"  row {example.row}", _show(example, tokenizer, colour, full)))
    return "\n".join(f"{label:<11} {text}" for label, text in lines)


def _facts(prepared: Prepared, tokenizer: Any) -> Iterator[Line]:
    summary, both = prepared.summary, prepared.summary.joined(prepared.eval_summary)
    yield "Template", _template(prepared, tokenizer)
    if prepared.thinking:
        yield "Thinking", describe_thinking(prepared.thinking)
    yield "Rows", _rows(summary)
    if masked := _counted(summary, _MASKED):
        yield "Answers", ", ".join(masked)
    if summary.counts["tokens_lost"]:
        yield "Lost", f"{summary.lost_tokens} to truncation"
    for label, kind, counts in (("Passed on", "to the template", both.passed_on), ("Unused", "fields", both.unused)):
        if counts:
            fields = ", ".join(f"{name} x {count:,}" for name, count in counts.most_common(_SHOWN_FIELDS))
            yield label, f"{kind}: {fields}{', and others' if len(counts) > _SHOWN_FIELDS else ''}"
    yield from _examples(prepared)
    if both.literals:
        found = ", ".join(f"{token} x {count:,}" for token, count in both.literals.most_common())
        yield "Literals", f"{both.literals.total():,} control tokens in messages, encoded as text: {found}"


def _examples(prepared: Prepared) -> Iterator[Line]:
    train = prepared.train
    tokens, supervised = int(train.lengths.sum()), int(train.supervised.sum())
    size = f"{len(train):,} examples, {tokens:,} tokens, {supervised:,} supervised ({supervised / tokens:.1%})"
    yield prepared.purpose.capitalize(), size
    if len(prepared.shares) > 1 or prepared.shares[0].weight != 1:
        for share in prepared.shares:
            examples = f"{share.examples:,} examples ({share.examples / len(train):.1%})"
            learned = f"{share.supervised / supervised:.1%} of the supervised tokens"
            yield "  source", f"{share.name}, weight {share.weight:g}: {examples}, {learned}"
    if prepared.eval is not None:
        origin = f"; rows: {_rows(prepared.eval_summary)}" if prepared.eval_summary else ", held out of the rows above"
        yield "Evaluation", f"{len(prepared.eval):,} examples{origin}"
        if prepared.eval_summary:
            rows, whole, in_part = count_overlap(train, prepared.eval)
            others = f", and {in_part:,} more in part" if in_part else ""
            yield "Overlap", f"{whole:,} of {rows:,} evaluation rows are also trained on{others}"


def _one_line(text: str) -> str:
    return printable(text.replace("\n", r"\n").replace("\t", r"\t").replace("\r", r"\r"))


def _template(prepared: Prepared, tokenizer: Any) -> str:
    if not prepared.summary.templated:
        return f"none, as the rows are {'tokenized already' if prepared.summary.counts['tokens'] else 'plain text'}"
    stops = ", ".join(tokenizer.convert_ids_to_tokens(prepared.stop_token_ids))
    return f"{prepared.template_name}; answers end with {stops}"


def _rows(summary: Summary) -> str:
    read, truncated = f"{summary.counts['rows']:,} read", f"{summary.counts['truncated']:,} truncated"
    dropped = _counted(summary, _DROPPED) or ["0 dropped"]
    return ", ".join([read, *dropped, truncated, *_counted(summary, _CHANGED)])


def _counted(summary: Summary, events: dict[str, str]) -> list[str]:
    return [f"{summary.counts[event]:,} {text}" for event, text in events.items() if summary.counts[event]]


def _lengths(prepared: Prepared, full: bool) -> list[Line]:
    lengths = prepared.train.lengths
    counts, edges = _histogram(lengths)
    spread = f"{lengths.min():,} to {lengths.max():,} tokens, median {np.median(lengths):,.0f}"
    summary = f"{spread}, limit {prepared.max_length:,}" if prepared.truncates else f"{spread}, none cut"
    if not full:
        spark = "".join(_BARS[int(np.ceil(8 * count / counts.max()))] for count in counts)
        return [("Lengths", f"{summary}  {spark}")]
    lines = [("Lengths", summary)]
    for count, low, high in zip(counts, edges, edges[1:], strict=False):
        bar = "█" * int(np.ceil(30 * count / counts.max()))
        lines.append(("", f"{low:>6,} - {high - 1:<6,} {bar:<30} {count:,}"))
    return lines


def _histogram(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    low, high = int(lengths.min()), int(lengths.max())
    width = (high - low) // 10 + 1
    counts = np.bincount((lengths - low) // width)
    return counts, low + width * np.arange(len(counts) + 1)


def _samples(examples: Examples) -> list[Example]:
    """The first example, one from the middle, and the longest, where truncation shows."""
    return [examples[index] for index in sorted({0, len(examples) // 2, int(examples.lengths.argmax())})]


def _show(example: Example, tokenizer: Any, colour: bool, full: bool) -> str:
    ids, width = example.input_ids.tolist(), 300 if full else 80
    runs, end, before = [], 0, ""
    for supervised, run in groupby(example.labels != IGNORED):
        # A run decoded alone would lose its leading space under SentencePiece.
        end += len(list(run))
        decoded = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
        text, before = decoded[len(before) :], decoded
        if len(text) > width:
            text = f"{text[: width // 2]} … {text[-width // 2 :]}"
        opening, closing = (GREEN, RESET) if colour else ("⟦", "⟧")
        runs.append(opening + _one_line(text) + closing if supervised else _one_line(text))
        if len(runs) == (12 if full else 4):
            break
    if end < len(ids):
        runs.append(" …")
    return "".join(runs)
