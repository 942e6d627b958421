"""The lean optimizer against AdamW in fp32: what it learns, what memory it takes, and how long an update is.

python -m benchmarks.optimizer quality --instructions alpaca.json
python -m benchmarks.optimizer slope
python -m benchmarks.optimizer large
python -m benchmarks.optimizer time --instructions alpaca.json
"""

import argparse
import json
import math
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import steadytune
from benchmarks.common import ROOT, memory, print_table, read_rows, write_random_weights
from steadytune import Config
from steadytune.engines.layout import Layout
from steadytune.model.architecture import meta_model
from steadytune.optimizers.adamw import AdamW
from steadytune.optimizers.lean import LeanAdamW
from steadytune.training.step import Stepper
from tests.support import oracle
from tests.support.ranks import on_ranks
from tests.support.runs import small_run, write_chats
from tests.support.tokenizers import byte_level_tokenizer

HELD_OUT = 48
# For each run of `quality`, its --optim and the seed of its data order.
CONTENDERS = {"fp32": ("adamw_torch", 0), "lean": ("lean", 0), "bf16": ("adamw_torch", 0), "seed": ("adamw_torch", 1)}
SMOLLM2_1_7B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24, "vocab_size": 49152}


class Bf16AdamW(AdamW):
    """Weights and moments in bf16, with no master copy."""

    @staticmethod
    def weight_dtype(precision: Any) -> torch.dtype:
        return torch.bfloat16

    def step(self, learning_rate: float, gradient_scale: float = 1.0) -> None:
        """Step on bf16 copies of the gradients, scaled here since torch's fused kernel refuses a bf16 scale."""
        sums = {parameter: parameter.grad for parameter in self._parameters.values()}
        for parameter, gradient in sums.items():
            parameter.grad_dtype = None
            parameter.grad = (gradient * gradient_scale).bfloat16()
        super().step(learning_rate)
        for parameter, gradient in sums.items():  # The engine adds the next step's gradients to these fp32 tensors.
            parameter.grad = gradient
            parameter.grad_dtype = torch.float32


