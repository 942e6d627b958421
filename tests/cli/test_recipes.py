"""The recipes in scripts/: how the caller's flags meet theirs, and how they start and restart the ranks."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import psutil
import pytest

from steadytune import Config, UserError
from steadytune.cli.flags import parse_flags
from steadytune.cli.recipe import read_job
from tests.support import oracle
from tests.support.commands import environment, shell
from tests.support.ranks import free_port
from tests.support.runs import ROOT, arguments, column, saved_history

WARMUP_LR = shlex.quote(json.dumps({"scheduler": {"type": "WarmupLR"}}))


def settled(text, ranks=8, script="scripts/finetune_7b", **variables):
    """What a rank would train with. printf stands in for Python, to catch the words that the script passes on."""
    printed = shell("bash", "-c", f'exec() {{ printf "%s\\0" "$@"; }}; source {script}.sh {text}', **variables)
    words = printed.split("\0")[:-1]
    job = read_job(words[words.index("start") + 1 :], variables, ranks)
    return parse_flags(job.flags, variables, job.defaults)[0], job.notes


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", {"model_name_or_path": "meta-llama/Llama-2-7b-hf", "gradient_accumulation_steps": 16, "bf16": True}),
        ("", {"auto_fit": True, "flash_attn": True, "gradient_checkpointing": True}),
        ("--no-auto-fit", {"auto_fit": False}),
        ("m 'my data' o", {"model_name_or_path": "m", "data_path": ("my data",), "output_dir": "o"}),
        ("--data-path mine.json", {"data_path": ("mine.json",)}),
        ("m d o --data-path mine.json", {"data_path": ("mine.json",), "output_dir": "o"}),
        ("m d --dataset_name theirs", {"data_path": (), "dataset_name": "theirs"}),
        (f"--deepspeed {WARMUP_LR}", {"lr_scheduler_type": "constant_with_warmup"}),
        (f"--deepspeed {WARMUP_LR} --lr_scheduler_type linear", {"lr_scheduler_type": "linear"}),
        ("--train-file=mine.json", {"data_path": ("mine.json",)}),
        ("--dataset-name theirs", {"data_path": (), "dataset_name": "theirs"}),
        ("--per-device-train-batch-size 4", {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4}),
        ("--gradient-accumulation-steps 3", {"gradient_accumulation_steps": 3}),
        ("--fp16 --fsdp=full_shard", {"precision": "fp16", "deepspeed": None}),
        ("--optim adamw_8bit", {"deepspeed": None}),
        ("--optim adamw_8bit --deepspeed zero2", {"deepspeed": "zero2"}),
        ("--no-bf16", {"precision": "fp32"}),
        ("--num_warmup_steps 0 --report-to none", {"warmup_ratio": 0, "report_to": ("none",)}),
        ("--dry_run --plan_gpus 64", {"gradient_accumulation_steps": 2}),
        (
            "--deepspeed " + shlex.quote(json.dumps({"fp16": {"enabled": True}, "train_micro_batch_size_per_gpu": 2})),
            {"precision": "fp16", "gradient_accumulation_steps": 8},
        ),
    ],
)
def test_the_callers_flags_win_in_any_spelling(text, expected):
    config, notes = settled(text)
    assert {name: getattr(config, name) for name in expected} == expected and notes == []


def test_a_configuration_file_wins_over_the_recipe(tmp_path):
    (tmp_path / "run.yaml").write_text("dataset_name: theirs\nper_device_train_batch_size: 8\nlearning_rate: 1e-3")
    config, _ = settled(f"--config {tmp_path}/run.yaml")
    assert settled(f"{tmp_path}/run.yaml")[0] == config
    assert (config.data_path, config.gradient_accumulation_steps, config.learning_rate) == ((), 2, 1e-3)


def test_no_flag_of_a_users_own_recipe_is_dropped(tmp_path):
    (tmp_path / "mine.sh").write_text("""source scripts/common.sh
