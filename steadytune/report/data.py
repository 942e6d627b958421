"""The report on the data that a run and a dry run print before training."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np

from ..data.examples import Example, Examples
from ..data.prepare import Prepared, describe_thinking
from ..data.read.tokens import IGNORE_INDEX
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
    "unanswered": "with no answer",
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
    """Return the report on the data: its template, counts, lengths, and examples with their labels marked."""
    train = prepared.train
    lines = [(label, _on_one_line(text)) for label, text in _summary_lines(prepared, tokenizer)]
    lines += _length_lines(prepared, full)
    marks = "green" if colour else "between ⟦ and ⟧"
    lines.append(("Labels", f"supervised text is {marks}; rows count from 0, across all files"))
    # The full report adds an example from the middle, and the longest, where truncation shows.
    shown = {0, len(train) // 2, int(train.lengths.argmax())} if full else {0}
    if train.are_pairs:
        shown.add(int(train.rejected.argmax()))
    for index in sorted(shown):
        example = train[index]
        side = ("chosen: ", "rejected: ")[int(train.rejected[index])] if train.are_pairs else ""
        lines.append((f"  row {example.row}", side + _decode_with_labels_marked(example, tokenizer, colour, full)))
    return "\n".join(f"{label:<11} {text}" for label, text in lines)


def _summary_lines(prepared: Prepared, tokenizer: Any) -> Iterator[Line]:
    """Yield (label, text) for the template, and for what became of the rows and their fields."""
    summary, both = prepared.summary, prepared.summary.joined(prepared.eval_summary)
    if summary.templated:
        stops = ", ".join(tokenizer.convert_ids_to_tokens(prepared.stop_token_ids))
        yield "Template", f"{prepared.template_name}; answers end with {stops}"
    else:
        yield "Template", f"none, as the rows are {'tokenized already' if summary.counts['tokens'] else 'plain text'}"
    if prepared.thinking:
        yield "Thinking", describe_thinking(prepared.thinking)
    yield "Rows", _row_counts(summary)
    if masked := _nonzero_counts(summary, _MASKED):
        yield "Answers", ", ".join(masked)
    if summary.counts["tokens_lost"]:
        yield "Lost", f"{summary.lost_tokens} to truncation"
    for label, kind, counts in (("Passed on", "to the template", both.passed_on), ("Unused", "fields", both.unused)):
        if counts:
            fields = ", ".join(f"{name} x {count:,}" for name, count in counts.most_common(_SHOWN_FIELDS))
            yield label, f"{kind}: {fields}{', and others' if len(counts) > _SHOWN_FIELDS else ''}"
    yield from _example_count_lines(prepared)
    if both.literals:
        tokens = ", ".join(f"{token} x {count:,}" for token, count in both.literals.most_common())
        yield "Literals", f"{both.literals.total():,} control tokens in messages, encoded as text: {tokens}"


def _example_count_lines(prepared: Prepared) -> Iterator[Line]:
    """Yield (label, text) for the training examples, each source's share, and the evaluation examples."""
    train = prepared.train
    tokens, supervised = int(train.lengths.sum()), int(train.supervised.sum())
    size = f"{_count(train)}, {tokens:,} tokens, {supervised:,} supervised ({supervised / tokens:.1%})"
    yield prepared.purpose.capitalize(), size
    if len(prepared.shares) > 1 or prepared.shares[0].weight != 1:
        for share in prepared.shares:
            examples = f"{share.examples:,} examples ({share.examples / len(train):.1%})"
            learned = f"{share.supervised / max(supervised, 1):.1%} of the supervised tokens"
            yield "  source", f"{share.name}, weight {share.weight:g}: {examples}, {learned}"
    if prepared.eval is not None:
        origin = (
            f"; rows: {_row_counts(prepared.eval_summary)}" if prepared.eval_summary else ", held out of the rows above"
        )
        yield "Evaluation", f"{_count(prepared.eval)}{origin}"
        if prepared.eval_summary:
            rows, whole, in_part = count_overlap(train, prepared.eval)
            others = f", and {in_part:,} more in part" if in_part else ""
            yield "Overlap", f"{whole:,} of {rows:,} evaluation rows are also trained on{others}"


def _count(examples: Examples) -> str:
    return f"{examples.item_count:,} {'pairs' if examples.are_pairs else 'examples'}"


def _on_one_line(text: str) -> str:
    """Return `text` on one line, with newlines, tabs and other control characters spelled out."""
    return printable(text.replace("\n", r"\n").replace("\t", r"\t").replace("\r", r"\r"))


def _row_counts(summary: Summary) -> str:
    """Return a phrase with the numbers of rows that were read, dropped, truncated or changed."""
    read, truncated = f"{summary.counts['rows']:,} read", f"{summary.counts['truncated']:,} truncated"
    dropped = _nonzero_counts(summary, _DROPPED) or ["0 dropped"]
    return ", ".join([read, *dropped, truncated, *_nonzero_counts(summary, _CHANGED)])


def _nonzero_counts(summary: Summary, events: dict[str, str]) -> list[str]:
    """Return a phrase such as "3 dropped as bad" for each of `events` that occurred."""
    return [f"{summary.counts[event]:,} {text}" for event, text in events.items() if summary.counts[event]]


def _length_lines(prepared: Prepared, full: bool) -> list[Line]:
    """Return (label, text) for the examples' lengths, with a histogram if `full` and else a sparkline."""
    lengths = prepared.train.lengths
    shortest, longest = int(lengths.min()), int(lengths.max())
    width = (longest - shortest) // 10 + 1
    counts = np.bincount((lengths - shortest) // width)  # [up to 10 bins]
    spread = f"{shortest:,} to {longest:,} tokens, median {np.median(lengths):,.0f}"
    summary = f"{spread}, limit {prepared.max_length:,}" if prepared.truncates else f"{spread}, none cut"
    if not full:
        spark = "".join(_BARS[int(np.ceil(8 * count / counts.max()))] for count in counts)
        return [("Lengths", f"{summary}  {spark}")]
    lines = [("Lengths", summary)]
    for count, low in zip(counts, range(shortest, longest + 1, width), strict=True):
        bar = "█" * int(np.ceil(30 * count / counts.max()))
        lines.append(("", f"{low:>6,} - {low + width - 1:<6,} {bar:<30} {count:,}"))
    return lines


def _decode_with_labels_marked(example: Example, tokenizer: Any, colour: bool, full: bool) -> str:
    """Decode an example to one shortened line, with its supervised text in green or between ⟦ and ⟧."""
    ids, width = example.input_ids.tolist(), 300 if full else 80
    runs, end, before = [], 0, ""
    for supervised, run in groupby(example.labels != IGNORE_INDEX):
        # A run decoded alone would lose its leading space under SentencePiece.
        end += len(list(run))
        decoded = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
        text, before = decoded[len(before) :], decoded
        if len(text) > width:
            text = f"{text[: width // 2]} … {text[-width // 2 :]}"
        opening, closing = (GREEN, RESET) if colour else ("⟦", "⟧")
        runs.append(opening + _on_one_line(text) + closing if supervised else _on_one_line(text))
        if len(runs) == (12 if full else 4):
            break
    if end < len(ids):
        runs.append(" …")
    return "".join(runs)
