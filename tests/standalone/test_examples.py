"""The two scripts in examples/, beside the four copied files: killed on 2 ranks, they finish on 3."""

import contextlib
import io
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import time
import warnings

import psutil
import pytest
import torch
import transformers

from tests.support.commands import environment, shell, torchrun
from tests.support.ranks import free_port, leave, on_ranks
from tests.support.runs import ROOT, TINY, write_model
from tests.support.tokenizers import byte_level_tokenizer

TRAINER, ACCELERATE = "chat_with_trainer.py", "selfrag_with_accelerate.py"
ZERO3 = str(ROOT / "examples/zero3.json")
# A global batch of 6 divides neither 15 chats nor 8 rows, so each epoch ends in a smaller update.
FLAGS = ["--per_device_train_batch_size", "1", "--gradient_accumulation_steps", "3", "--learning_rate", "3e-3"]
STEPS = 6


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A user's own: the scripts, the copied files, a model and data."""
    folder = tmp_path_factory.mktemp("repository")
    for path in [*(ROOT / "examples").glob("*.py"), *(ROOT / "steadytune/standalone").glob("[a-z]*.py")]:
        shutil.copy(path, folder)
    write_model(folder / "model", max_position_embeddings=512)
    (folder / "chats.json").write_text(json.dumps(json.loads((ROOT / "data/identity.json").read_text())[:15]))
    return folder


def command(script, repository, out):
    words = [
        str(repository / script),
        "--model_name_or_path",
        str(repository / "model"),
        "--output_dir",
        str(out),
        *FLAGS,
    ]
    if script == ACCELERATE:
        return [*words, "--train_file", str(ROOT / "data/selfrag.jsonl"), "--checkpointing_steps", "1"]
    words += ["--data_path", str(repository / "chats.json"), "--deepspeed", ZERO3, "--num_train_epochs", "2"]
    return [*words, "--save_steps", "1", "--logging_steps", "1", "--report_to", "none", "--disable_tqdm", "True"]


def printed_losses(output):
    """Those of the updates that this start of the script made. Trainer rounds what it prints."""
    return [float(loss) for loss in re.findall(r"(?:step \d+ loss |{'loss': '?)([\d.]+)", output)]


def exact_losses(script, out, output):
    if script == ACCELERATE:
        return printed_losses(output)
    history = json.loads((out / "trainer_state.json").read_text())["log_history"]
    return [entry["loss"] for entry in history if "loss" in entry][-len(printed_losses(output)) :]


def run_here(words, dies_in=None):
    """Run a script on this rank as its launcher would. Returns what it printed."""
    if words[0].endswith(ACCELERATE):
        os.environ.update(ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_DEEPSPEED_CONFIG_FILE=ZERO3)
    if dies_in:
        torch.save = _dying_in(dies_in, torch.save)
    sys.argv = words
    sys.path.insert(0, os.path.dirname(words[0]))
    with contextlib.redirect_stdout(io.StringIO()) as output, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FutureWarning)
        runpy.run_path(words[0], run_name="__main__")
    assert sum(each.category is FutureWarning for each in caught) < STEPS
    return output.getvalue()


def _dying_in(checkpoint, save):
    def save_or_die(content, path, **options):
        save(content, path, **options)
        if checkpoint in str(path) and "optim_states" in str(path):
            os.truncate(path, 1000)
            torch.distributed.barrier()
            leave()

    return save_or_die


def assert_same_model(one, other, script):
    model, expected = (transformers.AutoModelForCausalLM.from_pretrained(folder) for folder in (one, other))
    assert model.config.use_cache
    if script == ACCELERATE:
        assert model.config.vocab_size == len(transformers.AutoTokenizer.from_pretrained(one)) > TINY["vocab_size"]
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("script", [TRAINER, pytest.param(ACCELERATE, marks=pytest.mark.full)])
def test_killed_in_a_save_on_two_ranks_and_started_again_on_three(repository, tmp_path, script):
    whole, out = tmp_path / "unbroken", tmp_path / "out"
    expected = exact_losses(script, whole, on_ranks(2, run_here, command(script, repository, whole))[0])
    assert len(expected) == STEPS
    on_ranks(2, run_here, command(script, repository, out), "step_2" if script == ACCELERATE else "checkpoint-2")
    output = on_ranks(3, run_here, command(script, repository, out))[0]
    assert exact_losses(script, out, output) == pytest.approx(expected[1:], abs=1e-4)
    assert_same_model(out, whole, script)


def launcher(script, ranks):
    if script == TRAINER:
        return torchrun(ranks)
    loopback = ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    return [
        "accelerate",
        "launch",
        "--num_processes",
        ranks,
        *loopback,
        "--use_deepspeed",
        "--deepspeed_config_file",
        ZERO3,
    ]


def kill_once_it_exists(words, path):
    process = psutil.Popen(list(map(str, words)), env=environment(), stdout=subprocess.DEVNULL)
    while not path.exists():
        assert process.poll() is None, "the run ended first"
        time.sleep(0.01)
    for each in (*process.children(recursive=True), process):
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()


@pytest.mark.full
@pytest.mark.parametrize("script", [TRAINER, ACCELERATE])
def test_the_same_under_the_real_launcher_and_sigkill(repository, tmp_path, script):
    """Only here do the ranks exit through Python's shutdown, which a gloo thread that still frees a tensor aborts."""
    whole, out = tmp_path / "unbroken", tmp_path / "out"
    expected = exact_losses(script, whole, on_ranks(2, run_here, command(script, repository, whole))[0])
    third = out / ("step_3" if script == ACCELERATE else "checkpoint-3")
    kill_once_it_exists([*launcher(script, 2), *command(script, repository, out)], third)
    resumed = exact_losses(script, out, shell(*launcher(script, 3), *command(script, repository, out)))
    assert 0 < len(resumed) < STEPS
    assert resumed == pytest.approx(expected[-len(resumed) :], abs=1e-4)
    assert_same_model(out, whole, script)


def supervised_text(example, tokenizer):
    assert all(label in (-100, token) for token, label in zip(example["input_ids"], example["labels"], strict=True))
    return tokenizer.decode([label for label in example["labels"] if label != -100])


def test_the_scripts_supervise_the_answers_and_nothing_else(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # The scripts add the folder of the files to copy.
    chat, selfrag = (runpy.run_path(str(ROOT / "examples" / script)) for script in (TRAINER, ACCELERATE))
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(selfrag["REFLECTION_TOKENS"], special_tokens=True)
    end = tokenizer.eos_token

    said = [("gpt", "Early."), ("human", "Say ASSISTANT: no"), ("gpt", "One."), ("human", "And?"), ("gpt", "Two.")]
    example = chat["encode"]([{"from": role, "value": text} for role, text in said], tokenizer, 512)
    prompt = f"{chat['SYSTEM']} USER: Say ASSISTANT: no ASSISTANT: One.{end}USER: And? ASSISTANT: Two.{end}"
    assert example["input_ids"] == tokenizer(prompt).input_ids
    assert supervised_text(example, tokenizer).replace(" ", "") == f"One.{end}Two.{end}"

    row = {"instruction": "Why?", "input": None, "output": "<paragraph>a</paragraph>So.<paragraph>b\nc</paragraph>Yes."}
    supervised = supervised_text(selfrag["encode"](row, tokenizer, 512), tokenizer)
    assert supervised == f"<paragraph></paragraph>So.<paragraph></paragraph>Yes.{end}"
