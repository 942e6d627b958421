"""The command line and the launcher's environment."""

import json
import shlex
import subprocess
import sys
from dataclasses import fields

import pytest
import torch
from transformers import TrainingArguments, get_scheduler

from steadytune import Config, UserError
from steadytune.cli import exit_status, main
from steadytune.cli.commands import COMMANDS
from steadytune.cli.parser import KNOWN_FLAGS
from steadytune.engines.layout import choose_layout
from steadytune.schedule import new_plan
from tests.support.commands import parse
from tests.support.flag_reference import flag_reference
from tests.support.runs import ROOT

REQUIRED = "--model_name_or_path m --data_path d --output_dir o "


def test_every_flag_of_transformers_is_known_and_keeps_its_default():
    theirs = {spec.name: spec.default for spec in fields(TrainingArguments) if spec.init}
    assert set(theirs) - set(KNOWN_FLAGS) == set()
    ours = {spec.name: spec.default for spec in fields(Config)}
    differing = {
        name for name in theirs.keys() & ours.keys() if theirs[name] != ours[name] and theirs[name] is not None
    }
    # The first two are unset here, which means the same without data or trackers. Both defaults of --optim are AdamW.
    assert differing <= {"eval_strategy", "report_to", "optim"}


def test_every_flag_of_trls_script_is_known():
    from trl.scripts.sft import make_parser

    theirs = {action.dest for action in make_parser()._actions} - {"help"}
    assert len(theirs) > 100 and theirs - set(KNOWN_FLAGS) == set()


def test_no_flag_is_of_two_kinds():
    assert len(KNOWN_FLAGS) == len(set(KNOWN_FLAGS))


def test_the_flag_reference_is_current():
    page = (ROOT / "docs" / "flags.md").read_text()
    assert page == flag_reference() + "\n", "run: python -m tests.support.flag_reference > docs/flags.md"
    assert [name for name in KNOWN_FLAGS if f"`--{name}`" not in page] == ["local_rank"]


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
        ("--lora_r 4 --lora_target_modules 'a, b' c, d", {"lora_target_modules": ("a", "b", "c", "d")}),
        ("--local_rank=1 --resume_from_checkpoint True", {"resume_from_checkpoint": None}),
        ("--report_to wandb --report-to tensorboard", {"report_to": ("wandb", "tensorboard")}),
        ("--max_length 9 --use_peft --load_in_4bit", {"model_max_length": 9, "use_lora": True, "q_lora": True}),
        ("--use_peft False --lora_r 8 --lora_alpha 8", {"lora": False}),
        ("--attn_implementation kernels-community/flash-attn2", {"flash_attn": True}),
        ("--attn_implementation flash_attention_2 --flash_attn False", {"flash_attn": False}),
        ("--fsdp False --deepspeed zero2", {"fsdp": "", "deepspeed": "zero2"}),
        ("--torch_dtype bfloat16", {"precision": "bf16"}),
        ("--dtype bfloat16 --fp16", {"precision": "fp16"}),
        ("--dtype bfloat16 --bf16 False", {"precision": "fp32"}),
        ("--assistant_only_loss False", {"train_on": "all"}),
        ("--assistant_only_loss False --completion_only_loss", {"train_on": "answers"}),
        ("--assistant_only_loss --train_on last_answer", {"train_on": "last_answer"}),
        ("--lr_scheduler_kwargs '{\"power\": 2}'", {"lr_scheduler_kwargs": {"power": 2}}),
    ],
)
def test_spellings(text, expected):
    config, _ = parse(text)
    assert {name: getattr(config, name) for name in expected} == expected


def test_train_mems_defaults_yield_to_flags():
    config, _ = parse("--gradient_checkpointing False", flash_attn=True, gradient_checkpointing=True)
    assert (config.flash_attn, config.gradient_checkpointing) == (True, False)


def test_accumulation_on_the_command_line_withdraws_a_recipes_global_batch():
    assert parse("", global_batch_size=128)[0].global_batch(2) == 128
    config, notes = parse("--per_device_train_batch_size 3 --gradient_accumulation_steps 4", global_batch_size=128)
    assert config.global_batch(2) == 24 and not notes


