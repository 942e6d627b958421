"""Which predictions count as exact, and which tool calls as right, under every template that writes calls."""

import random

import pytest

from steadytune.training.scoring import count_right_calls, is_exact, without_stop
from tests.data.labels.test_served_prompts import NEED_PARTS, OURS, SHIPPED
from tests.support.rows import TOOLS, turn
from tests.support.tokenizers import byte_level_tokenizer, with_tags_of

QUICK = ("chatml", "llama3_1", "qwen3", "qwen3_5_think", "gptoss", "glm4moe", "gemma4_v10", "mistral_medium_3_5")
ARGUMENTS = {"city": "São Paulo", "days": 3, "metric": True, "extra": {"x": [1, 2], "y": None}}


@pytest.mark.parametrize(
    ("answer", "prediction", "exact"),
    [
        ('{"a": 1, "b": ["é"]}', '{\n  "b":["\\u00e9"], "a": 1.0\n}', True),
        ('```json\n{"a": 1, "b": 2}\n```', '```json\n{"b":2,"a":1}\n```', True),
        ("<think>so</think>\n[1, 2]", "<think>so</think>\n[1,2]", True),
        ('{"a": 1}', '{"a": true}', False),
        ('{"a": 1}', '{"a": "1"}', False),
        ('{"a": "x y"}', '{"a": "xy"}', False),
        ('{"a": 12345678901234567890}', '{"a": 12345678901234567891}', False),
        ("[1, 2]", "[2, 1]", False),
        ('{"a": 1}', 'Here: {"a": 1}', False),
        ('{"a": 1}', '{"a": 1', False),
        ("x = [1.0]", "x = [1]", False),
        ("[]", "[" * 3000, False),
    ],
    ids=lambda value: str(value)[:30],
)
def test_json_is_compared_as_json_and_text_as_text(answer, prediction, exact):
    assert is_exact(prediction, answer, has_calls=False) == exact


def call(name="add", id="abcdefghi", **arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


CASES = [
    pytest.param(path, marks=[] if path.stem in QUICK else pytest.mark.full, id=path.stem)
    for path in SHIPPED + OURS
    if "tool_calls" in path.read_text("utf-8") and path.stem not in NEED_PARTS
]


@pytest.mark.parametrize("path", CASES)
def test_a_call_is_right_by_its_name_and_arguments(path, prepare_rows):
    """A prediction here is what the template writes for an answer with other calls."""
    tokenizer = with_tags_of(path, byte_level_tokenizer(special=()))
    shuffled = dict(random.Random(0).sample(list(ARGUMENTS.items()), 4)) | {"extra": {"y": None, "x": [1, 2]}}
    assert list(shuffled) != list(ARGUMENTS)
    first, second = call(**ARGUMENTS), call("add", "jklmnopqr", a=1)
    answers = {
        "same": [first],
        "other order and id": [call(id="rstuvwxyz", **shuffled)],
        "other name": [call("add2", **ARGUMENTS)],
        "other value": [call(**ARGUMENTS | {"days": 30})],
        "one argument more": [call(**ARGUMENTS, z=1)],
        "one argument less": [call(**{key: ARGUMENTS[key] for key in list(ARGUMENTS)[:-1]})],
        "two": [first, second],
    }
    rows = [
        {"messages": [turn("user", "q"), turn("assistant", "", tool_calls=calls)], "tools": TOOLS}
        for calls in answers.values()
    ]
    prepared = prepare_rows([*rows, {"prompt": "q", "completion": "a"}], tokenizer, skip_bad_rows=True)
    questions = {list(answers)[row]: each for row, each in prepared.questions() if each.calls}
    if not questions:
        pytest.skip(f"{path.stem}: {prepared.summary.problems[0][1]}")
    stops = tokenizer.convert_ids_to_tokens(prepared.stop_token_ids)

    def right(expected, predicted, before=""):
        return count_right_calls(before + without_stop(questions[predicted].answer, stops), questions[expected], stops)

    assert [right("same", name) for name in list(answers)[:-1]] == [1, 1, 0, 0, 0, 0]
    assert right("same", "same", before="Let me look.\n") == 1
    in_thought = f"<think>{questions['same'].answer}</think>No."
    assert count_right_calls(in_thought, questions["same"], stops) == 0
    if "two" in questions:
        assert right("two", "two") == 2
        assert right("two", "same") == 1


def test_a_call_needs_its_tags_and_counts_once(prepare_rows):
    answer = turn("assistant", "", tool_calls=[call(a=1), call(a=1)])
    prepared = prepare_rows([{"messages": [turn("user", "q"), answer], "tools": TOOLS}], template="chatml")
    ((_, question),) = prepared.questions()
    bare = '{"arguments":{"a":1.0},"name":"add"}'
    counts = [count_right_calls(text, question, ["<|im_end|>"]) for text in (bare, f"<tool_call>{bare}</tool_call>")]
    assert counts == [0, 1]
