"""A run replaces only what the same run wrote, and never leaves its branch without a word."""

import errno
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

import steadytune
from steadytune import RunError, UserError
from tests.support.checkpoints import SAVING, contents, stopped_at
from tests.support.runs import ZERO3, column, saved_history, small_run, write_model

WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def original(llama, chats, tmp_path_factory):
    config = small_run(llama, chats, tmp_path_factory.mktemp("original") / "out", **SAVING)
    steadytune.train(config)
    return config


@pytest.fixture
def finished(original, tmp_path):
    """A copy of a run of 6 steps, with a checkpoint at each."""
    return replace(original, output_dir=shutil.copytree(original.output_dir, tmp_path / "finished"))


def refused(config, message):
    """By the dry run as by the real one, and with every file left as it was."""
    Path(config.output_dir).mkdir(exist_ok=True)
    Path(config.output_dir, ".lock").touch()
    before = contents(config.output_dir)
    for dry_run in (True, False):
        with pytest.raises(UserError, match=message):
            steadytune.train(replace(config, dry_run=dry_run))
    assert contents(config.output_dir) == before


def checkpoint(config, step):
    return Path(config.output_dir, f"checkpoint-{step}")


def test_a_model_without_checkpoints_is_safe_from_another_run_on_the_same_data(config, original):
    steadytune.train(replace(config, learning_rate=1e-4))
    refused(replace(config, resume_from_checkpoint=checkpoint(original, 2)), "work of another run")


def test_a_checkpoint_copied_in_from_another_run_does_not_replace_the_model(config, original):
    steadytune.train(replace(config, max_steps=2))
    shutil.copytree(checkpoint(original, 4), checkpoint(config, 4))
    refused(config, "work of another run")


def test_a_finished_model_outlives_a_stopped_extension_whose_checkpoints_were_deleted(finished):
    state = Path(finished.output_dir, "trainer_state.json")
    content = json.loads(state.read_text())
    content["steadytune"]["finished"] = False  # As each save of an extension leaves it.
    state.write_text(json.dumps(content))
    for step in range(1, 7):
        shutil.rmtree(checkpoint(finished, step))
    refused(finished, "holds a model, and no checkpoint")


def test_a_model_is_not_replaced_by_one_of_fewer_steps(finished):
    refused(replace(finished, resume_from_checkpoint=checkpoint(finished, 2), max_steps=3), "of step 6.*of step 3")


def test_a_model_that_the_user_put_in_its_place_is_safe(finished, tmp_path):
    shutil.copy(write_model(tmp_path / "other", seed=1) / WEIGHTS, finished.output_dir)
    refused(replace(finished, max_steps=7), "did not write, or that was changed since")


@pytest.mark.parametrize(("name", "flags"), [("merged", {"merge_lora": True}), ("base", {"model_max_length": 300})])
def test_the_runs_own_base_is_safe_inside_the_folder(config, name, flags):
    base = shutil.copytree(config.model_name_or_path, Path(config.output_dir, name))
    refused(replace(config, use_lora=True, **flags), "did not write")
    refused(replace(config, model_name_or_path=base, use_lora=True, **flags), "--model_name_or_path is read from")


def test_inputs_that_the_export_would_replace_are_refused(config):
    out = Path(config.output_dir)
    shutil.copytree(config.model_name_or_path, out, ignore=shutil.ignore_patterns(WEIGHTS, "config.json"))
    refused(replace(config, tokenizer_name=out), "--tokenizer_name is read from")
    refused(replace(config, deepspeed=shutil.copy(ZERO3, out / "config.json")), "--deepspeed names")


def test_other_files_in_the_way_are_moved_aside_and_named(config, capsys):
    out, names = Path(config.output_dir), ["config.json", "tokenizer.json", "trainer_state.json", "loss.png"]
    out.mkdir()
    for name in [*names, "notes.txt"]:
        (out / name).write_text(f"my {name}")
    steadytune.train(config)
    said = capsys.readouterr().err
    for name in names:
        assert (out / "moved-aside" / name).read_text() == f"my {name}" and name in said
    assert (out / "notes.txt").exists() and json.loads((out / "config.json").read_text())["model_type"] == "llama"


def test_an_extension_replaces_its_own_files_and_keeps_one_that_was_edited(finished):
    out = Path(finished.output_dir)
    before = (out / WEIGHTS).read_bytes()
    (out / "generation_config.json").write_text('{"temperature": 0.5}')
    steadytune.train(replace(finished, max_steps=7))
    assert (out / WEIGHTS).read_bytes() != before
    assert [path.name for path in (out / "moved-aside").iterdir()] == ["generation_config.json"]


