"""`resize.py`, `accumulation.py` and `guard.py`, which can be copied into another training script."""

import logging
import mmap

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from steadytune.standalone.accumulation import clamp_accumulation
from steadytune.standalone.guard import prepare_for_training
from steadytune.standalone.resize import resize_embeddings
from tests.support.families import stock_model, write_family
from tests.support.foreign.copies import copy_alone, import_alone
from tests.support.foreign.stock_models import (
    SIZES,
    blank_model,
    checkpoint_each_layer,
    padded_batch,
    save_tiny,
    snapshot,
    with_lora,
)
from tests.support.foreign.writers import (
    ON_CPU,
    in_turn,
    live_state,
    load_partitioned,
    random_rows,
    start_deepspeed,
    zero_config,
)
from tests.support.ranks import on_ranks
from tests.support.runs import tiny_model

OLD, NEW = SIZES["vocab_size"], SIZES["vocab_size"] + 16
MODELS = {
    "untied": {},
    "tied": {"tie_word_embeddings": True},
    "biased": {"model_type": "phi", "hidden_size": 12},
    "scaled": {"model_type": "gemma2", "head_dim": 14},
}
SPARE_ROWS_AND_END = {"old_length": OLD - 3, "start_beside": {OLD - 1: 2}}
FILES = ("resize", "accumulation", "guard")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    folders = {name: save_tiny(root / name, **changes) for name, changes in MODELS.items()}
    # A new model's bias is zero, which would hide a wrong one.
    weights = load_file(folders["biased"] / "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in weights.items()} | {"lm_head.bias": torch.randn(OLD)}
    save_file(weights, folders["biased"] / "model.safetensors", {"format": "pt"})
    return folders


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def resized(folder, length=NEW, **options):
    model = load(folder)
    resize_embeddings(model, length, **options)
    return model


def tables(model):
    head = model.get_output_embeddings()
    return [table for table in (model.get_input_embeddings().weight, head.weight, head.bias) if table is not None]


def is_tied(model):
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


def all_equal(these, those):
    return all(torch.equal(one, other) for one, other in zip(these, those, strict=True))


@pytest.mark.parametrize("name", MODELS)
def test_resize_keeps_old_rows_and_ties_and_the_result_loads(models, name, tmp_path):
    before, model = load(models[name]), load(models[name])
    assert resize_embeddings(model, NEW) == (OLD, NEW)
    assert all_equal([table[:OLD] for table in tables(model)], tables(before))
    assert is_tied(model) == is_tied(before) == (name in ("tied", "scaled"))
    sizes = (model.config.vocab_size, model.vocab_size, model.get_input_embeddings().num_embeddings)
    assert {*sizes, model.get_output_embeddings().out_features, *map(len, tables(model))} == {NEW}

    ids = torch.arange(NEW)[None]
    model(ids, labels=ids).loss.backward()
    assert all(table.grad[OLD:-1].reshape(NEW - OLD - 1, -1).any(dim=1).all() for table in tables(model))
    model.save_pretrained(tmp_path)
    assert torch.equal(load(tmp_path)(ids).logits, model(ids).logits)


@pytest.mark.parametrize("name", MODELS)
def test_new_tokens_do_not_change_what_the_model_says(models, name):
    ids = torch.arange(OLD)[None]
    before, after = load(models[name])(ids).logits, resized(models[name])(ids).logits
    torch.testing.assert_close(after[..., :OLD], before)
    assert (after[..., OLD:] < before.amax(-1, keepdim=True)).all()
    assert (after[..., OLD:] > before.amin(-1, keepdim=True)).all()


def test_new_rows_are_distinct_and_of_the_old_rows_scale(models):
    for table in tables(resized(models["untied"])):
        spacing = torch.pdist(table[:OLD]).mean()
        assert torch.pdist(table[OLD:]).min() > 0.1 * spacing
        assert table[OLD:].norm(dim=1).max() < table[:OLD].norm(dim=1).max()


def test_new_rows_depend_on_the_seed_alone(models):
    torch.manual_seed(1)
    at_once = tables(resized(models["biased"], 1100))
    model = load(models["biased"])
    state = torch.manual_seed(2).get_state()
    resize_embeddings(model, NEW)
    assert torch.equal(torch.get_rng_state(), state)
    assert all_equal(tables(model), [table[:NEW] for table in at_once])
    assert len(at_once[0].unique(dim=0)) == 1100
    assert not torch.equal(tables(resized(models["biased"], seed=1))[0], tables(model)[0])


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("spare", [10, 30])
def test_tokens_on_spare_rows_start_as_those_on_new_rows(models, name, spare):
    padded = resized(models[name], OLD + spare)
    for table in tables(padded):
        table.data[OLD:] = 0
    assert resize_embeddings(padded, NEW, old_length=OLD) == (OLD + spare, max(NEW, OLD + spare))
    assert all_equal([table[:NEW] for table in tables(padded)], tables(resized(models[name])))
    assert not any(table[NEW:].any() for table in tables(padded))


@pytest.mark.parametrize("name", MODELS)
def test_an_end_token_starts_beside_eos_only_while_it_is_new(models, name):
    model, plain = resized(models[name], start_beside={NEW - 1: 2}), resized(models[name])
    assert all_equal(*([table[:-1] for table in tables(each)] for each in (model, plain)))
    for table in tables(model)[:2]:
        assert 0.05 < (table[-1] - table[2]).norm() / torch.pdist(table[:OLD]).mean() < 0.5

    resize_embeddings(plain, NEW + 1, old_length=NEW, start_beside={NEW - 1: 2})
    assert all_equal([table[:NEW] for table in tables(plain)], tables(resized(models[name])))


def test_a_token_cannot_start_beside_a_new_one(models):
    with pytest.raises(ValueError, match="each new token to an old one"):
        resized(models["untied"], start_beside={OLD: OLD})


@pytest.mark.parametrize("length", [OLD - 5, OLD])
def test_resize_never_shrinks(models, length):
    model = load(models["untied"])
    before = tables(model)
    assert resize_embeddings(model, length) == (OLD, OLD)
    assert all(new is old for new, old in zip(tables(model), before, strict=True))
    assert model.config.vocab_size == OLD


@pytest.mark.parametrize("name", ["tied", "biased"])
def test_resize_on_the_meta_device(models, name):
    model = blank_model(models[name]).requires_grad_(False)
    assert resize_embeddings(model, NEW) == (OLD, NEW)
    assert [table.shape for table in tables(model)] == [table.shape for table in tables(resized(models[name]))]
    assert all(table.is_meta and not table.requires_grad for table in tables(model))
    assert is_tied(model) == (name == "tied")


def test_resize_grows_the_embeddings_of_each_layer(tmp_path):
    model = stock_model(write_family(tmp_path / "base", "gemma4"), "gemma4")
    before = model(torch.arange(20)[None]).logits
    resize_embeddings(model, 620)
    model.save_pretrained(tmp_path / "grown")
    grown = stock_model(tmp_path / "grown", "gemma4")
    assert grown.config.text_config.vocab_size_per_layer_input == 620
    torch.testing.assert_close(grown(torch.arange(20)[None]).logits[..., :607], before)
    assert grown(torch.arange(600, 620)[None]).logits.isfinite().all()


def test_resize_grows_a_table_of_experts_and_no_table_of_positions():
    model = tiny_model("gpt2", max_position_embeddings=607)
    model.transformer.experts_of_token = torch.nn.Buffer(torch.randint(1, 9, (607, 2)))  # As in DeepSeek-V4.
    resize_embeddings(model, 620)
    experts = model.state_dict()["transformer.experts_of_token"].tolist()
    assert len(experts) == 620 and all(row in experts[:607] for row in experts[607:])
    assert len(model.transformer.wpe.weight) == 607


def test_resize_of_memory_mapped_bf16_weights(models, tmp_path):
    source = load(models["biased"], dtype=torch.bfloat16)
    torch.save(source.state_dict(), tmp_path / "weights.bin")
    before = snapshot(tmp_path)
    model = blank_model(models["biased"])
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):  # A write would reach the file.
        model.load_state_dict(torch.load(tmp_path / "weights.bin", mmap=True), assign=True)
    resize_embeddings(model, NEW)
    assert snapshot(tmp_path) == before
    resize_embeddings(source.float(), NEW)
    assert {table.dtype for table in tables(model)} == {torch.bfloat16}
    assert all_equal(tables(model), [table.bfloat16() for table in tables(source)])


