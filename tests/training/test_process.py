"""What a process sets up and refuses before it loads any weights."""

import gc
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import steadytune
from steadytune import UserError
from steadytune.distributed import world
from steadytune.training import hardware, run
from tests.support.runs import ENGINES, ROOT, arguments


@pytest.mark.parametrize(
    ("backends", "engine", "refused"),
    [(None, "zero3", True), (None, "zero2", False), (None, "fsdp", False), ("cpu:gloo,cuda:nccl", "zero3", False)],
)
def test_zero_3_on_gpus_is_refused_over_a_callers_gloo_group(config, monkeypatch, backends, engine, refused):
    def stop(*_):
        raise UserError("The run went on.")

    monkeypatch.setattr(world, "choose_device", lambda use_cpu: torch.device("cuda", 0))
    monkeypatch.setattr(run, "fit_to_device", stop)
    if backends:
        monkeypatch.setattr(dist, "get_backend_config", lambda: backends)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(UserError, match="ZeRO-3 computes wrong gradients" if refused else "went on"):
            steadytune.train(replace(config, **ENGINES[engine]))
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("frozen_by_the_caller", [False, True])
def test_old_objects_are_frozen_for_the_length_of_a_run(config, monkeypatch, frozen_by_the_caller):
    calls = []
    monkeypatch.setattr(gc, "get_freeze_count", lambda: int(frozen_by_the_caller))
    for name in ("collect", "freeze", "unfreeze"):
        monkeypatch.setattr(gc, name, lambda name=name: calls.append(name))
    with hardware.joined_process(config, builds_engine=False):
        calls.append("run")
    assert calls == (["run"] if frozen_by_the_caller else ["collect", "freeze", "run", "unfreeze"])


def test_plain_lora_does_not_import_bitsandbytes(config):
    """It takes a second or two."""
    code = (
        "import sys; from steadytune.cli import main; "
        "sys.exit(main(sys.argv[1:]) or sorted({'bitsandbytes'} & set(sys.modules)) or 0)"
    )
    words = arguments(replace(config, use_lora=True, dry_run=True))
    subprocess.run([sys.executable, "-c", code, "train", *words], cwd=ROOT, check=True)
