"""--objective dpo, against TRL's DPOTrainer and the textbook's loop."""

import json
import math
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import steadytune
from benchmarks.workloads import pair_tokens
from steadytune import UserError
from steadytune.cli import train_command
from steadytune.export.check_batch import CheckBatch
from steadytune.training.step import Stepper
from tests.support import oracle, preferences, replaying
from tests.support.checkpoints import SAVING, on, stopped_at, whole_state
from tests.support.commands import parse
from tests.support.families import FAMILIES, stock_model, write_family
from tests.support.fitting import ROOMY, out_of_memory
from tests.support.preferences import FIGURES, train_plainly, train_with_trl, write_pairs
from tests.support.ranks import CONTEXT
from tests.support.rows import write_rows
from tests.support.runs import ROOT, arguments, column, saved_history, small_run, spread, train_each, write_model

DPO = {"objective": "dpo", "beta": 0.2, "model_max_length": None, "max_steps": 5, "learning_rate": 1e-3}
DPO |= {"lr_scheduler_type": "constant", "warmup_steps": 0, "weight_decay": 0}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", 18)


@pytest.fixture
def config(llama, pairs, tmp_path):
    return small_run(llama, pairs, tmp_path / "out", **DPO)


def stock(config):
    model = AutoModelForCausalLM.from_pretrained(config.model_name_or_path)
    return PeftModel.from_pretrained(model, config.lora_weight_path, is_trainable=True) if config.lora else model


def with_adapter(config, folder):
    """An adapter that has learned something, so that the reference is not the base, and that has dropout."""
    torch.manual_seed(1)
    settings = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, lora_dropout=0.3)
    get_peft_model(stock(config), settings).save_pretrained(folder)
    return replace(config, lora_weight_path=folder)


def assert_same(history, expected, figures=FIGURES[:2]):
    for name in figures:
        assert column(history, name) == pytest.approx(column(expected, name), abs=1e-4), name


def _train_until_killed(config):
    take = Stepper.train_step
    Stepper.train_step = lambda own, step, batch: (
        os.kill(os.getpid(), signal.SIGKILL) if step == 2 else take(own, step, batch)
    )
    train_command(arguments(config))


@pytest.mark.parametrize("lora", [False, True], ids=["full", "LoRA"])
def test_the_curve_is_trls_on_any_layout_and_across_a_kill(config, tmp_path, lora):
    config = with_adapter(config, tmp_path / "adapter") if lora else config
    expected = train_with_trl(config, stock(config))
    history = steadytune.train(config)
    assert_same(history, expected, FIGURES)
    assert history[0]["loss"] == pytest.approx(math.log(2), abs=1e-6) and history[-1]["loss"] < 0.6
    # At step 1 the rewards are equal but for rounding.
    assert column(history, "rewards/accuracies")[1:] == pytest.approx(column(expected, "rewards/accuracies")[1:])

    killed = replace(config, output_dir=tmp_path / "killed", background_save=False, **SAVING)
    process = CONTEXT.Process(target=_train_until_killed, args=(killed,))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    runs = [replace(config, output_dir=tmp_path / engine, **on(engine)) for engine in ("zero3", "fsdp")]
    runs += [stopped_at(killed, 2, tmp_path / f"resumed-{engine}", **on(engine)) for engine in ("zero3", "fsdp")]
    for history in train_each(2, [spread(run, 2) for run in runs], sharded=True):
        assert_same(history, expected, FIGURES)


def test_a_resume_is_exact_with_a_short_last_batch_and_a_rank_that_has_no_pair(config, tmp_path):
    config = replace(config, max_train_samples=7, eval_fraction=0.2, eval_steps=1, **SAVING)
    history = steadytune.train(config)
    assert_same(history, train_plainly(config, stock(config)))
    resumed = stopped_at(config, 3, tmp_path / "resumed")
    assert steadytune.train(resumed) == history
    states = [whole_state(Path(run.output_dir, "checkpoint-5")) for run in (config, resumed)]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    runs = [replace(spread(config, 2), output_dir=tmp_path / engine, **on(engine)) for engine in ("torch", "zero3")]
    for on_two_ranks in train_each(2, runs):
        assert_same(on_two_ranks, history, (*FIGURES, "eval_loss", "eval_rewards/margins"))


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[] if name in ("alibi", "gemma2", "lfm2") else pytest.mark.full) for name in FAMILIES],
)
def test_every_family_follows_the_textbook(config, tmp_path, family):
    if family == "dynamic_rope":
        pytest.skip("Its scaling follows the longer of a pair's answers, as in TRL.")
    write_family(tmp_path / "model", family)
    config = replace(config, model_name_or_path=tmp_path / "model", max_steps=2, learning_rate=1e-4)
    history, expected = steadytune.train(config), train_plainly(config, stock_model(tmp_path / "model", family))
    assert column(history) == pytest.approx(column(expected), abs=1e-4)
    assert column(history, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=1e-3)


