"""--auto_fit measures without a trace, keeps its choice over a resume, and falls back on the estimate."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

import steadytune
from steadytune import UserError
from steadytune.checkpoint.format import read_manifest
from steadytune.memory import fitter
from steadytune.memory.choice import Choice
from steadytune.memory.gauge import HostGauge
from steadytune.memory.plan import StepShape
from steadytune.model.objective import Objective
from steadytune.training.step import Stepper
from tests.support import oracle
from tests.support.checkpoints import SAVING, stopped_at, whole_state
from tests.support.families import UNPACKED, family_run
from tests.support.fitting import ROOMY, choosing
from tests.support.ranks import on_ranks
from tests.support.rows import write_rows
from tests.support.runs import ENGINES, assert_follows, column, spread, write_model


def saved_choice(config, step):
    return Choice(**read_manifest(Path(config.output_dir, f"checkpoint-{step}")).hardware["auto_fit"]["choice"])


def test_with_room_a_step_is_one_micro_batch_and_nothing_runs_twice(config, monkeypatch, capsys):
    take, shapes = Stepper.train_step, []

    def watched(self, step, batch):
        calls = []
        with self.engine._objective.inner.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1)):
            result = take(self, step, batch)
        shapes.append((len(batch.packs), len(calls)))
        return result

    monkeypatch.setattr(Stepper, "train_step", watched)
    config = replace(config, gradient_checkpointing=True, auto_fit=True, memory_limit=ROOMY)
    assert_follows(steadytune.train(config), oracle.train(config), config)
    assert shapes == [(1, 1)] * 6
    assert "blocks recomputed: 0. About" in capsys.readouterr().out

    for name, flags in {"off": {"auto_fit": False}, "no limit": {"memory_limit": None}}.items():
        shapes.clear()
        steadytune.train(replace(config, output_dir=f"{config.output_dir} {name}", max_steps=1, **flags))
        ((micro_batches, calls),) = shapes
        assert micro_batches > 1 and calls == 2 * micro_batches
    out = capsys.readouterr().out
    assert "--memory_limit has no effect with --auto_fit False" in out and "On a CPU it needs --memory_limit" in out


def _with_and_without_probes(configs):
    dist.init_process_group("gloo")
    for config in configs:
        steadytune.train(replace(config, output_dir=f"{config.output_dir}-plain"))
        with choosing(Choice(config.model_max_length, 0)) as found:
            steadytune.train(replace(config, memory_limit=ROOMY))
        assert found, "the probes came to no result"


@pytest.mark.parametrize(
    "engines", [["torch", "zero3"], pytest.param(["zero1", "zero2", "offload", "fsdp"], marks=pytest.mark.full)]
)
def test_probes_leave_weights_and_optimizer_state_untouched(config, tmp_path, engines):
    model = write_model(tmp_path / "model", attention_dropout=0.2)
    config = spread(replace(config, model_name_or_path=model, max_steps=2, **SAVING), 2)
    configs = [
        replace(config, output_dir=tmp_path / name, **ENGINES[name], **{"fp16" if name == "torch" else "bf16": True})
        for name in engines
    ]
    on_ranks(2, _with_and_without_probes, configs)
    for each in configs:
        probed, plain = (Path(f"{each.output_dir}{suffix}", "checkpoint-2") for suffix in ("", "-plain"))
        torch.testing.assert_close(whole_state(probed), whole_state(plain), atol=0, rtol=0)
        assert read_manifest(probed).adam_step == read_manifest(plain).adam_step
        assert read_manifest(probed).loss_scale == read_manifest(plain).loss_scale


def test_a_resume_keeps_the_choice_unless_the_limit_changes(config, tmp_path, capsys):
    config = replace(config, bf16=True, memory_limit=ROOMY, **SAVING)
    with choosing(Choice(70, 1)):
        expected = steadytune.train(config)
    same = stopped_at(config, 2, tmp_path / "same")
    assert steadytune.train(same) == expected
    assert saved_choice(same, 6) == Choice(70, 1) and "the checkpoint's choice" in capsys.readouterr().out
    other = stopped_at(config, 2, tmp_path / "other", memory_limit=ROOMY / 2)
    assert column(steadytune.train(other)) == pytest.approx(column(expected), abs=0.02)
    assert saved_choice(other, 6).tokens > 70


def test_a_choice_that_release_0_1_recorded_is_kept(config, capsys):
    flags = {"precision": "fp32", "memory_limit": ROOMY, "per_device_train_batch_size": 1, "fsdp": ""}
    flags |= {"gradient_checkpointing": False, "flash_attn": False, "share_prefixes": True, "fused_kernels": True}
    setting = {"device": "cpu", "layout": "one process", "parameters": 52256, "longest": 64, **flags}
    choice = {"tokens": 70, "recomputed": 1, "keep_weights": False, "keep_gradients": False}
    out = Path(config.output_dir)
    out.mkdir()
    record = {"setting": setting, "choice": choice, "sharded": False, "setbacks": 1}
    (out / ".auto_fit-rank0.json").write_text(json.dumps(record))
    (out / ".auto_fit-rank1.json").write_text('{"setting": {"dev')  # Cut short as it was written.
    steadytune.train(replace(config, memory_limit=ROOMY, max_steps=1, **SAVING))
    assert saved_choice(config, 1) == Choice(70, 1) and "An earlier start" in capsys.readouterr().out


def test_a_probe_that_fails_or_makes_no_sense_leaves_it_to_the_estimate(config, tmp_path, monkeypatch, capsys):
    config = replace(config, gradient_checkpointing=True, max_steps=2, **SAVING)
    expected, forward = oracle.train(config), Objective.forward

    def failing(self, pack, *others):
        # The probe's second micro-batch, when gradients have piled up. The export's check passes a function.
        if not callable(pack) and not pack.rows and len(pack.input_ids) > 20:
            raise ValueError("an odd input")
        return forward(self, pack, *others)

    faults = {"an odd input": (Objective, "forward", failing), "no more memory": (HostGauge, "peak", lambda _: 0)}
    for reason, fault in faults.items():
        run = replace(config, output_dir=tmp_path / reason, memory_limit=ROOMY)
        with monkeypatch.context() as patch:
            patch.setattr(*fault)
            assert_follows(steadytune.train(run), expected, run)
        out, err = capsys.readouterr()
        assert reason in err and f"expect one process; {saved_choice(run, 2)}." in out


def test_what_the_estimate_misses_is_refused_by_the_probes_before_step_1(config, monkeypatch):
    monkeypatch.setattr(HostGauge, "peak", lambda _: int(2 * ROOMY * 1e9))
    monkeypatch.setattr(Stepper, "train_step", lambda *_: pytest.fail("a step was taken"))
    with pytest.raises(UserError, match=r"will not fit 1,000.0 GB: each rank needs about 2,000.0 GB"):
        steadytune.train(replace(config, memory_limit=ROOMY))


def _train_with_100_mb_to_spare(warm_up, config):
    steadytune.train(warm_up)  # Loads the libraries.
    limit, take, peaks = psutil.Process().memory_info().rss + 100e6 + 50e6, Stepper.train_step, []  # And the margin.

    def watched(self, step, batch):
        result = take(self, step, batch)
        peaks.append(self.fitter.gauge.peak() / limit)
        return result

    Stepper.train_step = watched
    return steadytune.train(replace(config, memory_limit=limit / 1e9)), peaks


def test_a_row_that_needs_tiles_gets_them_and_stays_under_a_real_limit(config, tmp_path):
    """Its MLP alone saves 200 MB."""
    model = write_model(tmp_path / "wide", intermediate_size=8192, max_position_embeddings=2048)
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [index % 500 for index in range(2048)]}])
    warm_up = replace(config, output_dir=tmp_path / "warm-up", max_steps=1)
    config = replace(config, model_name_or_path=model, data_path=rows, model_max_length=2048, max_steps=1, **SAVING)
    [(history, peaks)] = on_ranks(1, _train_with_100_mb_to_spare, warm_up, config)
    assert saved_choice(config, 1) == Choice(2048, 2, tiled=True) and max(peaks) < 1
    assert_follows(history, oracle.train(config), config)


def test_a_step_that_passes_the_limit_makes_the_next_ones_smaller(config, monkeypatch, capsys):
    take = Stepper.train_step

    def swelling(self, step, batch):
        with monkeypatch.context() as patch:
            if step == 1:
                patch.setattr(HostGauge, "peak", lambda _: int(2 * ROOMY * 1e9))
            return take(self, step, batch)

    monkeypatch.setattr(Stepper, "train_step", swelling)
    config = replace(config, memory_limit=ROOMY, **SAVING)
    assert_follows(steadytune.train(config), oracle.train(config), config)
    assert saved_choice(config, 6) == saved_choice(config, 2)
    assert saved_choice(config, 2).tokens <= saved_choice(config, 1).tokens / 2
    assert "Step 2 took 2000.00 GB" in capsys.readouterr().err


def test_a_model_that_trains_unpacked_still_gets_one_example_at_a_time(config, tmp_path):
    config = family_run(config, tmp_path, *UNPACKED["alibi"], memory_limit=ROOMY, gradient_checkpointing=True, **SAVING)
    assert_follows(steadytune.train(config), oracle.train(config), config)
    assert saved_choice(config, 5).recomputed == 0


@pytest.mark.parametrize("keys_per_token", [1, 1.4, 3.7])
def test_a_stand_in_is_as_demanding_as_the_data_and_weighs_nothing(keys_per_token):
    pack = StepShape([], longest=200, keys_per_token=keys_per_token, highest_id=500, longest_example=200).dummy_pack(
        1000
    )
    assert len(pack.input_ids) == pytest.approx(1000, rel=0.02) and len(pack.sources) >= 990
    assert sum(pack.key_lengths) == pytest.approx(1000 * keys_per_token, rel=0.03)
    assert 199 <= max(pack.key_lengths) <= 200 and pack.input_ids.max() <= 500
    assert not pack.counts.any() and not np.any(pack.supervised)


def test_the_probes_find_what_a_block_saves(config, tmp_path):
    with choosing(Choice(96, 0)) as found:
        for inner in (100, 300):
            model = write_model(tmp_path / f"model-{inner}", intermediate_size=inner)
            flags = {"max_steps": 1, "memory_limit": ROOMY, "fused_kernels": False, "share_prefixes": False}
            steadytune.train(replace(config, model_name_or_path=model, output_dir=tmp_path / f"out-{inner}", **flags))
    # The stock MLP saves four fp32 tensors of its inner width: gate, its activation, up, and their product.
    assert found[1].block_token - found[0].block_token == pytest.approx(4 * 4 * 200)
    assert found[0].block < 100, "weights in fp32 are saved as views, which cost nothing"


def test_a_long_micro_batch_is_probed_at_a_part_of_its_length_and_the_error_is_scaled(config, monkeypatch):
    monkeypatch.setattr(fitter, "_MOST_PROBED", 100)
    step, corrected, seen = fitter.Prober._step, fitter.Prober._corrected, []

    def refine(prober):
        costs, choice = prober.plan.costs, Choice(1000, 1)

        def missing_a_megabyte(_, probed, packs, expected):
            seen.extend(len(pack.input_ids) for pack in packs)
            return costs.memory(probed) + 1e6, step(prober, probed, packs, expected)[1]

        monkeypatch.setattr(fitter.Prober, "_step", missing_a_megabyte)
        assert corrected(prober, costs, choice, 1e12).memory(choice) == pytest.approx(costs.memory(choice) + 1e7)
        return prober.plan, 1e12

    monkeypatch.setattr(fitter.Prober, "refine", refine)
    steadytune.train(replace(config, memory_limit=ROOMY, max_steps=1))
    assert 90 < max(seen) < 110
