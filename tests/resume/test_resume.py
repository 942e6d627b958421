"""A run stopped on one layout goes on, on another, along the unbroken run's curve."""

import json
import random
import shutil
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import steadytune
from steadytune import UserError
from steadytune.checkpoint.format import read_manifest
from steadytune.training import preflight
from steadytune.training.step import Stepper
from tests.support import oracle
from tests.support.checkpoints import SAVING, contents, on, stopped_at, whole_state
from tests.support.ranks import on_ranks
from tests.support.runs import ENGINES, column, saved_history, small_run, spread, train_each, write_chats, write_model

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1"


def train_grouped(runs):
    """`runs` pairs a rank count with a configuration."""
    for ranks in sorted({ranks for ranks, _ in runs}):
        train_each(ranks, [config for count, config in runs if count == ranks])


def check_moves(config, folder, moves):
    """Each move is ((ranks, engine), step, (ranks, engine))."""
    sources = {
        source: spread(replace(config, output_dir=folder / str(source), **on(source[1]), **SAVING), source[0])
        for source, _, _ in moves
    }
    train_grouped([(ranks, run) for (ranks, _), run in sources.items()])
    resumed = [
        (
            ranks,
            stopped_at(
                sources[source], step, folder / f"{source}-{step}-{ranks}-{engine}", **on(engine), save_strategy="no"
            ),
        )
        for source, step, (ranks, engine) in moves
    ]
    train_grouped(resumed)
    expected = oracle.train(config)
    for _, run in resumed:
        history = saved_history(run.output_dir)
        assert column(history, "step") == [1, 2, 3, 4, 5, 6]
        assert column(history) == pytest.approx(expected.losses, abs=1e-4), run.output_dir
        assert column(history, "learning_rate") == pytest.approx(expected.rates, rel=1e-12)


def moves_in_a_ring():
    """Each engine saves once and resumes once."""
    ring = [(1, "torch"), (3, "zero3"), (2, "torch"), (3, "fsdp"), (2, "zero2"), (3, "zero1"), (2, "offload")]
    return [(source, 2 + index % 2, ring[index - 1]) for index, source in enumerate(ring)]


def moves_between_all_engines():
    """Mid-epoch and at an epoch's end, with seeded rank counts."""
    engines = [("torch", [1]), ("torch", [2, 3]), *product(["zero2", "zero3", "offload", "fsdp"], [[1, 2, 3]])]
    draw = random.Random(0)
    moves = [
        ((draw.choice(saving), source), step, (draw.choice(resuming), target))
        for (source, saving), step, (target, resuming) in product(engines, [2, 3], engines)
    ]
    assert len(set(moves)) == 72 and len({(source[0], target[0]) for source, _, target in moves}) == 9
    return moves


@pytest.mark.full
@pytest.mark.parametrize("moves", [moves_in_a_ring, moves_between_all_engines])
def test_engines_resume_each_others_checkpoints(config, tmp_path, moves):
    check_moves(config, tmp_path, moves())


@pytest.mark.full
def test_8_ranks_to_4_with_the_same_command(config, tmp_path):
    command = replace(config, gradient_accumulation_steps=1, **ENGINES["zero3"], **SAVING)
    train_each(8, [command])
    (history,) = train_each(4, [stopped_at(command, 2, tmp_path / "four")])
    assert column(history) == pytest.approx(
        oracle.train(replace(config, gradient_accumulation_steps=8)).losses, abs=1e-4
    )


def test_an_unchanged_layout_resumes_bit_for_bit_in_bf16_with_dropout(config, tmp_path):
    model = write_model(tmp_path / "model", attention_dropout=0.2)
    config = spread(
        replace(
            config,
            model_name_or_path=model,
            bf16=True,
            gradient_checkpointing=True,
            max_steps=4,
            save_strategy="steps",
            save_steps=2,
        ),
        2,
    )
    unbroken = [replace(config, output_dir=tmp_path / name, **flags) for name, flags in ENGINES.items()]
    expected = train_each(2, unbroken)
    resumed = [stopped_at(run, 2, Path(f"{run.output_dir}-resumed")) for run in unbroken]
    assert train_each(2, resumed) == expected
    for first, second in zip(unbroken, resumed, strict=True):
        states = [whole_state(f"{run.output_dir}/checkpoint-4") for run in (first, second)]
        torch.testing.assert_close(*states, atol=0, rtol=0)


