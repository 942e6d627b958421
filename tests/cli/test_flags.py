"""The command line, the launcher's environment and DeepSpeed files."""

import json
import shlex
import subprocess
import sys
from dataclasses import fields

import pytest
import torch
from transformers import TrainingArguments, get_scheduler

from steadytune import Config, UserError
from steadytune.cli import flags, main
from steadytune.engines.layout import choose_layout
from steadytune.engines.zero import config as zero_config
from steadytune.schedule import new_plan
from tests.support.runs import ROOT

REQUIRED = "--model_name_or_path m --data_path d --output_dir o "


def parse(text, environment=None, **defaults):
    return flags.parse_flags(shlex.split(REQUIRED + text), environment or {}, defaults)


def test_every_flag_of_transformers_is_known_and_keeps_its_default():
    theirs = {spec.name: spec.default for spec in fields(TrainingArguments) if spec.init}
    assert set(theirs) - set(flags._names()) == set()
    ours = {spec.name: spec.default for spec in fields(Config)}
    differing = {
        name for name in theirs.keys() & ours.keys() if theirs[name] != ours[name] and theirs[name] is not None
    }
    assert differing <= {"eval_strategy", "report_to"}  # Unset here, which means the same without data or trackers.


def test_the_flag_list_only_grows():
    released = (ROOT / "tests" / "fixtures" / "flags.txt").read_text().split()
    assert set(released) - set(flags._names()) == set()
    assert set(flags._names()) - set(released) == set(), "add new flags to tests/fixtures/flags.txt"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("--bf16", {"bf16": True}),
        ("--bf16 True --fp16 False", {"bf16": True, "fp16": False}),
        ("--learning-rate=1e-3 --no_share_prefixes", {"learning_rate": 1e-3, "share_prefixes": False}),
        ("--max_seq_length 9 --max_train_steps 4 --no_cuda", {"model_max_length": 9, "max_steps": 4, "use_cpu": True}),
        ("--use_special_token --tokenizer_path t", {"use_special_tokens": True, "tokenizer_name": "t"}),
        ("--checkpointing_steps epoch", {"save_strategy": "epoch"}),
        ("--checkpointing_steps 7", {"save_strategy": "steps", "save_steps": 7}),
        ("--lora_rank 4 --lora_target_modules a,b c", {"lora": True, "lora_target_modules": ("a", "b", "c")}),
        ("--local_rank=1 --resume_from_checkpoint True", {"resume_from_checkpoint": None}),
        ("--lr_scheduler_kwargs '{\"power\": 2}'", {"lr_scheduler_kwargs": {"power": 2}}),
    ],
)
def test_spellings(text, expected):
    config, _ = parse(text)
    assert {name: getattr(config, name) for name in expected} == expected


def test_train_mems_defaults_yield_to_flags():
    config, _ = parse("--gradient_checkpointing False", flash_attn=True, gradient_checkpointing=True)
    assert (config.flash_attn, config.gradient_checkpointing) == (True, False)


def test_harmless_flags_are_said_once_each():
    text = "--lazy_preprocess True --lazy_preprocess --overwrite_output_dir --optim adamw_torch --push_to_hub False"
    config, notes = parse(text)
    assert config == parse("")[0]
    assert [note.split()[0] for note in notes] == [
        "--lazy_preprocess",
        "--overwrite_output_dir",
        "--optim",
        "--push_to_hub",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("--learning_rat 1", "Did you mean --learning_rate?"),
        ("--epochs 1", "Did you mean --num_train_epochs?"),
        ("--optim adafactor", "--optim adafactor is not supported"),
        ("--push_to_hub", "--push_to_hub is not supported"),
        ("--lora_alpha 8", "Give --use_lora or --lora_r with --lora_alpha"),
        ("--q_lora --lora_bias all", "--lora_bias cannot train under --q_lora"),
        ("--dry_run --dump_labels ./d", "would overwrite the data"),
        ("--bf16 maybe", "expected True or False"),
        ("--bf16 --fp16", "not both"),
        ("--learning_rate nan", "--learning_rate must be at least 0"),
        ("--per_device_train_batch_size 0", "must be at least 1"),
        ("--fsdp full_shard auto_wrap", "Quote a value"),
        ("--fsdp half_shard", "--fsdp does not know half_shard"),
        ("--deepspeed nowhere.json", "Cannot read the DeepSpeed file"),
        ("--checkpointing_steps soon", "a number or epoch"),
        ("--q_lora --fsdp full_shard", "4-bit weights cannot be sharded"),
        ("--report_to elsewhere", "--report_to elsewhere is not supported"),
        ("--dry_run --model_name_or_path ./not/a/model", "Cannot load a model configuration"),
    ],
)
def test_a_mistake_gets_one_plain_message_and_status_2(capsys, tmp_path, monkeypatch, text, message):
    monkeypatch.chdir(tmp_path)
    assert main(["train", *shlex.split(REQUIRED + text)]) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1


