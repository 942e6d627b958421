"""Adapters that were trained before, and LoRA's variants, against stock peft."""

import io
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, IA3Config, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import steadytune
from steadytune import UserError
from steadytune.cli import main
from tests.support import oracle
from tests.support.checkpoints import on, stopped_at
from tests.support.runs import ENGINES, assert_follows, column, spread, train_each, write_model
from tests.support.tokenizers import byte_level_tokenizer

UNUSUAL = {
    "r": 3,
    "lora_alpha": 5,
    "target_modules": r".*\.(v_proj|down_proj)",
    "rank_pattern": {"down_proj": 5},
    "modules_to_save": ["post_attention_layernorm"],
    "use_rslora": True,
}
SAVING = {"save_strategy": "steps", "save_steps": 2}


@pytest.fixture
def config(config):
    return replace(config, max_steps=3, weight_decay=0)


def write_adapter(folder, base, rows=None, **settings):
    """With random values, as if it had been trained."""
    model = AutoModelForCausalLM.from_pretrained(base)
    torch.manual_seed(1)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def adapter(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    write_adapter(folder, llama, **UNUSUAL)
    return folder


def stock_run(config, adapter):
    model = AutoModelForCausalLM.from_pretrained(config.model_name_or_path)
    return oracle.train(config, PeftModel.from_pretrained(model, adapter, is_trainable=True))


def loss_on(model, config):
    return oracle.mean_loss(model.eval(), list(oracle.examples_of(config).train)[:2]).item()


def assert_exports(expected, config):
    out = Path(config.output_dir)
    models = (AutoPeftModelForCausalLM.from_pretrained(out), AutoModelForCausalLM.from_pretrained(out / "merged"))
    assert [loss_on(model, config) for model in models] == pytest.approx([loss_on(expected, config)] * 2, abs=2e-4)


@pytest.mark.parametrize("flag", ["model_name_or_path", "init_from_checkpoint", "lora_weight_path"])
def test_a_stock_adapter_goes_on_as_in_peft_however_it_is_named(config, adapter, flag):
    expected = stock_run(config, adapter)
    history = steadytune.train(replace(config, merge_lora=True, **{flag: adapter}))
    assert_follows(history, expected, config)
    assert_exports(expected.model, config)


def test_flags_that_contradict_the_adapter_are_refused(config, adapter):
    config = replace(config, lora_weight_path=adapter, lora_alpha=5, dry_run=True)
    steadytune.train(config)
    with pytest.raises(UserError, match=r"has --lora_r 3, which cannot change"):
        steadytune.train(replace(config, lora_r=8))


def test_a_qlora_adapter_stays_on_its_4_bit_base(config, tmp_path, capsys, monkeypatch):
    flags = {"max_steps": 2, "learning_rate": 0.02, "eval_data_path": config.data_path, "eval_strategy": "steps"}
    first = replace(config, q_lora=True, merge_lora=True, eval_steps=2, **flags, **SAVING)
    trained = column(steadytune.train(first), "eval_loss")[-1]
    out = Path(first.output_dir)

    def evaluated(*flags):
        assert main(["eval", str(out), "--data_path", config.data_path[0], "--use_cpu", *flags]) == 0
        return float(re.search(r"Loss +([\d.]+)", capsys.readouterr().out)[1])

    assert evaluated() == pytest.approx(trained, abs=1e-4)
    assert evaluated("--q_lora", "False") != pytest.approx(trained, abs=1e-3)
    onward = replace(config, model_name_or_path=out, output_dir=tmp_path / "onward", eval_on_start=True, **flags)
    assert column(steadytune.train(onward), "eval_loss")[0] == pytest.approx(trained, abs=1e-4)

    # A run that began on the 16-bit base stays there.
    wide = replace(config, model_name_or_path=out, output_dir=tmp_path / "wide", q_lora=False, max_steps=2, **SAVING)
    steadytune.train(wide)
    assert len(column(steadytune.train(replace(wide, q_lora=None, max_steps=3)))) == 3

    answers = []
    for folder in (out, out / "merged"):
        capsys.readouterr()
        monkeypatch.setattr("sys.stdin", io.StringIO("who are you\n"))
        assert main(["chat", str(folder), "--max_new_tokens", "12"]) == 0
        answers.append(capsys.readouterr().out.splitlines()[-1])
    assert answers[0] == answers[1]


@pytest.mark.full
def test_variants_match_stock_peft_when_sharded_and_a_given_adapter_resumes_there(config, adapter, tmp_path):
    given = replace(config, model_name_or_path=adapter, **SAVING)
    steadytune.train(given)
    cases = [
        (stopped_at(given, 2, tmp_path / name, **on(name)), stock_run(config, adapter)) for name in ("zero3", "fsdp")
    ]
    for variant in ("use_dora", "use_rslora"):
        model = AutoModelForCausalLM.from_pretrained(config.model_name_or_path)
        torch.manual_seed(config.seed)
        settings = LoraConfig(r=4, lora_alpha=32, target_modules="all-linear", **{variant: True})
        expected = oracle.train(config, get_peft_model(model, settings))
        for engine in ("torch", "zero3", "fsdp"):
            flags = {variant: True, "lora_r": 4, "merge_lora": True, "gradient_checkpointing": True, **ENGINES[engine]}
            cases.append((replace(config, output_dir=tmp_path / f"{variant}-{engine}", **flags), expected))
    histories = train_each(2, [spread(run, 2) for run, _ in cases])
    for (run, expected), history in zip(cases, histories, strict=True):
        assert_follows(history, expected, run)
        if run.merge_lora:
            assert_exports(expected.model, replace(run, **on("torch")))


def test_dora_starts_at_the_loss_of_a_base_stored_in_16_bits(config, tmp_path):
    config = replace(config, model_name_or_path=write_model(tmp_path / "model", dtype=torch.bfloat16), max_steps=1)
    history = steadytune.train(replace(config, use_lora=True, use_dora=True))
    assert column(history) == pytest.approx(oracle.train(config).losses, abs=1e-5)


@pytest.mark.parametrize("tied", [False, True])
def test_saved_modules_train_in_full(config, tmp_path, tied):
    saved = ["embed_tokens", "lm_head"]
    base = write_model(tmp_path / "model", tie_word_embeddings=tied)
    config = replace(config, model_name_or_path=base, use_lora=True, lora_modules_to_save=saved, merge_lora=True)
    model = AutoModelForCausalLM.from_pretrained(base)
    torch.manual_seed(config.seed)
    settings = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", modules_to_save=saved)
    expected = oracle.train(config, get_peft_model(model, settings))
    assert_follows(steadytune.train(config), expected, config)
    assert_exports(expected.model, config)


@pytest.mark.parametrize("tied", [False, True])
def test_new_tokens_reach_the_export_when_only_the_head_is_saved(config, tmp_path, tied):
    base = write_model(tmp_path / "model", tie_word_embeddings=tied)
    flags = {"use_lora": True, "lora_modules_to_save": "lm_head", "use_special_tokens": True, "merge_lora": True}
    steadytune.train(replace(config, model_name_or_path=base, **flags))
    ids = torch.tensor([[5, 610, 17, 615]])
    adapted = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "out" / "merged")
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-4, rtol=0)


