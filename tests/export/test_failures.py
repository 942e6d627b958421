"""A run counts the room for its export before it trains, and keeps its weights whatever makes the export fail."""

import errno
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import steadytune
from steadytune import RunError, UserError
from steadytune.checkpoint import files
from steadytune.export import exporter
from steadytune.model.objective import Objective
from steadytune.training.loop import Loop
from tests.support.runs import write_model


def fails_with(error):
    def fail(*_, **__):
        raise error

    return fail


def folder_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("dtype", "flags"),
    [
        (torch.float32, {}),
        (torch.bfloat16, {"learning_rate": 1e-5}),
        (torch.bfloat16, {"bf16": True}),
        (torch.float32, {"use_lora": True, "merge_lora": True}),
        (torch.bfloat16, {"use_lora": True, "model_max_length": 512}),
        (torch.float32, {"save_strategy": "steps", "save_steps": 99, "eval_steps": 1, "load_best_model_at_end": True}),
        (torch.float32, {"save_strategy": "steps", "save_steps": 1, "eval_steps": 1, "save_total_limit": 1}),
    ],
)
def test_a_disk_that_would_fill_up_is_refused(config, tmp_path, monkeypatch, dtype, flags):
    base = write_model(tmp_path / "base", dtype=dtype)
    config = replace(config, model_name_or_path=base, eval_data_path=config.data_path, max_steps=3, **flags)
    if config.save_strategy != "no":
        config = replace(config, save_minutes=0)
    if config.save_total_limit:  # The loss rises, so the first checkpoint stays as the best.
        monkeypatch.setattr(Loop, "_evaluate", lambda loop: (float(loop.state.step), {}))
    sizes, write = [], files._write

    def measured(*arguments):
        written = write(*arguments)
        sizes.append(folder_bytes(config.output_dir))
        return written

    monkeypatch.setattr(files, "_write", measured)
    steadytune.train(config)
    dry_run = replace(config, output_dir=tmp_path / "other", dry_run=True)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10**12, 0, 0.9 * max(sizes)))
    with pytest.raises(UserError, match="this run needs"):
        steadytune.train(dry_run)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10**12, 0, 1.1 * max(sizes)))
    steadytune.train(dry_run)


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (exporter, "write_weights", torch.OutOfMemoryError()),
        (exporter, "write_weights", OSError(errno.ENOSPC, "No space left on device")),
        (exporter, "card_text", KeyError("a library's own")),
        (Objective, "own_attention", torch.OutOfMemoryError()),
    ],
)
def test_any_failure_of_the_export_leaves_a_checkpoint(config, monkeypatch, owner, name, error):
    config = replace(config, max_steps=1, save_strategy="no")
    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"The export failed|Cannot write"):
        patch.setattr(owner, name, fails_with(error))
        steadytune.train(config)
    assert Path(config.output_dir, "checkpoint-1").is_dir()
    steadytune.train(config)
    assert Path(config.output_dir, "model.safetensors").exists()


def test_on_a_nearly_full_disk_the_weights_are_kept_in_16_bits(config, tmp_path, monkeypatch, capsys):
    config = replace(config, max_steps=1, save_strategy="no")
    steadytune.train(replace(config, output_dir=tmp_path / "roomy"))
    write, room = files._write, 0.6 * folder_bytes(tmp_path / "roomy")

    def on_a_small_disk(path, pieces):
        written = write(path, pieces)
        if written["bytes"] > room:
            raise OSError(errno.ENOSPC, "No space left on device")
        return written

    monkeypatch.setattr(files, "_write", on_a_small_disk)
    with pytest.raises(RunError, match="No space left"):
        steadytune.train(config)
    kept = Path(config.output_dir, "unchecked")
    assert f"The trained weights are in {kept}" in capsys.readouterr().err
    trained = {name: each.bfloat16() for name, each in load_file(tmp_path / "roomy" / "model.safetensors").items()}
    torch.testing.assert_close(load_file(kept / "model.safetensors"), trained, atol=0, rtol=0)
