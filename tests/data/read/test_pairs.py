"""Preference rows under --objective dpo."""

import json

import pytest

from steadytune import UserError
from tests.support.rows import CALL, TOOLS, chat, dump, learned, turn
from tests.support.tokenizers import trl_template, with_tags_of

HISTORY = chat("hi", "hello", "who")["messages"]
GOOD, BAD = turn("assistant", "good"), turn("assistant", "bad")
SHAREGPT = [
    {"from": role, "value": text} for role, text in zip(["human", "gpt", "human"], ["hi", "hello", "who"], strict=True)
]
SPELLINGS = {
    "messages": {"prompt": HISTORY, "chosen": [GOOD], "rejected": [BAD]},
    "text answers": {"prompt": HISTORY, "chosen": "good", "rejected": "bad"},
    "implicit prompt": {"chosen": [*HISTORY, GOOD], "rejected": [*HISTORY, BAD]},
    "ultrafeedback": {
        "prompt": "hi",
        "chosen": [*HISTORY, GOOD],
        "rejected": [*HISTORY, BAD],
        "messages": [*HISTORY, GOOD],
    },
    "sharegpt": {
        "conversations": SHAREGPT,
        "chosen": {"from": "gpt", "value": "good"},
        "rejected": {"from": "gpt", "value": "bad"},
    },
    "alpaca": {"instruction": "who", "history": [["hi", "hello"]], "chosen": "good", "rejected": "bad"},
    "an answer beside them": {"prompt": HISTORY, "response": "other", "Chosen": "good", "Rejected": "bad"},
    "no chosen": {"messages": [*HISTORY, GOOD], "rejected": "bad"},
    "as JSON text": {
        name: json.dumps(value) for name, value in {"prompt": HISTORY, "chosen": [GOOD], "rejected": [BAD]}.items()
    },
}


@pytest.fixture
def prepare_pairs(prepare_rows):
    return lambda rows, *others, **flags: prepare_rows(rows, *others, **{"template": "vicuna"} | flags, objective="dpo")


@pytest.mark.parametrize("row", SPELLINGS.values(), ids=SPELLINGS)
def test_a_pair_has_the_labels_of_its_two_last_answers(row, prepare_rows, prepare_pairs):
    alone = prepare_rows(
        [{"messages": [*HISTORY, each]} for each in (GOOD, BAD)], template="vicuna", train_on="last_answer"
    )
    prepared = prepare_pairs([row])
    assert [each[1:] for each in dump(prepared.train)] == [each[1:] for each in dump(alone.train)]
    assert prepared.train.rejected.tolist() == [False, True] and prepared.train.item_count == 1
    assert not {"chosen", "rejected"} & prepared.summary.unused.keys()


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_answers_may_repeat_the_prompt_without_its_system_turn(prepare_rows, objective):
    prompt = [turn("system", "Be brief."), *HISTORY]
    rows = [{"prompt": prompt, "chosen": [*before, GOOD], "rejected": [*before, BAD]} for before in ([], HISTORY)]
    plain, repeating = (dump(prepare_rows([row], template="vicuna", objective=objective).train) for row in rows)
    assert plain == repeating


def test_columns_name_the_two_answers(prepare_pairs, tokenizer):
    prepared = prepare_pairs([{"question": "who", "a": "good", "b": "bad"}], columns=["chosen=a", "rejected=b"])
    assert [learned(tokenizer, each) for each in prepared.train] == [[" good</s>"], [" bad</s>"]]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "q", "chosen": "a"}, '"rejected" is missing or empty'),
        ({"prompt": "q", "chosen": "a", "rejected": ""}, '"rejected" is missing or empty'),
        ({"prompt": "q", "completion": "a", "rejected": False}, '"rejected" is missing or empty'),
        ({"prompt": "q", "rejected": "a"}, "the answer .* is missing"),
        ({"prompt": "q", "chosen": "a", "rejected": "a"}, "are the same"),
        ({"prompt": "q", "chosen": "a", "rejected": "a</s>"}, "are the same"),
        ({"chosen": chat("q", "a")["messages"], "rejected": chat("other", "b")["messages"]}, "part at turn 1"),
        ({"prompt": "q", "response": ["a", "b"], "chosen": 0, "rejected": 1}, 'point into "response"'),
        ({"prompt": HISTORY, "chosen": [HISTORY[-1], GOOD], "rejected": [HISTORY[-1], BAD]}, "begins with neither"),
        ({"prompt": "", "chosen": "a", "rejected": "b"}, "the prompt .* is missing or empty"),
        ({"text": "a", "rejected": "b"}, "needs a prompt and two answers"),
    ],
)
def test_a_row_that_shows_no_preference_is_bad(row, cause, prepare_pairs):
    rows = [SPELLINGS["messages"], row]
    with pytest.raises(UserError, match=cause):
        prepare_pairs(rows)
    assert prepare_pairs(rows, skip_bad_rows=True).train.rows.tolist() == [0, 0]


def test_a_pair_that_truncation_leaves_nothing_of_is_dropped_whole(prepare_pairs):
    long = "word " * 60
    rows = [{"prompt": "q", "chosen": f"a {long}", "rejected": f"b {long}"}]
    rows += [
        {"prompt": "q", "chosen": f"{long}a", "rejected": f"{long}b"},
        {"prompt": long, "chosen": "a", "rejected": "b"},
    ]
    prepared = prepare_pairs(rows, template="none", max_length=30)
    assert prepared.train.rows.tolist() == [0, 0]
    assert (prepared.summary.counts["truncated"], prepared.summary.counts["nothing_to_learn"]) == (1, 2)


def test_an_answer_of_several_turns_is_one_side_and_both_sides_need_one_prompt(prepare_pairs, tokenizer):
    qwen = with_tags_of(trl_template("qwen3"), tokenizer)
    thinks = {"reasoning_content": "so"}
    chosen = [
        turn("assistant", "", tool_calls=[CALL], **thinks),
        turn("tool", "2"),
        GOOD | thinks,
        turn("user", "ok"),
        GOOD | thinks,
    ]
    row = {"prompt": HISTORY, "chosen": chosen, "rejected": [BAD | thinks], "tools": TOOLS}
    train = prepare_pairs([row], qwen, template="auto").train
    assert train.rejected.tolist() == [False, False, True] and train.item_count == 1
    with pytest.raises(UserError, match="different prompts"):
        prepare_pairs([row | {"rejected": [BAD]}], qwen, template="auto")


def test_limits_and_splits_keep_pairs_whole_and_a_prompt_on_one_side(prepare_pairs):
    rows = [{"prompt": f"q{number // 3}", "chosen": "a", "rejected": f"b{number}"} for number in range(30)]
    prepared = prepare_pairs(rows, eval_fraction=0.3, max_train_samples=7, max_eval_samples=5, data_weights=[2])
    trained, held = (examples.rows.tolist() for examples in (prepared.train, prepared.eval))
    assert (len(trained), len(held), prepared.train.item_count) == (14, 10, 7)
    assert not {row // 3 for row in trained} & {row // 3 for row in held}
