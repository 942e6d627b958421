"""steadytune.train with the caller's own objects."""

import json
import os
from dataclasses import replace
from pathlib import Path

import datasets
import pytest

import steadytune
from steadytune import UserError
from steadytune.checkpoint.format import read_manifest
from tests.support import oracle
from tests.support.checkpoints import SAVING
from tests.support.ranks import on_ranks
from tests.support.runs import ENGINES, column, spread


class Recorder(steadytune.Callback):
    def __init__(self, stop_at=None):
        self.entries, self.saves, self.stop_at = [], [], stop_at

    def on_log(self, entry):
        self.entries.append(entry)
        return entry["step"] == self.stop_at

    def on_evaluate(self, entry):
        self.entries.append(entry)

    def on_save(self, step, folder):
        self.saves.append((step, read_manifest(folder).step))


@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list])
def test_rows_in_memory_train_as_their_file_does_and_callbacks_see_it_all(config, tmp_path, kind):
    config = replace(config, eval_data_path=config.data_path, save_strategy="steps", save_steps=4)
    rows = [json.loads(line) for line in Path(config.data_path[0]).read_text().splitlines()]
    recorder, own = Recorder(), replace(config, data_path=(), eval_data_path=(), output_dir=tmp_path / "own")
    history = steadytune.train(own, train_rows=kind(rows), eval_rows=kind(rows), callbacks=[recorder])
    assert history == steadytune.train(config) == recorder.entries
    assert recorder.saves == [(4, 4), (6, 6)]
    with pytest.raises(UserError, match="train_rows"):
        replace(config, data_path=kind(rows))


def _stop_from_rank_1(config):
    callbacks = [Recorder(stop_at=2)] if os.environ["RANK"] == "1" else []
    return steadytune.train(config, callbacks=callbacks)


def test_one_ranks_callback_stops_all_with_a_model_and_a_rerun_goes_on(config):
    config = replace(config, save_strategy="steps")
    for history in on_ranks(2, _stop_from_rank_1, spread(replace(config, **ENGINES["fsdp"]), 2)):
        assert column(history, "step") == [1, 2]
    assert Path(config.output_dir, "model.safetensors").exists()
    assert column(steadytune.train(config)) == pytest.approx(oracle.train(config).losses, abs=1e-4)


def test_a_deepspeed_file_fills_in_fields_as_it_does_flags(config):
    settings = {"bf16": {"enabled": True}, "gradient_clipping": 0.25}
    config = replace(config, deepspeed=json.dumps(settings), max_steps=1, **SAVING)
    steadytune.train(config)
    manifest = read_manifest(Path(config.output_dir, "checkpoint-1"))
    assert (manifest.hardware["precision"], manifest.plan["max_grad_norm"]) == ("bf16", 0.25)
    with pytest.raises(UserError, match=r"gradient_clipping to 0\.25, but --max_grad_norm is 2"):
        steadytune.train(replace(config, max_grad_norm=2.0))
