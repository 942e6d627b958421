"""steadytune, TRL's SFTTrainer and a FastChat-style baseline, on the same examples, labels, precision and batch.

python -m benchmarks.speed [--chats FILE] [--instructions FILE] [--precision bf16] [--chart FILE]
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from steadytune import Config
from steadytune.data.plan import step_examples
from steadytune.data.prepare import prepare
from steadytune.model.architecture import skeleton
from steadytune.model.tokenizer import load_tokenizer

from .common import ROOT, ZERO3, print_table, rank_environments, read_rows
from .contenders import Job, work

# For every contender: glibc keeps freed memory, where it would otherwise fault it in again at each step.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**32), "MALLOC_TRIM_THRESHOLD_": str(2**36), "MALLOC_ARENA_MAX": "1"}
TRL_SETTINGS = [(2, False), (4, False), (8, False), (4, True)]
NAMES = {"chats": "Short chats", "instructions": "Alpaca rows", "prefix": "Long system prompt"}
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["steadytune.run", "trl.trainer.sft_trainer", "deepspeed.compile.backend"])


class Runner:
    """A contender's processes, which wait between steps so that contenders can take turns."""

    def __init__(self, job: Job) -> None:
        self.job, self.seconds, self.losses, self.peak = job, [], [], 0
        self._pipes, self._processes = [], []
        for environment in rank_environments(job.ranks):
            ours, theirs = CONTEXT.Pipe()
            self._pipes.append(ours)
            self._processes.append(CONTEXT.Process(target=work, args=(job, environment, theirs)))
            self._processes[-1].start()
        self._receive()

    def _receive(self) -> list[Any]:
        return [pipe.recv() for pipe in self._pipes]

    def step(self) -> None:
        for pipe in self._pipes:
            pipe.send("go")
        seconds, losses, peaks = zip(*self._receive(), strict=True)
        self.seconds.append(max(seconds))
        self.losses.append(losses[0])
        self.peak = max(peaks)
        self._receive() if len(self.seconds) < self.job.config.max_steps else self.close()

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()


