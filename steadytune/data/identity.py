"""What makes two runs' data the same data, and what to say where it is not."""

from collections.abc import Mapping
from typing import Any

from .prepare import Prepared

# The events of a `Summary` that steadytune's first release labelled in another way. Its checkpoints record no flags.
_CORRECTIONS = {
    "marked_out": 'answers marked "loss", "loss_weight", "loss_mask" or "train" carry no loss',
    "empty_answers": "empty answers carry no loss",
    "rejected": 'rows rejected by their "label" are dropped',
    "chosen": '"chosen" is the last answer',
    "reasoning_field": 'a "reasoning" field belongs to the answer',
    "messages_in_cells": "a list of messages in a table's cell is read as messages",
    "tokens": '"input_ids" are trained on as they are',
    "bad": "bad rows, which now include those with images or a single message, are dropped",
}
_NOT_FROM_A_FIELD = ("empty_answers", "messages_in_cells")  # So --columns cannot bring the old labels back.
_OTHER_CAUSES = "the template, the tokenizer and the max length count too"


def data_identity(data: Prepared) -> dict[str, Any]:
    """Only the fingerprint decides. The rest explains a difference."""
    counts = data.summary.counts
    return {
        "examples": len(data.train),
        "tokens": int(data.train.lengths.sum()),
        "fingerprint": data.train.fingerprint,
        "day": data.day,
        "flags": data.flags,
        "corrections": {event: counts[event] for event in _CORRECTIONS if counts[event]},
    }


def data_differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    if saved["fingerprint"] == current["fingerprint"]:
        return []
    before, now = (f"{each['examples']:,} examples of {each['tokens']:,} tokens" for each in (saved, current))
    detail = f"it had {before}, and now has {now}" if before != now else "in its tokens, labels or order"
    return [f"the data differs ({detail}; {_cause(saved, current)})"]


def _cause(saved: Mapping[str, Any], current: Mapping[str, Any]) -> str:
    if "flags" not in saved:
        return _cause_since_first_release(current.get("corrections", {}))
    now = current.get("flags", {})
    changed = [
        f"--{name} was {value}, and is now {now[name]}"
        for name, value in saved.get("flags", {}).items()
        if now.get(name, value) != value
    ]
    return "; ".join(changed) or _OTHER_CAUSES


def _cause_since_first_release(corrections: Mapping[str, int]) -> str:
    if not corrections:
        return (
            f"{_OTHER_CAUSES}. An earlier release of steadytune began the run, and did not read a data folder's linked "
            "subfolders, .zst files or saved datasets; to leave those out, name the other files in --data_path"
        )
    found = "; ".join(f"{_CORRECTIONS[event]}, in {count:,}" for event, count in corrections.items())
    way_on = "To finish on the old labels, use that release"
    if corrections.keys().isdisjoint(_NOT_FROM_A_FIELD):
        way_on += ", or pass over each such field as it did, with --columns unused=FIELD"
    return (
        f"{_OTHER_CAUSES}. An earlier release of steadytune began the run, and labels have been corrected since: "
        f"{found}. {way_on}"
    )
