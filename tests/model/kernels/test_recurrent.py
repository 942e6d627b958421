"""The GPU libraries' way through the recurrent layers, with stand-ins that follow their interfaces on a CPU."""

import functools
import inspect
import io
import re
import sys
from contextlib import nullcontext
from itertools import pairwise, product
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback
from transformers.models.falcon_h1 import modeling_falcon_h1
from transformers.models.qwen3_5 import modeling_qwen3_5

from steadytune.cli.conversation import converse, load_generator, make_prompter
from steadytune.data.batching.pack import make_pack
from steadytune.distributed.world import World
from steadytune.model.checks import fusion as checks
from steadytune.model.checks.agreement import Disagreement
from steadytune.model.checks.whole_model import check_model
from steadytune.model.families import recurrent as functions
from steadytune.model.kernels import fused, recurrent, torch_kernels
from steadytune.model.kernels.replacing import undecorated
from steadytune.model.lora.four_bit import quantize
from steadytune.model.objective import ForwardMode
from tests.support import oracle
from tests.support.examples import random_examples
from tests.support.families import HYBRID, stock_model, write_family
from tests.support.family_table import checked_mode
from tests.support.transforms import CPU, objective_of

OWN_RULE = undecorated(modeling_qwen3_5.torch_chunk_gated_delta_rule)
FLA = functions.DELTA_RULE.name


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(fused, "uses_triton", lambda device: True)
    monkeypatch.setattr(fused, "kernels_for", lambda device: torch_kernels)
    monkeypatch.setattr(recurrent, "is_installed", lambda library: library == functions.DELTA_RULE)
    model = stock_model(write_family(tmp_path, "qwen3_5"), "qwen3_5")
    for layer in recurrent.recurrent_layers(model):
        layer.A_log.data.fill_(-5.0)  # It forgets slowly.
    return model


def install(monkeypatch, keeps_state, on_call=lambda inputs: None):
    """As transformers decorates its function where flash-linear-attention is installed. Returns each call's bounds."""
    calls = []

    @functools.wraps(OWN_RULE)
    def kernel(*inputs, initial_state, cu_seqlens, **named):
        assert len(inputs[0]) == 1 and (initial_state is None or len(initial_state) == len(cu_seqlens) - 1)
        calls.append(cu_seqlens)
        on_call(inputs)
        results = []
        for index, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
            state = initial_state[[index]] if keeps_state and initial_state is not None else None
            with torch.autocast("cpu", enabled=False):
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


def break_libraries(monkeypatch, model):
    """Bind every function that has a kernel, by the modeling file's source, to a library that fails when called."""

    def kernel(*_, **__):
        raise RuntimeError("A library was called.")

    library = ModuleType("broken_library")
    library.kernel = kernel
    monkeypatch.setitem(sys.modules, library.__name__, library)
    bind = use_kernel_func_from_hub_with_fallback("kernel", library.__name__)
    module = inspect.getmodule(recurrent.recurrent_layers(model)[0])
    pattern = r"^@use_kernel_func_from_hub_with_fallback\(.*?^def (\w+)"
    for name in re.findall(pattern, inspect.getsource(module), re.MULTILINE | re.DOTALL):
        monkeypatch.setattr(module, name, bind(undecorated(getattr(module, name))))


@pytest.mark.parametrize("transformed", [True, False])
@pytest.mark.parametrize("family", [*HYBRID, "qwen3_5", "recurrent"])
def test_a_call_without_a_pack_reaches_no_library(tmp_path, monkeypatch, family, transformed):
    model = stock_model(write_family(tmp_path, family), family)
    ids = torch.arange(3, 12)[None]

    def logits():
        options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        generated = model.eval().generate(input_ids=ids, do_sample=False, **options).logits
        return torch.cat([*generated, model.train()(input_ids=ids, use_cache=False).logits[0]])

    expected = logits()
    break_libraries(monkeypatch, model)
    with pytest.raises(RuntimeError, match="A library was called"):
        logits()
    with objective_of(model, ForwardMode(True)).own_attention() if transformed else recurrent.without_libraries(model):
        torch.testing.assert_close(logits(), expected)


