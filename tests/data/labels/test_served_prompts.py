"""The one rule, on random conversations under every template that TRL ships and ours.

Each answer follows exactly the tokens that stock `apply_chat_template` gives a server, has loss from there to a stop
token, and nothing else has loss.
"""

import json
import random
import re
from itertools import count
from pathlib import Path

import pytest

from steadytune import UserError
from steadytune.data import labels
from tests.support.rows import TOOLS, load, taught, turn
from tests.support.tokenizers import (
    TEMPLATES,
    byte_level_tokenizer,
    trl_template,
    with_tags_of,
    write_internlm2_tokenizer,
)

SHIPPED = sorted(path for path in trl_template("any").parent.glob("*.jinja") if not path.stem.endswith("_training"))
OURS = sorted([*TEMPLATES.glob("*.jinja"), *(Path(labels.__file__).parent / "built_in").glob("*.jinja")])
QUICK = "gemma4_v9 gemma4_v10 glm4moe gptoss mistral_medium_3_5 qwen3 qwen3_5_think deepseek_r1_distill llama3_1 none"
NEED_PARTS = ("idefics2", "idefics3", "llava_next", "smolvlm")  # They take a message only as a list of parts.
WORD = re.compile(r"(?:QUERY|RULES|RESULT|answer|reason|call)\d+")


def conversation(rng, reasoning, tools, exchanges=(1, 3), most_calls=2):
    """Text in upper case is never the assistant's. The edges of a text may join the template's in one token."""
    numbers = count()

    def text(word):
        return rng.choice(["", "", " ", "\n", "(", "你"]) + f"{word}{next(numbers)}" + rng.choice(["", ".", " ", "\n"])

    def answer(content, **fields):
        thought = {"reasoning_content": f"reason{next(numbers)}"} if reasoning and rng.random() < 0.6 else {}
        return turn("assistant", content, **thought, **fields)

    messages = [turn("system", text("RULES"))] if rng.random() < 0.3 else []
    for _ in range(rng.randint(*exchanges)):
        messages.append(turn("user", text("QUERY")))
        for _ in range(rng.randint(0, most_calls) if tools else 0):
            name, function = f"id{next(numbers):07d}", {"name": "add", "arguments": {"a": f"call{next(numbers)}"}}
            messages.append(answer("", tool_calls=[{"id": name, "type": "function", "function": function}]))
            messages.append(turn("tool", text("RESULT"), name="add", tool_call_id=name))
        messages.append(answer(text("answer")))
    row = {"messages": messages, "tools": TOOLS} if tools else {"messages": messages}
    if rng.random() < 0.2:
        row["chat_template_kwargs"] = {"enable_thinking": True, "reasoning_effort": "high"}
    return row


def switch(path, thinks):
    """What each family's documentation says to send."""
    if path.stem.startswith(("mistral_medium", "inkling")):
        return (
            {"reasoning_effort": "none"} if not thinks else {"reasoning_effort": "high"} if "mis" in path.stem else {}
        )
    return {"thinking" if path.stem.startswith("deepseekv3") else "enable_thinking": thinks}


def served_prompts(tokenizer, path, row, index):
    """With a call's arguments as an object, and as the text that some templates need."""
    kwargs = row.get("chat_template_kwargs") or switch(path, "reasoning_content" in row["messages"][index])
    for as_text in (False, True):
        history = json.loads(json.dumps(row["messages"][:index]))
        for message in history:
            if "reasoning_content" in message:
                message["thinking"] = message["reasoning_content"]
            for call in message.get("tool_calls", []) if as_text else []:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        try:
            yield tokenizer.apply_chat_template(
                history, row.get("tools"), add_generation_prompt=True, **kwargs
            ).input_ids
        except Exception:
            continue


def check_row(tokenizer, path, row, examples, stops):
    """Returns each answer's prompt, by its index."""
    messages, prompts = row["messages"], {}
    runs = [run for example in examples for run in taught(example)]
    by_words = {tuple(WORD.findall(tokenizer.decode(answer))): (prompt, answer) for prompt, answer in runs}
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    assert len(runs) == len(answers)
    for index in answers:
        message = messages[index]
        parts = [message.get("reasoning_content", ""), message["content"], str(message.get("tool_calls"))]
        prompt, answer = by_words[tuple(WORD.findall(" ".join(parts)))]
        assert prompt in served_prompts(tokenizer, path, row, index)
        assert [token in stops for token in answer] == [False] * (len(answer) - 1) + [True]
        assert message["content"].strip() in tokenizer.decode(answer)
        turn_text = WORD.split(tokenizer.decode(prompt))[-1] + tokenizer.decode(answer)
        assert turn_text.count("<think>") <= turn_text.count("</think>")
        prompts[index] = prompt
    assert runs[-1] == (prompt, answer)
    return prompts


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = write_internlm2_tokenizer(tmp_path_factory.mktemp("pieces"), add_dummy_prefix=True)
    return {"bytes": byte_level_tokenizer(special=()), "pieces": load(folder)}


CASES = [
    pytest.param(path, kind, marks=[] if path.stem in QUICK.split() else pytest.mark.full, id=f"{path.stem}-{kind}")
    for path in SHIPPED + OURS
    for kind in ("bytes", "pieces")
]


@pytest.mark.parametrize(("path", "kind"), CASES)
def test_each_answer_follows_its_served_prompt(path, kind, bases, prepare_rows):
    tokenizer, rng = with_tags_of(path, bases[kind]), random.Random(path.stem + kind)
    rows = [conversation(rng, reasoning, tools) for tools in (0, 1) for reasoning in (0, 1) for _ in range(5)]
    if path.stem in NEED_PARTS:
        with pytest.raises(UserError, match="Cannot train with --template"):
            prepare_rows(rows, tokenizer)
        return
    prepared = prepare_rows(rows, tokenizer, skip_bad_rows=True)
    causes = "would drop the|leaves out an answer's reasoning|fails: |turns thinking on only with"
    assert [problem for _, problem in prepared.summary.problems if not re.search(causes, problem)] == []
    kept = sorted(set(prepared.train.rows.tolist()))
    for number, row in enumerate(rows[:5]):  # A template may refuse a system message or an argument's value.
        assert number in kept or row["messages"][0]["role"] == "system" or "chat_template_kwargs" in row
    if re.match(r"gemma4_v10|glm|gptoss|mistral_medium|qwen3(_5|$)", path.stem):
        assert len(kept) == len(rows)
    questions = list(prepared.questions())
    for number in kept:
        own = (prepared.train.rows == number).nonzero()[0]
        examples = [prepared.train[index] for index in own]
        prompts = check_row(tokenizer, path, rows[number], examples, prepared.stop_token_ids)
        asked = [question for row, question in questions if row == number]  # What `steadytune eval` generates from.
        assert {question.turn: question.prompt_ids.tolist() for question in asked} == prompts
        assert all(rows[number]["messages"][each.turn]["content"].strip() in each.answer for each in asked)
