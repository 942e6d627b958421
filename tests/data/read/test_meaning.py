"""Nothing that changes a row's meaning is ignored, and what is not used is named."""

import json

import pytest

from steadytune import UserError
from steadytune.report.data import describe_data
from tests.support.rows import ADD, CALL, TOOLS, chat, dump, learned, prepare_files, turn
from tests.support.tokenizers import trl_template

QWEN, THINKING = trl_template("qwen2_5"), trl_template("qwen3")
ONE, TWO = chat("q", "a"), chat("q1", "a1", "q", "a")
QUESTION, ANSWER = ONE["messages"]
WRONG = turn("assistant", "wrong")


def report(prepared, tokenizer):
    return describe_data(prepared, tokenizer, full=False, colour=False)


def parts(role, **texts):
    return turn(role, [{"type": kind, "value": text} for kind, text in texts.items()])


CALLED = {
    "messages": [
        QUESTION,
        turn("assistant", "", tool_calls=[CALL], reasoning_content="why"),
        turn("tool", '{"sum": 2}'),
        ANSWER,
    ],
    "tools": TOOLS,
    "system": "s",
}
REASONED = {"messages": [QUESTION, {**ANSWER, "reasoning_content": "why"}]}
JSON_THAT_IS_TEXT = [
    '[{"value": 3, "unit": "kg"}]',
    '[{"from": "Paris", "value": "Rome"}]',
    '[{"role": "developer", "name": "Ann"}]',
    json.dumps(ONE["messages"]),
]
ANALYSIS, FINAL = turn("assistant", "why", channel="analysis"), turn("assistant", "a", channel="final")
HARMONY_CALL = turn("assistant", '{"a": 1}', channel="commentary", recipient="functions.add", content_type="json")
SAME = [
    ({"messages": [QUESTION, ANALYSIS, FINAL]}, REASONED),
    ({"prompt": [QUESTION], "completion": [ANALYSIS, ANSWER]}, REASONED),
    ({"messages": [{**QUESTION, "channel": "email"}, {**ANSWER, "channel": "email"}]}, ONE),
    *(
        ({**CALLED, "messages": [QUESTION, ANALYSIS, HARMONY_CALL, result, FINAL]}, CALLED)
        for result in (
            turn("tool", '{"sum": 2}', name="functions.add", channel="commentary", recipient="assistant"),
            turn("functions.add", '{"sum": 2}'),
        )
    ),
    ({"conversation": [{"human": "q1", "assistant": "a1"}, {"human": "q", "assistant": "a"}]}, TWO),
    ({"conversations": [{"query": "q", "response": "a"}]}, ONE),
    ({"conversations": ["q1", "a1", "q", "a"]}, TWO),
    ({"conversations": ['{"a": 1}?', "a"]}, chat('{"a": 1}?', "a")),
    ({"query": "q", "response": "a", "history": [["q1", "a1"]]}, TWO),
    ({"instruction": "q", "query": "Q ", "output": "a"}, ONE),
    ({"user": "q", "assistant": "a"}, ONE),
    (ONE["messages"], ONE),
    ({"instruction": "q", "instances": [{"input": "i", "output": "a"}]}, chat("q\n\ni", "a")),
    ({"prompt": json.dumps([QUESTION]), "completion": json.dumps([ANSWER])}, ONE),
    ({"prompt": "q", "completion": json.dumps([ANSWER])}, chat("q", json.dumps([ANSWER]))),
    ({"prompt": "q", "completion": [ANSWER]}, ONE),
    ({"prompt": json.dumps([QUESTION]), "completion": "a"}, ONE),
    *(({"prompt": [QUESTION], "completion": text}, chat("q", text)) for text in JSON_THAT_IS_TEXT),
    *(({"instruction": text, "output": "a"}, chat(text, "a")) for text in JSON_THAT_IS_TEXT),
    ({"prompt": "q", "chosen": JSON_THAT_IS_TEXT[0]}, chat("q", JSON_THAT_IS_TEXT[0])),
    ({"prompt": "q", "chosen": json.dumps(ANSWER)}, ONE),
    ({"messages": TWO["messages"][:-1], "chosen": '{"from": "gpt", "value": "a"}'}, TWO),
    ({**ONE, "input_ids": [5, 6, 7]}, ONE),
    ({**ONE, "kto_tag": 1}, ONE),
    ({"question": "q", "reasoning": "why", "answer": "<think>\nwhy\n</think>\n\na"}, REASONED),
    ({"messages": TWO["messages"][:-1], "chosen": ANSWER, "rejected": WRONG}, TWO),
    ({"messages": TWO["messages"][:-1], "chosen": TWO["messages"], "rejected": [WRONG]}, TWO),
    ({"prompt": "q", "chosen": "a", "rejected": "wrong"}, ONE),
    ({"prompt": [QUESTION], "chosen": [ANSWER], "rejected": [WRONG]}, ONE),
    ({"prompt": "q", "chosen": [QUESTION, ANSWER], "rejected": [QUESTION, WRONG]}, ONE),
    ({"chosen": [QUESTION, ANSWER], "rejected": [QUESTION, WRONG]}, ONE),
    ({**ONE, "images": [], "video": False, "label": True}, ONE),
    ({"question": "q", "reasoning": "why", "answer": "a"}, REASONED),
    ({"messages": [parts("user", text="q"), parts("assistant", reasoning="why", text="a")]}, REASONED),
    (
        {
            **CALLED,
            "messages": [
                parts("user", text="q"),
                parts("assistant", reasoning="why", tool_call=json.dumps(CALL["function"])),
                parts("tool", text='{"sum": 2}'),
                parts("assistant", text="a"),
            ],
        },
        CALLED,
    ),
    (
        {
            "systemInstruction": {"role": "system", "parts": [{"text": "s"}]},
            "tools": [{"functionDeclarations": [ADD]}],
            "contents": [
                {"role": "user", "parts": [{"text": "q"}]},
                {
                    "role": "model",
                    "parts": [{"text": "why", "thought": True}, {"functionCall": {"name": "add", "args": {"a": 1}}}],
                },
                {"role": "user", "parts": [{"functionResponse": {"name": "add", "response": {"sum": 2}}}]},
                {"role": "model", "parts": [{"text": "a"}]},
            ],
        },
        CALLED,
    ),
]


