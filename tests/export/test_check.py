"""An export that does not compute what was trained is never published, and one that does is never refused."""

import functools
import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from transformers.models.qwen3_5 import modeling_qwen3_5

import steadytune
from steadytune import RunError, UserError
from steadytune.cli import main
from steadytune.export import check, check_batch, exporter
from steadytune.export.check import Checker, StagedExport, find_mismatch
from steadytune.export.check_batch import CPU, CheckBatch, ModelRunner, Reference
from steadytune.export.weights import AdaptedModel
from steadytune.model.assets import ModelAssets
from steadytune.model.loading import fingerprint
from steadytune.model.loading.fingerprint import whole_digest
from steadytune.training import run, saving
from tests.support.families import stock_model, write_family
from tests.support.probes import PROBE
from tests.support.runs import tiny_model, write_model
from tests.support.tokenizers import byte_level_tokenizer

SAVING = {"max_steps": 2, "save_strategy": "steps", "save_steps": 2}
SENTENCE = CheckBatch(PROBE, torch.full_like(PROBE, -100), PROBE.shape[1])


def check_on(device, model, expected, load=None):
    """Check `model` as if a card's code had loaded it."""
    checker = Checker(None, SimpleNamespace(cache_dir=None), SENTENCE, torch.device(device))
    checker._check_tokenizer = lambda staged: None
    checker._stacked_expert_bytes = lambda staged: 0
    loader = SimpleNamespace(load=load or (lambda *_: model), four_bit=True)
    checker.check_model(StagedExport(Path(), Path(), loader, torch.float32), expected)


def change_settings(monkeypatch, change):
    """Spoil an export's config.json. Every tensor keeps its name, shape and values."""
    write = ModelAssets.write

    def faulty(assets, folder):
        write(assets, folder)
        if "checkpoint" not in folder.name:
            settings = json.loads((folder / "config.json").read_text())
            change(settings)
            (folder / "config.json").write_text(json.dumps(settings))

    monkeypatch.setattr(ModelAssets, "write", faulty)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wrong_setting_is_found_before_anything_is_published(config, tmp_path, monkeypatch, capsys, dtype):
    base = write_model(tmp_path / "base", dtype=dtype)
    config = replace(config, model_name_or_path=base, bf16=dtype == torch.bfloat16, **SAVING)
    out = Path(config.output_dir)
    with monkeypatch.context() as patch:
        change_settings(patch, lambda settings: settings["rope_parameters"].update(rope_theta=10.0))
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
    monkeypatch.setattr(AdaptedModel, "merged", lambda model, name: getattr(*model._owners[name]).data)
    with pytest.raises(RunError, match="merged failed its check"):
        steadytune.train(replace(config, use_lora=True, merge_lora=True, max_steps=2))
    out = Path(config.output_dir)
    assert (out / "adapter_model.safetensors").exists() and not list(out.glob("merged/*"))


def test_an_adapter_whose_tensors_peft_would_skip_is_found(config, monkeypatch):
    tensors = peft.get_peft_model_state_dict

    def renamed(*given, **options):
        return {f"other.{name}": value for name, value in tensors(*given, **options).items()}

    monkeypatch.setattr(peft, "get_peft_model_state_dict", renamed)
    with pytest.raises(RunError, match="failed its check"):
        steadytune.train(replace(config, use_lora=True, max_steps=2))


def test_an_export_that_would_tokenize_differently_is_refused_at_the_start(config, tmp_path, monkeypatch):
    """AutoTokenizer gives every Qwen2 its own rules for splitting text."""
    base = write_model(tmp_path / "base", "qwen2")
    byte_level_tokenizer().save_pretrained(tmp_path / "other")
    config = replace(config, model_name_or_path=base, tokenizer_name=tmp_path / "other", max_steps=1)
    with pytest.raises(UserError, match=r"split text differently.*--tokenizer_name"):
        steadytune.train(replace(config, dry_run=True))

    monkeypatch.setattr(run, "precheck_export", lambda *_: None)  # As for a run that has begun already.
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
    expected = Reference(SENTENCE.reduce_logits(model(PROBE).logits.detach()), exact=False, on_cpu=True)
    assert find_mismatch(ModelRunner(model, SENTENCE), expected, torch.bfloat16, CPU) is None
    model.lm_head.weight.data[-1] *= -1
    assert "its logits differ" in find_mismatch(ModelRunner(model, SENTENCE), expected, torch.bfloat16, CPU)


def test_a_setting_that_acts_only_on_longer_inputs_is_found_by_the_loss(config, tmp_path, monkeypatch):
    base = write_model(tmp_path / "base", "mistral", sliding_window=32)
    change_settings(monkeypatch, lambda settings: settings.update(sliding_window=None))
    with pytest.raises(RunError, match="its loss on some examples is"):
        steadytune.train(replace(config, model_name_or_path=base, max_steps=2))


def test_a_missing_weight_is_found_though_text_never_reaches_it(config, tmp_path, monkeypatch):
    write = exporter.write_weights

    def without_a_tower_weight(folder, tensors, dtype):
        constants = dict(tensors.constants)
        del constants[next(name for name in constants if "vision_tower" in name)]
        write(folder, tensors._replace(constants=constants), dtype)

    monkeypatch.setattr(exporter, "write_weights", without_a_tower_weight)
    with pytest.raises(RunError, match=r"it lacks .*vision_tower"):
        steadytune.train(replace(config, model_name_or_path=write_family(tmp_path / "base", "gemma3"), max_steps=1))


