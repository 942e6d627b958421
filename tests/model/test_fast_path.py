"""Each family on the path that its start-up checks choose, against the stock model on one example at a time."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

import steadytune
from steadytune.data.batching.pack import make_pack
from steadytune.data.examples import Example
from steadytune.distributed.world import World
from steadytune.model.architecture import meta_model
from steadytune.model.checks.forward import expected_forward_mode
from steadytune.model.kernels import spans
from steadytune.model.kernels.fused import EXPERTS, GEGLU, LINEAR, NORM, ROTARY, SWIGLU
from steadytune.model.lora.attach import add_adapter
from steadytune.model.lora.experts import adapted_experts
from steadytune.model.objective import Objective
from steadytune.model.transform import transform
from tests.support import oracle
from tests.support.checkpoints import SAVING, on, stopped_at
from tests.support.examples import random_examples
from tests.support.families import FAMILIES, HYBRID, UNPACKED, stock_model, write_family
from tests.support.family_table import FLAGS, LONGEST, checked_mode
from tests.support.runs import assert_follows, column, saved_history, spread, tiny_model, train_each
from tests.support.transforms import objective_of, sum_in_place

RECURRENT = (*HYBRID, "qwen3_5", "qwen3_5_moe")
ONE_OF_EACH_KIND = ("qwen3_5", "lfm2", "falcon_h1")
FUSED = {
    **dict.fromkeys(["qwen3_5", "qwen3_next", "olmo_hybrid", "lfm2", "falcon_h1"], (NORM, ROTARY, SWIGLU)),
    **dict.fromkeys(["llama3", "phi3", "olmo3", "smollm3", "ministral3", "granite4_h"], (NORM, ROTARY, SWIGLU)),
    **dict.fromkeys(["gemma2", "gemma3", "gemma4"], (NORM, ROTARY, GEGLU)),
    **dict.fromkeys(["qwen3_moe", "gpt_oss"], (NORM, ROTARY)),
    "cohere": (SWIGLU,),  # Its norm subtracts the mean, and its rotary embedding pairs neighbours.
}
# As in the small releases, whose last layers reuse the keys and values of earlier ones.
_REUSING = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
CHANGES = {"gemma4": _REUSING}
# Many begin alike for more than FORK_STEP tokens, at several depths.
EXAMPLES = sorted(random_examples(np.random.default_rng(3), 8, LONGEST, 500), key=lambda each: each.input_ids.tolist())


def cases(families, quick):
    return [pytest.param(family, marks=[] if family in quick else pytest.mark.full) for family in families]


def model_of(folder, family, **changes):
    """With norms away from their initial values, and recurrences that forget slowly enough for a state to matter."""
    model = stock_model(write_family(folder, family, **changes), family).train()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1:
                parameter.add_(0.2 * torch.randn_like(parameter) - 5 * name.endswith("A_log"))
    return model


def with_adapter(model):
    """The default adapter, on experts too, with factors that are not zero. It runs on peft's own code so far."""
    adapted = add_adapter(model, replace(FLAGS, lora_r=2, lora_alpha=3), [])
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if "lora_B" in name:
                parameter.normal_(std=0.1)
    return adapted


def gradients(model, loss):
    loss.backward()
    found = {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}
    model.zero_grad(set_to_none=False)
    return {name: gradient for name, gradient in found.items() if gradient.any()}


