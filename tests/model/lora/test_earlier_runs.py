"""Checkpoints from when LoRA also adapted towers and routers, and Qwen3.5 trained without its wrapper.

The archive holds three tiny random models. For each run it holds checkpoint-2, as commit 3d1fecf wrote it with the
flags below, and the losses of all four steps.
"""

import json
import shutil
from dataclasses import replace

import pytest

import steadytune
from steadytune import Config
from steadytune.cli import main
from tests.support.checkpoints import stopped_at
from tests.support.runs import ROOT, column, train_each

FIXTURES = ROOT / "tests" / "fixtures"
RUNS = ("gemma3-full", "gemma3-lora", "qwen3_5-full", "qwen3_5-lora", "mixtral-lora")


@pytest.fixture
def folder(tmp_path):
    shutil.unpack_archive(FIXTURES / "earlier-runs.tar.xz", tmp_path, filter="data")
    return tmp_path


def command(folder, run):
    family, kind = run.split("-")
    return Config(
        model_name_or_path=folder / family,
        data_path=FIXTURES / "format-1" / "chats.jsonl",
        output_dir=folder / run,
        per_device_train_batch_size=4,
        max_steps=4,
        learning_rate=1e-2,
        logging_steps=1,
        save_steps=1,
        use_cpu=True,
        preprocessing_num_workers=1,
        lora_r=2 if kind == "lora" else None,
    )


def losses(folder, run):
    return pytest.approx(json.loads((folder / "losses.json").read_text())[run], abs=1e-4)


@pytest.mark.parametrize(
    "run",
    [
        "gemma3-lora",
        "qwen3_5-full",
        "mixtral-lora",
        pytest.param("gemma3-full", marks=pytest.mark.full),
        pytest.param("qwen3_5-lora", marks=pytest.mark.full),
    ],
)
def test_an_earlier_run_exports_resumes_and_resumes_again(folder, run):
    config = command(folder, run)
    base = ["--base", config.model_name_or_path] if config.lora else []
    assert main(["checkpoint", "export", config.output_dir, str(folder / "export"), *base]) == 0
    anew = replace(config, init_from_checkpoint=folder / run / "checkpoint-2", output_dir=folder / "anew", max_steps=1)
    assert column(steadytune.train(anew))[0] < losses(folder, run).expected[0]
    assert column(steadytune.train(config)) == losses(folder, run)
    assert column(steadytune.train(stopped_at(config, 3, folder / "again"))) == losses(folder, run)


@pytest.mark.full
@pytest.mark.parametrize("run", RUNS)
def test_earlier_runs_resume_under_ddp(folder, run):
    (history,) = train_each(2, [replace(command(folder, run), per_device_train_batch_size=2)])
    assert column(history) == losses(folder, run)
