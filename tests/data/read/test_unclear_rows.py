"""A field that may change the labels is honoured, or stops the run with advice that works."""

import re
import shlex

import pytest

from steadytune import UserError
from tests.support.rows import ADD, CALL, chat, dump, learned, turn
from tests.support.tokenizers import byte_level_tokenizer, trl_template, with_tags_of


@pytest.fixture(scope="module")
def qwen():
    return with_tags_of(trl_template("qwen2_5"), byte_level_tokenizer(special=()))


@pytest.fixture
def advised(prepare_rows, qwen):
    """The values of --columns that the stop offers. Skipping bad rows does not get past it."""

    def run(row, **flags):
        with pytest.raises(UserError, match="line 2: ") as stop:
            prepare_rows([chat("q", "a"), row], qwen, skip_bad_rows=True, **flags)
        return [shlex.split(word)[0] for word in re.findall(r"--columns ('.*?'|\w+=\w+)", str(stop.value))]

    return run


@pytest.fixture
def answers(prepare_rows, qwen):
    def run(row, **flags):
        examples = prepare_rows([row], qwen, **flags).train
        return [text.removesuffix("<|im_end|>") for example in examples for text in learned(qwen, example)]

    return run


def marked(first, second, prompts=None):
    turns = [("user", "q", prompts), ("assistant", "5", first), ("user", "r", prompts), ("assistant", "4", second)]
    return {"messages": [turn(role, text, **fields or {}) for role, text, fields in turns]}


@pytest.mark.parametrize("mark", [{"trainable": False}, {"loss_scale": 0.0}, {"Train": "no"}, {"weight": "0"}])
def test_known_marks(answers, mark):
    assert answers(marked(mark, {})) == ["4"]


@pytest.mark.parametrize("name", ["masked", "is good"])
@pytest.mark.parametrize(("yes", "no"), [(True, False), (1, 0), (1.0, 0.0), ("Yes", "no"), ("1", "0")])
def test_an_unknown_flag_that_differs_between_answers(advised, answers, name, yes, no):
    row = marked({name: yes}, {name: no})
    assert [answers(row, columns=[column]) for column in advised(row)] == [["5"], ["4"], ["5", "4"]]


def test_a_flag_on_one_answer_alone(advised, answers):
    row = marked({"masked": True}, {})
    assert answers(row, columns=advised(row)[1]) == ["4"]


def test_a_flag_that_is_named_for_the_loss_need_not_differ(advised):
    assert advised({"messages": [turn("user", "q"), turn("assistant", "a", masked=True)]})[1] == "no_loss=masked"


def test_a_mark_beside_the_conversation(advised, prepare_rows):
    rows = [{**chat("q", "a"), "weight": weight} for weight in (0.5, 0)]
    assert [prepare_rows(rows, columns=each).train.rows.tolist() for each in advised(rows[1])] == [[0], [0, 1]]
    assert advised({**chat("q", "a"), "loss_mask": [0, 1]}) == ["unused=loss_mask"]


def test_a_flag_in_exchanges_and_on_a_call_that_joins_its_remark(advised):
    assert advised({"conversation": [{"input": "q", "output": "5", "skip": 1}, {"input": "r", "output": "4"}]})
    call = {"from": "function_call", "value": '{"name": "add"}', "skip": 1}
    assert advised({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "5", "skip": 0}, call]})


@pytest.mark.parametrize(
    "row",
    [
        marked({"turn_id": 0}, {"turn_id": 1}),
        marked({"round": 0}, {"round": 1}),
        marked({"source": "web"}, {"source": "book"}),
        marked({"checked": True}, {"checked": True}),
        marked({"votes": 0}, {"votes": 7}),
        marked({}, {}, prompts={"weight": 0}),
    ],
)
def test_ids_sources_and_marks_that_change_nothing_pass(answers, row):
    assert answers(row) == ["5", "4"]


def test_a_loss_mark_on_a_prompt(advised, answers):
    row = marked({"train": False}, {"train": True}, prompts={"train": True})
    assert answers(row, columns=advised(row)) == ["4"]
    assert ["5" in text for text in answers(row, train_on="all")] == [False, False]
    assert advised(marked({}, {}, prompts={"weight": 0}), train_on="all") == ["loss=weight"]


def test_a_query_beside_an_instruction_is_its_input(prepare_rows):
    row = {"instruction": "Be brief.", "response": "3"}
    expected = dump(prepare_rows([{**row, "input": "Pears?"}]).train)
    assert dump(prepare_rows([{**row, "query": "Pears?"}]).train) == expected
    for query in ("brie", 7):
        assert dump(prepare_rows([{**row, "query": query}]).train) == dump(
            prepare_rows([{**row, "input": query}]).train
        )
    named = {"task": "Be brief.", "input": "Pears?", "query": "Other.", "response": "3"}
    assert dump(prepare_rows([named], columns="instruction=task").train) == expected


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Be brief.", "input": "Pears?", "query": "Plums?", "output": "a"},
        {**chat("Pears?", "a"), "context": "A pear is 3."},
        {**chat("Pears?", "a"), "context": [{"text": "A pear is 3."}]},
        {"prompt": [turn("user", "Pears?")], "completion": "a", "input": "A pear is 3."},
    ],
)
def test_a_second_prompt_that_has_no_place(advised, answers, row):
    assert answers(row, columns=advised(row)) == ["a"]


