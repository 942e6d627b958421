"""Bases that are published in MXFP4, FP8 or bitsandbytes' 4 bits, as tiny checkpoints in the published layouts."""

import io
import json
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import steadytune
from steadytune import UserError
from steadytune.cli import main
from tests.support.families import write_family
from tests.support.probes import train_and_probe
from tests.support.quantized import LAYOUTS, publish, tensors
from tests.support.runs import column, write_model
from tests.support.tokenizers import byte_level_tokenizer

QUICK = {"max_steps": 2, "gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 2}
IDS = torch.arange(0, 600, 20)[None]


def chat(folder, capsys, monkeypatch):
    capsys.readouterr()
    monkeypatch.setattr("sys.stdin", io.StringIO("who are you\n"))
    assert main(["chat", str(folder), "--max_new_tokens", "6"]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("gpt_oss", True),
        ("mistral3", False),
        *(pytest.param(each, each != "gpt_oss", marks=pytest.mark.full) for each in LAYOUTS),
    ],
)
def test_a_widened_base_trains_and_exports_as_its_16_bit_twin(config, tmp_path, capsys, monkeypatch, family, lora):
    plain = write_family(tmp_path / "plain", family, dtype=torch.bfloat16, intermediate_size=32)
    unused = {"model.layers.46.eh_proj.weight": torch.rand(32, 64).bfloat16()}
    save_file(tensors(plain) | unused, plain / "model.safetensors")
    base = publish(plain, tmp_path / "base", *LAYOUTS[family])
    config = replace(config, use_lora=lora, merge_lora=lora, **QUICK)
    expected = steadytune.train(replace(config, model_name_or_path=plain, output_dir=tmp_path / "twin"))
    assert column(steadytune.train(replace(config, model_name_or_path=base))) == column(expected)
    assert chat(tmp_path / "out", capsys, monkeypatch) == chat(tmp_path / "twin", capsys, monkeypatch)

    assert main(["checkpoint", "export", config.output_dir, str(tmp_path / "export")]) == 0
    whole = "merged" if lora else ""
    for folder in (tmp_path / "out" / whole, tmp_path / "export"):
        torch.testing.assert_close(tensors(folder), tensors(tmp_path / "twin" / whole), atol=0, rtol=0)
        settings = json.loads((folder / "config.json").read_text())
        assert "quantization_config" not in settings and settings["torch_dtype"] == "bfloat16"
        assert "16-bit" in (folder / "README.md").read_text()


def test_other_quantizations_are_refused(config, tmp_path):
    def with_another_scale(name, tensor):
        if name.endswith("up_proj.weight"):
            return {name: tensor.to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(2.0)}, tensor
        return None

    plain = write_model(tmp_path / "plain")
    base = publish(plain, tmp_path / "gptq", lambda *_: None, {"quant_method": "gptq"})
    with pytest.raises(UserError, match="quantized with gptq"):
        steadytune.train(replace(config, model_name_or_path=base, dry_run=True))
    base = publish(plain, tmp_path / "fp8", with_another_scale, {"quant_method": "fp8"})
    with pytest.raises(UserError, match="no scale that transformers can read"):
        steadytune.train(replace(config, model_name_or_path=base))


@pytest.mark.parametrize(
    "settings",
    [
        {
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": True,
            "llm_int8_skip_modules": ["lm_head", "o_proj"],
        },
        pytest.param({"bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": "bfloat16"}, marks=pytest.mark.full),
    ],
)
def test_a_4_bit_base_trains_as_qlora_on_its_own_values(config, tmp_path, capsys, monkeypatch, settings):
    plain, base = write_model(tmp_path / "plain", hidden_size=64, intermediate_size=64), tmp_path / "base"
    quantization = BitsAndBytesConfig(load_in_4bit=True, **settings)
    AutoModelForCausalLM.from_pretrained(plain, quantization_config=quantization).save_pretrained(base)
    byte_level_tokenizer().save_pretrained(base)
    config = replace(config, model_name_or_path=base, **QUICK)
    with pytest.raises(UserError, match="Give --q_lora"):
        steadytune.train(replace(config, dry_run=True))

    _, trained = train_and_probe(replace(config, use_lora=True, merge_lora=True), IDS)
    out = tmp_path / "out"
    assert json.loads((out / "checkpoint-2" / "manifest.json").read_text())["base"]["quantized"]
    stock = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base).dequantize(), out)
    torch.testing.assert_close(stock(input_ids=IDS).logits, trained, atol=1e-4, rtol=0)
    merged = AutoModelForCausalLM.from_pretrained(out / "merged")
    torch.testing.assert_close(merged(IDS).logits, trained, atol=1e-4, rtol=0)
    assert tensors(out / "merged").keys() == tensors(plain).keys()
    assert chat(out, capsys, monkeypatch) == chat(out / "merged", capsys, monkeypatch)
