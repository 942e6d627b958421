"""A full checkpoint needs no base, and a name on the Hub stays at the commit that the run began from."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import steadytune
from steadytune import UserError
from steadytune.checkpoint.files import holds_whole_model, weight_files
from tests.support.checkpoints import SAVING, stopped_at
from tests.support.families import write_family
from tests.support.runs import ENGINES, column, spread, train_each, write_chats, write_model

HARMS = {
    "gone": shutil.rmtree,
    "no weights": lambda base: (base / "model.safetensors").unlink(),
    "other weights": lambda base: write_model(base, seed=1),
    "another model": lambda base: write_model(base, num_hidden_layers=1),
}


def assert_same_export(folder, expected):
    for path in Path(expected).glob("*config.json"):
        assert json.loads(Path(folder, path.name).read_text()) == json.loads(path.read_text())
    weights = [load_file(Path(each, "model.safetensors")) for each in (folder, expected)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.mark.parametrize(
    "harm",
    ["gone", "other weights", *(pytest.param(h, marks=pytest.mark.full) for h in ("no weights", "another model"))],
)
def test_a_full_checkpoint_resumes_twice_and_exports_without_its_base(config, tmp_path, capsys, harm):
    """The template brings new tokens and another EOS, the plain text ends in the old EOS, and RoPE is stretched."""
    base, data = write_model(tmp_path / "base"), write_chats(tmp_path / "rows.jsonl", 5)
    data.write_text(data.read_text() + '{"text": "I am small"}\n')
    flags = {"template": "chatml", "model_max_length": 300, "max_steps": 3, **SAVING}
    config = replace(config, model_name_or_path=base, data_path=data, **flags)
    history = steadytune.train(config)
    HARMS[harm](base)
    first = stopped_at(config, 1, tmp_path / "first")
    steadytune.train(replace(first, dry_run=True))
    assert steadytune.train(first) == history
    second = stopped_at(first, 2, tmp_path / "second")
    assert steadytune.train(second) == history
    assert_same_export(second.output_dir, config.output_dir)
    assert not list(tmp_path.glob("*/.steadytune-*"))
    shutil.rmtree(tmp_path / "second" / "checkpoint-2")
    shutil.rmtree(tmp_path / "second" / "checkpoint-3")
    assert steadytune.train(second) == history and "already finished" in capsys.readouterr().out


@pytest.mark.parametrize(
    "source", ["own.jinja", "base", pytest.param("base/chat_template.jinja", marks=pytest.mark.full)]
)
def test_a_template_from_a_path_resumes_without_the_base(config, tmp_path, source):
    template = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:\n{% endif %}"
    base = write_model(tmp_path / "base")
    for path in (tmp_path / "own.jinja", base / "chat_template.jinja"):
        path.write_text(template)
    config = replace(config, model_name_or_path=base, chat_template_path=tmp_path / source, max_steps=2, **SAVING)
    history = steadytune.train(config)
    shutil.rmtree(base)
    assert steadytune.train(stopped_at(config, 1, tmp_path / "next")) == history
    assert_same_export(tmp_path / "next", config.output_dir)
    if source == "own.jinja":
        (tmp_path / source).write_text(template.replace(":", " says:"))
        with pytest.raises(UserError, match="Cannot resume"):
            steadytune.train(stopped_at(config, 1, tmp_path / "edited"))


@pytest.mark.parametrize(
    "shard_name",
    ["model.safetensors-{:05d}-of-00002.safetensors", pytest.param("part{}.safetensors", marks=pytest.mark.full)],
)
def test_a_base_has_the_shards_that_its_index_names(config, tmp_path, capsys, shard_name):
    base = write_model(tmp_path / "base")
    tensors = {name: tensor.clone() for name, tensor in load_file(base / "model.safetensors").items()}
    (base / "model.safetensors").unlink()
    weight_map = {name: shard_name.format(number % 2 + 1) for number, name in enumerate(tensors)}
    for shard in set(weight_map.values()):
        save_file({name: tensors[name] for name in tensors if weight_map[name] == shard}, base / shard)
    (base / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    config = replace(config, model_name_or_path=base, max_steps=2, **SAVING)
    history = steadytune.train(config)
    assert steadytune.train(stopped_at(config, 1, tmp_path / "next")) == history
    assert "has changed" not in capsys.readouterr().out
    assert {path.name for path in weight_files(base)} == {"model.safetensors.index.json", *weight_map.values()}
    (base / shard_name.format(2)).unlink()
    assert not holds_whole_model(base)


@pytest.mark.parametrize("family", ["gemma3", pytest.param("qwen3_5", marks=pytest.mark.full)])
def test_frozen_towers_and_unused_tensors_come_from_the_checkpoint(config, tmp_path, family):
    base = write_family(tmp_path / "base", family)
    tensors = {name: tensor.clone() for name, tensor in load_file(base / "model.safetensors").items()}
    save_file(tensors | {"mtp.fc.weight": torch.ones(3)}, base / "model.safetensors", {"format": "pt"})
    config = replace(config, model_name_or_path=base, max_steps=2, **SAVING)
    history = steadytune.train(config)
    shutil.rmtree(base)
    assert steadytune.train(stopped_at(config, 1, tmp_path / "next")) == history
    assert_same_export(tmp_path / "next", config.output_dir)
    assert "mtp.fc.weight" in load_file(tmp_path / "next" / "model.safetensors")


@pytest.mark.full
def test_sharded_ranks_resume_without_the_base(config, tmp_path):
    config = replace(config, model_name_or_path=write_model(tmp_path / "base"), **SAVING)
    expected = column(steadytune.train(config))
    shutil.rmtree(tmp_path / "base")
    runs = [spread(stopped_at(config, 2, tmp_path / name, **ENGINES[name]), 2) for name in ("zero3", "fsdp")]
    for history in train_each(2, runs):
        assert column(history) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("lora", [False, True])
def test_a_name_on_the_hub_stays_at_its_commit(config, tmp_path, monkeypatch, lora):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository, commits = tmp_path / "cache" / "models--example--tiny", ["a" * 40, "b" * 40]
    for seed, commit in enumerate(commits):
        write_model(repository / "snapshots" / commit, seed=seed)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commits[0])
    flags = {"cache_dir": tmp_path / "cache", "use_lora": lora, "merge_lora": lora, "max_steps": 2, **SAVING}
    config = replace(config, model_name_or_path="example/tiny", **flags)
    history = steadytune.train(config)
    (repository / "refs" / "main").write_text(commits[1])
    assert steadytune.train(stopped_at(config, 1, tmp_path / "moved on")) == history
    with pytest.raises(UserError, match="has other weights"):
        steadytune.train(stopped_at(config, 1, tmp_path / "asked", model_revision=commits[1]))
    if lora:
        assert json.loads((tmp_path / "moved on" / "adapter_config.json").read_text())["revision"] == commits[0]
    else:
        shutil.rmtree(repository)
        assert steadytune.train(stopped_at(config, 1, tmp_path / "deleted")) == history
