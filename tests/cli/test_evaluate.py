"""`steadytune eval`, against the stock model on one example at a time."""

import contextlib
import io
import json
import math
import re
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import steadytune
from steadytune.cli import main
from steadytune.distributed import world
from steadytune.training import evaluate
from steadytune.training.answering import Answerer
from tests.support import oracle
from tests.support.checkpoints import SAVING, contents
from tests.support.families import FAMILIES, stock_model, write_family
from tests.support.ranks import on_ranks
from tests.support.rows import chat, write_rows
from tests.support.runs import ROOT, ZERO2, ZERO3, assert_sharded, column, write_model
from tests.support.tokenizers import trl_template


def scores(words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["eval", *map(str, words), "--use_cpu"]) == 0
    return [
        float(number) for number in re.findall(r"^(?:Loss|Perplexity|Accuracy) +([\d.]+)", printed.getvalue(), re.M)
    ]


def _scores_of_each(commands):
    dist.init_process_group("gloo")
    return [_sharded_scores(words) if ZERO3 in words or "--fsdp" in words else scores(words) for words in commands]


def _sharded_scores(words):
    def answerer(assets, objective, engine, *rest):
        assert_sharded(engine)
        return Answerer(assets, objective, engine, *rest)

    with patch.object(evaluate, "Answerer", side_effect=answerer) as made:
        found = scores(words)
    made.assert_called_once()
    return found


@torch.no_grad()
def expected_scores(model, config):
    examples, correct = list(oracle.examples_of(config).train), []
    for example in examples:
        guesses = model(input_ids=torch.tensor(example.input_ids)[None]).logits[0, :-1].argmax(dim=1)
        labels = torch.tensor(example.labels[1:])
        correct += (guesses == labels)[labels != -100].tolist()
    loss = oracle.mean_loss(model, examples).item()
    assert any(correct)
    return pytest.approx([loss, math.exp(loss), 100 * sum(correct) / len(correct)], rel=1e-4)


def test_a_model_and_an_adapter_on_each_engine(config, tmp_path):
    whole = replace(config, learning_rate=2e-2)
    adapter = replace(whole, use_lora=True, output_dir=tmp_path / "adapter", model_name_or_path=whole.output_dir)
    commands, expected = [], []
    for run, loader in ((whole, AutoModelForCausalLM), (adapter, AutoPeftModelForCausalLM)):
        steadytune.train(run)
        words, right = (
            [run.output_dir, "--data_path", *run.data_path],
            expected_scores(loader.from_pretrained(run.output_dir), run),
        )
        assert scores(words) == right
        for engine in ([], ["--deepspeed", ZERO2], ["--deepspeed", ZERO3], ["--fsdp", "full_shard"]):
            commands.append([*words, *engine])
            expected.append(right)
    assert on_ranks(2, _scores_of_each, commands)[0] == expected


def test_an_export_is_measured_on_the_labels_that_it_was_trained_on(config):
    data = ROOT / "data" / "instructions.jsonl"
    history = steadytune.train(replace(config, data_path=data, eval_data_path=data, max_steps=1, model_max_length=200))
    assert scores([config.output_dir, "--data_path", data])[0] == pytest.approx(history[-1]["eval_loss"], abs=1e-5)


