"""Damage, full disks, signals, rivals and failing ranks."""

import errno
import json
import os
import resource
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

import steadytune
from steadytune import RunError, UserError
from steadytune.checkpoint import lock, store
from steadytune.cli import main, train_command
from steadytune.distributed.world import World
from steadytune.export import weights as export
from steadytune.training.step import Stepper
from tests.kill_and_resume import kill_and_resume, passed
from tests.support import oracle
from tests.support.ranks import leave, on_ranks
from tests.support.runs import ENGINES, arguments, column, saved_history, small_run, spread, train_each

STATE = "state-00000-of-00001.safetensors"


@pytest.fixture(scope="module")
def unbroken(llama, chats, tmp_path_factory):
    config = small_run(llama, chats, tmp_path_factory.mktemp("unbroken"), save_strategy="steps", save_steps=2)
    steadytune.train(config)
    return config


@pytest.fixture
def killed(unbroken, tmp_path):
    """As if killed after checkpoints 2 and 4."""
    for name in ("checkpoint-2", "checkpoint-4"):
        shutil.copytree(Path(unbroken.output_dir, name), tmp_path / name)
    return replace(unbroken, output_dir=tmp_path)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def listing(folder):
    return sorted(path.name for path in Path(folder).iterdir() if "checkpoint" in path.name)


@pytest.mark.parametrize("name", [STATE, "manifest.json", "trainer_state.json"])
@pytest.mark.parametrize("harm", [truncate, Path.unlink, flip])
def test_a_damaged_checkpoint_is_named_kept_and_skipped(unbroken, killed, tmp_path, capsys, harm, name):
    harm(tmp_path / "checkpoint-4" / name)
    assert main(["checkpoint", "verify", str(tmp_path)]) == 2
    assert f"checkpoint-4 is damaged: {name}" in capsys.readouterr().err
    assert steadytune.train(killed) == saved_history(unbroken.output_dir)
    assert f"checkpoint-4 is damaged: {name}" in capsys.readouterr().err
    assert listing(tmp_path) == ["checkpoint-2", "checkpoint-4", "checkpoint-4.damaged", "checkpoint-6"]


def test_with_no_good_checkpoint_the_run_never_starts_over(killed, tmp_path):
    for step in (2, 4):
        flip(tmp_path / f"checkpoint-{step}" / STATE)
    for _ in range(2):
        with pytest.raises(UserError, match=r"(?s)Every checkpoint.*checkpoint-4.*checkpoint-2"):
            steadytune.train(killed)
    with pytest.raises(UserError, match="checkpoint-2 is damaged"):
        steadytune.train(replace(killed, resume_from_checkpoint=tmp_path / "checkpoint-2"))
    assert listing(tmp_path) == ["checkpoint-2", "checkpoint-4"]


def test_a_newer_format_is_refused_and_left_alone(killed, tmp_path):
    path = tmp_path / "checkpoint-4" / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    with pytest.raises(UserError, match=r"format 2.*Upgrade"):
        steadytune.train(killed)
    assert listing(tmp_path) == ["checkpoint-2", "checkpoint-4"]


def test_the_limit_removes_only_our_checkpoints_and_only_after_the_commit(killed, tmp_path, monkeypatch):
    (tmp_path / "checkpoint-1").mkdir()
    (tmp_path / "checkpoint-1" / "notes.txt").write_text("mine")
    shutil.copytree(tmp_path / "checkpoint-2", tmp_path / "checkpoint-2-best")
    before, config = listing(tmp_path), replace(killed, save_total_limit=1)

    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        patch.setattr(store, "commit", no_room)
        steadytune.train(config)
    assert listing(tmp_path) == before
    steadytune.train(config)
    assert listing(tmp_path) == ["checkpoint-1", "checkpoint-2-best", "checkpoint-6"]


