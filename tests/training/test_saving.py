"""Saves in the background, and states that must not be saved."""

import errno
import json
import os
import shutil
import signal
import threading
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import steadytune
from steadytune import RunError, Stopped
from steadytune.checkpoint import files, store
from steadytune.checkpoint.format import read_manifest
from steadytune.cli import main
from steadytune.distributed import host_memory
from steadytune.engines.torch_engine import LossScale
from steadytune.training import saving
from steadytune.training.step import Stepper
from tests.support import oracle
from tests.support.checkpoints import SAVING, whole_state
from tests.support.ranks import on_ranks
from tests.support.runs import ENGINES, ROOT, column, small_run, spread, train_each


def listing(config):
    return sorted(path.name for path in Path(config.output_dir).iterdir() if "checkpoint" in path.name)


def after_step(monkeypatch, actions):
    """`actions` maps a count of finished updates to a function of the engine."""
    take = Stepper.train_step

    def watched(self, step, *others):
        result = take(self, step, *others)
        if step + 1 in actions:
            actions[step + 1](self.engine)
        return result

    monkeypatch.setattr(Stepper, "train_step", watched)


@pytest.fixture
def gate(monkeypatch):
    """No state file is written until this is set."""
    opened, write_state = threading.Event(), store.write_state

    def held_back(*arguments):
        assert opened.wait(60), "training did not go on beside the save"
        return write_state(*arguments)

    monkeypatch.setattr(store, "write_state", held_back)
    return opened


def test_training_goes_on_beside_a_save_that_holds_the_state_of_its_own_step(config, tmp_path, monkeypatch, gate):
    config = replace(config, save_strategy="steps", save_steps=3)
    after_step(monkeypatch, {5: lambda _: gate.set()})
    steadytune.train(config)
    steadytune.train(replace(config, output_dir=tmp_path / "waiting", background_save=False))
    states = [whole_state(Path(out, "checkpoint-3")) for out in (config.output_dir, tmp_path / "waiting")]
    torch.testing.assert_close(*states, atol=0, rtol=0)
    saved = json.loads(Path(config.output_dir, "checkpoint-3", "trainer_state.json").read_text())
    assert column(saved["log_history"], "step") == [1, 2, 3]


def test_a_signal_waits_for_the_save_under_way_and_then_saves(config, monkeypatch, gate):
    def interrupt(_):
        os.kill(os.getpid(), signal.SIGTERM)
        threading.Timer(0.2, gate.set).start()

    config = replace(config, save_strategy="steps", save_steps=3)
    after_step(monkeypatch, {4: interrupt})
    with pytest.raises(Stopped, match="after step 4"):
        steadytune.train(config)
    assert listing(config) == ["checkpoint-3", "checkpoint-4"]


class Listing(steadytune.Callback):
    """The steps that the output folder holds after each save."""

    def __init__(self):
        self.seen = []

    def on_save(self, step, folder):
        self.seen.append(sorted(int(path.name.split("-")[1]) for path in folder.parent.glob("checkpoint-*")))


def test_only_the_newest_timed_checkpoint_is_kept_and_it_displaces_none_that_was_asked_for(config, monkeypatch):
    config = replace(config, save_strategy="steps", save_steps=2, save_total_limit=1, save_minutes=1e-9)
    config, saves = replace(config, background_save=False), Listing()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        after_step(patch, {4: lambda _: 1 / 0})
        steadytune.train(config, callbacks=[saves])
    history = steadytune.train(replace(config, save_steps=6, save_total_limit=2), callbacks=[saves])
    assert saves.seen == [[1], [2], [2, 3], [2, 4], [2, 5], [2, 6]]
    assert column(history) == pytest.approx(oracle.train(config).losses, abs=1e-4)


@pytest.mark.parametrize("flags", [{"save_minutes": 0}, {"save_minutes": 30}])
def test_no_timed_checkpoint_is_saved_when_turned_off_or_not_yet_due(config, capsys, flags):
    steadytune.train(replace(config, max_steps=2, **{"save_strategy": "steps", "save_minutes": 1e-9} | flags))
    assert "checkpoint-1" not in capsys.readouterr().out


