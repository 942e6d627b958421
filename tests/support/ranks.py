"""Run a function on N real gloo ranks. Ranks fork from a server that has imported the libraries, so they start fast."""

import multiprocessing
import os
import pickle
import socket
import tempfile
import time
import traceback
from pathlib import Path

import torch

from tests.support.plots import skip_drawing

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "torch.distributed.fsdp",
        "transformers.models.llama.modeling_llama",
        "transformers.trainer",
        "datasets",
        "deepspeed.compile.backend",
        "deepspeed.module_inject.auto_ep_layer",
        "deepspeed.runtime.zero.muon.muon_optimizer",
        "torch.utils.cpp_extension",
        "peft",
        "pytest",
        "steadytune.report.plot",
        "steadytune.training.run",
        "tests.support.warm_start",
    ]
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank_main(environment, folder, function, args):
    os.environ.update(environment, RESULT_FILE=str(Path(folder, environment["RANK"])))
    torch.set_num_threads(1)
    skip_drawing()
    try:
        outcome = (True, function(*args))
    except BaseException:
        outcome = (False, traceback.format_exc())
    leave(outcome)


def leave(outcome=(True, None)):
    """End this rank at once, with no word to the others."""
    Path(os.environ["RESULT_FILE"]).write_bytes(pickle.dumps(outcome))
    os._exit(0 if outcome[0] else 1)


def rank_environments(count, gpu=False):
    shared = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    if not gpu:
        shared |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


def on_ranks(count, function, *args, timeout=600, gpu=False):
    """Each rank's result of `function(*args)`, under the environment that torchrun would give it."""
    environments = rank_environments(count, gpu)
    context = multiprocessing.get_context("spawn") if gpu else CONTEXT  # CUDA does not survive a fork.
    with tempfile.TemporaryDirectory() as folder:
        processes = [context.Process(target=_rank_main, args=(env, folder, function, args)) for env in environments]
        for process in processes:
            process.start()
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            codes = [process.exitcode for process in processes]
            if None not in codes or any(codes):
                break
            time.sleep(0.02)
        for process in processes:
            process.kill()
            process.join()
        outcomes = [pickle.loads(path.read_bytes()) for path in sorted(Path(folder).iterdir())]
    failures = [detail for passed, detail in outcomes if not passed]
    assert not failures, "\n".join(failures)
    assert len(outcomes) == count, f"ranks hung or died: exit codes {codes}"
    return [result for _, result in outcomes]


def allow_fp16_under_zero():
    """DeepSpeed refuses fp16 on a CPU without the instructions, and a run would turn to bf16. But its code works."""
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

    CPU_Accelerator.is_fp16_supported = lambda self: True
    CPU_Accelerator.supported_dtypes = lambda self: [torch.float, torch.bfloat16, torch.float16]
