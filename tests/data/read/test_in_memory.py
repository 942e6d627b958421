"""Rows given as Python objects give the tokens that they give in a file."""

import copy
from datetime import date

import datasets
import numpy as np
import pytest

from steadytune import Config, UserError
from steadytune.data.prepare import prepare
from tests.support.rows import dump

ROWS = [{"instruction": f"q{number}", "input": "i", "output": f"a{number}"} for number in range(6)]


@pytest.fixture
def given(tokenizer):
    def run(train_rows, eval_rows=None, **flags):
        config = Config(model_name_or_path="unused", dry_run=True, **flags)
        return prepare(config, tokenizer, 4096, train_rows=train_rows, eval_rows=eval_rows)

    return run


def test_a_list_and_its_later_changes(given, prepare_rows):
    rows = [{**row, "day": date(2024, 1, 2), "scores": np.arange(2)} for row in ROWS]
    prepared = given(rows[:4], copy.deepcopy(rows[4:]))
    assert dump(prepared.train) == dump(prepare_rows(ROWS[:4]).train)
    assert dump(prepared.eval) == dump(prepare_rows(ROWS[4:]).train)
    rows[0]["output"] = "other"
    assert dump(given(rows[:4]).train) == dump(prepare_rows([{**ROWS[0], "output": "other"}, *ROWS[1:4]]).train)


def test_views_of_one_dataset_do_not_share_a_cache_entry(given, prepare_rows, tmp_path):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "set")
    whole = datasets.load_from_disk(tmp_path / "set")
    views = [
        (whole, ROWS),
        (whole.select(range(2)), ROWS[:2]),
        (whole.select(range(2, 4)), ROWS[2:4]),
        (whole.select([3, 1]), [ROWS[3], ROWS[1]]),
        (whole.with_format("numpy"), ROWS),
        (whole.with_format(columns=["instruction", "output"]), [{**row, "input": ""} for row in ROWS]),
        (whole.with_transform(lambda batch: {"text": batch["output"]}), [{"text": row["output"]} for row in ROWS]),
    ]
    for view, rows in views:
        assert dump(given(view).train) == dump(prepare_rows(rows).train)


@pytest.mark.parametrize(
    ("rows", "flags", "cause"),
    [
        (None, {}, "Name the training data"),
        (ROWS, {"data_path": "a.json"}, "not both"),
        (ROWS, {"eval_rows": ROWS, "eval_fraction": 0.5}, "not both"),
        (iter(ROWS), {}, "a datasets.Dataset or a list of dicts, not as list_iterator"),
        ("a.json", {}, "not as str"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), {}, "Pass one of its splits: train"),
        ([], {}, "has no rows"),
        ([ROWS[0], "text"], {}, "the training rows, row 1 .from 0.: the row is text, not an object"),
        ([{"instruction": "q", "output": b"a"}], {}, "row 0 .from 0.: .* not text"),
    ],
)
def test_mistakes(given, rows, flags, cause):
    with pytest.raises(UserError, match=cause):
        given(rows, **flags)