def _fp16_under_zero(configs):
    """DeepSpeed refuses fp16 on a CPU without the instructions, but its code runs there."""
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

    CPU_Accelerator.is_fp16_supported = lambda self: True
    CPU_Accelerator.supported_dtypes = lambda self: [torch.float, torch.bfloat16, torch.float16]
    dist.init_process_group("gloo")
    return [steadytune.train(config) for config in configs]


def test_the_loss_scale_moves_between_engines(config, tmp_path):
    scaling = {"initial_scale_power": 21, "hysteresis": 1}
    high = json.dumps({"zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"}, "fp16": scaling})
    first = spread(replace(config, fp16=True, deepspeed=high, max_steps=8, **SAVING), 2)
    (expected,), _ = on_ranks(2, _fp16_under_zero, [first])
    skipped = column(expected, "grad_norm")[:4].count(None)
    saved = read_manifest(tmp_path / "out" / "checkpoint-4")
    assert 0 < skipped < 4
    assert (saved.adam_step, saved.loss_scale["scale"]) == (4 - skipped, 2.0 ** (21 - skipped))
    others = [stopped_at(first, 4, tmp_path / name, **on(name)) for name in ("zero2", "fsdp")]
    for run, history in zip(others, on_ranks(2, _fp16_under_zero, others)[0], strict=True):
        assert column(history)[:6] == pytest.approx(column(expected)[:6], abs=0.01)
        assert read_manifest(Path(run.output_dir, "checkpoint-5")).loss_scale["scale"] > 2.0**16


@pytest.fixture
def saved(config):
    config = replace(config, **SAVING)
    steadytune.train(config)
    return config


def test_precision_and_micro_batch_may_change_and_the_log_says_so(saved, tmp_path, capsys):
    history = steadytune.train(
        stopped_at(saved, 2, tmp_path / "next", bf16=True, per_device_train_batch_size=4, seed=1)
    )
    assert column(history) == pytest.approx(column(saved_history(saved.output_dir)), abs=0.02)
    out, err = capsys.readouterr()
    assert "precision, from fp32 to bf16" in out and "per device batch, from 1 to 4" in out
    assert "6 examples an update, as in the checkpoint" in out and "seed, 42, stays" in err


def test_more_epochs_extend_the_run_at_a_new_rate(saved, capsys):
    before = saved_history(saved.output_dir)
    history = steadytune.train(replace(saved, num_train_epochs=3, learning_rate=1e-3, lr_scheduler_type="constant"))
    assert history[:6] == before and column(history, "learning_rate")[6:] == [1e-3] * 3
    out = capsys.readouterr().out
    assert "total steps, from 6 to 9" in out and "learning rate, from 0.003 to 0.001" in out


def test_a_larger_vocabulary_keeps_old_rows_and_starts_new_ones_fresh(saved, tmp_path):
    tokens = [f"<new{number}>" for number in range(9)]
    grown = stopped_at(saved, 2, tmp_path / "grown", add_tokens=tokens, learning_rate=0, max_steps=3, **on("zero3"))
    train_each(3, [grown])
    old, new = whole_state(f"{saved.output_dir}/checkpoint-2"), whole_state(f"{grown.output_dir}/checkpoint-3")
    name, rows = "model.embed_tokens.weight", 607 * 32
    assert len(new["weight", name]) == 613 * 32 and torch.equal(new["weight", name][:rows], old["weight", name])
    assert new["weight", name][rows:].abs().min() > 0 and not new["exp_avg_sq", name][rows:].any()
    assert (new["exp_avg_sq", name][:rows] >= 0.9989 * old["exp_avg_sq", name]).all() and old["exp_avg_sq", name].any()


def test_a_template_that_writes_the_date_resumes_on_another_day(config, tmp_path, monkeypatch):
    turns = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    prompt = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%Y') }}" + turns + prompt)
    config = replace(config, template=str(tmp_path / "dated.jinja"), **SAVING)
    with monkeypatch.context() as patch:
        patch.setattr(preflight, "data_settings", lambda _: (config.seed, "1999-12-31"))
        expected = steadytune.train(config)
    assert steadytune.train(stopped_at(config, 2, tmp_path / "later", overwrite_cache=True)) == expected
    assert steadytune.train(replace(config, output_dir=tmp_path / "today")) != expected