def test_the_report_comes_once_and_does_not_speak_of_training(llama, chats, capsys):
    assert main(["eval", str(llama), "--data_path", str(chats), "--use_cpu", "--learning_rate", "1"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("17 read") == 1 and "Training" not in printed and "--learning_rate" in printed


def test_the_held_out_rows_are_the_measured_ones(llama, tmp_path):
    (folder := tmp_path / "set").mkdir()
    write_rows(folder / "train.jsonl", [chat("who", "a small model")])
    held_out = write_rows(folder / "test.jsonl", [chat("what", "I am Steady")])
    expected = scores([llama, "--data_path", held_out])
    assert scores([llama, "--data_path", folder]) == expected
    assert scores([llama, "--dataset_name", folder, "--dataset_test_split", "test"]) == expected
    longer = write_rows(tmp_path / "longer.jsonl", [chat("what", "I am Steady"), chat("who", "you")])
    assert scores([llama, "--data_path", longer, "--max_eval_samples", 1]) == expected
    assert main(["eval", str(llama), "--data_path", str(longer), "--validation_split_percentage", "50"]) == 2


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def served(model, tokenizer, rows, most):
    """What --predictions should write: the stock model's answer to each prompt alone."""
    lines = []
    for number, row in enumerate(rows):
        for index in range(1, len(row["messages"]), 2):
            history = row["messages"][:index]
            prompt = tokenizer.apply_chat_template(history, add_generation_prompt=True, return_tensors="pt")
            ids = model.generate(**prompt, max_new_tokens=most, do_sample=False)[0, prompt["input_ids"].shape[1] :]
            text = tokenizer.decode(ids)
            lines.append(
                {
                    "row": number,
                    "turn": index,
                    "prompt": tokenizer.apply_chat_template(history, add_generation_prompt=True, tokenize=False),
                    "answer": row["messages"][index]["content"],
                    "prediction": text.removesuffix("</s>").strip(),
                    "stopped": text.endswith("</s>"),
                }
            )
    return lines


def test_predictions_are_the_stock_models_at_any_batch_size_on_any_engine(config, tmp_path, capsys):
    learned = [chat("who are you", "I am Steady"), chat("hi", "you"), chat("a", "small", "what is your name", "Steady")]
    rows = [*learned, chat("a small language model", "who"), chat("hi", "a model"), chat("name", "is"), chat("I", "a")]
    data, out = write_rows(tmp_path / "test.jsonl", rows), config.output_dir
    training = write_rows(tmp_path / "learned.jsonl", learned)
    steadytune.train(replace(config, data_path=training, max_steps=40, learning_rate=2e-2, model_max_length=None))
    expected = served(AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out), rows, 12)

    def command(name, *words):
        return [out, "--data_path", data, "--predictions", tmp_path / name, "--max_new_tokens", 12, *words]

    capsys.readouterr()
    assert main(["eval", "--use_cpu", *map(str, command("whole"))]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"Exact +4 of 8", printed)
    assert re.search(rf"Stopped +{sum(line['stopped'] for line in expected)} of 8", printed)
    scores(command("alone", "--per_device_eval_batch_size", 1, "--train_on", "all"))
    in_threes = [
        "--per_device_eval_batch_size",
        3,
        "--max_eval_samples",
        6,
    ]  # A last round has one prompt for two ranks.
    sharded = [command("zero", *in_threes, "--deepspeed", ZERO3), command("fsdp", *in_threes, "--fsdp", "full_shard")]
    on_ranks(2, _scores_of_each, sharded)
    for name in ("whole", "alone", "zero", "fsdp"):
        assert read_lines(tmp_path / name) == (expected if name in ("whole", "alone") else expected[:7]), name
    scores(command("whole", "--train_on", "last_answer"))
    assert read_lines(tmp_path / "whole") == [*expected[:2], *expected[3:]]


@pytest.mark.parametrize("lora", [True, False], ids=["adapter", "whole"])
def test_one_command_compares_a_base_a_checkpoint_and_an_export(config, tmp_path, capsys, lora):
    config = replace(config, use_lora=lora, template="chatml", learning_rate=2e-2, max_steps=2, **SAVING)
    config = replace(config, eval_data_path=config.data_path, eval_on_start=True, eval_steps=1, model_max_length=None)
    if lora:  # Its tags would be new tokens, whose first rows no folder keeps.
        config = replace(config, template="tulu")
    losses = column(steadytune.train(config), "eval_loss")
    models, files = [f"{config.output_dir}/checkpoint-1", config.output_dir], [tmp_path / "s.json", tmp_path / "p"]
    words = ["--data_path", *config.data_path, "--json", files[0], "--predictions", files[1], "--max_new_tokens", 2]
    before = contents(config.output_dir)
    for _ in range(2):  # The second replaces the first one's files.
        capsys.readouterr()
        assert main(["eval", *map(str, [*models, "--with_base", "--use_cpu", *words])]) == 0
    figures, printed = json.loads(files[0].read_text()), capsys.readouterr()
    names = [f"{config.model_name_or_path} (base)", *models]
    assert column(figures, "model") == names and contents(config.output_dir) == before
    assert column(figures)[not lora :] == pytest.approx(losses[not lora :], abs=1e-5)
    assert figures[0]["loss"] == pytest.approx(losses[0], abs=0.1) and "different tokens" not in printed.err
    for name, own in zip(names, figures, strict=True):
        assert re.search(rf"^{re.escape(name)} +{own['loss']:.4f} .* of {own['answers']}", printed.out, re.M)
        assert column(read_lines(files[1]), "model").count(name) == own["answers"] > 17


def test_each_row_of_the_table_is_what_it_says(config, tmp_path, capsys):
    runs = [replace(config, output_dir=tmp_path / name, template=name, max_steps=1) for name in ("tulu", "vicuna")]
    for run in runs:
        steadytune.train(run)
    models, flags = [run.output_dir for run in runs], {"data_path": config.data_path, "max_new_tokens": 0}
    results = steadytune.evaluate(*models, with_base=True, **flags)
    bases = [steadytune.evaluate(run.model_name_or_path, template=run.template, **flags)[0] for run in runs]
    assert column(results[::2]) == pytest.approx(column(bases)) and "different tokens" in capsys.readouterr().err
    # A run's own file names its base as the model.
    assert scores([models[0], "--config", f"{models[0]}/run_config.yaml"])[0] == pytest.approx(
        results[1]["loss"], abs=1e-5
    )
    with pytest.raises(steadytune.UserError, match="missing"):
        steadytune.evaluate(models[0], tmp_path / "missing", json=tmp_path / "s.json", **flags)
    assert not (tmp_path / "s.json").exists()


def test_rows_with_no_answer_are_generated_and_not_scored(llama, tmp_path):
    history = chat("hi", "you", "who")["messages"]
    bare = [{"instruction": "who"}, chat("who"), chat("who", ""), {"prompt": history}]
    answered = [chat("who", "I am Steady"), {"messages": history}]
    seen = []

    def score(prediction):
        seen.append(prediction["answer"])
        return len(prediction["answer"])

    flags = {"template": "vicuna", "max_new_tokens": 3, "use_cpu": True}
    (mixed,) = steadytune.evaluate(llama, rows=[*bare, *answered], score=score, json=tmp_path / "s.json", **flags)
    (alone,) = steadytune.evaluate(llama, rows=answered, **flags)
    assert (mixed["answers"], mixed["unanswered"], mixed["score"], seen) == (2, 4, 7, ["I am Steady", "you"])
    assert mixed["loss"] == pytest.approx(alone["loss"], abs=1e-6) and mixed["tokens"] == alone["tokens"]
    lines = mixed.pop("predictions")
    assert json.loads((tmp_path / "s.json").read_text()) == mixed
    assert {(line["prompt"], line["prediction"]) for line in lines[:3]} == {
        (lines[4]["prompt"], lines[4]["prediction"])
    }
    assert lines[3]["prompt"].endswith("you</s>USER: who ASSISTANT:") and lines[3]["answer"] is None

    steadytune.evaluate(llama, rows=bare, json=tmp_path / "s.json", **flags)
    assert json.loads((tmp_path / "s.json").read_text())["loss"] is None
    with pytest.raises(steadytune.UserError, match="bad rows"):
        steadytune.evaluate(llama, rows=bare, use_cpu=True)


def test_a_scorer_that_raises_loses_no_prediction(llama, chats, tmp_path):
    flags = {"data_path": chats, "max_eval_samples": 1, "max_new_tokens": 1, "use_cpu": True}
    with pytest.raises(ZeroDivisionError):
        steadytune.evaluate(llama, predictions=tmp_path / "p", score=lambda _: 1 / 0, **flags)
    assert read_lines(tmp_path / "p")[0]["row"] == 0


def test_a_limit_counts_whole_rows_where_a_row_has_several_examples(llama, tmp_path):
    thinks = [
        each | {"reasoning_content": "so"} if each["role"] == "assistant" else each
        for each in chat(*"abcd")["messages"]
    ]
    flags = {"template": str(trl_template("qwen3")), "max_eval_samples": 2, "max_new_tokens": 1, "use_cpu": True}
    (result,) = steadytune.evaluate(llama, rows=[{"messages": thinks}] * 3, **flags)
    assert [(line["row"], line["turn"]) for line in result["predictions"]] == [(0, 1), (0, 3), (1, 1), (1, 3)]


def test_plain_text_has_a_loss_and_no_predictions(llama, tmp_path):
    data, settings = write_rows(tmp_path / "rows.jsonl", [{"text": "a small model"}]), tmp_path / "flags.yaml"
    settings.write_text(f"data_path: {data}")
    (loss, *_) = scores([llama, settings, "--json", tmp_path / "s.json"])
    figures = json.loads((tmp_path / "s.json").read_text())
    assert (figures["loss"], figures["answers"]) == (pytest.approx(loss, abs=1e-6), 0)
    assert main(["eval", str(llama), "--data_path", str(data), "--json", str(settings)]) == 2


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_padding_changes_no_familys_predictions(family, tmp_path):
    write_family(tmp_path / "model", family)
    data = write_rows(tmp_path / "rows.jsonl", [chat("who are you " * count, "I") for count in (1, 7, 9, 9)])
    target = tmp_path / "predictions.jsonl"
    flags = ["--template", "chatml", "--predictions", target, "--max_new_tokens", 4]
    scores([tmp_path / "model", "--data_path", data, *flags])
    model, tokenizer = stock_model(tmp_path / "model", family), AutoTokenizer.from_pretrained(tmp_path / "model")
    model.config.get_text_config().output_router_logits = False
    for line in read_lines(target):
        ids = torch.tensor([tokenizer.encode(line["prompt"], add_special_tokens=False)])
        new = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=4)[0, ids.shape[1] :]
        assert line["prediction"] == re.split(r"</s>|<\|im_end\|>", tokenizer.decode(new))[0].strip()


