"""Every causal model of the installed transformers trains to the stock loss and exports, or is refused at the start."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import steadytune
from steadytune import UserError
from tests.support import oracle
from tests.support.every_model import tiny_causal_model
from tests.support.runs import column
from tests.support.tokenizers import byte_level_tokenizer

# AutoModelForCausalLM saves the first two as their text part, which it cannot load again. The rest see later tokens.
REFUSED = ("emu3", "mllama", "cpmant", "xlm", "xlnet")
# For these, shrinking the default configuration gives no tiny model that runs. Any other that gives none fails.
NO_TINY_MODEL = """blt cohere_compass_text dbrx dots3_note dots3_note_text gemma3n gemma4_assistant
gemma4_unified_assistant kolibri1_1 musicgen musicgen_melody qwen4_exp qwen4_exp_text reformer roc_bert xmod zamba"""
MODEL_TYPES = [name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if name not in NO_TINY_MODEL.split()]


class NextTokenLoss(torch.nn.Module):
    """Some models' own loss does not shift the labels, and some need a cache that a tiny model cannot have."""

    def __init__(self, folder):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")

    def forward(self, input_ids, labels):
        logits = self.model(input_ids=input_ids, use_cache=False).logits
        return SimpleNamespace(loss=F.cross_entropy(logits[0, :-1], labels[0, 1:].long()))


def tensor_names(folder):
    with safe_open(Path(folder, "model.safetensors"), "pt") as file:
        return set(file.keys())


def test_nine_in_ten_model_types_are_tried():
    assert len(MODEL_TYPES) >= 0.9 * len(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


@pytest.mark.full
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_step_and_an_export(config, tmp_path, model_type):
    base = tmp_path / "base"
    tiny_causal_model(model_type).bfloat16().save_pretrained(base)  # As most are published.
    byte_level_tokenizer().save_pretrained(base)
    config = replace(config, model_name_or_path=base, max_steps=1, gradient_accumulation_steps=3)
    if model_type in REFUSED:
        with pytest.raises(UserError):
            steadytune.train(config)
        assert not Path(config.output_dir, "trainer_state.json").exists()
        return
    history = steadytune.train(config)
    expected = oracle.train(config, NextTokenLoss(base))
    assert column(history) == pytest.approx(expected.losses, abs=1e-4)
    assert column(history, "grad_norm") == pytest.approx(expected.norms, rel=2e-3)
    assert tensor_names(config.output_dir) >= tensor_names(base)