@pytest.mark.parametrize("strategy", ["steps", "no"])
def test_a_finished_run_says_so_and_harms_nothing(config, tmp_path, capsys, strategy):
    config = replace(config, save_strategy=strategy)
    history, before = steadytune.train(config), contents(config.output_dir)
    moved = shutil.copy(config.data_path[0], tmp_path / "same data.txt")
    assert steadytune.train(replace(config, data_path=moved)) == history
    assert "already finished" in capsys.readouterr().out
    with pytest.raises(UserError, match="output_dir"):
        steadytune.train(replace(config, data_path=write_chats(tmp_path / "other.jsonl", 5)))
    assert contents(config.output_dir) == before


def test_a_named_checkpoint_does_not_overwrite_another_runs_folder(saved, tmp_path):
    backup = shutil.copytree(Path(saved.output_dir, "checkpoint-2"), tmp_path / "backup")
    other = write_model(tmp_path / "other", seed=1)
    before = (other / "model.safetensors").read_bytes()
    with pytest.raises(UserError, match="holds the work of another run"):
        steadytune.train(replace(saved, resume_from_checkpoint=backup, output_dir=other))
    assert (other / "model.safetensors").read_bytes() == before
    assert len(steadytune.train(replace(saved, resume_from_checkpoint=backup))) == 6


def test_a_crash_in_the_export_loses_nothing(saved, monkeypatch):
    path = Path(saved.output_dir, "model.safetensors")
    before = path.read_bytes()
    path.unlink()
    monkeypatch.setattr(Stepper, "train_step", lambda *_: pytest.fail("A step was trained again."))
    assert len(steadytune.train(saved)) == 6 and path.read_bytes() == before


def test_other_data_or_another_model_is_refused_by_name(saved, tmp_path):
    changes = {
        "data differs .it had 17 examples": {"data_path": write_chats(tmp_path / "other.jsonl", 18)},
        "data differs": {"template": "selfrag"},
        "num_hidden_layers was 2, and is 1": {"model_name_or_path": write_model(tmp_path / "one", num_hidden_layers=1)},
        "has other weights": {"model_name_or_path": write_model(tmp_path / "twin", seed=1)},
        "trained the whole model": {"use_lora": True},
    }
    for message, change in changes.items():
        with pytest.raises(UserError, match=f"{message}.*--init_from_checkpoint"):
            steadytune.train(replace(saved, **change))


def test_init_from_checkpoint_starts_anew_from_the_weights(saved, tmp_path):
    anew = replace(saved, data_path=write_chats(tmp_path / "other.jsonl", 12, seed=1), output_dir=tmp_path / "anew")
    history = steadytune.train(replace(anew, init_from_checkpoint=Path(saved.output_dir, "checkpoint-6")))
    expected = oracle.train(replace(anew, model_name_or_path=saved.output_dir))
    assert column(history) == pytest.approx(expected.losses, abs=1e-4)
    wider = replace(
        anew, model_name_or_path=write_model(tmp_path / "wide", intermediate_size=40), output_dir=tmp_path / "no"
    )
    with pytest.raises(UserError, match="do not fit this run"):
        steadytune.train(replace(wider, init_from_checkpoint=saved.output_dir))


def test_a_named_checkpoint_starts_a_branch_and_a_rerun_goes_on_with_it(saved, capsys):
    out = Path(saved.output_dir)
    branch = replace(saved, resume_from_checkpoint=out / "checkpoint-3", learning_rate=1e-4)
    first = steadytune.train(branch)
    assert column(first, "step") == [1, 2, 3, 4, 5, 6] and first[-1]["learning_rate"] < 1e-4
    assert sorted(path.name for path in out.glob("*.superseded")) == [f"checkpoint-{n}.superseded" for n in (4, 5, 6)]
    assert steadytune.train(replace(branch, max_steps=7))[:6] == first
    assert "checkpoint-6 at step 6 of 7" in capsys.readouterr().out


def test_a_format_1_checkpoint_still_resumes(tmp_path):
    """The fixture was saved by ZeRO-3 on 2 ranks. It must never be regenerated: add another for a new format."""
    config = small_run(FIXTURE / "model", FIXTURE / "chats.jsonl", tmp_path / "out")
    history = steadytune.train(replace(config, resume_from_checkpoint=FIXTURE / "checkpoint-2"))
    expected = oracle.train(config)
    assert column(history) == pytest.approx(expected.losses, abs=1e-4)
    assert history[:2] == saved_history(FIXTURE / "checkpoint-2")
    exported = load_file(tmp_path / "out" / "model.safetensors")["model.norm.weight"]
    torch.testing.assert_close(exported, expected.model.model.norm.weight.data, atol=1e-4, rtol=0)