def test_harmless_flags_are_said_once_each():
    text = "--lazy_preprocess True --lazy_preprocess --overwrite_output_dir --do_predict False"
    config, notes = parse(text)
    assert config == parse("")[0]
    assert [note.split()[0] for note in notes] == [
        "--lazy_preprocess",
        "--overwrite_output_dir",
        "--do_predict",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("--learning_rat 1", "Did you mean --learning_rate?"),
        ("--epochs 1", "Did you mean --num_train_epochs?"),
        ("--special_tokens x", "Did you mean --add_tokens?"),
        ("--max_samples 1", "Did you mean --max_train_samples?"),
        ("--batch_size 128", "Did you mean --global_batch_size?"),
        ("--optim adafactor", "not 'adafactor'"),
        ("--load_in_8bit", "--load_in_8bit is not supported"),
        ("--max_steps 1.5", "--max_steps should be a valid integer, not '1.5'"),
        ("--lr_scheduler_kwargs [1]", "must be a JSON object"),
        ("--dtype int8", "--dtype int8 is not supported"),
        ("--assistant_only_loss --train_on all", "contradicts --train_on all"),
        ("--fsdp --fsdp_config '{\"xla\": true}'", "--fsdp_config sets xla True"),
        ("""--fsdp --fsdp_config '{"mixed_precision_policy": "bf16"}'""", "sets mixed_precision_policy bf16"),
        ("""--fsdp --fsdp_config '{"cpu_ofload": true}'""", "sets cpu_ofload True"),
        ("""--fsdp --fsdp_config '{"cpu_offload": "maybe"}'""", "sets cpu_offload maybe"),
        ("""--fsdp --fsdp_config '{"sharding_strategy": "half"}'""", "sets sharding_strategy half"),
        ("--fsdp --fsdp_config nowhere.json", "Cannot read --fsdp_config"),
        ("--lora_alpha 8", "Give --use_lora or --lora_r with --lora_alpha"),
        ("--q_lora --lora_bias all", "--lora_bias cannot train under --q_lora"),
        ("--dry_run --dump_labels ./d", "would overwrite the data"),
        ("--bf16 maybe", "--bf16 should be a valid boolean"),
        ("--max_length 1", "--max_length should be greater than or equal to 2"),
        ("--weight_decay inf", "--weight_decay should be less than"),
        ("--save_strategy often", "should be 'no', 'steps' or 'epoch'"),
        ("--data_weights x", "--data_weights should be a valid number"),
        ("--bf16 --fp16", "not both"),
        ("--learning_rate nan", "--learning_rate should be"),
        ("--per_device_train_batch_size 0", "should be greater than or equal to 1, not '0'"),
        ("--fsdp full_shard auto_wrap", "Quote a value"),
        ("--fsdp half_shard", "--fsdp does not know half_shard"),
        ("--deepspeed nowhere.json", "Cannot read the DeepSpeed file"),
        ("--checkpointing_steps soon", "a number or epoch"),
        ("--q_lora --fsdp full_shard", "4-bit weights cannot be sharded"),
        ("--report_to elsewhere", "--report_to elsewhere is not supported"),
        ("--dry_run --model_name_or_path ./not/a/model", "/not/a/model does not exist."),
        ("--dry_run --lora_weight_path ./no/such/adapter", "/no/such/adapter does not exist."),
    ],
)
def test_a_mistake_gets_one_plain_message_and_status_2(capsys, tmp_path, monkeypatch, text, message):
    monkeypatch.chdir(tmp_path)
    assert main(["train", *shlex.split(REQUIRED + text)]) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1


def test_every_mistake_is_in_one_message():
    with pytest.raises(UserError) as caught:
        parse("--packed 1 --optim sgd --learning_rat 1 --seed x --load_in_8bit --save_strategy often --token hf_secret")
    heading, *lines = str(caught.value).splitlines()
    assert heading.startswith("7 flags") and "hf_secret" not in str(caught.value)
    for flag in ("--packed", "--optim", "--learning_rat", "--seed", "--load_in_8bit", "--save_strategy", "--token"):
        assert sum(flag in line for line in lines) == 1


