"""How the activations' peak grows when a row's length doubles, for windows, sinks, soft-capping and recurrent layers.

python -m benchmarks.attention_memory [--length 8192] [--families gpt_oss gemma2 qwen3_5 gemma4] [--shared]

The models are the tests' tiny ones, whose width hides nothing that grows faster than the length.
"""

import argparse
import tempfile
from itertools import accumulate

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.common import print_table
from steadytune.data.batching.pack import make_pack
from steadytune.data.examples import Example
from steadytune.data.read.tokens import IGNORED
from steadytune.model.objective import Objective
from steadytune.model.transform import replace_forwards
from steadytune.report.console import quiet_libraries
from tests.support.families import FAMILIES, stock_model, write_family
from tests.support.family_table import checked_mode

SUPERVISED = 64  # Few, so that the logits, which are chunked, are no part of the peak.


def peak_bytes(objective: Objective, length: int, shared: bool) -> int:
    """Of one row, or of two whose first halves are the same. It counts all that torch allocates, kernels included."""
    rows = np.random.default_rng(0).integers(500, size=(1 + shared, length))
    rows[:, : length // 2] = rows[0, : length // 2]
    examples = [Example(0, row, np.where(np.arange(length) < length - SUPERVISED, IGNORED, row)) for row in rows]
    pack = make_pack(examples, shared)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        objective(pack).backward()
        objective.zero_grad()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=["gpt_oss", "gemma2", "qwen3_5", "gemma4"])
    parser.add_argument("--shared", action="store_true", help="two rows with a shared prefix, in place of one")
    given, table = parser.parse_args(), []
    for family in given.families:
        with tempfile.TemporaryDirectory() as folder, quiet_libraries():
            model = stock_model(write_family(folder, family), family, dtype=torch.float32).train()
            mode = checked_mode(model)
            replace_forwards(model, mode, torch.device("cpu"))
            objective = Objective(model, mode)
            short, long = (peak_bytes(objective, length, given.shared) for length in (given.length, 2 * given.length))
        table.append([family, f"{short / 1e6:.0f}", f"{long / 1e6:.0f}", f"{long / short:.2f}x"])
    print_table(["Family", f"MB at {given.length:,}", f"MB at {2 * given.length:,}", "Growth"], table)


if __name__ == "__main__":
    main()
