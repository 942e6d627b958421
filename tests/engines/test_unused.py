"""Parameters that take no part in a forward pass, on every rank or on some of them."""

from dataclasses import replace

import pytest
import torch.distributed as dist
from transformers.models.llama.modeling_llama import LlamaMLP

import steadytune
from steadytune.memory.choice import Choice
from tests.support import oracle
from tests.support.fitting import ROOMY, choosing
from tests.support.ranks import on_ranks
from tests.support.runs import ENGINES, assert_follows, spread

PLAIN, KEPT = Choice(1, 0), Choice(1, 0, keep_weights=True, keep_gradients=True)


def without_gate(self, hidden):
    return self.down_proj(self.act_fn(self.up_proj(hidden)))


def with_idle_gate(self, hidden):
    """The same result, but the gate gets a gradient, of zero."""
    return self.down_proj(self.act_fn(self.up_proj(hidden)) + 0 * self.gate_proj(hidden))


def _train_skipping(runs, skipping_ranks):
    dist.init_process_group("gloo")
    LlamaMLP.forward = without_gate if dist.get_rank() in skipping_ranks else with_idle_gate
    histories = []
    for config, choice in runs:
        with choosing(choice):
            histories.append(steadytune.train(config))
    return histories


def check_skipping(config, monkeypatch, variants, skipping_ranks):
    config = replace(config, max_steps=3, fused_kernels=False, memory_limit=ROOMY)
    runs = []
    for number, (engine, choice, bf16) in enumerate(variants):
        run = replace(config, output_dir=f"{config.output_dir}{number}", bf16=bf16, **ENGINES[engine])
        runs.append((spread(run, 2), choice))
    histories = on_ranks(2, _train_skipping, runs, skipping_ranks)[0]
    monkeypatch.setattr(LlamaMLP, "forward", with_idle_gate)
    expected = oracle.train(config)
    for (run, _), history in zip(runs, histories, strict=True):
        assert_follows(history, expected, run)


@pytest.mark.full
@pytest.mark.parametrize(
    "variants",
    [[("zero3", KEPT, False)], [*((engine, PLAIN, False) for engine in ENGINES), ("fsdp", KEPT, True)]],
    ids=["zero3", "others"],
)
def test_a_parameter_that_no_rank_uses_has_a_gradient_of_zero(config, monkeypatch, variants):
    check_skipping(config, monkeypatch, variants, [0, 1])


def test_ddp_and_fsdp2_let_ranks_skip_different_parameters(config, monkeypatch):
    variants = [("torch", PLAIN, False), ("fsdp", PLAIN, False), ("fsdp", KEPT, True)]
    check_skipping(config, monkeypatch, variants, [1])