@pytest.mark.parametrize("options", [{"target_modules": ["lm_head"]}, {"modules_to_save": ["embed_tokens"]}])
def test_resize_refuses_what_peft_has_wrapped(models, options):
    with pytest.raises(ValueError, match="before calling get_peft_model"):
        resize_embeddings(with_lora(load(models["untied"]), **options), NEW)


@pytest.mark.parametrize(
    ("head", "message"), [(torch.zeros(OLD, 14, dtype=torch.int8), "quantized"), (torch.zeros(9, 14), "equally many")]
)
def test_resize_refuses_a_head_that_it_cannot_grow(models, head, message):
    model = load(models["untied"])
    model.lm_head.weight = torch.nn.Parameter(head, requires_grad=False)
    with pytest.raises(ValueError, match=message):
        resize_embeddings(model, NEW)
    assert len(model.get_input_embeddings().weight) == OLD


@pytest.mark.parametrize(
    ("examples", "expected"), [(1, 1), (8, 1), (9, 2), (45, 6), (120, 15), (121, 16), (100_000, 16)]
)
def test_clamp_at_fastchats_settings(examples, expected, caplog):
    with caplog.at_level(logging.WARNING, logger=clamp_accumulation.__module__):
        assert clamp_accumulation(examples, per_device_batch=2, accumulation=16, ranks=4) == expected
    assert (f"from 16 to {expected}" in caplog.text) == (expected < 16)