def test_a_roll_back_keeps_the_old_model_and_an_extension_stays_on_the_new_branch(finished, capsys):
    out = Path(finished.output_dir)
    before = (out / WEIGHTS).read_bytes()
    slower = replace(finished, learning_rate=1e-4, lr_scheduler_type="constant", save_strategy="no")
    rolled_back = steadytune.train(replace(slower, resume_from_checkpoint=checkpoint(finished, 3)))
    assert steadytune.train(replace(slower, max_steps=7))[:6] == rolled_back
    assert (out / "moved-aside" / WEIGHTS).read_bytes() == before and (out / "moved-aside" / "config.json").exists()
    assert "checkpoint-6.superseded" in capsys.readouterr().err


def test_the_limit_spares_another_runs_checkpoints(config, original):
    run = replace(config, save_strategy="steps", save_steps=3, save_total_limit=1, max_steps=3, learning_rate=1e-4)
    steadytune.train(run)
    shutil.copytree(checkpoint(original, 1), checkpoint(run, 1))
    steadytune.train(replace(run, max_steps=4))
    assert sorted(path.name for path in Path(run.output_dir).glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-4"]


def test_init_from_checkpoint_is_never_ignored(finished, original, tmp_path):
    for source in (checkpoint(original, 2), checkpoint(finished, 2), tmp_path / "nowhere"):
        for steps in (6, 7):
            refused(replace(finished, init_from_checkpoint=source, max_steps=steps), "starts a new run, but")
    requeued = replace(finished, output_dir=tmp_path / "new", init_from_checkpoint=checkpoint(original, 2), max_steps=1)
    first = steadytune.train(requeued)
    assert steadytune.train(replace(requeued, max_steps=2))[:1] == first


def test_a_run_trained_further_leaves_no_stale_merge(config, capsys):
    config, out = replace(config, use_lora=True, **SAVING), Path(config.output_dir)
    steadytune.train(replace(config, max_steps=1, merge_lora=True))
    assert f"Merged      {out / 'merged'}" in capsys.readouterr().out
    early = (out / "merged" / WEIGHTS).read_bytes()
    steadytune.train(replace(config, max_steps=2))
    assert not (out / "merged").exists() and (out / "moved-aside" / "merged" / WEIGHTS).read_bytes() == early
    steadytune.train(replace(config, max_steps=2, merge_lora=True))
    assert (out / "merged" / WEIGHTS).read_bytes() != early


def test_a_checkpoint_past_the_end_is_not_exported_in_place_of_a_shorter_run(original, tmp_path):
    refused(stopped_at(original, 4, tmp_path / "out", max_steps=3), "past the 3.*--max_steps 4")


def test_a_disk_that_is_too_small_stops_the_run_before_it_trains(config, monkeypatch):
    checkpoint_bytes = 12 * sum(each.numel() for each in load_file(Path(config.model_name_or_path, WEIGHTS)).values())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10**12, 0, 2.5 * checkpoint_bytes))
    config = replace(config, **SAVING)
    refused(config, "up to 7 more checkpoints.*--save_total_limit")
    refused(replace(config, save_total_limit=1), "up to 3 more checkpoints")
    for flags in ({"save_total_limit": 1, "save_minutes": 0}, {"check_disk_space": False}, {"plan_gpus": 1}):
        steadytune.train(replace(config, dry_run=True, **flags))


def test_the_dry_run_decides_as_the_run_does(original, tmp_path, capsys):
    stopped = stopped_at(original, 2, tmp_path / "stopped")
    refused(replace(stopped, use_lora=True), "trained the whole model")
    refused(
        replace(stopped, model_name_or_path=write_model(tmp_path / "one", num_hidden_layers=1)), "num_hidden_layers"
    )
    state = shutil.copytree(checkpoint(original, 3), checkpoint(stopped, 3)) / "state-00000-of-00001.safetensors"
    state.write_bytes(state.read_bytes()[:-4] + b"1234")
    capsys.readouterr()
    steadytune.train(replace(stopped, dry_run=True))
    printed = capsys.readouterr()
    assert "checkpoint-2 would be resumed" in printed.out and "checkpoint-3 is damaged" in printed.err
    assert state.exists()
    steadytune.train(replace(original, dry_run=True))
    assert "already finished" in capsys.readouterr().out


def test_a_finished_rerun_needs_no_weights(config, tmp_path):
    config = replace(config, model_name_or_path=shutil.copytree(config.model_name_or_path, tmp_path / "model"))
    history = steadytune.train(config)
    Path(config.model_name_or_path, WEIGHTS).unlink()
    assert steadytune.train(config) == history


def test_another_seed_keeps_the_checkpoints_held_out_rows(config, tmp_path, capsys):
    config = replace(config, eval_fraction=0.3, **SAVING)
    expected = steadytune.train(config)
    assert steadytune.train(stopped_at(config, 1, tmp_path / "next", seed=7)) == expected
    assert "seed, 42, stays" in capsys.readouterr().err


