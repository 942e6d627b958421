"""Language models inside image-text wrappers: the language part trains, and the towers come out as they went in."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, ViTConfig

import steadytune
from steadytune import UserError
from steadytune.engines.replicated import ReplicatedEngine
from steadytune.model.architecture import read_architecture
from steadytune.model.build import trainable_meta_model
from steadytune.model.parameters import trainable_parameters
from tests.support import oracle
from tests.support.checkpoints import stopped_at
from tests.support.families import WRAPPERS, write_wrapper
from tests.support.runs import ENGINES, column, spread, train_each


@pytest.fixture(scope="module")
def wrappers(tmp_path_factory):
    return {family: write_wrapper(tmp_path_factory.mktemp(family), family) for family in WRAPPERS}


def stock(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")


def expected_run(config):
    model = stock(config.model_name_or_path)
    if config.lora:
        layers = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
        layers = [name for name in layers if "language_model" in name and "router" not in name]
        stacks = [name for name, each in model.named_parameters() if ".experts." in name and each.dim() == 3]
        torch.manual_seed(config.seed)
        model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules=layers, target_parameters=stacks))
    for name, parameter in model.named_parameters():
        if "language_model" not in name and "lm_head" not in name:
            parameter.requires_grad = False
    return oracle.train(config, model)


def short_run(config, model, out, **changes):
    flags = {"max_steps": 3, "weight_decay": 0, "gradient_accumulation_steps": 4}
    return replace(config, model_name_or_path=model, output_dir=out, **flags | changes)


def assert_keeps_the_towers(base, export):
    before, after = (load_file(Path(folder, "model.safetensors")) for folder in (base, export))
    assert after.keys() == before.keys()
    towers = [name for name in before if "language_model" not in name and "lm_head" not in name]
    assert towers and all(torch.equal(after[name], before[name]) for name in towers)
    settings = [json.loads(Path(folder, "config.json").read_text()) for folder in (base, export)]
    assert settings[0]["architectures"] == settings[1]["architectures"]


def assert_same_loss(model, expected, config):
    examples = list(oracle.examples_of(config).train)[:2]
    losses = [oracle.mean_loss(each.eval(), examples).item() for each in (model, expected)]
    assert losses[0] == pytest.approx(losses[1], abs=2e-4)


def assert_trained_as(history, expected, config):
    assert column(history) == pytest.approx(expected.losses, abs=1e-4), config
    base, out = config.model_name_or_path, Path(config.output_dir)
    whole = out / "merged" if config.lora else out
    assert_keeps_the_towers(base, whole)
    assert_same_loss(stock(whole), expected.model, config)
    if config.lora:
        adapted = PeftModel.from_pretrained(stock(base), out)
        assert all("language_model" in name for name in adapted.targeted_module_names)
        assert_same_loss(adapted, expected.model, config)


LORA = {"use_lora": True, "merge_lora": True}


@pytest.mark.full
@pytest.mark.parametrize("family", WRAPPERS)
def test_a_wrapper_matches_the_oracle_in_one_process(config, wrappers, tmp_path, capsys, family):
    for name, flags in (("full", {"sample_prompts": "hi", "sample_max_new_tokens": 2}), ("lora", LORA)):
        run = short_run(config, wrappers[family], tmp_path / name, **flags)
        assert_trained_as(steadytune.train(run), expected_run(run), run)
    assert "unpacked" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[] if name == "gemma3" else pytest.mark.full) for name in WRAPPERS]
)
def test_a_wrapper_matches_the_oracle_on_two_ranks(config, wrappers, tmp_path, family):
    plain = [
        short_run(config, wrappers[family], tmp_path, gradient_checkpointing=True, **flags) for flags in ({}, LORA)
    ]
    expected = {run.lora: expected_run(run) for run in plain}
    runs = [
        spread(replace(run, output_dir=tmp_path / f"{engine}-{run.lora}", **ENGINES[engine]), 2)
        for run in plain
        for engine in ("torch", "zero3", "fsdp")
    ]
    for run, history in zip(runs, train_each(2, runs), strict=True):
        assert_trained_as(history, expected[run.lora], run)


@pytest.mark.parametrize("flags", [{}, pytest.param(LORA, marks=pytest.mark.full)])
def test_no_engine_is_handed_a_tower(config, wrappers, tmp_path, monkeypatch, flags):
    handed, start = [], ReplicatedEngine.__init__

    def watched(engine, objective, *others):
        handed.extend(objective.state_dict())
        start(engine, objective, *others)

    monkeypatch.setattr(ReplicatedEngine, "__init__", watched)
    steadytune.train(short_run(config, wrappers["gemma4"], tmp_path / "out", max_steps=1, **flags))
    assert handed and not [name for name in handed if "vision_tower" in name or "audio_tower" in name]
    assert_keeps_the_towers(wrappers["gemma4"], tmp_path / "out" / ("merged" if flags else ""))


def test_neither_weight_decay_nor_the_precision_nor_new_tokens_touch_the_towers(config, wrappers, tmp_path):
    flags = {"weight_decay": 0.5, "bf16": True, "save_strategy": "steps", "save_steps": 2, "add_tokens": "<a>"}
    run = short_run(config, wrappers["gemma3"], tmp_path / "out", **flags)
    steadytune.train(run)
    assert_keeps_the_towers(wrappers["gemma3"], tmp_path / "out")
    # The vocabulary is a setting of the inner model, and may grow on a resume as any model's may.
    steadytune.train(stopped_at(run, 2, tmp_path / "grown", add_tokens=[f"<{letter}>" for letter in "abcdefghijkl"]))
    assert len(stock(tmp_path / "grown").get_input_embeddings().weight) > 607


def test_named_targets_spare_the_towers_layers_of_the_same_name(config, wrappers, tmp_path):
    run = short_run(config, wrappers["gemma3"], tmp_path / "out", use_lora=True, lora_target_modules="q_proj")
    steadytune.train(run)
    names = load_file(tmp_path / "out" / "adapter_model.safetensors")
    assert len(names) == 4 and all("language_model" in name for name in names)
    with pytest.raises(UserError, match="names fc1, which the language part of this model does not have"):
        steadytune.train(replace(run, output_dir=tmp_path / "other", lora_target_modules="fc1"))


def test_a_given_adapters_layers_in_the_towers_are_kept_as_they_are(config, wrappers, tmp_path):
    settings = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(stock(wrappers["gemma3"]), settings).save_pretrained(tmp_path / "adapter")
    flags = {"lora_weight_path": tmp_path / "adapter", "weight_decay": 0.5}
    steadytune.train(short_run(config, wrappers["gemma3"], tmp_path / "out", **flags))
    before, after = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("adapter", "out"))
    assert after.keys() == before.keys() and any("vision_tower" in name for name in before)
    assert all(torch.equal(after[name], before[name]) == ("vision_tower" in name) for name in before)


def test_an_adapter_made_on_the_language_part_alone_goes_on_there(config, wrappers, tmp_path):
    settings = LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(wrappers["qwen3_5"]), settings)
    adapted.save_pretrained(tmp_path / "adapter")
    run = short_run(config, wrappers["qwen3_5"], tmp_path / "out", lora_weight_path=tmp_path / "adapter")
    assert column(steadytune.train(run)) == pytest.approx(oracle.train(run, adapted).losses, abs=1e-4)


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_model_without_a_language_part_is_refused_in_one_line(config, tokenizer, tmp_path, dry_run):
    ViTConfig().save_pretrained(tmp_path / "vit")
    tokenizer.save_pretrained(tmp_path / "vit")
    with pytest.raises(UserError, match=r"^vit is not a causal language model.{,60}$"):
        steadytune.train(replace(config, model_name_or_path=tmp_path / "vit", dry_run=dry_run))


@pytest.mark.parametrize(
    "family",
    [
        "llava_next",
        *(
            pytest.param(name, marks=pytest.mark.full)
            for name in ("gemma3", "qwen3_5", "qwen3_5_moe", "mistral3", "qwen2_5_vl", "llama4")
        ),
    ],
)
def test_at_full_size_only_the_language_part_trains_and_peft_finds_the_same_layers(config, tokenizer, tmp_path, family):
    """peft shortens a long list of targets to endings, which must not match a tower's layers or a router."""
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    config = replace(config, model_name_or_path=tmp_path)
    architecture = read_architecture(config)
    whole = trainable_parameters(trainable_meta_model(config, architecture, tokenizer))
    assert all("language_model" in name or "lm_head" in name for name in whole)

    adapted = trainable_meta_model(replace(config, use_lora=True), architecture, tokenizer)
    adapted.active_peft_config.save_pretrained(tmp_path)
    with torch.device("meta"):
        base = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family))
    names = trainable_parameters(get_peft_model(base, LoraConfig.from_pretrained(tmp_path))).keys()
    assert names == trainable_parameters(adapted).keys()
    assert all("language_model" in name and ".gate." not in name and ".router." not in name for name in names)