@pytest.mark.parametrize(("batch", "ranks"), [(1, 1), (2, 4), (3, 2)])
def test_clamp_gives_the_length_of_torchs_loader(batch, ranks):
    for examples in range(1, 40):
        sampler = torch.utils.data.DistributedSampler(range(examples), num_replicas=ranks, rank=0)
        loader = torch.utils.data.DataLoader(range(examples), batch, sampler=sampler)
        assert clamp_accumulation(examples, batch, 6, ranks) == min(len(loader), 6)


def test_clamp_refuses_an_empty_data_set():
    with pytest.raises(ValueError, match="examples must be at least 1, not 0"):
        clamp_accumulation(0, 2, 16, 4)


def test_guard_reaches_a_model_inside_other_modules(models):
    model = load(models["untied"])
    assert model.config.use_cache and not model.training
    prepare_for_training(torch.nn.ModuleDict({"model": with_lora(model)}))
    assert all(module.training for module in model.modules())
    assert model(torch.tensor([[1, 2]])).past_key_values is None


def stock_script(name, folder, model_dir):
    """A Trainer script under ZeRO-3 that uses one copied file."""
    copied = import_alone(name, folder)
    start_deepspeed()
    rows, accumulation = random_rows(NEW if name == "resize" else OLD, count=11), 16 if name == "accumulation" else 3
    if name == "accumulation":
        accumulation = copied.clamp_accumulation(len(rows), 2, accumulation, ranks=2)
    args = transformers.TrainingArguments(
        str(folder / "out"),
        deepspeed=zero_config(3, zero_options={"stage3_gather_16bit_weights_on_model_save": True}),
        per_device_train_batch_size=2,
        gradient_accumulation_steps=accumulation,
        num_train_epochs=2,
        learning_rate=1e-2,
        save_strategy="no",
        gradient_checkpointing=name == "guard",
        **ON_CPU,
        accelerator_config={"use_configured_state": True},
    )
    model = load(model_dir)
    if name == "resize":
        copied.resize_embeddings(model, NEW)
    if name == "guard":
        copied.prepare_for_training(model)
        assert model.training and not model.config.use_cache
    trainer = transformers.Trainer(model=model, args=args, train_dataset=rows)
    trainer.train()
    trainer.save_model()
    engine = trainer.model_wrapped
    return {
        "stage": engine.zero_optimization_stage(),
        "accumulation": engine.gradient_accumulation_steps(),
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "weights": live_state(model, trainer.optimizer)["weight"],
        "export": folder / "out",
    }


