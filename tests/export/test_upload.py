"""--push_to_hub, through huggingface_hub, against a stand-in server."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM

import steadytune
from steadytune import RunError, UserError
from tests.support.checkpoints import SAVING
from tests.support.hub import TOKEN, stand_in_hub
from tests.support.runs import write_model

ASSETS = {"README.md", "chat_template.jinja", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
MODEL = ASSETS | {"config.json", "model.safetensors"}
ADAPTER = ASSETS | {"adapter_config.json", "adapter_model.safetensors"}
OTHER_MODEL = {"model.safetensors": b"other weights", "config.json": b"{}", "README.md": b"Another model"}


class AfterEachStep(steadytune.Callback):
    def __init__(self, action):
        self.action = action

    def on_log(self, *_):
        self.action()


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
    assert not hub.public
    assert TOKEN not in capsys.readouterr().err + repr(config)
    assert not [path for path in out.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]


@pytest.fixture
def pushing(config):
    return replace(config, push_to_hub=True, max_steps=1)


def uploaded_weights(hub, branch="someone/out@main"):
    return hub.branches[branch]["model.safetensors"]


def own_weights(config):
    return Path(config.output_dir, "model.safetensors").read_bytes()


def test_an_upload_removes_the_files_that_would_hide_it(pushing, hub):
    shards = ["model.safetensors-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    index = json.dumps({"weight_map": dict(zip("ab", shards, strict=True))}).encode()
    others = {"paper.pdf", "onnx/config.json"}
    old = dict.fromkeys([*shards, "config.json", "added_tokens.json", *others], b"old")
    hub.put("team/steady", old | {"model.safetensors.index.json": index}, branch="next")
    flags = {"hub_model_id": "team/steady", "hub_revision": "next", "hub_overwrite": True}
    steadytune.train(replace(pushing, use_lora=True, merge_lora=True, **flags))
    assert hub.branches["team/steady@next"].keys() == {*others, *ADAPTER, *(f"merged/{name}" for name in MODEL)}


@pytest.mark.parametrize("flags", [{}, {"hub_private_repo": True}, {"dry_run": True}, {"hub_revision": "next"}])
def test_a_public_repository_is_refused_before_training(pushing, hub, flags):
    hub.put("someone/out", {}, public=True)
    with pytest.raises(UserError, match=r"someone/out is public.*--hub_private_repo False"):
        steadytune.train(replace(pushing, **flags))
    assert hub.branches == {"someone/out@main": {}} and not Path(pushing.output_dir).exists()


@pytest.mark.parametrize("exists", [False, True])
def test_a_model_is_published_when_the_flag_says_so(pushing, hub, exists):
    if exists:
        hub.put("someone/out", {"README.md": b"To come"}, public=True)
    steadytune.train(replace(pushing, hub_private_repo=False))
    assert hub.public == {"someone/out"} and uploaded_weights(hub) == own_weights(pushing)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "merged/model.safetensors", "q4.gguf"])
def test_another_model_is_refused_before_training(pushing, hub, name):
    hub.put("someone/out", {name: b"other weights"})
    with pytest.raises(UserError, match=rf"did not upload \({name}\).*--hub_overwrite"):
        steadytune.train(replace(pushing, hub_model_id="someone/out", hub_private_repo=False))
    assert not hub.created and not Path(pushing.output_dir).exists()


@pytest.mark.parametrize(
    ("files", "public", "way_out"),
    [({}, True, {"hub_private_repo": False}), (OTHER_MODEL, False, {"hub_overwrite": True})],
)
def test_the_hub_is_asked_again_before_the_upload(pushing, hub, files, public, way_out):
    with pytest.raises(UserError, match="The model is safe"):
        steadytune.train(pushing, callbacks=[AfterEachStep(lambda: hub.put("someone/out", files, public))])
    assert hub.branches == {"someone/out@main": files} and not hub.large_files
    steadytune.train(replace(pushing, **way_out))
    assert uploaded_weights(hub) == own_weights(pushing)


def test_a_model_that_arrives_during_the_upload_stays(pushing, hub):
    hub.on_large_file = lambda: hub.put("someone/out", OTHER_MODEL)
    with pytest.raises(RunError, match="The model is safe"):
        steadytune.train(pushing)
    assert hub.branches == {"someone/out@main": OTHER_MODEL}


def test_a_run_trains_while_the_hub_is_down(pushing, hub, capsys):
    hub.is_down = True
    steadytune.train(pushing, callbacks=[AfterEachStep(lambda: setattr(hub, "is_down", False))])
    assert "asks again before it uploads" in "".join(capsys.readouterr())
    assert uploaded_weights(hub) == own_weights(pushing)


def test_a_run_replaces_its_own_upload_and_a_new_run_in_its_folder_does_not(pushing, hub):
    pushing = replace(pushing, **SAVING)
    steadytune.train(pushing)
    hub.branches["someone/out@main"]["q4.gguf"] = b"converted by the user"
    steadytune.train(pushing)
    steadytune.train(replace(pushing, max_steps=2, push_to_hub=False))
    steadytune.train(replace(pushing, max_steps=3))
    assert uploaded_weights(hub) == own_weights(pushing) and "q4.gguf" in hub.branches["someone/out@main"]

    out = Path(pushing.output_dir)
    (out / "model.safetensors").unlink()
    for checkpoint in out.glob("checkpoint-*"):
        shutil.rmtree(checkpoint)
    with pytest.raises(UserError, match="did not upload"):
        steadytune.train(replace(pushing, dry_run=True))


def test_an_upload_that_was_not_recorded_is_known_by_its_weights(pushing, hub):
    """Earlier releases recorded none. The failure comes after the extended run has replaced those weights here."""
    pushing = replace(pushing, **SAVING)
    steadytune.train(replace(pushing, push_to_hub=False))
    hub.put("someone/out", {"model.safetensors": own_weights(pushing)})
    hub.refuses_commits = True
    with pytest.raises(RunError, match="quota"):
        steadytune.train(replace(pushing, max_steps=2))
    hub.refuses_commits = False
    steadytune.train(replace(pushing, max_steps=2))
    assert uploaded_weights(hub) == own_weights(pushing)


def test_a_new_branch_leaves_the_model_on_main(pushing, hub):
    hub.put("someone/out", OTHER_MODEL)
    steadytune.train(replace(pushing, hub_revision="next"))
    assert hub.branches["someone/out@main"] == OTHER_MODEL
    assert uploaded_weights(hub, "someone/out@next") == own_weights(pushing)


def test_a_base_that_the_user_keeps_in_the_output_folder_is_not_uploaded(pushing, hub):
    base = write_model(Path(pushing.output_dir, "base"))
    steadytune.train(replace(pushing, model_name_or_path=base, use_lora=True))
    assert hub.branches["someone/out@main"].keys() == ADAPTER


def test_no_folder_of_this_machine_is_uploaded(config, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = write_model(tmp_path / "alice" / "tiny", max_position_embeddings=40)  # Stretched, so OUT/base is written.
    for name, key in (("config.json", "_name_or_path"), ("tokenizer_config.json", "tokenizer_file")):
        settings = json.loads((base / name).read_text()) | {key: str(base / "tokenizer.json")}
        (base / name).write_text(json.dumps(settings))
    shutil.copy(config.data_path[0], tmp_path / "alice" / "chats.jsonl")
    flags = {"use_lora": True, "merge_lora": True, "push_to_hub": True, "data_path": "alice/chats.jsonl"}
    steadytune.train(replace(config, model_name_or_path="alice/tiny", max_steps=1, **flags))
    uploaded = hub.branches["someone/out@main"]
    assert [name for name, content in uploaded.items() if b"alice" in content or bytes(tmp_path) in content] == []

    for name, content in uploaded.items():
        (path := tmp_path / "downloaded" / name).parent.mkdir(exist_ok=True, parents=True)
        path.write_bytes(content)
    ids = torch.arange(30)[None]
    here = AutoPeftModelForCausalLM.from_pretrained(config.output_dir)(input_ids=ids).logits
    monkeypatch.chdir(tmp_path / "downloaded")
    assert AutoPeftModelForCausalLM.from_pretrained(".")(input_ids=ids).logits.equal(here)


def test_a_name_that_the_hub_would_refuse_is_refused_before_training(config, hub):
    with pytest.raises(UserError, match="another --hub_model_id"):
        steadytune.train(replace(config, push_to_hub=True, hub_model_id="a/b/c"))
    assert not hub.created and not Path(config.output_dir, "trainer_state.json").exists()
