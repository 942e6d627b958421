"""`steadytune eval`, against the stock model on one example at a time."""

import contextlib
import io
import math
import re
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

import steadytune
from steadytune.cli import main
from tests.support import oracle
from tests.support.ranks import on_ranks
from tests.support.runs import ROOT, ZERO2, ZERO3


def scores(words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["eval", *map(str, words), "--use_cpu"]) == 0
    return [
        float(number) for number in re.findall(r"^(?:Loss|Perplexity|Accuracy) +([\d.]+)", printed.getvalue(), re.M)
    ]


def _scores_of_each(commands):
    dist.init_process_group("gloo")
    return [scores(words) for words in commands]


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
