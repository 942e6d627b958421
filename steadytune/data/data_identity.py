"""What makes two runs' data the same data, and what to say where it is not."""

from collections.abc import Mapping

from ..hashing import hash_of_package
from ..identity import DataIdentity
from .prepare import Prepared


def data_identity(data: Prepared) -> DataIdentity:
    return DataIdentity(
        examples=len(data.train),
        tokens=int(data.train.lengths.sum()),
        fingerprint=data.train.fingerprint,
        day=data.day,
        max_length=data.max_length if data.truncates else None,
        flags=data.flags,
        sources=data.source_digests,
        labelled_by=hash_of_package(),
        thinking=[list(setting) for setting in data.thinking],
    )


def data_differences(saved: DataIdentity, current: DataIdentity) -> list[str]:
    """Describe how the examples differ, with the causes that are known. Empty if they are the same."""
    if saved.fingerprint == current.fingerprint:
        return []
    causes = list(changed_flags(saved, current.flags).values())
    if sources_changed(saved, current.sources):
        causes.append("the rows that were read have changed")
    cause = "; ".join(causes) or "the template, the tokenizer and the max length count too"
    return [f"the data differs ({describe_difference(saved, current)}; {cause})"]


def describe_difference(saved: DataIdentity, current: DataIdentity) -> str:
    before, now = (f"{each.examples:,} examples of {each.tokens:,} tokens" for each in (saved, current))
    return f"it had {before}, and now has {now}" if before != now else "in its tokens, labels or order"


def changed_flags(saved: DataIdentity, flags: Mapping[str, str]) -> dict[str, str]:
    """For each of `flags` that the run recorded with another value, a phrase that says so."""
    return {
        name: f"--{name} was {value}, and is now {flags[name]}"
        for name, value in saved.flags.items()
        if flags.get(name, value) != value
    }


def sources_changed(saved: DataIdentity, sources: list[str] | None) -> bool:
    """Whether a file or dataset was edited, added or removed, where the digests of both are known."""
    return bool(saved.sources and sources) and saved.sources != sources