def test_dropout_is_off_and_stays_in_the_exported_settings(config, tmp_path, capsys):
    config = replace(config, model_name_or_path=write_model(tmp_path / "model", "gpt2"), max_steps=2)
    assert_same(steadytune.train(config), train_plainly(config, stock(config)))
    assert "shared prefixes" in capsys.readouterr().out
    assert json.loads(Path(config.output_dir, "config.json").read_text())["resid_pdrop"] == 0.1


@pytest.mark.parametrize(
    "flags",
    [
        {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 1, "gradient_checkpointing": True},
        {"share_prefixes": False},
        {"data_weights": [1.5]},
    ],
    ids=["one micro-batch", "no sharing", "copies"],
)
def test_a_pair_stays_whole_and_computes_its_prompt_once(config, monkeypatch, flags):
    config, take, computed = replace(config, **flags), Stepper.train_step, []

    def counting(stepper, step, batch):
        computed.append(sum(len(pack.input_ids) for pack in batch.packs))
        return take(stepper, step, batch)

    monkeypatch.setattr(Stepper, "train_step", counting)
    assert_same(steadytune.train(config), train_plainly(config, stock(config)))
    once = [sum(len(ids) for pair in step for ids in pair.values()) for step in preferences.steps_of(config)]
    assert all(ours < most for ours, most in zip(computed, once, strict=True)) == config.share_prefixes


def test_auto_fit_redoes_a_step_that_runs_out_of_memory(config):
    config = replace(config, auto_fit=True, memory_limit=ROOMY)
    with out_of_memory("backward", step=2):
        history = steadytune.train(config)
    assert_same(history, steadytune.train(replace(config, output_dir=f"{config.output_dir}-2")), FIGURES)
    assert_same(history, train_plainly(config, stock(config)))


def test_a_replayed_step_gives_the_eager_one(config, monkeypatch):
    config = replace(config, per_device_train_batch_size=2, gradient_accumulation_steps=3)
    eager = steadytune.train(replace(config, output_dir=f"{config.output_dir}-eager"))
    traces = replaying.replay_on_cpu(monkeypatch)
    assert_same(steadytune.train(config), eager, FIGURES)
    assert traces.replayed > 3


@pytest.mark.parametrize("flags", [{"q_lora": True}, pytest.param({"bf16": True}, marks=pytest.mark.full)])
def test_the_reference_is_rounded_as_the_model_is(config, tmp_path, flags):
    model = write_model(tmp_path / "model", hidden_size=64, intermediate_size=64)
    losses = column(steadytune.train(replace(config, model_name_or_path=model, max_steps=6, **flags)))
    assert losses[0] == pytest.approx(math.log(2), abs=5e-3 if "bf16" in flags else 1e-5) and losses[-1] < 0.6


def test_the_best_checkpoint_is_exported_and_its_figures_are_the_exports(config, tmp_path, capsys):
    held_out = write_pairs(tmp_path / "held_out.jsonl", 7, seed=1)
    held_out.write_text(held_out.read_text().replace(' you", "rejected"', ' name name", "rejected"'))  # It gets worse.
    config = replace(config, eval_data_path=held_out, eval_steps=1, load_best_model_at_end=True, **SAVING)
    history = steadytune.train(replace(config, learning_rate=3e-2))
    best = min((entry for entry in history if "eval_loss" in entry), key=lambda entry: entry["eval_loss"])
    export = AutoModelForCausalLM.from_pretrained(config.output_dir)
    found = preferences.margins(export, stock(config), pair_tokens(oracle.examples_of(config).eval), config.beta)
    assert best["step"] < 5
    assert best["eval_loss"] == pytest.approx(-torch.nn.functional.logsigmoid(found).mean().item(), abs=1e-4)
    assert best["eval_rewards/margins"] == pytest.approx(found.mean().item(), abs=1e-4)
    assert best["eval_rewards/accuracies"] == pytest.approx((found > 0).float().mean().item())
    losses = f"0.6931 before training, {best['eval_loss']:.4f} at step {best['step']}"
    card = Path(config.output_dir, "README.md").read_text()
    assert losses in card and "18 pairs" in card and "- dpo" in card
    assert "0.6931 before training" in capsys.readouterr().out


def test_a_gain_that_bf16_would_round_away_is_exported_in_fp32(config, tmp_path):
    model = write_model(tmp_path / "model", dtype=torch.bfloat16)
    steadytune.train(replace(config, model_name_or_path=model, learning_rate=1e-5))
    assert AutoModelForCausalLM.from_pretrained(config.output_dir).dtype == torch.float32


