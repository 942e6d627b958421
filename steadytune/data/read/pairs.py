"""Reads a preference row as a pair of conversations, for --objective dpo."""

from typing import Any, NamedTuple

from .fields import Fields, is_filled
from .names import ANSWERS, ReadOptions, RowNotes
from .records import BadRow
from .shapes import CANDIDATE_IDS, Conversation, common_turns, read_contents, row_fields
from .turns import is_answer

EQUAL_ANSWERS = "the chosen and the rejected answer are the same, so the row shows no preference"


class Pair(NamedTuple):
    """Two conversations that begin with the same prompt. The answers within that prompt carry no loss."""

    chosen: Conversation
    rejected: Conversation


def parse_pair(row: Any, options: ReadOptions, notes: RowNotes) -> list[Pair] | None:
    """Return a row's pair: None for a blank row, and [] for one that is marked to be dropped.

    The row is read twice, with each answer in the place of "chosen", so a pair may have any shape that a row may.
    """
    fields = row_fields(row, options, notes)
    if fields is None:
        return None
    rejected = fields.pop("rejected", None)
    if not is_filled(rejected) or isinstance(rejected, bool):
        raise BadRow('"rejected" is missing or empty, and --objective dpo needs it; --columns rejected=FIELD names it')
    other_answers = [name for name in ANSWERS if is_filled(fields.get(name))]
    if "chosen" in fields and other_answers:
        if str(fields["chosen"]) in CANDIDATE_IDS:
            raise BadRow(f'"chosen" seems to point into "{other_answers[0]}", and must hold the answer itself')
        notes.unused.update(other_answers)
    with_rejected = fields | {"chosen": rejected}
    sides = [_read_side(each, row, options, notes) for each in (fields, with_rejected)]
    if not (sides[0] and sides[1]):
        return []
    pair = Pair(sides[0], sides[1])
    _mask_common_prompt(pair)
    return [pair]


def _read_side(fields: Fields, row: Any, options: ReadOptions, notes: RowNotes) -> Conversation | None:
    """Return the conversation that ends in the row's "chosen", or else in its own answer. None if it is dropped."""
    if is_filled(fields.get("chosen")):
        fields = {name: value for name, value in fields.items() if name not in ANSWERS}
    contents = read_contents(dict(fields), row, options, notes)
    if not contents:
        return None
    conversation = contents[0]
    if len(contents) > 1 or not isinstance(conversation, Conversation):
        raise BadRow("--objective dpo needs a prompt and two answers, as text or as messages")
    conversation.messages = [dict(message) for message in conversation.messages]  # Both sides read the same objects.
    return conversation


def _mask_common_prompt(pair: Pair) -> None:
    """Take the loss off the turns that both conversations begin with. Raise unless they then part at an answer."""
    common = common_turns(pair.chosen.messages, pair.rejected.messages)
    replies = [side.messages[common:] for side in pair]
    if not any(replies):
        raise BadRow(EQUAL_ANSWERS)
    if not all(reply and reply[0]["role"] == "assistant" for reply in replies):
        raise BadRow(
            f"the chosen and the rejected conversation part at turn {common + 1}, which is not an answer in both"
        )
    for side in pair:
        for message in filter(is_answer, side.messages[:common]):
            message["weight"] = 0
