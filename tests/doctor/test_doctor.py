"""`steadytune doctor` passes on a sound machine, and names each fault that is put in its way."""

import json
import os
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from steadytune import UserError
from steadytune.checkpoint import lock
from steadytune.cli import main
from steadytune.distributed import world
from steadytune.doctor import engines, kernels, machine
from steadytune.doctor.findings import Finding
from steadytune.engines.torch_engine import TorchEngine
from steadytune.model.kernels import fused, linear, torch_kernels, triton_kernels
from tests.support.ranks import on_ranks, rank_environments
from tests.support.runs import ROOT

TINY_SHAPE = kernels.Shape(hidden=64, inner=96, heads=2, blocks=8, length=32)


class Outcome(NamedTuple):
    status: int
    printed: str
    report: dict | None

    @property
    def results(self):
        return {check["name"]: check["status"] for check in self.report["checks"]}

    @property
    def failures(self):
        return {check["name"]: check for check in self.report["checks"] if check["status"] == "failed"}


def doctor(folder, *flags):
    printed, report = StringIO(), Path(folder, "report.json")
    with redirect_stdout(printed), redirect_stderr(printed):
        status = main(["doctor", "--use_cpu", "--output_dir", str(folder), "--json", str(report), *flags])
    leads = os.environ.get("RANK", "0") == "0"
    return Outcome(status, printed.getvalue(), json.loads(report.read_text()) if leads else None)


def _whole(folder):
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_TOKEN": "a secret"}
    kernels.SHAPES["cpu"] = TINY_SHAPE
    return doctor(folder)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.full)])
def test_a_sound_machine_passes(tmp_path, ranks):
    (tmp_path / ".steadytune-checkpoint-5").mkdir()  # A run is saving here.
    first, *others = on_ranks(ranks, _whole, tmp_path)
    assert (first.status, first.report["passed"], first.report["unfinished"]) == (0, True, None), first.printed
    assert all((other.status, other.printed) == (0, "") for other in others)
    passed = [name for name, status in first.results.items() if status == "ok"]
    for kind, count in {"Kernel": 6, "Engine": 5, "Resume": 5, "Output folder": 1, "Links": ranks - 1}.items():
        assert sum(name.startswith(kind) for name in passed) == count, first.printed
    assert {"LoRA", "QLoRA"} <= set(passed)
    assert "Resume: FSDP2 to ZeRO-2" in passed and "tokens/s a rank" in first.printed
    assert len(first.report["ranks"]) == ranks and "a secret" not in json.dumps(first.report)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".steadytune-checkpoint-5", "report.json"]


@pytest.mark.parametrize("kernels", [torch_kernels, triton_kernels], ids=["torch", "Triton"])
def test_a_wrong_kernel_is_named(tmp_path, monkeypatch, kernels):
    if kernels is triton_kernels and torch.cuda.is_available():
        pytest.skip("beside a GPU Triton's interpreter is off, so its kernels take no CPU tensors")
    monkeypatch.setattr(fused, "uses_triton", lambda device: kernels is triton_kernels)
    monkeypatch.setattr(kernels, "swiglu", lambda gate, up: F.gelu(gate) * up)
    outcome = doctor(tmp_path, "--only", "kernels")
    [(name, failure)] = outcome.failures.items()
    assert outcome.status == 1 and not outcome.report["passed"] and name.startswith("Kernel: SwiGLU")
    assert "wrong results in fp32" in failure["detail"] and "output of LlamaMLP" in failure["detail"]
    assert f"Fix: {failure['fix']}" in outcome.printed and f"These checks failed: {name}." in outcome.printed
    assert "Traceback" not in outcome.printed and "Traceback" in failure["log"]


def _each_in_its_own_folder(folder):
    lock._VISIBLE_WITHIN = 0.2
    own = folder / os.environ["RANK"]
    own.mkdir()
    os.chdir(own)
    return doctor(".", "--only", "folder", "engines")


def test_a_folder_that_the_ranks_do_not_share_is_named(tmp_path):
    first, second = on_ranks(2, _each_in_its_own_folder, tmp_path)
    assert (first.status, second.status, list(first.failures)) == (1, 1, ["Output folder"])
    assert "Rank 1 cannot see the folder" in first.printed and "all nodes share" in first.printed
    assert first.results["Engines"] == "skipped"


