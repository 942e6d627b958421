"""An export has the base's own files, changed only where training changed something."""

import json
import math
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer

import steadytune
from steadytune.checkpoint.format import read_manifest
from steadytune.cli import main
from steadytune.export import weights
from steadytune.model import architecture
from steadytune.model.assets import ModelAssets, config_settings
from tests.support.families import write_family
from tests.support.published import CHATML, published_runs
from tests.support.rows import write_rows
from tests.support.runs import column, tiny_model, write_model
from tests.support.stock_reading import CHAT
from tests.support.tokenizers import byte_level_tokenizer, write_llama_tokenizer

SAVING = {"max_steps": 2, "save_strategy": "steps", "save_steps": 2}


def read(folder, name):
    return json.loads((folder / name).read_text())


def changes(base, export, name):
    before, after = read(base, name), read(export, name)
    assert before.keys() <= after.keys()
    return {key: value for key, value in after.items() if key not in before or before[key] != value}


def small_files(folder):
    """Without the weights, the card and the run's own files."""
    names = ["*token*", "config.json", "generation_config.json", "chat_template*", "*processor*", "LICENSE"]
    return {path.name: path.read_bytes() for name in names for path in folder.glob(name)}


def test_only_what_training_changed_differs_from_the_base(chats, tmp_path):
    config, _ = published_runs(tmp_path, "llama3", chats)
    base, out = tmp_path / "base", tmp_path / "full"
    for name in ("LICENSE", "preprocessor_config.json", "params.json", "README.md", "notes.py"):
        (base / name).write_text("{}")
    steadytune.train(replace(config, **SAVING))
    end = AutoTokenizer.from_pretrained(base).convert_tokens_to_ids("<|eot_id|>")
    assert changes(base, out, "config.json") == {"eos_token_id": end}
    assert changes(base, out, "generation_config.json") == {"eos_token_id": [end, end - 3]}
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        assert changes(base, out, name) == {"eos_token": "<|eot_id|>"}
    for name in ("tokenizer.json", "LICENSE", "preprocessor_config.json"):
        assert (out / name).read_bytes() == (base / name).read_bytes()
    assert not (out / "params.json").exists() and not (out / "notes.py").exists()

    shutil.rmtree(base)  # A checkpoint has all that it needs.
    assert main(["checkpoint", "export", str(out), str(tmp_path / "export")]) == 0
    assert small_files(tmp_path / "export") == small_files(out)


def test_a_checkpoint_of_the_first_release_gets_its_bases_files(chats, tmp_path, monkeypatch, capsys):
    def as_first_released(assets, folder):
        assets.config.save_pretrained(folder)
        assets.tokenizer.save_pretrained(folder)
        assets.generation.to_json_file(folder / "generation_config.json")

    config, _ = published_runs(tmp_path, "mistral_chatml", chats)
    write = ModelAssets.write
    with monkeypatch.context() as patch:
        patch.setattr(
            ModelAssets, "write", lambda a, to: (as_first_released if "checkpoint" in to.name else write)(a, to)
        )
        steadytune.train(replace(config, **SAVING))
    out = tmp_path / "full"
    assert not (out / "checkpoint-2" / "tokenizer.model").exists()
    assert main(["checkpoint", "export", str(out), str(tmp_path / "found")]) == 0
    assert small_files(tmp_path / "found") == small_files(out)

    moved = (tmp_path / "base").rename(tmp_path / "moved")
    assert main(["checkpoint", "export", str(out), str(tmp_path / "named"), "--base", str(moved)]) == 0
    assert small_files(tmp_path / "named") == small_files(out)

    capsys.readouterr()
    assert main(["checkpoint", "export", str(out), str(tmp_path / "alone")]) == 0
    assert "name it with --base" in capsys.readouterr().err
    assert read(tmp_path / "alone", "config.json")["rope_theta"] == 1e6
    settings = read(tmp_path / "alone", "tokenizer_config.json")
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert (settings["eos_token"], settings["chat_template"]) == ("<|im_end|>", CHATML)


