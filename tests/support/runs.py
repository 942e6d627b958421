"""Tiny models, small data, and the means to train them on real ranks."""

import json
import random
from dataclasses import replace
from functools import partialmethod
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

import steadytune
from steadytune import Config
from steadytune.training.step import Stepper
from tests.support.ranks import on_ranks
from tests.support.tokenizers import byte_level_tokenizer

ROOT = Path(__file__).parents[2]
ZERO2, ZERO3, OFFLOAD = (str(ROOT / "ds_configs" / f"{name}.json") for name in ("zero2", "zero3", "zero3_offload"))
ENGINES = {
    "torch": {},
    "zero1": {"deepspeed": json.dumps({"zero_optimization": {"stage": 1, "reduce_bucket_size": "auto"}})},
    "zero2": {"deepspeed": ZERO2},
    "zero3": {"deepspeed": ZERO3},
    "offload": {"deepspeed": OFFLOAD},
    "fsdp": {"fsdp": "full_shard auto_wrap"},
}
# The vocabulary is a prime and the widths are no multiples of 3, so that ranks get unequal shares. The large initial
# range makes the loss depend on what a token attends to.
TINY = {
    "vocab_size": 607,
    "hidden_size": 32,
    "intermediate_size": 37,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "bos_token_id": 600,
    "eos_token_id": 601,
    "pad_token_id": None,
}


def tiny_model(model_type="llama", seed=0, **settings):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **TINY | settings))


def write_model(folder, model_type="llama", dtype=torch.float32, tokenizer=None, **settings):
    tiny_model(model_type, **settings).to(dtype).save_pretrained(folder)
    (tokenizer or byte_level_tokenizer()).save_pretrained(folder)
    return Path(folder)


def write_chats(path, count, seed=0):
    """Of uneven lengths. Most begin with one of two system texts, so that packs share prefixes."""
    draw = random.Random(seed)
    words = ["I", "am", "Steady", "a", "small", "language", "model", "who", "are", "you", "what", "is", "your", "name"]

    def turn(role, most):
        return {"role": role, "content": " ".join(draw.choices(words, k=draw.randint(1, most)))}

    systems = [turn("system", 12), turn("system", 12)]
    with open(path, "w") as file:
        for _ in range(count):
            turns = [turn(role, 8) for _ in range(draw.randint(1, 2)) for role in ("user", "assistant")]
            print(json.dumps({"messages": [draw.choice([*systems, turn("system", 3)]), *turns]}), file=file)
    return Path(path)


def small_run(model, data, out, **changes):
    """With 17 examples: a global batch of 6, so 3 updates an epoch, the last of them smaller."""
    settings = {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 6,
        "model_max_length": 96,
        "num_train_epochs": 2,
        "learning_rate": 3e-3,
        "warmup_steps": 2,
        "weight_decay": 0.1,
        "lr_scheduler_type": "cosine",
        "logging_steps": 1,
        "save_strategy": "no",
        "preprocessing_num_workers": 1,
        "use_cpu": True,
    }
    return Config(model_name_or_path=model, data_path=data, output_dir=out, **settings | changes)


def spread(config, ranks):
    """The same global batch on more ranks."""
    return replace(config, gradient_accumulation_steps=config.gradient_accumulation_steps // ranks)


def _train_each(configs, sharded):
    dist.init_process_group("gloo")
    with pytest.MonkeyPatch.context() as patch:
        if sharded:
            patch.setattr(Stepper, "train_step", partialmethod(_take_if_sharded, Stepper.train_step))
        return [steadytune.train(config) for config in configs]


def assert_sharded(engine):
    """This rank holds only a part of the largest weight, under ZeRO-3 or FSDP2."""
    largest = max(engine._objective.parameters(), key=lambda each: getattr(each, "ds_numel", each.numel()))
    whole = getattr(largest, "ds_numel", largest.numel())
    assert (largest.ds_tensor if hasattr(largest, "ds_tensor") else largest.to_local()).numel() < 0.6 * whole


def _take_if_sharded(stepper, take, *arguments):
    assert_sharded(stepper.engine)
    return take(stepper, *arguments)


def train_each(ranks, configs, sharded=False):
    """Train in turn in one process group, since starting one is the slow part. Returns the log histories.

    With `sharded`, each step asserts that its rank holds only a part of the weights.
    """
    return on_ranks(ranks, _train_each, list(configs), sharded)[0]


def column(history, key="loss"):
    return [entry[key] for entry in history if key in entry]


def assert_follows(history, expected, config):
    """The oracle's curve, to the rounding of the run's precision."""
    exact = config.precision == "fp32"
    assert column(history) == pytest.approx(expected.losses, abs=1e-4 if exact else 0.02), config
    assert column(history, "grad_norm") == pytest.approx(expected.norms, rel=1e-3 if exact else 0.05), config


def saved_history(out):
    return json.loads(Path(out, "trainer_state.json").read_text())["log_history"]


def arguments(config):
    """The command line that gives `config`."""
    words = []
    for name, value in config.given.items():
        words += [f"--{name}", *map(str, value if isinstance(value, tuple) else [value])]
    return words