def test_an_adapter_that_brings_a_resized_embedding_keeps_it(config, tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens([f"<{number}>" for number in range(612 - len(tokenizer))])
    model = write_adapter(tmp_path / "adapter", config.model_name_or_path, rows=612, r=2)
    tokenizer.save_pretrained(tmp_path / "adapter")
    expected = oracle.train(config, model)
    assert_follows(
        steadytune.train(replace(config, model_name_or_path=tmp_path / "adapter", merge_lora=True)), expected, config
    )
    assert_exports(expected.model, config)


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "base_settings", "rows", "settings"),
    [
        ("llama", {}, 612, {}),
        ("llama", {"tie_word_embeddings": True}, 612, {}),
        ("llama", {}, 640, {}),  # The new token's row is one that the adapter's resize padded with.
        ("llama", {}, 612, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama", {}, 612, {"trainable_token_indices": [610, 611]}),
        ("phi", {}, 612, {}),
    ],
)
def test_an_adapter_with_its_own_embedding_gains_a_token(config, tmp_path, family, base_settings, rows, settings):
    base = write_model(tmp_path / "base", family, **base_settings)
    given = write_adapter(tmp_path / "adapter", base, rows, r=2, target_modules=["q_proj"], **settings).eval()
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens([f"<{number}>" for number in range(612 - len(tokenizer))])
    tokenizer.save_pretrained(tmp_path / "adapter")
    flags = {"add_tokens": "small language", "learning_rate": 1e-7, "max_steps": 2, "merge_lora": True, **SAVING}
    config = replace(config, model_name_or_path=tmp_path / "adapter", **flags)
    steadytune.train(config)
    out = Path(config.output_dir)
    onward = {"model_name_or_path": out / "checkpoint-2", "add_tokens": "your name", "output_dir": tmp_path / "onward"}
    steadytune.train(replace(config, **onward))
    assert main(["checkpoint", "export", str(out), str(tmp_path / "exported")]) == 0

    ids = torch.tensor([[5, 608, 17, 611]])
    for folder in (out / "merged", tmp_path / "exported", tmp_path / "onward" / "merged"):
        logits = AutoModelForCausalLM.from_pretrained(folder)(ids).logits
        torch.testing.assert_close(logits[..., :612], given(ids).logits[..., :612], atol=1e-3, rtol=0)
    if "modules_to_save" not in settings:
        assert AutoTokenizer.from_pretrained(out).convert_tokens_to_ids("small language") == 612
        trained = json.loads((out / "adapter_config.json").read_text())["trainable_token_indices"]
        assert trained["model.embed_tokens"][-1] == 612
        assert family == "phi" or base_settings or trained["lm_head"] == [612]


