"""What the dry run says of memory and disk."""

import re
import shlex
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import LlamaConfig

import steadytune
from steadytune import UserError
from steadytune.cli import main
from steadytune.distributed import host_memory
from steadytune.engines.choice import Choice
from steadytune.engines.layout import choose_layout
from steadytune.engines.memory import GB, estimate, estimated_costs, host_bytes, measure, ranks_in_a_node
from steadytune.model.architecture import Architecture
from steadytune.training.memory_advice import Planner, Setup, Workload

GROUPED = {"num_key_value_heads": 8, "max_position_embeddings": 8192}
SHAPES = {
    "7b": LlamaConfig(),
    "8b": LlamaConfig(vocab_size=128256, intermediate_size=14336, **GROUPED),
    "70b": LlamaConfig(
        hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64, **GROUPED
    ),
}


@pytest.fixture
def plan(tmp_path, chats, capsys):
    """All that a dry run prints for a folder that has only the model's config."""

    def run(shape, gpus, gigabytes, flags=""):
        SHAPES[shape].save_pretrained(tmp_path / shape)
        command = f"train --model_name_or_path {tmp_path / shape} --data_path {chats} --dry_run --use_cpu --bf16"
        command += f" --per_device_train_batch_size 1 --plan_gpus {gpus} --plan_gpu_memory {gigabytes} {flags}"
        assert main(shlex.split(command)) == 0
        return "".join(capsys.readouterr())

    return run


def suggestions(printed):
    return re.findall(r"With (--.*?) it needs", printed)


def estimate_for_7b(config, ranks, **flags):
    config = replace(config, dry_run=True, bf16=True, gradient_checkpointing=True, plan_gpus=ranks, **flags)
    sizes, layout = measure(config, Architecture(SHAPES["7b"], 2048, False, False), None), choose_layout(config, ranks)
    return estimate(sizes, config, layout, 2048, "cuda"), host_bytes(sizes, config, layout)


def test_planning_for_7b_suggests_flags_that_fit(config, tmp_path, capsys, monkeypatch):
    SHAPES["7b"].save_pretrained(tmp_path / "7b")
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
    assert "will not fit a GPU of 40 GB" in err and suggestions(err) == ["--gradient_checkpointing --deepspeed zero3"]
    assert "100.0 GB free, and 2 checkpoints" in err
    steadytune.train(replace(dry, gradient_checkpointing=True, deepspeed="zero3"))
    assert "should fit" in capsys.readouterr().out


def test_a_folder_with_only_a_config_can_be_planned_for_but_not_trained(plan, config, tmp_path):
    printed = plan("7b", 8, 80, "--deepspeed zero3")
    assert "6,738,415,616 parameters" in printed and "taken to have 2,048 tokens" in printed and "should fit" in printed
    with pytest.raises(UserError):
        steadytune.train(replace(config, model_name_or_path=tmp_path / "7b", dry_run=True))


def test_8b_on_24_gb_is_offered_lora_and_each_suggestion_fits(plan):
    offered = suggestions(plan("8b", 1, 24))
    assert offered == ["--gradient_checkpointing --deepspeed zero3_offload", "--use_lora --gradient_checkpointing"]
    assert all("should fit" in plan("8b", 1, 24, flags) for flags in offered)


def test_offload_is_suggested_with_its_host_memory(plan):
    printed = plan("70b", 8, 80, "--gradient_checkpointing")
    host = re.search(r"zero3_offload it needs about [\d.]+ GB, and ([\d,]+) GB of host memory per node", printed)
    assert (
        22 * 69 < int(host[1].replace(",", "")) < 2 * 22 * 69
    )  # 22 bytes a parameter, and less than twice by rounding.
    assert suggestions(printed)[1] == "--use_lora --deepspeed zero3"


def test_a_qlora_run_is_not_told_to_use_qlora(plan):
    printed = plan("70b", 1, 24, "--q_lora --gradient_checkpointing")
    assert "will not fit a GPU of 24 GB. Lower --model_max_length" in printed and "_lora" not in printed


def test_qlora_is_suggested_without_the_sharding_that_it_refuses(plan):
    offered = suggestions(plan("8b", 1, 12, "--use_lora --gradient_checkpointing --fsdp full_shard"))
    assert offered[-1] == "--q_lora and no --fsdp"


