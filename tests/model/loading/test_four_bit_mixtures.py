"""Mixtures of experts that are published in bitsandbytes' 4 bits."""

import json
from dataclasses import replace

import pytest
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import steadytune
from steadytune import UserError
from steadytune.cli import main
from steadytune.model.loading import fetch
from tests.support.families import write_family
from tests.support.quantized import tensors
from tests.support.runs import column
from tests.support.tokenizers import byte_level_tokenizer


@pytest.fixture
def base(tmp_path):
    """As transformers 5 saves it: the linear layers in 4 bits, and the experts as they were."""
    plain, base = write_family(tmp_path / "plain", "qwen3_moe", hidden_size=64), tmp_path / "base"
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    AutoModelForCausalLM.from_pretrained(plain, quantization_config=quantization).save_pretrained(base)
    byte_level_tokenizer().save_pretrained(base)
    return base


def quantize_experts(base):
    """As transformers 4 saved them, each matrix as a layer of its own."""
    from bitsandbytes.functional import quantize_4bit

    stored = tensors(base)
    for name in [name for name in stored if ".experts." in name]:
        stored[name], state = quantize_4bit(stored[name], quant_type="nf4")
        stored |= {f"{name}.{part}": value for part, value in state.as_dict(packed=True).items()}
    save_file(stored, base / "model.safetensors", {"format": "pt"})
    return list(stored)


def test_4_bit_experts_are_refused_by_the_index_or_the_header(config, base, capsys):
    names = quantize_experts(base)
    with pytest.raises(RuntimeError):  # Once it loads them, let them train.
        AutoModelForCausalLM.from_pretrained(base)
    config = replace(config, model_name_or_path=base)
    with pytest.raises(UserError, match="holds its experts in bitsandbytes' 4 bits"):
        steadytune.train(replace(config, q_lora=True, dry_run=True))

    (base / "model.safetensors").unlink()
    index = {"metadata": {}, "weight_map": dict.fromkeys(names, "model-00001-of-00001.safetensors")}
    (base / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(UserError, match="holds its experts in bitsandbytes' 4 bits"):
        steadytune.train(config)  # And it is not first told to give --q_lora.
    assert main(["eval", str(base), "--data_path", str(config.data_path[0])]) == 2
    assert "holds its experts in bitsandbytes' 4 bits" in capsys.readouterr().err


def test_a_4_bit_mixture_whose_experts_are_not_quantized_trains(config, base):
    assert len(column(steadytune.train(replace(config, model_name_or_path=base, q_lora=True, max_steps=1)))) == 1


@pytest.mark.full
def test_the_names_in_a_single_file_on_the_hub_are_read_without_it(tmp_path):
    assert "embed_out.weight" in fetch.stored_names("EleutherAI/pythia-70m", str(tmp_path), None)
    assert not list(tmp_path.glob("*/snapshots/*/*.safetensors"))
