"""Sharded engines that gather or reduce once a step: the same curve, in fewer collectives."""

import json
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForCausalLM

import steadytune
from steadytune.engines.zero.engine import with_block_buckets
from steadytune.memory.choice import Choice
from steadytune.model.loading.tokenizer import load_tokenizer
from steadytune.model.objective import Objective
from steadytune.standalone.resize import resize_embeddings
from steadytune.training.step import Stepper
from tests.support import oracle
from tests.support.families import BALANCED
from tests.support.fitting import ROOMY, choosing, counting_collectives
from tests.support.probes import stock_lora
from tests.support.ranks import on_ranks
from tests.support.runs import ENGINES, assert_follows, small_run, spread, write_model

# Each example goes alone, so a rank has three micro-batches a step.
NOTHING = Choice(1, recomputed=1)
WEIGHTS = replace(NOTHING, keep_weights=True)
GRADIENTS = replace(NOTHING, keep_gradients=True)
BOTH = replace(WEIGHTS, keep_gradients=True)
NEW_TOKENS = ("small language", "your name")
# A user's file whose limit is below a block's size, so that DeepSpeed gathers one matrix at a time.
BY_MATRIX = {"stage": 3, "stage3_max_live_parameters": 4000, "stage3_param_persistence_threshold": 0}
FLAGS = ENGINES | {
    "by_matrix": {"deepspeed": json.dumps({"zero_optimization": BY_MATRIX | {"reduce_bucket_size": 1000}})},
    "shard_grad_op": {"fsdp": "shard_grad_op"},
}
VARIANTS = [
    ("zero3", NOTHING),
    ("zero3", WEIGHTS),
    ("zero3", BOTH),
    ("by_matrix", NOTHING),
    ("by_matrix", BOTH),
    ("offload", BOTH),
    ("zero2", GRADIENTS),
    ("fsdp", WEIGHTS),
    ("fsdp", BOTH),
    ("shard_grad_op", GRADIENTS),
]
MAIN_VARIANTS = [("zero3", NOTHING), ("zero3", BOTH), ("fsdp", BOTH)]


def _train_choosing(runs):
    dist.init_process_group("gloo")
    histories = []
    for config, choice in runs:
        with choosing(choice):
            histories.append(steadytune.train(config))
    return histories


def variants_of(config, variants):
    return [
        (spread(replace(config, output_dir=f"{config.output_dir}{n}", memory_limit=ROOMY, **FLAGS[name]), 2), choice)
        for n, (name, choice) in enumerate(variants)
    ]


def adapted_with_new_rows(config):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(config.model_name_or_path), load_tokenizer(config)
    resize_embeddings(model, len(tokenizer), config.seed, old_length=len(tokenizer) - len(NEW_TOKENS))
    rows = {name: tokenizer.convert_tokens_to_ids(list(NEW_TOKENS)) for name in ("embed_tokens", "lm_head")}
    torch.manual_seed(config.seed)
    settings = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", trainable_token_indices=rows)
    return get_peft_model(model, settings)


def check_variants(config, folder, variants, kinds):
    config = replace(config, max_steps=4, eval_data_path=config.data_path, eval_strategy="steps", eval_steps=2)
    experts = write_model(folder / "experts", "mixtral", **BALANCED)
    changes = {
        "tied": {"model_name_or_path": write_model(folder / "tied", tie_word_embeddings=True, attention_bias=True)},
        "experts": {"model_name_or_path": experts},
        "lora": {"use_lora": True},
        "new_rows": {"use_lora": True, "add_tokens": NEW_TOKENS},
    }
    runs, expected = [], []
    for kind in kinds:
        own = replace(config, output_dir=folder / f"out-{kind}", **changes[kind])
        model = None
        if kind == "new_rows":
            model = adapted_with_new_rows(own)
        elif kind == "lora":
            model = stock_lora(own)
        result = oracle.train(own, model)
        for run in variants_of(own, variants):
            runs.append(run)
            expected.append(result)
    for (run, _), history, result in zip(runs, on_ranks(2, _train_choosing, runs)[0], expected, strict=True):
        assert_follows(history, result, run)


