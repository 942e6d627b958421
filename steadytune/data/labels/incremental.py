"""Renders a long conversation up to each of its answers, in time and memory that grow in step with its length.

A template takes the whole history for each answer, which is quadratic in the turns. But a new turn changes only the end
of the text. So the template gets the conversation without its middle, and the change is made to the previous text:

    previous         S q1 a1 q2 a2 ... q8 a8 q9 <think>..</think>a9
    short, before    S q1                 a8 q9 <think>..</think>a9
    short, after     S q1                 a8 q9 a9 q10 <think>..</think>a10
    result           S q1 a1 q2 a2 ... q8 a8 q9 a9 q10 <think>..</think>a10

A template is a program, and need not work so. Each result is built on the one before, so a mistake is carried along,
and a run of results is used only if its last equals the template's text for the whole history.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from os.path import commonprefix

from ..read.records import BadRow
from ..read.tools import Message
from .chat_format import Span

FEW_MESSAGES = 16  # Up to here, rendering the whole history costs less than avoiding it.
_RECENT_MESSAGES = 8  # A short conversation serves until it has this many after its gap.
_BLOCK_CHARS = 2048


class IncrementalRenderer:
    def __init__(
        self, messages: list[Message], answers: Sequence[int], render: Callable[[list[Message]], tuple[str, Span]]
    ) -> None:
        """Set up for one conversation, in which `answers` index `messages`.

        `render` gives the text of messages that end in an answer, and that answer's span.
        """
        self._messages, self._answers, self._render = messages, answers, render
        self._cache: dict[int, tuple[list[str], Span]] = {}
        self._blocks: dict[str, str] = {}  # Texts are kept in blocks, so that a common prefix is held once.
        self._can_skip_middle = True

    def up_to(self, index: int) -> tuple[str, Span]:
        """Return what `render` gives for the messages up to and including the answer at `index`."""
        if index not in self._cache and index > FEW_MESSAGES and self._can_skip_middle:
            self._look_ahead(index)
        return self._cached_or_rendered(index)

    def _cached_or_rendered(self, index: int) -> tuple[str, Span]:
        """Return an answer's text and span from the cache, or else render its whole history and cache that."""
        if index not in self._cache:
            self._cache[index] = self._to_blocks(*self._render(self._messages[: index + 1]))
        blocks, span = self._cache[index]
        return "".join(blocks), span

    def _to_blocks(self, text: str, span: Span) -> tuple[list[str], Span]:
        """Split `text` into interned blocks for the cache, and return them with `span`."""
        blocks = (text[start : start + _BLOCK_CHARS] for start in range(0, len(text), _BLOCK_CHARS))
        return [self._blocks.setdefault(block, block) for block in blocks], span

    def _look_ahead(self, index: int) -> None:
        """Cache the texts of the answers from `index` to twice as far, if the last equals its full rendering."""
        previous = max((cached for cached in self._cache if cached < index), default=None)
        run = [answer for answer in self._answers if index <= answer <= 2 * index]
        if previous is None or len(run) < 2:
            return
        results = {}
        with suppress(BadRow):  # It is raised again, with the right turn, if that answer is asked for.
            for answer, text, span in self._extend(previous, run):
                results[answer] = self._to_blocks(text, span)
        if not results:
            return
        last = max(results)
        self._can_skip_middle = False
        with suppress(BadRow):
            if results[last] == self._to_blocks(*self._cached_or_rendered(last)):
                self._can_skip_middle = True
                self._cache |= results

    def _extend(self, previous: int, answers: list[int]) -> Iterator[tuple[int, str, Span]]:
        """Yield each answer's text, made from the one before, for as long as the short conversation agrees with it."""
        messages, text = self._messages, self.up_to(previous)[0]
        start = len(messages)
        for index in answers:
            needed = _first_to_change(messages, previous, index)
            if needed < start or needed - start > _RECENT_MESSAGES:
                start, opening = needed, _kept_opening(messages, needed)
                before, span = self._render([*opening, *messages[start : previous + 1]])
                same_end = len(commonprefix([before[::-1], text[-len(before) :][::-1]]))  # noqa: RUF071 - not paths
                if same_end < len(before) - span.start:
                    return
                # The first of these stands for the second. All that follows it is the same in both texts.
                short_start, long_start = before[: len(before) - same_end], text[: len(text) - same_end]
            after, span = self._render([*opening, *messages[start : index + 1]])
            if not after.startswith(short_start):
                return
            text, previous = long_start + after[len(short_start) :], index
            yield index, text, span.shifted(len(long_start) - len(short_start))


def _first_to_change(messages: list[Message], previous: int, index: int) -> int:
    """Return the index of the assistant turn from which on the text may change between two answers.

    Some templates write the last turn of a prompt in a way of its own. When the user speaks, many rewrite the whole of
    the last exchange, as by dropping its reasoning.
    """
    in_a_loop = all(message["role"] in ("assistant", "tool") for message in messages[previous:index])
    changing = previous if in_a_loop else _last_turn_of("user", messages, previous)
    return max(_last_turn_of("assistant", messages, changing), _first_reply(messages))


def _kept_opening(messages: list[Message], start: int) -> list[Message]:
    """Return what a short conversation keeps of messages[:start]: the first prompt, and a tool loop's question."""
    first, question = min(_first_reply(messages), start), _last_turn_of("user", messages, start)
    reply = _last_turn_of("assistant", messages, question)
    return [*messages[:first], *(messages[reply : question + 1] if reply >= first else [])]


def _first_reply(messages: list[Message]) -> int:
    """Return the index of the first assistant turn that follows a user's, or 0."""
    asked = False
    for index, message in enumerate(messages):
        if asked and message["role"] == "assistant":
            return index
        asked = asked or message["role"] == "user"
    return 0


def _last_turn_of(role: str, messages: list[Message], before: int) -> int:
    return next((index for index in reversed(range(before)) if messages[index]["role"] == role), 0)
