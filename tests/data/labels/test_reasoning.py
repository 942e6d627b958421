"""What reasoning models are taught, spelled out, and the template arguments that decide it."""

import pytest

from steadytune import UserError
from steadytune.report.data import describe_data
from tests.support.rows import CALL, TOOLS, chat, learned, taught, turn
from tests.support.tokenizers import byte_level_tokenizer, trl_template, with_tags_of

PLAIN, TWICE, INLINE = chat("q", "a"), chat("q", "a", "q", "b"), chat("q", "<think>\nwhy\n</think>\n\na")
REASONED = {"messages": [turn("user", "q"), turn("assistant", "a", reasoning_content="why")]}
CALLING = {
    "tools": TOOLS,
    "messages": [
        turn("user", "q"),
        turn("assistant", "", reasoning_content="why", tool_calls=[CALL]),
        turn("tool", "2"),
        turn("assistant", "a"),
    ],
}
UNOPENED, MENTION = chat("q", "why\n</think>\n\na"), chat("q", "write </think> last")
RAW = chat("q", "<|channel>thought\nwhy\n<channel|>a")
REMARK = turn("assistant", "Let me see.", reasoning_content="first", tool_calls=[CALL])
AFTER_A_REMARK = {"tools": TOOLS, "messages": [turn("user", "q"), REMARK, turn("tool", "2"), REASONED["messages"][1]]}
BLANK = {"messages": [turn("user", "q"), turn("assistant", "a", reasoning_content=" \n")]}
IN_BOTH = {"messages": [turn("user", "q"), INLINE["messages"][1] | {"reasoning_content": "why"}]}
FINAL = "<|channel|>final<|message|>a<|return|>"


@pytest.fixture
def under(prepare_rows):
    def run(name, rows, **flags):
        tokenizer = with_tags_of(trl_template(name), byte_level_tokenizer(special=()))
        return tokenizer, prepare_rows(rows, tokenizer, **flags)

    return run


def texts(tokenizer, prepared):
    return [tuple(map(tokenizer.decode, run)) for example in prepared.train for run in taught(example)]


@pytest.mark.parametrize(
    ("name", "row", "in_prompt", "answer"),
    [
        ("gemma4_v9", PLAIN, "model\n<|channel>thought\n<channel|>", "a<turn|>"),
        ("gemma4_v10", REASONED, "<|think|>", "<|channel>thought\nwhy\n<channel|>a<turn|>"),
        ("gemma4_v10", INLINE, "<|think|>", "<|channel>thought\nwhy\n<channel|>a<turn|>"),
        ("gemma4_v10", UNOPENED, "<|think|>", "<|channel>thought\nwhy\n<channel|>a<turn|>"),
        ("gemma4_v10", RAW, "<|think|>", "<|channel>thought\nwhy\n<channel|>a<turn|>"),
        ("gemma4_v10", MENTION, "thought\n<channel|>", "write </think> last<turn|>"),
        ("gemma4_v10", AFTER_A_REMARK, "see.<turn|>\n<|channel>thought\n", "why\n<channel|>a<turn|>"),
        ("mistral_medium_3_5", chat("q", "[THINK]why[/THINK]a"), '"high"', "[THINK]why[/THINK]a</s>"),
        ("qwen3", BLANK, "<think>\n\n</think>\n\n", "a<|im_end|>"),
        ("qwen3", IN_BOTH, "assistant\n", "<think>\nwhy\n</think>\n\na<|im_end|>"),
        ("qwen3_5_think", PLAIN, "<think>\n\n</think>\n\n", "a<|im_end|>"),
        ("qwen3_5_nothink", INLINE, "assistant\n<think>\n", "why\n</think>\n\na<|im_end|>"),
        ("mistral_medium_3_5", REASONED, '"high"', "[THINK]why[/THINK]a</s>"),
        ("gptoss", PLAIN | {"chat_template_kwargs": {"reasoning_effort": "high"}}, "Reasoning: high", FINAL),
        ("gptoss", PLAIN, "Reasoning: medium", FINAL),
        ("gptoss", CALLING, "analysis<|message|>why<|end|>", FINAL),
        ("glm4moe", PLAIN, "<|assistant|>\n<think></think>", "\na<|user|>"),
        ("deepseek_r1_distill", PLAIN, "<think>\n", "\n</think>\n\na<｜end▁of▁sentence｜>"),
    ],
)
def test_the_last_answer(under, name, row, in_prompt, answer):
    prompt, written = texts(*under(name, [row]))[-1]
    assert in_prompt in prompt and written == answer


