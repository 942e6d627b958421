"""Runs commands as a user's shell would."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from steadytune.cli.flags import parse_flags
from tests.support.ranks import free_port
from tests.support.runs import ROOT

BIN = Path(sys.executable).parent
FASTCHAT = """--bf16 True --num_train_epochs 3 --per_device_train_batch_size 2 --per_device_eval_batch_size 2
    --gradient_accumulation_steps 16 --evaluation_strategy no --save_strategy steps --save_steps 1200
    --save_total_limit 10 --learning_rate 2e-5 --weight_decay 0. --warmup_ratio 0.03 --lr_scheduler_type cosine
    --logging_steps 1 --fsdp "full_shard auto_wrap" --fsdp_transformer_layer_cls_to_wrap LlamaDecoderLayer --tf32 True
    --model_max_length 2048 --gradient_checkpointing True --lazy_preprocess True"""


def python_path(folders):
    """`folders`, if any, and the one whose sitecustomize.py makes Python start faster."""
    return os.pathsep.join(map(str, filter(None, [folders, Path(__file__).with_name("startup")])))


def environment(**changes):
    if "PYTHONPATH" in changes:
        changes["PYTHONPATH"] = python_path(changes["PYTHONPATH"])
    path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    own = {"PATH": path, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "STEADYTUNE_PYTHON": sys.executable}
    return os.environ | own | {name: str(value) for name, value in changes.items()}


def shell(*words, cwd=ROOT, **changes):
    """What the command printed. It must succeed."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 900}
    done = subprocess.run(list(map(str, words)), cwd=cwd, env=environment(**changes), **options)
    assert done.returncode == 0, done.stdout
    return done.stdout


def paths(model, data, out):
    return ["--model_name_or_path", str(model), "--data_path", str(data), "--output_dir", str(out)]


def torchrun(ranks):
    return ["torchrun", "--nproc_per_node", ranks, "--master_addr", "127.0.0.1", "--master_port", free_port()]


def parse(text, environment=None, **defaults):
    """The configuration and the notes of a command line that has the required flags and `text`."""
    words = shlex.split(f"--model_name_or_path m --data_path d --output_dir o {text}")
    return parse_flags(words, {} if environment is None else environment, defaults)
