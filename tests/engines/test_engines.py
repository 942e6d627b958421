"""One loss curve on every engine, held to the oracle."""

import json
import os
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import steadytune
from steadytune.checkpoint.format import read_manifest
from steadytune.engines.interface import optimizer_threads
from steadytune.engines.replicated import ReplicatedEngine
from steadytune.engines.torch_engine import LossScale
from steadytune.training import hardware
from tests.support import oracle
from tests.support.families import HYBRID, family_run
from tests.support.ranks import allow_fp16_under_zero, on_ranks
from tests.support.runs import ENGINES, column, small_run, spread, train_each, write_model

LAYOUTS = {
    1: ["torch", "zero3", "fsdp"],
    2: ["torch", "zero1", "zero2", "zero3", "offload", "fsdp"],
    3: ["zero2", "zero3", "fsdp"],
}
CASES = [(ranks, engine) for ranks, engines in LAYOUTS.items() for engine in engines]


def _train_with_real_fp16(configs):
    allow_fp16_under_zero()
    dist.init_process_group("gloo")
    return [steadytune.train(config) for config in configs]


@pytest.fixture(scope="module")
def runs(llama, chats, tmp_path_factory):
    """Trains all cases of one rank count when the first is asked for."""
    folder = tmp_path_factory.mktemp("engines")
    models = {"untied": llama, "tied": write_model(folder / "tied", tie_word_embeddings=True, attention_bias=True)}
    done = {}

    def get(ranks, engine, tying, precision):
        configs = {
            (ranks, name, tied, kind): small_run(
                models[tied],
                chats,
                folder / f"{ranks}-{name}-{tied}-{kind}",
                eval_data_path=chats,
                gradient_checkpointing=tied == "tied",
                **ENGINES[name],
                **({} if kind == "fp32" else {kind: True, "save_strategy": "steps", "save_steps": 6}),
            )
            for name, (tied, kind) in product(
                LAYOUTS[ranks],
                [("untied", "fp32"), ("tied", "fp32"), *[("tied", "bf16"), ("untied", "fp16")] * (ranks == 2)],
            )
        }
        if (ranks, engine, tying, precision) not in done:
            histories = on_ranks(ranks, _train_with_real_fp16, [spread(config, ranks) for config in configs.values()])[
                0
            ]
            done.update(zip(configs, histories, strict=True))
        config = configs[ranks, engine, tying, precision]
        if tying not in done:
            done[tying] = oracle.train(config)
        return config, done[ranks, engine, tying, precision], done[tying]

    return get


@pytest.mark.parametrize("tying", ["untied", "tied"])
@pytest.mark.parametrize(("ranks", "engine"), CASES)
def test_fp32_matches_the_oracle(runs, ranks, engine, tying):
    config, history, expected = runs(ranks, engine, tying, "fp32")
    assert len(expected.losses) == 6
    assert column(history) == pytest.approx(expected.losses, abs=1e-4)
    assert column(history, "grad_norm") == pytest.approx(expected.norms, rel=1e-3)
    assert column(history, "learning_rate") == pytest.approx(expected.rates, rel=1e-12)
    held_out = oracle.mean_loss(expected.model, list(oracle.examples_of(config).eval)).item()
    assert column(history, "eval_loss")[-1] == pytest.approx(held_out, abs=1e-4)

    exported, report = AutoModelForCausalLM.from_pretrained(config.output_dir, output_loading_info=True)
    assert not any(report.values())
    assert (exported.lm_head.weight is exported.model.embed_tokens.weight) == (tying == "tied")
    for name, weight in expected.model.named_parameters():
        if "k_proj.bias" not in name:  # Its gradient is nearly all rounding, which Adam scales up.
            torch.testing.assert_close(exported.get_parameter(name), weight, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("tying", "precision"), [("tied", "bf16"), ("untied", "fp16")])
