"""The estimate, against counts that are made another way."""

from dataclasses import replace

import pytest
from transformers import AutoConfig, LlamaConfig

import steadytune
from steadytune.engines.layout import choose_layout
from steadytune.memory.choice import Choice
from steadytune.memory.estimate import GB, estimate, host_bytes, ranks_in_a_node
from steadytune.memory.sizes import measure_model
from steadytune.model.architecture import Architecture
from tests.support.families import stock_model, write_family
from tests.support.fitting import ROOMY, choosing
from tests.support.rows import write_rows


def sizes_of(config, model_config):
    return measure_model(config, Architecture(model_config, 2048, False), None)


def costs_for_7b(config, ranks, **flags):
    config = replace(config, **{"config_name": "7b", "dry_run": True, "bf16": True, "plan_gpus": ranks} | flags)
    sizes = sizes_of(config, LlamaConfig())
    costs = estimate(sizes, config, choose_layout(config, ranks), "cuda")
    return costs, host_bytes(sizes, config, costs, Choice(2048, 32))


def test_offloading_7b_takes_about_200_gb_of_host_memory(config):
    assert costs_for_7b(config, 8, deepspeed="zero3_offload")[1] / GB == pytest.approx(200, rel=0.1)
    assert costs_for_7b(config, 8, deepspeed="zero3")[1] == 0


def test_hybrid_sharding_gains_nothing_from_a_second_node(config):
    one_node, hybrid, two_nodes = (
        costs_for_7b(config, ranks, fsdp=strategy)[0].memory(Choice(2048, 32))
        for ranks, strategy in [(8, "full_shard"), (16, "hybrid_shard"), (16, "full_shard")]
    )
    assert hybrid == one_node > two_nodes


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


def test_zero3_prefetches_up_to_its_limit_of_live_parameters(config):
    def buffers(live):
        zero = f'"stage": 3, "stage3_max_reuse_distance": 0, "stage3_max_live_parameters": {live}'
        return costs_for_7b(config, 8, deepspeed=f'{{"zero_optimization": {{{zero}}}}}')[0].buffers

    assert buffers(2e9) - buffers(1e9) == pytest.approx(2 * GB)


def test_only_engines_that_sum_in_fp32_leave_gradients_unreduced(config):
    def kept(**flags):
        costs = costs_for_7b(config, 8, **flags)[0]
        return costs.kept_weights / 6_738_415_616, costs.kept_gradients / 6_738_415_616

    assert kept() == (0, 0) and kept(deepspeed="zero2", bf16=False) == (0, 4)
    assert kept(deepspeed="zero3") == (2, 0) and kept(fsdp="full_shard") == (2, 4)


def test_frozen_towers_are_left_out(config, tmp_path):
    folder = write_family(tmp_path, "mistral3")
    model, sizes = stock_model(folder, "mistral3"), sizes_of(config, AutoConfig.from_pretrained(folder))
    assert sizes.total == model.num_parameters() and sizes.frozen == 0
    assert sizes.trained == model.model.language_model.num_parameters() + model.lm_head.weight.numel()


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama2", {}),
        ("qwen3_moe", {"moe_intermediate_size": 48, "num_experts": 16, "num_experts_per_tok": 8}),
        ("qwen3_5", {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
        ("granite4_h", {"mamba_n_heads": 4, "mamba_d_state": 128, "mamba_chunk_size": 256}),
    ],
)
def test_a_blocks_activations_are_about_those_that_autograd_saves(config, tmp_path, family, changes):
    """At proportions like the published models'. The probes count what is saved, on the run's own path."""
    folder = write_family(tmp_path / "model", family, hidden_size=128, intermediate_size=448, **changes)
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": list(range(256))}])
    config = replace(config, model_name_or_path=folder, data_path=rows, model_max_length=256, max_steps=1)
    with choosing(Choice(256, 0)) as counted:
        steadytune.train(replace(config, memory_limit=ROOMY))
    costs = estimate(sizes_of(config, AutoConfig.from_pretrained(folder)), config, choose_layout(config, 1), "cpu")
    assert costs.block_token == pytest.approx(counted[0].block_token, rel=0.3)