def _with_fault(config, fault, rank):
    """The exit status, with `fault` striking one rank during the third update."""
    update = Stepper.train_step

    def faulty(self, step, *others):
        if step == 2 and self.world.rank == rank:
            fault()
        return update(self, step, *others)

    Stepper.train_step = faulty
    with open(f"{config.output_dir}-{os.environ['RANK']}.log", "w") as log:
        os.dup2(log.fileno(), 2)
        return train_command(arguments(config))


def errors(config, rank):
    return Path(f"{config.output_dir}-{rank}.log").read_text()


def _fill_disk(out):
    while not Path(out, "checkpoint-2").exists():  # It is being saved in the background.
        time.sleep(0.01)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))  # The system now refuses writes, part-way through.


def test_a_full_disk_on_one_rank_ends_all_and_keeps_earlier_checkpoints(config, unbroken):
    config = spread(replace(config, save_strategy="steps", save_steps=2, **ENGINES["zero3"]), 2)
    assert on_ranks(2, _with_fault, config, partial(_fill_disk, config.output_dir), 1) == [1, 1]
    assert "Cannot write" in errors(config, 0) and "Traceback" not in errors(config, 0) + errors(config, 1)
    assert listing(config.output_dir) == ["checkpoint-2"]
    history = steadytune.train(replace(config, deepspeed=None))
    assert column(history) == pytest.approx(column(saved_history(unbroken.output_dir)), abs=1e-4)


class Signal(int):
    def __call__(self):
        os.kill(os.getpid(), self)


@pytest.mark.parametrize(
    ("name", "status", "engine"), [("SIGTERM", 143, "zero3"), ("SIGUSR1", 138, "fsdp"), ("SIGINT", 130, "torch")]
)
def test_a_signal_to_one_rank_saves_and_stops_all(config, name, status, engine):
    config = replace(config, eval_data_path=config.data_path)
    stopped = spread(replace(config, **ENGINES[engine]), 2)
    assert on_ranks(2, _with_fault, stopped, Signal(getattr(signal, name)), 1) == [status, status]
    assert f"Stopped by {name} after step 3" in errors(config, 0) and not errors(config, 1)
    assert listing(config.output_dir) == ["checkpoint-3"]
    history = steadytune.train(config)
    assert column(history) == pytest.approx(oracle.train(config).losses, abs=1e-4)
    assert [entry["step"] for entry in history if "eval_loss" in entry] == [3, 6]


def test_a_rank_that_dies_ends_the_others_with_a_message(config):
    config = spread(replace(config, **ENGINES["fsdp"]), 2)
    assert on_ranks(2, _with_fault, config, leave, 1) == [1, None]
    assert "Another rank has failed" in errors(config, 0) and "Traceback" not in errors(config, 0)


def _in_own_folder(config, folder):
    own = Path(folder, os.environ["RANK"])
    own.mkdir()
    os.chdir(own)
    lock._VISIBLE_WITHIN = 0.3
    with pytest.raises(UserError) as caught:
        steadytune.train(config)
    return str(caught.value)


def test_ranks_that_do_not_share_the_folder_are_told(config, tmp_path):
    for message in on_ranks(2, _in_own_folder, replace(config, output_dir="out"), tmp_path):
        assert message.startswith("Rank 1 cannot see the folder out")


def test_two_runs_cannot_write_one_folder(config):
    with lock.claim(Path(config.output_dir), World()), pytest.raises(AssertionError, match="Another run is writing"):
        train_each(1, [config])
    assert len(train_each(1, [config])[0]) == 6


