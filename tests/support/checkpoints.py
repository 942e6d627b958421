"""Stops runs at a checkpoint, and reads what they saved."""

import shutil
from dataclasses import replace
from pathlib import Path

import torch

from steadytune.checkpoint.format import SavedState, read_manifest
from steadytune.state import KINDS
from tests.support.runs import ENGINES

SAVING = {"save_strategy": "steps", "save_steps": 1}


def whole_state(folder):
    saved = SavedState(Path(folder), read_manifest(Path(folder)))
    return {
        (kind, name): saved.read(kind, name, 0, torch.Size(shape).numel())
        for kind in KINDS
        for name, shape in saved.shapes.items()
    }


def stopped_at(config, step, folder, **changes):
    """The same command, in a folder that holds only that checkpoint of its run."""
    shutil.copytree(Path(config.output_dir, f"checkpoint-{step}"), folder / f"checkpoint-{step}")
    return replace(config, output_dir=folder, **changes)


def on(engine):
    return {"deepspeed": None, "fsdp": "", **ENGINES[engine]}


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}
