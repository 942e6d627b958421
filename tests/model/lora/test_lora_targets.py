"""LoRA reaches every family whole: which matrices get an adapter, and what stock peft makes of the result."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import steadytune
from steadytune import UserError
from steadytune.model.lora.attach import add_adapter
from tests.support import oracle
from tests.support.checkpoints import on, stopped_at
from tests.support.families import EXPERTS, FAMILIES, stock_model, write_family
from tests.support.rows import write_rows
from tests.support.runs import ENGINES, TINY, assert_follows, column, spread, tiny_model, train_each
from tests.support.tokenizers import byte_level_tokenizer
from tests.support.transforms import recomputation_of

SEVEN = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def some_by_default(names, *default):
    return [pytest.param(name, marks=[] if name in default else pytest.mark.full) for name in names]


def family_run(config, folder, family, tokenizer=None, **changes):
    base = write_family(folder / family, family, tokenizer=tokenizer)
    return replace(config, model_name_or_path=base, **{"use_lora": True, "max_steps": 2, "weight_decay": 0} | changes)


def planned(output, label):
    line = re.search(rf"^{label} +(?:rank \d+ on )?(.*)", output, re.MULTILINE)
    return set(line[1].split(", ")) if line else set()


def adapted_matrices(model):
    return {name.removesuffix(".weight") for name in (*model.targeted_module_names, *model.targeted_parameter_names)}


def in_block(name):
    return re.sub(r".*?\.\d+\.", "", name, count=1)


@pytest.mark.parametrize("family", some_by_default(FAMILIES, "gemma4", "nemotron_h"))
def test_default_lora_reaches_the_whole_model_and_nothing_is_lost(config, tmp_path, capsys, family):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens([f"<{number}>" for number in range(TINY["vocab_size"] - len(tokenizer))])
    flags = {"add_tokens": "Steady small", "merge_lora": True, "learning_rate": 0.02, "warmup_steps": 0}
    data = tmp_path / "rows.jsonl"
    rows = [{"instruction": f"who is Steady small {number}", "output": "I am Steady small"} for number in range(3)]
    config = replace(config, data_path=write_rows(data, rows))
    evaluation = {"eval_data_path": config.data_path, "eval_strategy": "steps", "eval_steps": 2}
    config = family_run(config, tmp_path, family, tokenizer, **flags, **evaluation)
    history, out = steadytune.train(config), Path(config.output_dir)
    plan = capsys.readouterr().out

    base = stock_model(config.model_name_or_path, family)
    matrices = {
        name.removesuffix(".weight")
        for name, parameter in base.named_parameters()
        if parameter.dim() > 1 and re.search(r"\.\d+\.", name) and not re.search("bias|tower|visual", name)
    }
    vocabulary = len(AutoTokenizer.from_pretrained(out))
    assert vocabulary > TINY["vocab_size"]
    base.resize_token_embeddings(vocabulary, mean_resizing=False)
    adapted = PeftModel.from_pretrained(base, out)
    chosen = adapted_matrices(adapted)
    assert planned(plan, "Adapter") == set(map(in_block, chosen))
    assert planned(plan, "Left out") == set(map(in_block, matrices - chosen))
    assert all(re.search(r"\.gate$|router|conv|out_proj|dt_proj|A_log", name) for name in matrices - chosen)
    assert not any(re.search(r"\.gate$|router|tower|visual", name) for name in chosen)
    assert all(each.abs().max() > 0 for name, each in adapted.named_parameters() if "lora_B" in name)

    merged = stock_model(out / "merged", family)
    examples = list(oracle.examples_of(config).eval)
    for model in (adapted, merged):
        model.config.output_router_logits = False  # The balancing loss is no part of eval_loss.
        if family != "dynamic_rope":  # Its stock model remembers the longest example so far.
            assert oracle.mean_loss(model, examples).item() == pytest.approx(history[-1]["eval_loss"], abs=2e-4)

    untrained = replace(config, learning_rate=1e-12, max_steps=1, merge_lora=False, output_dir=tmp_path / "untrained")
    steadytune.train(untrained)
    before, after = (load_file(Path(run.output_dir, "adapter_model.safetensors")) for run in (untrained, config))
    rows = [name for name in after if "trainable_tokens" in name]
    tables = [name for name, each in merged.named_parameters() if each.shape[:1] == (vocabulary,)]
    assert len(rows) >= len(tables) and all((after[name] - before[name]).abs().max() > 1e-3 for name in rows)

    files = [load_file(Path(folder, "model.safetensors")) for folder in (config.model_name_or_path, out / "merged")]
    assert files[0].keys() == files[1].keys()


@pytest.mark.parametrize("family", some_by_default(["qwen3_moe", "glm4_moe"], "qwen3_moe"))
def test_the_usual_seven_names_train_as_in_stock_peft(config, tmp_path, family):
    config = family_run(config, tmp_path, family, lora_target_modules=SEVEN)
    base = AutoModelForCausalLM.from_pretrained(config.model_name_or_path)
    torch.manual_seed(config.seed)
    stock = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules=list(SEVEN)))
    assert_follows(steadytune.train(config), oracle.train(config, stock), config)


@pytest.mark.parametrize(
    ("family", "flags", "experts"),
    [
        ("gpt_oss", {"lora_target_modules": SEVEN}, {"gate_up_proj", "down_proj"}),
        ("qwen3_5_moe", {"lora_target_modules": SEVEN, "lora_dropout": 0.1}, {"gate_up_proj", "down_proj"}),
        ("gemma4", {"lora_target_modules": ("q_proj", "v_proj")}, set()),
        ("glm4_moe", {"lora_target_parameters": "mlp.experts.down_proj"}, {"down_proj"}),
        ("glm4_moe", {"lora_target_parameters": "none", "use_dora": True}, set()),
        ("falcon_h1", {"q_lora": True}, set()),
    ],
)
def test_the_plan_shows_which_experts_the_flags_adapt(config, tmp_path, capsys, family, flags, experts):
    steadytune.train(family_run(config, tmp_path, family, dry_run=True, **flags))
    kinds = planned(capsys.readouterr().out, "Adapter")
    assert "self_attn.q_proj" in kinds
    assert {kind.rpartition(".")[2] for kind in kinds if re.search(r"\bexperts", kind)} == experts


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("gpt_oss", {"use_dora": True}, "leave them out with --lora_target_parameters none"),
        ("gpt_oss", {"lora_target_parameters": "q_proj.weight"}, "this model has mlp.experts.down_proj, "),
        ("falcon_h1", {"lora_target_modules": "out_proj"}, "--lora_target_modules names mamba.out_proj"),
        ("llama2", {"lora_target_modules": "mlp"}, "cannot adapt the layers of --lora_target_modules"),
    ],
)
def test_the_dry_run_refuses_with_the_flag_to_change(config, tmp_path, family, flags, message):
    with pytest.raises(UserError, match=message):
        steadytune.train(family_run(config, tmp_path, family, dry_run=True, **flags))


def test_experts_that_are_left_out_stay_out_when_stock_peft_loads_the_adapter(config, tmp_path):
    """On some models peft takes `gate_proj` for the experts' matrices too, so the saved names must be longer."""
    config = family_run(config, tmp_path, "glm4_moe", lora_target_parameters="none", max_steps=1)
    steadytune.train(config)
    adapted = PeftModel.from_pretrained(stock_model(config.model_name_or_path, "glm4_moe"), config.output_dir)
    assert "mlp.shared_experts.gate_proj" in map(in_block, adapted_matrices(adapted))
    assert not adapted.targeted_parameter_names

    onward = replace(config, lora_weight_path=config.output_dir, output_dir=tmp_path / "onward", dry_run=True)
    steadytune.train(replace(onward, lora_target_modules=SEVEN))
    with pytest.raises(UserError, match="on other layers than those of --lora_target_modules"):
        steadytune.train(replace(onward, lora_target_modules=SEVEN, lora_target_parameters=()))


