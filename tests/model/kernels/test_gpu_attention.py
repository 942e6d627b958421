"""What surrounds the GPU's attention calls, with stand-ins for the calls themselves."""

from functools import partial

import numpy as np
import pytest
import torch

from steadytune.data.batching.pack import make_pack, padded
from steadytune.data.examples import Example
from steadytune.distributed.world import World
from steadytune.model.checks import forward as checks
from steadytune.model.kernels import attention, cuda_attention
from steadytune.model.kernels.attention import Call, Options
from steadytune.model.kernels.cuda_attention import CUDNN
from steadytune.model.objective import ForwardMode, Objective
from tests.support import oracle
from tests.support.replaying import dense_attention, mixed, scores_of
from tests.support.runs import tiny_model
from tests.support.transforms import CPU


@pytest.fixture
def flash_on_cpu():
    """FlashAttention-2's two passes, under torch's own schemas. The backward pass trusts the output and sums given."""

    def scores(query, key, offsets, key_offsets, named):
        assert named["window_size_right"] == 0
        return scores_of(query, key, offsets, key_offsets, named["scale"], named["window_size_left"] + 1)

    def forward(query, key, value, offsets, key_offsets, *_, **named):
        own, nothing = scores(query, key, offsets, key_offsets, named), torch.empty(0)
        return mixed(own.softmax(-1), value).contiguous(), own.logsumexp(-1), nothing, nothing.clone(), nothing.clone()

    def backward(upstream, query, key, value, output, log_sums, offsets, key_offsets, *_, **named):
        groups = query.shape[1] // key.shape[1]
        weights = (scores(query, key, offsets, key_offsets, named) - log_sums[..., None]).exp()
        d_weights = torch.einsum("qhd,khd->hqk", upstream, value.repeat_interleave(groups, dim=1))
        d_scores = weights * (d_weights - (upstream * output).sum(-1).t()[..., None]) * named["scale"]
        d_key, d_value = (
            torch.einsum("hqk,qhd->khd", left, right).unflatten(1, (-1, groups)).sum(2)
            for left, right in [(d_scores, query), (weights, upstream)]
        )
        return mixed(d_scores, key), d_key, d_value

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield


@pytest.mark.parametrize("window", [None, 128])
def test_sinks_on_the_variable_length_kernel_give_the_references_gradients(flash_on_cpu, window):
    call = Call(4, 2, 16, 16, Options(0.25, window), has_sinks=True)
    assert attention.supports(attention.torch_varlen, call) and not attention.supports(attention.flash, call)
    checks.check_kernel(attention.torch_varlen, call, CPU, torch.float32)
    checks.check_kernel(attention.per_segment, call, CPU, torch.float32)


def test_gpt_oss_on_that_kernel_has_the_stock_loss(flash_on_cpu):
    settings = {
        "head_dim": 8,
        "sliding_window": 11,
        "intermediate_size": 40,
        "num_local_experts": 3,
        "num_experts_per_tok": 2,
    }
    model = tiny_model("gpt_oss", max_position_embeddings=131072, **settings)
    examples = [Example(0, row, row) for row in np.random.default_rng(0).integers(500, size=(3, 30))]
    expected, pack = oracle.mean_loss(model, examples), make_pack(examples, share=False)
    ours = Objective(model, ForwardMode(packed=True, kernel=attention.torch_varlen))(padded(pack, 1 / 87))
    sinks = model.model.layers[0].self_attn.sinks
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, sinks)) for loss in (ours, expected)))


@pytest.mark.parametrize(
    ("lengths", "alone"),
    [([150], [256]), ([128, 60], [128, 128]), ([7, 9, 150, 3, 70, 5], [256, 128]), ([5, 6], []), ([70, -80], [128])],
)
def test_long_examples_go_alone_at_few_lengths_and_the_others_stay_packed(monkeypatch, lengths, alone):
    """A negative length is that of an example which shares the first one's beginning."""
    monkeypatch.setattr(cuda_attention, "CUDNN_MIN_LENGTH", 50)
    draw, model, seen = np.random.default_rng(0), tiny_model(num_hidden_layers=1), []
    rows = [draw.integers(500, size=abs(length) + 1) for length in lengths]
    if lengths[-1] < 0:
        rows[-1][:20] = rows[0][:20]
    examples = [Example(0, row, row) for row in rows]
    expected, pack = oracle.mean_loss(model, examples), make_pack(examples, share=True)
    sdpa = torch.nn.functional.scaled_dot_product_attention

    def noting(query, *others, **named):
        seen.append(query.shape[2])
        return sdpa(query, *others, **named)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    objective = Objective(model, ForwardMode(packed=True, kernel=dense_attention, fused=frozenset([CUDNN])))
    ours = objective(pack) / sum(pack.supervised)
    assert seen == alone
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, [*model.parameters()])) for loss in (ours, expected)))
    objective(padded(pack, 1.0))
    assert seen == alone


def test_cudnn_serves_only_plain_layers_and_only_if_it_is_right(monkeypatch, caplog):
    for module in (cuda_attention, checks):
        monkeypatch.setattr(module, "CUDNN_MIN_LENGTH", 50)
    plain = Call(4, 2, 16, 16, Options(0.25))
    verified = partial(checks.verified_cudnn, world=World(), dtype=torch.float32)
    assert verified(dense_attention, [plain]) == {CUDNN}
    others = [plain._replace(options=Options(0.25, window=9)), Call(2, 2, 256, 256, Options(0.25))]
    assert not verified(dense_attention, others) and not verified(attention.per_segment, [plain]) and not caplog.text
    monkeypatch.setattr(cuda_attention, "_cudnn_attention", lambda query, *_: query)
    assert not verified(dense_attention, [plain]) and "Not using cuDNN attention" in caplog.text


def test_neither_an_odd_head_size_nor_a_missing_flash_attn_is_a_warning(monkeypatch, caplog):
    caplog.set_level("INFO", "steadytune")
    monkeypatch.setattr(checks, "find_spec", lambda name: None)
    monkeypatch.setattr(checks, "passes", lambda name, check, world: True)
    choose = partial(checks.choose_kernel, True, world=World(device=torch.device("cuda")), dtype=torch.bfloat16)
    assert choose([Call(4, 2, 12, 12, Options(0.25))]) is attention.per_segment
    assert choose([Call(4, 2, 16, 16, Options(0.25))]) is attention.torch_varlen
    assert {record.levelname for record in caplog.records} == {"INFO"}
