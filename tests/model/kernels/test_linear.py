"""The adapted linear layer, the gradients' fp32 sums and grouped experts: what they compute, and what they touch."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

import steadytune
from steadytune.data.batching.pack import make_pack
from steadytune.distributed.world import World
from steadytune.engines.replicated import ReplicatedEngine
from steadytune.memory.fitter import count_saved
from steadytune.model.build import adapt
from steadytune.model.checks.fusion import verified_kernels
from steadytune.model.kernels import fused, grouped_experts, linear, loss, matmul
from steadytune.model.lora.experts import adapted_experts, stacked_experts
from steadytune.model.objective import Objective
from steadytune.model.transform import transform
from tests.support import oracle
from tests.support.examples import random_examples
from tests.support.families import PACKED, write_family
from tests.support.family_table import FLAGS
from tests.support.operations import Operations
from tests.support.probes import stock_adapter
from tests.support.runs import ENGINES, TINY, assert_follows, spread, tiny_model, train_each
from tests.support.transforms import CPU, sum_in_place

EXAMPLES = random_examples(np.random.default_rng(0), 5, vocabulary=500)
PACK = make_pack(EXAMPLES, share=False)
WIDE = {"hidden_size": 64, "intermediate_size": 128}


@pytest.fixture(autouse=True)
def native_16_bits(monkeypatch):
    """As on a GPU."""
    monkeypatch.setattr(matmul, "cpu_has_native_matmul", lambda dtype: True)


def transformed(model, **flags):
    config = replace(FLAGS, **flags)

    def add_adapter(base):
        adapted = adapt(base, config, [], None, CPU)
        for name, parameter in adapted.named_parameters():
            if "lora_B" in name:
                nn.init.normal_(parameter, std=0.1)
        return adapted

    return transform(model, config, 40, World(), add_adapter if config.lora else None)


def address(tensor):
    return tensor.untyped_storage().data_ptr()


@pytest.mark.parametrize("flags", [{"use_lora": True}, {"q_lora": True}], ids=["16 bits", "4 bits"])
@pytest.mark.parametrize("name", ["q_proj", "o_proj"], ids=["with a bias", "without"])
def test_only_matmuls_touch_an_adapted_layers_output_and_its_inputs_gradient(flags, name):
    model = transformed(tiny_model("qwen2", **WIDE).bfloat16(), bf16=True, **flags).model
    layer = getattr(model.get_base_model().model.layers[0].self_attn, name)
    inputs = torch.randn(1, 37, 64, dtype=torch.bfloat16, requires_grad=True)
    upstream = torch.randn_like(inputs)
    with Operations() as ran, torch.autocast("cpu", torch.bfloat16):
        torch.autograd.grad(layer(inputs), [inputs, layer.lora_A["default"].weight], upstream)
    # A CPU also reads the inputs and the upstream gradient as fp32, for the factors' gradients.
    in_16_bits = [each for each in ran.computed if each.outputs[0].dtype == torch.bfloat16]
    on_activations = [each for each in in_16_bits if each.outputs[0].numel() == 37 * 64]
    assert [each.name for each in on_activations] == 4 * ["addmm"]
    assert len({address(each.outputs[0]) for each in on_activations}) == 2


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_nothing_of_an_expert_stacks_size_is_made(family):
    model_type, settings = PACKED[family]
    many = {"num_experts" if "num_experts" in settings else "num_local_experts": 61}
    model, mode, _ = transformed(
        tiny_model(model_type, **settings | many | {"hidden_size": 96}).bfloat16(), lora_r=8, bf16=True
    )
    sizes = {stack.numel() for stack in stacked_experts(model).values()}
    with Operations() as ran, torch.autocast("cpu", torch.bfloat16):
        Objective(model, mode)(PACK).backward()
    assert "_grouped_mm" in {each.name for each in ran.computed}
    assert max(each.numel() for each in ran.allocated if each.shape[:1] == (61,)) < min(sizes)
    assert not sizes & {each.numel() for each in ran.allocated}


def test_a_young_adapter_on_experts_is_not_rounded_away():
    model_type, settings = PACKED["qwen3_moe"]
    model = transformed(tiny_model(model_type, **settings).bfloat16(), use_lora=True, bf16=True).model
    wrapper = adapted_experts(model)[0]
    experts, factors = wrapper.get_base_layer(), [each for name, each in wrapper.named_parameters() if "_B" in name]
    for stack in experts.parameters():
        stack.data = 0.1 * stack.data.sign()  # Whose last bit is worth 5e-4.
    inputs = torch.randn(4000, 32).bfloat16(), torch.rand(4000, 3).topk(2).indices, torch.rand(4000, 2)

    def moved(size):
        outputs = []
        for scale in (0, size):
            torch.manual_seed(0)
            for factor in factors:
                factor.data = scale * torch.randn_like(factor)
            outputs.append(wrapper(*inputs).float())
        return (outputs[1] - outputs[0]).flatten() / size

    young, grown = moved(3e-5), moved(3e-3)
    assert young @ grown / (grown @ grown) > 0.7  # Merged into the stack, it would change no weight at all.


@pytest.mark.parametrize("optim", ["adamw_torch", "lean"])
@pytest.mark.parametrize("tied", [False, True])
def test_one_device_makes_no_gradient_of_a_matrix_beside_its_fp32_sum(config, tmp_path, monkeypatch, optim, tied):
    sizes = {"hidden_size": 72, "intermediate_size": 100, "num_key_value_heads": 4}  # No example has as many tokens.
    folder = write_family(tmp_path / "model", "llama3", tie_word_embeddings=tied, **sizes)
    backward, ran, matrices = ReplicatedEngine.backward, Operations(), set()

    def counted(engine, pack, *others):
        matrices.update(tuple(each.shape) for each in engine._parameters.values() if each.dim() == 2)
        with ran:
            return backward(engine, pack, *others)

    monkeypatch.setattr(ReplicatedEngine, "backward", counted)
    run = replace(config, model_name_or_path=folder, bf16=True, optim=optim, max_steps=2)
    assert_follows(steadytune.train(run), oracle.train(run), run)
    assert (TINY["vocab_size"], 72) in matrices
    casts = {address(each.outputs[0]) for each in ran.computed if each.name == "_to_copy"}  # Of fp32 weights.
    shaped = [each for each in ran.allocated if tuple(each.shape) in matrices and address(each) not in casts]
    # A CPU adds to a sum through fp32 blocks of its own.
    assert {each.dtype for each in shaped} <= {torch.float32}
    assert not {"embedding_dense_backward"} & {each.name for each in ran.computed}


def test_a_layer_takes_no_tokens_as_an_expert_of_remote_code_may():
    layer, rows = nn.Linear(4, 6), torch.zeros(0, 4, requires_grad=True)
    sum_in_place(layer)
    outputs = linear.linear(linear.Dense(layer), rows)
    outputs.sum().backward()
    assert outputs.shape == (0, 6) and not layer.weight.grad.any()


@pytest.mark.parametrize(("capability", "multiplied"), [((7, 5), torch.float32), ((8, 0), torch.bfloat16)])
def test_a_card_that_emulates_bf16_is_not_asked_for_an_fp32_result_of_it(monkeypatch, capability, multiplied):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    matmul._gpu_has_fp32_output.cache_clear()
    left, total, seen = torch.empty(8, 8, dtype=torch.bfloat16, device="meta"), torch.empty(8, 8, device="meta"), []
    monkeypatch.setattr(torch, "addmm", lambda start, first, second, **named: seen.append(first.dtype))
    matmul.matmul(left, left, total, add=total)
    assert seen == [multiplied]


def test_an_embedding_that_scales_and_has_a_padding_row_sums_its_stock_gradient():
    table = tiny_model("gemma2", head_dim=8, pad_token_id=3).get_input_embeddings()
    ids, upstream = torch.tensor([[3, 5, 5, 9, 3]]), torch.randn(1, 5, 32)
    (expected,) = torch.autograd.grad(table(ids), table.weight, upstream)
    sum_in_place(table)
    linear.embedding_forward(table, ids).backward(upstream)
    assert expected[5].any() and not expected[3].any()
    torch.testing.assert_close(table.weight.grad, expected)


@pytest.mark.parametrize("lora", [False, True])
def test_an_mlp_keeps_its_two_projections_and_not_their_activation(lora):
    model = transformed(tiny_model(intermediate_size=4096), use_lora=lora).model
    mlp = next(module for name, module in model.named_modules() if name.endswith("mlp"))
    sizes = []
    for tokens in (10, 110):
        with count_saved([mlp]) as saved:
            output = mlp(torch.randn(1, tokens, 32, requires_grad=True))
        sizes.append(saved.inside)
        del output
    assert (sizes[1] - sizes[0]) / (100 * 4096 * 4) == pytest.approx(2, abs=0.05)


def test_a_recomputed_block_stops_before_its_last_matmul():
    model, mode, recomputation = transformed(tiny_model(**WIDE), use_lora=True)
    recomputation.set(2)
    block = model.get_base_model().model.layers[1].mlp
    with Operations() as ran:
        Objective(model, mode)(PACK).backward()
    up, down = (
        sum(address(layer.weight) in map(address, each.inputs) for each in ran.computed)
        for layer in (block.up_proj, block.down_proj)
    )
    assert (up, down) == (3, 2)


@pytest.mark.parametrize("dora", [False, True])
def test_lora_on_the_head_keeps_the_chunked_loss_or_the_path_says_so(monkeypatch, dora):
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 4 * TINY["vocab_size"])
    base, targets = tiny_model(), ("lm_head", "v_proj")
    stock = get_peft_model(copy.deepcopy(base), LoraConfig(r=3, lora_alpha=32, target_modules=targets, use_dora=dora))
    model, mode, _ = transformed(base, lora_r=3, lora_target_modules=targets, use_dora=dora)
    stock.load_state_dict(model.state_dict())
    tokens, expected = sum(PACK.supervised), oracle.mean_loss(stock, EXAMPLES)
    expected.backward()
    sum_in_place(model)
    with Operations() as ran:
        ours = Objective(model, mode)(PACK, 1 / tokens) / tokens
        ours.backward()
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*([each.grad for each in own.parameters()] for own in (model, stock)))
    has_whole_table = any(each.shape == (len(PACK.targets), TINY["vocab_size"]) for each in ran.allocated)
    assert has_whole_table == dora == ("chunked loss" not in str(mode))


@pytest.mark.parametrize(
    ("kernel", "module", "name", "wrong"),
    [
        (fused.LINEAR, linear, "weight_gradient", lambda weight, left, right, scale=1: (left @ right).to(weight.dtype)),
        (fused.EXPERTS, grouped_experts, "_sum_by_token", lambda places, parts: parts[0][places].sum(1)),
    ],
)
def test_a_wrong_kernel_is_left_out_and_the_run_is_right(
    config, tmp_path, monkeypatch, capsys, kernel, module, name, wrong
):
    folder = write_family(tmp_path / "model", "qwen3_moe")
    run = replace(config, model_name_or_path=folder, use_lora=True, max_steps=2, weight_decay=0)
    monkeypatch.setattr(module, name, wrong)
    history = steadytune.train(run)
    printed = capsys.readouterr()
    assert f"Not using the fused {kernel} kernel: the check found" in printed.err
    assert kernel not in next(line for line in printed.out.splitlines() if line.startswith("Path "))
    assert_follows(history, oracle.train(run, stock_adapter(run)), run)


def test_the_checks_pass_in_16_bits_on_4_bit_layers_and_experts(monkeypatch):
    model_type, settings = PACKED["gpt_oss"]
    model = adapt(tiny_model(model_type, **settings | WIDE), replace(FLAGS, q_lora=True, bf16=True), [], None, CPU)
    monkeypatch.setattr(fused, "uses_triton", lambda device: True)
    kernels = {fused.LINEAR, fused.EXPERTS}
    assert verified_kernels(model.get_base_model(), kernels, World(), torch.bfloat16) == kernels


KINDS = {
    "dense": ("qwen2", {"lora_target_modules": ("q_proj", "down_proj", "lm_head")}),
    "experts and sinks": ("gpt_oss", {}),
    "experts": ("qwen3_moe", {}),
    "transposed": ("gpt2", {}),
    "recurrent": ("lfm2", {}),
}
MATRIX_BY_MATRIX = {"deepspeed": '{"zero_optimization": {"stage": 3, "stage3_max_live_parameters": 1000}}'}


@pytest.mark.parametrize(
    ("kinds", "recomputed"),
    [
        (["dense", "experts and sinks"], True),
        pytest.param(KINDS, False, marks=pytest.mark.full),
        pytest.param(KINDS, True, marks=pytest.mark.full),
    ],
)
def test_adapters_follow_the_oracle_on_sharded_engines(config, tmp_path, kinds, recomputed):
    config = replace(config, use_lora=True, max_steps=3, weight_decay=0, gradient_checkpointing=recomputed)
    runs = [
        replace(
            config,
            model_name_or_path=write_family(tmp_path / kind, KINDS[kind][0]),
            output_dir=tmp_path / f"{kind}-{number}",
            **KINDS[kind][1],
            **engine,
        )
        for kind in kinds
        for number, engine in enumerate([ENGINES["zero3"], ENGINES["fsdp"], MATRIX_BY_MATRIX])
    ]
    for run, history in zip(runs, train_each(2, [spread(run, 2) for run in runs], sharded=True), strict=True):
        assert_follows(history, oracle.train(run, stock_adapter(run)), run)
