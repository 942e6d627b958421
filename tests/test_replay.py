"""Micro-batches replayed as CUDA graphs. Without a GPU a stand-in records them, which tests all but CUDA's own part."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pytest
import torch

import steadytune
from steadytune.engines import replay
from steadytune.model import attention, check

from . import oracle
from .support import assert_follows, column
from .test_lora import stock_lora


class StandIn:
    """Like a CUDA graph, it computes nothing as it records, and then reads and writes the tensors that it saw."""

    recording = None

    def record(self, backward, pack, parameters):
        self.backward, self.pack, self.loss = backward, pack, torch.zeros(())
        self.gradients = [(parameter, parameter.grad) for parameter in parameters]
        return self.loss

    def replay(self):
        assert all(parameter.grad is gradient is not None for parameter, gradient in self.gradients)
        self.loss.copy_(self.backward(self.pack, 1.0))

    def pool(self):
        return None


@contextmanager
def recording(graph, *_, **__):
    StandIn.recording = graph
    try:
        yield
    finally:
        StandIn.recording = None


def by_offsets(query, key, value, pack, options):
    """Reads the lengths from the tensors, as the GPU's kernels do."""
    lengths = {"query_lengths": pack.query_offsets.diff().tolist(), "key_lengths": pack.key_offsets.diff().tolist()}
    return attention.reference(query, key, value, replace(pack, **lengths), options)


@pytest.fixture
def config(config, monkeypatch, always_replay):
    start = replay.Replay.__init__

    def started(self, backward, parameters, device):
        def deferred(pack, factor):
            graph = StandIn.recording
            return graph.record(backward, pack, parameters) if graph else backward(pack, factor)

        start(self, deferred, parameters, device)

    if not torch.cuda.is_available():
        monkeypatch.setattr(replay.Replay, "__init__", started)
        monkeypatch.setattr(replay, "_no_waiting", nullcontext)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", StandIn)
        monkeypatch.setattr(torch.cuda, "graph", recording)
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
        monkeypatch.setattr(check, "_choose_kernel", lambda *_: by_offsets)
        monkeypatch.setattr(check, "has_fixed_work", lambda *_: True)
    return replace(config, use_cpu=False, cuda_graphs=True)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"fp16": True, "bf16": False},
        {"flash_attn": True, "per_device_train_batch_size": 6, "gradient_accumulation_steps": 1},
        {"gradient_checkpointing": True, "share_prefixes": False, "eval_fraction": 0.2, "eval_steps": 2},
        {"use_lora": True, "gradient_checkpointing": True},
    ],
    ids=lambda changes: "-".join(changes),
)
def test_replayed_runs_match_the_oracle(config, monkeypatch, capsys, changes):
    replays, play = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(1) or play(graph))
    run = replace(config, **{"bf16": True} | changes)
    history = steadytune.train(run)
    assert "replay as CUDA graphs" in capsys.readouterr().out and len(replays) > len(column(history))
    assert_follows(history, oracle.train(run, stock_lora(run) if run.use_lora else None), run)


@pytest.mark.parametrize("changes", [{"use_lora": True, "lora_dropout": 0.1}, {"fsdp": "full_shard"}], ids=str)
def test_where_graphs_cannot_serve_the_flag_says_so(config, capsys, changes):
    steadytune.train(replace(config, bf16=True, max_steps=1, **changes))
    printed = capsys.readouterr().out
    assert printed.count("--cuda_graphs has no effect") == 1 and "replay as" not in printed


def test_a_replay_that_disagrees_is_not_used(config, monkeypatch, capsys):
    pad = replay.Room.pad
    monkeypatch.setattr(replay.Room, "pad", lambda *given: replace(pad(*given), counts=pad(*given).counts / 2))
    history = steadytune.train(replace(config, bf16=True))
    assert "Not using CUDA graphs: the check found" in capsys.readouterr().out
    assert_follows(history, oracle.train(config), replace(config, bf16=True))


def test_a_recording_that_runs_out_of_memory_loses_nothing(config, monkeypatch, capsys):
    recordings, record = [], torch.cuda.graph

    @contextmanager
    def short_of_memory(*given, **options):
        recordings.append(1)
        with record(*given, **options):
            yield
            if len(recordings) == 8:
                raise torch.OutOfMemoryError

    monkeypatch.setattr(replay.Room, "holds", lambda *_: False)  # So that each pack is recorded.
    monkeypatch.setattr(torch.cuda, "graph", short_of_memory)
    history = steadytune.train(replace(config, bf16=True))
    assert "off from here on" in capsys.readouterr().out
    assert_follows(history, oracle.train(config), replace(config, bf16=True))
