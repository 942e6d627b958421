"""What makes two runs' data the same data, and what to say where it is not."""

from ..identity import DataIdentity
from .prepare import Prepared

_OTHER_CAUSES = "the template, the tokenizer and the max length count too"
# For a checkpoint that records no flags.
_SINCE_FIRST_RELEASE = (
    'The first release of steadytune began the run. It ignored fields such as "loss", "label", "chosen" and '
    '"reasoning", trained on empty answers, and read fewer kinds of files. To finish on the old labels, use that '
    "release, or ignore each such field as it did, with --columns unused=FIELD"
)


def data_identity(data: Prepared) -> DataIdentity:
    return DataIdentity(
        examples=len(data.train),
        tokens=int(data.train.lengths.sum()),
        fingerprint=data.train.fingerprint,
        day=data.day,
        rules=2,
        flags=data.flags,
        thinking=[list(setting) for setting in data.thinking],
    )


def data_differences(saved: DataIdentity, current: DataIdentity) -> list[str]:
    if saved.fingerprint == current.fingerprint:
        return []
    before, now = (f"{each.examples:,} examples of {each.tokens:,} tokens" for each in (saved, current))
    detail = f"it had {before}, and now has {now}" if before != now else "in its tokens, labels or order"
    return [f"the data differs ({detail}; {_cause(saved, current)})"]


def _cause(saved: DataIdentity, current: DataIdentity) -> str:
    if saved.flags is None:
        return f"{_OTHER_CAUSES}. {_SINCE_FIRST_RELEASE}"
    now = current.flags or {}
    changed = [
        f"--{name} was {value}, and is now {now[name]}"
        for name, value in saved.flags.items()
        if now.get(name, value) != value
    ]
    return "; ".join(changed) or _OTHER_CAUSES
