"""Save a 464M-parameter ZeRO-3 state on 2 ranks and resume it on 3: our format, reshard.py, and DeepSpeed's.

python -m benchmarks.checkpoints FOLDER    (needs 25 GB of disk)
"""

import argparse
import multiprocessing
import os
import shutil
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import steadytune
from benchmarks import resharding
from benchmarks.common import ROOT, ZERO3, Peak, print_table, rank_environments, write_random_llama
from steadytune import Config
from steadytune.checkpoint.format import owned_state
from steadytune.resume import candidates
from steadytune.training import run
from steadytune.training.saving import Saver

REPEATS = 3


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

    def each_way(saver: Saver, state: Any, wait: bool) -> None:
        def ours(wait: bool) -> None:
            saver.saved_step = 0
            own_save(saver, state, wait)

        def theirs() -> None:
            saver.prepared.engine._engine.save_checkpoint(folder / "deepspeed", "step")

        def clear(target: Path) -> None:
            if dist.get_rank() == 0:
                shutil.rmtree(target, ignore_errors=True)
                os.sync()

        def reserve() -> None:
            saver._reserve_staging(owned_state(saver.prepared.engine)).result()

        results["ours reserving the copy, background"] = [timed(reserve)]
        for repeat in range(REPEATS):
            clear(folder / "ours" / "checkpoint-1")
            results.setdefault("ours save, foreground", []).append(timed(lambda: ours(wait=True)))
            clear(folder / "ours" / "checkpoint-1")
            name = "ours stall, background" if repeat else "ours stall, first background save"
            results.setdefault(name, []).append(timed(lambda: ours(wait=False)))
            results.setdefault("ours writing, background", []).append(timed(saver.wait))
            clear(folder / "deepspeed")
            results.setdefault("deepspeed save", []).append(timed(theirs))
            results.setdefault("deepspeed flush", []).append(timed(os.sync))
        raise Done

    Saver.save = each_way
    steadytune.train(config)


def load_ours(config: Config, folder: Path, results: dict[str, list[Any]]) -> None:
    choose, load_state = candidates.choose_checkpoint, run.load_state

    def verified(*arguments: Any) -> Any:
        found = []
        results["ours verify"] = [timed(lambda: found.append(choose(*arguments)))]
        return found[0]

    def loaded(engine: Any, state: Any, kinds: Any) -> None:
        results["ours load"] = [
            timed(lambda: (load_state(engine, state, kinds), engine.finish_restore(engine.counters())))
        ]
        raise Done

    candidates.choose_checkpoint, run.load_state = verified, loaded
    steadytune.train(replace(config, max_steps=2))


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
    parser.add_argument("--reshard_repeats", type=int, default=3)
    given = parser.parse_args()
    folder = given.folder.resolve()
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
    print_table(
        ["Stage", "Seconds", "Extra GB"], [[name, f"{s:.1f}", f"{size / 1e9:.2f}"] for name, (s, size) in found.items()]
    )
    print(f"The largest tensor has {32000 * 4096 * 4 / 1e9:.2f} GB in fp32.")
    for name in ("ours", "deepspeed"):
        shutil.rmtree(folder / name)
    if given.reshard_repeats:
        resharding.compare_routes(folder, given.reshard_repeats)


if __name__ == "__main__":
    main()
