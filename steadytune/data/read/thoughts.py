"""Tells the reasoning that an answer begins with from text that only mentions the reasoning tags."""

import re
import unicodedata
from typing import NamedTuple

REASONING_TAGS = ("<think>", "</think>")
_OPENING, _CLOSING = REASONING_TAGS
_FENCES = ("(?m:^ *|(?<=think>))```", "(?m:^ *|(?<=think>))~~~", '"""')  # Markdown's begin a line or a thought.
# Inline code and quotations, each on one line. An apostrophe opens none, and nor do the inches in 5".
_QUOTED = re.compile(r"""`[^`\n]+`|(?<!\d)"[^"\n]*"|“[^“”\n]*”|(?<!\w)[bfr]?'[^'\n]*'(?!\w)""")
_SENTENCE_END = re.compile(r"(?:[.!。！？]|(?<![*+])\?) *\Z")  # *? and +? belong to a regular expression.
_RESULT_END = re.compile(r"[\d}$] *\Z")  # A calculation needs no full stop.
_LINE_END = re.compile(r"[ \t\r]*(?:\n|\Z)")


class InlineThought(NamedTuple):
    thought: str
    rest: str
    closed_at: int  # Where the closing tag stands in the content.


def split_thought(content: str, opening: str = _OPENING, closing: str = _CLOSING) -> InlineThought | None:
    """Split the reasoning from the start of an answer, or return None if it has none.

    A closing tag counts where a model would write it: between two texts, and not in code, in quotes or in a sentence.
    The opening tag may be missing, as in data whose prompts had it.

        Two and two.</think>Four.       reasoning
        Use split("</think>")[-1].      text
        Put </think> last.              text
    """
    end = _end_of_thought(content, opening, closing) if closing in content else None
    if end is None:
        return None
    thought = content[:end].lstrip().removeprefix(opening)
    return InlineThought(thought.strip(), content[end + len(closing) :].lstrip(), end)


def _end_of_thought(content: str, opening: str, closing: str) -> int | None:
    """Return the index of the closing tag that ends the leading reasoning, or None if each such tag is only text."""
    opened, first = content.lstrip().startswith(opening), content.index(closing)
    if opened and content.count(closing) == 1:  # Most thoughts are like this, and need no search for code.
        return first
    prose = _without_code(content)
    unquoted = [tag.start() for tag in re.finditer(re.escape(closing), prose)]
    ends = [start for start in unquoted if _stands_between_texts(content, start, start + len(closing))]
    if opened:  # It must end somewhere, so a less likely place will do.
        return (ends or unquoted or [first])[0]
    return ends[0] if ends and opening not in prose[: ends[0]] else None


def _without_code(text: str) -> str:
    """Return the text with spaces in place of its fenced blocks, inline code and quotations."""

    def as_spaces(match: re.Match[str]) -> str:
        return " " * len(match[0])

    for fence in _FENCES:
        if len(re.findall(fence, text)) % 2 == 0:  # With one left open, there is no telling which of them are pairs.
            text = re.sub(f"{fence}.*?{fence}", as_spaces, text, flags=re.DOTALL)
    return _QUOTED.sub(as_spaces, text)


def _stands_between_texts(text: str, start: int, end: int) -> bool:
    """Return whether the tag at text[start:end] follows a finished text, and is not inside a sentence or formula."""
    before, after = text[start - 1 : start] or "\n", text[end : end + 1]
    ends_line = bool(_LINE_END.match(text, end))
    follows_sentence = bool(_SENTENCE_END.search(text, max(start - 8, 0), start))
    if before in " \t":
        return ends_line and (follows_sentence or bool(_RESULT_END.search(text, max(start - 8, 0), start)))
    if follows_sentence or ends_line:
        return True
    if after.isspace() or unicodedata.category(before) == "Lo":  # Chinese and Japanese put no spaces around a word.
        return False
    return before == "\n" or before.isalnum() or after.isalnum()
