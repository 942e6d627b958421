"""The commands of TRL, run_clm.py, open-instruct, Stanford Alpaca and Self-RAG's critic."""

import json
import shlex
import sys

import pytest
import yaml
from transformers import AutoTokenizer

from steadytune.cli import train_command
from tests.support.commands import FASTCHAT, paths, shell
from tests.support.hub import stand_in_hub
from tests.support.runs import ROOT, column, saved_history, write_chats, write_model
from tests.support.tokenizers import byte_level_tokenizer, package_folder

TRL = """--learning_rate 2.0e-4 --num_train_epochs 1 --packing --per_device_train_batch_size 2
    --gradient_accumulation_steps 8 --gradient_checkpointing --eos_token '<|im_end|>' --eval_strategy steps
    --eval_steps 100 --use_peft --lora_r 32 --lora_alpha 16"""
TRL_YAML = """
learning_rate: 2.0e-4
num_train_epochs: 1
packing: true
per_device_train_batch_size: 2
gradient_accumulation_steps: 8
gradient_checkpointing: true
eos_token: <|im_end|>
eval_strategy: steps
eval_steps: 100
use_peft: true
lora_r: 32
lora_alpha: 16
"""
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("chat"), tokenizer=byte_level_tokenizer(chat_template=CHATML))


def write_dataset(folder, rows):
    folder.mkdir()
    write_chats(folder / "train.jsonl", rows)
    write_chats(folder / "test.jsonl", 4, seed=1)
    return folder


def test_trls_command_trains_from_flags_and_from_yaml(chat_model, tmp_path, capsys, monkeypatch):
    named = ["--model_name_or_path", str(chat_model), "--dataset_name", str(write_dataset(tmp_path / "data", 40))]
    with stand_in_hub(monkeypatch) as hub:
        assert train_command([*named, *shlex.split(TRL), "--output_dir", str(tmp_path / "flags"), "--push_to_hub"]) == 0
    assert "adapter_model.safetensors" in hub.branches["someone/flags@main"]
    assert capsys.readouterr().out.count("here it counts examples: 2 x 8 = 16") == 1
    (tmp_path / "sft.yaml").write_text(TRL_YAML + yaml.dump({"output_dir": str(tmp_path / "yaml")}))
    assert train_command(["--config", str(tmp_path / "sft.yaml"), *named]) == 0

    curves = [saved_history(tmp_path / name) for name in ("flags", "yaml")]
    assert len(column(curves[0])) == len(column(curves[0], "eval_loss")) == 1
    assert all(column(curves[0], key) == column(curves[1], key) for key in ("loss", "eval_loss"))
    adapter = json.loads((tmp_path / "yaml" / "adapter_config.json").read_text())
    assert (adapter["r"], adapter["lora_alpha"]) == (32, 16)
    assert AutoTokenizer.from_pretrained(tmp_path / "yaml").eos_token == "<|im_end|>"

    again = [str(tmp_path / "yaml" / "run_config.yaml"), "--output_dir", str(tmp_path / "again")]
    assert train_command(again) == 0 and column(saved_history(tmp_path / "again")) == column(curves[1])


@pytest.mark.parametrize("method", ["--learning_rate 1e-2", pytest.param("--use_peft False", marks=pytest.mark.full)])
def test_trls_command_gives_trls_losses(chat_model, tmp_path, method):
    # Every update has all 16 rows, since the two shuffle differently. The rest are defaults that the two do not share.
    alike = """--packing False --num_train_epochs 6 --logging_steps 1 --use_cpu --bf16 False --assistant_only_loss False
        --max_length 256 --lora_dropout 0 --lora_target_modules q_proj v_proj --eval_steps 3 --report_to none"""
    named = ["--model_name_or_path", str(chat_model), "--dataset_name", str(write_dataset(tmp_path / "data", 16))]
    flags = [*named, *shlex.split(f"{TRL} {alike} {method}"), "--output_dir"]
    script = package_folder("trl") / "scripts" / "sft.py"
    shell(sys.executable, script, *flags, tmp_path / "trl", HF_HUB_OFFLINE=1, HF_HUB_DISABLE_TELEMETRY=1)
    assert train_command([*flags, str(tmp_path / "ours")]) == 0

    theirs, ours = saved_history(tmp_path / "trl" / "checkpoint-6"), saved_history(tmp_path / "ours")
    assert len(column(ours)) == 6 and column(ours)[0] - column(ours)[-1] > 0.01
    assert column(ours) == pytest.approx(column(theirs), abs=1e-4)
    assert column(ours, "eval_loss") == pytest.approx(column(theirs, "eval_loss"), abs=1e-4)


@pytest.mark.parametrize("held_out", ["validation_file", "validation_split_percentage"])
def test_run_clms_json_file(llama, tmp_path, held_out):
    (tmp_path / "book.txt").write_text("".join(f"I am Steady, and this is line {line}.\n" for line in range(60)))
    settings = {
        "model_name_or_path": str(llama),
        "train_file": str(tmp_path / "book.txt"),
        held_out: str(tmp_path / "book.txt") if held_out == "validation_file" else 20,
        "block_size": 32,
        "max_train_samples": 16,
        "max_eval_samples": 2,
        "per_device_train_batch_size": 8,
        "logging_steps": 1,
        "do_train": True,
        "do_eval": True,
        "overwrite_output_dir": True,
        "output_dir": str(tmp_path / "out"),
    }
    (tmp_path / "clm.json").write_text(json.dumps(settings))
    assert train_command([str(tmp_path / "clm.json")]) == 0
    history = saved_history(tmp_path / "out")
    assert (len(column(history)), len(column(history, "eval_loss"))) == (6, 3)


@pytest.mark.parametrize(
    ("flags", "prompt_ends"),
    [
        (f"{FASTCHAT} --template alpaca", "### Instruction:\nHi\n\n### Response:"),
        (f"{FASTCHAT} --template selfrag_critic --use_special_token --tokenizer_path MODEL", "Hi\n\n### Response:"),
        (
            "--template tulu --max_train_samples 8 --overwrite_output_dir --group_by_length --save_safetensors "
            "--no_cuda --logging_dir MODEL/logs",
            "<|user|>\nHi\n<|assistant|>\n",
        ),
    ],
    ids=["alpaca", "critic", "open-instruct"],
)
def test_instruction_commands_train_with_their_prompt(tmp_path, flags, prompt_ends):
    model = write_model(tmp_path / "model", max_position_embeddings=2048)
    argv = paths(model, ROOT / "data" / "instructions.jsonl", tmp_path / "out")
    assert train_command([*argv, *shlex.split(flags.replace("MODEL", str(model))), "--logging_steps", "1"]) == 0
    losses = column(saved_history(tmp_path / "out"))
    assert len(losses) == 3 and losses[-1] < losses[0]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    question = [{"role": "user", "content": "Hi"}]
    assert tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False).endswith(prompt_ends)