def test_a_field_that_repeats_the_prompt_passes(answers):
    assert answers({**chat("Say:  how many pears?", "a"), "question": "How many pears?", "prompt": "Pears?"}) == ["a"]


def calling(call, tool=ADD):
    return {"messages": [turn("user", "q"), turn("assistant", "", tool_calls=[call])], "tools": [tool]}


@pytest.mark.parametrize(
    "row",
    [
        calling({"id": "x", "type": "tool_use", "name": "add", "input": {"a": 1}}),
        {**calling(CALL), "messages": [turn("user", "q"), {"role": "function_call", "tool_calls": [CALL]}]},
        calling({"name": "add", "arguments": "", "input": {"a": 1}}),
        calling({"function": {"name": "add"}, "arguments": {"a": 1}}),
        calling(CALL, {"name": "add", "description": ADD["description"], "inputSchema": ADD["parameters"]}),
    ],
)
def test_other_spellings_of_calls_and_tools(prepare_rows, qwen, row):
    assert dump(prepare_rows([row], qwen).train) == dump(prepare_rows([calling(CALL)], qwen).train)


def test_unknown_keys_where_the_arguments_or_parameters_are_missing(advised, prepare_rows, qwen):
    def ids(row, **flags):
        return dump(prepare_rows([row], qwen, **flags).train)

    row = calling({"name": "add", "Payload": {"a": 1}})
    renamed, unused = advised(row)
    assert ids(row, columns=renamed) == ids(calling(CALL))
    assert ids(row, columns=unused) == ids(calling({"name": "add"}))
    bare = {"name": "add", "description": ADD["description"]}
    row = calling(CALL, {"type": "function", "function": {**bare, "schema": ADD["parameters"]}})
    renamed, unused = advised(row)
    assert ids(row, columns=renamed) == ids(calling(CALL))
    assert ids(row, columns=unused) == ids(calling(CALL, bare))


@pytest.mark.parametrize("template", ["qwen2_5", "llama3", "mistral", "gemma", "qwen3"])
def test_a_rendered_chat(prepare_rows, template):
    tokenizer = with_tags_of(trl_template(template), byte_level_tokenizer(special=(), add_bos_token=True))
    messages = chat("q", "a")["messages"]
    row = {"text": tokenizer.apply_chat_template(messages, tokenize=False)}
    with pytest.raises(UserError, match=r"--tags_in_text tokens .* --tags_in_text characters"):
        prepare_rows([row, {"text": "Plain."}], tokenizer, skip_bad_rows=True)
    served = tokenizer.apply_chat_template(messages).input_ids
    for text in (row["text"], row["text"].removeprefix(tokenizer.bos_token)):
        prepared = prepare_rows([{"text": text}], tokenizer, tags_in_text="tokens")
        assert dump(prepared.train) == [(0, served, [-100, *served[1:]])]
        assert not prepared.plain_text  # So the export has the template, and stops at its end token.
        assert prepared.stop_token_ids[0] in served
    ids = dump(prepare_rows([row], tokenizer, tags_in_text="characters").train)[0][1]
    assert not set(ids[1:-1]) & set(tokenizer.all_special_ids) and len(ids) > len(served)


def test_a_chat_that_was_rendered_for_a_base_without_a_template(prepare_rows, llama):
    row = {"text": "<s>[INST] q [/INST] a </s>"}
    with pytest.raises(UserError, match="--tags_in_text"):
        prepare_rows([row], llama)
    ids = dump(prepare_rows([row], llama, tags_in_text="tokens").train)[0][1]
    assert ids == llama.encode(row["text"], add_special_tokens=False)
    html = dump(prepare_rows([{"text": "It is <s>4</s> 3."}], llama).train)[0][1]
    assert (html.count(llama.bos_token_id), html.count(llama.eos_token_id)) == (1, 1)


def test_a_rendered_prompt(prepare_rows, qwen):
    row = chat("q", "a")
    prompt = qwen.apply_chat_template(row["messages"][:1], add_generation_prompt=True, tokenize=False)
    with pytest.raises(UserError, match="the prompt holds the template's own tags"):
        prepare_rows([{"prompt": prompt, "completion": "a"}], qwen)
    [(_, ids, labels)] = dump(prepare_rows([row], qwen).train)
    for answer in ("a", "a<|im_end|>\n"):
        prepared = prepare_rows([{"prompt": prompt, "completion": answer}], qwen, tags_in_text="tokens")
        assert dump(prepared.train) == [(0, ids[:-1], labels[:-1])]
    assert prepare_rows([{"prompt": prompt, "completion": "a"}], qwen, tags_in_text="characters").summary.literals
    thought = {"prompt": prompt, "completion": "<think>why</think>a"}
    assert dump(prepare_rows([thought], qwen, tags_in_text="tokens", drop_reasoning=True).train)[0][1] == ids[:-1]
    with pytest.raises(UserError, match="leaves no place for the row's system prompt"):
        prepare_rows([{**thought, "system": "s"}], qwen, tags_in_text="tokens")
