"""An export that does not compute what was trained is never published, and one that does is never refused."""

import functools
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from transformers.models.qwen3_5 import modeling_qwen3_5

import steadytune
from steadytune import RunError, UserError
from steadytune.cli import main
from steadytune.export import check, exporter
from steadytune.export.merge import AdaptedModel
from steadytune.model.assets import ModelAssets
from steadytune.model.loading import base_model
from steadytune.model.loading.fingerprint import whole_digest
from steadytune.training import finish, run
from tests.support.families import stock_model, write_family
from tests.support.probes import PROBE
from tests.support.runs import tiny_model, write_model
from tests.support.tokenizers import byte_level_tokenizer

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


def test_an_export_that_would_tokenize_differently_is_refused_at_the_start(config, tmp_path, monkeypatch):
    """AutoTokenizer gives every Qwen2 its own rules for splitting text."""
    base = write_model(tmp_path / "base", "qwen2")
    byte_level_tokenizer().save_pretrained(tmp_path / "other")
    config = replace(config, model_name_or_path=base, tokenizer_name=tmp_path / "other", max_steps=1)
    with pytest.raises(UserError, match=r"split text differently.*--tokenizer_name"):
        steadytune.train(replace(config, dry_run=True))

    monkeypatch.setattr(run, "try_export", lambda *_: None)  # As for a run that has begun already.
    with pytest.raises(RunError, match="its tokenizer splits text differently"):
        steadytune.train(config)
    out = Path(config.output_dir)
    assert not list(out.glob("*.safetensors"))
    assert main(["checkpoint", "export", str(out), str(tmp_path / "unchecked"), "--skip_check"]) == 0


def test_files_that_cannot_be_written_stop_the_dry_run(config, monkeypatch):
    monkeypatch.setattr(ModelAssets, "write", lambda assets, folder: (folder / "config.json").write_text("{"))
    with pytest.raises(UserError, match="could not be exported"):
        steadytune.train(replace(config, dry_run=True))


def test_one_wrong_row_of_a_large_head_is_found_in_16_bits(tmp_path):
    model = tiny_model(vocab_size=64_000).bfloat16()
    expected = check.Expected(PROBE, model(PROBE).logits.detach().float(), exact=False, on_cpu=True)
    check.check_logits(lambda: (model, {}), expected, torch.bfloat16, tmp_path)
    model.lm_head.weight.data[-1] *= -1
    with pytest.raises(RunError, match="its logits differ"):
        check.check_logits(lambda: (model, {}), expected, torch.bfloat16, tmp_path)


def test_a_model_that_needs_a_gpu_goes_unchecked(tmp_path, monkeypatch):
    def needs_a_gpu(module, inputs):
        assert inputs[0].is_cuda

    reasons, model = [], tiny_model(vocab_size=640)
    monkeypatch.setattr(check, "warn_unchecked", reasons.append)
    monkeypatch.setattr(check, "probe_ids", lambda assets: PROBE)
    expected = check.expected_of(model, {}, assets=None)
    model.lm_head.register_forward_pre_hook(needs_a_gpu)
    with pytest.raises(RunError, match="it does not run"):  # It ran on the CPU as it was trained.
        check.check_logits(lambda: (model, {}), expected, torch.float32, tmp_path)
    check.check_logits(lambda: (model, {}), replace(expected, on_cpu=False), torch.float32, tmp_path)
    assert check.expected_of(model, {}, assets=None) is None
    assert len(reasons) == 2


def test_an_adapter_is_written_though_its_base_has_gone(config, tmp_path, monkeypatch, capsys):
    base, export = write_model(tmp_path / "base"), finish.export_run

    def without_the_base(*given):
        shutil.rmtree(base)
        export(*given)

    monkeypatch.setattr(finish, "export_run", without_the_base)
    steadytune.train(replace(config, model_name_or_path=base, use_lora=True, max_steps=1))
    assert Path(config.output_dir, "adapter_model.safetensors").exists()
    assert "logits are not checked" in capsys.readouterr().err


def test_the_base_is_hashed_again_only_to_explain_a_failure(config, tmp_path, monkeypatch, capsys):
    base, export, hashes = write_model(tmp_path / "base"), finish.export_run, []
    config = replace(config, model_name_or_path=base, use_lora=True, max_steps=1)
    monkeypatch.setattr(base_model, "whole_digest", lambda *given: hashes.append(1) or whole_digest(*given))
    steadytune.train(config)
    assert not hashes and "not checked" not in capsys.readouterr().err

    def on_a_changed_base(*given):
        model = tiny_model()
        model.lm_head.weight.data[10:] *= -1  # Past the sample of its values.
        (base / "model.safetensors").unlink()
        model.save_pretrained(base)
        export(*given)

    monkeypatch.setattr(finish, "export_run", on_a_changed_base)
    steadytune.train(replace(config, output_dir=tmp_path / "changed"))
    assert hashes and "no longer holds the model" in capsys.readouterr().err


@pytest.mark.parametrize("on_the_device", ["passes", "differs", "runs out of memory"])
def test_the_check_tries_the_runs_device_first_and_only_the_cpu_fails_an_export(tmp_path, monkeypatch, on_the_device):
    model, logits_of, devices = tiny_model(vocab_size=640), check.logits_of, []
    expected = check.Expected(PROBE, logits_of(model, PROBE, {}), exact=True, on_cpu=False)

    def with_a_gpu(model, ids, values, dtype, device):
        devices.append(device.type)
        if device.type == "cuda" and on_the_device == "runs out of memory":
            raise torch.OutOfMemoryError
        return logits_of(model, ids, values) * (-1 if device.type == "cuda" and on_the_device == "differs" else 1)

    monkeypatch.setattr(check, "logits_of", with_a_gpu)
    arguments = (lambda: (model, {}), expected, torch.float32, tmp_path, torch.device("cuda"))
    check.check_logits(*arguments)
    assert devices == (["cuda"] if on_the_device == "passes" else ["cuda", "cpu"])
    model.lm_head.weight.data[-1] *= -1
    with pytest.raises(RunError, match="its logits differ"):
        check.check_logits(*arguments)


@pytest.mark.parametrize("adapted", [False, True])
def test_the_check_calls_no_recurrent_library(tmp_path, monkeypatch, adapted):
    model = stock_model(write_family(tmp_path, "qwen3_5"), "qwen3_5")
    if adapted:
        model = get_peft_model(model, LoraConfig(target_modules=["q_proj"]))
    ids = PROBE % 500
    expected = model(input_ids=ids).logits

    @functools.wraps(modeling_qwen3_5.torch_chunk_gated_delta_rule)
    def kernel(*_, **__):
        raise AssertionError("The library's kernel was called.")

    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", kernel)
    torch.testing.assert_close(check.logits_of(model, ids, {}), expected, atol=1e-4, rtol=1e-4)


def test_an_export_that_runs_out_of_memory_leaves_a_checkpoint(config, monkeypatch):
    monkeypatch.setattr(exporter, "write_weights", lambda *_: torch.empty(2**60))
    with pytest.raises(RunError, match="The export failed"):
        steadytune.train(replace(config, max_steps=1, save_strategy="no"))
    assert Path(config.output_dir, "checkpoint-1").is_dir()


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
