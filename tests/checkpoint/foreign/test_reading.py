"""Whole checkpoints: what is read equals what the writer's live optimizer held."""

import json

import pytest
import transformers

from steadytune.checkpoint.foreign.reader import open_foreign
from steadytune.checkpoint.store import foreign_step
from tests.support.foreign.cases import FROZEN, WITH_MOMENTS
from tests.support.foreign.stock_models import assert_reads, snapshot
from tests.support.foreign.writers import ACCUMULATION, BATCH


@pytest.mark.parametrize("name", WITH_MOMENTS)
def test_weights_and_moments_are_read_exactly_and_the_files_stay_untouched(written, name):
    run = written(name)
    before = snapshot(run.folder)
    found = open_foreign(run.folder, run.model())
    assert found.moments_lost is None
    assert (foreign_step(run.folder), found.step, found.adam_step) == (3, 3, 3)
    assert_reads(found, run.state)
    assert snapshot(run.folder) == before


@pytest.mark.parametrize(
    ("name", "global_batch", "total_steps"),
    [
        ("single", BATCH * ACCUMULATION, 6),
        ("ddp", 2 * BATCH * ACCUMULATION, 6),
        ("fsdp", None, 6),
        ("zero1", 2 * BATCH * ACCUMULATION, 6),
        ("zero3", 2 * BATCH * ACCUMULATION, 6),
        ("accelerate", None, None),
        ("accelerate-zero2", 2 * BATCH * ACCUMULATION, None),
    ],
)
def test_the_settings_of_the_run_are_read(written, name, global_batch, total_steps):
    run = written(name)
    found = open_foreign(run.folder, run.model())
    assert (found.global_batch, found.total_steps) == (global_batch, total_steps)
    assert found.loss_scale is None


def test_the_log_history_is_kept(written):
    run = written("zero2")
    history = open_foreign(run.folder, run.model()).log_history
    assert [entry["step"] for entry in history] == [1, 2, 3]
    assert history == json.loads((run.folder / "trainer_state.json").read_text())["log_history"]


@pytest.mark.parametrize("name", ["zero1", "zero2", "zero3", pytest.param("zero2-shuffled", marks=pytest.mark.full)])
def test_zero_shards_agree_with_a_run_that_never_sharded(written, name):
    """This oracle owes nothing to DeepSpeed: DDP trained on the same batches."""
    run, ddp = written(name), written("ddp").state
    found = open_foreign(run.folder, run.model())
    for kind, tensors in ddp.items():
        for key, tensor in tensors.items():
            read = found.read(kind, key, 0, tensor.numel())
            assert (read - tensor.flatten()).norm() < 1e-3 * tensor.norm(), (kind, key)


@pytest.mark.parametrize("name", ["ddp-frozen", "zero3-frozen"])
def test_moments_are_kept_when_the_same_parameters_are_frozen(written, name):
    run = written(name)
    model = run.model()
    model.get_parameter(FROZEN).requires_grad_(False)
    assert_reads(open_foreign(run.folder, model), run.state)


@pytest.mark.parametrize("name", ["ddp", "ddp-tied", "zero3"])
def test_a_vocabulary_that_has_grown_reads_the_old_rows(written, name):
    run = written(name)
    assert_reads(open_foreign(run.folder, run.model(vocab_size=60)), run.state)


@pytest.mark.parametrize("name", ["accelerate", "accelerate-zero3"])
@pytest.mark.parametrize("folder_name", ["epoch_0", "renamed"])
def test_the_step_is_found_where_the_folder_name_does_not_give_it(written, tmp_path, name, folder_name):
    run = written(name)
    folder = run.copy_to(tmp_path, folder_name)
    assert foreign_step(folder) == 0
    assert open_foreign(folder, run.model()).step == 3


def test_weights_in_several_files(written, tmp_path):
    run = written("ddp")
    folder = run.copy_to(tmp_path)
    (folder / "model.safetensors").unlink()
    transformers.AutoModelForCausalLM.from_pretrained(run.folder).save_pretrained(folder, max_shard_size="5KB")
    assert len(list(folder.glob("model-*.safetensors"))) > 2
    assert_reads(open_foreign(folder, run.model()), run.state)