def _write_rows(path: Path, rows: list[Any]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _real_run(given: argparse.Namespace, rows: list[Any], folder: Path, batch: int, steps: int) -> Config:
    return Config(
        model_name_or_path=given.model,
        data_path=_write_rows(folder / "train.jsonl", rows),
        output_dir=folder / "out",
        bf16=True,
        per_device_train_batch_size=1,
        global_batch_size=batch,
        model_max_length=1024,
        max_steps=steps,
        learning_rate=1e-5,
        lr_scheduler_type="constant",
        logging_steps=20,
        save_strategy="no",
        preprocessing_num_workers=1,
    )


def _held_out_losses(config: Config, held_out: Path, plain_bf16: bool) -> tuple[float, float]:
    """Before and after, by the stock model in fp32 on the optimizer's own weights. An export would round them."""
    take, weights = Stepper.train_step, {}

    def keeping_the_last(stepper: Stepper, step: int, batch: Any) -> Any:
        result = take(stepper, step, batch)
        if step + 1 == config.max_steps:
            weights.update({part.name: part.read().to("cpu", copy=True) for part in stepper.engine.slices("weight")})
        return result

    optimizer = (lambda *_: Bf16AdamW) if plain_bf16 else Layout.optimizer
    with patch.object(Stepper, "train_step", keeping_the_last), patch.object(Layout, "optimizer", optimizer):
        steadytune.train(config)
    model = AutoModelForCausalLM.from_pretrained(config.model_name_or_path, dtype=torch.float32)
    examples = list(oracle.examples_of(replace(config, data_path=held_out)).train)
    with torch.no_grad():
        before = oracle.mean_loss(model, examples).item()
        for name, values in weights.items():
            model.get_parameter(name).view(-1).copy_(values)
        return before, oracle.mean_loss(model, examples).item()


def quality(given: argparse.Namespace, folder: Path) -> None:
    """The shortest rows, so that a CPU can do it. The order of the file decides which are held out."""
    rows = read_rows(given.instructions)
    count = given.steps * given.batch + HELD_OUT
    shortest = sorted(sorted(range(len(rows)), key=lambda index: len(str(rows[index])))[:count])
    rows = [rows[index] for index in shortest]
    held = min(HELD_OUT, len(rows) // 4)
    held_out = _write_rows(folder / "held-out.jsonl", rows[:held])
    config = _real_run(given, rows[held:], folder, given.batch, given.steps)
    gains = {}
    for name in given.only:
        optim, seed = CONTENDERS[name]
        run = replace(config, output_dir=folder / name, optim=optim, seed=seed)
        before, after = _in_a_new_process(_held_out_losses, run, held_out, name == "bf16")
        gains[name] = before - after
        print(f"{name}: the held-out loss goes from {before:.5f} to {after:.5f}", flush=True)
    reference = gains.get("fp32", math.nan)
    table = [(name, f"{gain:.5f}", f"{gain / reference - 1:+.2%}") for name, gain in gains.items()]
    print_table(("Run", "Gain in held-out loss", "Against fp32"), table)


def _in_a_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    return on_ranks(1, function, *arguments, timeout=24 * 3600, gpu=torch.cuda.is_available())[0]


def _peak_of(config: Config) -> int:
    """On a CPU, resident memory, with the pages that are mapped from files."""
    steadytune.train(config)
    return torch.cuda.max_memory_allocated() if torch.cuda.is_available() else memory(field="VmHWM")


def _random_run(folder: Path, optim: str, **shape: Any) -> tuple[int, Config]:
    """The number of parameters of a random Llama in bf16, and a run of two steps on it."""
    shape = {"num_attention_heads": 16, "bos_token_id": 600, "eos_token_id": 601, "tie_word_embeddings": True} | shape
    model = LlamaConfig(dtype=torch.bfloat16, **shape)
    byte_level_tokenizer().save_pretrained(folder / "model")
    write_random_weights(folder / "model", model)
    flags = {"bf16": True, "optim": optim, "gradient_accumulation_steps": 3, "max_steps": 2, "learning_rate": 1e-5}
    data = write_chats(folder / "chats.jsonl", 6)
    run = small_run(folder / "model", data, folder / "out", use_cpu=False, gradient_checkpointing=True, **flags)
    return meta_model(model, False).num_parameters(), run


def slope(given: argparse.Namespace, folder: Path) -> None:
    """Each size loads, steps, saves and exports. A second process then resumes it, steps, saves and exports."""
    results = []
    for layers in given.layers:
        shape = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": layers, "vocab_size": 1024}
        size, run = _random_run(folder / str(layers), given.optim, **shape)
        run = replace(run, save_strategy="steps", save_steps=1, save_total_limit=1)
        results.append((size, *(_in_a_new_process(_peak_of, each) for each in (run, replace(run, max_steps=3)))))
        shutil.rmtree(folder / str(layers))
    table = [(f"{size:,}", *(f"{peak / 1e9:.2f} GB" for peak in peaks)) for size, *peaks in results]
    added, *growths = (large - small for small, large in zip(*results, strict=True))
    table.append(("Bytes a parameter", *(f"{growth / added:.2f}" for growth in growths)))
    print_table(("Parameters", "Peak of a new run", "Peak of a resumed run"), table)


def large(given: argparse.Namespace, folder: Path) -> None:
    size, run = _random_run(folder, given.optim, **SMOLLM2_1_7B)
    print_table(("Parameters", "Peak"), [(f"{size:,}", f"{_in_a_new_process(_peak_of, run) / 1e9:.2f} GB")])


def update_time(given: argparse.Namespace, folder: Path) -> None:
    """On a CPU it is the process's own time, which other programs disturb less."""
    seconds = {}

    def now() -> float:
        if not torch.cuda.is_available():
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()

    def timed(owner: type, name: str) -> Any:
        method = getattr(owner, name)

        def wrapper(*arguments: Any) -> Any:
            began, result = now(), method(*arguments)
            seconds[name] = now() - began
            return result

        return patch.object(owner, name, wrapper)

    config = _real_run(given, read_rows(given.instructions)[:32], folder, batch=32, steps=given.steps)
    with timed(Stepper, "train_step"), timed(LeanAdamW, "step"):
        steadytune.train(replace(config, optim="lean"))
    step, update = seconds["train_step"], seconds["step"]
    print_table(
        ("Step of 32 rows", "Its update", "Share"), [(f"{step:.2f} s", f"{update:.2f} s", f"{update / step:.1%}")]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    parts = {}
    for name, function in {"quality": quality, "slope": slope, "large": large, "time": update_time}.items():
        parts[name] = commands.add_parser(name)
        parts[name].set_defaults(run=function)
    for name, steps in (("quality", 200), ("time", 1)):
        parts[name].add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
        parts[name].add_argument("--instructions", type=Path, default=ROOT / "data" / "instructions.jsonl")
        parts[name].add_argument("--steps", type=int, default=steps)
    for name in ("slope", "large"):
        parts[name].add_argument("--optim", default="lean")
    parts["quality"].add_argument("--batch", type=int, default=2)
    parts["quality"].add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parts["slope"].add_argument("--layers", type=int, nargs=2, default=(4, 16))
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        given.run(given, Path(folder))


if __name__ == "__main__":
    main()
