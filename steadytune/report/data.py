"""The data's part of the preflight."""

from itertools import groupby
from typing import Any

import numpy as np

from ..data.examples import IGNORED, Example, Examples
from ..data.prepare import Prepared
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
    "split": "split because the template rewrites history",
    "in_pieces": "cut into pieces",
    "leading_answers": "leading assistant turns skipped",
}
_SHOWN_FIELDS = 12
Line = tuple[str, str]


def describe_data(prepared: Prepared, tokenizer: Any, *, full: bool, colour: bool) -> str:
    train = prepared.train
    tokens, supervised = int(train.lengths.sum()), int(train.supervised.sum())
    both = Summary()
    both.add(prepared.summary)
    both.add(prepared.eval_summary or Summary())
    share = f"{supervised / tokens:.1%}"
    lines = [
        ("Template", _template(prepared, tokenizer)),
        ("Rows", _rows(prepared.summary)),
        *_left_out(prepared.summary),
        *_unused(both),
        ("Training", f"{len(train):,} examples, {tokens:,} tokens, {supervised:,} supervised ({share})"),
        *_sources(prepared),
        *_evaluation(prepared),
        *_literals(both),
        *_lengths(prepared, full),
        ("Labels", "supervised text is " + ("green" if colour else "between ⟦ and ⟧")),
    ]
    lines = [(label, _one_line(text)) for label, text in lines]
    for example in _samples(train) if full else [train[0]]:
        lines.append((f"  row {example.row}", _show(example, tokenizer, colour, full)))
    return "\n".join(f"{label:<11} {text}" for label, text in lines)


def _one_line(text: str) -> str:
    return printable(text.replace("\n", r"\n").replace("\t", r"\t").replace("\r", r"\r"))


def _template(prepared: Prepared, tokenizer: Any) -> str:
    if not prepared.summary.templated:
        return f"none, as the rows are {'tokenized already' if prepared.summary.counts['tokens'] else 'plain text'}"
    stops = ", ".join(tokenizer.convert_ids_to_tokens(prepared.stop_token_ids))
    return f"{prepared.template_name}; answers end with {stops}"


def _rows(summary: Summary) -> str:
    counts = summary.counts
    dropped = [f"{counts[name]:,} {text}" for name, text in _DROPPED.items() if counts[name]]
    changed = [f"{counts[name]:,} {text}" for name, text in _CHANGED.items() if counts[name]]
    return ", ".join(
        [f"{counts['rows']:,} read", *(dropped or ["0 dropped"]), f"{counts['truncated']:,} truncated", *changed]
    )


def _left_out(summary: Summary) -> list[Line]:
    counts = summary.counts
    answers = {
        "masked as marked": counts["marked_out"] + counts["weighted_out"],
        "masked as empty": counts["empty_answers"],
        "with reasoning or another part that the template leaves out": counts["answers_cut"],
    }
    lines = []
    if any(answers.values()):
        lines.append(("Answers", ", ".join(f"{count:,} {text}" for text, count in answers.items() if count)))
    if counts["tokens_lost"]:
        lines.append(("Lost", f"{summary.lost_tokens} to truncation"))
    return lines


def _unused(summary: Summary) -> list[Line]:
    fields = [f"{name} x {count:,}" for name, count in summary.unused.most_common(_SHOWN_FIELDS)]
    if len(summary.unused) > _SHOWN_FIELDS:
        fields.append("and others")
    return [("Unused", "fields: " + ", ".join(fields))] if fields else []


def _sources(prepared: Prepared) -> list[Line]:
    if len(prepared.shares) == 1 and prepared.shares[0].weight == 1:
        return []
    examples, supervised = len(prepared.train), int(prepared.train.supervised.sum())
    return [
        (
            "  source",
            f"{share.name}, weight {share.weight:g}: {share.examples:,} examples ({share.examples / examples:.1%}), "
            f"{share.supervised / supervised:.1%} of the supervised tokens",
        )
        for share in prepared.shares
    ]


def _evaluation(prepared: Prepared) -> list[Line]:
    if prepared.eval is None:
        return []
    origin = f"; rows: {_rows(prepared.eval_summary)}" if prepared.eval_summary else ", held out of the rows above"
    return [("Evaluation", f"{len(prepared.eval):,} examples{origin}")]


def _literals(summary: Summary) -> list[Line]:
    if not summary.literals:
        return []
    found = ", ".join(f"{token} x {count:,}" for token, count in summary.literals.most_common())
    return [("Literals", f"{summary.literals.total():,} control tokens in messages, encoded as text: {found}")]


def _lengths(prepared: Prepared, full: bool) -> list[Line]:
    lengths = prepared.train.lengths
    counts, edges = _histogram(lengths)
    spread = f"{lengths.min():,} to {lengths.max():,} tokens, median {np.median(lengths):,.0f}"
    summary = f"{spread}, limit {prepared.max_length:,}"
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
