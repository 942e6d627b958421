"""Output folders that released commits wrote. The archives must never be regenerated.

Each holds tiny random models, their data, and for each run the finished folder of 4 steps, with checkpoint-2,
checkpoint-4 and run_config.yaml. A folder named RUN-killed is that command with 6 steps, killed in the third.
losses.json has the losses of the same commands, unbroken, over 5 steps or more.
"""

import json
import shutil
from pathlib import Path

import pytest

from steadytune.cli import main
from tests.support.checkpoints import contents
from tests.support.runs import ROOT

ARCHIVES = {
    "runs-21a9e03": (
        "full",  # With held-out rows.
        "lora",  # With --merge_lora.
        "new-tokens",  # A full fine-tune under a template whose tokens the base lacks.
        "experts-lora",  # The default targets, which left the experts out.
        "mixed-rows",  # Chats and instruction rows on two templates, a row cut by the default length, and a test.jsonl.
    ),
    "runs-21a9e03-readings": (
        "instances",  # Three examples to a row, which were shuffled one by one.
        "end-tag",  # The template's end tag was left as characters.
        "end-tag-lora",
        "quotes",  # A CSV cell that looks like rows was taken for a cell unasked.
    ),
    "runs-d480c74": (
        "full",  # Under chatml, with held-out rows.
        "lora",  # With --merge_lora.
        "queries-full",  # The prompt lacked the query. With evaluation data, the best checkpoint and early stopping.
        "queries-lora",
        "marked",  # An unknown 0-or-1 field on answers was ignored.
        "topics",  # A folder, whose web_dev.jsonl was dropped.
        "rendered",  # Plain text with turn tags.
        "copies",  # Copies of a row were on both sides of --eval_fraction.
    ),
}


def unpacked(name, folder, monkeypatch):
    """The output folder of the run ARCHIVE/RUN. The paths in its run_config.yaml are relative to the folder above."""
    archive, run = name.split("/")
    shutil.unpack_archive(ROOT / "tests" / "fixtures" / f"{archive}.tar.xz", folder, filter="data")
    monkeypatch.chdir(folder)
    shutil.copy(Path(run, "run_config.yaml"), f"{run}.yaml")  # A run writes its own command over the first.
    return Path(run)


def train(run, *flags):
    """Run the command that made `run`, with more flags, and return its exit status."""
    return main(["train", "--config", f"{run}.yaml", *map(str, flags)])


def unbroken_losses(run, steps):
    losses = json.loads(Path("losses.json").read_text())[run.name.removesuffix("-killed")]
    return pytest.approx(losses[:steps], abs=1e-4)


def files_of(run):
    return {path: content for path, content in contents(run).items() if path.name not in ("steadytune.log", ".lock")}


def cases(*names, default):
    """Parameters, of which only those in `default` run without --full."""
    return [pytest.param(name, marks=() if name in default else pytest.mark.full) for name in names]
