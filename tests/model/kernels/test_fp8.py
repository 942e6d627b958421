"""--fp8_base, on the CPU's emulation of it."""

from dataclasses import replace

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from torch import nn

import steadytune
from steadytune import UserError
from steadytune.model.kernels import linear, plain_kernels, triton_kernels
from steadytune.model.kernels.linear_layers import fp8_layers
from steadytune.training import preflight
from tests.support import oracle
from tests.support.probes import stock_lora
from tests.support.runs import ENGINES, column, spread, tiny_model, train_each, write_model


@pytest.fixture
def config(config, tmp_path):
    model = write_model(tmp_path / "model", intermediate_size=48)
    return replace(config, model_name_or_path=model, use_lora=True, fp8_base=True, max_steps=4, weight_decay=0)


def rounded(rows):
    scales = rows.abs().amax(1, keepdim=True) / 448
    return (rows / scales).to(torch.float8_e4m3fn).float() * scales


def test_each_token_and_each_output_is_rounded_by_itself_and_the_adapter_is_not():
    torch.manual_seed(0)
    layer, sizes = nn.Linear(32, 48).requires_grad_(False), torch.logspace(-6, 3, 10)[:, None]
    rows, a, b = (
        each.requires_grad_() for each in (sizes * torch.randn(10, 32), torch.randn(4, 32), torch.randn(48, 4))
    )
    upstream = sizes * torch.randn(10, 48)
    ours = linear.linear(linear.Fp8(layer), rows, a, b, 0.01)
    low_rank = 0.01 * rows @ a.t() @ b.t()
    expected = rounded(rows.detach()) @ rounded(layer.weight).t() + layer.bias + low_rank
    assert ((ours - expected).norm(dim=1) < 1e-5 * expected.norm(dim=1)).all()

    (d_rows, *d_factors), (through_adapter, *expected) = (
        torch.autograd.grad(each, (rows, a, b), upstream) for each in (ours, low_rank)
    )
    torch.testing.assert_close(d_factors, expected, rtol=1e-4, atol=1e-3)
    scales = layer.weight.abs().amax(1)
    expected = rounded(upstream * scales) / scales @ rounded(layer.weight) + through_adapter
    assert ((d_rows - expected).norm(dim=1) < 1e-5 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("scaled", [False, True])
def test_the_triton_kernel_rounds_as_the_plain_one(scaled):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    rows = (torch.tensor([[0], [1e-12], [1], [1e9]]) * torch.randn(4, 3000)).to(device)
    column_scales = torch.rand(1, 3000, device=device) if scaled else None
    (values, scales), (expected, expected_scales) = (
        kernels.quantize_rows(rows, column_scales) for kernels in (triton_kernels, plain_kernels)
    )
    torch.testing.assert_close(scales, expected_scales, rtol=1e-6, atol=0)
    # Triton's interpreter rounds wrongly where that carries into the exponent.
    assert (values.float() != expected.float()).float().mean() < (1e-3 if rows.is_cuda else 0.05)


def test_the_curve_does_not_depend_on_the_micro_batch_or_the_engine(config, tmp_path, capsys):
    history = steadytune.train(config)
    assert "FP8 base" in next(line for line in capsys.readouterr().out.splitlines() if line.startswith("Path "))
    whole = replace(config, output_dir=tmp_path / "whole", per_device_train_batch_size=6, gradient_accumulation_steps=1)
    sharded = [replace(config, output_dir=tmp_path / name, **ENGINES[name]) for name in ("zero3", "fsdp")]
    others = [steadytune.train(whole), *train_each(2, [spread(run, 2) for run in sharded], sharded=True)]
    in_16_bits = oracle.train(config, stock_lora(config)).losses
    assert column(history) == pytest.approx(in_16_bits, abs=0.05)
    assert column(history)[0] != pytest.approx(in_16_bits[0], abs=1e-4)
    for other in others:
        assert column(other)[0] == pytest.approx(column(history)[0], abs=1e-5)
        assert column(other) == pytest.approx(column(history), abs=0.01)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_evaluation_and_the_export_are_those_of_the_16_bit_base(config, monkeypatch, dropout):
    fp8_matmul, calls = linear._fp8_matmul, []
    monkeypatch.setattr(linear, "_fp8_matmul", lambda *given: calls.append(1) or fp8_matmul(*given))
    history = steadytune.train(replace(config, eval_data_path=config.data_path, lora_dropout=dropout))
    exported = AutoPeftModelForCausalLM.from_pretrained(config.output_dir)
    expected = oracle.mean_loss(exported, list(oracle.examples_of(config).train)).item()
    assert column(history, "eval_loss")[-1] == pytest.approx(expected, abs=1e-5)
    assert len(calls) > 4 * 14


def test_routers_layers_that_train_and_odd_sizes_stay_in_16_bits():
    model = tiny_model().requires_grad_(False)
    block = model.model.layers[0]
    block.self_attn.q_proj.requires_grad_(True)
    block.mlp.router = nn.Linear(32, 16).requires_grad_(False)
    chosen = [name for name, layer in block.named_modules() if layer in fp8_layers(model)]
    assert chosen == ["self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"]


@pytest.mark.parametrize(("flags", "message"), [({"use_lora": False}, "--use_lora"), ({"q_lora": True}, "not both")])
def test_it_needs_lora_on_a_16_bit_base(config, flags, message):
    with pytest.raises(UserError, match=message):
        replace(config, **flags)


def test_a_model_that_it_would_not_change_is_refused_in_the_dry_run(config, tmp_path):
    model = write_model(tmp_path / "odd", hidden_size=24)
    with pytest.raises(UserError, match="--fp8_base finds no frozen linear layer"):
        steadytune.train(replace(config, model_name_or_path=model, dry_run=True))


@pytest.mark.parametrize(("card", "message"), [((8, 0), "the A100 has none"), ((9, 0), "give --bf16 with --fp8_base")])
def test_a_card_without_fp8_is_refused_by_name(config, monkeypatch, card, message):
    check = preflight._check_fp8
    monkeypatch.setattr(preflight, "_check_fp8", lambda *given: check(*given[:-1], torch.device("cuda")))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A100")
    with pytest.raises(UserError, match=message):
        steadytune.train(replace(config, dry_run=True))


def test_a_wrong_matmul_stops_the_run(config, monkeypatch):
    fp8_matmul = linear._fp8_matmul
    monkeypatch.setattr(linear, "_fp8_matmul", lambda rows, scales, *others: fp8_matmul(rows, 1.3 * scales, *others))
    with pytest.raises(UserError, match="--fp8_base cannot run on this device: the check found"):
        steadytune.train(config)
