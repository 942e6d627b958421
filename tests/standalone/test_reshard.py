"""The converter and its command line, on real checkpoints."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

from steadytune.cli import main as steadytune_main
from steadytune.standalone.reshard import ReshardError, main, reshard
from tests.support.foreign.resuming import QUICK_SCRIPTS, SCRIPTS, assert_same_values, read_files
from tests.support.foreign.stock_models import snapshot

ALL_SCRIPTS = [pytest.param(name, marks=[] if name in QUICK_SCRIPTS else [pytest.mark.full]) for name in SCRIPTS]
OPTIMIZER = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"


@contextmanager
def rewritten(path):
    content = torch.load(path, weights_only=False)
    yield content
    torch.save(content, path)


def random_config(draw, script):
    """Offload stays as the script has it, since turning it on adds a setting for DeepSpeed's own Adam."""
    options = script.options | {
        "stage": draw.choice([1, 2, 3]),
        "sub_group_size": draw.choice([0, 50, 333, 1e9]),
        "round_robin_gradients": draw.random() < 0.5,
        "parameter_alignment": draw.random() < 0.5,
    }
    return {"zero_optimization": options}


def trainer_files(folder):
    """accelerate's are written anew, so their content counts and not their bytes. Random states are tested apart."""
    files = [path for path in folder.iterdir() if path.is_file() and not path.name.startswith(("rng_", "random_"))]
    return {path.name: torch.load(path) if path.name == "scheduler.bin" else path.read_bytes() for path in files}


@pytest.mark.parametrize("name", ALL_SCRIPTS)
def test_resharding_to_any_layouts_and_back_gives_the_same_state_bit_for_bit(unbroken, name, tmp_path):
    run, draw = unbroken(name), random.Random(name)
    before = snapshot(run.folder)
    # With round-robin gradients, DeepSpeed's own slice mappings overlook the shuffle. No resume reads them.
    ignored = ["/param_slice_mappings/"] if "round-robin" in name else []
    expected = read_files(run.folder, ignored)
    for trip in range(6):
        folder = run.folder
        # The first trip changes only the rank count, to more ranks than the smallest parameter has values.
        layouts = (
            [(draw.randint(1, 7), random_config(draw, run.script)) for _ in range(draw.randint(1, 2))]
            if trip
            else [(15, None)]
        )
        for hop, (ranks, config) in enumerate([*layouts, (2, run.script.config())]):
            reshard(folder, tmp_path / f"{trip}-{hop}", ranks, deepspeed=config)
            folder = tmp_path / f"{trip}-{hop}"
        assert_same_values(read_files(folder, ignored), expected)
        assert trainer_files(folder) == trainer_files(run.folder), layouts
    assert snapshot(run.folder) == before


@pytest.mark.parametrize("name", ["trainer-zero3", "trainer-zero2-bf16", "accelerate-zero2-frozen"])
@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeeds_own_tool_reads_the_same_weights_from_the_result(unbroken, name, stage, tmp_path):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as weights

    reshard(unbroken(name).folder, tmp_path / "new", 5, stage)
    assert_same_values(weights(tmp_path / "new"), weights(unbroken(name).folder))


def test_each_buffer_counts_adams_steps_in_a_tensor_of_its_own(unbroken, tmp_path):
    reshard(unbroken("trainer-zero3").folder, tmp_path / "new", 1)
    steps = [value for key, value in read_files(tmp_path / "new").items() if key.endswith("/step")]
    assert len({step.data_ptr() for step in steps}) == len(steps) > 2
    assert {step.item() for step in steps} == {3}


def test_a_checkpoint_from_before_adams_first_update(unbroken, tmp_path):
    """As when fp16 overflows have skipped every update so far."""
    folder = unbroken("trainer-zero3").copy_to(tmp_path)
    for rank in (0, 1):
        with rewritten(folder / "global_step3" / OPTIMIZER.format(rank)) as file:
            file["optimizer_state_dict"]["optimizer_state_dict"]["state"].clear()
    reshard(folder, tmp_path / "there", 3, 2)
    reshard(tmp_path / "there", tmp_path / "back", 2, 3)
    assert_same_values(read_files(tmp_path / "back"), read_files(folder))


def test_every_rank_gets_a_random_state_and_accelerates_count_starts_over(unbroken, tmp_path):
    source = unbroken("trainer-zero3").folder
    reshard(source, tmp_path / "three", 3)
    reshard(source, tmp_path / "one", 1)
    assert (tmp_path / "three/rng_state_1.pth").read_bytes() == (source / "rng_state_1.pth").read_bytes()
    for borrowed in ("three/rng_state_2.pth", "one/rng_state.pth"):
        assert (tmp_path / borrowed).read_bytes() == (source / "rng_state_0.pth").read_bytes()

    source = unbroken("accelerate-zero2-frozen").folder
    reshard(source, tmp_path / "accelerate", 3)
    old = torch.load(source / "random_states_0.pkl", weights_only=False)
    new = torch.load(tmp_path / "accelerate/random_states_2.pkl", weights_only=False)
    assert (old["step"], new["step"]) == (9, 0)
    assert new["random_state"] == old["random_state"]
    assert (new["numpy_random_seed"][1] == old["numpy_random_seed"][1]).all()
    assert torch.equal(new["torch_manual_seed"], old["torch_manual_seed"])