def test_a_second_run_is_kept_out_where_the_file_system_has_no_locks(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(lock.fcntl, "lockf", unsupported)
    monkeypatch.setattr(lock, "_VISIBLE_WITHIN", 0.4)
    for _ in range(2):  # What the first run leaves behind does not keep a later one out.
        with lock.claim(tmp_path, World()), pytest.raises(UserError, match="Another run is writing"):
            lock.claim(tmp_path, World()).__enter__()
    with lock.claim(tmp_path, World()):
        shutil.copytree(tmp_path / ".lock.rw", tmp_path / "killed" / ".lock.rw")  # Held, with no live holder.
    with lock.claim(tmp_path / "killed", World()):
        pass
    assert not list(tmp_path.rglob(".lock.rw"))


def test_without_file_locks_a_run_that_waited_for_another_ends_cleanly(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    def hold(seconds):
        with lock.claim(tmp_path, World()):
            held.set()
            time.sleep(seconds)

    monkeypatch.setattr(lock.fcntl, "lockf", unsupported)
    held = threading.Event()
    with ThreadPoolExecutor(1) as other_run:
        first = other_run.submit(hold, 1)
        assert held.wait(60)
        hold(1)
        first.result()
    assert not list(tmp_path.rglob(".lock.rw"))


def _not_finite(configs, token):
    def poison(module, inputs, output):
        if isinstance(module, torch.nn.Embedding) and module.training:
            return output.masked_fill((inputs[0] == token)[..., None], torch.nan)

    torch.nn.modules.module.register_module_forward_hook(poison)
    torch.distributed.init_process_group("gloo")
    messages = []
    for config in configs:
        with pytest.raises(RunError) as caught:
            steadytune.train(config)
        messages.append(str(caught.value))
    return messages


def test_a_loss_that_is_not_finite_stops_before_the_update_and_names_the_rows(config, tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text("".join(json.dumps({"text": "~ a" if row == 4 else "a b"}) + "\n" for row in range(6)))
    config = replace(
        config,
        data_path=data,
        gradient_accumulation_steps=1,
        save_strategy="steps",
        save_steps=1,
    )
    poisoned = oracle.examples_of(config).train[4]
    configs = [replace(config, output_dir=tmp_path / name, **ENGINES[name]) for name in ("torch", "fsdp", "zero3")]
    for messages in on_ranks(2, _not_finite, configs, int(poisoned.input_ids[0])):
        for run, message in zip(configs, messages, strict=True):
            step = len(listing(run.output_dir)) + 1
            assert message.startswith(f"The loss is not finite at step {step}, in rows {poisoned.row} (")


def test_train_runs_outside_the_main_thread(config):
    results = []
    thread = threading.Thread(target=lambda: results.append(steadytune.train(config)))
    thread.start()
    thread.join()
    assert len(results[0]) == 6


def test_checkpoint_commands(unbroken, tmp_path, capsys, monkeypatch):
    moved = shutil.copytree(Path(unbroken.output_dir, "checkpoint-6"), tmp_path / "moved")
    assert main(["checkpoint", "inspect", str(moved)]) == main(["checkpoint", "verify", unbroken.output_dir]) == 0
    out = capsys.readouterr().out
    assert "6 of 6" in out and "one process in fp32" in out and "checkpoint-6 is whole" in out

    monkeypatch.setattr(export, "_SHARD_BYTES", 80_000)
    assert main(["checkpoint", "export", str(moved)]) == 0
    assert len(list((tmp_path / "export-6").glob("model-*.safetensors"))) > 1
    loaded = [
        oracle.AutoModelForCausalLM.from_pretrained(each) for each in (tmp_path / "export-6", unbroken.output_dir)
    ]
    torch.testing.assert_close(*(model.state_dict() for model in loaded), atol=0, rtol=0)
    assert main(["checkpoint", "export", str(moved)]) == main(["checkpoint", "inspect", str(tmp_path / "none")]) == 2


@pytest.mark.parametrize("kills", [6, pytest.param(200, marks=pytest.mark.full)])
def test_a_run_killed_at_random_moments_keeps_its_curve(tmp_path, kills):
    report = kill_and_resume(tmp_path, kills, seed=0)
    assert passed(report) and report["kills"] == kills, (report, (tmp_path / "log.txt").read_text()[-3000:])
