"""The fused kernels against plain torch. Triton's run on a GPU if there is one, and otherwise in its interpreter."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.models.phi3.modeling_phi3 import apply_rotary_pos_emb

import steadytune
from steadytune.model.checks.fusion import check_fused_kernel
from steadytune.model.families.wrappers import language_model
from steadytune.model.kernels import fused, loss, torch_kernels, triton_kernels
from steadytune.model.loading.load import load_model
from tests.support import oracle
from tests.support.families import PACKED, family_run, stock_model, write_family
from tests.support.probes import stock_lora
from tests.support.ranks import on_ranks
from tests.support.runs import ENGINES, assert_follows, column, spread, tiny_model
from tests.support.transforms import fuse

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
BOTH = pytest.mark.parametrize("kernels", [triton_kernels, torch_kernels], ids=["triton", "torch"])
FUSED_ON_A_GPU = {
    "qwen3": "cross-entropy, linear layers, RMSNorm, rotary embedding, SwiGLU",
    "phi3": "cross-entropy, linear layers, RMSNorm, rotary embedding, SwiGLU",
    "mixtral": "cross-entropy, linear layers, RMSNorm, rotary embedding",
    "gemma2": "GeGLU, linear layers, RMSNorm, rotary embedding",  # Its logits are capped.
}


def assert_same(ours, plain, shapes, dtype):
    """In outputs and gradients, with `plain` in fp64."""
    torch.manual_seed(0)
    inputs = [torch.randn(shape, device=DEVICE).to(dtype).requires_grad_() for shape in shapes]
    outputs = ours(*inputs), plain(*(each.double() for each in inputs))
    upstream = torch.randn_like(outputs[0])
    results = ([each, *torch.autograd.grad(each, inputs, upstream.to(each.dtype))] for each in outputs)
    for mine, theirs in zip(*results, strict=True):
        assert (mine.double() - theirs).norm() <= max(4 * torch.finfo(dtype).eps, 2e-5) * theirs.double().norm()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1, 12), (1, 300, 37), (5, 3, 576), (7, 5000)])
@BOTH
def test_norm(monkeypatch, kernels, shape, dtype):
    monkeypatch.setattr(triton_kernels, "_NORM_PROGRAMS", 2)
    assert_same(
        lambda x, w: kernels.rms_norm(x, w, 0.1, dtype),
        lambda x, w: torch.func.functional_call(LlamaRMSNorm(shape[-1], 0.1), {"weight": w}, x),
        [shape, shape[-1:]],
        dtype,
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("positions", "size", "rotated"), [(1, 8, 8), (150, 12, 6), (33, 128, 128)])
@BOTH
def test_rotary(kernels, positions, size, rotated, dtype):
    angles = torch.linspace(0, 300, positions * rotated, device=DEVICE).view(positions, -1)
    assert_same(
        lambda heads: kernels.rotary(heads, angles.cos(), angles.sin()),
        lambda heads: apply_rotary_pos_emb(heads, heads, angles.cos(), angles.sin())[0],
        [(positions, 6, size)],
        dtype,
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 3, 37), (9, 1536)])
@BOTH
def test_gated_activations(kernels, shape, dtype):
    assert_same(kernels.swiglu, lambda gate, up: F.silu(gate) * up, [shape, shape], dtype)
    assert_same(kernels.geglu, lambda gate, up: F.gelu(gate, approximate="tanh") * up, [shape, shape], dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocabulary", [31, 32001])
def test_cross_entropy(monkeypatch, vocabulary, dtype):
    monkeypatch.setitem(loss.CHUNK_LOGITS, DEVICE.type, 3 * vocabulary)
    targets = torch.tensor([0, 5, vocabulary // 2, vocabulary - 1], device=DEVICE)
    counts = torch.tensor([1.0, 0.0, 3.0, 1.0], device=DEVICE)
    assert_same(
        lambda hidden, head: loss.chunked_loss(
            hidden, head, None, targets, counts, loss.LogitTransform(), 0.5, triton=True
        ),
        lambda hidden, head: (F.cross_entropy(hidden @ head.t(), targets, reduction="none") * counts).sum(),
        [(4, 8), (vocabulary, 8)],
        dtype,
    )


@pytest.mark.parametrize("family", FUSED_ON_A_GPU)
def test_a_fused_run_matches_the_oracle(config, tmp_path, monkeypatch, capsys, family):
    monkeypatch.setattr(fused, "uses_triton", lambda device: True)
    config = family_run(config, tmp_path, *PACKED[family], sample_prompts="hi", sample_max_new_tokens=2)
    config = replace(config, max_steps=2, gradient_accumulation_steps=3, use_cpu=False)
    history, expected = steadytune.train(config), oracle.train(config)
    assert f"chunked loss, fused {FUSED_ON_A_GPU[family]}\n" in capsys.readouterr().out
    assert_follows(history, expected, config)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("family", ["qwen3", "mixtral", "mixtral_aux"])
def test_other_layers_take_the_norms_16_bit_output_under_autocast(config, tmp_path, family, precision):
    config = family_run(config, tmp_path, *PACKED[family])
    history = steadytune.train(replace(config, **{precision: True}))
    assert column(history) == pytest.approx(oracle.train(config).losses, abs=0.03)


def _train_fused(configs):
    dist.init_process_group("gloo")
    calls, norm = [], triton_kernels.rms_norm
    fused.uses_triton = lambda device: True
    triton_kernels.rms_norm = lambda *arguments: calls.append(1) or norm(*arguments)
    histories = []
    for config in configs:
        calls.clear()
        histories.append(steadytune.train(config))
        assert len(calls) > 10, "more than the start-up check's"
    return histories


@pytest.mark.full
@pytest.mark.skipif(DEVICE.type == "cuda", reason="needs Triton's interpreter")
def test_fused_layers_train_under_sharding(config, tmp_path):
    config = replace(config, max_steps=2, gradient_accumulation_steps=4)
    variants = [{}, {"gradient_checkpointing": True}, {"use_lora": True}]
    configs = [
        replace(config, output_dir=tmp_path / f"{name}-{index}", **ENGINES[name], **variant)
        for name in ("zero3", "fsdp")
        for index, variant in enumerate(variants)
    ]
    for each, history in zip(configs, on_ranks(2, _train_fused, [spread(each, 2) for each in configs])[0], strict=True):
        assert_follows(history, oracle.train(each, stock_lora(each) if each.use_lora else None), each)


@pytest.mark.parametrize("wanted", [True, False])
def test_a_cpu_run_is_fused_unless_the_flag_says_no(config, monkeypatch, wanted):
    calls, swiglu = [], torch_kernels.swiglu
    monkeypatch.setattr(torch_kernels, "swiglu", lambda *arguments: calls.append(1) or swiglu(*arguments))
    history = steadytune.train(replace(config, fused_kernels=wanted))
    assert len(calls) > 12 if wanted else not calls
    assert column(history) == pytest.approx(oracle.train(config).losses, abs=1e-4)


def test_fused_forwards_outlast_an_evaluation(llama):
    model = load_model(str(llama), AutoConfig.from_pretrained(llama), None, False)
    fuse(model, fused.KERNELS)
    model.train().eval().train()
    assert all("forward" in vars(module) for module, _ in fused.matched_patterns(model))


def test_an_mlp_with_another_activation_is_left_alone():
    names = {type(module).__name__ for module, _ in fused.matched_patterns(tiny_model(hidden_act="gelu"))}
    assert names == {"LlamaRMSNorm", "LlamaAttention"}


class Renamed(LlamaRMSNorm):
    pass


class WithLargerEpsilon(LlamaRMSNorm):
    def forward(self, hidden):
        return F.rms_norm(hidden, self.weight.shape, self.weight, 2 * self.variance_epsilon)


class Clamped(LlamaMLP):
    def forward(self, hidden):
        return self.down_proj(F.silu(self.gate_proj(hidden).clamp(max=7)) * self.up_proj(hidden))


class WithDropout(LlamaMLP):
    def forward(self, hidden):
        return F.dropout(super().forward(hidden), 0.01, self.training)


class Swapped(LlamaMLP):
    def forward(self, hidden):
        return self.down_proj(F.silu(self.up_proj(hidden)) * self.gate_proj(hidden))


def test_modules_are_matched_by_what_they_compute():
    settings = tiny_model().config
    modules = [Renamed(32), WithLargerEpsilon(32), *(kind(settings) for kind in (Clamped, WithDropout, Swapped))]
    model, hidden = torch.nn.Sequential(*modules).eval(), torch.randn(1, 5, 32)
    assert [type(module) for module, _ in fused.matched_patterns(model)] == [Renamed, Swapped]
    expected = model(hidden)
    fuse(model, fused.KERNELS)
    torch.testing.assert_close(model(hidden), expected)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_5", {}),
        ("nemotron_h", {}),
        ("falcon_h1", {"mamba_rms_norm": True, "mamba_n_groups": 2, "mamba_norm_before_gate": True}),
        ("gemma4", {}),
    ],
)
def test_zero_centred_gated_grouped_and_weightless_norms_are_all_fused(tmp_path, family, changes):
    model = stock_model(write_family(tmp_path, family, **changes), family)
    norms = {module for module in language_model(model).modules() if "RMSNorm" in type(module).__name__}
    assert {
        module for module, pattern in fused.matched_patterns(model) if fused.kernel_name(pattern) == fused.NORM
    } == norms
    check_fused_kernel(fused.NORM, model, torch.device("cpu"), torch.bfloat16)