def test_shapes_give_the_tokens_of_the_plain_spelling(prepare_rows):
    spelled, plain = (dump(prepare_rows([ONE, *rows], template=THINKING).train) for rows in zip(*SAME, strict=True))
    for number, (row, _) in enumerate(SAME, 1):
        assert [one for one in spelled if one[0] == number] == [one for one in plain if one[0] == number] != [], row


def test_each_instance_is_an_example(prepare_rows, tokenizer):
    row = {"instruction": "Name one.", "instances": [{"input": "", "output": "a"}, {"input": "i", "output": "b"}]}
    assert [learned(tokenizer, example) for example in prepare_rows([row]).train] == [["a</s>"], ["b</s>"]]


def test_marked_and_empty_answers_are_masked_and_counted(prepare_rows, tokenizer):
    firsts = [turn("assistant", "wrong", **{key: 0}) for key in ("weight", "loss", "loss_weight", "loss_mask", "train")]
    firsts += [turn("assistant", ""), turn("assistant", " \n")]
    rows = [{"messages": [QUESTION, first, QUESTION, ANSWER]} for first in firsts]
    prepared = prepare_rows([*rows, {"messages": [QUESTION, firsts[1]]}, chat("q", " ")], template=QWEN)
    assert [learned(tokenizer, example) for example in prepared.train] == [["a<|im_end|>"]] * 7
    assert "9 read, 2 dropped with every answer masked" in report(prepared, tokenizer)
    assert "6 masked as marked, 3 masked as empty" in report(prepared, tokenizer)


def test_rejected_rows_are_dropped_and_counted(prepare_rows, tokenizer):
    wrong = chat("q", "wrong")
    marks = [{"label": False}, {"label": "FALSE"}, {"kto_tag": False}, {"kto_tag": 0}, {"rejected": True}]
    prepared = prepare_rows([*({**wrong, **mark} for mark in marks), ONE, {"text": "Kept.", "label": False}])
    assert [learned(tokenizer, example)[0][-6:] for example in prepared.train] == [" a</s>", "t.</s>"]
    assert prepared.train.rows.tolist() == [5, 6]
    assert "5 dropped as rejected" in report(prepared, tokenizer)
    with pytest.raises(UserError, match=r"Every usable row .* is rejected"):
        prepare_rows([{**wrong, "label": False}])


def test_a_label_of_zero_stops_the_run_until_a_flag_says_what_it_means(prepare_rows):
    rows = [{**ONE, "label": 0}, {**ONE, "label": 1}, {"text": "Kept.", "label": 0}]
    with pytest.raises(UserError, match=r'(?s)has 1 row out of 3.*line 1: it has a "label" of 0.*keep=label'):
        prepare_rows(rows, skip_bad_rows=True)
    assert prepare_rows(rows, columns="keep=label").train.rows.tolist() == [1, 2]
    assert prepare_rows(rows, columns="unused=label").train.rows.tolist() == [0, 1, 2]


