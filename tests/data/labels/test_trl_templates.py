"""Labels on the chat templates that TRL ships, against the generation marks of their `_training` twins."""

import copy
import re

import pytest

from steadytune import UserError
from tests.support.rows import CALL, TOOLS, chat, learned, load, runs, turn
from tests.support.tokenizers import TEMPLATES, byte_level_tokenizer, trl_template, write_internlm2_tokenizer

SHIPPED = sorted(path for path in trl_template("any").parent.glob("*.jinja") if not path.stem.endswith("_training"))
FIXTURES = sorted(TEMPLATES.glob("*.jinja"))
MUST_WORK = re.compile("llama|mistral|qwen|gemma|phi|cohere|deepseekv3|olmo|smollm2|internlm2")
ONE_OF_EACH = "llama3_1 mistral qwen2_5 qwen3 gemma3 phi3 cohere deepseekv3 olmo3_instruct smollm2"
TAG = re.compile(r"<[|｜][^<>\s{}']+>|<[^<>\s{}']+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</?assistant>|<sop>")

# Text in upper case is a prompt, and "answer" and "reason" are the assistant's.
REASONED = [turn("assistant", f"answer{n}", reasoning_content=f"reason{n}") for n in (1, 2)]
ALWAYS = [
    chat("QUERY1", "answer1"),
    chat("QUERY1", "answer1", "QUERY2", "answer2", "QUERY3", "answer3"),
    chat(" QUERY1 ", " answer1 🙂你好.\n", "QUERY2 quotes answer1 and answer2", "\nanswer2 "),
    chat("QUERY1", "<think>\nreason1\n</think>\n\nanswer1", "QUERY2", "<think>\nreason2\n</think>\n\nanswer2"),
    {"messages": [turn("user", "QUERY1"), REASONED[0], turn("user", "QUERY2"), REASONED[1]]},
]
WHERE_SUPPORTED = [
    chat("QUERY1", "answer1", "QUERY2", "answer2", system="RULES"),
    {
        "messages": [
            turn("user", "QUERY1"),
            turn("assistant", "", tool_calls=[CALL]),
            turn("tool", "RESULT", name="add", tool_call_id=CALL["id"]),
            turn("assistant", "answer1"),
        ],
        "tools": TOOLS,
    },
]
ROWS = ALWAYS + WHERE_SUPPORTED


@pytest.fixture(scope="module")
def bases(tmp_path_factory, llama):
    folder = write_internlm2_tokenizer(tmp_path_factory.mktemp("pieces"), add_dummy_prefix=True)
    return {"bytes": byte_level_tokenizer(special=()), "pieces": load(folder), "llama": llama}


def answer_and_end(text):
    """Twins differ among themselves on white space, on the reasoning block and on an EOS after the end token."""
    return re.sub(r"(?<=\|>)\s*</s>$", "", text.rpartition("</think>")[2].strip())


def check_row(tokenizer, path, row, examples):
    """Whether the template has a twin that renders this row the same, and so was compared."""
    render = {"conversation": row["messages"], "tools": row.get("tools")}
    ids = tokenizer.apply_chat_template(**render, chat_template=path.read_text("utf-8"))["input_ids"]
    assert examples[-1].input_ids.tolist() == ids
    assert ids[:2] != [tokenizer.bos_token_id] * 2

    ours = [run for example in examples for run in learned(tokenizer, example)]
    answers = [message for message in row["messages"] if message["role"] == "assistant"]
    added = tuple(tokenizer.decode(index) for index in tokenizer.added_tokens_decoder)
    assert len(ours) == len(answers)
    for run, answer in zip(ours, answers, strict=True):
        assert re.findall(r"answer\d", run) == re.findall(r"answer\d", answer["content"])
        assert ("add" in run) == ("tool_calls" in answer)
        assert not re.search("QUERY|RULES|RESULT", run)
        assert run.endswith(added)
    if "reason2" in tokenizer.decode(ids):
        assert "reason2" in ours[-1]

    twin = path.with_stem(path.stem + "_training")
    if not twin.exists():
        return False
    marked = tokenizer.apply_chat_template(
        **render, chat_template=twin.read_text("utf-8"), return_assistant_tokens_mask=True
    )
    if marked["input_ids"] != ids:
        return False
    theirs, in_whole = runs(tokenizer, ids, marked["assistant_masks"]), learned(tokenizer, examples[-1])
    assert len(theirs) == len(answers)
    assert list(map(answer_and_end, in_whole)) == list(map(answer_and_end, theirs[-len(in_whole) :]))
    return True


CASES = [(path, kind) for path in SHIPPED + FIXTURES for kind in ("bytes", "pieces")]
CASES += [(path, "llama") for path in (*map(trl_template, ONE_OF_EACH.split()), *FIXTURES)]


@pytest.mark.parametrize(("path", "kind"), CASES, ids=lambda value: getattr(value, "stem", value))
def test_template_agrees_or_is_refused(path, kind, bases, prepare_rows, record_property):
    tokenizer = copy.deepcopy(bases[kind])
    if path.stem != "llama2":  # Its [INST] is ordinary text.
        tokenizer.add_tokens(sorted(set(TAG.findall(path.read_text("utf-8")))), special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    try:
        prepared = prepare_rows(ROWS, tokenizer, template=path, skip_bad_rows=True)
    except UserError as error:
        assert not MUST_WORK.match(path.stem)
        assert re.search("writes no end token|given each as a string|has no attribute 'text'", str(error))
        record_property("outcome", "refused")
        return

    assert set(prepared.train.rows) >= set(range(len(ALWAYS)))
    assert all(re.search("would drop the|fails: ", problem) for _, problem in prepared.summary.problems)
    compared = [
        check_row(tokenizer, path, ROWS[row], [example for example in prepared.train if example.row == row])
        for row in sorted(set(prepared.train.rows))
    ]
    assert prepared.train[0].labels[prepared.train[0].labels != -100][-1] in prepared.stop_token_ids
    record_property("outcome", "agrees" if any(compared) else "no twin with the same text")
