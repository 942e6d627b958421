"""What the dry run says of memory and disk."""

import re
import shutil
from dataclasses import replace

from transformers import LlamaConfig

import steadytune
from tests.support.runs import ENGINES


def test_planning_for_7b_suggests_flags_that_fit(config, tmp_path, capsys, monkeypatch):
    LlamaConfig().save_pretrained(tmp_path / "7b")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 100e9))
    dry = replace(
        config,
        config_name=tmp_path / "7b",
        dry_run=True,
        bf16=True,
        plan_gpus=8,
        plan_gpu_memory=40,
        save_strategy="epoch",
    )
    steadytune.train(dry)
    out, err = capsys.readouterr()
    assert "6,738,415,616 parameters" in out and "about 80.86 GB per checkpoint" in out
    assert re.search(
        r"will not fit a GPU of 40 GB. With --gradient_checkpointing --deepspeed ds_configs/zero3.json it", err
    )
    assert "100.0 GB free, and 2 checkpoints" in err
    steadytune.train(replace(dry, gradient_checkpointing=True, **ENGINES["zero3"]))
    assert "should fit" in capsys.readouterr().out
