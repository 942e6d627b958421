"""Work grows in step with the turns, and the short cuts change no token.

Work is counted in messages rendered, characters tokenized and bytes stored, which do not depend on the machine.
"""

import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from tokenizers import AddedToken

from steadytune import RunError, UserError
from steadytune.data.labels import tokenizing
from steadytune.data.labels.chat_format import ChatFormat
from steadytune.data.labels.tokenizing import TextTokenizer
from tests.data.labels.test_served_prompts import NEED_PARTS, SHIPPED, check_row, conversation
from tests.support.rows import CALL, TOOLS, chat, dump, learned, load, taught, turn
from tests.support.tokenizers import byte_level_tokenizer, trl_template, with_tags_of, write_internlm2_tokenizer

REWRITING = ("qwen3", "gptoss", "gemma4_v10", "lfm2_2_5_v4")


def tool_loop(calls, task="q"):
    messages = [turn("user", task)]
    for number in range(calls):
        call = {**CALL, "function": {"name": "add", "arguments": {"a": number}}}
        messages += [turn("assistant", "", tool_calls=[call]), turn("tool", str(number), tool_call_id=CALL["id"])]
    return {"messages": [*messages, turn("assistant", "done")], "tools": TOOLS}


def long_chat(exchanges, thought=""):
    row = chat(*(f"This is turn {number} of a long chat, which goes on and on." for number in range(2 * exchanges)))
    for answer in row["messages"][1::2] if thought else []:
        answer["reasoning_content"] = thought
    return row


def tokenizer_of(name):
    return with_tags_of(trl_template(name), byte_level_tokenizer(special=()))


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    return load(write_internlm2_tokenizer(tmp_path_factory.mktemp("pieces"), add_dummy_prefix=True))


@pytest.fixture
def work(monkeypatch):
    done, render, encode = Counter(), ChatFormat.render, TextTokenizer._encode

    def counting_render(self, messages, *args, **options):
        done["rendered"] += len(messages)
        return render(self, messages, *args, **options)

    def counting_encode(self, text, escaped):
        done["tokenized"] += len(text)
        return encode(self, text, escaped)

    monkeypatch.setattr(ChatFormat, "render", counting_render)
    monkeypatch.setattr(TextTokenizer, "_encode", counting_encode)
    return done


def check_prompts(examples, tokenizer, row):
    prompts = [prompt for example in examples for prompt, _ in taught(example)]
    histories = [row["messages"][:index] for index in range(1, len(row["messages"]), 2)]
    assert sorted(prompts) == sorted(tokenizer.apply_chat_template(histories, add_generation_prompt=True).input_ids)


def marked_out(exchanges):
    row = long_chat(exchanges)
    for answer in row["messages"][1:-1:2]:
        answer["weight"] = 0
    return row


@pytest.mark.parametrize(
    ("name", "row_of", "flags"),
    [
        ("qwen2_5", tool_loop, {}),
        ("qwen2_5", marked_out, {"train_on": "all"}),
        ("qwen3", long_chat, {}),
        ("qwen3", tool_loop, {"max_length": 2048}),
        ("qwen3", tool_loop, {}),
        ("gptoss", lambda exchanges: long_chat(exchanges, "Hm."), {}),
        ("gemma4_v10", tool_loop, {}),
    ],
)
def test_four_times_the_turns(work, prepare_rows, tmp_path, name, row_of, flags):
    tokenizer, costs = tokenizer_of(name), []
    for size in (25, 100):
        work.clear()
        prepare_rows([row_of(size)], tokenizer, cache_dir=str(tmp_path / str(size)), **flags)
        (file,) = (tmp_path / str(size)).rglob("*.arrow")
        costs.append(work + Counter(stored=file.stat().st_size))
    few, many = costs
    assert {kind: many[kind] / few[kind] for kind in many if many[kind] > 6 * few[kind]} == {}


def test_the_examples_of_a_row_are_never_all_in_memory(prepare_rows):
    tokenizer, row = tokenizer_of("qwen3"), chat(*["Some words. " * 100, "Yes."] * 100)
    prepare_rows([chat("q", "a")], tokenizer)  # Imports and compiles what is needed.
    tracemalloc.start()
    try:
        examples = prepare_rows([row], tokenizer).train
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * examples.lengths.sum()  # Their ids alone.


