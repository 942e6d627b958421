"""One train_mem.py command, run from this checkout and from another, such as the last release.

python -m benchmarks.checkouts OTHER [--instructions FILE] [--ranks 1 2] [--steps 3]

The command has a per-device batch of 1 and a max length of 512, on Alpaca rows. On a CPU, this checkout's also has
--memory_limit, without which --auto_fit does not act there.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

from .common import ROOT, print_table, rank_environments
from .workloads import add_workload_options, make_job, model_folder

HEADER = ["Layout", "Checkout", "Tokens/s", "Speed", "Peak GB", "Seconds in all", "Losses within"]


class Result(NamedTuple):
    tokens_per_second: float
    peak: int  # The largest rank's resident memory, from its start to the end of the export.
    seconds: float
    losses: list[float]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("other", type=Path, help="the folder of the other checkout")
    add_workload_options(parser)
    add("--ranks", nargs="+", type=int, default=[1, 2], help="1 is one process; more is ZeRO-3")
    add("--batch", type=int, default=16, help="examples a step")
    add("--steps", type=int, default=3, help="at most 20, which is as far as the log's tokens/s looks back")
    add("--memory_limit", type=float, default=None if torch.cuda.is_available() else 9.0)
    return parser.parse_args()


def train(checkout: Path, flags: list[str], ranks: int, out: Path) -> Result:
    command = [sys.executable, "train_mem.py", *flags, "--output_dir", str(out)]
    if ranks > 1:
        command += ["--deepspeed", "ds_configs/zero3.json"]
    log, began = out.with_suffix(".log"), time.perf_counter()
    with open(log, "w") as file:
        processes = [
            subprocess.Popen(command, cwd=checkout, env=os.environ | own, stdout=file, stderr=file)
            for own in rank_environments(ranks)
        ]
    endings = [os.wait4(process.pid, 0) for process in processes]
    seconds, text = time.perf_counter() - began, log.read_text()
    if any(status for _, status, _ in endings):
        raise SystemExit(f"The run from {checkout} failed:\n{text}")
    print(*re.findall(r"^Auto fit.*\n", text, re.MULTILINE), end="", flush=True)
    history = json.loads((out / "trainer_state.json").read_text())["log_history"]
    return Result(
        tokens_per_second=float(re.findall(r"([\d,]+) tokens/s", text)[-1].replace(",", "")),
        peak=max(usage.ru_maxrss for _, _, usage in endings) * 1024,
        seconds=seconds,
        losses=[entry["loss"] for entry in history],
    )


def run(given: argparse.Namespace, folder: Path) -> None:
    given.model = model_folder(given, folder / "model")
    config, table = make_job(given, "instructions", folder, given.batch, given.steps).config, []
    names = ("model_name_or_path", "template", "model_max_length", "bf16", "use_lora", "max_steps", "learning_rate")
    settings = {name: getattr(config, name) for name in names}
    settings |= {"data_path": config.data_path[0], "per_device_train_batch_size": 1}
    settings |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none"}
    for ranks in given.ranks:
        settings["gradient_accumulation_steps"] = given.batch // ranks
        flags = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
        limit = ["--memory_limit", str(given.memory_limit)] if given.memory_limit else []
        other = train(given.other.resolve(), flags, ranks, folder / f"other-{ranks}")
        ours = train(ROOT, flags + limit, ranks, folder / f"ours-{ranks}")
        layout = f"ZeRO-3 x{ranks}" if ranks > 1 else "One process"
        for name, result in (("other", other), ("this", ours)):
            difference = max(abs(a - b) for a, b in zip(result.losses, other.losses, strict=True))
            speed = [f"{result.tokens_per_second:,.0f}", f"{result.tokens_per_second / other.tokens_per_second:.2f}x"]
            table.append(
                [layout, name, *speed, f"{result.peak / 1e9:.2f}", f"{result.seconds:.0f}", f"{difference:.0e}"]
            )
            print("  ", *table[-1], sep="  ", flush=True)
    print_table(HEADER, table)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run(parse_arguments(), Path(folder))


if __name__ == "__main__":
    main()