@pytest.mark.parametrize(
    ("row", "target", "words", "message"),
    [
        (chat("a", "b"), "rows.jsonl", [], "would overwrite the data"),
        (chat("a", "b"), "rows.jsonl/x", [], "would overwrite the data"),
        (chat("a", "b"), ".", [], "Cannot write --predictions"),
        ({"text": "a b"}, "p", [], "needs rows with a prompt"),
        (chat("a", "b " * 200), "p", ["--model_max_length", "150"], "needs whole answers"),
    ],
)
def test_predictions_that_would_mislead_or_harm_are_refused(llama, tmp_path, capsys, row, target, words, message):
    data = write_rows(tmp_path / "rows.jsonl", [row])
    assert main(["eval", str(llama), "--data_path", str(data), "--predictions", str(tmp_path / target), *words]) == 2
    assert message in capsys.readouterr().err and read_lines(data) == [row]


def precision_on(device, words, monkeypatch):
    """The precision that the command chooses, before it touches the device."""

    def stop(config, *_):
        raise KeyError(config.precision)

    monkeypatch.setattr(world, "choose_device", lambda use_cpu: torch.device(device))
    monkeypatch.setattr(evaluate, "fit_to_device", stop)
    with pytest.raises(KeyError) as stopped:
        main(["eval", *map(str, words)])
    return stopped.value.args[0]