def summed_loss(objective, examples, share, factor):
    groups = [examples] if objective.mode.packed else [[example] for example in examples]
    return sum(objective(make_pack(group, share), factor) for group in groups)


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        pytest.param(family, lora, marks=[] if family in quick else pytest.mark.full)
        for lora, quick in [(False, [*ONE_OF_EACH_KIND, "gemma4", "gpt2"]), (True, ["gpt_oss", "nemotron_h", "gpt2"])]
        for family in sorted(set(FAMILIES) - {"dynamic_rope"})
    ],
)
def test_losses_and_gradients_are_the_stock_models(tmp_path, monkeypatch, family, lora):
    monkeypatch.setattr(spans, "_LONGEST_SPAN", 96)
    stock = model_of(tmp_path, family, **CHANGES.get(family, {}))
    base, flags = meta_model(stock.config, False), replace(FLAGS, use_lora=lora)
    model, mode, recomputation = transform(
        copy.deepcopy(stock), flags, LONGEST, World(), with_adapter if lora else None
    )
    stock = with_adapter(stock) if lora else stock
    assert mode.chunked and mode.packed == (family not in UNPACKED)
    assert mode.share == (mode.packed and family != "mixtral_aux")
    assert (EXPERTS in mode.fused) == bool(adapted_experts(model))
    assert mode.fused - {EXPERTS} == {LINEAR, *FUSED.get(family, mode.fused - {EXPERTS})}
    assert str(expected_forward_mode(base, flags, LONGEST, torch.device("cpu"), stock)) == str(mode)

    tokens = sum(int((example.labels[1:] != -100).sum()) for example in EXAMPLES)
    expected_loss = oracle.mean_loss(stock, EXAMPLES)
    expected = gradients(stock, expected_loss)
    objective = Objective(model, mode)
    for share, recomputed, in_place in [(False, 0, False), (mode.share, 0, True), (mode.share, 9, True)]:
        if in_place:
            sum_in_place(model)
        recomputation.set(recomputed)
        loss = summed_loss(objective, EXAMPLES, share, 1 / tokens) / tokens
        assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-5)
        ours = gradients(model, loss)
        for name, gradient in expected.items():
            assert (ours[name] - gradient).norm() <= 1e-3 * gradient.norm() + 1e-7, name


@pytest.mark.parametrize("family", cases(RECURRENT, ONE_OF_EACH_KIND))
def test_changing_one_example_moves_no_others_output(tmp_path, family):
    model = model_of(tmp_path, family)
    objective, outputs = objective_of(model, checked_mode(model)), []
    model.base_model.register_forward_hook(lambda _, inputs, output: outputs.append(output.last_hidden_state[0]))
    prefix, *endings = np.random.default_rng(0).integers(500, size=(5, 45))
    for middle in endings[2:]:
        rows = [np.concatenate([prefix, ending]) for ending in (endings[0], middle, endings[1])] + [endings[0]]
        pack = make_pack([Example(0, row, row) for row in rows], share=True)
        objective(pack)
    changes = (outputs[0] - outputs[1]).abs().split(pack.query_lengths)
    assert [bool(each.max() > 1e-5) for each in changes] == [False, True, False, False]


@pytest.mark.parametrize(
    ("family", "flags", "path"),
    [
        ("lfm2", {}, "packed, shared prefixes, chunked loss, fused linear layers, RMSNorm, rotary embedding, SwiGLU"),
        ("llama3", {"share_prefixes": False, "fused_kernels": False}, "packed, chunked loss"),
        ("alibi", {}, "one example at a time, chunked loss, fused linear layers"),
    ],
)
def test_the_run_and_the_dry_run_name_what_is_on(config, tmp_path, capsys, family, flags, path):
    config = replace(config, model_name_or_path=write_family(tmp_path / "model", family), max_steps=1, **flags)
    for dry_run, ending in [(True, " (if the start-up checks pass)"), (False, "")]:
        steadytune.train(replace(config, dry_run=dry_run))
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Path ")]
        assert [line.removeprefix("Path").strip() for line in lines] == [path + ending]


@pytest.mark.parametrize(("family", "packed"), [("recurrent", False), ("gemma4", True)])
def test_weights_that_are_stored_in_16_bits_take_the_same_path(tmp_path, family, packed):
    """Mamba reads its head's weight without calling it, and Gemma 4 has a table that is larger than its embedding."""
    changes = {"hidden_size_per_layer_input": 24} if family == "gemma4" else {}  # Larger than the embedding.
    model = stock_model(write_family(tmp_path, family, dtype=torch.bfloat16, **changes), family)
    mode = checked_mode(model)
    assert mode.chunked and mode.packed == packed
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}