@pytest.mark.parametrize(
    ("saved", "counts", "warning"),
    [
        ({"last_epoch": 6}, [3, 9], "goes from 3 to 9"),
        ({"last_epoch": 3}, [3, 3], None),  # As with `step_scheduler_with_optimizer=False`.
        ({"last_epoch": 6, "lr_lambdas": "absent"}, [6, 6], "holds the length of its schedule"),
    ],
)
def test_accelerates_scheduler_on_one_rank_and_then_three(unbroken, tmp_path, caplog, saved, counts, warning):
    folder = unbroken("accelerate-zero2-frozen").copy_to(tmp_path)
    with rewritten(folder / "scheduler.bin") as state:
        state.update(saved)
        if state["lr_lambdas"] == "absent":
            del state["lr_lambdas"]
    if inexact := "lr_lambdas" in saved:
        with pytest.raises(ReshardError, match=f"{warning}.*inexact"):
            reshard(folder, tmp_path / "one", 1)
    reshard(folder, tmp_path / "one", 1, inexact=inexact)
    reshard(tmp_path / "one", tmp_path / "three", 3, inexact=inexact)
    assert [torch.load(tmp_path / name / "scheduler.bin")["last_epoch"] for name in ("one", "three")] == counts
    assert warning in caplog.text if warning else not caplog.text


def test_the_file_runs_alone_and_imports_neither_steadytune_nor_deepspeed(unbroken, copied_to, tmp_path):
    source = unbroken("trainer-zero3").folder
    command = [sys.executable, "-X", "importtime", "-I", "reshard.py", source, tmp_path / "new", "--ranks", "3"]
    done = subprocess.run([*command, "--stage", "2"], cwd=copied_to, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "torch" in imported and not imported & {"steadytune", "deepspeed", "transformers", "accelerate"}
    assert "for ZeRO-2 on 3 ranks" in done.stdout and "accumulation at 12" in done.stdout
    reshard(source, tmp_path / "expected", 3, 2)
    assert_same_values(read_files(tmp_path / "new"), read_files(tmp_path / "expected"))


@pytest.mark.parametrize("command", [main, lambda words: steadytune_main(["checkpoint", "reshard", *words])])
def test_both_commands_convert_and_report_a_mistake_in_one_line(unbroken, tmp_path, capsys, command):
    config = tmp_path / "zero3.json"
    config.write_text(json.dumps({"zero_optimization": {"stage": 3, "sub_group_size": 1e2}}), encoding="utf-8-sig")
    words = [
        str(unbroken("trainer-zero2-bf16").folder),
        str(tmp_path / "new"),
        "--ranks",
        "3",
        "--deepspeed",
        str(config),
    ]
    assert command(words) == 0
    assert "for ZeRO-3 on 3 ranks" in capsys.readouterr().out
    assert any(key.endswith("fp32_flat_groups/5") for key in read_files(tmp_path / "new"))
    assert command(words) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Error: ") and "already exists" in line


def test_our_own_checkpoints_need_no_resharding(tmp_path, capsys):
    (tmp_path / "manifest.json").write_text("{}")
    assert steadytune_main(["checkpoint", "reshard", str(tmp_path), str(tmp_path / "new"), "--ranks", "2"]) == 2
    assert "resumes on any layout" in capsys.readouterr().err


def assert_refused(folder, message, ranks=3, **options):
    before = snapshot(folder.parent)
    with pytest.raises(ReshardError, match=message):
        reshard(folder, folder.parent / "new", ranks, **options)
    assert snapshot(folder.parent) == before


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made-by-a-pickle",)


def _zero(file):
    return file["optimizer_state_dict"]


def _first_state(file):
    return _zero(file)["base_optimizer_state"]["state"][0]


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model", lambda file: file.update(mp_world_size=2), "tensor or pipeline parallelism"),
        ("model", lambda file: file.update(module=None), "tensor or pipeline parallelism"),
        ("model", lambda file: file.update(num_experts=[4]), "expert parallelism"),
        ("model", lambda file: file.update(ds_config="zero2.json"), "does not record its DeepSpeed config"),
        ("model", lambda file: file["module"].update({"w.quant_state.bitsandbytes__nf4": torch.ones(1)}), "quantized"),
        ("model", lambda file: file["param_shapes"][0].popitem(), "values where its parameters need"),
        ("model", lambda file: file.update(extra=MakesAFolder()), r"not on the allow-list \(posix.mkdir\)"),
        ("optimizer", lambda file: _zero(file).update(partition_count=[3, 3]), "one of 3 shards"),
        ("optimizer", lambda file: _zero(file).update(base_optimizer_state=[{}]), "elastic_checkpoint"),
        ("optimizer", lambda file: _first_state(file).pop("exp_avg_sq"), "not a plain Adam: it keeps exp_avg, step"),
        ("optimizer", lambda file: _zero(file).pop("base_optimizer_state"), "Adam's state was removed"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(unbroken, tmp_path, monkeypatch, file, change, message):
    monkeypatch.chdir(tmp_path)
    folder = unbroken("trainer-zero2-bf16").copy_to(tmp_path)
    name = "mp_rank_00_model_states.pt" if file == "model" else f"bf16_{OPTIMIZER.format(0)}"
    with rewritten(folder / "global_step3" / name) as content:
        change(content)
    assert_refused(folder, message, stage=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 0}, "at least 1, not 0"),
        ({"stage": 4}, "1, 2 or 3, not 4"),
        ({"deepspeed": {}}, "1, 2 or 3, not 0"),
        ({"deepspeed": "missing.json"}, "missing.json cannot be read"),
        ({"deepspeed": '{"zero_optimization": true}'}, "must be JSON objects"),
        ({"deepspeed": {"zero_optimization": {"stage": 3, "sub_group_size": "auto"}}}, "sub_group_size"),
        ({"deepspeed": {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "nvme"}}}}, "NVMe offload"),
    ],
)
def test_a_layout_that_cannot_be_written_is_refused(unbroken, tmp_path, options, message):
    assert_refused(unbroken("trainer-zero3").copy_to(tmp_path), message, **options)


