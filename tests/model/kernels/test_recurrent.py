"""The GPU libraries' way through the recurrent layers, with stand-ins that follow their interfaces on a CPU."""

import functools
import sys
from itertools import pairwise
from types import ModuleType

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers.models.falcon_h1 import modeling_falcon_h1
from transformers.models.qwen3_5 import modeling_qwen3_5

from steadytune.data.batching.pack import make_pack
from steadytune.model.checks.agreement import Disagreement
from steadytune.model.checks.whole_model import check_model
from steadytune.model.families import recurrent as functions
from steadytune.model.kernels import fused, recurrent, torch_kernels
from steadytune.model.kernels.replacing import undecorated
from steadytune.model.objective import ForwardMode
from tests.support import oracle
from tests.support.examples import random_examples
from tests.support.families import stock_model, write_family
from tests.support.family_table import checked_mode
from tests.support.transforms import objective_of

OWN_RULE = undecorated(modeling_qwen3_5.torch_chunk_gated_delta_rule)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(fused, "uses_triton", lambda device: True)
    monkeypatch.setattr(fused, "kernels_for", lambda device: torch_kernels)
    monkeypatch.setattr(recurrent, "is_installed", lambda library: library == functions.DELTA_RULE)
    model = stock_model(write_family(tmp_path, "qwen3_5"), "qwen3_5")
    for layer in recurrent.recurrent_layers(model):
        layer.A_log.data.fill_(-5.0)  # It forgets slowly.
    return model


def install(monkeypatch, keeps_state):
    """As transformers decorates its function where flash-linear-attention is installed. Returns each call's bounds."""
    calls = []

    @functools.wraps(OWN_RULE)
    def kernel(*inputs, initial_state, cu_seqlens, **named):
        assert len(inputs[0]) == 1 and (initial_state is None or len(initial_state) == len(cu_seqlens) - 1)
        calls.append(cu_seqlens)
        results = []
        for index, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
            state = initial_state[[index]] if keeps_state and initial_state is not None else None
            results.append(OWN_RULE(*(each[:, start:end] for each in inputs), initial_state=state, **named))
        outputs, states = zip(*results, strict=True)
        return torch.cat(outputs, dim=1), torch.cat(states)

    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", kernel)
    monkeypatch.setitem(sys.modules, "fla", ModuleType("fla"))
    return calls


def test_a_kernel_that_takes_bounds_gets_few_calls_and_a_missing_one_is_named(model, monkeypatch, caplog):
    caplog.set_level("INFO", "steadytune")
    examples = sorted(random_examples(np.random.default_rng(3), 12, 140, 500), key=lambda each: each.input_ids.tolist())
    expected = oracle.mean_loss(model, examples).item()
    calls = install(monkeypatch, keeps_state=True)
    mode = checked_mode(model)
    assert "flash-linear-attention" in mode.fused and "pip install --no-build-isolation causal-conv1d\n" in caplog.text

    calls.clear()
    pack = make_pack(examples, share=True)
    assert objective_of(model, mode)(pack).item() / sum(pack.supervised) == pytest.approx(expected, rel=1e-5)
    assert 1 < len(calls) <= 4 < sum(len(bounds) - 1 for bounds in calls)


def test_a_wrong_kernel_is_left_out_and_the_model_is_packed_all_the_same(model, monkeypatch, caplog):
    install(monkeypatch, keeps_state=False)
    mode = checked_mode(model)
    assert mode.share and "flash-linear-attention" not in mode.fused
    assert "Not using the fused flash-linear-attention kernel: the check found" in caplog.text


def test_a_library_that_cannot_be_imported_is_not_named_as_on(model, monkeypatch, caplog):
    monkeypatch.setattr(recurrent, "is_installed", lambda library: library == functions.CONVOLUTION)
    monkeypatch.setitem(sys.modules, "causal_conv1d", None)
    assert "causal-conv1d" not in checked_mode(model).fused
    assert "Not using the fused causal-conv1d kernel" in caplog.text


def test_a_convolution_that_trains_beside_an_adapter_keeps_examples_apart(model):
    """With no check before, as on every rank but the first."""
    adapted = get_peft_model(model, LoraConfig(target_modules=["q_proj"], modules_to_save=["conv1d"]))
    examples = random_examples(np.random.default_rng(0), 3)
    expected, pack = oracle.mean_loss(adapted, examples).item(), make_pack(examples, share=False)
    loss = objective_of(adapted, ForwardMode(packed=True))(pack)
    assert loss.item() / sum(pack.supervised) == pytest.approx(expected, rel=1e-5)
    loss.backward()
    (layer,) = recurrent.recurrent_layers(model)
    assert layer.conv1d.modules_to_save["default"].weight.grad.any()


def test_the_check_finds_a_recurrence_that_is_not_known_however_fast_it_forgets(model, monkeypatch):
    monkeypatch.delitem(functions.FUNCTIONS, "torch_chunk_gated_delta_rule")
    for layer in recurrent.recurrent_layers(model):
        layer.A_log.data.fill_(5.0)
    with pytest.raises(Disagreement, match="keep to the bounds of an example"):
        check_model(model, True, 96, torch.device("cpu"))


def test_transformers_own_arithmetic_is_found_under_its_decorators():
    assert OWN_RULE.__code__.co_name == "torch_chunk_gated_delta_rule"


@pytest.mark.parametrize("packed", [True, False])
def test_the_kernel_that_would_skip_an_adapter_is_never_taken(tmp_path, monkeypatch, packed):
    model = stock_model(write_family(tmp_path, "falcon_h1", use_cache=False), "falcon_h1").train()
    examples = random_examples(np.random.default_rng(0), 1)
    expected, pack = oracle.mean_loss(model, examples).item(), make_pack(examples, share=False)
    monkeypatch.setattr(modeling_falcon_h1, "mamba2_split_conv1d_scan_combined", lambda *_, **__: torch.zeros(()))
    assert oracle.mean_loss(model, examples).item() != pytest.approx(expected, rel=1e-5)
    assert objective_of(model, ForwardMode(packed))(pack).item() / pack.supervised[0] == pytest.approx(
        expected, rel=1e-5
    )
