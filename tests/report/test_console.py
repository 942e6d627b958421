"""Output never ends a run, and users' text stays text."""

import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import steadytune
from steadytune.cli import train_command
from steadytune.optimizers import adamw
from steadytune.report import plot
from tests.support.commands import environment
from tests.support.runs import ROOT, arguments


def test_a_signal_that_also_ends_the_reader_of_the_pipe_still_saves(config):
    """As Ctrl-C does under `2>&1 | tee log`."""
    command = [sys.executable, str(ROOT / "train.py"), *arguments(replace(config, max_steps=10**6))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment()) as process:
        assert any(line.startswith(b"step 2/") for line in process.stdout)
        process.stdout.close()
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 143 and len(list(Path(config.output_dir).glob("checkpoint-*"))) == 1


@pytest.mark.parametrize("state", ["full", "closed", "absent"])
def test_a_stream_that_fails_costs_one_warning(config, capsys, state):
    with open("/dev/full", "w") as stream, pytest.MonkeyPatch.context() as patch:
        if state == "closed":
            stream.close()
        patch.setattr(sys, "stdout", None if state == "absent" else stream)
        assert train_command(arguments(config)) == 0
    assert capsys.readouterr().err.count("Cannot write to standard output") == 1
    assert Path(config.output_dir, "model.safetensors").exists()


def test_a_plot_that_fails_costs_a_warning(config, monkeypatch, capsys):
    def broken(*_, **__):
        raise RuntimeError("no fonts")

    monkeypatch.setattr(plot, "write_plot", broken)
    assert len(steadytune.train(config)) == 6
    assert "plot of the losses was not written: no fonts" in capsys.readouterr().err


def test_escape_sequences_in_samples_and_errors_are_spelled_out(config, capsys):
    sequence = "\x1b]0;title\x07\x9b2J"
    steadytune.train(replace(config, max_steps=1, sample_prompts=sequence, sample_max_new_tokens=1))
    assert train_command(arguments(replace(config, data_path=sequence))) == 2
    for printed in capsys.readouterr():
        assert r"\x1b]0;title\x07\x9b2J" in printed and not set(printed) & set("\x1b\x07\x9b")


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytearray(2**60)])
def test_running_out_of_host_memory_is_a_message(config, monkeypatch, capsys, allocate):
    monkeypatch.setattr(adamw.AdamW, "__init__", lambda *_: allocate())
    assert train_command(arguments(config)) == 1
    assert "Error: Out of host memory." in capsys.readouterr().err
