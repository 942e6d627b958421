"""A whole model's export has every tensor of its base, under the base's names."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import steadytune
from steadytune.checkpoint.format import read_manifest
from steadytune.cli import main
from tests.support.families import write_family
from tests.support.runs import write_model

QUICK = {"max_steps": 1, "gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 1}
# transformers drops the first three without a word, and reports the last.
UNUSED = {
    "model.layers.46.eh_proj.weight": torch.rand(32, 64).bfloat16(),
    "model.layers.46.mlp.experts.0.up_proj.weight": torch.rand(24, 32),
    "model.layers.46.shared_head.head.weight": torch.rand(607, 32),
    "value_head.weight": torch.rand(1, 32),
}


def tensors(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def rewrite(folder, contents):
    save_file(contents, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture
def glm(tmp_path):
    base = write_family(tmp_path / "base", "glm4_moe")
    rewrite(base, tensors(base) | UNUSED)
    return base


@pytest.mark.parametrize("lora", [False, True])
def test_unused_tensors_are_carried_and_grow_with_the_vocabulary(config, glm, tmp_path, lora):
    names = tensors(glm).keys()
    flags = {"use_lora": lora, "merge_lora": lora, "use_special_tokens": True}
    steadytune.train(replace(config, model_name_or_path=glm, **QUICK, **flags))
    if not lora:
        shutil.rmtree(glm)
    assert main(["checkpoint", "export", config.output_dir, str(tmp_path / "export")]) == 0
    for folder in (tmp_path / "out" / ("merged" if lora else ""), tmp_path / "export"):
        exported = tensors(folder)
        assert exported.keys() == names
        assert all(exported[name][: len(tensor)].equal(tensor) for name, tensor in UNUSED.items())
        rows = json.loads((folder / "config.json").read_text())["vocab_size"]
        assert len(exported["model.layers.46.shared_head.head.weight"]) == rows > 607


def test_a_checkpoint_that_lacks_them_takes_them_from_its_base(config, glm, tmp_path):
    whole = tensors(glm)
    rewrite(glm, {name: tensor for name, tensor in whole.items() if name not in UNUSED})
    steadytune.train(replace(config, model_name_or_path=glm, **QUICK))
    checkpoint = tmp_path / "out" / "checkpoint-1"
    manifest = read_manifest(checkpoint)
    replace(manifest, base=replace(manifest.base, tensor_names=None)).write(checkpoint)
    rewrite(glm, whole)
    assert main(["checkpoint", "export", str(checkpoint), str(tmp_path / "export")]) == 0
    assert tensors(tmp_path / "export").keys() == whole.keys()


def test_names_with_no_prefix_and_a_tied_head_stay_as_the_base_has_them(config, tmp_path):
    """GPT-2 is published without "transformer.", and small Qwens with both ends of a tied weight."""
    base = write_model(tmp_path / "base", "gpt2")
    stored = {name.removeprefix("transformer."): tensor for name, tensor in tensors(base).items()}
    rewrite(base, stored | {"lm_head.weight": stored["wte.weight"].clone()})
    steadytune.train(replace(config, model_name_or_path=base, **QUICK))
    assert main(["checkpoint", "export", config.output_dir, str(tmp_path / "export")]) == 0
    for exported in (tensors(tmp_path / "out"), tensors(tmp_path / "export")):
        assert exported.keys() == tensors(base).keys()
        assert exported["lm_head.weight"].equal(exported["wte.weight"])
        assert not exported["wte.weight"].equal(stored["wte.weight"])
