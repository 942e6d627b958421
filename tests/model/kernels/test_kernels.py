"""Attention kernels, the chunked loss and the CPU's matmuls, each held to plain arithmetic."""

import sys
from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from steadytune.data.batching.pack import make_pack
from steadytune.data.examples import Example
from steadytune.distributed.world import World
from steadytune.model.checks.agreement import Disagreement
from steadytune.model.checks.forward import check_kernel, first_passing
from steadytune.model.kernels import attention, linear, loss, matmul
from steadytune.model.kernels.attention import Call, Options, attend
from tests.support.examples import random_examples
from tests.support.operations import Operations

OPTIONS = [Options(0.3), Options(0.3, window=5), Options(0.3, softcap=2.0), Options(0.3, 7, 2.0)]


def attention_and_gradients(kernel, pack, options, device="cpu", dtype=torch.float32, also=()):
    generator = torch.Generator().manual_seed(0)
    shapes = [(len(pack.input_ids), heads, 16) for heads in (4, 2, 2, 4)]
    *inputs, upstream = (torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes)
    output = attend(kernel, *inputs, pack.to(torch.device(device)), options)
    return [each.detach().float().cpu() for each in (output, *torch.autograd.grad(output, [*inputs, *also], upstream))]


def shared_pack(seed):
    examples = sorted(random_examples(np.random.default_rng(seed), 12), key=lambda each: each.input_ids.tolist())
    pack = make_pack(examples, share=True)
    assert pack.key_index is not None
    return pack


