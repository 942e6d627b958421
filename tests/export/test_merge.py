"""Merged models against stock peft running the adapter beside the base."""

import json
from dataclasses import replace

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from steadytune.cli import main
from tests.support.probes import train_and_probe
from tests.support.runs import write_model

IDS = torch.arange(0, 607, 5)[None]  # LoRA on the embedding changes only the rows of tokens that it has seen.

# The flags, and whether the merge of a tied base stays tied.
CASES = {
    "head": ({"lora_target_modules": ("q_proj", "lm_head")}, False),
    "embedding": ({"lora_target_modules": ("embed_tokens",)}, False),
    "both": ({"lora_target_modules": ("embed_tokens", "lm_head")}, False),
    "whole_head": ({"lora_modules_to_save": ("lm_head", "post_attention_layernorm")}, False),
    "whole_block_part": ({"lora_target_modules": ("q_proj",), "lora_modules_to_save": ("mlp",)}, True),
    "token_rows": ({"use_special_tokens": True}, True),
    "dora_rslora": ({"use_dora": True, "use_rslora": True}, True),
}


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.mark.full
@pytest.mark.parametrize("case", CASES)
def test_the_merge_of_a_tied_model_computes_what_was_trained(config, tied, tmp_path, case):
    flags, stays_tied = CASES[case]
    saving = {"max_steps": 2, "save_strategy": "steps", "save_steps": 2, "learning_rate": 0.02}
    config = replace(config, model_name_or_path=tied, use_lora=True, merge_lora=True, **saving, **flags)
    _, trained = train_and_probe(config, IDS)
    out = tmp_path / "out"
    assert main(["checkpoint", "export", str(out), str(tmp_path / "export")]) == 0
    assert (trained[..., :607] - AutoModelForCausalLM.from_pretrained(tied)(IDS).logits).abs().max() > 0.1
    probe = AutoPeftModelForCausalLM.from_pretrained(out)(input_ids=IDS).logits
    torch.testing.assert_close(probe, trained, atol=1e-4, rtol=0)
    for folder in (out / "merged", tmp_path / "export"):
        torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder)(IDS).logits, trained, atol=1e-4, rtol=0)
        assert json.loads((folder / "config.json").read_text())["tie_word_embeddings"] == stays_tied
