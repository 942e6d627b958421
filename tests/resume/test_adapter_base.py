"""An adapter whose base was trained further in its folder is never used as if nothing had happened."""

import io
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import steadytune
from steadytune import UserError
from steadytune.cli import main
from steadytune.training import run
from tests.support.checkpoints import SAVING, stopped_at
from tests.support.runs import column, small_run


@pytest.fixture(scope="module")
def second_stage(llama, chats, tmp_path_factory):
    """The command of an adapter on a first stage, and its last evaluation loss. The first stage has since gone on."""
    folder = tmp_path_factory.mktemp("stages")
    first = small_run(llama, chats, folder / "first", max_steps=1, **SAVING)
    second = small_run(
        first.output_dir, chats, folder / "second", max_steps=1, lora_r=2, eval_data_path=chats, **SAVING
    )
    steadytune.train(first)
    loss = column(steadytune.train(second), "eval_loss")[-1]
    steadytune.train(replace(first, max_steps=2))
    return second, loss


@pytest.fixture
def command(chats, monkeypatch, capsys):
    def run_command(name, *words):
        monkeypatch.setattr("sys.stdin", io.StringIO(""))
        capsys.readouterr()
        flags = ["--data_path", chats, "--use_cpu"] if name == "eval" else []
        status = main([name, *map(str, [*words, *flags])])
        return status, "".join(capsys.readouterr())

    return run_command


@pytest.mark.parametrize("name", ["eval", "chat"])
def test_it_is_not_run(second_stage, command, name):
    status, printed = command(name, second_stage[0].output_dir)
    assert status == 2 and "has changed" in printed


def test_an_adapter_from_a_checkpoint_knows_its_base_too(second_stage, command, tmp_path):
    config, base = second_stage[0], tmp_path / "base"
    assert command("checkpoint", "export", Path(config.model_name_or_path, "checkpoint-1"), base)[0] == 0
    assert command("checkpoint", "export", config.output_dir, tmp_path / "adapter", "--adapter", "--base", base)[0] == 0
    shutil.copy(Path(config.model_name_or_path, "model.safetensors"), base)
    status, printed = command("eval", tmp_path / "adapter")
    assert status == 2 and "has changed" in printed


@pytest.mark.parametrize("flag", ["model_name_or_path", "lora_weight_path", "init_from_checkpoint"])
def test_it_is_not_trained_further(second_stage, tmp_path, flag):
    config, _ = second_stage
    with pytest.raises(UserError, match=r"The base of the adapter in .* has changed"):
        steadytune.train(replace(config, output_dir=tmp_path / "out", **{flag: config.output_dir}))


@pytest.mark.parametrize("steps", [1, 2])
def test_its_run_is_neither_called_finished_nor_extended(second_stage, steps):
    with pytest.raises(UserError, match=r"trained on another base.*Give a copy of the model"):
        steadytune.train(replace(second_stage[0], max_steps=steps))


def test_the_earlier_base_from_its_checkpoint_gives_the_trained_loss(second_stage, command, tmp_path):
    config, loss = second_stage
    assert command("checkpoint", "export", Path(config.model_name_or_path, "checkpoint-1"), tmp_path / "copy")[0] == 0
    status, printed = command("eval", tmp_path / "copy", "--lora_weight_path", config.output_dir)
    assert status == 0 and "other weights" not in printed
    assert float(re.search(r"Loss +([\d.]+)", printed)[1]) == pytest.approx(loss, abs=1e-5)
    assert command("chat", config.output_dir, "--base", tmp_path / "copy") == (0, "")
    assert column(steadytune.train(replace(config, model_name_or_path=tmp_path / "copy")), "eval_loss")[-1] == loss


def test_another_base_may_be_named_and_the_user_is_told(second_stage, command, tmp_path, capsys):
    config, _ = second_stage
    other = shutil.copytree(config.model_name_or_path, tmp_path / "other")
    for words in (
        ["eval", other, "--lora_weight_path", config.output_dir],
        ["chat", config.output_dir, "--base", other],
    ):
        status, printed = command(*words)
        assert status == 0 and f"{other} has other weights" in printed
    steadytune.train(
        replace(config, model_name_or_path=other, lora_weight_path=config.output_dir, output_dir=tmp_path / "out")
    )
    assert f"{other} has other weights" in capsys.readouterr().err


def test_a_mistake_in_preparing_the_model_is_not_taken_for_a_changed_base(config, tmp_path, monkeypatch, capsys):
    config = replace(config, max_steps=2, **SAVING)
    steadytune.train(config)

    def refuse(*_):
        raise UserError("This device cannot run the model.")

    monkeypatch.setattr(run, "prepare_model", refuse)
    with pytest.raises(UserError, match="This device cannot"):
        steadytune.train(stopped_at(config, 1, tmp_path / "stopped"))
    assert "has changed" not in capsys.readouterr().out