def test_a_template_that_writes_the_old_eos_still_does(config, tmp_path):
    template = "\n{% macro close() %}{{ eos_token }}{% endmacro %}" + CHATML + "{{ close() }}"
    templates = {"default": template, "other": "{{ eos_token }}!"}
    base = write_model(tmp_path / "base", tokenizer=byte_level_tokenizer(chat_template=templates))
    steadytune.train(replace(config, model_name_or_path=base, max_steps=1))
    before, after = (AutoTokenizer.from_pretrained(folder) for folder in (base, config.output_dir))
    assert (before.eos_token, after.eos_token) == ("</s>", "<|im_end|>")
    for name in templates:
        texts = [each.apply_chat_template(CHAT, chat_template=name, tokenize=False) for each in (before, after)]
        assert texts[0] == texts[1] and "</s>" in texts[0]


def test_plain_text_leaves_the_eos_alone(config, tmp_path):
    base = write_model(tmp_path / "base", tokenizer=byte_level_tokenizer(chat_template=CHATML))
    texts = write_rows(tmp_path / "texts.jsonl", [{"text": f"I am number {number}."} for number in range(6)])
    steadytune.train(replace(config, model_name_or_path=base, data_path=texts, **SAVING))
    assert main(["checkpoint", "export", config.output_dir, str(tmp_path / "export")]) == 0
    for folder in (tmp_path / "out", tmp_path / "export"):
        assert AutoTokenizer.from_pretrained(folder).eos_token == "</s>"
        assert read(folder, "config.json")["eos_token_id"] == read(base, "config.json")["eos_token_id"]
        assert "apply_chat_template" not in (folder / "README.md").read_text()


@pytest.mark.parametrize("family", ["falcon_h1", "nemotron_h", "granite4_h"])
def test_a_configuration_that_holds_infinity_is_exported(config, tmp_path, family):
    base = write_family(tmp_path / "base", family)
    assert "Infinity" in (base / "config.json").read_text()
    steadytune.train(replace(config, model_name_or_path=base, max_steps=1, gradient_accumulation_steps=1))
    assert AutoConfig.from_pretrained(config.output_dir).time_step_limit[1] == math.inf


def test_a_llama_that_grows_to_code_llamas_size_names_its_end_of_turn(config, tmp_path):
    write_llama_tokenizer(base := tmp_path / "base")
    tiny_model(vocab_size=32000, bos_token_id=1, eos_token_id=2).save_pretrained(base)
    flags = {"use_special_tokens": True, "max_steps": 1, "gradient_accumulation_steps": 1}
    steadytune.train(replace(config, model_name_or_path=base, **flags))
    settings = read(tmp_path / "out", "config.json")
    assert (settings["vocab_size"], settings["eot_token_id"]) == (32016, 2)


def test_a_stretched_context_is_stated_once(config, tmp_path):
    """vLLM multiplies max_position_embeddings by the factor, and transformers cuts at the tokenizer's length."""
    tokenizer = byte_level_tokenizer(model_max_length=40)
    base = write_model(tmp_path / "base", tokenizer=tokenizer, max_position_embeddings=40)
    steadytune.train(replace(config, model_name_or_path=base, model_max_length=120, **SAVING))
    assert main(["checkpoint", "export", config.output_dir, str(tmp_path / "export")]) == 0
    for folder in (tmp_path / "out", tmp_path / "export"):
        exported = AutoConfig.from_pretrained(folder)
        assert exported.max_position_embeddings * exported.rope_parameters["factor"] == 120
        assert AutoTokenizer.from_pretrained(folder).model_max_length == 120


