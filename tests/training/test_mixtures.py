"""A weighted mixture with a document in pieces trains the same on any number of ranks, and across a resume."""

from dataclasses import replace

import pytest

import steadytune
from tests.support import oracle
from tests.support.checkpoints import SAVING, on, stopped_at
from tests.support.runs import column, saved_history, spread, train_each, write_chats


def test_a_mixture_and_a_split_document(config, tmp_path):
    (tmp_path / "book.txt").write_text("".join(f"Line {number} says who you are.\n" for number in range(12)))
    sources = (*config.data_path, write_chats(tmp_path / "few.jsonl", 3, seed=1), tmp_path / "book.txt")
    config = replace(
        config, data_path=sources, data_weights=(0.4, 2, 1.5), block_size=40, eval_fraction=0.1, max_steps=5
    )
    assert [share.examples > 1 for share in oracle.examples_of(config).shares] == [True] * 3
    expected = oracle.train(config).losses

    on_one = replace(config, **SAVING)
    steadytune.train(on_one)
    on_three = spread(replace(config, output_dir=tmp_path / "three", **on("fsdp")), 3)
    # The checkpoint's seed must choose the sample, whatever the flag now says.
    resumed = spread(stopped_at(on_one, 2, tmp_path / "resumed", seed=7), 3)
    train_each(3, [on_three, resumed])
    assert not (tmp_path / "resumed" / "checkpoint-1").exists()
    for run in (on_one, on_three, resumed):
        assert column(saved_history(run.output_dir)) == pytest.approx(expected, abs=1e-4), run.output_dir
