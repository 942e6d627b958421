"""Work grows in step with the turns. It is counted in messages rendered, which does not depend on the machine."""

import pytest

from steadytune.data.labels import answers
from steadytune.data.labels.chat_format import ChatFormat
from tests.support.rows import CALL, TOOLS, chat, dump, learned, turn
from tests.support.tokenizers import byte_level_tokenizer, trl_template


def tool_loop(calls, task="q"):
    messages = [turn("user", task)]
    for number in range(calls):
        call = {**CALL, "function": {"name": "add", "arguments": {"a": number}}}
        messages += [turn("assistant", "", tool_calls=[call]), turn("tool", str(number), tool_call_id=CALL["id"])]
    return {"messages": [*messages, turn("assistant", "done")], "tools": TOOLS}


@pytest.fixture
def work(monkeypatch, prepare_rows):
    render, rendered = ChatFormat.render, []

    def counting(self, messages, *args, **options):
        rendered.append(len(messages))
        return render(self, messages, *args, **options)

    def run(row, **flags):
        rendered.clear()
        prepare_rows([row], **flags)
        return sum(rendered)

    monkeypatch.setattr(ChatFormat, "render", counting)
    return run


@pytest.mark.parametrize(("template", "max_length"), [("qwen2_5", 2048), ("qwen2_5", 1_000_000), ("qwen3", 2048)])
def test_ten_times_the_turns(work, template, max_length):
    few, many = (work(tool_loop(calls), template=trl_template(template), max_length=max_length) for calls in (30, 300))
    assert many <= 12 * few


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "mistral", "gptoss", "deepseekv3"])
@pytest.mark.parametrize("max_length", [1500, 100_000])
def test_the_short_cuts_change_no_label(prepare_rows, monkeypatch, name, max_length):
    row = tool_loop(12)
    row["messages"] += tool_loop(4, "Again.")["messages"]
    flags = {"template": trl_template(name), "max_length": max_length, "skip_bad_rows": True}
    rows = [chat("q", "a"), row, chat(*map(str, range(40)))]
    quick = dump(prepare_rows(rows, **flags).train)
    monkeypatch.setattr(answers, "_FEW_MESSAGES", 10_000)
    assert quick == dump(prepare_rows(rows, **flags, overwrite_cache=True).train)


def test_control_tokens_as_text_do_not_shorten_the_reach(prepare_rows):
    tokenizer, row = byte_level_tokenizer(), chat(*["<|im_end|>" * 4, "a"] * 40)
    (whole,) = prepare_rows([row], tokenizer, template="chatml").train
    (example,) = prepare_rows([row], tokenizer, template="chatml", max_length=len(whole.input_ids)).train
    assert len(learned(tokenizer, example)) == 40