@pytest.mark.parametrize(
    ("device", "stored", "flags", "precision"),
    [
        ("cuda", torch.bfloat16, "", "bf16"),
        ("cuda", torch.float16, "", "fp16"),
        ("cuda", torch.float32, "", "fp32"),
        ("cuda", torch.bfloat16, "--fp16", "fp16"),
        ("cuda", torch.bfloat16, "--bf16 False", "fp32"),
        ("cuda", torch.bfloat16, "--fp16 False", "bf16"),
        ("cpu", torch.bfloat16, "", "fp32"),
    ],
)
def test_a_gpu_computes_in_the_models_own_dtype(chats, tmp_path, monkeypatch, device, stored, flags, precision):
    model = write_model(tmp_path / "model", dtype=stored)
    assert precision_on(device, [model, "--data_path", chats, *flags.split()], monkeypatch) == precision


def test_an_adapter_takes_its_bases_dtype_from_the_files_or_else_the_configuration(config, tmp_path, monkeypatch):
    base = write_model(tmp_path / "base", dtype=torch.bfloat16)
    steadytune.train(replace(config, model_name_or_path=base, use_lora=True, max_steps=1))
    (base / "config.json").write_text((base / "config.json").read_text().replace("bfloat16", "float16"))
    words = [config.output_dir, "--data_path", *config.data_path]
    assert precision_on("cuda", words, monkeypatch) == "bf16"
    (base / "model.safetensors").unlink()  # As before a download.
    assert precision_on("cuda", words, monkeypatch) == "fp16"
