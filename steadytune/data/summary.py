"""What happened to the rows on their way to tokens. It is cached with them."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .read.names import RowNotes

_SHOWN_ROWS = 20
_MOST_FIELDS = 100  # Rows may each have keys of their own.


@dataclass
class Summary:
    counts: Counter[str] = field(default_factory=Counter)  # Events, by name.
    literals: Counter[str] = field(default_factory=Counter)  # Control tokens that stand in messages as text.
    unused: Counter[str] = field(default_factory=Counter)  # For each field that was not used, the rows that have it.
    renamed: Counter[str] = field(default_factory=Counter)  # The same for each field that --columns names.
    rows_by_source: Counter[str] = field(default_factory=Counter)
    # The first bad or doubtful rows: the source's number, as a cached file may have moved, and "place: cause".
    problems: list[tuple[int, str]] = field(default_factory=list)
    warnings: list[tuple[int, str]] = field(default_factory=list)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Summary":
        fields: dict[str, Any] = {}
        for name, value in saved.items():
            fields[name] = Counter(value) if isinstance(value, dict) else list(map(tuple, value))
        return cls(**fields)

    @property
    def chats(self) -> int:
        return self.counts["chat"] + self.counts["sharegpt"]

    @property
    def templated(self) -> bool:
        return self.chats + self.counts["instruction"] > 0

    @property
    def lost_share(self) -> float:
        return self.counts["tokens_lost"] / max(self.counts["tokens_lost"] + self.counts["tokens_kept"], 1)

    @property
    def lost_tokens(self) -> str:
        """Text far past the max length is not tokenized, so its tokens are estimated from its characters."""
        about = "about " if self.counts["estimated"] else ""
        return f"{about}{self.counts['tokens_lost']:,} tokens ({self.lost_share:.1%})"

    def note_row(self, notes: RowNotes) -> None:
        for event in notes.events:
            self.counts[event] += 1
        for name in notes.renamed:
            self.renamed[name] += 1
        if notes.unused or notes.unused_in_turns:
            names = [*sorted(notes.unused), *(f"{name} (in turns)" for name in sorted(notes.unused_in_turns))]
            self._note_unused((name[:60] or "(no name)", 1) for name in names)

    def note_bad_row(self, source: int, text: str) -> None:
        self.counts["bad"] += 1
        if len(self.problems) < _SHOWN_ROWS:
            self.problems.append((source, text.encode(errors="backslashreplace").decode()))

    def note_warning(self, source: int, text: str) -> None:
        self.counts["doubtful"] += 1
        if len(self.warnings) < _SHOWN_ROWS:
            self.warnings.append((source, text))

    def add(self, later: "Summary") -> None:
        self.counts.update(later.counts)
        self.literals.update(later.literals)
        self.renamed.update(later.renamed)
        self.rows_by_source.update(later.rows_by_source)
        self._note_unused(later.unused.items())
        self.problems = (self.problems + later.problems)[:_SHOWN_ROWS]
        self.warnings = (self.warnings + later.warnings)[:_SHOWN_ROWS]

    def _note_unused(self, counts: Iterable[tuple[str, int]]) -> None:
        for name, count in counts:
            if name in self.unused or len(self.unused) < _MOST_FIELDS:
                self.unused[name] += count