def test_the_wrong_folder_is_named(unbroken, tmp_path):
    folder = unbroken("trainer-zero3").copy_to(tmp_path / "out")
    assert_refused(folder / "global_step3", "Name one checkpoint")
    assert_refused(folder.parent, "Name one checkpoint")
    assert_refused(tmp_path / "missing", "is not a folder")
    with pytest.raises(ReshardError, match="is within it"):
        reshard(folder, folder / "new", 3)
    (folder / "global_step3" / OPTIMIZER.format(1)).unlink()
    assert_refused(folder, f"{OPTIMIZER.format(1)} is missing")
    shutil.rmtree(folder / "global_step3")
    assert_refused(folder, "no DeepSpeed files")


def test_a_write_that_fails_leaves_nothing_and_says_why(unbroken, tmp_path):
    folder = unbroken("trainer-zero3").copy_to(tmp_path)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))  # The model file fits, and the optimizer's does not.
    try:
        with pytest.raises(ReshardError, match="File too large"):
            reshard(folder, tmp_path / "new", 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert list(tmp_path.iterdir()) == [folder]


def test_an_adapter_beside_other_weights_is_warned_of_on_the_way_to_zero3(unbroken, tmp_path, caplog):
    folder = unbroken("trainer-zero2-bf16").copy_to(tmp_path)
    with rewritten(folder / "global_step3/mp_rank_00_model_states.pt") as file:
        for by_name in (file["module"], file["param_shapes"][0]):
            for name in list(by_name):
                by_name[name.replace("q_proj", "q_proj.lora_A")] = by_name.pop(name)
    reshard(folder, tmp_path / "zero2", 3)
    assert not caplog.text
    reshard(folder, tmp_path / "zero3", 3, 3)
    assert "autocast_adapter_dtype=False" in caplog.text


def test_the_scales_of_a_4_bit_base_are_not_taken_for_its_frozen_weights(unbroken, tmp_path):
    """Under QLoRA Trainer leaves the base model out, but not its scales. DeepSpeed wants all frozen weights or none."""
    reshard(unbroken("trl-zero3-lora").folder, tmp_path / "zero2", 2, 2)
    scale = "base_model.model.model.layers.0.mlp.up_proj.weight.quant_state.bitsandbytes__nf4"
    with rewritten(tmp_path / "zero2/global_step3/mp_rank_00_model_states.pt") as file:
        file["module"][scale] = torch.ones(4)
    reshard(tmp_path / "zero2", tmp_path / "new", 3)
    file = torch.load(tmp_path / "new/global_step3/mp_rank_00_model_states.pt", weights_only=False)
    assert scale in file["module"] and file["frozen_param_fragments"] is None


def test_turning_offload_on_adds_what_deepspeeds_cpu_adam_reads(unbroken, tmp_path):
    config = {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}}
    reshard(unbroken("trainer-zero3").folder, tmp_path / "new", 1, deepspeed=config)
    assert [value for key, value in read_files(tmp_path / "new").items() if key.endswith("/bias_correction")] == [
        True,
        True,
    ]
