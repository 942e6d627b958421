"""The workloads of the GPU's table, and the loop that gives the card to one trainer after another.

Models are random weights in published shapes, and rows are ChatML under the tokenizer of --model. steadytune gets no
hand settings. A peer gets the same tokens and labels, in the largest micro-batches that fit without recomputation.
"""

import argparse
import json
import os
import shlex
import statistics
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks.alone import PROFILED_STEPS, Process
from benchmarks.common import ROOT, ZERO3, print_table, rank_environments, read_rows
from benchmarks.contenders import Job, Rows, Setting, arranged
from benchmarks.workloads import in_steps, sample, write_shape
from steadytune import Config
from steadytune.data.prepare import prepare
from steadytune.model.loading.tokenizer import load_tokenizer

TRAINERS = {"steadytune": "steadytune", "unsloth": "Unsloth", "trl": "TRL"}
_STARTED_AHEAD = 2  # Processes that import while another one trains.
_SYSTEM_PROMPT_TOKENS = 600
_LOSS_TOLERANCE = 0.02


@dataclass(frozen=True)
class Workload:
    title: str
    shape: str
    batch: int
    peers: dict[str, int] = field(default_factory=dict)  # For each, the tokens of a micro-batch that fit in 80 GB.
    layers: int | None = None
    rows: str = "alpaca"  # Or: short, tools, system, long.
    length: int | None = None  # Of long rows.
    steps: int = 5
    config: dict[str, Any] = field(default_factory=lambda: {"use_lora": True})
    flags: tuple[str, ...] = ()  # For steadytune alone.
    padded: bool = False  # TRL cannot run this family on the variable-length kernel.


