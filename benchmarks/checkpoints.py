"""Save a 464M-parameter ZeRO-3 state on 2 ranks and resume it on 3: our format beside DeepSpeed's universal one.

python -m benchmarks.checkpoints FOLDER    (needs 25 GB of disk)
"""

import argparse
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import steadytune
from steadytune import Config
from steadytune.engines.zero import config as zero_config
from steadytune.training import run
from steadytune.training import start as resume
from steadytune.training.saving import Saver

from .common import ROOT, ZERO3, Peak, print_table, rank_environments, write_random_llama

REPEATS = 5


class Done(Exception):
    """Leaves the run once the measurements are taken."""


def timed(action: Callable[[], object]) -> tuple[float, int]:
    """Seconds until all ranks are done, and this rank's extra memory."""
    if dist.is_initialized():
        dist.barrier()
    with Peak() as peak:
        began = time.perf_counter()
        action()
        if dist.is_initialized():
            dist.barrier()
        seconds = time.perf_counter() - began
    return seconds, peak.total - peak.start


def save(config: Config, folder: Path, results: dict[str, list[Any]]) -> None:
    own_save = Saver.save

    def both(saver: Saver, step: int) -> None:
        for _ in range(REPEATS):
            for name, target, action in (
                ("ours", saver.out / "checkpoint-1", lambda: own_save(replace(saver), step)),
                (
                    "deepspeed",
                    folder / "deepspeed",
                    lambda: saver.engine._engine.save_checkpoint(folder / "deepspeed", "step"),
                ),
            ):
                if saver.world.leads:
                    shutil.rmtree(target, ignore_errors=True)
                    os.sync()
                results.setdefault(f"{name} save", []).append(timed(action))
            results.setdefault("deepspeed flush", []).append(timed(os.sync))
        raise Done

    Saver.save = both
    steadytune.train(config)


def load_ours(config: Config, folder: Path, results: dict[str, list[Any]]) -> None:
    find_start, load_state = resume.find_start, run.load_state

    def verified(*arguments: Any) -> Any:
        found = []
        results["ours verify"] = [timed(lambda: found.append(find_start(*arguments)))]
        return found[0]

    def loaded(engine: Any, state: Any, kinds: Any) -> None:
        results["ours load"] = [timed(lambda: (load_state(engine, state, kinds), engine.restored(engine.counters())))]
        raise Done

    resume.find_start, run.load_state = verified, loaded
    steadytune.train(replace(config, max_steps=2))


def load_universal(config: Config, folder: Path, results: dict[str, list[Any]]) -> None:
    resolve, build = zero_config.resolve, run.build_engine

    def loaded(*arguments: Any) -> None:
        engine = build(*arguments)._engine
        results["deepspeed load"] = [timed(lambda: engine.load_checkpoint(folder / "deepspeed", "universal"))]
        raise Done

    zero_config.resolve = lambda *arguments: resolve(*arguments) | {"checkpoint": {"load_universal": True}}
    run.build_engine = loaded
    steadytune.train(replace(config, output_dir=str(folder / "empty")))


def _rank(environment: dict[str, str], queue: Any, function: Any, config: Config, folder: Path) -> None:
    os.environ.update(environment)
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    results: dict[str, list[Any]] = {}
    try:
        function(config, folder, results)
    except Done:
        pass
    finally:
        queue.put(results)
    os._exit(0)


def on_ranks(ranks: int, function: Any, config: Config, folder: Path) -> dict[str, tuple[float, int]]:
    """For each measurement, the median of its seconds and the most memory that a rank added."""
    context = multiprocessing.get_context("spawn")
    queue = context.SimpleQueue()
    processes = [
        context.Process(target=_rank, args=(each, queue, function, config, folder)) for each in rank_environments(ranks)
    ]
    for process in processes:
        process.start()
    results = [queue.get() for _ in processes]
    for process in processes:
        process.join()
    print({name: [round(seconds, 1) for seconds, _ in samples] for name, samples in results[0].items()}, flush=True)
    return {
        name: (
            statistics.median(seconds for seconds, _ in samples),
            max(size for each in results for _, size in each[name]),
        )
        for name, samples in results[0].items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.resolve()
    config = Config(
        model_name_or_path=str(write_random_llama(folder / "one-layer", 1)),
        data_path=(str(ROOT / "data" / "identity.json"),),
        output_dir=str(folder / "ours"),
        deepspeed=str(ZERO3),
        bf16=True,
        use_cpu=True,
        per_device_train_batch_size=1,
        max_steps=1,
    )
    found = on_ranks(2, save, config, folder) | on_ranks(3, load_ours, config, folder)
    convert = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", "--inject_missing_state"]
    convert += [
        "--input_folder",
        str(folder / "deepspeed" / "step"),
        "--output_folder",
        str(folder / "deepspeed" / "universal"),
    ]
    convert += ["--num_extract_workers", "2", "--num_merge_workers", "2"]
    found["deepspeed convert"] = timed(lambda: subprocess.run(convert, check=True, stdout=subprocess.DEVNULL))
    found |= on_ranks(3, load_universal, config, folder)
    print_table(
        ["Stage", "Seconds", "Extra GB"], [[name, f"{s:.1f}", f"{size / 1e9:.2f}"] for name, (s, size) in found.items()]
    )
    print(f"The largest tensor has {32000 * 4096 * 4 / 1e9:.2f} GB in fp32.")
    for name in ("ours", "deepspeed", "empty"):
        shutil.rmtree(folder / name)


if __name__ == "__main__":
    main()
