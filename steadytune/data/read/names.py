"""The names that a row's fields go by, and --columns, which gives any field one of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ...errors import UserError
from .fields import Fields, is_filled
from .records import quoted

CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("instruction", "prompt", "question")
INPUTS = ("input", "context")
ANSWERS = ("output", "completion", "response", "answer")
SYSTEMS = ("system", "system_prompt", "systeminstruction", "system_instruction")
TOOLS = ("tools", "functions")
REASONINGS = ("reasoning", "reasoning_content", "thinking")
ROLES = ("role", "from")
CONTENTS = ("content", "value", "text")

_ROW_SYNONYMS = (
    *(CHATS, PROMPTS, INPUTS, ANSWERS, SYSTEMS, TOOLS, REASONINGS),
    *(("text",), ("history",), ("chosen",), ("label",), ("input_ids",), ("labels",)),
)
_TURN_SYNONYMS = {"role": ROLES, "content": CONTENTS, "loss": ("loss",)}
ROW_FIELDS = {name for names in _ROW_SYNONYMS for name in names} | {"contents", "instances", "query"}
# A field that the user names settles the row's shape. These are the fields of the shapes that it would lose to.
_RIVALS = {
    CHATS: ("input_ids",),
    PROMPTS: ("input_ids", *CHATS),
    ANSWERS: ("input_ids", *CHATS),
    ("chosen",): ("input_ids", "instances", *ANSWERS),
    ("input_ids",): ("instances", "chosen", *CHATS, *ANSWERS),
    ("text",): ("input_ids", "chosen", "instances", *CHATS, *PROMPTS, *ANSWERS, *ROLES),
}
_UNUSED = "unused"


@dataclass(frozen=True)
class Renames:
    pairs: tuple[tuple[str, str], ...] = ()  # Our name, and the row's.
    text_field: str | None = None

    @classmethod
    def parse(cls, columns: Sequence[str], text_field: str | None) -> "Renames":
        pairs = []
        for column in columns:
            ours, _, theirs = (part.strip().lower() for part in column.partition("="))
            if not (theirs and (_synonyms(ours) or ours in _TURN_SYNONYMS or ours == _UNUSED)):
                known = ", ".join([*(names[0] for names in _ROW_SYNONYMS), *_TURN_SYNONYMS, _UNUSED])
                raise UserError(f"--columns {column} is not OURS=YOURS, as in output=solution. Ours are: {known}.")
            pairs.append((ours, theirs))
        return cls(tuple(pairs), text_field.strip().lower() if text_field else None)

    def names_in_row(self, keys: Iterable[str]) -> set[str]:
        """What these keys are called once they are renamed."""
        ours = {theirs: ours for ours, theirs in self.pairs if ours not in _TURN_SYNONYMS}
        if self.text_field:
            ours.setdefault(self.text_field, "text")
        return {ours.get(name, name) for name in _folded(keys)}

    def apply_to_row(self, fields: Fields, keys: Iterable[str], notes: "RowNotes") -> None:
        """`keys` include those of null fields, so that a null "solution" does not let an "answer" stand in for it."""
        if not (self.pairs or self.text_field):
            return
        present = _folded(keys)
        pairs = [(ours, theirs) for ours, theirs in self.pairs if ours not in _TURN_SYNONYMS and theirs in present]
        if self.text_field and self.text_field in present and not _has_a_shape_for_trl(fields):
            pairs.append(("text", self.text_field))
        displaced = [name for ours, _ in pairs for name in (*_synonyms(ours), *_RIVALS.get(_synonyms(ours), ()))]
        _rename(fields, pairs, displaced, notes, notes.unused)

    def apply_to_turn(self, fields: Fields, notes: "RowNotes") -> None:
        pairs = [
            (ours, theirs) for ours, theirs in self.pairs if ours in (*_TURN_SYNONYMS, _UNUSED) and theirs in fields
        ]
        displaced = [name for ours, _ in pairs for name in _TURN_SYNONYMS.get(ours, ())]
        _rename(fields, pairs, displaced, notes, notes.unused_in_turns)


class RowNotes:
    """What reading one row brought to light."""

    def __init__(self) -> None:
        self.unused: set[str] = set()
        self.unused_in_turns: set[str] = set()
        self.renamed: set[str] = set()
        self.events: list[str] = []


def advice(keys: Iterable[str]) -> str:
    """For a row or a header that fits no shape."""
    names = sorted(keys)
    found = ", ".join(map(quoted, names[:12]))
    if len(names) > 12:
        found += f" and {len(names) - 12:,} more"
    return (
        f"the fields are {found}. Say which is which, as with --columns instruction=FIELD output=FIELD, "
        "--columns messages=FIELD or --columns text=FIELD"
    )


def _synonyms(name: str) -> tuple[str, ...]:
    return next((names for names in _ROW_SYNONYMS if name in names), ())


def _folded(keys: Iterable[str]) -> set[str]:
    return {key.strip().lower() for key in keys}


def _has_a_shape_for_trl(fields: Fields) -> bool:
    """TRL's --dataset_text_field does not apply to these rows."""
    return {"prompt", "completion"} <= fields.keys() or any(is_filled(fields.get(key)) for key in (*CHATS, "input_ids"))


def _rename(
    fields: Fields, pairs: list[tuple[str, str]], displaced: list[str], notes: RowNotes, unused: set[str]
) -> None:
    values = {theirs: fields.pop(theirs) for _, theirs in pairs if theirs in fields}
    unused.update(name for name in displaced if is_filled(fields.pop(name, None)))
    for ours, theirs in pairs:
        notes.renamed.add(theirs)
        if theirs not in values:
            continue
        if ours == _UNUSED:
            unused.add(theirs)
        else:
            fields[ours] = values[theirs]