@pytest.mark.parametrize(
    "harm",
    [
        lambda content: "{",
        lambda content: json.dumps(content | {"steadytune": 5}),
        lambda content: json.dumps(content | {"steadytune": {"finished": True}}),
        lambda content: json.dumps(content | {"steadytune": content["steadytune"] | {"identity": {}}}),
        lambda content: json.dumps(content | {"log_history": None, "global_step": "six"}),
    ],
)
def test_a_damaged_state_file_is_written_again_from_the_checkpoint(finished, harm):
    path, history = Path(finished.output_dir, "trainer_state.json"), saved_history(finished.output_dir)
    path.write_text(harm(json.loads(path.read_text())))
    assert steadytune.train(finished) == history == saved_history(finished.output_dir)


def test_a_model_that_was_cut_short_is_exported_again(finished, original):
    path = Path(finished.output_dir, WEIGHTS)
    path.write_bytes(path.read_bytes()[:-100])
    steadytune.train(finished)
    torch.testing.assert_close(load_file(path), load_file(Path(original.output_dir, WEIGHTS)), atol=0, rtol=0)


@pytest.mark.parametrize("call", ["rename", "fsync"])
def test_a_file_system_that_cannot_save_shows_before_training(config, monkeypatch, capsys, call):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    steadytune.train(replace(config, dry_run=True))  # Fills the data cache.
    monkeypatch.setattr(os, call, unsupported)
    with pytest.raises(UserError, match=r"Cannot write to --output_dir .* flushed and renamed"):
        steadytune.train(replace(config, **SAVING))
    assert "step 1/" not in capsys.readouterr().out


def test_a_failed_export_saves_the_only_copy_of_the_weights(config):
    blocked = Path(config.output_dir, "merged")
    blocked.parent.mkdir()
    blocked.write_text("a file where the folder should go")
    config = replace(config, use_lora=True, merge_lora=True)
    with pytest.raises(RunError, match="Cannot write"):
        steadytune.train(config)
    blocked.unlink()
    assert checkpoint(config, 6).is_dir() and column(steadytune.train(config), "step") == [1, 2, 3, 4, 5, 6]
    assert (blocked / WEIGHTS).exists()


def test_a_copy_of_the_folder_that_trained_on_differently_is_another_run(finished, original, tmp_path):
    fork = stopped_at(original, 2, tmp_path / "fork", learning_rate=1e-4, max_steps=7)
    steadytune.train(fork)
    as_forked = replace(finished, learning_rate=1e-4, max_steps=7)
    refused(replace(as_forked, resume_from_checkpoint=checkpoint(fork, 7)), "work of another run")


def test_files_that_a_loader_would_take_up_beside_the_model_are_moved_aside(config):
    out = Path(config.output_dir)
    out.mkdir()
    (out / "special_tokens_map.json").write_text('{"eos_token": "<mine>"}')
    steadytune.train(replace(config, max_steps=1))
    assert AutoTokenizer.from_pretrained(out).eos_token == "</s>"
    assert "<mine>" in (out / "moved-aside" / "special_tokens_map.json").read_text()


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_text("{")])
def test_a_damaged_tokenizer_is_exported_again(finished, harm):
    path = Path(finished.output_dir, "tokenizer.json")
    before = path.read_bytes()
    harm(path)
    steadytune.train(finished)
    assert path.read_bytes() == before


def test_a_run_without_checkpoints_that_is_killed_in_its_merge_can_be_requeued(config, monkeypatch):
    config, mkdir = replace(config, use_lora=True, merge_lora=True, max_steps=1), Path.mkdir

    def killed_at_the_merge(path, *others, **options):
        if "merged" in path.parts:
            raise KeyboardInterrupt
        mkdir(path, *others, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "mkdir", killed_at_the_merge)
        steadytune.train(config)
    steadytune.train(config)
    assert Path(config.output_dir, "merged", WEIGHTS).exists()
    assert Path(config.output_dir, "moved-aside", "adapter_model.safetensors").exists()


def test_a_new_run_keeps_the_log_of_one_whose_model_was_taken_away(config):
    history = steadytune.train(replace(config, max_steps=1))
    Path(config.output_dir, WEIGHTS).unlink()
    steadytune.train(replace(config, max_steps=2))
    assert saved_history(Path(config.output_dir, "moved-aside")) == history


@pytest.mark.parametrize("flag", ["init_from_checkpoint", "resume_from_checkpoint"])
def test_a_command_that_names_a_checkpoint_outlasts_a_move_of_the_project(
    original, tmp_path, monkeypatch, capsys, flag
):
    shutil.copytree(checkpoint(original, 1), tmp_path / "project" / "source")
    monkeypatch.chdir(tmp_path / "project")
    run = replace(original, output_dir="out", max_steps=2, **{flag: "source"})
    steadytune.train(run)
    monkeypatch.chdir((tmp_path / "project").rename(tmp_path / "moved"))
    history = steadytune.train(replace(run, max_steps=3))
    assert "checkpoint-2 at step 2 of 3" in capsys.readouterr().out
    for folder in [Path("source"), *Path("out").glob("checkpoint-*")]:
        shutil.rmtree(folder)
    assert steadytune.train(replace(run, max_steps=3)) == history