@pytest.mark.full
@pytest.mark.parametrize(
    ("variants", "kinds"),
    [(MAIN_VARIANTS, ["experts", "new_rows"]), (VARIANTS, ["tied", "experts", "lora", "new_rows"])],
    ids=["main", "all"],
)
def test_keeping_leaves_the_curve_as_it_is(config, tmp_path, variants, kinds):
    check_variants(config, tmp_path, variants, kinds)


def _collectives_of_the_last_step(runs):
    take, counts = Stepper.train_step, []

    def counted(self, step, batch):
        if step < self.plan.total_steps - 1:  # ZeRO-3 spends its first micro-batches on learning the layers' order.
            return take(self, step, batch)
        assert len(batch.packs) == 3
        with counting_collectives() as names:
            result = take(self, step, batch)
        counts.append(
            Counter("gather" if "gather" in name else "scatter" if "scatter" in name else "" for name in names)
        )
        return result

    Stepper.train_step = counted
    _train_choosing(runs)
    return counts


@pytest.mark.full
def test_a_block_costs_one_collective_each_time_that_it_must_move(chats, tmp_path):
    blocks, micro_batches = 6, 3
    model = write_model(tmp_path / "deep", num_hidden_layers=blocks, intermediate_size=400)
    config = small_run(model, chats, tmp_path / "out", max_steps=2, share_prefixes=False)
    moves = {  # How often a step gathers the weights, and how often it reduces the gradients.
        ("zero3", NOTHING): (2 * micro_batches, micro_batches),
        ("zero3", BOTH): (1, 1),
        ("fsdp", NOTHING): (2 * micro_batches, micro_batches),
        ("fsdp", WEIGHTS): (1, micro_batches),
        ("fsdp", BOTH): (1, 1),
        ("shard_grad_op", NOTHING): (1, micro_batches),
    }
    counts = on_ranks(2, _collectives_of_the_last_step, variants_of(config, moves))[0]
    for (variant, (gathers, reductions)), count in zip(moves.items(), counts, strict=True):
        # Besides the blocks there are the embedding, the last norm and the head.
        assert gathers * blocks / 2 <= count["gather"] <= gathers * (blocks + 3), (variant, count)
        assert reductions * blocks <= count["scatter"] <= reductions * (blocks + 2), (variant, count)


def _gathered_weights_alive_after_the_forward_pass(runs):
    forward, alive = Objective.forward, []

    def watched(self, *arguments):
        layer, seen = self.inner.model.layers[0].mlp.up_proj, []
        with layer.register_forward_hook(lambda *_: seen.append(StorageWeakRef(layer.weight.untyped_storage()))):
            loss = forward(self, *arguments)
        alive[-1] = not seen[0].expired()
        return loss

    Objective.forward = watched
    dist.init_process_group("gloo")
    for config, choice in runs:
        alive.append(None)
        with choosing(choice):
            steadytune.train(config)
    return alive


def test_zero3_frees_the_weights_of_a_block_that_is_not_recomputed(chats, tmp_path):
    model = write_model(tmp_path / "deep", num_hidden_layers=6)
    config = small_run(model, chats, tmp_path / "out", max_steps=1)
    runs = variants_of(config, [("zero3", Choice(1, 0)), ("zero3", Choice(1, 0, keep_weights=True))])
    assert on_ranks(2, _gathered_weights_alive_after_the_forward_pass, runs)[0] == [False, True]


def test_only_buckets_that_the_file_leaves_open_take_a_blocks_size():
    settings = {"zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": 7}}
    sized = with_block_buckets(settings, block=900, block_trained=500, hidden_size=10)["zero_optimization"]
    assert sized == {"stage": 3, "reduce_bucket_size": 500, "stage3_prefetch_bucket_size": 7}
