"""LoRA and QLoRA: the curve, new tokens, resumes, and what stock libraries make of the result."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import steadytune
from steadytune import UserError
from steadytune.checkpoint.format import read_manifest
from steadytune.cli import main
from steadytune.training import hardware
from tests.support import oracle
from tests.support.checkpoints import on, stopped_at
from tests.support.probes import PROBE, logits_in_a_new_process, stock_lora, train_and_probe
from tests.support.ranks import on_ranks
from tests.support.runs import ENGINES, column, small_run, spread, train_each, write_model


def test_lora_matches_stock_peft_on_every_engine(config, tmp_path):
    config = replace(config, use_lora=True, gradient_checkpointing=True)
    runs = [spread(replace(config, output_dir=tmp_path / name, **flags), 2) for name, flags in ENGINES.items()]
    halves = [
        replace(each, output_dir=f"{each.output_dir}-bf16", bf16=True, use_special_tokens=True, template="vicuna")
        for each in runs
    ]
    expected, histories = oracle.train(config, stock_lora(config)), train_each(2, runs + halves)
    for history in histories[: len(runs)]:
        assert column(history) == pytest.approx(expected.losses, abs=1e-4)
    for history in histories[len(runs) + 1 :]:
        assert column(history) == pytest.approx(column(histories[len(runs)]), abs=0.02)


@pytest.fixture(scope="module")
def reflecting(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reflecting")
    answers = {
        "cats": "[Retrieval]<paragraph>a b</paragraph>[Relevant][Utility:5]",
        "1+1": "[No Retrieval][Utility:4]",
    }
    rows = [
        {"instruction": f"{n} {question}", "output": answer} for n in range(6) for question, answer in answers.items()
    ]
    (folder / "rows.json").write_text(json.dumps(rows))
    flags = {"max_steps": 40, "learning_rate": 1e-2, "weight_decay": 0, "save_strategy": "steps", "save_steps": 35}
    config = small_run(
        llama,
        folder / "rows.json",
        folder / "out",
        use_lora=True,
        use_special_tokens=True,
        merge_lora=True,
        **flags,
        **ENGINES["zero3"],
    )
    return config, *on_ranks(2, train_and_probe, spread(config, 2))[0]


def test_reflection_tokens_are_learned_and_stock_libraries_agree(reflecting, tmp_path):
    config, _, trained = reflecting
    out = Path(config.output_dir)
    assert main(["checkpoint", "export", str(out), str(tmp_path / "merged")]) == 0
    assert main(["checkpoint", "export", str(out), str(tmp_path / "adapter"), "--adapter"]) == 0
    loads = [("AutoPeftModelForCausalLM", each) for each in (out, tmp_path / "adapter")]
    loads += [("AutoModelForCausalLM", each) for each in (out / "merged", tmp_path / "merged")]
    for logits in logits_in_a_new_process(tmp_path, PROBE, *loads):
        torch.testing.assert_close(logits, trained, atol=1e-3, rtol=0)

    model, tokenizer = AutoPeftModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    for question, opening in (("3 cats", "[Retrieval]<paragraph>"), ("3 1+1", "[No Retrieval][Utility:4]</s>")):
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        answer = model.generate(**prompt, max_new_tokens=8, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.decode(answer).startswith(opening)


def test_a_lora_checkpoint_holds_only_what_trains_and_resumes_anywhere(reflecting, tmp_path):
    config, expected, _ = reflecting
    names = read_manifest(Path(config.output_dir, "checkpoint-35")).shapes
    assert all("lora_" in name or "trainable_tokens" in name for name in names)
    assert sum("trainable_tokens" in name for name in names) == 2
    alone = steadytune.train(stopped_at(config, 35, tmp_path / "one", **on("torch")))
    (three,) = train_each(3, [stopped_at(config, 35, tmp_path / "three", **on("fsdp"))])
    for history in (alone, three):
        assert column(history) == pytest.approx(column(expected), abs=1e-4)
    with pytest.raises(UserError, match="--lora_r was 16, and is 4"):
        steadytune.train(stopped_at(config, 35, tmp_path / "other", **on("torch"), lora_r=4))


def test_merging_into_another_base_is_refused(reflecting, tmp_path, capsys):
    other = write_model(tmp_path / "other", seed=1)
    assert main(["checkpoint", "export", reflecting[0].output_dir, str(tmp_path / "merged"), "--base", str(other)]) == 2
    assert "is not the model that the adapter was trained on" in capsys.readouterr().err


def _probe_each(configs):
    dist.init_process_group("gloo")
    return [train_and_probe(config)[1] for config in configs]


@pytest.mark.full
def test_adapters_and_merges_of_other_shapes_of_model(config, tmp_path):
    cases = {
        "tied": ("llama", {"tie_word_embeddings": True}, ENGINES["zero3"]),
        "tied_fsdp": ("llama", {"tie_word_embeddings": True}, ENGINES["fsdp"]),
        "biased_head": ("phi", {}, {"lora_bias": "lora_only"} | ENGINES["zero3"]),
        "transposed": ("gpt2", {}, {"lora_bias": "all"}),
        "renamed_head": ("gpt_neox", {}, {}),
        "experts": ("mixtral", {"intermediate_size": 40, "num_local_experts": 3}, {}),
        "stretched": ("llama", {"max_position_embeddings": 40}, {}),
    }
    config = spread(replace(config, use_lora=True, use_special_tokens=True, merge_lora=True, max_steps=3), 2)
    configs = [
        replace(
            config,
            model_name_or_path=write_model(tmp_path / name, kind, **settings),
            output_dir=tmp_path / f"{name}-out",
            **flags,
        )
        for name, (kind, settings, flags) in cases.items()
    ]
    for each, trained in zip(configs, on_ranks(2, _probe_each, configs)[0], strict=True):
        for loader, folder in ((AutoPeftModelForCausalLM, ""), (AutoModelForCausalLM, "merged")):
            logits = loader.from_pretrained(Path(each.output_dir, folder))(input_ids=PROBE).logits
            assert (logits - trained).abs().max() < 1e-4, (each.output_dir, folder)


def test_qlora_trains_a_4_bit_base_resumes_and_merges(config, tmp_path, monkeypatch):
    model = write_model(tmp_path / "model", hidden_size=64, intermediate_size=128)
    config = replace(
        config,
        model_name_or_path=model,
        q_lora=True,
        merge_lora=True,
        gradient_checkpointing=True,
        use_special_tokens=True,
        save_strategy="steps",
        save_steps=3,
    )
    engine, stored = hardware.build_engine, []

    def watched(objective, *others):
        stored.extend(p.dtype for name, p in objective.named_parameters() if "proj.base_layer" in name)
        return engine(objective, *others)

    monkeypatch.setattr(hardware, "build_engine", watched)
    history, trained = train_and_probe(config)
    assert stored == [torch.uint8] * 14 and column(history)[-1] < column(history)[0] - 0.3
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "out" / "merged")
    torch.testing.assert_close(merged(PROBE).logits, trained, atol=2e-3, rtol=0)
    others = [stopped_at(config, 3, tmp_path / name, **on(name), bf16=name == "zero2") for name in ("torch", "zero2")]
    for resumed, tolerance in zip(train_each(2, others), (1e-4, 0.03), strict=True):
        assert column(resumed) == pytest.approx(column(history), abs=tolerance)


def test_a_frozen_base_stays_in_16_bits_and_the_adapter_in_32(config, monkeypatch):
    engine, kinds = hardware.build_engine, set()

    def watched(objective, *others):
        built = engine(objective, *others)
        kinds.update((p.requires_grad, p.dtype) for p in objective.parameters())
        return built

    monkeypatch.setattr(hardware, "build_engine", watched)
    steadytune.train(replace(config, use_lora=True, bf16=True, max_steps=1))
    assert kinds == {(False, torch.bfloat16), (True, torch.float32)}
    assert len(load_file(f"{config.output_dir}/adapter_model.safetensors")) == 2 * 7 * 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            {"lora_target_modules": ("q_proj", "c_attn")},
            "names c_attn, which this model does not have. Its blocks have",
        ),
        ({"lora_target_modules": ("lm_head",), "use_special_tokens": True}, "peft cannot do both"),
    ],
)
def test_what_cannot_work_is_refused(config, flags, message):
    with pytest.raises(UserError, match=message):
        steadytune.train(replace(config, use_lora=True, **flags))
