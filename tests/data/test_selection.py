"""Weights and limits on samples, which follow the seed alone."""

from collections import Counter

import pytest

from steadytune import UserError
from steadytune.report.data import describe_data
from tests.support.rows import chat, prepare_files, write_rows
from tests.support.tokenizers import trl_template


@pytest.fixture
def mix(tmp_path, tokenizer):
    """Rows 0 to 9 in a file, and 10 to 29 in a folder of two."""
    (tmp_path / "more").mkdir()
    for name, numbers in {"a.jsonl": range(10), "more/b.jsonl": range(10, 15), "more/c.jsonl": range(15, 30)}.items():
        write_rows(tmp_path / name, [chat(f"q{number}", "a", "q", "b") for number in numbers])
    return lambda **flags: prepare_files(tokenizer, (tmp_path / "a.jsonl", tmp_path / "more"), **flags)


def test_weights_repeat_and_sample(mix, tokenizer):
    prepared = mix(data_weights=("2.5", "0.25"))
    times = Counter(prepared.train.rows.tolist())
    assert sorted(times[row] for row in range(10)) == [2] * 5 + [3] * 5
    assert sorted(times[row] for row in range(10, 30)) == [0] * 15 + [1] * 5
    report = describe_data(prepared, tokenizer, full=False, colour=False)
    assert "a.jsonl, weight 2.5: 25 examples (83.3%)" in report and "more, weight 0.25: 5 examples (16.7%)" in report
    assert mix(data_weights=("1", "1")).train.fingerprint == mix().train.fingerprint
    assert mix(data_weights=("0", "0.001")).train.rows.min() >= 10


def test_the_sample_follows_the_order_seed_alone(mix):
    def sample(**flags):
        return mix(data_weights=("1", "0.5"), **flags).train.fingerprint

    assert sample() == sample(seed=7, data_seed=42, preprocessing_num_workers=1, overwrite_cache=True)
    assert sample() != sample(seed=7)


def test_no_copy_of_a_held_out_row_is_trained_on_and_a_row_stays_whole(mix):
    prepared = mix(data_weights=("3", "0.5"), eval_fraction=0.2, template=trl_template("qwen3"))  # Two examples a row.
    assert len(prepared.eval) == 12
    assert set(prepared.eval.rows).isdisjoint(prepared.train.rows)
    assert set(Counter(prepared.train.rows.tolist()).values()) == {6, 2}


def test_limits_take_the_first_examples_of_each_source(mix, tmp_path):
    prepared = mix(max_train_samples=6, eval_data_path=tmp_path / "more" / "b.jsonl", max_eval_samples=3)
    assert (prepared.train.rows.tolist(), prepared.eval.rows.tolist()) == ([0, 1, 10, 11, 12, 13], [0, 1, 2])
    assert [len(mix(max_train_samples=most).train) for most in (1, 7, 29, 1000)] == [1, 7, 29, 30]
    assert len(mix(eval_fraction=0.5, max_eval_samples=2).eval) == 2


@pytest.mark.parametrize("weights", [("1",), ("1", "x"), ("1", "-1"), ("0", "0"), ("1", "nan"), ("1", "1e9")])
def test_bad_weights(mix, weights):
    with pytest.raises(UserError, match="--data_weights"):
        mix(data_weights=weights)
