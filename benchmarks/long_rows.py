"""The peak memory of one long row with and without tiles, beside the dry run's estimate.

python -m benchmarks.long_rows [--width 256] [--layers 2] [--lengths 4096 8192] [--lora] [--bf16]

The model has the proportions of Llama-3.1-8B. The peak is the growth of resident memory from before the weights load,
with glibc told to return freed blocks at once, as a GPU's allocator counts them.
"""

import argparse
import ctypes
import gc
import json
import random
import re
import tempfile
from contextlib import redirect_stdout
from dataclasses import replace
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import steadytune
from benchmarks.common import memory, print_table
from steadytune import Config
from steadytune.memory import advice
from steadytune.training.step import Stepper
from tests.support.runs import write_model

_MMAP_THRESHOLD = -3  # mallopt's name for it.
SETTINGS = {"Every block recomputed": {"gradient_checkpointing": True}, "And tiles": {"tiled_mlp": True}}


def measure(config: Config, length: int, folder: Path) -> tuple[int, float]:
    """The bytes at the peak of a step of two rows, and the plan's."""
    draw, data = random.Random(0), folder / f"rows-{length}.jsonl"
    rows = [{"input_ids": [draw.randrange(500) for _ in range(length)]} for _ in range(2)]
    data.write_text("\n".join(map(json.dumps, rows)))
    config = replace(config, data_path=data, output_dir=tempfile.mkdtemp(dir=folder))
    take, peaks = Stepper.train_step, []

    def watched(*arguments: object) -> object:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        result = take(*arguments)
        peaks.append(memory(field="VmHWM"))
        return result

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    before = memory(field="VmRSS")
    exact_figures = patch.object(advice, "gigabytes", str)
    with patch.object(Stepper, "train_step", watched), exact_figures, redirect_stdout(StringIO()) as printed:
        steadytune.train(config)
    return peaks[0] - before, float(re.search(r"Memory +about (\S+)", printed.getvalue())[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--lengths", type=int, nargs=2, default=[4096, 8192])
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--bf16", action="store_true")
    given = parser.parse_args()
    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 1 << 16)
    short, long = given.lengths
    with tempfile.TemporaryDirectory() as name:
        model = write_model(
            Path(name, "model"),
            hidden_size=given.width,
            intermediate_size=given.width * 7 // 2,
            num_hidden_layers=given.layers,
            num_attention_heads=4,
            num_key_value_heads=1,
            max_position_embeddings=long,
        )
        flags = {"use_lora": given.lora, "bf16": given.bf16, "use_cpu": True, "save_strategy": "no", "max_steps": 1}
        batch = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
        config = Config(model_name_or_path=model, data_path="-", output_dir=name, **flags, **batch)
        measure(replace(config, tiled_mlp=True), 256, Path(name))  # Loads the libraries.
        table = []
        for setting, changes in SETTINGS.items():
            (small, _), (peak, estimate) = (measure(replace(config, **changes), n, Path(name)) for n in (short, long))
            per_token = (peak - small) / (long - short)
            table.append([setting, f"{per_token:,.0f}", f"{peak / 1e6:.0f}", f"{estimate / 1e6:.0f}"])
    print_table(["Setting", "Bytes for each added token", f"Peak MB at {long:,} tokens", "Estimate"], table)


if __name__ == "__main__":
    main()