MODEL=m DATA=d OUT=o ENGINE=zero3
recipe warmup_steps 7
recipe deepspeed zero2
recipe gradient_accumulation_steps 5
recipe group_by_length True
launch "$@"
""")
    config, notes = settled("", script=tmp_path / "mine")
    assert (config.warmup_steps, config.deepspeed, config.gradient_accumulation_steps) == (7, "zero2", 5)
    assert len(notes) == 1 and notes[0].startswith("--group_by_length has no effect")
    with pytest.raises(UserError, match="launch"):
        read_job(["--config", "run.yaml", "--"], {}, ranks=1)


def test_variables_set_the_batch():
    config, notes = settled("", ranks=3, script="scripts/finetune_internlm2_7b", BATCH="2", TOTAL_BATCH="64", MODEL="m")
    assert (config.gradient_accumulation_steps, config.model_name_or_path) == (11, "m")
    assert notes[0].endswith("total batch is 66.") and config.sample_prompts == ("Who are you?",)


@pytest.mark.parametrize("nodes", [2, 3, 4])
def test_an_elastic_runs_batch_does_not_depend_on_the_nodes_that_came_first(nodes):
    config, notes = settled("", ranks=8 * nodes, NNODES="2:4")
    assert config.global_batch(8 * nodes) == 128 and not notes
    config, _ = settled("--gradient_accumulation_steps 4", ranks=8 * nodes, NNODES="2:4")
    assert config.global_batch(8 * nodes) == 32 * nodes


@pytest.mark.parametrize(
    ("variables", "words", "message"),
    [
        ({"BATCH": "0"}, [], "BATCH must be a whole number of at least 1"),
        ({"NNODES": "3:2"}, [], "NNODES must be"),
        ({"NNODES": "2"}, [], "set RDZV_ENDPOINT"),
        ({"NNODES": "2", "RDZV_ENDPOINT": "127.0.0.1:port"}, [], "set RDZV_ENDPOINT to HOST:PORT"),
        ({}, ["--learning_rat", "1"], "Did you mean --learning_rate?"),
    ],
)
def test_a_mistake_is_told_once_before_any_rank_starts(variables, words, message):
    command = ["bash", "scripts/finetune_7b.sh", *words]
    done = subprocess.run(command, cwd=ROOT, env=environment(NUM_GPUS=8, **variables), capture_output=True, text=True)
    assert done.returncode == 2 and message in done.stderr and done.stderr.count("\n") == 1


def test_torch_is_first_imported_to_start_the_ranks():
    """By then the flags are checked, and a configuration file's `env` section is set."""
    code = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module(sys.argv.pop(1), run_name='__main__')"
    command = [sys.executable, "-c", code, "steadytune.cli.recipe", "start", "--", "m", "d", "o"]
    done = subprocess.run(command, cwd=ROOT, env=environment(NUM_GPUS=2), capture_output=True, text=True)
    assert "in run_ranks" in done.stderr and "ModuleNotFoundError" in done.stderr


@contextmanager
def running(command, log, **variables):
    with open(log, "w") as file:
        process = subprocess.Popen(command, cwd=ROOT, env=environment(**variables), stdout=file, stderr=file)
    try:
        yield process
    finally:
        kill_with_ranks(process)


def kill_with_ranks(process):
    if process.poll() is None:
        parent = psutil.Process(process.pid)
        for each in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


def wait_until(condition, process, log):
    deadline = time.monotonic() + 900
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, log.read_text()
        time.sleep(0.05)


def launching(rank_code, grace):
    """Two ranks that run `rank_code` in place of training."""
    options = (
        "--nproc_per_node 2 --max_restarts 2 --rdzv_backend c10d --rdzv_endpoint 127.0.0.1:0 --local_addr 127.0.0.1"
    )
    call = f"run_ranks({options.split()}, {[sys.executable, '-c', rank_code]}, {grace}, one_node=True)"
    imports = "from steadytune.cli import exit_status; from steadytune.cli.recipe import run_ranks"
    return [sys.executable, "-c", f"{imports}; exit(exit_status(lambda: {call}))"]


@pytest.mark.parametrize(("status", "attempts"), [(1, 3), (2, 1), pytest.param(143, 1, marks=pytest.mark.full)])
def test_a_failure_is_restarted_but_not_a_mistake_or_a_stop(tmp_path, status, attempts):
    code = f"import os\nif os.environ['RANK'] == '0':\n print('attempt!', flush=True); exit({status})"
    with running(launching(code, grace=5), tmp_path / "log") as process:
        assert process.wait(600) == status
    printed = (tmp_path / "log").read_text()
    assert printed.count("attempt!") == attempts and "Traceback" not in printed