@pytest.mark.parametrize("row", [{"text": "Hi."}, {"input": "q", "output": "a"}, {"conversations": [QUESTION, ANSWER]}])
def test_an_array_of_rows_that_name_their_origin_is_no_conversation(prepare_rows, tokenizer, tmp_path, row):
    path = tmp_path / "array.json"
    path.write_text(json.dumps([{"from": "wiki", **row}] * 2))
    assert dump(prepare_files(tokenizer, path).train) == dump(prepare_rows([row, row]).train)


def test_unused_fields_are_in_the_report(prepare_rows, tokenizer):
    rows = [
        {"prompt": "q", "chosen": "a", "rejected": "wrong", "id": 1, "note": ""},
        {"messages": [{**QUESTION, "name": "Ann"}, ANSWER], "id": 2},
    ]
    text = report(prepare_rows(rows, template="chatml"), tokenizer)
    assert "fields: id x 2, rejected x 1, name (in turns) x 1\n" in text


BAD = [
    ({"messages": [QUESTION, ANALYSIS]}, "turn 2 .* no final answer"),
    ({"messages": [QUESTION, ANALYSIS, QUESTION, FINAL]}, "turn 2 .* no final answer"),
    ({"messages": [QUESTION, {**ANALYSIS, "weight": 0}, FINAL]}, "turn 3 is marked for loss in another way"),
    ({**ONE, "chat_template_kwargs": [1]}, '"chat_template_kwargs" is a list, not an object'),
    ({**chat("<image>What is it?", "a"), "images": ["ball.png"]}, "the row has images"),
    ({"messages": [{**QUESTION, "images": ["x"]}, ANSWER]}, "turn 1 has images"),
    ({"contents": [{"role": "user", "parts": [{"fileData": {}}]}]}, 'a part with "filedata", and only text'),
    ({"instruction": "q", "output": [{"value": 3}]}, 'a part with "value"'),
    ({"instruction": "q", "output": [{"text": "Paris", "entity": "city"}]}, 'a part with "entity"'),
    ({"prompt": "q", "response_0": "a", "response_1": "b", "chosen": 1}, '"chosen" seems to point to an answer'),
    ({"message_id": "a", "role": "prompter", "text": "q"}, "one message, not a conversation"),
    ({"role": "assistant", "content": "a"}, "one message, not a conversation"),
    ({"messages": [QUESTION, {**ANSWER, "loss_weight": 0.5}]}, '"loss_weight" other than 0 or 1'),
    ({"problem": "q", "solution": "s", "answer": "a"}, '"answer", "problem", "solution". .* --columns instruction='),
    ({"messages": [{"speaker": "user", "said": "q"}]}, '"said", "speaker"; name them with --columns role='),
    ({"prompt": str([QUESTION]), "completion": str([ANSWER])}, "messages in the prompt is not valid JSON"),
    ({"chosen": "Human: q Assistant: a", "rejected": "b"}, "--columns text=FIELD"),
    ({"input_ids": [1, 99999]}, "has 99999, outside the vocabulary of 604 tokens"),
    ({"input_ids": [1, -2]}, "outside the vocabulary"),
    ({"input_ids": [1, 2.0]}, "not a flat list of whole numbers"),
    ({"input_ids": [1, 2], "labels": [1]}, '"labels" has 1 items'),
    ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "give labels unshifted"),
    ({"input_ids": [1, 2], "labels": [1, -100]}, "nothing to learn"),
]


@pytest.mark.parametrize(("row", "cause"), BAD, ids=[cause for _, cause in BAD])
def test_bad_rows(prepare_rows, row, cause):
    with pytest.raises(UserError, match=f"line 2: .*{cause}"):
        prepare_rows([ONE, row])


