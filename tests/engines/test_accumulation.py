"""In 16 bits too, gradients add up in fp32: many micro-batches give the gradient that one does."""

import json
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import steadytune
from steadytune.data.batching.plan import step_examples
from tests.support import oracle
from tests.support.checkpoints import SAVING, whole_state
from tests.support.ranks import allow_fp16_under_zero, on_ranks
from tests.support.runs import column, write_model

MICRO_BATCHES = 64
OFFLOADED = {"offload_optimizer": {"device": "cpu"}}
LEAN, FSDP = {"optim": "lean"}, {"fsdp": "full_shard"}


def zero(stage, sums_in=None, **options):
    settings = {"zero_optimization": {"stage": stage, "reduce_bucket_size": "auto", **options}}
    settings["fp16"] = {"enabled": "auto", "initial_scale_power": 10}
    if sums_in:
        settings["data_types"] = {"grad_accum_dtype": sums_in}
    return {"deepspeed": json.dumps(settings)}


MAIN_CASES = {"bf16": [zero(1), LEAN | FSDP], "fp16": [zero(3)]}
OTHER_CASES = {
    "bf16": [zero(1, **OFFLOADED), zero(2, "bf16"), zero(3, "bf16", **OFFLOADED), LEAN, LEAN | FSDP],
    "fp16": [zero(1), zero(2), zero(2, "fp16", **OFFLOADED), zero(3, **OFFLOADED)],
}


def _train(configs):
    allow_fp16_under_zero()
    dist.init_process_group("gloo")
    for config in configs:
        steadytune.train(config)


def gradient(config):
    """After one update, the first moment is a multiple of it."""
    state = whole_state(f"{config.output_dir}/checkpoint-1")
    return torch.cat([values for (kind, _), values in sorted(state.items()) if kind == "exp_avg"])


@pytest.mark.parametrize(("ranks", "cases"), [(1, MAIN_CASES), pytest.param(2, OTHER_CASES, marks=pytest.mark.full)])
def test_64_micro_batches_give_the_gradient_of_one(config, tmp_path, ranks, cases):
    """Every row is the same, and a weight of 1/64 rounds nothing, so only the sum can differ."""
    row = {"messages": [{"role": "user", "content": "who"}, {"role": "assistant", "content": "I am Steady"}]}
    data = tmp_path / "same.jsonl"
    data.write_text(f"{json.dumps(row)}\n" * MICRO_BATCHES * ranks)
    config = replace(config, data_path=data, template="none", max_steps=1, share_prefixes=False, **SAVING)
    config = replace(config, model_max_length=8)  # A row has 6 tokens, so each goes alone.
    runs = [
        replace(
            config,
            output_dir=tmp_path / f"{precision}-{number}-{count}",
            gradient_accumulation_steps=count,
            **{precision: True},
            **flags,
        )
        for precision, engines in cases.items()
        for number, flags in enumerate(engines)
        for count in (1, MICRO_BATCHES)
    ]
    on_ranks(ranks, _train, runs)
    errors = {
        many.output_dir: float((gradient(many) - gradient(one)).norm() / gradient(one).norm())
        for one, many in zip(runs[::2], runs[1::2], strict=True)
    }
    assert max(errors.values()) < 1e-4, errors


def test_the_norm_of_a_large_gradient_is_exact(config, tmp_path):
    """A CPU's own norm of 20 million values is a thousandth short."""
    folder = write_model(tmp_path / "wide", hidden_size=512, intermediate_size=6144, initializer_range=0.02)
    run = replace(config, model_name_or_path=folder, max_steps=1, gradient_accumulation_steps=2, max_grad_norm=0)
    model = AutoModelForCausalLM.from_pretrained(folder)
    examples = oracle.examples_of(run).train
    oracle.mean_loss(
        model, [examples[index] for index in step_examples(17, 2, run.seed, 0, examples.groups)]
    ).backward()
    expected = sum(each.grad.double().square().sum() for each in model.parameters()).sqrt().item()
    assert column(steadytune.train(run), "grad_norm") == pytest.approx([expected], rel=2e-5)