def _with_one_fast_clock(config):
    """Rank 1 alone sees an hour pass during the third update."""
    hours, saves = [], Listing()
    saving.time = SimpleNamespace(monotonic=lambda: time.monotonic() + 3600 * len(hours))
    if os.environ["RANK"] == "1":
        after_step(pytest.MonkeyPatch(), {3: hours.append})
    steadytune.train(config, callbacks=[saves])
    return saves.seen


def test_ranks_agree_on_a_timed_save(config):
    config = spread(replace(config, save_strategy="steps", **ENGINES["fsdp"]), 2)
    assert on_ranks(2, _with_one_fast_clock, config)[0] == [[3], [6]]


def test_a_failed_background_save_ends_the_run(config, monkeypatch):
    def no_room(*_):
        assert threading.current_thread() is not threading.main_thread()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(store, "write_state", no_room)
    with pytest.raises(RunError, match=r"Cannot write .*checkpoint-2: No space left on device. Earlier checkpoints"):
        steadytune.train(replace(config, save_strategy="steps", save_steps=2))
    assert not listing(config) and not Path(config.output_dir, "model.safetensors").exists()


@pytest.mark.parametrize(("flags", "free", "notices"), [({}, 1000, 1), ({"background_save": False}, 10**12, 0)])
def test_saves_in_the_foreground(config, monkeypatch, capsys, flags, free, notices):
    monkeypatch.setattr(host_memory, "available_bytes", lambda: free)
    steadytune.train(replace(config, **SAVING, **flags))
    printed = capsys.readouterr().out
    assert printed.count("Training waits while checkpoints are saved") == notices
    assert printed.count("Saved ") == 6 and "of which training waited" not in printed


@pytest.mark.full
def test_each_engine_saves_the_same_in_the_background_as_in_the_foreground(config, tmp_path):
    runs = [
        spread(replace(config, output_dir=tmp_path / f"{name}-{behind}", background_save=behind, **flags, **SAVING), 2)
        for name, flags in ENGINES.items()
        for behind in (True, False)
    ]
    train_each(2, runs)
    for behind, waiting in zip(runs[::2], runs[1::2], strict=True):
        states = [whole_state(Path(run.output_dir, "checkpoint-3")) for run in (behind, waiting)]
        torch.testing.assert_close(*states, atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["weight", "exp_avg_sq"])
def test_a_state_that_is_not_finite_never_replaces_a_good_checkpoint(config, monkeypatch, kind):
    after_step(monkeypatch, {3: lambda engine: next(engine.slices(kind)).tensors[0][-1:].fill_(torch.inf)})
    with pytest.raises(RunError, match="not finite"):
        steadytune.train(replace(config, save_total_limit=1, **SAVING))
    assert listing(config) == ["checkpoint-2"]


def test_a_released_checkpoint_that_is_not_finite_counts_as_damaged(tmp_path, capsys):
    fixture = ROOT / "tests" / "fixtures" / "format-1"
    shutil.copytree(fixture / "checkpoint-2", tmp_path / "checkpoint-2")
    folder = shutil.copytree(fixture / "finished" / "checkpoint-3", tmp_path / "checkpoint-3")
    path = folder / "state-00000-of-00001.safetensors"
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["weight/model.norm.weight"][0] = torch.nan
    save_file(tensors, path, metadata)
    manifest = read_manifest(folder)
    replace(manifest, files=manifest.files | {path.name: files.describe(path)}).write(folder)
    assert main(["checkpoint", "verify", str(folder)]) == 2
    assert "weight/model.norm.weight has values that are not finite" in capsys.readouterr().err
    steadytune.train(small_run(fixture / "model", fixture / "chats.jsonl", tmp_path))
    assert "checkpoint-2 at step 2" in capsys.readouterr().out


def test_skipped_fp16_updates_are_counted_and_a_run_of_nothing_else_fails(config, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(LossScale.__init__, "__defaults__", (2.0**22, 0))
    history = steadytune.train(replace(config, fp16=True, max_steps=9))
    skipped = column(history, "grad_norm").count(None)
    assert 2 <= skipped < 9 and f"{skipped} of 9 updates" in capsys.readouterr().out
    with pytest.raises(RunError, match="overflowed in all 2 steps"):
        steadytune.train(replace(config, fp16=True, max_steps=2, output_dir=tmp_path / "short"))
    assert not (tmp_path / "short" / "model.safetensors").exists()
