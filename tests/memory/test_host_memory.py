"""The plan and --auto_fit count a node's host memory."""

import json
import re
from dataclasses import replace

import pytest
import torch
from transformers import Qwen3MoeConfig

import steadytune
from steadytune import RunError, UserError
from steadytune.memory import fitter
from steadytune.memory.choice import Choice
from steadytune.memory.plan import Machine
from steadytune.memory.sizes import measure_model
from steadytune.model.architecture import read_architecture
from steadytune.model.loading.load import load_model
from steadytune.training import preflight, run
from tests.model.loading.test_one_copy import backing, fp8, mixture
from tests.support.families import write_family
from tests.support.fitting import ROOMY, out_of_memory
from tests.support.runs import write_model
from tests.support.tokenizers import byte_level_tokenizer


@pytest.fixture
def node(monkeypatch):
    """Has the plan take this machine for one with a GPU, and with `host` bytes free."""

    def give(host):
        machine = Machine(device="cuda", name="a GPU", capacity=ROOMY * 1e9, host=host)
        monkeypatch.setattr(preflight, "find_machine", lambda *_: machine)

    return give


def test_a_mixture_of_30b_needs_its_experts_once_on_a_node(config, tmp_path, capsys, monkeypatch, node):
    Qwen3MoeConfig(num_hidden_layers=48, head_dim=128, dtype="bfloat16").save_pretrained(tmp_path / "30b")
    config = replace(config, model_name_or_path=tmp_path / "30b", tokenizer_name=config.model_name_or_path, bf16=True)
    steadytune.train(replace(config, dry_run=True, plan_gpus=8, plan_gpu_memory=80, fsdp="full_shard"))
    assert "and 58 GB of host memory per node" in capsys.readouterr().out  # 48 x 128 x 3 x 2048 x 768 x 2 bytes.
    node(50e9)
    monkeypatch.setattr(run._Run, "_load_model", lambda _: pytest.fail("the weights are loading"))
    with pytest.raises(UserError, match="will not fit this node's 50 GB of free host memory"):
        steadytune.train(config)


def stored_stacked(folder):
    return write_family(folder, "gpt_oss")


def sharded_mixture(folder):
    model = load_model(str(mixture(folder)), Qwen3MoeConfig.from_pretrained(folder), None, False)
    model.save_pretrained(folder / "sharded", max_shard_size="50KB")
    return folder / "sharded"


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("write", [write_model, mixture, sharded_mixture, stored_stacked, fp8])
def test_the_plan_counts_the_weights_that_loading_really_copies(config, tmp_path, write, lora):
    config = replace(config, model_name_or_path=write(tmp_path), use_lora=lora)
    architecture = read_architecture(config)
    model = load_model(config.model_name_or_path, architecture.config, None, False)
    copied = sum(each.nbytes for each in model.parameters() if not backing(each)[0][1])
    assert measure_model(config, architecture, None).loading.per_node == copied


def test_each_rank_has_its_own_adapter_and_grown_tables(config, tmp_path):
    config = replace(config, model_name_or_path=write_model(tmp_path, dtype=torch.bfloat16))
    architecture, tokenizer = read_architecture(config), byte_level_tokenizer()
    assert measure_model(config, architecture, tokenizer).loading.per_rank == 0
    adapted = measure_model(replace(config, use_lora=True), architecture, tokenizer)
    assert adapted.loading.per_rank == 4 * adapted.trained
    settings = json.loads((tmp_path / "config.json").read_text()) | {"vocab_size": 602}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    grown = measure_model(config, read_architecture(config), tokenizer)
    assert grown.loading.per_rank == 2 * len(tokenizer) * 32 * 2  # The embedding and the head, in bf16.


@pytest.fixture
def fitting(config):
    return replace(config, auto_fit=True, memory_limit=ROOMY, cuda_graphs=False, max_steps=1)


def test_the_probes_offload_only_what_the_host_holds(fitting, tmp_path, capsys, monkeypatch, node):
    def only_offloading_fits(prober):
        costs = prober.plan.costs
        in_tiles = Choice(prober.shape.longest, costs.blocks, tiled=True)
        return costs.matching(in_tiles, ROOMY * 1e9 + 100), 0

    monkeypatch.setattr(fitter.Prober, "_counted_costs", only_offloading_fits)
    monkeypatch.setattr(fitter, "_CHECKS", 0)
    node(1e9)
    steadytune.train(fitting)
    assert re.search("Auto fit .*activations offloaded", capsys.readouterr().out)
    node(1000)
    with pytest.raises(UserError, match="free host memory are too few to offload activations"):
        steadytune.train(replace(fitting, output_dir=tmp_path / "small host"))


@pytest.mark.parametrize(("host", "offloads"), [(1e9, True), (1000, False)])
def test_after_running_out_of_memory_it_offloads_only_what_the_host_holds(fitting, capsys, node, host, offloads):
    node(host)
    with out_of_memory("forward", step=0, times=99), pytest.raises(RunError, match="even on a single example"):
        steadytune.train(fitting)
    assert ("activations offloaded" in capsys.readouterr().err) == offloads