@pytest.mark.parametrize("window", [None, 3])
def test_the_reference_is_causal_attention_on_each_whole_example(window):
    pack = shared_pack(0)
    query, key, value = torch.randn(3, len(pack.input_ids), 2, 8, generator=torch.Generator().manual_seed(0))
    ours = attend(attention.reference, query, key, value, pack, Options(0.3, window))
    for path in pack.key_index.split(pack.key_lengths):
        distance = torch.arange(len(path))[:, None] - torch.arange(len(path))
        mask = (distance >= 0) & (distance < (window or len(path)))
        alone = F.scaled_dot_product_attention(
            *(each[path].transpose(0, 1) for each in (query, key, value)), mask, scale=0.3
        )
        torch.testing.assert_close(ours[path], alone.transpose(0, 1))


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("seed", "block"), [(0, 512), (1, 4), (2, 12)])
def test_sdpa_for_each_segment_matches_the_reference(monkeypatch, seed, block, options):
    monkeypatch.setattr(attention, "_QUERY_BLOCK", block)
    ours, plain = (
        attention_and_gradients(k, shared_pack(seed), options) for k in (attention.per_segment, attention.reference)
    )
    torch.testing.assert_close(ours, plain, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("block", [4, 512])
def test_sinks_take_part_in_the_softmax_and_bring_no_value(monkeypatch, window, block):
    monkeypatch.setattr(attention, "_QUERY_BLOCK", block)
    pack, sinks = shared_pack(0), torch.tensor([0.5, -1.0, 2.0, 0.0], requires_grad=True)

    def plain(query, key, value, pack, options):
        outputs = []
        for q, k, v in zip(
            query.split(pack.query_lengths), *(e.split(pack.key_lengths) for e in (key, value)), strict=True
        ):
            k, v = (each.repeat_interleave(2, dim=1) for each in (k, v))
            distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
            scores = (torch.einsum("qhd,khd->hqk", q, k) * options.scale).exp()
            scores = scores * ((distance >= 0) & (distance < (window or len(k))))
            outputs.append(torch.einsum("hqk,khd->qhd", scores / (scores.sum(2) + sinks.exp()[:, None])[..., None], v))
        return torch.cat(outputs)

    ours, theirs = (
        attention_and_gradients(kernel, pack, Options(0.3, window, sinks=sinks), also=[sinks])
        for kernel in (attention.per_segment, plain)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [*OPTIONS, Options(0.3, dropout=0.1), Options(0.3, sinks=torch.zeros(4))])
def test_what_attention_makes_and_keeps_is_linear_in_the_length(monkeypatch, options):
    monkeypatch.setattr(attention, "_QUERY_BLOCK", 32)

    def elements(length):
        first = np.arange(length)
        pack = make_pack([Example(0, ids, ids) for ids in (first, np.minimum(first, length // 2))], share=True)
        query, key = (torch.randn(len(pack.input_ids), heads, 2, requires_grad=True) for heads in (4, 2))
        kept = {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with Operations() as made, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            attend(attention.per_segment, query, key, key, pack, options)
        return np.array(
            [
                max(each.numel() for each in made.allocated),
                sum(each.untyped_storage().nbytes() for each in kept.values()),
            ]
        )

    assert (elements(256) <= 2.1 * elements(128)).all()


def test_the_log_names_the_kernel_of_each_kind_of_layer(caplog):
    caplog.set_level("INFO", "steadytune")
    usual, wide = Call(2, 2, 16, 16, Options(0.25)), Call(2, 2, 512, 512, Options(0.25))
    assert first_passing({"ours": attention.reference}, [usual, wide], World(), torch.float32) is attention.reference
    capped = usual._replace(options=Options(0.25, softcap=2.0))
    assert first_passing({"varlen": attention.torch_varlen}, [capped], World(), torch.float32) is attention.per_segment
    assert caplog.messages == [
        "Attention runs on ours, and in other layers on torch's SDPA, an example at a time.",
        "Attention runs on plain matmuls, in blocks.",
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["flash", "torch_varlen", "per_segment"])
def test_gpu_kernels_match_the_cpu_reference(name, dtype, options):
    if name == "flash" and not find_spec("flash_attn"):
        pytest.skip("needs flash-attn")
    if not attention.supports(getattr(attention, name), Call(4, 2, 16, 16, options)):
        pytest.skip("it is not used with these options")
    ours = attention_and_gradients(getattr(attention, name), shared_pack(0), options, "cuda", dtype)
    plain = attention_and_gradients(attention.reference, shared_pack(0), options, "cpu", dtype)
    for mine, theirs in zip(ours, plain, strict=True):
        assert (mine - theirs).norm() < 0.02 * theirs.norm()


def top_left_aligned(query, key, value, pack, options):
    """What flash-attn did before 2.1: right unless a prefix is shared."""
    parts = zip(
        query.split(pack.query_lengths), key.split(pack.key_lengths), value.split(pack.key_lengths), strict=True
    )
    return torch.cat(
        [
            F.scaled_dot_product_attention(
                *(each.transpose(0, 1) for each in part), is_causal=True, scale=options.scale
            ).transpose(0, 1)
            for part in parts
        ]
    )


def wrong_gradient(query, key, value, pack, options):
    return attention.reference(query, 2 * key - key.detach(), value, pack, options)


@pytest.mark.parametrize(("kernel", "where"), [(top_left_aligned, "output"), (wrong_gradient, "keys' gradient")])
def test_the_start_up_check_catches_a_wrong_kernel(kernel, where):
    with pytest.raises(Disagreement, match=where):
        check_kernel(kernel, Call(2, 2, 16, 16, Options(0.25)), torch.device("cpu"), torch.bfloat16)


def test_a_missing_or_broken_kernel_is_named_once_and_skipped(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    calls = [Call(2, 2, 16, 16, Options(0.25)), Call(2, 2, 16, 16, Options(0.25, 4096))]
    candidates = {"flash-attn": attention.flash, "old": top_left_aligned}
    assert first_passing(candidates, calls, World(), torch.bfloat16) is attention.per_segment
    assert [message.partition(":")[0] for message in caplog.messages[:2]] == ["Not using flash-attn", "Not using old"]
    assert (
        first_passing(candidates | {"plain": attention.reference}, calls, World(), torch.bfloat16)
        is attention.reference
    )


def test_torchs_variable_length_kernel_takes_our_arguments():
    """It computes only on a GPU, but checks its arguments and gives a shape on the meta device too."""
    pack = shared_pack(0)
    pack = type(pack)(
        **{name: value.to("meta") if torch.is_tensor(value) else value for name, value in vars(pack).items()}
    )
    query, key = (torch.empty(len(pack.input_ids), heads, 16, device="meta", dtype=torch.bfloat16) for heads in (4, 2))
    for options in OPTIONS[:2]:
        assert attend(attention.torch_varlen, query, key, key, pack, options).shape == query.shape


@pytest.mark.parametrize("transform", [loss.LogitTransform(), loss.LogitTransform(0.5), loss.LogitTransform(2.0, 3.0)])
@pytest.mark.parametrize("biased", [False, True])
def test_chunked_loss_matches_cross_entropy(monkeypatch, transform, biased):
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 4 * 31)
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(13, 8), (31, 8), (31,)][: 2 + biased]]
    targets, counts = torch.randint(31, (13,)), torch.randint(3, (13,)).float()
    ours = loss.chunked_loss(*inputs[:2], inputs[2] if biased else None, targets, counts, transform, expected=0.3)
    logits = F.linear(*inputs) * transform.scale
    logits = torch.tanh(logits / transform.softcap) * transform.softcap if transform.softcap else logits
    plain = -(logits.log_softmax(1)[range(13), targets] * counts).sum()
    torch.testing.assert_close(ours, plain)
    best = torch.where(torch.arange(13) % 2 == 0, logits.argmax(1), logits.argmin(1))
    chunked = loss.ChunkedLogits(*inputs[:2], inputs[2] if biased else None, transform)
    torch.testing.assert_close(chunked.token_losses(targets), -logits.log_softmax(1)[range(13), targets])
    scores = chunked.scores(best, counts)
    expected = [-(logits.log_softmax(1)[range(13), best] * counts).sum(), counts[::2].sum()]
    torch.testing.assert_close(scores, torch.stack(expected))
    torch.testing.assert_close(torch.autograd.grad(0.7 * ours, inputs), torch.autograd.grad(0.7 * plain, inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_loss_pads_its_matmuls_and_makes_one_tensor_of_the_heads_size(monkeypatch, dtype):
    monkeypatch.setattr(matmul, "cpu_has_native_matmul", lambda dtype: True)  # As on a GPU.
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 4 * 101)
    torch.manual_seed(0)
    hidden, head = ((0.5 * torch.randn(rows, 32)).to(dtype).requires_grad_() for rows in (13, 101))
    targets, counts = torch.randint(101, (13,)), torch.ones(13)
    with Operations() as made:
        ours = loss.chunked_loss(hidden, head, None, targets, counts, loss.LogitTransform(), 1.0)
    assert [each.numel() for each in made.allocated if each.numel() > head.numel() / 4] == [101 * 32]
    positions = {4, 1}  # Of the whole chunks, and of the last.
    factors = [factor for each in made.computed if each.name in ("mm", "addmm") for factor in each.inputs[-2:]]
    assert {size for factor in factors for size in factor.shape if size % 8} == {
        *positions,
        101,
    }  # Rows of the gradient.
    plain = F.cross_entropy(hidden.double() @ head.double().t(), targets, reduction="sum")
    mine, theirs = (torch.autograd.grad(each, head)[0].double() for each in (ours, plain))
    assert (mine - theirs).norm() < 4 * torch.finfo(dtype).eps * theirs.norm()


def test_an_emulated_matmul_makes_no_fp32_copy_of_a_whole_weight(monkeypatch):
    monkeypatch.setattr(matmul, "cpu_has_native_matmul", lambda dtype: dtype == torch.float32)
    monkeypatch.setattr(matmul, "_UPCAST_BLOCK", 1)
    rows, weight = torch.ones(2, 64, dtype=torch.bfloat16), torch.ones(2048, 64, dtype=torch.bfloat16)
    with Operations() as made:
        assert (matmul.matmul(rows, weight.t()) == 64).all()
    assert sum(each.numel() for each in made.allocated) < weight.numel() / 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_emulated_16_bit_matmuls_are_those_of_torch(monkeypatch, dtype):
    monkeypatch.setattr(matmul, "cpu_has_native_matmul", lambda dtype: dtype == torch.float32)
    monkeypatch.setattr(matmul, "_UPCAST_BLOCK", 1)  # Several blocks, of the fewest columns.
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(300, 600), torch.randn(2, 5, 300, requires_grad=True)

    def run():
        with torch.autocast("cpu", dtype):
            output = layer(inputs)
        return [output, *torch.autograd.grad(output.float().square().sum(), [inputs, *layer.parameters()])]

    plain = run()
    layer.forward = partial(linear.linear, linear.Dense(layer))
    for mine, theirs in zip(run(), plain, strict=True):
        assert mine.dtype == theirs.dtype
        assert (mine - theirs).float().norm() < 0.01 * theirs.float().norm()
