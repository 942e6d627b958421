"""Tiles and offloaded activations save memory, and change no loss or gradient."""

from dataclasses import replace

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import steadytune
from steadytune.model import recompute
from steadytune.model.recompute import TILES, Recomputation
from tests.support import oracle
from tests.support.families import FAMILIES, stock_model, write_family
from tests.support.probes import stock_lora
from tests.support.runs import ENGINES, assert_follows, spread, tiny_model, train_each
from tests.support.transforms import recomputation_of

LONG_ROWS = {"tiled_mlp": True, "activation_offloading": True}
# Below a block's size, so that DeepSpeed gathers a matrix at each call.
BY_MATRIX = '{"zero_optimization": {"stage": 3, "stage3_max_live_parameters": 4000, "stage3_max_reuse_distance": 0}}'


def loss_and_gradients(model, tokens=37):
    ids = torch.randint(500, (1, tokens), generator=torch.Generator().manual_seed(0))
    torch.manual_seed(0)
    loss = model.train()(input_ids=ids, labels=ids, use_cache=False).loss
    return loss, torch.autograd.grad(
        loss, [each for each in model.parameters() if each.requires_grad], allow_unused=True
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_its_stock_gradients_in_tiles(tmp_path, family):
    model = stock_model(write_family(tmp_path, family), family)
    expected = [loss_and_gradients(model, tokens) for tokens in (37, TILES - 3)]
    recomputation = recomputation_of(model)
    recomputation.set(len(recomputation.blocks), tiled=True, offloaded=True)
    found = [loss_and_gradients(model, tokens) for tokens in (37, TILES - 3)]
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)


def test_a_tile_runs_again_with_the_dropout_that_it_had(monkeypatch):
    model = tiny_model("gpt2", resid_pdrop=0.3)
    recomputation_of(model).set(2, tiled=True, offloaded=True)
    recomputed = loss_and_gradients(model)
    monkeypatch.setattr(recompute, "checkpoint", lambda forward, *inputs, **_: forward(*inputs))
    torch.testing.assert_close(recomputed, loss_and_gradients(model))


def test_an_mlp_holds_the_activations_of_one_tile_at_a_time():
    model, products, alive = tiny_model(), [], []

    def note(_, inputs):
        products.append(StorageWeakRef(inputs[0].untyped_storage()))
        alive.append(sum(not each.expired() for each in products))
        assert inputs[0].shape[1] == 4

    model.model.layers[0].mlp.down_proj.register_forward_pre_hook(note)
    recomputation_of(model).set(2, tiled=True)
    loss_and_gradients(model, 4 * TILES)
    assert len(alive) > 2 * TILES and max(alive) == 1


@pytest.mark.parametrize("offloaded", [False, True])
def test_offloading_lets_go_of_a_blocks_input(offloaded):
    model, inputs = tiny_model(), []
    model.model.layers[1].register_forward_pre_hook(
        lambda _, own: inputs.append(StorageWeakRef(own[0].untyped_storage()))
    )
    recomputation_of(model).set(2, offloaded=offloaded)
    logits = model(input_ids=torch.arange(20)[None], use_cache=False).logits
    assert logits.requires_grad and inputs[0].expired() == offloaded


def test_inputs_of_any_length_are_offloaded_in_pieces_of_one_size(monkeypatch):
    model, sizes, empty = tiny_model(), [], torch.empty
    expected = loss_and_gradients(model)

    def noting(*shape, **options):
        tensor = empty(*shape, **options)
        if "pin_memory" in options and tensor.numel():
            sizes.append(tensor.numel())
        return tensor

    monkeypatch.setattr(recompute, "_HOST_PIECE", 512)
    monkeypatch.setattr(torch, "empty", noting)
    recomputation_of(model).set(2, offloaded=True)
    torch.testing.assert_close(loss_and_gradients(model), expected)
    whole, rest = divmod(37 * model.config.hidden_size, 512)
    assert whole and sizes == 2 * [*whole * [512], rest]


def test_the_flags_reach_a_run(config, monkeypatch):
    settings, set_ = [], Recomputation.set
    monkeypatch.setattr(Recomputation, "set", lambda self, *given: settings.append(given) or set_(self, *given))
    config = replace(config, use_lora=True, max_steps=2, **LONG_ROWS)
    assert_follows(steadytune.train(config), oracle.train(config, stock_lora(config)), config)
    assert settings == [(2, True, True)]


@pytest.mark.parametrize(
    ("engines", "flags"),
    [
        (["zero3", "fsdp"], {"max_steps": 1}),
        pytest.param([*ENGINES, "by_matrix"], {"use_lora": True}, marks=pytest.mark.full),
        pytest.param([*ENGINES, "by_matrix"], {"bf16": True}, marks=pytest.mark.full),
    ],
)
def test_every_engine_follows_the_oracle(config, tmp_path, engines, flags):
    """The third step has 5 examples, so one rank has a micro-batch of fewer tokens than there are tiles."""
    config = replace(config, model_max_length=64, **LONG_ROWS | {"max_steps": 3} | flags)
    named = ENGINES | {"by_matrix": {"deepspeed": BY_MATRIX}}
    runs = [spread(replace(config, output_dir=tmp_path / name, **named[name]), 2) for name in engines]
    expected = oracle.train(config, stock_lora(config) if config.use_lora else None)
    for history in train_each(2, runs):
        assert_follows(history, expected, config)


@pytest.mark.parametrize("gradients", [True, False])
def test_a_short_micro_batch_calls_each_layer_as_often_as_a_long_one(gradients):
    """Under ZeRO-3 a call may be a collective, in evaluation too."""
    model, calls = tiny_model(), []
    model.model.layers[0].mlp.up_proj.register_forward_pre_hook(lambda *_: calls.append(1))
    recomputation_of(model).set(2, tiled=True)
    with torch.set_grad_enabled(gradients):
        for tokens in (2, 100):
            model(input_ids=torch.arange(tokens)[None], use_cache=False)
    assert len(calls) == 2 * TILES


@pytest.mark.parametrize("model_type", ["llama", "llama4_text"])
@torch.no_grad()
def test_tiles_keep_the_prompts_of_a_batch_apart(model_type):
    model = tiny_model(model_type, head_dim=8, intermediate_size_mlp=37, num_local_experts=2).eval()
    ids = torch.randint(600, (3, 2 * TILES + 1))
    expected = model(ids).logits
    recomputation_of(model).set(0, tiled=True)
    torch.testing.assert_close(model(ids).logits, expected)