@pytest.mark.parametrize("engine", LAYOUTS[2])
def test_16_bits_stay_close_to_the_oracle(runs, engine, tying, precision):
    config, history, expected = runs(2, engine, tying, precision)
    assert column(history) == pytest.approx(expected.losses, abs=0.02)
    assert column(history) != pytest.approx(expected.losses, abs=1e-6)
    assert column(history, "grad_norm") == pytest.approx(expected.norms, rel=0.05)
    weight = load_file(f"{config.output_dir}/model.safetensors")["model.norm.weight"]
    assert (weight != weight.bfloat16().float()).any(), "the masters are fp32"
    saved = read_manifest(Path(config.output_dir, "checkpoint-6"))
    assert saved.hardware["precision"] == precision and (saved.loss_scale is not None) == (precision == "fp16")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_in_one_process(config, precision):
    history = steadytune.train(replace(config, **{precision: True}))
    assert column(history) == pytest.approx(oracle.train(config).losses, abs=0.02)


def _what_each_rank_holds(configs):
    dist.init_process_group("gloo")
    build, held = hardware.build_engine, []

    def watched(objective, *others):
        engine = build(objective, *others)
        local = [getattr(p, "ds_tensor", p.to_local() if hasattr(p, "to_local") else p) for p in objective.parameters()]
        held.append((sum(p.numel() for p in local), sum(len(part) for part in engine.slices("exp_avg"))))
        return engine

    hardware.build_engine = watched
    for config in configs:
        steadytune.train(config)
    return held


def test_sharded_engines_really_shard(config, tmp_path):
    configs = [replace(config, output_dir=tmp_path / name, max_steps=1, **flags) for name, flags in ENGINES.items()]
    total = AutoModelForCausalLM.from_pretrained(config.model_name_or_path).num_parameters()
    for held in on_ranks(2, _what_each_rank_holds, configs):
        shares = {
            name: [round(count / total, 1) for count in counts] for name, counts in zip(ENGINES, held, strict=True)
        }
        assert shares == {
            "torch": [1, 1],
            "zero1": [1, 0.5],
            "zero2": [1, 0.5],
            "zero3": [0.5, 0.5],
            "offload": [0.5, 0.5],
            "fsdp": [0.5, 0.5],
        }


@pytest.mark.full
@pytest.mark.parametrize("families", [["lfm2"], [name for name in HYBRID if name != "lfm2"]], ids=["lfm2", "others"])
def test_recurrent_models_and_the_lean_optimizer_are_really_sharded(config, tmp_path, families):
    runs = [
        family_run(config, tmp_path / f"{name}-{engine}", *HYBRID[name], **ENGINES[engine])
        for name in families
        for engine in ("zero3", "fsdp")
    ]
    runs.append(replace(config, optim="adamw_8bit", bf16=True, **ENGINES["fsdp"]))
    totals = [AutoModelForCausalLM.from_pretrained(run.model_name_or_path).num_parameters() for run in runs]
    held = on_ranks(2, _what_each_rank_holds, [replace(run, max_steps=1) for run in runs])
    for run, total, first, second in zip(runs, totals, *held, strict=True):
        for counts in zip(first, second, strict=True):  # Of the weights, then of the optimizer state.
            assert sum(counts) == pytest.approx(total, rel=0.01), run.output_dir
            assert max(counts) <= total * 2 / 3, run.output_dir  # FSDP2 gives one rank two of three experts.


def test_other_fsdp_strategies(config, tmp_path):
    options = ["shard_grad_op auto_wrap", "full_shard offload", "no_shard"]
    configs = [spread(replace(config, output_dir=tmp_path / text, fsdp=text), 2) for text in options]
    expected = oracle.train(config)
    for history in train_each(2, configs):
        assert column(history) == pytest.approx(expected.losses, abs=1e-4)
        assert column(history, "grad_norm") == pytest.approx(expected.norms, rel=1e-3)