def test_the_report_names_no_host_and_no_folder(tmp_path, monkeypatch):
    def fails(*_):
        raise OSError("gpu7.example.org:29500 and [10.1.2.3]:5 refused /data/alice/x.so")

    monkeypatch.setattr("platform.node", lambda: "gpu7")
    monkeypatch.setenv("CUDA_HOME", "/opt/alice/cuda")
    monkeypatch.setattr(machine, "check_links", fails)
    failed = doctor(tmp_path, "--only", "links")
    passed = doctor(tmp_path, "--only", "folder", "--output_dir", str(tmp_path / "runs of alice"))
    assert "gpu7" in failed.printed and "runs of alice" in passed.printed
    text = json.dumps([failed.report, passed.report])
    private = ("gpu7", "example.org", "10.1.2.3", "alice", str(tmp_path), str(ROOT), sys.prefix)
    assert [word for word in private if word in text] == []
    assert 'File "steadytune/doctor/findings.py"' in failed.failures["Links"]["log"]
    assert "GB/s" in passed.report["checks"][-1]["detail"]


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    outcome = doctor(tmp_path, "--only", "folder", "--output_dir", str(tmp_path / "file" / "out"))
    assert outcome.status == 1 and "Cannot write" in outcome.failures["Output folder"]["detail"]


@pytest.fixture
def one_engine(monkeypatch):
    """And no adapter."""
    monkeypatch.setattr(engines, "engine_flags", lambda ranks: {"one device": {}})
    monkeypatch.setattr(engines._Trial, "train_adapter", lambda *_, **__: Finding("skipped", ""))


@pytest.mark.full
def test_a_wrong_4_bit_product_is_named(tmp_path, monkeypatch):
    import bitsandbytes

    monkeypatch.setattr(engines, "engine_flags", lambda ranks: {})
    # Both alike, or the run's own check would leave the fused layer out.
    product, dequantized = bitsandbytes.matmul_4bit, linear.dequantized
    monkeypatch.setattr(bitsandbytes, "matmul_4bit", lambda *given, **named: product(*given, **named) / 2)
    monkeypatch.setattr(
        linear, "dequantized", lambda *given: dequantized(*given) / (1 + hasattr(given[0], "quant_state"))
    )
    assert list(doctor(tmp_path, "--only", "engines").failures) == ["QLoRA"]


def test_a_resume_that_loses_adams_step_is_named(tmp_path, monkeypatch, one_engine):
    restored = TorchEngine.finish_restore
    monkeypatch.setattr(
        TorchEngine, "finish_restore", lambda engine, saved: restored(engine, saved._replace(adam_step=0))
    )
    [(name, failure)] = doctor(tmp_path, "--only", "engines").failures.items()
    assert name == "Resume: one device to one device" and "in fp32 the loss at step 4 is" in failure["detail"]


def test_a_run_that_is_right_on_a_slow_path_is_a_warning(tmp_path, monkeypatch, one_engine):
    monkeypatch.setattr(torch_kernels, "swiglu", lambda gate, up: F.gelu(gate) * up)
    outcome = doctor(tmp_path, "--only", "engines")
    assert (outcome.status, outcome.results["Engine: one device"]) == (0, "warning")
    assert "Not using the fused SwiGLU kernel" in outcome.printed


def test_the_tiny_run_skips_no_update_in_fp16(tmp_path, monkeypatch, one_engine):
    """As on a T4, where an overflow at the first loss scale would be taken for a fault."""
    monkeypatch.setattr(engines, "half_precision", lambda device: "fp16")
    outcome = doctor(tmp_path, "--only", "engines")
    assert outcome.results["Engine: one device"] == "ok" and " in fp16" in outcome.printed, outcome.printed


def test_a_check_that_may_never_end_gives_its_fix_meanwhile(tmp_path, monkeypatch):
    def stuck(_):
        seen.append(json.loads((tmp_path / "report.json").read_text()))
        time.sleep(2)
        return Finding("ok", "at last")

    seen = []
    monkeypatch.setattr(machine, "check_links", stuck)
    printed = doctor(tmp_path, "--only", "links", "--timeout", "1").printed
    assert f'The check "Links" has run for 1 s. If it never ends: {machine.LINKS_FIX}' in printed
    assert (seen[0]["unfinished"], seen[0]["unfinished_fix"]) == ("Links", machine.LINKS_FIX)


def test_slurm_tasks_that_are_not_ranks_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    assert "srun started several tasks" in doctor(tmp_path, "--only", "links").failures["Device"]["detail"]
    monkeypatch.setenv("SLURM_PTY_PORT", "40000")
    assert not doctor(tmp_path, "--only", "links").failures


def _with_a_bad_link(folder):
    all_reduce = dist.all_reduce

    def flips_a_value(tensor, *rest, **named):
        all_reduce(tensor, *rest, **named)
        if dist.get_rank() == 1 and tensor.dim() and tensor.numel() < 10_000:
            tensor[7] += 1

    dist.all_reduce = flips_a_value
    return doctor(folder)