def test_a_row_past_the_context_is_refused_on_its_last_answer(work, prepare_rows):
    tokenizer, row = tokenizer_of("qwen3"), long_chat(100)
    length = len(tokenizer.apply_chat_template(row["messages"]).input_ids)
    with pytest.raises(UserError, match=f"it has {length:,} tokens"):
        prepare_rows([row], tokenizer, context=length // 2)
    assert work["rendered"] < 5 * len(row["messages"])


@pytest.mark.parametrize("long_turn", [1, -1])
def test_a_row_is_refused_only_if_one_of_its_examples_is_too_long(prepare_rows, long_turn):
    tokenizer, row = tokenizer_of("qwen3"), long_chat(12, "Let me think. " * 30)
    row["messages"][long_turn]["reasoning_content"] *= 10
    row["messages"].append(turn("user", "Nobody answers this. " * 500))
    whole = prepare_rows([row], tokenizer).train
    longest = int(whole.lengths.max())
    assert dump(prepare_rows([row], tokenizer, context=longest).train) == dump(whole)
    with pytest.raises(UserError, match=f"it has {longest:,} tokens"):
        prepare_rows([row], tokenizer, context=longest - 1)


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, marks=[] if path.stem in REWRITING else pytest.mark.full, id=path.stem)
        for path in SHIPPED
        if path.stem not in NEED_PARTS
    ],
)
def test_each_answer_of_a_long_row_follows_its_served_prompt(prepare_rows, monkeypatch, path):
    monkeypatch.setattr(tokenizing, "_BLOCK_CHARS", 50)
    tokenizer, rng = tokenizer_of(path.stem), random.Random(path.stem)
    rows = [conversation(rng, reasoning, False, exchanges=(20, 24)) for reasoning in (False, True)]
    rows += [conversation(rng, reasoning, True, exchanges=(4, 4), most_calls=12) for reasoning in (False, True)]
    prepared = prepare_rows([*rows, chat("q", "a")], tokenizer, skip_bad_rows=True)
    assert path.stem not in REWRITING or not prepared.summary.problems
    for number, row in enumerate(rows):
        if examples := [example for example in prepared.train if example.row == number]:
            check_row(tokenizer, path, row, examples, prepared.stop_token_ids)


@pytest.mark.parametrize(
    "content",
    [
        "{{ loop.index }}. {{ m.content }}",
        "{{ m.content if loop.revindex < 15 or m.role == 'assistant' else m.content[:-8] ~ m.content[-8:]|upper }}",
        "{{ m.content }}{{ '!' if loop.index == 21 and messages|length > 40 else '' }}",
        "{{ m.content }}{{ '!' if m.role == 'user' and 'turn 20 ' in messages|map(attribute='content')|join else '' }}",
    ],
    ids=["numbers", "far_back", "one_turn", "one_word"],
)
def test_a_template_that_depends_on_the_middle_gets_all_of_it(prepare_rows, content):
    tokenizer, row = byte_level_tokenizer(), long_chat(30)
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n" + content + "<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    check_prompts(prepare_rows([row], tokenizer).train, tokenizer, row)


@pytest.mark.parametrize(("on", "off"), [("<think>", ""), ("", "<think></think>")])
def test_a_switch_in_the_users_text_holds_until_the_next(prepare_rows, on, off):
    tokenizer, row = with_tags_of(trl_template("qwen3"), byte_level_tokenizer()), long_chat(40)
    row["messages"][38]["content"] += " /off"
    row["messages"][62]["content"] += " /on"
    tokenizer.chat_template = (
        "{% set ns = namespace(on=true) %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>"
        "{% if '/o' in m.content %}{% set ns.on = '/on' in m.content %}{% endif %}{% endfor %}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{{{{ '{on}' if ns.on else '{off}' }}}}{{% endif %}}"
    )
    check_prompts(prepare_rows([row], tokenizer).train, tokenizer, row)


@pytest.mark.parametrize(
    "options", [{}, {"lstrip": True}, {"rstrip": True}, {"single_word": True}, {"normalized": True}], ids=str
)
@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_blocks_give_the_tokens_of_the_whole_text(pieces, monkeypatch, kind, options):
    monkeypatch.setattr(tokenizing, "_BLOCK_CHARS", 10)
    tokenizer = with_tags_of(trl_template("llama3"), pieces if kind == "pieces" else byte_level_tokenizer())
    tokenizer.add_tokens([AddedToken("<|t|>", special=True, **{"normalized": False, **options}), "a<|t|>", "<|t|>b"])
    ours, rng = TextTokenizer(tokenizer, {"<|t|>", "</s>"}, None), random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices(["<|t|>", "</s>", " ", "\n", "a", "b", " word", "你"], k=20))
        assert list(ours.truncated(text, escaped=False).ids) == tokenizer(text, add_special_tokens=False).input_ids


def test_damage_to_a_shared_prefix_is_found_in_each_example_that_has_it(prepare_rows, tmp_path):
    examples = prepare_rows([long_chat(30)], tokenizer_of("qwen3"), cache_dir=str(tmp_path)).train
    (file,) = tmp_path.rglob("*.arrow")
    block = examples[29].input_ids[256:512].astype(np.int32).tobytes()
    with file.open("r+b") as opened:
        opened.seek(file.read_bytes().rindex(block))
        opened.write(b"\xff\xff")
    for index in (20, 29):
        with pytest.raises(RunError, match="damaged during the run"):
            examples[index]


def test_control_tokens_as_text_do_not_shorten_the_reach(prepare_rows):
    tokenizer, row = byte_level_tokenizer(), chat(*["<|im_end|>" * 4, "a"] * 40)
    (whole,) = prepare_rows([row], tokenizer, template="chatml").train
    (example,) = prepare_rows([row], tokenizer, template="chatml", max_length=len(whole.input_ids)).train
    assert len(learned(tokenizer, example)) == 40
