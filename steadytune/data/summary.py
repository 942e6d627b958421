"""What happened to the rows on their way to tokens. It is cached with them."""

from collections import Counter
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, field

from .read.names import RowNotes
from .read.records import BadRow, UnclearRow

_SHOWN_ROWS = 20
_MOST_KEYS = 100  # Rows may each have fields, system prompts and template arguments of their own.


@dataclass
class Summary:
    counts: Counter[str] = field(default_factory=Counter)  # Events, by name.
    literals: Counter[str] = field(default_factory=Counter)  # Control tokens that stand in messages as text.
    unused: Counter[str] = field(default_factory=Counter)  # For each field that was not used, the rows that have it.
    passed_on: Counter[str] = field(default_factory=Counter)  # The same for each other field that the template reads.
    renamed: Counter[str] = field(default_factory=Counter)  # The same for each field that --columns names.
    rows_by_source: Counter[str] = field(default_factory=Counter)
    system_prompts: Counter[str] = field(default_factory=Counter)  # Conversations by system prompt, "" for none.
    template_kwargs: Counter[str] = field(default_factory=Counter)  # Answers by their template's arguments, as JSON.
    # The first bad rows: the source's number, as a cached file may have moved, and "place: cause".
    problems: list[tuple[int, str]] = field(default_factory=list)
    unclear: dict[str, tuple[int, str]] = field(default_factory=dict)  # For each cause, its first source and place.

    @property
    def chats(self) -> int:
        """Return the number of conversations that came as lists of turns."""
        return self.counts["chat"] + self.counts["sharegpt"]

    @property
    def templated(self) -> bool:
        """Return whether any row follows the chat template, unlike plain text and token ids."""
        return self.chats + self.counts["instruction"] + self.counts["rendered"] > 0

    @property
    def lost_tokens(self) -> str:
        """Describe how many tokens truncation lost, as in "120 tokens (3.5%)"."""
        lost, kept = self.counts["tokens_lost"], self.counts["tokens_kept"]
        about = "about " if self.counts["estimated"] else ""  # Text far past the max length is not tokenized.
        return f"{about}{lost:,} tokens ({lost / max(lost + kept, 1):.1%})"

    def note_row(self, notes: RowNotes) -> None:
        """Count one row's events, and its renamed, passed-on and unused fields."""
        self.counts.update(notes.events)
        self.renamed.update(notes.renamed)
        passed_on = [*sorted(notes.passed_on), *(f"{name} (in tools or calls)" for name in sorted(notes.in_functions))]
        add_counts(self.passed_on, ((name[:60], 1) for name in passed_on))
        unused = [*sorted(notes.unused), *(f"{name} (in turns)" for name in sorted(notes.unused_in_turns))]
        add_counts(self.unused, ((name[:60] or "(no name)", 1) for name in unused))

    def note_bad_row(self, source: int, place: str, error: BadRow) -> None:
        self.counts["bad"] += 1
        cause = str(error).encode(errors="backslashreplace").decode()
        if isinstance(error, UnclearRow):
            self.counts["unclear"] += 1
            self.unclear.setdefault(cause, (source, place))
        elif len(self.problems) < _SHOWN_ROWS:
            self.problems.append((source, f"{place}: {cause}"))

    def joined(self, other: "Summary | None") -> "Summary":
        """Return a new summary that adds up this one and `other`."""
        both = deepcopy(self)
        both.add(other or Summary())
        return both

    def add(self, later: "Summary") -> None:
        self.counts.update(later.counts)
        self.literals.update(later.literals)
        self.renamed.update(later.renamed)
        self.rows_by_source.update(later.rows_by_source)
        add_counts(self.unused, later.unused.items())
        add_counts(self.passed_on, later.passed_on.items())
        add_counts(self.system_prompts, later.system_prompts.items())
        add_counts(self.template_kwargs, later.template_kwargs.items())
        self.problems = (self.problems + later.problems)[:_SHOWN_ROWS]
        for cause, place in later.unclear.items():
            if len(self.unclear) < _SHOWN_ROWS:
                self.unclear.setdefault(cause, place)


def add_counts(counter: Counter[str], counts: Iterable[tuple[str, int]]) -> None:
    """Add `counts` to a counter that stops taking new keys once it has many."""
    for key, count in counts:
        if key in counter or len(counter) < _MOST_KEYS:
            counter[key] += count