def test_a_link_that_changes_values_is_named(tmp_path):
    first, second = on_ranks(2, _with_a_bad_link, tmp_path)
    assert (first.status, second.status) == (1, 1)
    assert first.failures["Links"]["detail"] == "on rank 1: all-reduce gave wrong values"


def _with_a_rank_that_hangs(folder):
    dist.init_process_group("gloo")
    if dist.get_rank() == 1:
        torch_kernels.swiglu = lambda gate, up: time.sleep(8)
    return doctor(folder, "--only", "kernels", "--timeout", "4")


@pytest.mark.full
def test_a_rank_that_hangs_ends_in_a_message(tmp_path):
    first, _ = on_ranks(2, _with_a_rank_that_hangs, tmp_path)
    assert first.status == 1 and 'lost each other in the check "Kernel: SwiGLU' in first.printed
    assert "stopped answering" in first.failures["Kernel: SwiGLU (torch)"]["detail"]


@pytest.mark.full(keep_first=False)
def test_a_rank_that_hangs_inside_an_engine_is_named(tmp_path):
    code = f"""import os, time
from steadytune.cli import main
from steadytune.training.step import Stepper
if os.environ["RANK"] == "1":
    Stepper.train_step = lambda *_: time.sleep(600)
exit(main("doctor --use_cpu --only engines --timeout 20 --output_dir {tmp_path} --json {tmp_path}/report".split()))"""
    ranks = [
        subprocess.Popen([sys.executable, "-c", code], env=os.environ | own, stderr=subprocess.PIPE, text=True)
        for own in rank_environments(2)
    ]
    printed = "".join(rank.communicate(timeout=500)[1] for rank in ranks)
    assert [rank.returncode for rank in ranks] == [1, 1]
    assert 'The check "Engine: DDP" has run for 20 s' in printed
    assert "Error on rank 1" in printed or "lost each other" in printed


def test_an_unusable_gpu_is_in_the_report(tmp_path, monkeypatch):
    def refuse(use_cpu):
        raise UserError("Update the driver.")

    monkeypatch.setattr(world, "choose_device", refuse)
    outcome = doctor(tmp_path)
    assert outcome.status == 2 and outcome.failures["Device and launcher"]["detail"] == "Update the driver."
    assert outcome.report["torch"] == torch.__version__


def test_libraries_that_differ_between_ranks_or_are_too_old_are_named():
    here = machine.describe_rank(torch.device("cpu"))
    old = here | {"libraries": here["libraries"] | {"transformers": "4.28.0"}}
    assert "and 4.28.0 on rank 1" in machine.check_libraries([here, old]).detail
    finding = machine.check_libraries([old])
    assert finding.detail == "transformers 4.28.0 is not supported" and "pip install 'transformers" in finding.fix


def test_shared_gpus_and_emulated_bf16_are_named():
    def rank(uuid, native_bf16=True):
        gpu = {"name": "T4", "uuid": uuid, "memory": 2**34, "native_bf16": native_bf16, "driver": "580", "cuda": "13.0"}
        return {"host": "node", "gpu": gpu}

    assert machine.check_device([rank("a"), rank("b")]).detail.startswith("2 x T4 (16 GB, driver 580)")
    assert machine.check_device([rank("a"), rank("a")]).status == "failed"
    assert "--fp16" in machine.check_device([rank("a", native_bf16=False)]).fix


def test_the_timing_counts_the_arithmetic_that_torch_counts(monkeypatch):
    """With FLOPs in place of seconds the matrix rate is 1, and the share is the formula over torch's own count."""

    def flops_of(work, device):
        with FlopCounterMode(display=False) as counter:
            work()
        return counter.get_total_flops()

    monkeypatch.setattr(kernels, "seconds_for", flops_of)
    shape = kernels.Shape(hidden=512, inner=1376, heads=4, blocks=8, length=4)
    figures = kernels._measure(shape, torch.device("cpu"), torch.float32)
    assert figures["matrix_flops"] == 1 and figures["share_of_matrix_rate"] == pytest.approx(1, abs=0.02)
    assert 1 / figures["tokens_per_second"] == pytest.approx(8 * shape.block_flops, rel=0.02)


def test_the_report_replaces_only_an_earlier_report(tmp_path):
    (tmp_path / "rows.json").write_text('[{"text": "mine"}]')
    command = ["doctor", "--use_cpu", "--only", "folder", "--output_dir", str(tmp_path), "--json"]
    assert [main([*command, str(tmp_path / name)]) for name in ("rows.json", "config.json")] == [2, 2]
    assert [path.read_text() for path in tmp_path.iterdir()] == ['[{"text": "mine"}]']
    assert [doctor(tmp_path, "--only", "folder").status for _ in range(2)] == [0, 0]