def test_beside_experts_the_linear_layers_keep_their_dropout(config):
    adapted = add_adapter(tiny_model("mixtral", **EXPERTS), replace(config, lora_r=2, lora_dropout=0.5), [])
    dropouts = [name for name, module in adapted.named_modules() if getattr(module, "p", None) == 0.5]
    assert len(dropouts) == 2 * 4 and all("self_attn" in name for name in dropouts)


def test_no_block_keeps_a_copy_of_its_experts_for_the_backward_pass(config):
    adapted = add_adapter(tiny_model("mixtral", **EXPERTS), replace(config, lora_r=2), [])
    shapes = set()
    recomputation_of(adapted)  # With no fused kernel, so that the stacks are merged.
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: shapes.add(tuple(each.shape)) or each, lambda each: each
    ):
        adapted(input_ids=torch.arange(9)[None])
    assert shapes and not {(3, 80, 32), (3, 32, 80), (3, 32, 40), (3, 40, 32)} & shapes


@pytest.mark.full
@pytest.mark.parametrize("family", ["gpt_oss", "gemma4"])
def test_adapted_experts_train_sharded_and_resume_across_engines(config, tmp_path, family):
    config = family_run(config, tmp_path, family, max_steps=3, save_strategy="steps", save_steps=1)
    expected = column(steadytune.train(config))
    by_matrix = '{"zero_optimization": {"stage": 3, "stage3_max_live_parameters": 100}}'
    runs = [spread(replace(config, output_dir=tmp_path / "by-matrix", deepspeed=by_matrix), 2)]
    for engine in ("zero3", "fsdp"):
        runs.append(spread(replace(config, output_dir=tmp_path / engine, merge_lora=True, **ENGINES[engine]), 2))
        runs.append(stopped_at(config, 1, tmp_path / f"{engine}-resumed", gradient_checkpointing=True, **on(engine)))
    for run, history in zip(runs, train_each(2, runs), strict=True):
        assert column(history) == pytest.approx(expected, abs=1e-4), run