def test_a_checkpoint_that_states_a_stretch_twice_resumes_and_exports(config, tmp_path, monkeypatch):
    def as_released(settings, context, length):
        stretched = stretch(settings, context, length)
        settings.max_position_embeddings *= 3
        return stretched

    stretch, base = architecture._enable_rope_scaling, write_model(tmp_path / "base", max_position_embeddings=40)
    config = replace(config, model_name_or_path=base, **SAVING | {"save_steps": 1})
    with monkeypatch.context() as patch:
        patch.setattr(architecture, "_enable_rope_scaling", as_released)
        history = steadytune.train(config)
    checkpoint = tmp_path / "out" / "checkpoint-1"
    manifest = read_manifest(checkpoint)
    replace(manifest, base=replace(manifest.base, tensor_names=None)).write(checkpoint)
    resumed = steadytune.train(replace(config, output_dir=tmp_path / "resumed", resume_from_checkpoint=checkpoint))
    assert column(resumed) == column(history)
    assert main(["checkpoint", "export", str(checkpoint), str(tmp_path / "export")]) == 0
    for name in ("resumed", "export"):
        assert read(tmp_path / name, "config.json")["max_position_embeddings"] == 40


def test_remote_code_goes_along_though_transformers_own_class_trained(config, tmp_path):
    """As with Phi-3, which many load with trust_remote_code=True."""
    base = write_model(tmp_path / "base")
    (base / "own.py").write_text("from .helper import Config\n")
    (base / "helper.py").write_text("from transformers import LlamaConfig as Config\n")
    auto_map = {"AutoConfig": "own.Config", "AutoModel": "../outside.Model"}
    (base / "config.json").write_text(json.dumps(read(base, "config.json") | {"auto_map": auto_map}))
    steadytune.train(replace(config, model_name_or_path=base, max_steps=1))
    assert sorted(path.name for path in (tmp_path / "out").glob("*.py")) == ["helper.py", "own.py"]


def test_shards_hold_every_tensor_and_the_parts_that_transformers_skips(config, tmp_path, monkeypatch):
    base = write_model(tmp_path / "base")
    tensors = load_file(base / "model.safetensors") | {"mtp.head.weight": torch.randn(3, 5).half()}
    save_file(tensors, base / "with_head.safetensors", {"format": "pt"})
    (base / "with_head.safetensors").replace(base / "model.safetensors")
    # Less than the embedding, which huggingface_hub then moves to a shard of its own, out of turn.
    monkeypatch.setattr(weights, "_SHARD_BYTES", 30_000)
    steadytune.train(replace(config, model_name_or_path=base, max_steps=1, learning_rate=1e-12, weight_decay=0))
    places = read(tmp_path / "out", "model.safetensors.index.json")["weight_map"]
    assert places.keys() == tensors.keys() and len(set(places.values())) > 3
    for name, file in places.items():
        torch.testing.assert_close(load_file(tmp_path / "out" / file)[name], tensors[name])


@pytest.mark.parametrize(
    ("model_type", "rope", "old_names"),
    [
        ("gpt_neox", {"rope_theta": 5e4, "partial_rotary_factor": 0.5}, {"rotary_emb_base": 5e4, "rotary_pct": 0.5}),
        ("phi", {"rope_theta": 5e4, "partial_rotary_factor": 0.25}, {"rope_theta": 5e4, "partial_rotary_factor": 0.25}),
        (
            "gemma3_text",
            {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 3e5},
                "sliding_attention": {"rope_type": "default", "rope_theta": 2e4},
            },
            {
                "rope_theta": 3e5,
                "rope_local_base_freq": 2e4,
                "rope_scaling": {"rope_type": "linear", "type": "linear", "factor": 8.0},
            },
        ),
    ],
)
def test_rope_is_also_written_under_the_names_of_transformers_4(model_type, rope, old_names):
    config = AutoConfig.for_model(model_type, rope_parameters=rope, dtype="bfloat16")
    settings = config_settings({}, config)
    assert {name: settings[name] for name in old_names} == old_names and settings["torch_dtype"] == "bfloat16"
    del settings["rope_parameters"]
    read_back = type(config).from_dict(settings).rope_parameters
    assert json.dumps(read_back, sort_keys=True).replace(', "type": "linear"', "") == json.dumps(
        config.rope_parameters, sort_keys=True
    )