_8B, _1B, _MOE = "llama-3.1-8b", "llama-3.2-1b", "qwen3-30b-a3b"
_BOTH, _UNSLOTH = {"unsloth": 13_000, "trl": 8_200}, {"unsloth": 13_000}
_SMALL = 50  # Steps. Most of them should find their CUDA graph recorded.
_7B = Workload("8 of Llama-2-7B's 32 blocks, full, 16 rows", "llama-2-7b", 16, {}, 8, "short", steps=30, config={})
WORKLOADS = {
    "8b-8": Workload("Llama-3.1-8B, LoRA, 8 Alpaca rows", _8B, 8, _BOTH, steps=_SMALL),
    "8b-128": Workload("Llama-3.1-8B, LoRA, 128 rows", _8B, 128, _BOTH),
    "8b-fp8": Workload("Llama-3.1-8B, LoRA, 128 rows, FP8 base", _8B, 128, flags=("--fp8_base", "True")),
    "8b-tools": Workload("Llama-3.1-8B, LoRA, 32 tool chats", _8B, 32, _BOTH, rows="tools"),
    "8b-system": Workload("Llama-3.1-8B, LoRA, 32 rows under a long system prompt", _8B, 32, _BOTH, rows="system"),
    "8b-2k": Workload("Llama-3.1-8B, LoRA, 8 rows of 2,048 tokens", _8B, 8, _BOTH, rows="long", length=2048),
    "8b-32k": Workload(
        "Llama-3.1-8B, LoRA, one row of 32,000 tokens", _8B, 1, _UNSLOTH, rows="long", length=32_000, steps=3
    ),
    "8b-qlora": Workload("Llama-3.1-8B, QLoRA, 128 rows", _8B, 128, _UNSLOTH, config={"q_lora": True}),
    "8b-full": Workload(
        "Llama-3.1-8B, full, 8-bit AdamW, 128 rows", _8B, 128, {"trl": 4_500}, steps=4, config={"optim": "adamw_8bit"}
    ),
    "1b-8": Workload("Llama-3.2-1B, LoRA, 8 rows", _1B, 8, _UNSLOTH, steps=_SMALL),
    "1b-full": Workload("Llama-3.2-1B, full, 8 rows", _1B, 8, steps=_SMALL, config={}),
    "moe-128": Workload("8 of Qwen3-30B-A3B's 48 blocks, LoRA, 128 rows", _MOE, 128, {"trl": 13_000}, 8),
    "moe-8": Workload("8 of Qwen3-30B-A3B's 48 blocks, LoRA, 8 rows", _MOE, 8, layers=8, steps=_SMALL),
    "gpt-oss": Workload(
        "4 of gpt-oss-20b's 24 blocks, LoRA, 128 rows", "gpt-oss-20b", 128, {"trl": 13_000}, 4, padded=True
    ),
    "gemma4": Workload(
        "12 of Gemma 4 E4B's 42 blocks, LoRA, 128 rows", "gemma4-e4b", 128, {"trl": 13_000}, 12, padded=True
    ),
    "qwen3.5": Workload(
        "16 of Qwen3.5-4B's 32 blocks, LoRA, 128 rows", "qwen3.5-4b", 128, {"trl": 5_200}, 16, steps=4, padded=True
    ),
    "7b-zero3": replace(_7B, title=f"{_7B.title}, ZeRO-3", peers={"trl": 13_000}, config={"deepspeed": str(ZERO3)}),
    "7b-fsdp": replace(_7B, title=f"{_7B.title}, FSDP2", config={"fsdp": "full_shard auto_wrap"}),
    "7b-plain": replace(_7B, title=f"{_7B.title}, no engine"),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("The GPU's table").add_argument
    add("--tool_chats", type=Path, help="ShareGPT rows with tools")
    add("--trainers", nargs="*", choices=TRAINERS, default=list(TRAINERS), help="with none, it only shows --results")
    add("--flags", default="", help='more flags for steadytune, as in --flags="--cuda_graphs False"')
    add("--peer_tokens", type=int, help="the most tokens in a peer's micro-batch; the defaults are for 80 GB")
    add("--unsloth_path", help="Unsloth's PYTHONPATH, if it needs other releases of the libraries")
    add("--models", type=Path, help="a folder that keeps the random models for later runs: 47 GB for all")
    add("--results", type=Path, help="JSON Lines to add to, and to show in the table. The output goes to FILE.log")
    add("--profile", type=Path, help="add the profiles of two more steps of steadytune to this file")
    add("--timeout", type=float, default=180, help="seconds for one trainer on one workload")
    add("--deadline", type=float, default=float("inf"), help="seconds after which to print the table and end")
    add("--tiny", action="store_true", help="narrow models and few, short rows: a rehearsal for a CPU")


def _as_plain_chat(row: dict[str, Any]) -> dict[str, Any]:
    """ChatML has no tools. They become the system prompt, calls become answers, and results the user's turns."""
    speakers = {"function_call": "gpt", "observation": "human"}
    turns = [turn | {"from": speakers.get(turn["from"], turn["from"])} for turn in row["conversations"]]
    return {"conversations": [{"from": "system", "value": f"Tools: {row['tools']}"}, *turns]}


def workload_rows(given: argparse.Namespace, workload: Workload, tokenizer: Any, count: int) -> list[Any]:
    if workload.rows == "tools":
        if not given.tool_chats:
            raise ValueError("This workload needs --tool_chats.")
        return sample([_as_plain_chat(row) for row in read_rows(given.tool_chats)], count)
    rows = read_rows(given.instructions)
    if workload.rows == "short":
        rows = sorted(rows, key=lambda row: len(str(row)))[: len(rows) * 2 // 3]
    if workload.rows == "long":  # Each answer is a run of other answers, which the length cuts short.
        answers = [row["output"] for row in rows]
        texts = ("\n".join((answers[first:] + answers[:first]) * 9) for first in sample(list(range(len(rows))), count))
        return [{"instruction": "Go on.", "output": text[: 8 * workload.length]} for text in texts]
    if workload.rows == "system":
        rules = " ".join(f"Rule {number}: answer briefly, and say when you are unsure." for number in range(1, 99))
        system = tokenizer.decode(tokenizer.encode(rules)[:_SYSTEM_PROMPT_TOKENS])
        rows = [row | {"system": system} for row in rows]
    return sample(rows, count)


def make_job(given: argparse.Namespace, name: str, folder: Path) -> Job:
    """Write the workload's model and rows, and return steadytune's job, with the steps that a profile takes."""
    workload = WORKLOADS[name]
    if given.tiny:
        workload = replace(workload, batch=min(workload.batch, 4), steps=2, length=workload.length and 256)
    label = "-".join(str(part) for part in (workload.shape, workload.layers, given.tiny and "tiny") if part)
    model = (given.models or folder).resolve() / label
    path, steps = folder / f"{name}.json", (given.steps or workload.steps) + PROFILED_STEPS
    config = Config(
        model_name_or_path=write_shape(model, given.model, workload.shape, workload.layers, given.tiny),
        data_path=(str(path),),
        template="chatml",
        model_max_length=workload.length,
        bf16=given.precision == "bf16",
        max_steps=steps,
        save_strategy="no",
        check_disk_space=False,  # The run ends before its export.
        **workload.config,
    )
    tokenizer = load_tokenizer(config)
    path.write_text(json.dumps(workload_rows(given, workload, tokenizer, workload.batch * steps)))
    examples = prepare(replace(config, preprocessing_num_workers=1), tokenizer, None).train
    flags = (*workload.flags, *shlex.split(given.flags))
    setting = Setting(workload.batch, auto_fit=True)
    return Job("steadytune", config, in_steps(examples, config, workload.batch), setting, flags=flags)


def peer_setting(trainer: str, workload: Workload, steps: list[Rows], most_tokens: int) -> Setting:
    """The largest micro-batch that stays within `most_tokens`, padding included. If none does, one row, recomputed."""
    batch, is_trl, on_gpu = len(steps[0]), trainer == "trl", torch.cuda.is_available()
    base = Setting(
        1,
        padding_free=not workload.padded,
        varlen=is_trl and on_gpu and not workload.padded,  # Unsloth finds the kernel by itself.
        liger=is_trl and on_gpu and workload.shape.startswith("llama") and bool(find_spec("liger_kernel")),
    )
    for size in (size for size in range(batch, 0, -1) if batch % size == 0):
        setting = replace(base, micro_batch=size)
        lengths = [len(row["input_ids"]) for step in steps for row in arranged(step, setting)]
        micro_batches = (lengths[first : first + size] for first in range(0, len(lengths), size))
        if all((size * max(own) if workload.padded else sum(own)) <= most_tokens for own in micro_batches):
            return setting
    return replace(base, recompute=True)


def start(given: argparse.Namespace, name: str, trainer: str, folder: Path) -> Process:
    config = WORKLOADS[name].config
    (environment,) = rank_environments(1, launched="deepspeed" in config or "fsdp" in config)
    if trainer != "steadytune":  # Which chooses this by itself.
        environment["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    if trainer == "unsloth":
        environment |= {"UNSLOTH_DISABLE_STATISTICS": "1", "UNSLOTH_COMPILE_LOCATION": str(folder / "compiled")}
        if given.unsloth_path:
            environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), given.unsloth_path])
    return Process(trainer, environment, folder)


