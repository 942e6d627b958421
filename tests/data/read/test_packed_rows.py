"""Token rows that hold several examples, and lists of unknown name beside `input_ids`."""

import json
import re

import pytest
from transformers import DataCollatorWithFlattening

from steadytune import UserError
from steadytune.report.data import describe_data
from tests.support.rows import dump

FIRST, SECOND = [5, 6, 7], [20, 21, 22, 23]
IDS = FIRST + SECOND
TWO = [(0, FIRST, [-100, 6, 7]), (0, SECOND, [-100, 21, 22, 23])]
PADDED = {"input_ids": [0, *IDS, 0, 0], "attention_mask": [0, *[1] * 7, 0, 0]}


@pytest.mark.parametrize(
    "fields",
    [
        {"seq_lengths": [3, 4]},
        {"seq_lens": "[3, 0, 4]"},
        {"cu_seqlens": [0, 3, 7]},
        {"position_ids": [0, 1, 2, 0, 1, 2, 3]},
        {"position_ids": [8, 9, 10, 2, 3, 4, 5], "seq_lengths": [3, 4]},
        {"attention_mask": [1, 1, 1, 2, 2, 2, 2]},
        {**PADDED, "attention_mask": [0, 1, 1, 1, 2, 2, 2, 2, 0, 0]},
        {**PADDED, "seq_lengths": [3, 4]},
        {**PADDED, "seq_lengths": [4, 4, 2], "position_ids": [1, 0, 1, 2, 0, 1, 2, 3, 1, 1]},
        {"input_ids": [*IDS, 0, 0], "position_ids": [0, 1, 2, 0, 1, 2, 3, 0, 0]},
    ],
)
def test_a_packed_row_is_several_examples(prepare_rows, fields):
    assert dump(prepare_rows([{"input_ids": IDS, **fields}]).train) == TWO


def test_what_transformers_packs_is_unpacked(prepare_rows):
    rows = [{"input_ids": FIRST, "labels": [-100, -100, 7]}, {"input_ids": SECOND, "labels": SECOND}]
    batch = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True, return_tensors="np")(rows)
    packed = {key: value.ravel().tolist() for key, value in batch.items() if hasattr(value, "ravel")}
    assert prepare_rows([packed]).train.fingerprint == prepare_rows(rows).train.fingerprint


def test_a_packed_example_without_loss_is_dropped_and_counted(prepare_rows, tokenizer):
    row = {"input_ids": IDS, "seq_lengths": [3, 4], "completion_mask": [1, 0, 0, 0, 0, 1, 1]}
    prepared = prepare_rows([row])
    assert dump(prepared.train) == [(0, SECOND, [-100, -100, 22, 23])]
    report = describe_data(prepared, tokenizer, full=False, colour=False)
    assert "1 read, 0 dropped, 0 truncated, 1 unpacked into their examples, 1 packed examples dropped" in report


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"seq_lengths": [3, 3]}, "does not divide"),
        ({"seq_lengths": [8, -1]}, "does not divide"),
        ({"cu_seqlens": [0, 5, 3, 7]}, "does not divide"),
        ({"seq_lengths": [3, 4], "position_ids": [0, 1, 2, 3, 0, 1, 2]}, "disagree"),
        ({"position_ids": [0, 1, 2, 9, 10, 11, 12]}, "goes from 2 to 9"),
        ({"position_ids": [0, 1, 2, 3, 2, 3, 4]}, "goes from 3 to 2"),
        ({"attention_mask": [1, 1, 2, 2, 1, 1, 1]}, "do not stand together"),
        ({"seq_lengths": [3, 4], "loss_mask": [1, 0, 0, 1, 0, 0, 0]}, "nothing to learn"),
    ],
)
def test_contradictions_make_a_bad_row(prepare_rows, fields, cause):
    rows = [{"input_ids": IDS, **fields}]
    with pytest.raises(UserError, match=cause) as error:
        prepare_rows(rows)
    if advice := re.findall(r"--columns (\S+)", str(error.value)):
        assert prepare_rows(rows, columns=advice).train


MASKED = [(0, IDS, [-100] * 3 + SECOND)]


@pytest.mark.parametrize(
    ("value", "meant"),
    [
        ([0, 0, 0, 1, 1, 1, 1], MASKED),
        (json.dumps([False] * 3 + [True] * 4), MASKED),
        ([-100] * 3 + SECOND, MASKED),
        ([1, 1, 1, 2, 2, 2, 2], TWO),
        ([3, 4], TWO),
        ([0, 3, 7], TWO),
        ([0, 0.5, 0.5, 1, 1, 1, 1], None),
    ],
)
def test_a_list_that_may_change_the_labels_stops_the_run(prepare_rows, value, meant):
    rows, whole = [{"input_ids": IDS, "extra": value}], [(0, IDS, [-100, *IDS[1:]])]
    with pytest.raises(UserError, match='"extra" may mark') as error:
        prepare_rows(rows)
    advised = re.findall(r"--columns (\S+)", str(error.value))
    assert [dump(prepare_rows(rows, columns=each).train) for each in advised] == ([meant, whole] if meant else [whole])


def test_lists_that_change_nothing_pass(prepare_rows):
    row = {
        **PADDED,
        "labels": [-100] * 4 + SECOND + [-100] * 2,
        "position_ids": list(range(10)),
        "token_type_ids": [0] * 10,
        "padding_mask": [1, *[0] * 7, 1, 1],
        "special_tokens_mask": [1, 1, *[0] * 6, 1, 1],
        "answer_mask": [0] * 4 + [1] * 4 + [0] * 2,
        "logprobs": [-0.5, -2.0] * 5,
        "source_ids": [17, 4],
    }
    assert dump(prepare_rows([row]).train) == MASKED