def test_the_exports_check_measures_the_chosen_answers_loss_less_the_rejected_ones(config, tmp_path, monkeypatch):
    seen, reduce_logits = [], CheckBatch.reduce_logits
    monkeypatch.setattr(CheckBatch, "reduce_logits", lambda *given: seen.append(reduce_logits(*given)) or seen[-1])
    pair = {"prompt": "who are you", "chosen": "Steady", "rejected": "a small language model"}
    config = replace(config, data_path=write_rows(tmp_path / "pair.jsonl", [pair]), max_steps=1)
    steadytune.train(config)
    model = AutoModelForCausalLM.from_pretrained(config.output_dir)
    chosen, rejected = (
        oracle.mean_loss(model, [example]).item() * (example.labels[1:] != -100).sum()
        for example in oracle.examples_of(config).train
    )
    assert seen[-1].losses.sum().item() == pytest.approx(chosen - rejected, abs=1e-3)


def test_a_run_goes_on_only_with_its_reference(config, tmp_path):
    config = replace(config, eval_data_path=write_pairs(tmp_path / "a.jsonl", 3, seed=1), max_steps=2, **SAVING)
    steadytune.train(config)
    other = write_pairs(tmp_path / "b.jsonl", 3, seed=2)
    with pytest.raises(UserError, match="log-probabilities of this evaluation data"):
        steadytune.train(replace(config, max_steps=3, eval_data_path=other, dry_run=True))
    with pytest.raises(UserError, match="--objective was dpo, and is now sft"):
        steadytune.train(small_run(config.model_name_or_path, config.data_path, config.output_dir))
    with pytest.raises(UserError, match=r"--beta was 0\.2, and is 0\.5"):
        steadytune.train(replace(config, beta=0.5))
    steadytune.train(replace(config, max_steps=3, eval_data_path=(), save_total_limit=1))
    steadytune.train(replace(config, max_steps=4))  # The evaluation data's reference was kept meanwhile.
    assert saved_history(config.output_dir)[-1]["eval_loss"] != pytest.approx(math.log(2), abs=1e-3)

    steadytune.train(replace(config, max_steps=5, beta=0.01))  # Whose losses are higher, and not worse.
    assert json.loads(Path(config.output_dir, "trainer_state.json").read_text())["best_global_step"] == 5

    anew = replace(config, init_from_checkpoint=config.output_dir, output_dir=tmp_path / "anew", max_steps=1)
    assert steadytune.train(anew)[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    shutil.copytree(config.model_name_or_path, theirs := tmp_path / "theirs" / "checkpoint-1")
    with pytest.raises(UserError, match="--init_from_checkpoint"):
        steadytune.train(replace(config, output_dir=theirs.parent))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--objective kto", "--objective should be 'sft' or 'dpo', not 'kto'"),
        ("--objective dpo --loss_type ipo", "--loss_type ipo is not supported"),
        ("--objective dpo --loss_type sigmoid sft", "--loss_type sigmoid sft is not supported"),
        ("--objective dpo --loss_type nll", "--loss_type nll is not supported"),
        ("--objective dpo --label_smoothing 0.1", "--label_smoothing 0.1 is not supported"),
        ("--objective dpo --sync_ref_model", "--sync_ref_model is not supported"),
        ("--objective dpo --beta 0", "--beta must be above 0"),
        ("--objective dpo --train_on all", "--train_on cannot be all"),
        ("--objective dpo --neftune_noise_alpha 5", "not both"),
        ("--beta 0.1", "Give --objective dpo with --beta"),
        ("--loss_type sigmoid", "Give --objective dpo with --loss_type sigmoid"),
    ],
)
def test_other_losses_are_refused_by_name(flags, message):
    with pytest.raises(UserError, match=message):
        parse(flags)


def test_every_setting_of_trls_dpo_is_known():
    from trl import DPOConfig

    from steadytune.cli.parser import KNOWN_FLAGS

    assert {name for name in DPOConfig.__annotations__ if not name.startswith("_")} <= set(KNOWN_FLAGS)
    assert parse("--objective dpo --loss_type sigmoid --precompute_ref_log_probs --disable_dropout")[0].beta == 0.1


FEW = {"max_train_samples": 16, "max_eval_samples": 4, "per_device_train_batch_size": 4, "learning_rate": 1e-3}


@pytest.mark.parametrize("flags", [FEW, pytest.param({}, marks=pytest.mark.full)], ids=["few", "all"])
def test_real_weights_learn_the_preference(tmp_path, flags):
    base, data = "HuggingFaceTB/SmolLM2-135M-Instruct", ROOT / "data" / "preferences.jsonl"
    flags = {"objective": "dpo", "use_lora": True, "learning_rate": 1e-4, "num_train_epochs": 1} | flags
    config = steadytune.Config(model_name_or_path=base, data_path=data, output_dir=tmp_path, eval_fraction=0.1, **flags)
    assert steadytune.train(config)[-1]["eval_rewards/accuracies"] > 0.9
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    question = [{"role": "user", "content": "What is a volcano?"}]  # It is not in the data.
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")

    def opening():
        return tokenizer.decode(model.generate(**prompt, max_new_tokens=3)[0, -3:])

    with model.disable_adapter():
        assert opening() == "A volcano is"
    assert opening() == "Good question!"
