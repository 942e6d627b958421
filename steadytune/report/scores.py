"""What `steadytune eval` prints: the figures of one model, and a table of several."""

from collections.abc import Mapping, Sequence
from typing import Any

Figures = Mapping[str, Any]  # As --json has them.


def describe_scores(figures: Figures) -> str:
    """Return a line for each of a model's figures."""
    lines = {}
    if figures["tokens"]:
        lines["Loss"] = f"{figures['loss']:.6f}"
        lines["Perplexity"] = f"{figures['perplexity']:.4f}"
        lines["Accuracy"] = f"{figures['accuracy']:.4%} of {figures['tokens']:,} supervised tokens"
    if figures.get("answers"):
        lines["Exact"] = "{exact:,} of {answers:,} predictions match their answer".format_map(figures)
    if "calls" in figures:
        lines["Calls"] = "{right_calls:,} of {calls:,} have the right name and arguments".format_map(figures)
    if "score" in figures:
        lines["Score"] = f"{figures['score']:.4f} on average"
    if figures.get("unanswered"):
        lines["Not scored"] = f"{figures['unanswered']:,} that have no answer to compare with"
    if generated := figures.get("answers", 0) + figures.get("unanswered", 0):
        limit = figures["max_new_tokens"]
        lines["Stopped"] = f"{figures['stopped']:,} of {generated:,} by themselves, within {limit:,} tokens"
    return "\n".join(f"{label:<11} {text}" for label, text in lines.items())


def score_table(models: Sequence[Figures]) -> str:
    """Return a table with a row for each model, and a column for each figure that any of them has."""
    rows = list(map(_cells, models))
    columns = list(dict.fromkeys(name for row in rows for name in row))
    table = [columns, *([row.get(name, "") for name in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def _cells(figures: Figures) -> dict[str, str]:
    cells = {"Model": figures["model"]}
    if figures["tokens"]:
        cells |= {"Loss": f"{figures['loss']:.4f}", "Accuracy": f"{figures['accuracy']:.1%}"}
    if figures.get("answers"):
        cells["Exact"] = "{exact:,} of {answers:,}".format_map(figures)
    if "calls" in figures:
        cells["Right calls"] = "{right_calls:,} of {calls:,}".format_map(figures)
    if "score" in figures:
        cells["Score"] = f"{figures['score']:.4f}"
    if generated := figures.get("answers", 0) + figures.get("unanswered", 0):
        cells["Stopped"] = f"{figures['stopped']:,} of {generated:,}"
    return cells
