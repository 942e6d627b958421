"""The names that a row's fields go by, and --columns, which gives any field one of them."""

import shlex
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ...config import Config
from ...errors import UserError
from .fields import Fields, is_filled, value_at_path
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
ARGUMENTS = ("arguments", "parameters", "args", "input")  # Of a call.
PARAMETERS = ("parameters", "input_schema", "inputschema")  # Of a tool.
TEMPLATE_KWARGS = "chat_template_kwargs"
LOSS, NO_LOSS = "loss", "no_loss"

_ROW_SYNONYMS = (
    *(CHATS, PROMPTS, INPUTS, ANSWERS, SYSTEMS, TOOLS, REASONINGS),
    *(("text",), ("history",), ("chosen",), ("rejected",), ("label",), ("input_ids",), ("labels",)),
    *((TEMPLATE_KWARGS,), ("loss_mask",), ("seq_lengths",), ("cu_seqlens",), ("seq_idx",)),
)
# Our names for the fields within turns, calls and tools, each with the names that a field renamed to it displaces.
_INNER_SYNONYMS = {
    "role": ROLES,
    "content": CONTENTS,
    LOSS: ("loss",),
    NO_LOSS: (),
    "arguments": (),
    "parameters": (),
}
ROW_FIELDS = {name for names in _ROW_SYNONYMS for name in names} | {"contents", "instances", "query"}
# A field that the user names decides the row's shape. These are the fields of the shapes that it would lose to.
_DISPLACED_BY = {
    CHATS: ("input_ids",),
    PROMPTS: ("input_ids", "query", *CHATS),
    INPUTS: ("query",),
    ANSWERS: ("input_ids", *CHATS),
    ("chosen",): ("input_ids", "instances", *ANSWERS),
    ("input_ids",): ("instances", "chosen", *CHATS, *ANSWERS),
    ("text",): ("input_ids", "chosen", "instances", *CHATS, *PROMPTS, *ANSWERS, *ROLES),
}
_UNUSED = "unused"
_KEEP = "keep"  # A field whose 0 or false drops the row, as LLaMA-Factory's "kto_tag" does.


@dataclass(frozen=True)
class ReadOptions:
    """The flags that decide how rows are read."""

    pairs: tuple[tuple[str, str], ...] = ()  # Our name, and the row's, which may be a path such as "info.answer".
    text_field: str | None = None
    csv_quotes: str | None = None
    trains_prompts: bool = False  # --train_on all
    preferences: bool = False  # --objective dpo
    keeps_unanswered: bool = False  # Whether a prompt with no answer is a good row, as it is for generating one.

    @classmethod
    def from_config(cls, config: Config) -> "ReadOptions":
        pairs = []
        for column in config.columns:
            ours, _, theirs = (part.strip().lower() for part in column.partition("="))
            if not (theirs and (_synonyms(ours) or ours in _INNER_SYNONYMS or ours in (_KEEP, _UNUSED))):
                our_names = ", ".join([*(names[0] for names in _ROW_SYNONYMS), *_INNER_SYNONYMS, _KEEP, _UNUSED])
                raise UserError(f"--columns {column} is not OURS=YOURS, as in output=solution. Ours are: {our_names}.")
            pairs.append((ours, theirs))
        text_field = (config.dataset_text_field or "").strip().lower() or None
        return cls(tuple(pairs), text_field, config.csv_quotes, config.train_on == "all", config.objective == "dpo")

    def names_in_row(self, keys: Iterable[str]) -> set[str]:
        """Return the lower-case names that a row's keys have once --columns is applied."""
        pairs = [(ours, theirs) for ours, theirs in self.pairs if ours not in _INNER_SYNONYMS]
        if self.text_field:
            pairs.append(("text", self.text_field))
        names = set()
        for key in _lower_case_keys(keys):
            names |= {ours for ours, theirs in pairs if key in (theirs, _path_root(theirs))} or {key}
        return names

    def apply_to_row(self, fields: Fields, keys: Iterable[str], notes: "RowNotes") -> None:
        """Rename a row's `fields` in place as --columns says, and drop those that the renamed ones displace.

        `keys` include those of null fields, so that a null "solution" does not let an "answer" stand in for it.
        """
        if not (self.pairs or self.text_field):
            return
        pairs = [(ours, theirs) for ours, theirs in self.pairs if ours not in _INNER_SYNONYMS]
        if self.text_field and not _trl_ignores_text_field(fields):
            pairs.append(("text", self.text_field))
        present = _lower_case_keys(keys) | _lift_nested(fields, pairs)
        notes.absent = [theirs for ours, theirs in pairs if theirs not in present and ours != _UNUSED]
        notes.renamed.update(theirs for _, theirs in pairs if theirs in present)
        pairs = [(ours, theirs) for ours, theirs in pairs if present & {theirs, _path_root(theirs)}]
        displaced = [name for ours, _ in pairs for name in (*_synonyms(ours), *_DISPLACED_BY.get(_synonyms(ours), ()))]
        _rename(fields, pairs, displaced, notes.unused)

    def apply_to_turn(self, fields: Fields, notes: "RowNotes") -> None:
        """Rename a turn's `fields` in place as --columns says."""
        pairs = [(ours, theirs) for ours, theirs in self.pairs if ours in ("role", "content", LOSS, NO_LOSS, _UNUSED)]
        _lift_nested(fields, pairs)
        pairs = [(ours, theirs) for ours, theirs in pairs if theirs in fields]
        notes.renamed.update(theirs for _, theirs in pairs)
        displaced = [name for ours, _ in pairs for name in _INNER_SYNONYMS.get(ours, ())]
        _rename(fields, pairs, displaced, notes.unused_in_turns)

    def apply_to_function(self, fields: Fields, own_name: str, known: Collection[str], notes: "RowNotes") -> None:
        """Rename a tool call's or a tool's `fields` in place. `own_name` is "arguments" or "parameters".

        Its `known` fields are never left out: --columns unused=name means a row's or a turn's.
        """
        pairs = [(ours, theirs) for ours, theirs in self.pairs if ours in (own_name, _UNUSED) and theirs in fields]
        pairs = [(ours, theirs) for ours, theirs in pairs if ours == own_name or theirs not in known]
        notes.renamed.update(theirs for _, theirs in pairs)
        _rename(fields, pairs, [], notes.unused_in_turns)

    def names_loss_marks(self) -> bool:
        """Return whether --columns says which field marks the answers to learn."""
        return any(ours in (LOSS, NO_LOSS) for ours, _ in self.pairs)


