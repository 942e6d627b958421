"""Compares a prediction with its answer: text as text, JSON as JSON, and tool calls as calls.

No format of calls is known here. The expected calls are written by the row's own chat template, and looked for in the
prediction, with the JSON of both in one spelling.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from ..data.labels.questions import Call, Question
from ..data.read.thoughts import REASONING_TAGS

_JSON_OPENING = re.compile(r"[\[{]")
_JSON_ANSWER = re.compile(r"(^|>|```\w*)\s*[\[{]")  # The JSON opens the answer, or follows a tag or a code fence.
_CALL_ID = "anycallid"  # Stands for any id. Nine letters satisfy the strictest templates.


def _number(text: str) -> int | float:
    value = float(text)
    return int(value) if value.is_integer() else value


_DECODER = json.JSONDecoder(parse_float=_number)


def normalized(text: str) -> str:
    """Return `text` with each JSON object or array in it spelled in one way, and no white space around those.

    >>> normalized('<call> {"b": 1.0, "a": [true]} </call>')
    '<call>{"a":[true],"b":1}</call>'
    """
    parts, done, position = [], 0, 0
    while opening := _JSON_OPENING.search(text, position):
        try:
            value, position = _DECODER.raw_decode(text, opening.start())
        except (ValueError, RecursionError):
            position = opening.end()
            continue
        parts += [text[done : opening.start()].strip(), json.dumps(value, sort_keys=True, separators=(",", ":"))]
        done = position
    return "".join(parts) + text[done:].strip()


def without_stop(answer: str, stops: Sequence[str]) -> str:
    """Return an answer's text without its stop token, and without white space around it."""
    answer = answer.strip()
    return answer.removesuffix(next(filter(answer.endswith, stops), "")).strip()


def is_exact(prediction: str, answer: str, has_calls: bool) -> bool:
    """Return whether the prediction is the answer, but for the spelling of JSON in an answer of JSON or of calls."""
    if has_calls or _JSON_ANSWER.search(answer):
        return normalized(prediction) == normalized(answer)
    return prediction == answer


def count_right_calls(prediction: str, question: Question, stops: Sequence[str]) -> int:
    """Return how many of the answer's calls the prediction makes, outside its reasoning, with the right arguments."""
    calls, rest = question.calls, normalized(_without_reasoning(prediction))

    def take(wanted: Sequence[Call]) -> bool:
        """Remove these calls from the rest of the prediction, and return whether it had them."""
        nonlocal rest
        for spelling in (wanted, [_in_predicted_order(call, rest) for call in wanted]):
            written = question.write_calls([call | {"id": _CALL_ID} for call in spelling])
            text = normalized(_without_reasoning(without_stop(written, stops)))
            rest, found = re.subn(re.escape(text).replace(_CALL_ID, r"[\w.:-]*"), "\n", rest, count=1)
            if text and found:
                return True
        return False

    if len(calls) > 1 and take(calls):  # Some templates put all calls in one list, so that none stands alone.
        return len(calls)
    return sum(take([call]) for call in calls)


def _in_predicted_order(call: Call, prediction: str) -> Call:
    """Return the call with its keys in the order that the prediction has them, for templates that write no JSON."""
    function = call["function"]
    after_name = prediction.partition(function["name"])[2]

    def place(key: str) -> int:
        found = re.search(rf"(?<!\w){re.escape(key)}(?![\w ])", after_name)
        return found.start() if found else len(after_name)

    def ordered(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: ordered(value[key]) for key in sorted(value, key=place)}
        return list(map(ordered, value)) if isinstance(value, list) else value

    return call | {"function": function | {"arguments": ordered(function["arguments"])}}


def _without_reasoning(text: str) -> str:
    opening, closing = REASONING_TAGS
    return text.rpartition(closing)[2].partition(opening)[0]
