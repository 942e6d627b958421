"""A run knows its base by every value, says what it fetches, and names a tensor that is damaged."""

import logging
import re
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import steadytune
from steadytune import UserError
from steadytune.checkpoint.run_state import RunState
from steadytune.cli import main
from steadytune.hashing import new_hash
from steadytune.model import prepare
from steadytune.model.architecture import read_architecture
from steadytune.model.loading import fetch, fingerprint
from steadytune.model.loading.fingerprint import PendingDigest, whole_digest
from steadytune.report.console import console, quiet_libraries
from steadytune.resume.given_adapter import resolve_adapter
from steadytune.standalone.resize import resize_embeddings
from tests.support.checkpoints import stopped_at
from tests.support.ranks import on_ranks
from tests.support.runs import column, spread, tiny_model, write_model

TENSOR = "model.layers.1.mlp.down_proj.weight"


def set_last_value(folder, value):
    path = Path(folder, "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors[TENSOR][-1, -1] = value
    path.unlink()
    save_file(tensors, path, {"format": "pt"})


def test_a_base_changed_in_one_value_is_neither_resumed_on_nor_merged_into(config, tmp_path, capsys):
    base = write_model(tmp_path / "base")
    config = replace(config, model_name_or_path=base, use_lora=True, max_steps=2, save_strategy="steps", save_steps=1)
    history = steadytune.train(config)
    moved = shutil.copytree(base, tmp_path / "moved")
    set_last_value(base, 3.0)
    with pytest.raises(UserError, match="has other weights than when the run began"):
        steadytune.train(stopped_at(config, 1, tmp_path / "changed"))
    export = ["checkpoint", "export", config.output_dir, str(tmp_path / "merged")]
    assert main(export) == 2
    assert "is not the model that the adapter was trained on" in capsys.readouterr().err

    assert column(steadytune.train(stopped_at(config, 1, tmp_path / "same", model_name_or_path=moved))) == column(
        history
    )
    assert main([*export, "--base", str(moved)]) == 0


def test_the_hash_sees_any_tensor_and_neither_the_dtype_nor_new_tokens():
    model = tiny_model().bfloat16()
    digest = whole_digest(model, "base", 607)
    for parameter in model.parameters():
        values = parameter.data.view(-1)
        values[-1] = -values[-1]
        assert whole_digest(model, "base", 607) != digest
        values[-1] = -values[-1]
    resize_embeddings(model.float(), 620)
    assert whole_digest(model, "base", 607) == digest


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_hash_is_the_one_that_checkpoints_store(monkeypatch, dtype):
    monkeypatch.setattr(fingerprint, "_PIECE", 1000)
    model = tiny_model().to(dtype)
    tensors = [tensor.float().numpy().tobytes() for _, tensor in sorted(model.state_dict().items())]
    stored = new_hash(b"".join(new_hash(each).digest() for each in tensors)).hexdigest()
    assert whole_digest(model, "base", 607) == {"xxh3": stored, "rows": 607}


def hold_the_hash(monkeypatch):
    """Keeps the threads from every tensor but the tables of tokens, until the event that it returns is set."""
    released, hash_tensor = threading.Event(), PendingDigest._hash

    def held(pending, name, tensor):
        assert name in ("lm_head.weight", "model.embed_tokens.weight") or released.wait(60)
        return hash_tensor(pending, name, tensor)

    monkeypatch.setattr(PendingDigest, "_hash", held)
    return released


def test_a_hash_under_way_is_of_the_weights_as_they_were(monkeypatch):
    model = tiny_model()
    digest, released = whole_digest(model, "base", 607), hold_the_hash(monkeypatch)
    pending = PendingDigest(model, "base", 607)
    model.lm_head.weight.data[3] = 0
    resize_embeddings(model.bfloat16(), 620)
    released.set()
    assert pending.result() == digest


def test_the_model_is_checked_while_it_is_hashed_and_trains_only_afterwards(config, monkeypatch):
    digest = whole_digest(tiny_model(), "base", 607)
    released, transform = hold_the_hash(monkeypatch), prepare.transform
    monkeypatch.setattr(prepare, "transform", lambda *given: (transform(*given), released.set())[0])
    steadytune.train(replace(config, max_steps=2))
    assert RunState.read(Path(config.output_dir)).identity.model.digest == digest


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_is_blamed_on_its_tensor(config, tmp_path, value):
    base = write_model(tmp_path / "base")
    set_last_value(base, value)
    with pytest.raises(UserError, match=re.escape(f"{TENSOR} holds NaN or infinity")):
        steadytune.train(replace(config, model_name_or_path=base))
    assert not Path(config.output_dir, "run_config.yaml").exists()


def _hashes_and_errors(config, other_bases):
    """How often this rank hashed the base on one node, and the errors on two nodes whose bases differ."""
    dist.init_process_group("gloo")
    calls = []
    prepare.PendingDigest = lambda *arguments: calls.append(1) or PendingDigest(*arguments)
    steadytune.train(config)
    on_one_node = len(calls)
    prepare.socket.gethostname = lambda: f"node{dist.get_rank()}"
    messages = []
    for other in other_bases:
        base = other if dist.get_rank() else config.model_name_or_path
        with pytest.raises(UserError) as error:
            steadytune.train(replace(config, model_name_or_path=base, output_dir=f"{config.output_dir}-2"))
        messages.append(str(error.value))
    return on_one_node, messages


def test_one_rank_a_node_hashes_and_nodes_must_agree(config, tmp_path):
    bases = [write_model(tmp_path / "one value"), write_model(tmp_path / "all", seed=1), write_model(tmp_path / "nan")]
    set_last_value(bases[0], 3.0)
    set_last_value(bases[2], torch.nan)
    (first, messages), (second, _) = on_ranks(2, _hashes_and_errors, spread(replace(config, max_steps=1), 2), bases)
    assert (first, second) == (1, 0)
    assert all("Rank 1 finds other weights" in message for message in messages[:2])
    assert "are damaged" in messages[2]


def test_a_slow_read_shows_its_progress_through_every_shard(tmp_path, monkeypatch, caplog):
    tiny_model().save_pretrained(tmp_path / "sharded", max_shard_size="100KB")
    shards = list((tmp_path / "sharded").glob("*.safetensors"))
    monkeypatch.setattr(fetch, "_MIN_BYTES_TO_LOG", 0)
    monkeypatch.setattr(fetch, "_SECONDS_BETWEEN_LINES", 0)
    caplog.set_level(logging.INFO)
    fetch.fetch_weights(str(tmp_path / "sharded"))
    assert len(shards) > 1 and len(caplog.records) == 1 + len(shards)
    assert caplog.records[-1].args == (sum(shard.stat().st_size for shard in shards) / 1e9,) * 2


@pytest.mark.full
@pytest.mark.parametrize("terminal", [False, True])
def test_a_download_is_announced_and_a_terminal_shows_its_progress(tmp_path, monkeypatch, capsys, terminal):
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    with quiet_libraries(), console(is_rank_zero=True):
        fetch.fetch_weights("EleutherAI/pythia-70m", str(tmp_path))
    printed = capsys.readouterr()
    assert ("100%" in printed.err) == terminal
    assert "Downloading the weights of EleutherAI/pythia-70m" in printed.out
    (path,) = fetch.find_weights("EleutherAI/pythia-70m", str(tmp_path), None, download=False)
    assert path.name == "model.safetensors"


def test_a_revision_is_used_for_the_run_its_adapter_and_its_merge(config, tmp_path, monkeypatch):
    repository = tmp_path / "cache" / "models--example--tiny"
    (repository / "refs").mkdir(parents=True)
    for seed, branch in enumerate(("main", "second")):
        commit = f"{seed:040d}"
        (repository / "refs" / branch).write_text(commit)
        folder = write_model(repository / "snapshots" / commit, seed=seed, intermediate_size=37 + seed)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    config = replace(config, use_lora=True, max_steps=2, save_strategy="steps", save_steps=2)
    expected = steadytune.train(replace(config, model_name_or_path=folder, output_dir=tmp_path / "local"))
    flags = {"model_name_or_path": "example/tiny", "cache_dir": tmp_path / "cache", "model_revision": "second"}
    assert column(steadytune.train(replace(config, **flags))) == column(expected)
    assert f'"revision": "{commit}"' in (tmp_path / "out" / "adapter_config.json").read_text()
    assert main(["checkpoint", "export", config.output_dir, str(tmp_path / "merged")]) == 0
    named = read_architecture(replace(config, config_name="example/tiny", **flags))
    assert named.config.intermediate_size == 38
    onward = replace(config, model_name_or_path=tmp_path / "out", output_dir=tmp_path / "onward")
    assert resolve_adapter(onward).model_revision == commit
    assert resolve_adapter(replace(onward, model_revision="main")).model_revision == "main"