def test_a_checkpoint_finds_a_base_that_was_named_by_a_relative_path(config, tmp_path, monkeypatch):
    write_model(tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    steadytune.train(replace(config, model_name_or_path="base", use_lora=True, max_steps=2, **SAVING))
    settings = json.loads(Path(config.output_dir, "checkpoint-2", "adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str((tmp_path / "base").resolve())


def test_our_own_adapter_goes_on_from_its_export_or_its_checkpoint(config, tmp_path):
    first = replace(config, lora_r=2, add_tokens="small language", max_steps=2, **SAVING)
    steadytune.train(first)
    out = Path(first.output_dir)
    expected = oracle.train(first, AutoPeftModelForCausalLM.from_pretrained(out, is_trainable=True))
    ways = [
        {"model_name_or_path": out},
        {"model_name_or_path": out / "checkpoint-2"},
        {"init_from_checkpoint": out},
        {"lora_weight_path": out, "add_tokens": [f"<{number}>" for number in range(2)]},
    ]
    for number, flags in enumerate(ways):
        history = steadytune.train(replace(config, output_dir=tmp_path / str(number), max_steps=2, **flags))
        assert column(history) == pytest.approx(expected.losses, abs=0.02 if "add_tokens" in flags else 1e-4), flags


def test_a_rerun_from_another_adapter_is_refused(config, adapter, tmp_path):
    config = replace(config, lora_weight_path=adapter, max_steps=2, **SAVING)
    steadytune.train(config)
    other = changed_copy(
        adapter, tmp_path / "other", lambda tensors: {name: 2 * each for name, each in tensors.items()}
    )
    with pytest.raises(UserError, match="did not begin from the adapter that this command names"):
        steadytune.train(replace(config, lora_weight_path=other, max_steps=3))


def changed_copy(adapter, folder, change_tensors=dict, **settings):
    shutil.copytree(adapter, folder)
    save_file(change_tensors(load_file(adapter / "adapter_model.safetensors")), folder / "adapter_model.safetensors")
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return folder


def without_layer_1(tensors):
    return {name: tensor for name, tensor in tensors.items() if not (".1." in name and "lora_" in name)}


def without_saved_modules(tensors):
    return {name: tensor for name, tensor in tensors.items() if "lora_" in name}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"init_lora_weights": "pissa"}, "began with pissa, which changes the base's weights"),
        ({"task_type": "SEQ_CLS"}, "is an adapter for SEQ_CLS"),
        ({"layer_replication": [[0, 2]]}, "uses layer_replication"),
        ({"base_model_name_or_path": "/no/such/base"}, "Give the base as --model_name_or_path"),
        ({"r": 4}, "does not fit this model.*size mismatch"),
        ({"target_modules": ["v_proj"]}, "has no place for .*down_proj"),
        ({"change_tensors": without_layer_1}, r"it lacks .*layers\.1"),
        ({"change_tensors": without_saved_modules}, "it lacks .*post_attention_layernorm"),
        ({"change_tensors": lambda tensors: {name: each / 0 for name, each in tensors.items()}}, "holds NaN"),
    ],
)
def test_an_adapter_that_cannot_go_on_whole_is_refused(config, adapter, tmp_path, changes, message):
    config = replace(config, model_name_or_path=changed_copy(adapter, tmp_path / "changed", **changes))
    for dry_run in (True, False):
        with pytest.raises(UserError, match=message):
            steadytune.train(replace(config, dry_run=dry_run))


def test_mistakes_in_naming_an_adapter_are_refused(config, adapter, tmp_path):
    IA3Config().save_pretrained(tmp_path / "ia3")
    cut = changed_copy(adapter, tmp_path / "cut")
    (cut / "adapter_model.safetensors").write_bytes((adapter / "adapter_model.safetensors").read_bytes()[:999])
    for flags, message in [
        ({"lora_weight_path": tmp_path / "ia3"}, "is a IA3 adapter"),
        ({"lora_weight_path": cut}, "Cannot read .*adapter_model.safetensors"),
        ({"lora_weight_path": tmp_path}, "has no adapter_config.json"),
        ({"lora_weight_path": tmp_path / "absent"}, "absent does not exist"),
        ({"lora_weight_path": cut, "model_name_or_path": adapter}, "name several adapters"),
        ({"lora_weight_path": adapter, "output_dir": adapter}, "is the adapter's own folder"),
    ]:
        with pytest.raises(UserError, match=message):
            steadytune.train(replace(config, **flags))
