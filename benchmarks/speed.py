"""steadytune against TRL, Unsloth and a FastChat-style baseline, on the same examples, labels, precision and batch.

python -m benchmarks.speed --instructions FILE --tool_chats FILE [--workloads NAME ...] [--trainers NAME ...]

On a GPU, that renews the table of `gpu_table.py`, in which each trainer has the card to itself.

python -m benchmarks.speed [--chats FILE] [--instructions FILE] [--memory_limit GB] [--precision bf16] [--chart FILE]

On a CPU, or with --workloads chats, instructions, prefix or pairs, the trainers take turns at each step of one small
model. steadytune runs with --auto_fit, and TRL with its fastest setting that stays under the same limit.
"""

import argparse
import os
import statistics
import tempfile
import time
from dataclasses import replace
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path

import torch
from transformers import AutoConfig

from benchmarks import gpu_table
from benchmarks.common import ZERO3, print_table
from benchmarks.contenders import Job, Setting, tokens_of
from benchmarks.runner import Runner, check_losses, take_turns
from benchmarks.workloads import NAMES, add_workload_options, make_job, model_folder
from steadytune.model.architecture import meta_model

ON_GPU = torch.cuda.is_available()
# For every contender: glibc keeps freed memory, where it would otherwise fault it in again at each step.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**32), "MALLOC_TRIM_THRESHOLD_": str(2**36), "MALLOC_ARENA_MAX": "1"}
HEADER = ["Workload", "Layout", "Trainer", "Tokens/s", "Peak GB", "Of matrix rate", "Step time", "Seconds in all"]


