"""Whole runs with the lean optimizer: the curve, the checkpoints, and the way to and from plain AdamW."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import steadytune
from steadytune.checkpoint.format import read_manifest
from steadytune.training.saving import Saver
from tests.support import oracle
from tests.support.checkpoints import SAVING, on, stopped_at, whole_state
from tests.support.probes import stock_lora
from tests.support.runs import ROOT, assert_follows, column, small_run, spread, train_each


@pytest.fixture
def lean(config):
    return replace(config, optim="adamw_8bit", bf16=True, max_steps=4, save_strategy="steps", save_steps=2)


def assert_same_checkpoint(first, second, step):
    states = [whole_state(f"{run.output_dir}/checkpoint-{step}") for run in (first, second)]
    torch.testing.assert_close(*states, atol=0, rtol=0)


def optimizer_of(run, step):
    return read_manifest(Path(run.output_dir, f"checkpoint-{step}")).hardware.get("optimizer")


def test_it_follows_the_oracle_resumes_bit_for_bit_and_goes_on_with_adamw(lean, tmp_path, capsys):
    expected, history = oracle.train(lean), steadytune.train(lean)
    assert_follows(history, expected, lean)
    assert "runs as the lean optimizer" in capsys.readouterr().out
    saved, exported = whole_state(f"{lean.output_dir}/checkpoint-4"), load_file(f"{lean.output_dir}/model.safetensors")
    assert all(torch.equal(weight.view(-1), saved["weight", name]) for name, weight in exported.items())

    resumed = stopped_at(lean, 2, tmp_path / "resumed")
    assert steadytune.train(resumed) == history
    assert_same_checkpoint(lean, resumed, 4)

    plain = stopped_at(lean, 2, tmp_path / "plain", optim="adamw_torch", **SAVING)
    assert_follows(steadytune.train(plain), expected, plain)
    back = stopped_at(plain, 3, tmp_path / "back", optim="paged_adamw_8bit")
    assert_follows(steadytune.train(back), expected, back)
    assert [optimizer_of(run, 4) for run in (lean, plain, back)] == ["lean", "adamw", "lean"]


def test_an_fp32_base_is_not_rounded_to_bf16(lean):
    steadytune.train(replace(lean, learning_rate=0, max_steps=1))
    before, after = (load_file(f"{each}/model.safetensors") for each in (lean.model_name_or_path, lean.output_dir))
    torch.testing.assert_close(after, before, atol=0, rtol=2**-16)


@pytest.mark.parametrize("flags", [{"use_lora": True}, {"bf16": False, "fp16": True}], ids=str)
def test_adapters_and_other_precisions(lean, flags):
    run = replace(lean, save_strategy="no", **flags)
    expected = oracle.train(run, stock_lora(run) if run.lora else None)
    assert column(steadytune.train(run)) == pytest.approx(expected.losses, abs=0.02)


def test_a_background_save_copies_the_lean_state_and_writes_the_same(lean, tmp_path, monkeypatch):
    steadytune.train(lean)
    copy, sizes = Saver._stage, []

    def measured(self, slices):
        copies = copy(self, slices)
        sizes.append(sum(tensor.nbytes for part in copies.values() for tensor in part.tensors))
        return copies

    monkeypatch.setattr(Saver, "_stage", measured)
    monkeypatch.setattr(Saver, "_shortage", lambda *_: None)  # As on a GPU.
    behind = replace(lean, output_dir=tmp_path / "behind")
    steadytune.train(behind)
    assert_same_checkpoint(lean, behind, 2)
    parameters = sum(map(len, whole_state(f"{lean.output_dir}/checkpoint-2").values())) / 3
    assert sizes == [pytest.approx(5.3 * parameters, rel=0.02)]  # Rows of 32 have a scale each.


def check_ranks(lean, tmp_path, ranks, engines, others):
    """Each engine trains and resumes. Its checkpoint then goes on with `others`, and in one process."""
    runs = [spread(replace(lean, output_dir=tmp_path / f"run-{n}", **flags), ranks) for n, flags in enumerate(engines)]

    def resuming(run, name, **changes):
        checkpoint = f"{run.output_dir}/checkpoint-2"
        return replace(run, output_dir=f"{run.output_dir}-{name}", resume_from_checkpoint=checkpoint, **changes)

    resumed = [resuming(run, "resumed") for run in runs]
    moved = [resuming(runs[0], engine, optim="adamw_torch", **on(engine)) for engine in others]
    expected, all_runs = oracle.train(lean), [*runs, *resumed, *moved]
    for run, history in zip(all_runs, train_each(ranks, all_runs), strict=True):
        assert_follows(history, expected, run)
    for run, again in zip(runs, resumed, strict=True):
        assert_same_checkpoint(run, again, 4)

    alone = resuming(runs[0], "alone", max_steps=2, **on("torch"))  # It loads and exports.
    steadytune.train(alone)
    saved = whole_state(f"{runs[0].output_dir}/checkpoint-2")
    for name, weight in load_file(f"{alone.output_dir}/model.safetensors").items():
        assert torch.equal(weight.view(-1), saved["weight", name])


def test_fsdp2_and_ddp(lean, tmp_path):
    check_ranks(lean, tmp_path, 2, [on("fsdp"), on("torch")], others=[])


@pytest.mark.full
def test_three_ranks_offload_and_the_way_to_zero(lean, tmp_path):
    check_ranks(lean, tmp_path, 3, [{"fsdp": "full_shard offload"}], others=["zero2", "zero3"])


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ({"optim": "adamw_8bit", **on("zero2")}, "32-bit AdamW under ZeRO"),
        ({"optim": "paged_adamw_32bit"}, "not paged"),
    ],
)
def test_a_name_that_runs_as_32_bit_adamw_says_so(config, capsys, flags, said):
    steadytune.train(replace(config, dry_run=True, **flags))
    assert capsys.readouterr().out.count(said) == 1


def test_a_run_of_release_0_1_is_told_that_an_8_bit_name_changes_its_optimizer(tmp_path, capsys):
    fixture = ROOT / "tests" / "fixtures" / "format-1"
    flags = {"optim": "adamw_8bit", "lr_scheduler_type": "constant_with_warmup", "max_steps": 4, **SAVING}
    run = small_run(fixture / "model", fixture / "chats.jsonl", tmp_path / "out", **flags)
    shutil.copytree(fixture / "finished" / "checkpoint-3", tmp_path / "out" / "checkpoint-3")
    steadytune.train(stopped_at(run, 3, tmp_path / "plain", optim="adamw_torch"))
    assert "Changed: optimizer" not in capsys.readouterr().out
    steadytune.train(run)
    assert "Changed: optimizer, from adamw to lean" in capsys.readouterr().out and optimizer_of(run, 4) == "lean"
