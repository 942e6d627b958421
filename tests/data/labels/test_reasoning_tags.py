"""Reasoning tags in an answer's text, and templates that take reasoning only inline, under all of TRL's templates."""

import re

import pytest

from steadytune import UserError
from tests.data.labels.test_served_prompts import NEED_PARTS, OURS, SHIPPED, switch
from tests.support.rows import chat, dump, learned, taught, turn
from tests.support.tokenizers import byte_level_tokenizer, trl_template, with_tags_of

CODE = 'Use text.split("</think>")[-1] to get the answer.'
BLOCK = "Like this:\n```\n<think>\nexample\n</think>\n\nreply\n```"
THOUGHT = 'Reasoned about "</think>" at length.'
# Each spelling of an answer, whether it has reasoning, and its text.
ANSWERS = [
    ({"content": CODE}, False, CODE),
    ({"content": BLOCK}, False, BLOCK),
    ({"content": f"<think>\n{THOUGHT}\n</think>\n\n{CODE}"}, True, CODE),
    ({"content": f"{THOUGHT}\n</think>\n\n{BLOCK}"}, True, BLOCK),
    ({"content": CODE, "reasoning_content": THOUGHT}, True, CODE),
]
QUICK = ("chatml", "deepseek_r1_distill", "gemma4_v10", "gptoss", "nemotron_3_nano", "olmo3_think", "qwen3")
TEMPLATES = [
    pytest.param(path, marks=[] if path.stem in QUICK else pytest.mark.full, id=path.stem)
    for path in SHIPPED + OURS
    if path.stem not in NEED_PARTS
]
REASONED = {"messages": [turn("user", "q"), turn("assistant", "a", reasoning_content="why")]}
INLINE, UNOPENED = chat("q", "<think>\nwhy\n</think>\n\na"), chat("q", "why\n</think>\n\na")
END = "<｜end▁of▁sentence｜>"


def tokenizer_for(path):
    return with_tags_of(path, byte_level_tokenizer(special=()))


def lessons(tokenizer, prepared, row):
    """The text of each of a row's prompts and answers."""
    examples = [example for example in prepared.train if example.row == row]
    return [tuple(map(tokenizer.decode, run)) for example in examples for run in taught(example)]


def served(tokenizer, path, history, thinks=False):
    return tokenizer.apply_chat_template(history, add_generation_prompt=True, tokenize=False, **switch(path, thinks))


@pytest.mark.parametrize("path", TEMPLATES)
def test_an_answer_that_mentions_the_tags_is_taught_as_written(path, prepare_rows):
    tokenizer, question = tokenizer_for(path), turn("user", "q")
    rows = [{"messages": [question, turn("assistant", **fields)]} for fields, _, _ in ANSWERS]
    rows.append(chat("q", "PLAIN"))
    prepared = prepare_rows(rows, tokenizer, skip_bad_rows=True)
    dropped = prepare_rows(rows, tokenizer, drop_reasoning=True)
    ((plain_prompt, plain),) = lessons(tokenizer, prepared, len(ANSWERS))
    assert plain_prompt == served(tokenizer, path, [question])
    for number, (fields, reasons, text) in enumerate(ANSWERS):
        as_any_text = [(plain_prompt, plain.replace("PLAIN", text))]
        assert lessons(tokenizer, dropped, number) == as_any_text
        found = lessons(tokenizer, prepared, number)
        if not reasons:
            assert found == as_any_text
        elif found:
            ((prompt, answer),) = found
            assert prompt == served(tokenizer, path, [question], thinks=True)
            assert re.search(f"{re.escape(THOUGHT)}.+{re.escape(text)}", answer, re.DOTALL)
        else:
            assert "reasoning_content" in fields and "</think>" not in tokenizer.chat_template
    assert all("leaves out an answer's reasoning" in problem for _, problem in prepared.summary.problems)


@pytest.mark.parametrize("path", TEMPLATES)
def test_as_history_it_is_what_a_server_renders(path, prepare_rows):
    """Some templates cut the earlier answer at the tag, and then a server does too."""
    tokenizer, row = tokenizer_for(path), chat("q", CODE, "r", "Last.")
    first, last = lessons(tokenizer, prepare_rows([row], tokenizer), 0)
    assert first[0] == served(tokenizer, path, row["messages"][:1]) and CODE in first[1]
    assert last[0] == served(tokenizer, path, row["messages"][:3]) and "Last." in last[1]