class RowNotes:
    """What reading one row found out about its fields, for the report."""

    def __init__(self) -> None:
        self.unused: set[str] = set()
        self.unused_in_turns: set[str] = set()
        self.renamed: set[str] = set()
        self.absent: list[str] = []  # Fields that --columns names, and that the row lacks.
        self.events: list[str] = []
        self.possible_marks: set[str] = set()  # Yes-or-no fields of unknown name that may mark answers.
        self.in_functions: set[str] = set()  # The unknown fields of tools and calls, which every template is given.
        self.passed_on: set[str] = set()  # Fields that the template reads.

    def note_passed_on(self, name: str, in_turns: bool) -> None:
        """Record that the template reads this field, so that it no longer counts as unused."""
        (self.unused_in_turns if in_turns else self.unused).discard(name)
        self.passed_on.add(f"{name} (in turns)" if in_turns else name)


def columns_flag(ours: str, theirs: str) -> str:
    """Return the --columns flag that renames a field, quoted for a shell."""
    return "--columns " + shlex.quote(f"{ours}={quoted(theirs, 200)[1:-1]}")


def columns_advice(keys: Iterable[str]) -> str:
    """Return the end of an error message, which lists these field names and suggests --columns."""
    names = sorted(keys)
    listed = ", ".join(map(quoted, names[:12]))
    if len(names) > 12:
        listed += f" and {len(names) - 12:,} more"
    return (
        f"the fields are {listed}. Say which is which, as with --columns instruction=FIELD output=FIELD, "
        "--columns messages=FIELD or --columns text=FIELD"
    )


def _synonyms(name: str) -> tuple[str, ...]:
    return next((names for names in _ROW_SYNONYMS if name in names), ())


def _lower_case_keys(keys: Iterable[str]) -> set[str]:
    return {key.strip().lower() for key in keys}


def _trl_ignores_text_field(fields: Fields) -> bool:
    """Return whether TRL would ignore --dataset_text_field: for a chat, tokens, or a prompt and completion."""
    return {"prompt", "completion"} <= fields.keys() or any(is_filled(fields.get(key)) for key in (*CHATS, "input_ids"))


def _path_root(path: str) -> str:
    """Return the first key of a dotted path: "info" for "info.answer"."""
    return path.partition(".")[0]


def _lift_nested(fields: Fields, pairs: list[tuple[str, str]]) -> set[str]:
    """Add a field for each path such as "info.answer" that leads to a value, and return those paths."""
    paths = {theirs for _, theirs in pairs if "." in theirs and theirs not in fields}
    values = {path: value for path in paths if (value := value_at_path(fields, path.split("."))) is not None}
    for root in set(map(_path_root, values)) - ROW_FIELDS - {theirs for _, theirs in pairs}:
        del fields[root]  # It is used, at least in part.
    fields.update(values)
    return set(values)


def _rename(fields: Fields, pairs: list[tuple[str, str]], displaced: list[str], unused: set[str]) -> None:
    """Rename `fields` in place by `pairs`, and remove the `displaced` ones. Add what is dropped to `unused`."""
    values = {theirs: fields.pop(theirs) for _, theirs in pairs if theirs in fields}
    unused.update(name for name in displaced if is_filled(fields.pop(name, None)))
    for ours, theirs in pairs:
        if theirs not in values:
            continue
        if ours == _UNUSED:
            unused.add(theirs)
        else:
            fields["kto_tag" if ours == _KEEP else ours] = values[theirs]
