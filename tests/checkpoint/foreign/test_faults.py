"""Checkpoints that are damaged, incomplete, or made for another model."""

import os

import pytest
import torch
import transformers
from accelerate.utils import merge_fsdp_weights
from safetensors.torch import load_file

from steadytune.checkpoint.foreign.reader import open_foreign
from steadytune.checkpoint.store import foreign_step
from steadytune.errors import UserError
from tests.support.foreign.cases import FROZEN, LORA
from tests.support.foreign.stock_models import assert_reads, blank_model, snapshot
from tests.support.foreign.writers import MOMENTS

SHARD = "global_step3/zero_pp_rank_1_mp_rank_00_optim_states.pt"


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def assert_only_weights(found, weights, reason):
    assert reason in found.moments_lost
    assert (found.step, found.adam_step) == (3, 0)
    assert_reads(found, {"weight": weights}, kinds=["weight"])
    for kind in MOMENTS:
        assert torch.equal(found.read(kind, "model.norm.weight", 2, 9), torch.zeros(7))


@pytest.mark.parametrize(
    ("name", "reason"), [("adafactor", "not a plain Adam"), ("model-only", "it has no optimizer file")]
)
def test_a_run_that_saved_no_adam_state_keeps_its_weights(written, name, reason):
    run = written(name)
    found = open_foreign(run.folder, run.model())
    assert_only_weights(found, run.state["weight"], reason)
    assert found.total_steps == 6


@pytest.mark.parametrize(
    ("name", "file", "damage", "reason"),
    [
        ("ddp", "optimizer.pt", truncate, "optimizer.pt is cut short"),
        ("fsdp", "optimizer.bin", truncate, "optimizer.bin is cut short"),
        ("zero2", SHARD, os.remove, "zero_pp_rank_1_mp_rank_00_optim_states.pt is missing"),
        ("zero2", SHARD, truncate, "zero_pp_rank_1_mp_rank_00_optim_states.pt is cut short"),
        ("zero2", "global_step3/mp_rank_00_model_states.pt", os.remove, "has no model_states file"),
    ],
)
def test_a_damaged_optimizer_file_costs_only_the_moments(written, tmp_path, name, file, damage, reason):
    run = written(name)
    folder = run.copy_to(tmp_path)
    damage(folder / file)
    before = snapshot(folder)
    assert foreign_step(folder) == 3
    assert_only_weights(open_foreign(folder, run.model()), run.state["weight"], reason)
    assert snapshot(folder) == before


@pytest.mark.parametrize(
    ("name", "file"), [("zero2", "model.safetensors"), ("ddp", "training_args.bin"), ("ddp", "trainer_state.json")]
)
def test_damage_to_a_file_that_is_not_needed_costs_no_tensor(written, tmp_path, name, file):
    run = written(name)
    folder = run.copy_to(tmp_path)
    truncate(folder / file)
    found = open_foreign(folder, run.model())
    assert found.step == 3
    assert_reads(found, run.state)


@pytest.mark.parametrize(("name", "file"), [("zero3", SHARD), ("ddp", "model.safetensors")])
def test_a_checkpoint_without_whole_weights_is_refused(written, tmp_path, name, file):
    run = written(name)
    folder = run.copy_to(tmp_path)
    truncate(folder / file)
    with pytest.raises(UserError, match=f"weights in .* cannot be read: .*{(folder / file).name}"):
        open_foreign(folder, run.model())


@pytest.mark.parametrize(("name", "reason"), [("ddp-frozen", "no known way"), ("zero3-frozen", FROZEN)])
def test_training_a_parameter_that_was_frozen_keeps_every_weight(written, name, reason):
    run = written(name)
    base = load_file(run.model_dir / "model.safetensors")
    weights = run.state["weight"] | {FROZEN: base[FROZEN]}
    assert_only_weights(open_foreign(run.folder, run.model()), weights, reason)


