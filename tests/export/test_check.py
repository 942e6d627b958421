"""An export that does not compute what was trained is never published, and one that does is never refused."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import steadytune
from steadytune import RunError
from steadytune.cli import main
from steadytune.export import check, exporter
from steadytune.export.merge import AdaptedModel
from steadytune.model.assets import ModelAssets
from tests.support.probes import PROBE
from tests.support.runs import tiny_model, write_model

SAVING = {"max_steps": 2, "save_strategy": "steps", "save_steps": 2}


def lose_theta(monkeypatch):
    """Every tensor keeps its name, shape and values."""
    write = ModelAssets.write

    def faulty(assets, folder):
        write(assets, folder)
        if "checkpoint" not in folder.name:
            settings = json.loads((folder / "config.json").read_text())
            settings["rope_parameters"]["rope_theta"] = 10.0
            (folder / "config.json").write_text(json.dumps(settings))

    monkeypatch.setattr(ModelAssets, "write", faulty)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wrong_setting_is_found_before_anything_is_published(config, tmp_path, monkeypatch, capsys, dtype):
    base = write_model(tmp_path / "base", dtype=dtype)
    config = replace(config, model_name_or_path=base, bf16=dtype == torch.bfloat16, **SAVING)
    out = Path(config.output_dir)
    with monkeypatch.context() as patch:
        lose_theta(patch)
        with pytest.raises(RunError, match="its logits differ from the trained model's by"):
            steadytune.train(config)
        assert not list(out.glob("*.safetensors")) and not (out / "config.json").exists()
        assert main(["checkpoint", "export", str(out), str(tmp_path / "checked")]) == 1
        assert "failed its check" in capsys.readouterr().err and not list((tmp_path / "checked").glob("*"))
        assert main(["checkpoint", "export", str(out), str(tmp_path / "unchecked"), "--skip_check"]) == 0
        assert (tmp_path / "unchecked" / "model.safetensors").exists()
    steadytune.train(config)
    assert AutoModelForCausalLM.from_pretrained(out).dtype == dtype


def test_a_merge_that_leaves_the_adapter_out_is_found(config, monkeypatch):
    monkeypatch.setattr(AdaptedModel, "merged", lambda model, name: getattr(*model._places[name]).data)
    with pytest.raises(RunError, match="merged failed its check"):
        steadytune.train(replace(config, use_lora=True, merge_lora=True, max_steps=2))
    out = Path(config.output_dir)
    assert (out / "adapter_model.safetensors").exists() and not list(out.glob("merged/*"))


def test_an_adapter_whose_tensors_peft_would_skip_is_found(config, monkeypatch):
    tensors = exporter.adapter_tensors
    renamed = lambda *given: {f"other.{name}": value for name, value in tensors(*given).items()}  # noqa: E731
    monkeypatch.setattr(exporter, "adapter_tensors", renamed)
    with pytest.raises(RunError, match="failed its check"):
        steadytune.train(replace(config, use_lora=True, max_steps=2))


def test_the_check_computes_in_fp32_and_widens_no_weight_for_good():
    model = tiny_model(tie_word_embeddings=True, vocab_size=640).bfloat16()
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    logits = check.logits_of(model, PROBE, {})
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses
    assert model.dtype == torch.bfloat16
    torch.testing.assert_close(logits, model.float()(PROBE).logits)


@pytest.mark.full
@pytest.mark.parametrize("name", ["EleutherAI/pythia-70m", "distilbert/distilgpt2"])
def test_real_weights_that_rounding_moves_far_still_pass(config, name):
    """Both have logits far from zero, where bf16's steps are large."""
    flags = {"max_steps": 1, "gradient_accumulation_steps": 1, "learning_rate": 1e-5, "bf16": True}
    steadytune.train(replace(config, model_name_or_path=name, use_lora=True, merge_lora=True, **flags))
    assert Path(config.output_dir, "merged", "model.safetensors").exists()