def trl_settings(batch: int, workload: str) -> list[Setting]:
    if workload == "pairs":  # TRL's DPO always pads.
        sizes, liger = (batch, batch // 2, batch // 4) if ON_GPU else (1, 2, 4, 8), bool(find_spec("liger_kernel"))
        settings = [Setting(size, liger=liger, precompute=first) for size in sizes for first in (True, False)]
        return [*settings, replace(settings[2], recompute=True)]
    if not ON_GPU:
        return [*map(Setting, (2, 4, 8, 16)), Setting(4, padding_free=True), Setting(8, recompute=True)]
    best = Setting(batch, padding_free=True, varlen=True, liger=bool(find_spec("liger_kernel")))
    return [best, Setting(batch, liger=best.liger), replace(best, micro_batch=batch // 2)]


def fastest_on_one_step(job: Job, settings: list[Setting]) -> Setting:
    """For a CPU, whose memory cannot hold them all at once."""
    times, warm_heap = {}, min(max(job.limit - 2, 0), 6)  # The heap stays under the limit, beside the libraries.
    for setting in dict.fromkeys(each.within(len(job.steps[0]) // job.ranks) for each in settings):
        for runner in take_turns([replace(job, trainer="trl", setting=setting, warm_heap=warm_heap)]):
            print(f"  {runner.job}: {sum(runner.seconds):.1f} s, {runner.peak / 1e9:.1f} GB", flush=True)
            if runner.within_limit:
                times[setting] = sum(runner.seconds)
    if not times:
        raise SystemExit("None of TRL's settings stays under the limit.")
    return min(times, key=times.__getitem__)


def matrix_rate(precision: str) -> float:
    """Operations a second in a large product, by the fastest means that a contender has."""
    from steadytune.model.kernels.matmul import matmul

    size, best = 8192 if ON_GPU else 2048, 0.0
    matrix = torch.randn(size, size, device="cuda" if ON_GPU else "cpu")
    matrix = matrix.to(torch.bfloat16 if precision == "bf16" else torch.float32)
    for _ in range(8):
        began = time.perf_counter()
        matmul(matrix, matrix.t())[0, 0].item()
        best = max(best, 2 * size**3 / (time.perf_counter() - began))
    return best


def compare(jobs: list[Job], precision: str) -> list[Runner]:
    runners = take_turns(jobs)
    if [runner.job.trainer for runner in runners[:2]] != ["steadytune", "trl"]:
        raise SystemExit("There is nothing to compare.")
    check_losses(runners, precision)
    return runners


def draw_chart(ratios: dict[str, dict[str, float]], precision: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 2.8), layout="constrained")
    axes = figure.subplots()
    workloads = list(dict.fromkeys(workload for own in ratios.values() for workload in own))
    for index, (layout, own) in enumerate(ratios.items()):
        offset = (index - (len(ratios) - 1) / 2) * 0.38
        places = [workloads.index(workload) + offset for workload in own]
        axes.bar_label(axes.barh(places, list(own.values()), 0.36, label=layout), fmt="%.2fx", padding=3)
    axes.set_yticks(range(len(workloads)), workloads)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel(f"tokens/s relative to TRL at its best setting ({precision}, {'GPU' if ON_GPU else 'CPU'})")
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add, ranks = parser.add_argument, [1] if torch.cuda.device_count() == 1 else [1, 2]
    add_workload_options(parser)
    add("--memory_limit", type=float, default=None if ON_GPU else 6.5, help="GB on each rank, for every trainer")
    add("--workloads", nargs="+", choices=[*NAMES, *gpu_table.WORKLOADS], help="all of the GPU's or of the CPU's")
    add("--ranks", nargs="+", type=int, default=ranks, help="1 is one process; more is ZeRO-3")
    add("--zero3", action="store_true", help="on one rank too")
    add("--batch", type=int, default=32, help="examples a step")
    add("--steps", type=int)
    add("--baseline_steps", type=int, default=9 if ON_GPU else 1, help="its cost does not depend on the examples")
    add("--trl", nargs="+", type=Setting.parse, help=f"TRL's settings to try. {Setting.__doc__}")
    add("--variants", nargs="+", default=[], help="of steadytune, to run too: unfused, flash")
    add("--chart", type=Path)
    gpu_table.add_options(parser)
    given = parser.parse_args()
    given.workloads = given.workloads or list(gpu_table.WORKLOADS if ON_GPU or given.tiny else NAMES)
    if len({name in NAMES for name in given.workloads}) > 1:
        parser.error(f"The workloads {', '.join(NAMES)} cannot run together with those of the GPU's table.")
    return given


def spread(given: argparse.Namespace, job: Job, ranks: int) -> Job:
    config = replace(job.config, deepspeed=str(ZERO3) if ranks > 1 or given.zero3 else None)
    return replace(job, ranks=ranks, config=config, limit=given.memory_limit)


def settings_to_compare(given: argparse.Namespace, workload: str, folder: Path, ranks: int) -> list[Setting]:
    """TRL's best differs with the layout: under ZeRO-3, each micro-batch gathers the weights."""
    settings = given.trl or trl_settings(given.batch, workload)
    if ON_GPU or len(settings) == 1:
        return settings
    trial = make_job(given, workload, folder, given.batch // 2 if ranks == 1 else given.batch, 1)
    return [fastest_on_one_step(spread(given, trial, ranks), settings)]


def contenders(given: argparse.Namespace, job: Job, settings: list[Setting]) -> list[Job]:
    distinct = dict.fromkeys(setting.within(given.batch // job.ranks) for setting in settings)
    jobs = [job, *(replace(job, trainer="trl", setting=setting) for setting in distinct)]
    for options in given.variants:
        jobs.append(replace(job, setting=Setting.parse(f"{job.setting},{options}")))
    if job.ranks == 1 and given.baseline_steps and not job.is_dpo:
        setting = Setting(min(given.batch, 32), flash=bool(find_spec("flash_attn"))) if ON_GPU else Setting(2)
        short = replace(job.config, max_steps=min(given.baseline_steps, given.steps))
        jobs.append(replace(job, trainer="fastchat", setting=setting, config=short))
    return jobs


def run(given: argparse.Namespace, folder: Path) -> None:
    os.environ.update(ALLOCATOR)
    given.steps = given.steps or (60 if ON_GPU else 3)
    given.model = model_folder(given, folder / "model")
    parameters = meta_model(AutoConfig.from_pretrained(given.model), False).num_parameters()
    operations = (4 if given.lora else 6) * parameters  # For each token. A frozen weight takes no gradient.
    rate = matrix_rate(given.precision)
    print(f"Matrix rate: {rate / 1e9:,.0f} GFLOP/s in {given.precision}")
    table, ratios = [], {}
    for workload in given.workloads:
        print(NAMES[workload], flush=True)
        ours = make_job(given, workload, folder, given.batch, given.steps)
        tokens = [sum(map(tokens_of, step)) for step in ours.steps]
        for ranks in given.ranks:
            layout = f"ZeRO-3 x{ranks}" if ranks > 1 or given.zero3 else "one process"
            settings = settings_to_compare(given, workload, folder, ranks)
            runners = compare(contenders(given, spread(given, ours, ranks), settings), given.precision)
            for runner in runners:
                speed = statistics.median(n / s for n, s in zip(tokens, cycle(runner.seconds)))
                if ours.is_dpo:
                    speed = sum(tokens) / sum(runner.seconds)
                ratio = runner.time_relative_to(runners[0])
                share = operations * speed / (rate * (ranks if ON_GPU else 1))
                peak = f"{runner.peak / 1e9:.1f}" if runner.within_limit else f"{runner.peak / 1e9:.1f}, over the limit"
                figures = [f"{speed:,.0f}", peak, f"{share:.0%}", f"{ratio:.2f}x"]
                table.append([NAMES[workload], layout, runner.job, *figures, f"{sum(runner.seconds):.1f}"])
                print("  ", *table[-1], sep="  ", flush=True)
                if runner.job.trainer == "trl" and runner.within_limit:
                    own = ratios.setdefault(layout, {})
                    own[NAMES[workload]] = min(ratio, own.get(NAMES[workload], ratio))
    print_table(HEADER, table)
    if given.chart:
        draw_chart(ratios, given.precision, given.chart)


def main() -> None:
    given = parse_arguments()
    with tempfile.TemporaryDirectory() as folder:
        (run if given.workloads[0] in NAMES else gpu_table.run)(given, Path(folder))


if __name__ == "__main__":
    main()