def test_chat_on_a_gpu_reaches_no_library(model, tmp_path, monkeypatch, capsys):
    (tmp_path / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    break_libraries(monkeypatch, model)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.nn.Module, "cuda", lambda module: module)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    generator = load_generator(tmp_path, None, False)
    converse(generator, make_prompter(generator.tokenizer, tmp_path, None, {}), 3)
    assert capsys.readouterr().out.endswith("\n")
    assert not generator.model.use_kernels


@pytest.mark.parametrize("base", ["bf16", "fp32", "4-bit"])
def test_the_check_and_the_run_compile_one_form_beside_an_adapter(model, monkeypatch, caplog, base):
    caplog.set_level("INFO", "steadytune")
    forms = set()

    def record(inputs):
        assert "The first start compiles its kernels, which takes minutes" in caplog.text
        forms.add(tuple((each.dtype, each.shape[2:]) for each in inputs))

    install(monkeypatch, keeps_state=True, on_call=record)
    if base == "4-bit":
        quantize(model, CPU, torch.bfloat16)
    adapted = get_peft_model(model, LoraConfig(target_modules=["in_proj_qkv", "out_proj"], modules_to_save=["conv1d"]))
    if base == "bf16":
        adapted.bfloat16()
    modules = list(model.modules())
    sound = checks.verified_kernels(model, [FLA], World(), torch.bfloat16)
    assert sound == {FLA} and list(model.modules()) == modules

    pack = make_pack(random_examples(np.random.default_rng(0), 3), share=False)
    with nullcontext() if base == "bf16" else torch.autocast("cpu", torch.bfloat16):
        objective_of(adapted, ForwardMode(packed=True, fused=sound))(pack)
    assert len(forms) == 1


@pytest.mark.parametrize("hopper, above_3_4, above_3_7_1", list(product([True, False], repeat=3)))
def test_a_triton_that_the_library_refuses_is_refused_before_any_call(
    model, monkeypatch, caplog, hopper, above_3_4, above_3_7_1
):
    rule = pytest.importorskip("fla.ops.gated_delta_rule.chunk")
    guarded = sys.modules["fla.ops.common.chunk_o"]
    monkeypatch.setattr(guarded, "IS_NVIDIA_HOPPER", hopper)
    monkeypatch.setattr(guarded, "TRITON_ABOVE_3_4_0", above_3_4)
    monkeypatch.setattr(guarded, "TRITON_ABOVE_3_7_1", above_3_7_1)
    with pytest.raises((RuntimeError, AttributeError)) as raised:  # Past its condition, it fails on the first None.
        inspect.unwrap(guarded.chunk_bwd_dqkwg)(*[None] * 6, g=torch.zeros(1))
    refuses = "Triton" in str(raised.value)
    sources = [path.read_text() for path in Path(rule.__file__).parent.glob("*.py")]
    is_called = any("chunk_bwd_dqkwg(" in source for source in sources)
    monkeypatch.setattr(checks, "find_spec", lambda name: None)
    assert checks._delta_rule_refuses_triton() == (refuses and is_called)

    monkeypatch.setattr(rule, "chunk_bwd_dqkwg", guarded.chunk_bwd_dqkwg, raising=False)  # As up to 0.6.0.
    calls = install(monkeypatch, keeps_state=True)
    assert bool(checks.verified_kernels(model, [FLA], World(), torch.float32)) == bool(calls) != refuses
    assert ("install Triton 3.7.1 or later" in caplog.text) == refuses
    monkeypatch.setattr(checks, "find_spec", lambda name: name == "tilelang")
    assert not checks._delta_rule_refuses_triton()