def resize_partitioned(model_dir):
    import deepspeed

    model = load_partitioned(model_dir)
    assert {table.numel() for table in tables(model)} == {0}
    results = [resize_embeddings(model, OLD - 5), resize_embeddings(model, NEW, **SPARE_ROWS_AND_END)]
    assert {table.numel() for table in tables(model)} == {0}, "the new tables are not partitioned"
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return results, model.config.vocab_size, is_tied(model), [table.detach().clone() for table in tables(model)]


def resize_sharded(model_dir):
    model = load(model_dir)
    torch.distributed.fsdp.fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError) as refusal:
        resize_embeddings(model, NEW)
    return str(refusal.value)


@pytest.fixture(scope="module")
def on_two_ranks(models, tmp_path_factory):
    root = tmp_path_factory.mktemp("copies")
    jobs = {name: (resize_partitioned, folder) for name, folder in models.items()}
    jobs |= {name: (stock_script, name, copy_alone(name, root), models["untied"]) for name in FILES}
    return on_ranks(2, in_turn, jobs | {"fsdp": (resize_sharded, models["untied"])})


@pytest.mark.parametrize("name", MODELS)
def test_resize_under_zero3_equals_the_resize_in_one_process(models, on_two_ranks, name):
    plain = resized(models[name], **SPARE_ROWS_AND_END)
    for rank in on_two_ranks:
        results, vocab_size, tied, gathered = rank[name]
        assert (results, vocab_size, tied) == ([(OLD, OLD), (OLD, NEW)], NEW, is_tied(plain))
        assert all_equal(gathered, tables(plain))


def test_resize_refuses_a_model_that_fsdp_has_sharded(on_two_ranks):
    assert "Resize before applying FSDP" in on_two_ranks[0]["fsdp"]


@pytest.mark.parametrize("name", FILES)
def test_each_file_alone_works_in_a_trainer_script_under_zero3(models, on_two_ranks, name):
    run = on_two_ranks[0][name]
    assert (run["stage"], run["accumulation"]) == (3, 3)
    first, second = run["losses"]
    assert second < first
    exported = load(run["export"])
    assert all(torch.equal(weight, run["weights"][key]) for key, weight in exported.named_parameters())
    start = resized(models["untied"], NEW if name == "resize" else OLD)
    assert exported.config.vocab_size == start.config.vocab_size
    assert (exported.lm_head.weight != start.lm_head.weight).any(dim=1).all()


@pytest.mark.parametrize("family", ["gpt_neox", "llama"])
def test_the_guard_alone_fixes_the_checkpoint_wrappers_crash(tmp_path, family):
    model_dir = save_tiny(tmp_path / "model", family)
    oracle, model = load(model_dir), load(model_dir)
    checkpoint_each_layer(model)
    with pytest.raises(RuntimeError, match=r"\(16\) must match .* \(8\)"):
        model(**padded_batch()).loss.backward()

    model.zero_grad()
    import_alone("guard", copy_alone("guard", tmp_path)).prepare_for_training(model)
    for each in (oracle, model):
        optimizer = torch.optim.SGD(each.parameters(), lr=1.0)
        for _ in range(2):
            each(**padded_batch()).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(list(model.parameters()), list(oracle.parameters()))