def test_offloading_7b_takes_about_200_gb_of_host_memory(config):
    _, host = estimate_for_7b(config, 8, deepspeed="zero3_offload")
    assert 8 * host / GB == pytest.approx(200, rel=0.1)
    assert estimate_for_7b(config, 8, deepspeed="zero3")[1] == 0


def test_hybrid_sharding_gains_nothing_from_a_second_node(config):
    one_node = estimate_for_7b(config, 8, fsdp="full_shard")
    assert (
        estimate_for_7b(config, 16, fsdp="hybrid_shard") == one_node != estimate_for_7b(config, 16, fsdp="full_shard")
    )


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ({"LOCAL_WORLD_SIZE": "4"}, 4),
        ({"SLURM_NTASKS": "16", "SLURM_NTASKS_PER_NODE": "4"}, 4),
        ({"SLURM_NTASKS": "4", "SLURM_NTASKS_PER_NODE": "1", "LOCAL_SIZE": "4"}, 4),
        ({"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "1"}, 8),  # Each task has started several ranks.
    ],
)
def test_a_real_run_takes_the_size_of_a_node_from_its_launcher(config, monkeypatch, variables, ranks):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    layout = choose_layout(replace(config, fsdp="hybrid_shard"), 16)
    assert ranks_in_a_node(config, layout) == ranks
    assert ranks_in_a_node(replace(config, dry_run=True, plan_gpus=16), layout) == 8


@pytest.mark.parametrize(("free", "warned"), [(100e9, True), (400e9, False)])
def test_a_run_on_gpus_is_warned_if_the_host_is_too_small_for_offload(config, monkeypatch, caplog, free, warned):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 * 2**30))
    monkeypatch.setattr(host_memory, "available_bytes", lambda: free)
    config = replace(config, bf16=True, deepspeed="zero3_offload")
    architecture = Architecture(SHAPES["7b"], 2048, False, False)
    setup = Setup(config, choose_layout(config, 8), measure(config, architecture, None))
    Planner(setup, Workload(architecture, None, np.array([2048]), 2048, 8), torch.device("cuda")).tell_whether_it_fits()
    assert ("of host memory, and this node has" in caplog.text) == warned


def test_zero3_prefetches_up_to_its_limit_of_live_parameters(config):
    def buffers(live):
        zero = f'"stage": 3, "stage3_max_reuse_distance": 0, "stage3_max_live_parameters": {live}'
        return estimate_for_7b(config, 8, deepspeed=f'{{"zero_optimization": {{{zero}}}}}')[0]["buffers"]

    assert buffers(2e9) - buffers(1e9) == pytest.approx(2 * GB)


def test_auto_fit_is_expected_to_shard_and_to_use_the_room(plan):
    flags = "--auto_fit --gradient_checkpointing --gradient_accumulation_steps 8"
    assert re.search("should fit.*expect FSDP2 on 8 ranks.*blocks recomputed: 0", plan("7b", 8, 80, flags))
    assert re.search("should fit.*expect FSDP2 on 8 ranks.*blocks recomputed: [1-9]", plan("7b", 8, 24, flags))
    assert "will not fit in --memory_limit 10" in plan("7b", 8, 80, f"{flags} --memory_limit 10")
    assert suggestions(plan("8b", 1, 24, "--auto_fit")) == ["--deepspeed zero3_offload", "--use_lora"]


@pytest.mark.parametrize("engine", [{}, {"use_lora": True}, {"deepspeed": "zero3"}, {"fsdp": "full_shard"}])
@pytest.mark.parametrize("recompute", [True, False])
def test_both_forms_of_the_estimate_agree(config, engine, recompute):
    config = replace(config, bf16=True, gradient_checkpointing=recompute, **engine)
    sizes, layout = measure(config, Architecture(SHAPES["7b"], 2048, False, False), None), choose_layout(config, 8)
    whole = sum(estimate(sizes, config, layout, 2048, "cuda").values())
    choice = Choice(2048, recomputed=32 if recompute else 0)
    assert estimated_costs(sizes, config, layout, "cuda").memory(choice) == pytest.approx(whole, rel=0.03)  # One block.
