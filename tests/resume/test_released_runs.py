"""Runs of released commits stay finished and export, and those whose examples are the same resume exactly."""

import shutil
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from steadytune.cli import main
from steadytune.cli.flags import parse_flags
from tests.support.checkpoints import on
from tests.support.released import ARCHIVES, cases, files_of, train, unbroken_losses
from tests.support.runs import column, saved_history, train_each

FINISHED = [f"{archive}/{run}" for archive, runs in ARCHIVES.items() for run in runs]
SAME_EXAMPLES = [
    *(f"runs-21a9e03/{run}" for run in ("full", "lora", "new-tokens", "experts-lora")),
    "runs-21a9e03-readings/instances",
    *(f"runs-d480c74/{run}" for run in ("full", "lora", "full-killed", "lora-killed")),
]
IDS = torch.tensor([[5, 17, 3, 9]])


def logits(folder):
    return AutoModelForCausalLM.from_pretrained(folder)(IDS).logits


@pytest.mark.parametrize("run", cases(*SAME_EXAMPLES, default=["runs-21a9e03-readings/instances"]), indirect=True)
def test_a_checkpoint_resumes_on_the_unbroken_curve_and_so_does_the_next(run):
    shutil.copytree(run / "checkpoint-2", "stopped/checkpoint-2")
    for steps in (3, 5):
        assert train(run, "--output_dir", "stopped", "--max_steps", steps) == 0
    assert column(saved_history("stopped")) == unbroken_losses(run, 5)


@pytest.mark.parametrize("run", cases(*SAME_EXAMPLES, default=(*SAME_EXAMPLES[:4], *SAME_EXAMPLES[-2:])), indirect=True)
def test_a_folder_goes_on_where_it_is(run):
    assert train(run, "--max_steps", 5) == 0
    assert column(saved_history(run)) == unbroken_losses(run, 5)
    assert not list(run.rglob("moved-aside*"))


@pytest.mark.full
@pytest.mark.parametrize("run", ["runs-21a9e03-readings/instances", "runs-d480c74/full-killed"], indirect=True)
def test_a_checkpoint_resumes_sharded(run):
    command = parse_flags([f"{run}.yaml"], {}, {})[0]
    here = run.resolve().parent
    command = replace(command, model_name_or_path=here / "llama", data_path=here / command.data_path[0], max_steps=6)
    configs = []
    for engine in ("zero3", "fsdp"):
        out = shutil.copytree(run / "checkpoint-2", here / engine / "checkpoint-2").parent
        configs.append(replace(command, output_dir=out, **on(engine)))
    for history in train_each(2, configs, sharded=True):
        assert column(history) == unbroken_losses(run, 6)


@pytest.mark.parametrize("run", ["runs-21a9e03/new-tokens"], indirect=True)
def test_a_full_run_goes_on_without_its_base(run):
    shutil.rmtree("llama")
    assert train(run, "--max_steps", 5) == 0
    assert column(saved_history(run)) == unbroken_losses(run, 5)


@pytest.mark.parametrize("run", ["runs-21a9e03-readings/quotes"], indirect=True)
def test_data_that_is_refused_today_resumes_exactly_under_the_advised_flag(run, capsys):
    assert train(run, "--max_steps", 5) == 2 and "give --csv_quotes cells" in capsys.readouterr().err
    assert train(run, "--max_steps", 5, "--csv_quotes", "cells") == 0
    assert column(saved_history(run)) == unbroken_losses(run, 5)


@pytest.mark.parametrize("run", FINISHED, indirect=True)
def test_a_finished_folder_stays_finished(run, capsys):
    before = files_of(run)
    assert train(run) == train(run, "--dry_run") == 0
    assert capsys.readouterr().out.count("already finished") == 2 and files_of(run) == before


@pytest.mark.parametrize(
    "run", cases(*FINISHED, default=(*FINISHED[:5], "runs-d480c74/queries-full", "runs-d480c74/lora")), indirect=True
)
def test_a_checkpoint_exports_the_model_that_the_run_did(run):
    if "lora" not in run.name:
        assert main(["checkpoint", "export", str(run), "export"]) == 0
        torch.testing.assert_close(logits("export"), logits(run))
        return
    from peft import PeftModel

    base = "mixture" if run.name == "experts-lora" else "llama"
    assert main(["checkpoint", "export", str(run), "export", "--base", base]) == 0
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), run)
    torch.testing.assert_close(logits("export"), adapted(IDS).logits, atol=1e-4, rtol=0)
