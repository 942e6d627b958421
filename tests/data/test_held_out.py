"""Held-out data is held out by its content."""

from collections import Counter

import datasets
import numpy as np
import pytest

from steadytune import Config, UserError
from steadytune.data.prepare import prepare
from steadytune.report.data import describe_data
from tests.support.rows import chat, prepare_files, write_rows
from tests.support.tokenizers import trl_template

ROWS = [chat(f"q{number}", "a") for number in range(20)]


def tokens(examples):
    return Counter(tuple(example.input_ids.tolist()) for example in examples)


def test_copies_stay_together_across_files_shapes_and_ids(tokenizer, tmp_path):
    first = write_rows(tmp_path / "a.jsonl", ROWS)
    copies = [{"id": number, "user": f"q{number}", "assistant": "a"} for number in range(20)]
    paths = [first, write_rows(tmp_path / "b.jsonl", copies)]
    for seed in range(3):
        prepared = prepare_files(tokenizer, paths, eval_fraction=0.25, seed=seed)
        assert not tokens(prepared.train) & tokens(prepared.eval)
        assert (len(prepared.train), len(prepared.eval)) == (30, 10)


LABELS = [{"input_ids": [n + 5, 6, 7], "loss_mask": [0, bit, 1]} for n in range(10) for bit in (0, 1)]
CUT = [{"text": f"{n} is the start of it, and then {end}"} for n in range(10) for end in "xy"]
PIECES = [{"input_ids": list(range(5 + 8 * n, 13 + 8 * n))} for n in range(5)] * 2


@pytest.mark.parametrize(("rows", "flags"), [(LABELS, {}), (CUT, {"max_length": 6}), (PIECES, {"block_size": 4})])
def test_the_tokens_alone_decide_what_is_a_copy(prepare_rows, rows, flags):
    prepared = prepare_rows(rows, validation_split_percentage=30, **flags)
    assert not tokens(prepared.train) & tokens(prepared.eval)
    assert (len(prepared.train), len(prepared.eval)) == (14, 6)


def test_an_opening_that_all_rows_share_is_only_trained_on(prepare_rows):
    rows = [chat("Hi", "Hello", f"q{number}", "a") for number in range(8)]
    prepared = prepare_rows(rows, eval_fraction=0.25, template=trl_template("qwen3"))  # Two examples a row.
    assert not tokens(prepared.train) & tokens(prepared.eval)
    assert (len(prepared.train), len(prepared.eval)) == (12, 2)


def test_a_draw_that_parts_no_copies_is_that_of_the_rows_alone(prepare_rows):
    """The draw is part of the checkpoint format."""
    order = np.argsort(np.random.PCG64(42).random_raw(20)).tolist()
    rows = list(ROWS)
    rows[order[1]], rows[order[-1]] = rows[order[0]], rows[order[-2]]
    for each in (ROWS, rows):
        assert prepare_rows(each, eval_fraction=0.25).eval.rows.tolist() == sorted(order[:5])


def test_a_row_with_many_copies_does_not_take_over_the_evaluation(prepare_rows):
    for seed in range(4):
        assert len(prepare_rows([ROWS[0]] * 8 + ROWS[1:5], eval_fraction=0.3, seed=seed).eval) == 4
    prepared = prepare_rows([ROWS[0]] * 8 + [ROWS[1]] * 3, eval_fraction=0.1)
    assert (len(prepared.train), len(prepared.eval)) == (8, 3)


def test_nothing_can_be_held_out_of_one_rows_copies(prepare_rows):
    with pytest.raises(UserError, match=r"at least 2 different.*4 that all copy or continue one row"):
        prepare_rows(ROWS[:1] * 4, eval_fraction=0.5)


@pytest.mark.parametrize("template", ["chatml", trl_template("qwen3")], ids=["whole", "split"])
def test_a_row_stays_with_those_that_continue_it(prepare_rows, template):
    talks = [[f"{word}{talk}" for word in "abcdef"] for talk in range(5)]
    rows = [chat(*talk[:end]) for talk in talks for end in (4, 2, 6)]
    for seed in range(4):
        prepared = prepare_rows(rows, eval_fraction=0.4, template=template, seed=seed)
        assert set(Counter(row // 3 for row in set(prepared.eval.rows.tolist())).values()) == {3}
        assert not set(prepared.eval.rows // 3) & set(prepared.train.rows // 3)


def test_the_report_counts_a_row_that_begins_a_training_row(prepare_rows, tokenizer, tmp_path):
    test = write_rows(tmp_path / "test.jsonl", [chat("a", "b"), chat("a", "b", "c", "x"), chat("a", "y")])
    prepared = prepare_rows([chat("a", "b", "c", "d")], eval_data_path=test)
    report = describe_data(prepared, tokenizer, full=False, colour=False)
    assert "1 of 3 evaluation rows are also trained on, and 1 more in part" in report


@pytest.mark.parametrize("given_as", ["files", "splits", "rows"])
def test_the_report_counts_evaluation_rows_that_are_trained_on(tokenizer, tmp_path, given_as):
    train, test = [*ROWS[:5], chat("Hi", "Hello", "q", "a")], [*ROWS[3:7], chat("Hi", "Hello", "q", "b")]
    flags, rows = {}, {}
    if given_as == "files":
        flags = {"data_path": write_rows(tmp_path / "a.jsonl", train)}
        flags["eval_data_path"] = write_rows(tmp_path / "b.jsonl", test)
    elif given_as == "splits":
        splits = {"train": datasets.Dataset.from_list(train), "test": datasets.Dataset.from_list(test)}
        datasets.DatasetDict(splits).save_to_disk(tmp_path / "set")
        flags = {"data_path": tmp_path / "set", "dataset_test_split": "test"}
    else:
        rows = {"train_rows": train, "eval_rows": test}
    config = Config(model_name_or_path="unused", dry_run=True, template=trl_template("qwen3"), **flags)
    report = describe_data(prepare(config, tokenizer, None, **rows), tokenizer, full=False, colour=False)
    assert "2 of 5 evaluation rows are also trained on, and 1 more in part" in report
