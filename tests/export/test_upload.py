"""--push_to_hub, through huggingface_hub, against a stand-in server."""

from dataclasses import replace
from pathlib import Path

import pytest

import steadytune
from steadytune import RunError, UserError
from tests.support.hub import TOKEN, stand_in_hub

ASSETS = {"README.md", "chat_template.jinja", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
MODEL = ASSETS | {"config.json", "model.safetensors"}
ADAPTER = ASSETS | {"adapter_config.json", "adapter_model.safetensors"}


@pytest.fixture
def hub(monkeypatch):
    with stand_in_hub(monkeypatch) as server:
        yield server


def test_the_export_alone_is_uploaded_and_a_failed_upload_loses_nothing(config, hub, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "hf_another")
    flags = {"push_to_hub": True, "hub_token": TOKEN, "report_to": "tensorboard"}
    config = replace(config, max_steps=2, save_strategy="steps", save_steps=1, **flags)
    out = Path(config.output_dir)
    out.mkdir()
    (out / "private.json").write_text("{}")
    hub.refuses_commits = True
    with pytest.raises(RunError, match=r"quota is used up.*Rerun the same command"):
        steadytune.train(config)
    weights = (out / "model.safetensors").stat()

    hub.refuses_commits = False
    steadytune.train(config)
    assert (out / "model.safetensors").stat().st_mtime_ns == weights.st_mtime_ns
    assert hub.branches == {"someone/out@main": {name: (out / name).read_bytes() for name in MODEL}}
    assert TOKEN not in capsys.readouterr().err + repr(config)
    assert not [path for path in out.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]


def test_an_upload_removes_the_files_that_would_hide_it(config, hub):
    old = {"model-00001-of-00002.safetensors", "model.safetensors.index.json", "config.json", "added_tokens.json"}
    others = {"paper.pdf", "onnx/config.json"}
    hub.branches["team/steady@next"] = dict.fromkeys(old | others, b"old")
    flags = {"push_to_hub": True, "hub_model_id": "team/steady", "hub_revision": "next", "hub_private_repo": True}
    steadytune.train(replace(config, max_steps=1, use_lora=True, merge_lora=True, **flags))
    assert hub.branches["team/steady@next"].keys() == {*others, *ADAPTER, *(f"merged/{name}" for name in MODEL)}
    (request,) = hub.created
    assert request.get("private") is True or request["visibility"] == "private"


def test_a_name_that_the_hub_would_refuse_is_refused_before_training(config, hub):
    with pytest.raises(UserError, match="another --hub_model_id"):
        steadytune.train(replace(config, push_to_hub=True, hub_model_id="a/b/c"))
    assert not hub.created and not Path(config.output_dir, "trainer_state.json").exists()