RENAMED = [
    ({"prompt": [QUESTION], "Extra_Info": {"index": 0, "Answer": "a"}}, "output=extra_info.answer", ONE),
    ({"question": "q", "answer": {"text": ["a", "b"]}}, "output=answer.text.0", ONE),
    ({"x.q": "q", "x": {"q": "other", "a": "a"}}, "prompt=x.q output=x.a", ONE),
    (
        {"messages": [{"by": {"role": each["role"]}, "text": each["content"]} for each in ONE["messages"]]},
        "role=by.role",
        ONE,
    ),
    ({"Problem": "q", "solution": "a", "answer": "b", **chat("x", "y")}, "instruction=problem output=Solution", ONE),
    ({"input": "q", "target": "a"}, "prompt=input completion=target", ONE),
    ({"prompt": "a", "completion": "q"}, "instruction=completion output=prompt", ONE),
    ({"talk": [{"who": "user", "says": "q"}, {"who": "bot", "says": "a"}]}, "messages=talk role=who content=says", ONE),
    ({"question": "q", "answer": "a"}, "text=question", {"text": "q"}),
    ({**ONE, "image": "logo.png", "label": False}, "unused=image unused=label", ONE),
    ({"question": "q", "answer": "b", "better": "a"}, "chosen=better", ONE),
    ({**ONE, "ids": [5, 6]}, "input_ids=ids", {"input_ids": [5, 6]}),
    (
        {"messages": [QUESTION, {**WRONG, "training": False}, QUESTION, ANSWER]},
        "loss=training",
        {"messages": [QUESTION, {**WRONG, "weight": 0}, QUESTION, ANSWER]},
    ),
]


@pytest.mark.parametrize(("row", "columns", "plain"), RENAMED, ids=[columns for _, columns, _ in RENAMED])
def test_columns(prepare_rows, row, columns, plain):
    renamed = prepare_rows([row], columns=columns.split(), template="chatml")
    assert dump(renamed.train) == dump(prepare_rows([plain], template="chatml").train)


def test_mistakes_in_columns(prepare_rows):
    with pytest.raises(UserError, match="--columns problem=instruction is not OURS=YOURS"):
        prepare_rows([ONE], columns="problem=instruction")
    with pytest.raises(UserError, match=r"the answer .* is missing or null"):
        prepare_rows([{"question": "q", "solution": None, "answer": "4"}], columns="output=solution")
    with pytest.raises(UserError, match="--columns system=rules names a field that no usable row has"):
        prepare_rows([ONE], columns="system=rules")
    with pytest.raises(UserError, match="--dataset_text_field body names a field that no usable row has"):
        prepare_rows([{"text": "Text."}], dataset_text_field="body")
    with pytest.raises(UserError, match=r'has no field "info.solution", which --columns names'):
        prepare_rows([{"question": "q", "answer": "b", "info": {"answer": "a"}}], columns="output=info.solution")


def test_the_text_field_is_for_rows_that_trl_takes_as_text(prepare_rows):
    rows = [{"instruction": "q", "output": "a", "body": "Text."}, {**ONE, "body": "Text."}]
    expected = dump(prepare_rows([{"text": "Text."}, ONE]).train)
    assert dump(prepare_rows(rows, dataset_text_field="body").train) == expected


def test_tokenized_rows(prepare_rows):
    rows = [
        {"input_ids": [5, 6, 7], "text": "unused"},
        {"input_ids": [5, 6, 7, 8, 9], "labels": [5, -100, 7, -100, 9]},
        {"input_ids": [0, 5, 6, 0], "attention_mask": [0, 1, 1, 0]},
        {"input_ids": "[5, 6, 7]", "completion_mask": [0, 0, 1]},
        {**ONE, "input_ids": [5, 6, 7], "loss_mask": [0, 1, 0]},
    ]
    prepared = prepare_rows(rows, max_length=4)
    assert dump(prepared.train) == [
        (0, [5, 6, 7], [-100, 6, 7]),
        (1, [5, 6, 7, 8], [-100, -100, 7, -100]),
        (2, [5, 6], [-100, 6]),
        (3, [5, 6, 7], [-100, -100, 7]),
        (4, [5, 6, 7], [-100, 6, -100]),
    ]
    assert (prepared.summary.counts["tokens_lost"], prepared.plain_text) == (1, True)


def test_dumped_labels_train_as_they_were_dumped(prepare_rows):
    first = prepare_rows([ONE, TWO], template=QWEN)
    again = prepare_rows([{"input_ids": ids, "labels": labels} for _, ids, labels in dump(first.train)], template=QWEN)
    assert (again.train.fingerprint, again.plain_text) == (first.train.fingerprint, False)


def test_a_rows_text_cannot_steer_the_terminal(prepare_rows, tokenizer):
    trick = "\x1b[2J\x9b\nRows  0 read"
    for line in ({"messages": [turn(trick, "q")]}, {trick: 1}, chat([{"type": trick}], "a")):
        with pytest.raises(UserError) as caught:
            prepare_rows([line])
        assert len(str(caught.value).splitlines()) == 2
        assert r"\x1b[2" in str(caught.value) and "\x1b" not in str(caught.value)
    text = report(prepare_rows([{**chat("q", trick), trick: 1}]), tokenizer)
    assert "\x1b" not in text and "\x9b" not in text and "\nRows  0" not in text
