"""The choice of device on nodes that are described to it: by a stand-in for nvidia-smi, and by torch's answers."""

import os
from dataclasses import replace

import pytest
import torch

import steadytune
from steadytune import RunError, UserError
from steadytune.distributed import device
from steadytune.distributed.device import choose_device, warn_if_bf16_is_emulated
from steadytune.training.step import Stepper

A100 = "0x20B210DE, NVIDIA A100-SXM4-80GB, {}\n"
NO_DRIVER = "NVIDIA-SMI has failed, as no driver runs, sorry"
ALLOCATOR_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "LOCAL_RANK", "SLURM_LOCALID", *ALLOCATOR_SETTINGS):
        monkeypatch.setenv(name, "")  # So that what the test leaves in it is undone too.
        monkeypatch.delenv(name)


@pytest.fixture
def node(tmp_path, monkeypatch):
    """A node on which torch finds no GPU, and nvidia-smi prints `answer`."""

    def describe(answer, cuda="13.0", vendor="0x10de"):
        card = tmp_path / "bus" / "0000:17:00.0"
        card.mkdir(parents=True)
        (card / "vendor").write_text(f"{vendor}\n")
        (card / "class").write_text("0x030200\n")
        monkeypatch.setattr(device, "_PCI_DEVICES", card.parent)
        program = tmp_path / "nvidia-smi"
        program.write_text(f"#!/bin/sh\necho '{answer}'\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.version, "cuda", cuda)

    return describe


@pytest.fixture
def gpus(monkeypatch):
    def describe(count, **environment):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(device, "_start", lambda _: None)
        for name, value in environment.items():
            monkeypatch.setenv(name, str(value))

    return describe


def raises(message):
    def function(*_):
        raise RuntimeError(message)

    return function


@pytest.mark.parametrize(
    ("answer", "cuda", "fix"),
    [
        (2 * A100.format("535.104.05"), "13.0", "driver is 535.104.05.*CUDA 13.0, which needs 580.*older CUDA"),
        (A100.format("580.65.06"), None, "A100.*built without CUDA. Install a CUDA build"),
        (A100.format("535.104.05"), "12.8", "cannot start CUDA .Error 802: system not yet initialized"),
        ("Failed to initialize NVML: Driver/library version mismatch", "13.0", "Restart the node"),
        (NO_DRIVER, "13.0", "driver does not answer .NVIDIA-SMI has failed.*Reinstall the driver"),
        ("Failed to initialize NVML: Unknown Error", "13.0", "Unknown Error.*restart the container"),
    ],
)
def test_a_gpu_that_torch_cannot_use_stops_the_run(node, monkeypatch, config, answer, cuda, fix):
    node(answer, cuda)
    monkeypatch.setattr(torch.cuda, "init", raises("Error 802: system not yet initialized"))
    with pytest.raises(UserError, match=f"{fix}.*--use_cpu"):
        steadytune.train(replace(config, use_cpu=False))
    assert choose_device(use_cpu=True).type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device(use_cpu=False).type == "cpu"


@pytest.mark.parametrize(("answer", "vendor"), [("No devices were found", "0x10de"), (NO_DRIVER, "0x1a03")])
def test_a_job_with_the_tools_and_no_gpu_trains_on_the_cpu(node, answer, vendor):
    node(answer, vendor=vendor)
    assert choose_device(use_cpu=False).type == "cpu"


@pytest.mark.parametrize(
    ("error", "fix"),
    [
        ("CUDA error: no kernel image is available for execution on the device\nFor debugging", "not built for it"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable\nFor debugging", "another process"),
    ],
)
def test_a_gpu_that_runs_no_kernel_stops_the_run(gpus, monkeypatch, error, fix):
    gpus(1)
    monkeypatch.setattr(device, "_start", raises(error))
    with pytest.raises(UserError, match=fix) as caught:
        choose_device(use_cpu=False)
    assert "debugging" not in str(caught.value)


@pytest.mark.parametrize(("count", "index"), [(1, 0), (8, 3)], ids=["gpus-per-task", "gpus-per-node"])
def test_a_slurm_task_takes_its_own_gpu(gpus, count, index):
    gpus(count, LOCAL_RANK=3, SLURM_LOCALID=3)
    assert choose_device(use_cpu=False) == torch.device("cuda", index)


@pytest.mark.parametrize("slurm", [{}, {"SLURM_LOCALID": 0}], ids=["torchrun", "torchrun in a Slurm task"])
def test_more_ranks_than_gpus_are_refused(gpus, slurm):
    gpus(1, LOCAL_RANK=1, **slurm)
    with pytest.raises(UserError, match="Local rank 1 has no GPU"):
        choose_device(use_cpu=False)


@pytest.mark.parametrize(("major", "warns"), [(7, True), (8, False)])
def test_emulated_bf16_is_named(gpus, monkeypatch, caplog, major, warns):
    gpus(1)
    properties = type("Properties", (), {"major": major, "name": "Tesla T4"})
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    warn_if_bf16_is_emulated(torch.device("cuda", 0))
    assert ("Tesla T4 has no bf16" in caplog.text and "--fp16" in caplog.text) == warns


@pytest.mark.parametrize("own", [{}, {"PYTORCH_ALLOC_CONF": ""}, {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:512"}])
def test_cuda_starts_with_expandable_segments_unless_the_user_has_set_the_allocator(gpus, monkeypatch, own):
    gpus(1, **own)
    seen = {}
    monkeypatch.setattr(device, "_start", lambda _: seen.update(os.environ))
    choose_device(use_cpu=False)
    settings = {name: seen[name] for name in ALLOCATOR_SETTINGS if name in seen}
    assert settings == (own or {"PYTORCH_ALLOC_CONF": "expandable_segments:True"})


@pytest.mark.parametrize(
    "error",
    [
        "CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "Triton Error [CUDA]: out of memory",
    ],
)
def test_a_gpu_library_that_runs_out_of_memory_is_not_blamed_on_the_host(config, monkeypatch, error):
    monkeypatch.setattr(Stepper, "train_step", raises(error))
    with pytest.raises(RunError, match="Out of GPU memory"):
        steadytune.train(config)