@pytest.mark.parametrize("path", [case for case in TEMPLATES if "think>" in case.values[0].read_text("utf-8")])
def test_a_template_that_knows_the_tags_teaches_reasoning_inside_one_pair(path, prepare_rows):
    tokenizer = tokenizer_for(path)
    messages = [
        *(turn("user", "QUERY"), turn("assistant", "ONE", reasoning_content="FIRST")),
        *(turn("user", "QUERY"), turn("assistant", "TWO", reasoning_content="SECOND")),
    ]
    found = lessons(tokenizer, prepare_rows([{"messages": messages}], tokenizer), 0)
    for (prompt, answer), index in zip(found, (1, 3), strict=True):
        assert prompt == served(tokenizer, path, messages[:index], thinks=True)
        own_turn = prompt.rpartition("QUERY")[2] + answer
        parts = ["<think>", messages[index]["reasoning_content"], "</think>", messages[index]["content"]]
        assert re.findall("</?think>|FIRST|SECOND|ONE|TWO", own_turn) == parts


@pytest.mark.parametrize(
    ("name", "rows", "prompt_end", "answer"),
    [
        ("deepseek_r1_distill", [REASONED, INLINE, UNOPENED], "<think>\n", f"why\n</think>\n\na{END}"),
        ("deepseek_r1_distill_v2", [REASONED, INLINE, UNOPENED], "｜>", f"<think>\nwhy\n</think>\n\na{END}"),
        ("deepseekv3_v5", [REASONED, INLINE, UNOPENED], "<think>", f"why</think>a{END}"),
        ("deepseekv3_v5_training", [REASONED, INLINE], "｜><think>", f"\nwhy\n</think>\n\na{END}"),
        ("deepseekv3_v5_training", [UNOPENED], "｜><think>", f"why\n</think>\n\na{END}"),
        ("olmo3_think", [REASONED, INLINE], "assistant\n<think>", "\nwhy\n</think>\n\na</s>"),
        ("lfm2_v3", [REASONED, INLINE], "assistant\n", "<think>\nwhy\n</think>\n\na<|im_end|>"),
    ],
)
def test_reasoning_is_written_inline_as_the_model_writes_it(prepare_rows, name, rows, prompt_end, answer):
    tokenizer = tokenizer_for(trl_template(name))
    prepared = prepare_rows(rows, tokenizer)
    for number in range(len(rows)):
        ((prompt, written),) = lessons(tokenizer, prepared, number)
        assert prompt.endswith(prompt_end) and written == answer


def test_inline_reasoning_has_no_room_with_thinking_off(prepare_rows):
    with pytest.raises(UserError, match="no room for it"):
        prepare_rows([REASONED], tokenizer_for(trl_template("deepseekv3_v5")), chat_template_kwargs={"thinking": False})


@pytest.mark.parametrize(
    ("name", "row", "cause", "answer"),
    [
        ("llama3", REASONED, "an answer's reasoning", "<think>\nwhy\n</think>\n\na"),
        ("gemma4_v9", REASONED, "an answer's reasoning", "<think>\nwhy\n</think>\n\na"),
        ("gemma4_v10", chat("q", "Open <|channel> so."), "part of an answer's text", "Open <|channel> so."),
    ],
)
def test_the_advice_for_what_a_template_leaves_out_works(prepare_rows, name, row, cause, answer):
    tokenizer = with_tags_of(trl_template(name), byte_level_tokenizer())
    with pytest.raises(UserError, match=f"leaves out {cause}; give --template chatml"):
        prepare_rows([row], tokenizer)
    (example,) = prepare_rows([row], tokenizer, template="chatml").train
    assert learned(tokenizer, example) == [f"{answer}<|im_end|>"]


def test_a_mention_does_not_displace_a_rows_reasoning(prepare_rows):
    tokenizer = tokenizer_for(trl_template("qwen3"))
    row = {"question": "q", "reasoning": "why", "answer": CODE}
    same = {"messages": [turn("user", "q"), turn("assistant", CODE, reasoning_content="why")]}
    assert dump(prepare_rows([row], tokenizer).train) == dump(prepare_rows([same], tokenizer).train)


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "deepseekv3_v5", "olmo3_think", "qwen3"])
def test_every_answer_of_a_long_conversation_keeps_its_text_and_its_prompt(prepare_rows, name):
    path, messages = trl_template(name), []
    tokenizer = tokenizer_for(path)
    for number in range(14):
        fields = {"reasoning_content": f"Thought {number}."} if number % 3 else {}
        text = CODE if number % 4 == 1 else "Yes."
        messages += [turn("user", f"Question {number}?"), turn("assistant", f"Answer {number}: {text}", **fields)]
    found = lessons(tokenizer, prepare_rows([{"messages": messages}], tokenizer), 0)
    answers = dict(found)
    assert len(found) == 14
    for index in range(1, len(messages), 2):
        message = messages[index]
        answer = answers[served(tokenizer, path, messages[:index], thinks="reasoning_content" in message)]
        assert message["content"] in answer and message.get("reasoning_content", "") in answer