def _gradient_bytes_between_micro_batches(config):
    dist.init_process_group("gloo")
    backward, sizes = ReplicatedEngine.backward, set()

    def watched(self, *arguments):
        loss = backward(self, *arguments)
        gradients = [parameter.grad for parameter in self._parameters.values()]
        storages = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in gradients}
        buckets = {each.untyped_storage().data_ptr(): each.nbytes for each in self._buckets.flat}
        sizes.add(sum((storages | buckets).values()))
        return loss

    ReplicatedEngine.backward = watched
    return sizes, steadytune.train(config)


def test_ddp_holds_its_gradients_once_and_allows_unused_parameters(config, tmp_path):
    # Without an encoder's output, GPT-2 never runs its cross-attention.
    settings = {"add_cross_attention": True, "attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
    config = replace(config, model_name_or_path=write_model(tmp_path / "model", "gpt2", **settings), weight_decay=0)
    expected = oracle.train(config)
    sizes, history = on_ranks(2, _gradient_bytes_between_micro_batches, spread(config, 2))[0]
    assert len(sizes) == 1 and sizes.pop() == pytest.approx(4 * expected.model.num_parameters(), rel=0.01)
    assert column(history) == pytest.approx(expected.losses, abs=1e-4)


def test_an_offloaded_update_borrows_the_cores_that_torchrun_left_idle(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")

    def threads(offloaded):
        with optimizer_threads(offloaded):
            return torch.get_num_threads()

    assert threads(offloaded=True) == 1, "without torchrun, one thread is the user's own choice"
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    assert (threads(offloaded=True), threads(offloaded=False), torch.get_num_threads()) == (3, 1, 1)


def test_an_fp16_overflow_skips_the_update_and_lowers_the_scale(config, monkeypatch, capsys):
    monkeypatch.setattr(LossScale.__init__, "__defaults__", (2.0**24, 0))
    history = steadytune.train(replace(config, fp16=True, gradient_accumulation_steps=17, max_steps=12))
    norms, losses = column(history, "grad_norm"), column(history)
    assert norms[0] is None and norms[-1] is not None
    for norm, before, after in zip(norms, losses, losses[1:], strict=False):  # Every step has the same examples.
        assert (after == pytest.approx(before, abs=1e-6)) == (norm is None)
    assert capsys.readouterr().out.count("so the update is skipped") == norms.count(None)


def test_loss_scale_follows_deepspeeds_rule():
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler

    ours, theirs = LossScale(), DynamicLossScaler(2.0**16, 1000, 1, 1, False)
    for _ in range(3500):
        ours.update(False)
        theirs.update_scale(False)
        assert ours.scale == theirs.cur_scale
    assert ours.scale == 2.0**19
    with pytest.raises(steadytune.RunError, match="smallest loss scale"):
        for _ in range(20):
            ours.update(True)


def test_round_robin_gradients_cannot_scramble_the_export(config):
    settings = {"stage": 2, "round_robin_gradients": True, "reduce_bucket_size": "auto", "cpu_offload": True}
    train_each(2, [spread(replace(config, deepspeed=json.dumps({"zero_optimization": settings})), 2)])
    exported = load_file(f"{config.output_dir}/model.safetensors")
    torch.testing.assert_close(exported, oracle.train(config).model.state_dict(), atol=2e-4, rtol=0)


def test_deepspeed_runs_twice_in_one_process_that_has_no_launcher(config, tmp_path):
    runs = [replace(config, output_dir=tmp_path / name, **ENGINES[name]) for name in ("zero3", "zero2")]
    for history in on_ranks(1, _without_launcher, runs)[0]:
        assert column(history) == pytest.approx(oracle.train(config).losses, abs=1e-4)


def _without_launcher(configs):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[name]
    linear = torch.nn.functional.linear
    histories = [steadytune.train(config) for config in configs]
    assert torch.nn.functional.linear is linear, "ZeRO-3's replacement ends with the run"
    return histories
