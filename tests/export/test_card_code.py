"""The code on an export's card, run as it is printed, gives the run's last evaluation loss."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

import steadytune
from tests.support import oracle
from tests.support.cards import losses_by_cards
from tests.support.families import FAMILIES, write_family
from tests.support.quantized import write_quantized
from tests.support.runs import column, write_chats

LORA = {"use_lora": True}
NEW_TOKENS = {"use_lora": True, "add_tokens": [f"<{letter}>" for letter in "abcdefghijkl"]}
# On a GPU, transformers keeps these bases quantized unless it is told otherwise. A CPU does so with this.
# Some CPUs have a 4-bit kernel of their own, which takes no matrices as small as these.
AS_ON_A_GPU = """
import bitsandbytes
bitsandbytes.nn.modules.has_avx512bf16 = lambda: False
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
FineGrainedFP8HfQuantizer.validate_environment = lambda *_, **__: None
"""


def assert_cards_give_the_loss(config, tmp_path, cases):
    """`cases` has a base and flags under each name."""
    held_out = write_chats(tmp_path / "held_out.jsonl", 3, seed=1)
    flags = {"max_steps": 3, "warmup_steps": 0, "learning_rate": 0.02, "gradient_accumulation_steps": 2}
    jobs, wanted = {}, {}
    for name, (base, own) in cases.items():
        run = replace(
            config, model_name_or_path=base, output_dir=tmp_path / name, eval_data_path=held_out, **flags | own
        )
        history = steadytune.train(replace(run, eval_on_start=True))
        first, *_, last = column(history, "eval_loss")
        tolerance = 0.02 if "16-bit" in str(base) else 2e-4  # The card's code computes in the base's dtype.
        assert abs(first - last) > 5 * tolerance, name
        for folder in (tmp_path / name, *([tmp_path / name / "merged"] if run.merge_lora else [])):
            jobs[folder], wanted[folder] = list(oracle.examples_of(run).eval), pytest.approx(last, abs=tolerance)
    losses = dict(zip(jobs, losses_by_cards(tmp_path, jobs.items(), AS_ON_A_GPU), strict=True))
    assert not [f"{folder}: {loss}, not {wanted[folder]}" for folder, loss in losses.items() if loss != wanted[folder]]


def quantized_cases(folder, *kinds):
    return {kind: (write_quantized(folder / f"{kind}-16-bit", kind), LORA) for kind in kinds}


def hard_cases(folder):
    wrapper, mixture = (write_family(folder / f"{family}-base", family) for family in ("qwen3_5", "qwen3_moe"))
    cases = {"wrapper": (wrapper, NEW_TOKENS), "qlora": (mixture, {"q_lora": True})}
    return cases | quantized_cases(folder, "fp8_experts", "mxfp4")


def every_family(folder, flags):
    # The stock model keeps dynamic RoPE's scaling from one example to the next, unless the lengths stay in its context.
    changes = {"dynamic_rope": {"max_position_embeddings": 256}}
    return {name: (write_family(folder / f"{name}-base", name, **changes.get(name, {})), flags) for name in FAMILIES}


def every_quantized_base(folder):
    cases = quantized_cases(folder, "mxfp4", "fp8_experts", "fp8_by_tensor", "fp8_partial", "four_bit")
    for name, (base, _) in list(cases.items()):
        cases[f"{name}-merged"] = (base, {"q_lora": True, "merge_lora": True})
        if name != "four_bit":
            cases[f"{name}-full"] = (base, {})
    return cases


CASE_WRITERS = {
    "hard": hard_cases,
    "full": partial(every_family, flags={}),
    "lora": partial(every_family, flags=LORA),
    "tokens": partial(every_family, flags=NEW_TOKENS),
    "qlora": partial(every_family, flags={"q_lora": True}),
    "quantized": every_quantized_base,
}


@pytest.mark.full
@pytest.mark.parametrize("cases", CASE_WRITERS)
def test_the_cards_code_gives_the_runs_loss(config, tmp_path, cases):
    assert_cards_give_the_loss(config, tmp_path, CASE_WRITERS[cases](tmp_path))


def test_an_adapter_brings_a_base_that_transformers_would_misread(config, tmp_path):
    for kind, brings in (("fp8_partial", True), ("fp8_experts", False)):
        base = write_quantized(tmp_path / kind, kind)
        steadytune.train(replace(config, model_name_or_path=base, output_dir=base / "out", max_steps=1, **LORA))
        assert (base / "out" / "base" / "model.safetensors").exists() == brings


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", pytest.param("qwen3_5_moe", marks=pytest.mark.full)])
def test_pefts_one_call_loader_is_right_or_raises(config, tmp_path, family):
    config = replace(config, model_name_or_path=write_family(tmp_path / "base", family), max_steps=3, **LORA)
    history = steadytune.train(replace(config, eval_data_path=config.data_path))
    names = load_file(Path(config.output_dir, "adapter_model.safetensors"))
    assert all(name.startswith("base_model.model.model.language_model.") for name in names)  # As vLLM maps them.
    if family != "gemma3":
        with pytest.raises(ValueError, match=r"not found|No target"):
            AutoPeftModelForCausalLM.from_pretrained(config.output_dir)
        steadytune.train(replace(config, lora_weight_path=config.output_dir, output_dir=tmp_path / "on", max_steps=1))
        return
    with torch.no_grad():
        loss = oracle.mean_loss(
            AutoPeftModelForCausalLM.from_pretrained(config.output_dir), oracle.examples_of(config).train
        )
    assert loss.item() == pytest.approx(column(history, "eval_loss")[-1], abs=1e-4)
