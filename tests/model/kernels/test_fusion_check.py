"""The start-up check of the fused kernels passes right ones on any weights, and drops a wrong one alone."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import steadytune
from steadytune.distributed.world import World
from steadytune.model.checks.fusion import verified_kernels
from steadytune.model.kernels import attention, fused, loss, torch_kernels, triton_kernels
from tests.support import oracle
from tests.support.families import PACKED, family_run
from tests.support.runs import assert_follows, tiny_model

WORLD = World(device=torch.device("cuda" if torch.cuda.is_available() else "cpu"))
SIXTEEN_BITS = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


def doubled_gradient(tensor):
    return 2 * tensor - tensor.detach()


WRONG = {
    fused.NORM: (
        "rms_norm",
        lambda x, weight, *rest: torch_kernels.rms_norm(x, torch.ones_like(weight) + 0 * weight, *rest),
    ),
    fused.ROTARY: ("rotary", lambda heads, cosines, sines: torch_kernels.rotary(heads, cosines, -sines)),
    fused.SWIGLU: ("swiglu", lambda gate, up: F.silu(gate) * doubled_gradient(up)),
    fused.LOSS: ("cross_entropy_", lambda x, targets, _: F.cross_entropy(x.float(), targets, reduction="none")),
}


@pytest.fixture
def triton(monkeypatch):
    monkeypatch.setattr(fused, "uses_triton", lambda device: True)


@pytest.fixture(scope="module")
def smollm():
    return AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M")


@SIXTEEN_BITS
def test_right_kernels_pass_on_real_weights(triton, smollm, dtype):
    assert verified_kernels(smollm, WRONG, WORLD, dtype) == set(WRONG)


def test_wrong_kernels_fail_on_real_weights(triton, smollm, monkeypatch, caplog):
    for name, wrong in WRONG.values():
        monkeypatch.setattr(triton_kernels, name, wrong)
    assert not verified_kernels(smollm, WRONG, WORLD, torch.bfloat16)
    assert caplog.text.count("the check found a relative difference") == len(WRONG)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_the_check_reads_no_weight_and_draws_from_no_shared_generator(triton, family):
    model = tiny_model(family).requires_grad_(False)
    for parameter in model.parameters():
        parameter.fill_(torch.nan)
    before = torch.get_rng_state()
    assert verified_kernels(model, WRONG, WORLD, torch.bfloat16) == set(WRONG)
    assert torch.equal(before, torch.get_rng_state())


@SIXTEEN_BITS
@pytest.mark.parametrize("kernel", WRONG)
def test_a_wrong_kernel_costs_that_kernel_alone(triton, monkeypatch, caplog, kernel, dtype):
    monkeypatch.setattr(triton_kernels, *WRONG[kernel])
    assert verified_kernels(tiny_model("qwen3"), WRONG, WORLD, dtype) == set(WRONG) - {kernel}
    assert f"Not using the fused {kernel} kernel: the check found a relative difference" in caplog.text


def test_the_check_tries_fp32_weights_under_autocast(triton, monkeypatch):
    def wrong_for_fp32_weights(inputs, weight, epsilon, dtype):
        return torch_kernels.rms_norm(inputs, weight, epsilon, dtype) * (1 if weight.dtype == dtype else 2)

    monkeypatch.setattr(triton_kernels, "rms_norm", wrong_for_fp32_weights)
    assert verified_kernels(tiny_model(), WRONG, WORLD, torch.bfloat16) == set(WRONG) - {fused.NORM}


def test_the_check_of_the_loss_crosses_a_chunk(triton, monkeypatch):
    add = loss._Term.add_gradients
    monkeypatch.setattr(loss._Term, "add_gradients", lambda own, *given: (own.d_weight.zero_(), add(own, *given)))
    assert verified_kernels(tiny_model(), WRONG, WORLD, torch.bfloat16) == set(WRONG) - {fused.LOSS}


@pytest.mark.parametrize(
    "kernel", [pytest.param(name, marks=[] if name == fused.SWIGLU else pytest.mark.full) for name in WRONG]
)
def test_a_run_without_one_kernel_uses_the_others(triton, monkeypatch, config, tmp_path, kernel):
    config = replace(family_run(config, tmp_path, *PACKED["qwen3"]), max_steps=2, gradient_accumulation_steps=2)
    calls = dict.fromkeys(WRONG, 0)

    def counted(name, function):
        def run(*arguments):
            calls[name] += 1
            return function(*arguments)

        return run

    def one_dtype(kernel, query, key, value, *rest):
        assert query.dtype == key.dtype == value.dtype, "a GPU's attention kernels need this"
        return attend(kernel, query, key, value, *rest)

    attend = attention.attend
    monkeypatch.setattr(attention, "attend", one_dtype)
    for name, (function, wrong) in WRONG.items():
        chosen = wrong if name == kernel else getattr(triton_kernels, function)
        monkeypatch.setattr(triton_kernels, function, counted(name, chosen))
    config = replace(config, bf16=True, use_cpu=False)
    assert_follows(steadytune.train(config), oracle.train(config), config)
    assert calls.pop(kernel) <= 3, "only by its check"
    assert min(calls.values()) > 6