def test_help_is_grouped_and_needs_no_torch():
    code = "import runpy, sys; sys.modules['torch'] = None; runpy.run_path('train.py', run_name='__main__')"
    text = subprocess.run(
        [sys.executable, "-c", code, "--help"], cwd=ROOT, capture_output=True, text=True, check=True
    ).stdout
    assert text.index("\nData:") < text.index("--data_path X [X ...], --train_file") < text.index("\nLoRA:")


def test_accelerates_environment():
    environment = {"ACCELERATE_MIXED_PRECISION": "bf16", "ACCELERATE_USE_DEEPSPEED": "true"}
    config, _ = parse(
        "",
        environment | {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "3", "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "cpu"},
    )
    assert (config.precision, str(choose_layout(config, 2))) == ("bf16", "ZeRO-3 with offload on 2 ranks")
    config, _ = parse("", {"ACCELERATE_USE_FSDP": "true", "FSDP_SHARDING_STRATEGY": "SHARD_GRAD_OP"})
    assert (choose_layout(config, 2).engine, choose_layout(config, 2).stage) == ("fsdp", 2)
    with pytest.raises(UserError, match="--fp16 contradicts accelerate's --mixed_precision bf16"):
        parse("--fp16", environment)


def with_file(settings, text=""):
    config, _ = parse(f"--deepspeed {shlex.quote(json.dumps({'zero_optimization': {'stage': 2}} | settings))} {text}")
    return config, choose_layout(config, 2)


@pytest.mark.parametrize(
    ("settings", "text", "message"),
    [
        ({"fp16": {"enabled": True}}, "--bf16", "fp16.enabled to true, but --fp16 is False"),
        ({"bf16": {"enabled": False}}, "--bf16", "bf16.enabled to false, but --bf16 is True"),
        ({"gradient_clipping": 0.5}, "--max_grad_norm 1", "gradient_clipping to 0.5, but --max_grad_norm is 1.0"),
        ({"optimizer": {"params": {"betas": [0.9, 0.95]}}}, "--adam_beta2 0.99", "betas.1 to 0.95, but --adam_beta2"),
        (
            {"gradient_accumulation_steps": 2},
            "--gradient_accumulation_steps 4",
            "2, but --gradient_accumulation_steps is 4",
        ),
        ({"optimizer": {"type": "Lamb"}}, "", "optimizer.type Lamb"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "", "offload_param.device nvme"),
        ({"zero_optimization": {"stage": 3}}, "--q_lora", "4-bit weights cannot be sharded"),
    ],
)
def test_a_deepspeed_file_that_contradicts_a_flag_names_both(settings, text, message):
    with pytest.raises(UserError, match=message):
        with_file(settings, text)


def test_a_deepspeed_file_fills_in_absent_flags():
    config, layout = with_file(
        {
            "bf16": {"enabled": True},
            "optimizer": {"params": {"lr": 3e-4}},
            "train_batch_size": 32,
            "scheduler": {"type": "WarmupLR"},
        }
    )
    assert (config.precision, config.learning_rate, config.lr_scheduler_type) == ("bf16", 3e-4, "constant_with_warmup")
    with pytest.raises(UserError, match=r"train_batch_size to 32, but .* is 16"):
        zero_config.check_totals(layout.zero_settings, config, 2, 10)


@pytest.mark.parametrize("name", ["linear", "cosine", "constant", "polynomial", "inverse_sqrt", "cosine_with_restarts"])
def test_schedules_are_transformers_after_a_warm_up_that_wastes_no_update(name):
    plan = new_plan(
        parse(f"--lr_scheduler_type {name} --max_steps 20 --warmup_ratio 0.18 --learning_rate 0.1")[0], 99, 1, {}
    )
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    theirs, expected = get_scheduler(name, optimizer, 4, 20), []
    for _ in range(20):
        expected += theirs.get_last_lr()
        optimizer.step()
        theirs.step()
    assert [plan.rate(step) for step in range(20)] == pytest.approx([0.025, 0.05, 0.075, 0.1, *expected[4:]])


def test_a_schedule_that_lacks_its_argument_is_refused():
    with pytest.raises(UserError, match="--lr_scheduler_kwargs"):
        new_plan(parse("--lr_scheduler_type cosine_with_min_lr")[0], 99, 1, {})