@pytest.mark.parametrize(
    ("name", "stops", "examples"), [("gptoss", "<|return|> <|call|>", 2), ("glm4moe", "<|user|> <|observation|>", 1)]
)
def test_every_answer_ends_at_a_stop(under, name, stops, examples):
    tokenizer, prepared = under(name, [TWICE])
    assert tokenizer.convert_ids_to_tokens(prepared.stop_token_ids) == stops.split()
    assert [answer.endswith(stops.split()[0]) for _, answer in texts(tokenizer, prepared)] == [True, True]
    assert len(prepared.train) == examples


def test_a_loop_of_calls_in_an_earlier_turn_is_one_example(under):
    call = [turn("assistant", "", reasoning_content="why", tool_calls=[CALL]), turn("tool", "2")]
    messages = [turn("user", "q"), *call * 3, REASONED["messages"][1], *REASONED["messages"]]
    tokenizer, prepared = under("qwen3", [{"messages": messages, "tools": TOOLS}])
    assert [len(learned(tokenizer, example)) for example in prepared.train] == [4, 1]


def test_the_switch_is_set_from_the_answers_and_reported(under):
    tokenizer, prepared = under("qwen3", [PLAIN, REASONED, PLAIN])
    assert prepared.chat_template_kwargs == {"enable_thinking": False}
    report = describe_data(prepared, tokenizer, full=False, colour=False)
    assert '{"enable_thinking": true} for 1 answer with reasoning, {"enable_thinking": false} for 2 answers' in report


def test_a_row_wins_over_the_flag_and_the_flag_over_the_answer(under):
    rows = [PLAIN, PLAIN | {"chat_template_kwargs": {"enable_thinking": False}}]
    tokenizer, prepared = under("qwen3_5_think", rows, chat_template_kwargs={"enable_thinking": True})
    assert [answer for _, answer in texts(tokenizer, prepared)] == ["\n</think>\n\na<|im_end|>", "a<|im_end|>"]
    assert prepared.thinking == []


@pytest.mark.parametrize(
    ("kwargs", "cause"), [({"enable_thinking": False}, "no room for it"), ({"tools": []}, 'cannot set "tools"')]
)
def test_arguments_that_contradict_the_row(under, kwargs, cause):
    with pytest.raises(UserError, match=cause):
        under("qwen3", [REASONED | {"chat_template_kwargs": kwargs}])


def test_another_templates_switch_does_not_put_reasoning_under_the_thinking_off_prompt(under):
    with pytest.raises(UserError, match=r'on only with {"reasoning_effort": "high"}'):
        under("mistral_medium_3_5", [REASONED], chat_template_kwargs={"enable_thinking": True})


def test_an_answer_that_the_template_cuts_at_its_own_tag_is_refused(under):
    with pytest.raises(UserError, match="leaves out"):
        under("gemma4_v10", [chat("q", "A thought opens with <|channel> and a name.")])


def test_drop_reasoning_takes_every_spelling_and_spares_a_mention(under):
    dropped = texts(*under("gemma4_v10", [REASONED, INLINE, UNOPENED, RAW, MENTION], drop_reasoning=True))
    assert [answer for _, answer in dropped] == ["a<turn|>"] * 4 + ["write </think> last<turn|>"]


def test_train_on_all_keeps_the_served_prompt_and_the_marks(under):
    row = {"messages": [turn("user", "q"), turn("assistant", "bad", weight=0), *PLAIN["messages"]]}
    tokenizer, prepared = under("gemma4_v9", [row], train_on="all")
    (example,) = prepared.train
    ((_, question),) = prepared.questions()
    assert tokenizer.decode(question.prompt_ids).endswith("thought\n<channel|>")
    assert question.prompt_ids.tolist() == example.input_ids[: len(question.prompt_ids)].tolist()
    assert "bad" not in "".join(learned(tokenizer, example)) and len(learned(tokenizer, example)) == 2


def test_a_greeting_is_context(under):
    row = {"messages": [turn("assistant", "Welcome."), *PLAIN["messages"]]}
    assert [answer for _, answer in texts(*under("qwen2_5", [row]))] == ["a<|im_end|>"]
    assert "Welcome." in texts(*under("qwen2_5", [row], train_on="all"))[0][1]


@pytest.mark.parametrize(("prompts", "common"), [(["s", "s"], "s"), (["s", "t"], None), (["s", None], None)])
def test_the_system_prompt_that_every_row_has(prepare_rows, prompts, common):
    assert prepare_rows([chat("q", "a", system=prompt) for prompt in prompts]).system_prompt == common
