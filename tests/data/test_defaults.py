"""With no flag that says otherwise, nothing of the data is lost or mistaught."""

import pytest

from steadytune import UserError
from steadytune.model.loading.tokenizer import added_token_ids, load_tokenizer
from tests.support.rows import chat, dump, learned, turn
from tests.support.runs import small_run
from tests.support.tokenizers import write_internlm2_tokenizer

LONG = chat("q", "word " * 3000)
REASONED = {"messages": [turn("user", "q"), turn("assistant", "a", reasoning_content="because")]}
INSTRUCTION = {"instruction": "q", "output": "a"}


@pytest.mark.parametrize("context", [None, 100_000])
def test_nothing_is_cut(prepare_rows, tokenizer, context):
    prepared = prepare_rows([chat("q", "a"), LONG], context=context)
    assert prepared.max_length == len(prepared.train[1].input_ids) > 3000
    assert prepared.train[1].labels[-1] == tokenizer.eos_token_id


def test_one_long_row_does_not_size_every_micro_batch(prepare_rows):
    short, long = prepare_rows([chat("q", "a")]), prepare_rows([LONG])
    assert short.micro_batch_tokens(4) == 4 * short.max_length and long.micro_batch_tokens(4) == 4 * long.max_length
    assert prepare_rows([chat("q", "a")] * 20 + [LONG]).micro_batch_tokens(4) == max(4 * 2048, long.max_length)


@pytest.mark.parametrize("long", [LONG, {"input_ids": [5] * 600, "labels": [-100] * 9 + [5] * 591}])
def test_a_row_past_the_context_stops_and_names_the_flags(prepare_rows, long):
    rows = [chat("q", "a"), long, long]
    with pytest.raises(UserError, match=r"(?s)line 2: .*line 3: .*2 rows. --model_max_length 500 .*--skip_bad_rows"):
        prepare_rows(rows, context=500)
    assert prepare_rows(rows, context=500, skip_bad_rows=True).train.rows.tolist() == [0]
    assert prepare_rows(rows, context=500, max_length=500).train.lengths[1:].tolist() == [500, 500]


def test_text_past_the_context_is_split(prepare_rows, tokenizer):
    text = "word " * 300
    pieces = prepare_rows([{"text": text}], context=100).train
    assert pieces.lengths.max() == 100
    assert tokenizer.decode([token for piece in pieces for token in piece.input_ids]) == text + "</s>"
    assert len(prepare_rows([{"text": text}]).train) == 1


def test_reasoning_is_dropped_only_when_asked(prepare_rows, tokenizer):
    with pytest.raises(UserError, match="--drop_reasoning"):
        prepare_rows([REASONED], template="vicuna")
    rows = [REASONED, chat("q", "<think>\nbecause\n</think>\n\na")]
    examples = prepare_rows(rows, template="chatml", drop_reasoning=True).train
    assert [learned(tokenizer, example) for example in examples] == [["a<|im_end|>"]] * 2


def test_mixed_rows_get_one_template(prepare_rows):
    rows = [INSTRUCTION, INSTRUCTION, chat("q", "a")]
    mixed = prepare_rows(rows)
    assert mixed.template_name == "vicuna" and dump(mixed.train) == dump(prepare_rows(rows, template="vicuna").train)


def test_evaluation_rows_get_the_template_of_the_training_rows(prepare_rows, tmp_path):
    (tmp_path / "held.jsonl").write_text('{"conversations": ["q", "a"]}')
    prepared = prepare_rows([INSTRUCTION], eval_data_path=tmp_path / "held.jsonl")
    assert prepared.template_name == "selfrag" and dump(prepared.eval) == dump(prepared.train)


def test_an_end_tag_becomes_a_token(prepare_rows, tmp_path):
    template = tmp_path / "own.jinja"
    template.write_text("{% for m in messages %}{{ m.content }}<|over|>\n{% endfor %}")
    config = small_run(
        write_internlm2_tokenizer(tmp_path / "base", size=768), "unused", tmp_path / "out", template=template
    )
    tokenizer = load_tokenizer(config)
    prepared = prepare_rows([chat("q", "a")], tokenizer, template=template)
    assert prepared.stop_token_ids == added_token_ids(config, tokenizer) == [768]
    assert learned(tokenizer, prepared.train[0]) == ["a<|over|>"]