def test_a_model_that_attends_to_later_tokens_is_refused():
    with pytest.raises(steadytune.UserError, match="attends to later tokens"):
        checked_mode(tiny_model("bert", is_decoder=False))


def test_a_head_with_layers_of_its_own_takes_the_models_own_logits():
    settings = {"is_decoder": True, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = tiny_model("bert", **settings)
    expected, mode = oracle.mean_loss(model, EXAMPLES[:1]).item(), checked_mode(model)
    assert (
        str(mode)
        == "one example at a time, fused linear layers"
        == str(expected_forward_mode(model, FLAGS, LONGEST, torch.device("cpu")))
    )
    pack = make_pack(EXAMPLES[:1], share=False)
    assert Objective(model, mode)(pack).item() / pack.supervised[0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.full
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", [*RECURRENT, "gemma4", "gpt_oss"])
def test_a_run_follows_the_oracle_and_its_export_loads(config, tmp_path, capsys, family, precision):
    folder = write_family(tmp_path / "model", family)
    config = replace(config, model_name_or_path=folder, max_steps=2, weight_decay=0, bf16=precision == "bf16")
    config = replace(config, gradient_checkpointing=True, sample_prompts="hi", sample_max_new_tokens=2)
    history, expected = steadytune.train(config), oracle.train(config, stock_model(folder, family))
    assert "packed, shared prefixes, chunked loss, fused " in capsys.readouterr().out
    # In bf16 the gradient of heads this small is off by a tenth, in the stock model too.
    assert column(history) == pytest.approx(expected.losses, abs=1e-4 if precision == "fp32" else 0.02)
    examples = list(oracle.examples_of(config).train)[:3]
    losses = [
        oracle.mean_loss(each, examples).item() for each in (stock_model(config.output_dir, family), expected.model)
    ]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4 if precision == "fp32" else 0.05)


@pytest.mark.parametrize("family", ["gemma2", "gemma4"])
def test_an_fp32_run_does_not_take_its_embedding_scale_from_16_bit_files(config, tmp_path, family):
    folder = write_family(tmp_path / "model", family, dtype=torch.bfloat16, hidden_size=72, initializer_range=0.1)
    assert stock_model(folder, family).get_input_embeddings().embed_scale == 8.5  # The root of 72 is 8.485.
    config = replace(config, model_name_or_path=folder, max_steps=1)
    history, expected = steadytune.train(config), oracle.train(config, stock_model(folder, family, dtype=torch.float32))
    assert column(history) == pytest.approx(expected.losses, abs=1e-5)
    assert column(history, "grad_norm") == pytest.approx(expected.norms, rel=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("family", ONE_OF_EACH_KIND)
def test_each_kind_of_layer_trains_sharded_and_resumes_on_the_other_engine(config, tmp_path, family):
    config = replace(config, max_steps=3, weight_decay=0, gradient_checkpointing=True, **SAVING)
    runs = {
        engine: replace(
            config,
            model_name_or_path=write_family(tmp_path / family, family),
            output_dir=tmp_path / f"{family}-{engine}",
            **on(engine),
        )
        for engine in ("zero3", "fsdp")
    }
    train_each(2, [spread(run, 2) for run in runs.values()])
    other = {"zero3": "fsdp", "fsdp": "zero3"}
    resumed = {name: stopped_at(run, 1, tmp_path / f"after-{name}", **on(other[name])) for name, run in runs.items()}
    train_each(2, [spread(run, 2) for run in resumed.values()])
    for engine, run in runs.items():
        expected = oracle.train(run, stock_model(run.model_name_or_path, family))
        for each in (run, resumed[engine]):
            assert_follows(saved_history(each.output_dir), expected, run)