@pytest.mark.parametrize("flag", ["--tracking_uri", "--steps", "--use_ray", "--disable_gradient_checkpointing", "-x"])
def test_no_hint_is_far_fetched(flag):
    with pytest.raises(UserError, match=rf"^Unknown flag {flag}\.$"):
        parse(f"{flag} 1")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("--ddp_find_unused_parameters", "--ddp_find_unused_parameters has no effect"),
        ("--global_batch_size 8 --gradient_accumulation_steps 2", "no effect beside --global_batch_size"),
        ("--packing --per_device_train_batch_size 2 --gradient_accumulation_steps 8", "counts examples: 2 x 8 = 16"),
        ("--use_peft --max_length 9 --bf16 --learning_rate 1", "add: --train_on all (for chats), --lora_dropout 0.05,"),
        ("--fsdp_config '{\"cpu_offload\": true}'", "no effect without --fsdp"),
        ("--fsdp --fsdp_config '{\"fsdp_use_orig_params\": true}'", "no effect: fsdp_use_orig_params"),
        ("""--fsdp no_shard --fsdp_config '{"sharding_strategy": 1}'""", "no effect: sharding_strategy."),
        ("""--fsdp shard_grad_op --fsdp_config '{"reshard_after_forward": true}'""", "no effect: reshard_after"),
        ("""--fsdp offload --fsdp_config '{"cpu_offload": false}'""", "no effect: cpu_offload."),
        (
            """--fsdp --fsdp_transformer_layer_cls_to_wrap A --fsdp_config '{"transformer_layer_cls_to_wrap": "B"}'""",
            "no effect: transformer_layer_cls_to_wrap.",
        ),
    ],
)
def test_a_flag_that_means_something_else_here_says_so_once(text, said):
    assert sum(said in note for note in parse(text)[1]) == 1


@pytest.mark.parametrize(
    ("options", "settings", "layout"),
    [
        ("", {}, (3, False, False)),
        ("True", {"reshard_after_forward": False, "cpu_offload": True}, (2, True, False)),
        ("auto_wrap", {"fsdp_sharding_strategy": "HYBRID_SHARD"}, (3, False, True)),
        ("hybrid_shard", {"reshard_after_forward": "false"}, (2, False, True)),
        ("shard_grad_op", {"fsdp_sharding_strategy": 1, "fsdp_offload_params": False}, (2, False, False)),
    ],
)
def test_fsdp_config_sets_the_layout(tmp_path, options, settings, layout):
    shared = {"fsdp_transformer_layer_cls_to_wrap": "Block", "activation_checkpointing": True, "xla": False}
    (tmp_path / "fsdp.json").write_text(json.dumps(settings | shared))
    config, _ = parse(f"--fsdp_config {tmp_path}/fsdp.json --fsdp {options}")
    chosen = choose_layout(config, 4)
    assert (chosen.engine, chosen.stage, chosen.offload_weights, chosen.hybrid) == ("fsdp", *layout)
    assert config.gradient_checkpointing and config.fsdp_transformer_layer_cls_to_wrap == ("Block",)


def test_a_full_host_memory_gives_no_traceback(capsys):
    assert exit_status(lambda: bytearray(2**62)) == 1
    assert capsys.readouterr().err == "Error: This machine ran out of host memory (RAM).\n"


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_no_commands_help_needs_torch(command):
    code = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('steadytune', run_name='__main__')"
    done = subprocess.run(
        [sys.executable, "-c", code, *command.split(), "-h"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0 and done.stdout.startswith(f"usage: steadytune {command}"), done.stderr


@pytest.mark.parametrize("command", ["train", "eval m", "chat m", "checkpoint verify m", "doctor"])
def test_a_mistyped_flag_needs_no_torch(command):
    code = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('steadytune', run_name='__main__')"
    done = subprocess.run(
        [sys.executable, "-c", code, *command.split(), "--use_cpuu"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 2 and "--use_cpuu" in done.stderr, done.stderr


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
    assert [plan.learning_rate_at(step) for step in range(20)] == pytest.approx(
        [0.025, 0.05, 0.075, 0.1, *expected[4:]]
    )


def test_a_schedule_that_lacks_its_argument_is_refused():
    with pytest.raises(UserError, match="--lr_scheduler_kwargs"):
        new_plan(parse("--lr_scheduler_type cosine_with_min_lr")[0], 99, 1, {})


@pytest.mark.parametrize("flag", ["data_path", "eval_data_path", "cache_dir", "deepspeed", "template", "config"])
def test_an_empty_path_is_refused(flag):
    with pytest.raises(UserError, match=f"--{flag} is empty"):
        parse(f"--{flag} ''")


def test_an_output_folder_that_is_not_utf8_is_refused(tmp_path, monkeypatch):
    (tmp_path / "caf\udce9").mkdir()
    with pytest.raises(UserError, match="is not UTF-8"):
        parse(f"--output_dir {tmp_path}/caf\udce9")
    monkeypatch.chdir(tmp_path / "caf\udce9")
    with pytest.raises(UserError, match="is not UTF-8"):
        parse("--output_dir out")
