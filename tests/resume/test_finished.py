"""A finished run answers only the command that asks for its result."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import steadytune
from steadytune import UserError
from steadytune.cli import main
from tests.support.checkpoints import SAVING, contents, stopped_at
from tests.support.runs import ROOT, column, small_run, write_chats


@pytest.fixture(scope="module")
def finished(llama, chats, tmp_path_factory):
    config = small_run(llama, chats, tmp_path_factory.mktemp("finished"), max_steps=3, lora_r=2, **SAVING)
    steadytune.train(config)
    return config


@pytest.mark.parametrize(
    "change",
    [
        {"learning_rate": 1e-3},
        {"learning_rate": 1e-3, "merge_lora": True},  # It would export again, under a rate that it never had.
        {"lr_scheduler_type": "linear"},
        {"warmup_steps": 1},
        {"max_steps": 2},
        {"gradient_accumulation_steps": 3},
        {"seed": 1},
        {"data_seed": 1},
        {"optim": "lean"},
        {"bf16": True},
        {"lora_dropout": 0.1},
        {"neftune_noise_alpha": 5},
    ],
    ids="-".join,
)
def test_another_result_is_refused_by_name(finished, change):
    before = contents(finished.output_dir)
    with pytest.raises(UserError, match=f"holds a finished run.*--{next(iter(change))}.* was .*another --output_dir"):
        steadytune.train(replace(finished, **change))
    assert contents(finished.output_dir) == before


def test_other_evaluation_data_is_refused_in_a_dry_run_too(finished, tmp_path):
    with pytest.raises(UserError, match="not evaluated on this evaluation data"):
        steadytune.train(replace(finished, eval_data_path=write_chats(tmp_path / "eval.jsonl", 3), dry_run=True))


def test_a_difference_is_named_where_no_checkpoint_is_left(finished, tmp_path):
    out = shutil.copytree(finished.output_dir, tmp_path / "out", ignore=shutil.ignore_patterns("checkpoint-*"))
    with pytest.raises(UserError, match="--lora_r was 2, and is 4"):
        steadytune.train(replace(finished, output_dir=out, lora_r=4))


def test_other_flags_for_the_same_result_find_it_finished(finished, capsys):
    same_plan = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "max_steps": -1}
    incidental = {"gradient_checkpointing": True, "optim": "adamw_torch_fused", "save_steps": 7, "logging_steps": 2}
    steadytune.train(replace(finished, num_train_epochs=1, **same_plan, **incidental))
    steadytune.train(replace(finished, dry_run=True, plan_gpus=2))
    assert capsys.readouterr().out.count("already finished") == 2


def test_a_run_that_was_resumed_or_extended_under_other_flags_is_finished_under_those(finished, tmp_path, capsys):
    resumed = stopped_at(finished, 2, tmp_path, seed=1, gradient_accumulation_steps=2)
    extended = replace(resumed, max_steps=4, learning_rate=1e-3, lr_scheduler_type="constant")
    for config in (resumed, extended):
        history = steadytune.train(config)
        assert steadytune.train(replace(config, dry_run=True)) == [] and "already finished" in capsys.readouterr().out
    assert column(history, "learning_rate")[-1] == 1e-3


def test_the_folder_of_an_earlier_release_is_held_to_its_plan(tmp_path, monkeypatch, capsys):
    shutil.unpack_archive(ROOT / "tests" / "fixtures" / "runs-21a9e03.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    assert main(["train", str(Path("full", "run_config.yaml")), "--learning_rate", "5e-5", "--seed", "1"]) == 2
    assert re.search("--seed was 42, and is 1;.* --learning_rate was 0.01, and is 5e-05", capsys.readouterr().err)


def test_naming_the_last_checkpoint_does_not_pass_another_rate_off_as_trained(config):
    config = replace(config, max_steps=2, save_strategy="epoch")
    history = steadytune.train(config)
    again = replace(config, resume_from_checkpoint=config.output_dir)
    with pytest.raises(UserError, match=r"--learning_rate was 0\.003, and is 0\.0001"):
        steadytune.train(replace(again, learning_rate=1e-4))
    assert steadytune.train(again) == steadytune.train(config) == history
