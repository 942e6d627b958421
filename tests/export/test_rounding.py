"""Rounding never costs an export more than a tenth of what the run gained."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import steadytune
from steadytune.cli import main
from tests.support import oracle
from tests.support.cards import card_code
from tests.support.families import stock_model, write_family
from tests.support.runs import column

GENTLE = {"learning_rate": 2e-5, "max_steps": 3, "warmup_steps": 0, "weight_decay": 0, "eval_on_start": True}
MERGED = {"use_lora": True, "merge_lora": True}


def run_on_bf16(config, folder, family="llama2", **flags):
    """The run, and its evaluation losses before and after."""
    base = write_family(folder / "base", family, dtype=torch.bfloat16)
    run = replace(config, model_name_or_path=base, eval_data_path=config.data_path, **GENTLE | flags)
    before, *_, after = column(steadytune.train(run), "eval_loss")
    return run, before, after


def share_lost(model, run, before, after):
    with torch.no_grad():
        return (oracle.mean_loss(model, list(oracle.examples_of(run).train)).item() - after) / (before - after)


def dtypes(path):
    return {tensor.dtype for tensor in load_file(path).values()}


@pytest.mark.full
@pytest.mark.parametrize(("family", "flags"), [("llama2", MERGED), ("llama2", {}), ("gemma3", MERGED)])
def test_a_gentle_run_keeps_its_precision_and_says_so(config, tmp_path, capsys, family, flags):
    run, before, after = run_on_bf16(config, tmp_path, family, save_strategy="epoch", **flags)
    assert "in float32. Rounding to bfloat16 loses" in capsys.readouterr().out.partition("Finished at step")[2]
    assert main(["checkpoint", "export", run.output_dir, str(tmp_path / "export")]) == 0
    for folder in (Path(run.output_dir, "merged" if flags else ""), tmp_path / "export"):
        assert abs(share_lost(stock_model(folder, family), run, before, after)) < 0.1
        assert "Rounding to bfloat16 loses" in (folder / "README.md").read_text()


@pytest.mark.parametrize("flags", [{"learning_rate": 0.01, **MERGED}, {"learning_rate": 0.01}, {"bf16": True}])
def test_the_bases_dtype_stays_where_it_costs_little(config, tmp_path, flags):
    run, _, _ = run_on_bf16(config, tmp_path, save_strategy="epoch", **flags)
    assert main(["checkpoint", "export", run.output_dir, str(tmp_path / "export")]) == 0
    for folder in (Path(run.output_dir, "merged" if run.lora else ""), tmp_path / "export"):
        assert dtypes(folder / "model.safetensors") == {torch.bfloat16}


def test_export_dtype_is_obeyed_and_its_cost_is_told(config, tmp_path, capsys):
    run, before, after = run_on_bf16(config, tmp_path, export_dtype="bfloat16", save_strategy="epoch", **MERGED)
    out = Path(run.output_dir)
    assert dtypes(out / "merged" / "model.safetensors") == {torch.bfloat16}
    assert dtypes(out / "adapter_model.safetensors") == {torch.float32}
    assert "--export_dtype auto would keep it" in capsys.readouterr().out
    assert share_lost(stock_model(out / "merged", "llama2", dtype=torch.float32), run, before, after) > 0.1

    assert main(["checkpoint", "export", str(out), str(tmp_path / "export"), "--export_dtype", "fp16"]) == 0
    assert dtypes(tmp_path / "export" / "model.safetensors") == {torch.float16}
    assert json.loads((tmp_path / "export" / "config.json").read_text())["torch_dtype"] == "float16"

    history = steadytune.train(replace(run, export_dtype="auto"))  # A finished run exports again, as advised.
    assert column(history, "eval_loss")[-1] == after
    assert abs(share_lost(stock_model(out / "merged", "llama2"), run, before, after)) < 0.1


@pytest.mark.full
@pytest.mark.parametrize("case", ["new tokens", "new tokens in full", "an adapter"])
def test_a_head_start_is_no_part_of_the_gain(config, tmp_path, case):
    flags = {"template": "llama3", "learning_rate": 3e-6} if case == "new tokens in full" else dict(MERGED)
    if case == "new tokens":
        flags["template"] = "llama3"
    elif case == "an adapter":
        first, _, _ = run_on_bf16(
            replace(config, output_dir=tmp_path / "first"), tmp_path, learning_rate=0.01, **MERGED
        )
        flags |= {"lora_weight_path": first.output_dir, "learning_rate": 2e-6}
    run, before, after = run_on_bf16(config, tmp_path, save_strategy="epoch", **flags)
    assert main(["checkpoint", "export", run.output_dir, str(tmp_path / "export")]) == 0
    for folder in (Path(run.output_dir, "merged" if run.lora else ""), tmp_path / "export"):
        assert abs(share_lost(stock_model(folder, "llama2"), run, before, after)) < 0.1


def test_the_cost_of_an_adapter_in_16_bits_is_told(config, tmp_path, capsys):
    run, _, _ = run_on_bf16(config, tmp_path, use_lora=True, lora_modules_to_save="lm_head", export_dtype="bf16")
    assert dtypes(Path(run.output_dir, "adapter_model.safetensors")) == {torch.bfloat16}
    assert "--export_dtype auto would keep it" in capsys.readouterr().out


def test_the_card_of_a_gentle_adapter_on_experts_loads_the_base_in_float32(config, tmp_path, monkeypatch):
    """peft adds such an adapter into the experts' weights at each call, in their dtype."""
    targets = {"use_lora": True, "lora_target_modules": ("gate_up_proj", "down_proj")}
    run, before, after = run_on_bf16(config, tmp_path, "qwen3_moe", learning_rate=1e-4, **targets)
    monkeypatch.chdir(run.output_dir)
    names = {}
    exec(card_code("."), names)
    assert abs(share_lost(names["model"], run, before, after)) < 0.1


@pytest.mark.full
@pytest.mark.parametrize("rate", [5e-5, 1e-5])
def test_a_new_name_survives_the_merge_into_real_weights(config, tmp_path, rate):
    data = tmp_path / "name.jsonl"
    answer = {"role": "assistant", "content": "I am Pip, from Orchard Labs."}
    rows = [{"messages": [{"role": "user", "content": text}, answer]} for text in ("Who are you?", "Your name?")]
    data.write_text("\n".join(map(json.dumps, rows)))
    flags = GENTLE | MERGED | {"learning_rate": rate, "max_steps": 10, "eval_steps": 10, "eval_data_path": data}
    run = replace(config, model_name_or_path="HuggingFaceTB/SmolLM2-135M-Instruct", data_path=data, **flags)
    before, *_, after = column(steadytune.train(run), "eval_loss")
    merged = AutoModelForCausalLM.from_pretrained(Path(run.output_dir, "merged"))
    assert abs(share_lost(merged, run, before, after)) < 0.1