def make_job(given: argparse.Namespace, workload: str, folder: Path, batch: int, steps: int) -> Job:
    rows = read_rows(given.instructions if workload == "instructions" else given.chats)
    rows = random.Random(0).sample(rows * -(-batch * steps // len(rows)), batch * steps)
    path = folder / f"{workload}-{batch}.json"
    config = Config(
        model_name_or_path=given.model,
        data_path=(str(path),),
        output_dir=str(folder / "out"),
        template="selfrag" if workload == "instructions" else "vicuna",
        model_max_length=512 if workload == "instructions" else 256,
        bf16=given.precision == "bf16",
        max_steps=steps,
        learning_rate=2e-5,
        lr_scheduler_type="constant",
        save_strategy="no",
    )
    tokenizer = load_tokenizer(config)

    def examples(system: str | None) -> Any:
        turn = [{"from": "system", "value": system}]
        path.write_text(
            json.dumps([{"conversations": turn + row["conversations"]} for row in rows] if system else rows)
        )
        return prepare(config, tokenizer, config.model_max_length).train

    system = None
    if workload == "prefix":  # Three tokens of system text for each token of conversation.
        config = replace(config, model_max_length=512)
        rules = " ".join(f"Rule {number}: answer briefly, and say when you are unsure." for number in range(1, 99))
        system = tokenizer.decode(tokenizer.encode(rules)[: round(3 * (examples("A").lengths.mean() - 1))])
    data = examples(system)
    order = [[data[index] for index in step_examples(len(data), batch, config.seed, step)] for step in range(steps)]
    tokens = [
        [{"input_ids": each.input_ids.tolist(), "labels": each.labels.tolist()} for each in step] for step in order
    ]
    return Job("steadytune", config, tokens, given.pack // config.model_max_length)


def best_trl(job: Job) -> dict[str, Any]:
    """The fastest of TRL's settings on one step."""
    times = {}
    for micro_batch, padding_free in TRL_SETTINGS:
        trial = replace(job, trainer="trl", micro_batch=micro_batch, padding_free=padding_free, warm_heap=True)
        with closing(Runner(trial)) as runner:
            runner.step()
        times[micro_batch, padding_free] = runner.seconds[0]
        print(f"  TRL, {trial}: {runner.seconds[0]:.1f} s", flush=True)
    return dict(zip(("micro_batch", "padding_free"), min(times, key=times.__getitem__), strict=True))


def matrix_rate(precision: str) -> float:
    """Operations a second in a large product, by the fastest means that a contender has."""
    from steadytune.model.cpu_linear import product

    device = "cuda" if torch.cuda.is_available() else "cpu"
    size, best = 8192 if device == "cuda" else 2048, 0.0
    matrix = torch.randn(size, size, device=device).to(torch.bfloat16 if precision == "bf16" else torch.float32)
    for _ in range(8):
        began = time.perf_counter()
        product(matrix, matrix.t())[0, 0].item()
        best = max(best, 2 * size**3 / (time.perf_counter() - began))
    return best


def compare(jobs: list[Job], tolerance: float) -> list[Runner]:
    with ExitStack() as stack:
        runners = [stack.enter_context(closing(Runner(job))) for job in jobs]
        for step in range(jobs[0].config.max_steps):
            for runner in runners[step % len(runners) :] + runners[: step % len(runners)]:
                if step < runner.job.config.max_steps:
                    runner.step()
    for runner in runners:
        difference = max(abs(a - b) for a, b in zip(runner.losses, runners[0].losses, strict=False))
        print(
            f"  {runner.job.trainer}: steps {[round(s, 1) for s in runner.seconds]} s, losses within {difference:.0e}"
        )
        if not difference < tolerance:
            raise SystemExit(f"The losses disagree: {runner.losses} and {runners[0].losses}")
    return runners


def draw_chart(ratios: dict[str, dict[str, float]], precision: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 2.8), layout="constrained")
    axes = figure.subplots()
    for index, (layout, own) in enumerate(ratios.items()):
        places = [place + (index - (len(ratios) - 1) / 2) * 0.38 for place in range(len(own))]
        axes.bar_label(axes.barh(places, list(own.values()), 0.36, label=layout), fmt="%.2fx", padding=3)
        axes.set_yticks(range(len(own)), list(own))
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel(
        f"tokens/s relative to TRL at its best setting ({precision}, {'GPU' if torch.cuda.is_available() else 'CPU'})"
    )
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--chats", type=Path, default=ROOT / "data" / "identity.json", help="ShareGPT rows")
    parser.add_argument("--instructions", type=Path, default=ROOT / "data" / "instructions.jsonl", help="Alpaca rows")
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=list(NAMES))
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2], help="1 is one process; more is ZeRO-3")
    parser.add_argument(
        "--precision", choices=("fp32", "bf16"), default="bf16" if torch.cuda.is_available() else "fp32"
    )
    parser.add_argument("--batch", type=int, default=32, help="examples a step")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--baseline_steps", type=int, default=1, help="its cost does not depend on the examples")
    parser.add_argument("--pack", type=int, default=1024, help="steadytune's tokens in a micro-batch")
    parser.add_argument("--chart", type=Path)
    given = parser.parse_args()
    os.environ.update(ALLOCATOR)
    parameters = skeleton(AutoConfig.from_pretrained(given.model), False).num_parameters()
    rate = matrix_rate(given.precision)
    print(f"Matrix rate: {rate / 1e9:,.0f} GFLOP/s in {given.precision}")

    table, ratios = [], {}
    for workload in given.workloads:
        print(NAMES[workload], flush=True)
        with tempfile.TemporaryDirectory() as folder:
            trl = best_trl(make_job(given, workload, Path(folder), given.batch // 2, 1))
            ours = make_job(given, workload, Path(folder), given.batch, given.steps)
            tokens = [sum(len(row["input_ids"]) for row in step) for step in ours.steps]
            for ranks in given.ranks:
                layout = "one process" if ranks == 1 else f"ZeRO-3 x{ranks}"
                job = replace(
                    ours, ranks=ranks, config=replace(ours.config, deepspeed=str(ZERO3) if ranks > 1 else None)
                )
                jobs = [job, replace(job, trainer="trl", **trl)]
                if ranks == 1 and given.baseline_steps:
                    short = replace(job.config, max_steps=given.baseline_steps)
                    jobs.append(replace(job, trainer="fastchat", micro_batch=2, config=short))
                runners = compare(jobs, 2e-3 if given.precision == "fp32" else 5e-2)
                for runner in runners:
                    speed = statistics.median(n / s for n, s in zip(tokens, cycle(runner.seconds)))
                    ratio = statistics.median(a / b for a, b in zip(cycle(runner.seconds), runners[0].seconds))
                    share = 6 * parameters * speed / (rate * (ranks if torch.cuda.is_available() else 1))
                    figures = [f"{speed:,.0f}", f"{runner.peak / 1e9:.1f}", f"{share:.0%}", f"{ratio:.2f}x"]
                    table.append([NAMES[workload], layout, f"{runner.job.trainer}, {runner.job}", *figures])
                    print("  ", *table[-1], sep="  ", flush=True)
                    if runner.job.trainer == "trl":
                        ratios.setdefault(layout, {})[NAMES[workload]] = ratio
    print_table(["Workload", "Layout", "Trainer", "Tokens/s", "Peak GB", "Of matrix rate", "Step time"], table)
    if given.chart:
        draw_chart(ratios, given.precision, given.chart)


if __name__ == "__main__":
    main()
