"""The data's part of the preflight."""

import logging
import re
from itertools import groupby
from typing import Any

import numpy as np

from ..data.build import Summary
from ..data.examples import IGNORED, Example, Examples
from ..data.prepare import Prepared

logger = logging.getLogger(__name__)

_BARS = " ▁▂▃▄▅▆▇█"
_EVENTS = {
    "bad": "dropped as bad",
    "nothing_to_learn": "dropped with nothing to learn after truncation",
    "truncated": "truncated",
    "split": "split because the template rewrites history",
    "leading_answers": "leading assistant turns skipped",
}


def describe_data(prepared: Prepared, tokenizer: Any, *, full: bool, colour: bool) -> str:
    train, summary = prepared.train, prepared.summary
    tokens, supervised = int(train.lengths.sum()), int(train.supervised.sum())
    plain = prepared.plain_text
    stops = ", ".join(tokenizer.convert_ids_to_tokens(prepared.stop_token_ids))
    lines = [
        (
            "Template",
            "none, as the rows are plain text" if plain else f"{prepared.template_name}; answers end with {stops}",
        ),
        ("Rows", _rows(summary)),
        (
            "Training",
            f"{len(train):,} examples, {tokens:,} tokens, {supervised:,} supervised ({supervised / tokens:.1%})",
        ),
    ]
    if prepared.eval is not None:
        origin = f"; rows: {_rows(prepared.eval_summary)}" if prepared.eval_summary else ", held out of the rows above"
        lines.append(("Evaluation", f"{len(prepared.eval):,} examples{origin}"))
    if literals := summary.literals + (prepared.eval_summary or Summary()).literals:
        found = ", ".join(f"{token} x {count:,}" for token, count in literals.most_common())
        lines.append(("Literals", f"{literals.total():,} control tokens in messages, encoded as text: {found}"))

    counts, edges = _histogram(train.lengths)
    spread = f"{train.lengths.min():,} to {train.lengths.max():,} tokens, median {np.median(train.lengths):,.0f}"
    spark = "".join(_BARS[int(np.ceil(8 * count / counts.max()))] for count in counts)
    lines.append(("Lengths", f"{spread}, limit {prepared.max_length:,}" + ("" if full else f"  {spark}")))
    if full:
        for count, low, high in zip(counts, edges, edges[1:], strict=False):
            lines.append(
                ("", f"{low:>6,} - {high - 1:<6,} {'█' * int(np.ceil(30 * count / counts.max())):<30} {count:,}")
            )
    lines.append(("Labels", "supervised text is " + ("green" if colour else "between ⟦ and ⟧")))
    for example in _samples(train) if full else [train[0]]:
        lines.append((f"  row {example.row}", _show(example, tokenizer, colour, full)))
    return "\n".join(f"{label:<11} {text}" for label, text in lines)


def _rows(summary: Summary) -> str:
    counts = summary.counts
    events = [f"{counts[name]:,} {text}" for name, text in _EVENTS.items() if counts[name] or name == "truncated"]
    dropped = [] if counts["bad"] or counts["nothing_to_learn"] else ["0 dropped"]
    return ", ".join([f"{counts['rows']:,} read", *dropped, *events])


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
        text = re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda control: repr(control[0])[1:-1], text)
        runs.append(text if not supervised else f"\x1b[32m{text}\x1b[0m" if colour else f"⟦{text}⟧")
        if len(runs) == (12 if full else 4):
            break
    return "".join(runs) + " …" * (end < len(ids))
