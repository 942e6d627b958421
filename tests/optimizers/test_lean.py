"""The lean optimizer alone, held to torch's AdamW in fp32."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from steadytune.distributed.world import World
from steadytune.optimizers import lean
from steadytune.optimizers.adamw import AdamW
from steadytune.optimizers.lean import LeanAdamW
from steadytune.schedule import new_plan
from steadytune.state import KINDS, is_finite


@pytest.fixture
def plan(config):
    return new_plan(config, 17, 1, {})


def build(kind, weights, plan, precision="bf16", start=0):
    parameter = nn.Parameter(weights.to(kind.weight_dtype(precision), copy=True))
    parameter.grad_dtype = torch.float32
    optimizer = kind({"w": parameter}, plan, lambda tensor: (start, tensor))
    optimizer.slice("weight", "w").write(weights)

    def step(gradient, rate):
        parameter.grad = gradient
        optimizer.step(rate)

    return optimizer, step


def state(optimizer):
    return [optimizer.slice(kind, "w").read().clone() for kind in KINDS]


def uneven(*shape, spread):
    return torch.randn(shape) * (spread * torch.randn(shape)).exp()


@pytest.mark.parametrize("rate", [1e-4, 1e-6], ids=["below bf16's last bit", "below the remainder's"])
def test_updates_too_small_for_bf16_add_up(plan, rate):
    weights = torch.linspace(-2, 2, 512).view(4, 128).bfloat16().float()
    assert (weights.abs() > 0.1).sum() == ((weights.bfloat16() - rate == weights) & (weights.abs() > 0.1)).sum()
    optimizer, step = build(LeanAdamW, weights, replace(plan, weight_decay=0))
    for _ in range(500):
        step(torch.ones_like(weights), rate)
    moved = weights.view(-1) - state(optimizer)[0]
    torch.testing.assert_close(moved, torch.full_like(moved, 500 * rate), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_it_follows_adamw_on_gradients_of_very_different_sizes(plan, precision):
    torch.manual_seed(0)
    weights, sizes = 0.02 * torch.randn(8, 256), torch.randn(8, 256).exp()
    trend = 0.2 * torch.randn(8, 256)
    (ours, our_step), (theirs, their_step) = (build(kind, weights, plan, precision) for kind in (LeanAdamW, AdamW))
    for _ in range(500):
        gradient = 1e-4 * sizes * (trend + torch.randn(8, 256))
        our_step(gradient, 1e-5)
        their_step(gradient, 1e-5)
    moved, expected = (state(each)[0] - weights.view(-1) for each in (ours, theirs))
    assert (moved - expected).norm() < 0.06 * expected.norm()
    assert abs(moved @ expected / (expected @ expected) - 1) < 0.01, "no bias in the size of the updates"


def test_a_gradient_that_comes_once_moves_no_weight_further_than_in_adamw(plan):
    """A second moment that was rounded to zero would leave the first divided by epsilon."""
    torch.manual_seed(0)
    weights, gradient, farthest = torch.zeros(64, 128), uneven(64, 128, spread=5), []
    for kind in (LeanAdamW, AdamW):
        optimizer, step = build(kind, weights, plan)
        for count in range(60):
            step(gradient * (count == 1), 1.0)
        farthest.append(state(optimizer)[0].abs().max())
    assert farthest[0] < 2 * farthest[1]


@pytest.mark.parametrize("shape", [(5, 384), (3, 37), (607,), (7, 4), (2, 3, 100)])
@pytest.mark.parametrize("size", [1e-20, 1e-12, 1.0, 1e10])
def test_the_state_comes_back_bit_for_bit_from_fp32(plan, shape, size):
    torch.manual_seed(0)
    first, step = build(LeanAdamW, size * uneven(*shape, spread=3), plan)
    for _ in range(3):
        step(size * uneven(*shape, spread=3) * (torch.rand(shape) < 0.7), 1e-3)
    second, _ = build(LeanAdamW, torch.zeros(shape), plan)
    for kind, values in zip(KINDS, state(first), strict=True):
        second.slice(kind, "w").write(values)
    torch.testing.assert_close(state(second), state(first), atol=0, rtol=0)
    assert torch.equal(second.slice("weight", "w").tensors[0], first.slice("weight", "w").tensors[0])


def test_the_model_computes_with_the_nearest_bf16_weight(plan):
    torch.manual_seed(0)
    weights = uneven(64, 128, spread=3)
    part = build(LeanAdamW, weights, plan)[0].slice("weight", "w")
    torch.testing.assert_close(part.read(), weights.view(-1), atol=0, rtol=2**-16)
    assert (part.tensors[0] != weights.view(-1).bfloat16()).float().mean() < 0.01  # Ties go the other way.


@pytest.mark.parametrize("bits", [0x7F800000, 0x7FC00000, 0x7FFFFFFF, -0x400000], ids=hex)
def test_no_encoding_hides_a_value_that_is_not_finite(plan, bits):
    optimizer, _ = build(LeanAdamW, torch.ones(1, 128), plan)
    values = torch.ones(128)
    values.view(torch.int32)[5] = bits
    for kind in KINDS:
        optimizer.slice(kind, "w").write(values)
    assert not any(map(is_finite, state(optimizer)))


def test_neither_the_shards_nor_the_pieces_change_the_result(plan, monkeypatch):
    torch.manual_seed(0)
    weights, gradients = torch.randn(7, 384), uneven(5, 7, 384, spread=2)

    def trained(rows):
        optimizer, step = build(LeanAdamW, weights[rows], plan, start=384 * rows.start)
        for gradient in gradients:
            step(gradient[rows], 1e-3)
        return state(optimizer)

    whole = trained(slice(0, 7))
    monkeypatch.setitem(lean.PIECE, "cpu", 300)
    shards = [trained(rows) for rows in (slice(0, 4), slice(4, 7), slice(7, 7))]
    torch.testing.assert_close([torch.cat(parts) for parts in zip(*shards, strict=True)], whole, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("kind", "precision", "most"), [(LeanAdamW, "bf16", 9.1), (LeanAdamW, "fp16", 10.1), (AdamW, "bf16", 16)]
)
def test_an_optimizer_holds_the_bytes_that_it_says(plan, kind, precision, most):
    optimizer, _ = build(kind, torch.ones(4, 4096), plan, precision)
    held = sum(tensor.nbytes for each in KINDS for tensor in optimizer.slice(each, "w").tensors)
    cost = kind.cost(precision)
    assert held / (4 * 4096) == cost.weight + cost.state and sum(cost) <= most


def _raising(*_):
    raise RuntimeError("no C compiler")


def _doubling_the_gradient(encodings, state, gradient, numbers):
    lean.update(encodings, state, 2 * gradient, numbers)


@pytest.mark.parametrize(
    ("kernel", "problem"),
    [(lean.update, None), (_raising, "no C compiler"), (_doubling_the_gradient, "the check found")],
)
def test_a_compiled_update_is_used_only_if_it_passes_its_check(plan, monkeypatch, caplog, kernel, problem):
    calls = []
    monkeypatch.setattr(lean, "compiled", lambda _: lambda *given: calls.append(1) or kernel(*given))
    torch.manual_seed(0)
    weights, gradient = torch.randn(2, 8, 256)
    (ours, our_step), (plain, plain_step) = (build(LeanAdamW, weights, plan) for _ in range(2))
    ours.compile(World())
    calls.clear()
    our_step(gradient, 1e-3)
    plain_step(gradient, 1e-3)
    torch.testing.assert_close(state(ours), state(plain), atol=0, rtol=0)
    assert bool(calls) == (problem is None)
    assert problem in caplog.text if problem else not caplog.text
