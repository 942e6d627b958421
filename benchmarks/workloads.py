"""The model and the examples that the speed benchmarks give to every contender."""

import argparse
import json
import random
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import ROOT, llama_7b, read_rows, write_random_weights
from benchmarks.contenders import AUTO_FIT, Job, Rows
from benchmarks.shapes import SHAPES, shape_config
from steadytune import Config
from steadytune.data.batching.plan import step_examples
from steadytune.data.prepare import prepare
from steadytune.model.loading.tokenizer import load_tokenizer
from steadytune.report.console import quiet_libraries

NAMES = {"chats": "Short chats", "instructions": "Alpaca rows", "prefix": "Long system prompt", "pairs": "DPO pairs"}


def add_workload_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M")
    add("--layers", type=int, help="keep only this many of the model's blocks, for a shorter run")
    add("--random_weights", action="store_true", help="take only the model's shape and tokenizer")
    add("--layers_of_7b", type=int, help="random weights of Llama-2-7B's width, with the model's tokenizer")
    add("--shape", choices=SHAPES, help="random weights of this shape, with the model's tokenizer; takes --layers")
    add("--lora", action="store_true")
    add("--chats", type=Path, default=ROOT / "data" / "identity.json", help="ShareGPT rows")
    add("--instructions", type=Path, default=ROOT / "data" / "instructions.jsonl", help="Alpaca rows")
    add("--precision", choices=("fp32", "bf16"), default="bf16" if torch.cuda.is_available() else "fp32")


def write_shape(folder: Path, tokenizer_name: str, shape: str, layers: int | None, tiny: bool = False) -> str:
    """Write random weights and the tokenizer, unless `folder` has them already."""
    if not (folder / "config.json").exists():
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
        if not tokenizer.pad_token:  # Unsloth refuses a tokenizer that has none but its end token.
            tokenizer.pad_token = max(tokenizer.get_added_vocab().items(), key=lambda item: item[1])[0]
        tokenizer.save_pretrained(folder)
        write_random_weights(folder, shape_config(shape, layers, len(tokenizer), tiny))
    return str(folder)


def model_folder(given: argparse.Namespace, folder: Path) -> str:
    if given.shape:
        return write_shape(folder, given.model, given.shape, given.layers)
    if not (given.layers or given.random_weights or given.layers_of_7b):
        return given.model
    tokenizer, config = AutoTokenizer.from_pretrained(given.model), AutoConfig.from_pretrained(given.model)
    config.num_hidden_layers = given.layers or config.num_hidden_layers
    if given.layers_of_7b:
        config = llama_7b(given.layers_of_7b)
        config.vocab_size = max(config.vocab_size, len(tokenizer))
    tokenizer.save_pretrained(folder)
    if given.random_weights or given.layers_of_7b:
        write_random_weights(folder, config)
    else:
        with quiet_libraries():  # transformers would list the blocks that are left out.
            AutoModelForCausalLM.from_pretrained(given.model, config=config).save_pretrained(folder)
    return str(folder)


def sample(rows: list[Any], count: int) -> list[Any]:
    """Rows repeat only if there are too few."""
    return random.Random(0).sample(rows * -(-count // len(rows)), count)


def pair_tokens(examples: Any) -> Rows:
    """Each preference pair's tokens, under TRL's names. Its answers have one example each."""
    pairs: Rows = [{} for _ in range(examples.item_count)]
    for example, pair, rejected in zip(examples, examples.groups.numbers, examples.rejected, strict=True):
        supervised = example.labels != -100
        pairs[pair]["prompt_ids"] = example.input_ids[: supervised.argmax()].tolist()
        pairs[pair]["rejected_ids" if rejected else "chosen_ids"] = example.input_ids[supervised].tolist()
    return pairs


def in_steps(examples: Any, config: Config, batch: int) -> list[Rows]:
    """The tokens and labels of each step, as steadytune will take them."""
    order = [step_examples(examples.item_count, batch, config.seed, step) for step in range(config.max_steps)]
    if examples.are_pairs:
        pairs = pair_tokens(examples)
        return [[pairs[index] for index in indices] for indices in order]
    steps = ([examples[index] for index in indices] for indices in order)
    return [[{"input_ids": each.input_ids.tolist(), "labels": each.labels.tolist()} for each in step] for step in steps]


def as_pairs(rows: list[Any], tokenizer: Any) -> list[Any]:
    """Pairs of Alpaca rows' text, for their lengths alone: each prompt is twice as long as its two answers' mean.

    A row's answer is chosen, and the next row's rejected. The prompt is the row's, filled up with other rows' text.
    """
    pairs, filler = [], tokenizer.encode(" ".join(row["output"] for row in rows))
    for number, (row, other) in enumerate(pairwise([*rows, rows[0]])):
        answers = {"chosen": row["output"], "rejected": f"No. {other['output']}"}
        length = sum(len(tokenizer.encode(answer)) + 1 for answer in answers.values())
        start = random.Random(number).randrange(len(filler))
        prompt = [*tokenizer.encode(f"{row['instruction']} "), *filler[start:], *filler][:length]
        pairs.append({"prompt": tokenizer.decode(prompt), **answers})
    return pairs


def make_job(given: argparse.Namespace, workload: str, folder: Path, batch: int, steps: int) -> Job:
    rows = sample(
        read_rows(given.instructions if workload in ("instructions", "pairs") else given.chats), batch * steps
    )
    path = folder / f"{workload}-{batch}x{steps}.json"
    config = Config(
        model_name_or_path=given.model,
        data_path=(str(path),),
        output_dir=str(folder),
        template="selfrag" if workload == "instructions" else "vicuna",
        model_max_length=512 if workload == "instructions" else 256,
        bf16=given.precision == "bf16",
        use_lora=given.lora,
        max_steps=steps,
        learning_rate=2e-5,
        lr_scheduler_type="constant",
        save_strategy="no",
        preprocessing_num_workers=1,
    )
    tokenizer = load_tokenizer(config)
    if workload == "pairs":  # With no template, whose text all prompts would share. Each pair is trained on once.
        config = replace(config, objective="dpo", template="none", model_max_length=None, learning_rate=1e-6)
        rows = as_pairs(rows, tokenizer)

    def examples(system: str | None) -> Any:
        turn = [{"from": "system", "value": system}]
        path.write_text(
            json.dumps([{"conversations": turn + row["conversations"]} for row in rows] if system else rows)
        )
        return prepare(config, tokenizer, config.model_max_length).train

    system = None
    if workload == "prefix":  # Three tokens of system text for each token of conversation.
        config = replace(config, model_max_length=512)
        rules = " ".join(f"Rule {number}: answer briefly, and say when you are unsure." for number in range(1, 99))
        system = tokenizer.decode(tokenizer.encode(rules)[: round(3 * (examples("A").lengths.mean() - 1))])
    return Job("steadytune", config, in_steps(examples(system), config, batch), AUTO_FIT)