@pytest.mark.full
def test_restarted_ranks_do_not_see_the_store_of_those_before(tmp_path):
    code = """import os, torch.distributed as dist
store, rank, _ = next(dist.rendezvous("env://"))
if rank == 0:
    print("visits:", store.add("visits", 1), flush=True)
    exit(1)"""
    with running(launching(code, grace=5), tmp_path / "log") as process:
        process.wait(600)
    assert (tmp_path / "log").read_text().count("visits: 1") == 3


@pytest.mark.full
def test_ranks_outlive_torchruns_own_30_seconds_after_a_signal(tmp_path):
    code = (
        "import signal, time; signal.pthread_sigmask(signal.SIG_BLOCK, [15]); print('ready', flush=True); "
        "signal.sigwait([15]); time.sleep(33); print('saved!', flush=True); exit(143)"
    )
    log = tmp_path / "log"
    # torchrun is left with its 30 s, as in torch 2.11, where the variable does nothing.
    with running(launching(code, grace=120), log, TORCH_ELASTIC_SHUTDOWN_TIMEOUT=30) as process:
        wait_until(lambda: log.read_text().count("ready") == 2, process, log)
        os.kill(process.pid, signal.SIGTERM)
        assert process.wait(600) == 143
    assert log.read_text().count("saved!") == 2


def recipe_command(config):
    """The full recipe, with the batch left to TOTAL_BATCH."""
    given = {name: value for name, value in config.given.items() if name != "gradient_accumulation_steps"}
    flags = arguments(Config(**given))
    return ["bash", "scripts/finetune_7b.sh", *flags, "--no_bf16", "--report_to", "none"]


def newest_step(config):
    folders = (ROOT / config.output_dir).glob("checkpoint-*")
    return max((int(step) for folder in folders if (step := folder.name.partition("-")[2]).isdecimal()), default=0)


@pytest.mark.full
def test_a_killed_rank_is_restarted(config, tmp_path):
    config = replace(config, max_steps=20, save_strategy="steps", save_steps=2)
    log = tmp_path / "log"
    with running(recipe_command(config), log, NUM_GPUS=2, TOTAL_BATCH=6) as process:
        wait_until(lambda: newest_step(config) >= 4, process, log)
        psutil.Process(process.pid).children()[-1].kill()
        assert process.wait(900) == 0, log.read_text()
    assert "Resuming from" in log.read_text()
    assert column(saved_history(config.output_dir)) == pytest.approx(oracle.train(config).losses, abs=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("warned", [False, True])
def test_an_elastic_run_loses_a_node_gains_one_and_keeps_its_curve(config, tmp_path, warned):
    # The run is far longer than the test, which stops it once it has trained on each set of nodes.
    config = replace(config, max_steps=10**5, gradient_accumulation_steps=5, save_strategy="steps", save_steps=2)
    config = replace(config, learning_rate=1e-4, lr_scheduler_type="constant_with_warmup")
    cluster = {
        "NNODES": "1:2",
        "NUM_GPUS": 1,
        "TOTAL_BATCH": 5,
        "RDZV_ENDPOINT": f"127.0.0.1:{free_port()}",
        "PET_LOCAL_ADDR": "127.0.0.1",
        "PET_RDZV_CONF": "last_call_timeout=10",
    }
    log = tmp_path / "first"

    def wait_for_steps_on(layout):
        def saved_on_it():
            with suppress(OSError):  # --save_total_limit may remove it meanwhile.
                manifest = tmp_path / "out" / f"checkpoint-{newest_step(config)}" / "manifest.json"
                return json.loads(manifest.read_text())["hardware"]["layout"] == layout

        wait_until(saved_on_it, first, log)

    with ExitStack() as stack:
        first = stack.enter_context(running(recipe_command(config), log, **cluster))
        wait_for_steps_on("ZeRO-3 on 1 rank")
        second = stack.enter_context(running(recipe_command(config), tmp_path / "second", **cluster))
        wait_for_steps_on("ZeRO-3 on 2 ranks")
        if warned:
            os.kill(second.pid, signal.SIGTERM)
            assert second.wait(600) == 143
        else:
            kill_with_ranks(second)
        wait_for_steps_on("ZeRO-3 on 1 rank")
        os.kill(first.pid, signal.SIGTERM)
        assert first.wait(600) == 143

    losses = column(saved_history(config.output_dir))
    unbroken = replace(config, max_steps=len(losses))
    assert losses == pytest.approx(oracle.train(unbroken).losses, abs=1e-4)
