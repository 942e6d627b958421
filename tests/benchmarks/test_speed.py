"""The GPU's table, rehearsed at a tiny scale."""

import json
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks import common, gpu_table, speed
from benchmarks.shapes import shape_config


@pytest.mark.full
def test_trainers_agree_and_a_failure_stops_nothing(tokenizer, tmp_path, monkeypatch, capsys):
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    results, profile = tmp_path / "results.jsonl", tmp_path / "profile.txt"
    # There are no --tool_chats, so that workload fails.
    monkeypatch.setitem(gpu_table.WORKLOADS, "8b-tools", gpu_table.Workload("Tools", "llama-3.1-8b", 4, rows="tools"))
    words = ["--tiny", "--workloads", "8b-tools", "8b-8", "--trainers", "steadytune", "trl"]
    words += ["--model", tmp_path / "tokenizer", "--results", results, "--profile", profile]
    monkeypatch.setattr(sys, "argv", ["speed", *map(str, words)])
    speed.main()

    failed, ours, trl = map(json.loads, results.read_text().splitlines())
    assert "--tool_chats" in failed["error"]
    assert not ours["error"] and not trl["error"]
    assert ours["losses"] == pytest.approx(trl["losses"], abs=2e-3)
    assert any(note.startswith("Path packed") for note in ours["notes"])
    assert "function calls" in profile.read_text()
    assert f"| {ours['median']:,.0f} | {trl['median']:,.0f} |" in capsys.readouterr().out


@pytest.mark.parametrize("shape", ["llama-3.2-1b", "gpt-oss-20b", "gemma4-e4b"])
def test_random_shards_hold_the_whole_model(shape, tmp_path, monkeypatch):
    monkeypatch.setattr(common, "_SHARD_BYTES", 50_000)
    common.write_random_weights(tmp_path, shape_config(shape, None, 256, tiny=True))
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert not any(report.values())
    assert model(torch.arange(8)[None]).logits.std() > 0


def test_a_peer_gets_the_largest_micro_batch_that_fits():
    steps = [[{"input_ids": [0] * length} for length in (10, 40, 20, 30)]]

    def setting(name, most_tokens):
        chosen = gpu_table.peer_setting("trl", gpu_table.WORKLOADS[name], steps, most_tokens)
        return chosen.micro_batch, chosen.recompute

    assert [setting("8b-8", most) for most in (100, 60, 40, 39)] == [(4, False), (2, False), (1, False), (1, True)]
    assert setting("gemma4", 100) == (2, False)  # Padding counts.