def test_moments_of_flattened_parameters_are_never_guessed_at(written, tmp_path):
    """Under FSDP, transformers 4.28 saved the optimizer of rank 0, whose parameters are shards of flattened layers."""
    run = written("ddp")
    folder = run.copy_to(tmp_path)
    flat = torch.nn.Parameter(torch.nn.utils.parameters_to_vector(run.state["weight"].values()).chunk(2)[0])
    flat.grad = torch.ones_like(flat)
    optimizer = torch.optim.AdamW([flat])
    optimizer.step()
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    assert_only_weights(open_foreign(folder, run.model()), run.state["weight"], "names no parameters")


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_code_in_a_pickle_is_refused_and_never_run(written, tmp_path):
    run = written("ddp")
    folder, marker = run.copy_to(tmp_path), tmp_path / "marker"
    torch.save(torch.load(folder / "optimizer.pt") | {"extra": MakesAFolder(marker)}, folder / "optimizer.pt")
    assert_only_weights(open_foreign(folder, run.model()), run.state["weight"], "not on the allow-list (posix.mkdir)")
    assert not marker.exists()


class SetsTheSeed:
    def __reduce__(self):
        return transformers.set_seed, (2,)


def test_names_on_the_allow_list_are_not_called_either(written, tmp_path):
    run = written("ddp")
    folder = run.copy_to(tmp_path)
    torch.save(torch.load(folder / "optimizer.pt") | {"extra": SetsTheSeed()}, folder / "optimizer.pt")
    torch.manual_seed(1)
    assert_reads(open_foreign(folder, run.model()), run.state)
    assert torch.initial_seed() == 1


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("ddp", {"num_hidden_layers": 3}, "it lacks model.layers.2"),
        ("zero3", {"num_hidden_layers": 1}, "it has model.layers.1.* which this model lacks"),
        ("zero3", {"intermediate_size": 20}, r"shape \(19, 14\), and this model's has \(20, 14\)"),
        ("ddp", {"vocab_size": 50}, "53 tokens, and this model's has only 50"),
        ("ddp", {"tie_word_embeddings": True}, "which this model ties to"),
        ("ddp", {"lora": LORA}, "it holds a whole model"),
        ("ddp-lora", {}, "it holds a LoRA adapter"),
        ("accelerate-lora", {}, "it holds a LoRA adapter"),
        ("ddp-lora", {"lora": LORA | {"lora_alpha": 7}}, "lora_alpha 6, and this run's has 7"),
        ("ddp-lora", {"lora": LORA | {"target_modules": ["q_proj"]}}, "v_proj.* which this model lacks"),
        ("ddp-lora-and-head", {"lora": LORA}, "modules_to_save"),
    ],
)
def test_another_model_is_refused_by_its_difference(written, name, changes, message):
    run = written(name)
    with pytest.raises(UserError, match=message):
        open_foreign(run.folder, blank_model(run.model_dir, **changes))


def test_another_family_is_refused(written):
    with pytest.raises(UserError, match="a llama model, and this is a gpt_neox model"):
        open_foreign(written("ddp").folder, written("ddp-neox").model())


@pytest.mark.parametrize("name", ["ddp", "fsdp", "zero3"])
def test_a_trained_weight_is_not_dropped_because_this_run_freezes_it(written, name):
    run = written(name)
    model = run.model()
    model.get_parameter(FROZEN).requires_grad_(False)
    with pytest.raises(UserError, match=f"it trained {FROZEN}, which this run keeps frozen"):
        open_foreign(run.folder, model)


def test_what_is_not_another_trainers_checkpoint(written, tmp_path):
    run = written("ddp")
    ours, empty = run.copy_to(tmp_path), tmp_path / "checkpoint-4"
    (ours / "manifest.json").write_text("{}")
    empty.mkdir()
    for folder in (ours, empty, run.model_dir, tmp_path / "checkpoint-5"):
        assert foreign_step(folder) is None


def test_a_checkpoint_that_does_not_give_its_step_is_refused(written, tmp_path):
    run = written("accelerate")
    folder = run.copy_to(tmp_path, "renamed")
    (folder / "optimizer.bin").unlink()
    with pytest.raises(UserError, match="does not say how many updates"):
        open_foreign(folder, run.model())


def test_fsdps_sharded_state_dicts_are_named(written, tmp_path):
    run = written("fsdp-sharded")
    with pytest.raises(UserError, match="accelerate merge-weights"):
        open_foreign(run.folder, run.model())
    folder = run.copy_to(tmp_path)
    merge_fsdp_weights(folder / "pytorch_model_fsdp_0", folder)
    assert_only_weights(open_foreign(folder, run.model()), run.state["weight"], "sharded state dict")
