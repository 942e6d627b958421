"""What makes two runs' data the same data."""

from collections.abc import Mapping
from typing import Any

from .prepare import Prepared


def data_identity(data: Prepared) -> dict[str, Any]:
    sizes = {"examples": len(data.train), "tokens": int(data.train.lengths.sum())}
    return sizes | {"fingerprint": data.train.fingerprint, "day": data.day}


def data_differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    if saved["fingerprint"] == current["fingerprint"]:
        return []
    sizes = [f"{each['examples']:,} examples of {each['tokens']:,} tokens" for each in (saved, current)]
    detail = f"it had {sizes[0]}, and now has {sizes[1]}" if sizes[0] != sizes[1] else "in its tokens, labels or order"
    return [f"the data differs ({detail}; the template, the tokenizer and the max length count too)"]