def measure(given: argparse.Namespace, name: str, trainer: str, job: Job, process: Process, timeout: float) -> Any:
    """Run one trainer on one workload, and return its figures. The first fifth of the steps is the warm-up."""
    workload, steps = WORKLOADS[name], job.steps[:-PROFILED_STEPS]
    if trainer != "steadytune":
        setting = peer_setting(trainer, workload, steps, given.peer_tokens or workload.peers[trainer])
        job = replace(job, trainer=trainer, setting=setting)
    if trainer != "steadytune" or not given.profile:
        job = replace(job, steps=steps, config=replace(job.config, max_steps=len(steps)))
    tokens = [sum(len(row["input_ids"]) for row in step) for step in steps]
    result = {"setting": str(job), "tokens": tokens} | process.run(job, len(steps), timeout)
    seconds, warm_up = result.get("seconds", []), max(len(steps) // 5, 1)
    if len(seconds) > warm_up:
        result["median"] = statistics.median(n / s for n, s in zip(tokens[warm_up:], seconds[warm_up:], strict=False))
        result["mean"] = sum(tokens[1 : len(seconds)]) / sum(seconds[1:])
    return result


def summary(result: dict[str, Any], earlier: list[dict[str, Any]]) -> list[str]:
    lines = [f"Failed: {result['error']}"] if result["error"] else []
    if "median" in result:
        lines.append(
            f"{result['setting']}: {result['median']:,.0f} tokens/s (mean {result['mean']:,.0f}), "
            f"{result['peak'] / 1e9:.1f} GB, start-up {result['start_up']:.1f} s, "
            f"step 1 {result['seconds'][0]:.1f} s, first loss {result['losses'][0]:.4f}"
        )
        for other in earlier:
            if other["workload"] == result["workload"] and other["tokens"] == result["tokens"] and "losses" in other:
                difference = abs(other["losses"][0] - result["losses"][0])
                if not difference < _LOSS_TOLERANCE:
                    lines.append(f"Warning: the first loss is {difference:.3f} from {other['trainer']}'s")
    return [*lines, *result.get("notes", [])]


def print_results(results: list[dict[str, Any]]) -> None:
    """Each cell has its latest result. steadytune has a column for each choice of --flags."""
    latest = {(each["workload"], f"{TRAINERS[each['trainer']]} {each['flags']}".strip()): each for each in results}
    columns, table = list(dict.fromkeys(column for _, column in latest)), []
    for name, workload in WORKLOADS.items():
        own = [latest.get((name, column)) for column in columns]
        if any(own):
            tokens = next((statistics.mean(each["tokens"]) for each in own if each and each["tokens"]), 0)
            speeds = ["" if not each else f"{each['median']:,.0f}" if "median" in each else "failed" for each in own]
            losses = [each["losses"][0] for each in own if each and "losses" in each]
            spread = f"{max(losses) - min(losses):.4f}" if len(losses) > 1 else ""
            table.append([workload.title, f"{tokens:,.0f}", *speeds, spread])
    print_table(["Tokens/s", "Tokens a step", *columns, "First losses within"], table)


def _append(path: Path, text: str) -> None:
    with path.open("a") as file:
        print(text, file=file)


def run(given: argparse.Namespace, folder: Path) -> None:
    deadline, path = time.monotonic() + given.deadline, given.results or folder / "results.jsonl"
    results = read_rows(path) if path.exists() else []
    trainers = [each for each in given.trainers if each != "unsloth" or given.unsloth_path or find_spec("unsloth")]
    runs = [
        (name, trainer)
        for name in given.workloads
        for trainer in trainers
        if trainer == "steadytune" or trainer in WORKLOADS[name].peers
    ]
    with ExitStack() as stack:
        writer = ThreadPoolExecutor(1)  # Models and rows are written, on the CPU, while the first trainers start.
        stack.callback(writer.shutdown, cancel_futures=True)
        jobs = {name: writer.submit(make_job, given, name, folder) for name in dict(runs)}
        processes: list[Process] = []
        for index, (name, trainer) in enumerate(runs):
            if time.monotonic() > deadline:
                print("No time is left for", ", ".join(" ".join(each) for each in runs[index:]))
                break
            for upcoming in runs[len(processes) : index + 1 + _STARTED_AHEAD]:
                processes.append(stack.enter_context(closing(start(given, *upcoming, folder / str(len(processes))))))
            process, began = processes[index], time.monotonic()
            result = {"workload": name, "trainer": trainer, "flags": given.flags if trainer == "steadytune" else ""}
            try:
                job = jobs[name].result()
                result |= measure(given, name, trainer, job, process, min(given.timeout, deadline - time.monotonic()))
            except Exception:
                result |= {"tokens": [], "error": traceback.format_exc(limit=-3)}
                process.close()
            heading = f"== {name}, {trainer} {result['flags']}".strip() + f" ({time.monotonic() - began:.0f} s)"
            log_tail = [line[:240] for line in process.read("log").splitlines()[-20:]] if result["error"] else []
            print(heading, *summary(result, results), *log_tail, sep="\n   ", flush=True)
            results.append(result)
            _append(path, json.dumps(result))
            _append(path.with_name(f"{path.name}.log"), f"{heading}\n{process.read('log')}")
            if profile := process.read("profile"):
                _append(given.profile, f"{heading}\n{profile}")
    print_results(results)