def test_a_model_that_needs_a_gpu_goes_unchecked(monkeypatch):
    def needs_a_gpu(module, inputs):
        assert inputs[0].is_cuda

    reasons, model, checker = [], tiny_model(vocab_size=640), Checker(None, None, SENTENCE)
    monkeypatch.setattr(check, "_warn_unchecked", reasons.append)
    expected = checker.compute_reference(ModelRunner(model, SENTENCE))
    model.lm_head.register_forward_pre_hook(needs_a_gpu)
    with pytest.raises(RunError, match="it does not run"):  # It ran on the CPU as it was trained.
        check_on("cpu", model, expected)
    check_on("cpu", model, replace(expected, on_cpu=False))
    assert checker.compute_reference(ModelRunner(model, SENTENCE)) is None
    assert len(reasons) == 2


def test_a_4_bit_base_that_the_gpu_cannot_load_again_goes_unchecked(monkeypatch):
    def load(*_):
        raise RuntimeError("We encountered some issues during automatic conversion of the weights.")

    reasons, expected = [], Reference(None, exact=False, on_cpu=False)
    monkeypatch.setattr(check, "_warn_unchecked", reasons.append)
    check_on("cuda", None, expected, load)
    assert len(reasons) == 1
    with pytest.raises(RunError, match="it does not load"):
        check_on("cpu", None, expected, load)


def test_experts_that_the_host_has_no_room_for_go_unchecked(config, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(check, "available_bytes", lambda: 1000)
    steadytune.train(replace(config, model_name_or_path=write_family(tmp_path / "base", "qwen3_moe"), max_steps=1))
    assert "no room for a second copy of the experts" in capsys.readouterr().err
    assert Path(config.output_dir, "model.safetensors").exists()


def test_an_adapter_is_written_though_its_base_has_gone(config, tmp_path, monkeypatch, capsys):
    base, export = write_model(tmp_path / "base"), saving.export_run

    def without_the_base(*given):
        shutil.rmtree(base)
        return export(*given)

    monkeypatch.setattr(saving, "export_run", without_the_base)
    steadytune.train(replace(config, model_name_or_path=base, use_lora=True, max_steps=1))
    assert Path(config.output_dir, "adapter_model.safetensors").exists()
    assert "is not checked" in capsys.readouterr().err


def test_the_base_is_hashed_again_only_to_explain_a_failure(config, tmp_path, monkeypatch, capsys):
    base, export, hashes = write_model(tmp_path / "base"), saving.export_run, []
    config = replace(config, model_name_or_path=base, use_lora=True, max_steps=1)
    monkeypatch.setattr(fingerprint, "whole_digest", lambda *given: hashes.append(1) or whole_digest(*given))
    steadytune.train(config)
    assert not hashes and "not checked" not in capsys.readouterr().err

    def on_a_changed_base(*given):
        model = tiny_model()
        model.lm_head.weight.data[10:] *= -1  # Past the sample of its values.
        (base / "model.safetensors").unlink()
        model.save_pretrained(base)
        return export(*given)

    monkeypatch.setattr(saving, "export_run", on_a_changed_base)
    steadytune.train(replace(config, output_dir=tmp_path / "changed"))
    assert hashes and "no longer holds the model" in capsys.readouterr().err


@pytest.mark.parametrize("on_the_device", ["passes", "differs", "runs out of memory"])
def test_the_check_tries_the_runs_device_first_and_only_the_cpu_fails_an_export(monkeypatch, on_the_device):
    model, compute_logits, devices = tiny_model(vocab_size=640), check_batch.compute_logits, []
    expected = Reference(ModelRunner(model, SENTENCE).run(), exact=True, on_cpu=False)

    def with_a_gpu(model, ids, overrides, dtype, device):
        devices.append(device.type)
        if device.type == "cuda" and on_the_device == "runs out of memory":
            raise torch.OutOfMemoryError
        return compute_logits(model, ids, overrides) * (
            -1 if device.type == "cuda" and on_the_device == "differs" else 1
        )

    monkeypatch.setattr(check_batch, "compute_logits", with_a_gpu)
    check_on("cuda", model, expected)
    assert devices[0] == "cuda" and ("cpu" in devices) == (on_the_device != "passes")
    model.lm_head.weight.data[-1] *= -1
    with pytest.raises(RunError, match="its logits differ"):
        check_on("cuda", model, expected)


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
    torch.testing.assert_close(check_batch.compute_logits(model, ids, {}), expected, atol=1e-4, rtol=1e-4)


def test_the_check_computes_in_fp32_and_upcasts_no_weight_for_good():
    model = tiny_model(tie_word_embeddings=True, vocab_size=640).bfloat16()
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    logits = check_batch.compute_logits(model, PROBE, {})
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses
    assert model.dtype == torch.bfloat16
    torch.testing.assert_close(logits, model.float()(PROBE).logits)


def test_every_tensor_is_copied_to_the_device_and_stays_on_the_host():
    model, meta = tiny_model(vocab_size=640).bfloat16(), torch.device("meta")
    with check_batch._OneWeightAtATime(model, {}, torch.float32, meta):
        logits = model(input_ids=PROBE.to(meta)).logits
        assert model.model.rotary_emb.inv_freq.clone().is_meta
    assert (logits.device, logits.dtype) == (meta, torch.float32)
    assert not any(each.is_meta for each in (*model.parameters(), *model.buffers()))


@pytest.mark.full
@pytest.mark.parametrize("name", ["EleutherAI/pythia-70m", "distilbert/distilgpt2"])
def test_real_weights_that_rounding_moves_far_still_pass(config, name):
    """Both have logits far from zero, where bf16's steps are large."""
    flags = {"max_steps": 1, "gradient_accumulation_steps": 1, "learning_rate": 1e-5, "bf16": True}
    steadytune.train(replace(config, model_name_or_path=name, use_lora=True, merge_lora=True, **flags))
    assert Path(config.output_dir, "merged", "model.safetensors").exists()
