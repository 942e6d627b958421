"""Whole tiny runs, held to the curve of plain training: each engine, resumes across engines, LoRA and QLoRA."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from ..config import Config
from ..distributed.world import World
from ..memory.estimate import GB
from ..model.checks.agreement import Disagreement
from ..training.run import run
from . import sample
from .findings import Finding, Report
from .machine import installed_version
from .sample import Curve

_STEPS, _SAVED_STEP = 4, 2  # The last loss comes after an update that used the saved optimizer state.
_EXAMPLES_A_RANK = 4
# The relative differences that are rounding: in fp32, and in 16 bits.
_LOSS_ROUNDING = {"fp32": 1e-4, "bf16": 1e-2, "fp16": 1e-2}
_NORM_ROUNDING = {"fp32": 2e-3, "bf16": 0.1, "fp16": 0.1}
_FIX = "Install the versions in requirements.txt. Until this passes, train on another engine."
_LORA_FIX = "Install the peft of requirements.txt."
_QLORA_FIX = "Run `python -m bitsandbytes`, which tests its own installation. Until this passes, leave out --q_lora."
_RESUME_FIX = "Install the versions in requirements.txt. Until this passes, resume on the engine that saved."


def engine_flags(ranks: int) -> dict[str, dict[str, Any]]:
    """Return the flags that select each engine, by the engine's name in the report."""
    return {
        "one device" if ranks == 1 else "DDP": {},
        "FSDP2": {"fsdp": "full_shard auto_wrap"},
        "ZeRO-2": {"deepspeed": "zero2"},
        "ZeRO-3": {"deepspeed": "zero3"},
        "ZeRO-3 offload": {"deepspeed": "zero3_offload"},
    }


def check_engines(report: Report, scratch: Path) -> None:
    """Report whether tiny runs match plain training: on each engine, across resumes, and with LoRA and QLoRA."""
    trial = _Trial(scratch, report.world)
    if not report.check("Plain training", trial.prepare, "Install the versions in requirements.txt."):
        return
    passing = []
    for name, flags in trial.engines.items():
        if "deepspeed" in flags and not installed_version("deepspeed"):
            report.add(f"Engine: {name}", Finding("skipped", "DeepSpeed is not installed"))
        elif report.check(f"Engine: {name}", partial(trial.train_on, name), _FIX):
            passing.append(name)
    # In a ring, so that each engine writes a checkpoint for another, and reads one of another's.
    for saver, resumer in zip(passing, passing[1:] + passing[:1], strict=True):
        report.check(f"Resume: {saver} to {resumer}", partial(trial.resume, saver, resumer), _RESUME_FIX)
    report.check("LoRA", partial(trial.train_adapter, four_bit=False), _LORA_FIX)
    if installed_version("bitsandbytes"):
        report.check("QLoRA", partial(trial.train_adapter, four_bit=True), _QLORA_FIX)
    else:
        report.add("QLoRA", Finding("skipped", "bitsandbytes is not installed"))


class _Trial:
    def __init__(self, scratch: Path, world: World) -> None:
        self.engines = engine_flags(world.size)
        self._scratch, self._world = scratch, world
        self._labels = scratch / "labels.jsonl"
        self._expected = Curve([], [])
        # Every step has all the examples, so the plain training needs to know nothing of their order.
        self._config = Config(
            model_name_or_path=str(scratch / "model"),
            data_path=(str(scratch / "chats.jsonl"),),
            output_dir=str(scratch / "dry-run"),
            cache_dir=str(scratch / "cache"),
            use_cpu=world.device.type == "cpu",
            model_max_length=256,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=_EXAMPLES_A_RANK,
            max_steps=_STEPS,
            learning_rate=1e-3,
            lr_scheduler_type="constant",
            logging_steps=1,
            save_strategy="no",
            preprocessing_num_workers=1,
        )

    def prepare(self) -> Finding:
        """Write the tiny model and data, and compute the reference's loss curve on them."""

        def write_inputs() -> None:
            sample.write_model(Path(self._config.model_name_or_path))
            sample.write_chats(Path(self._config.data_path[0]), _EXAMPLES_A_RANK * self._world.size)

        self._world.on_rank_zero(write_inputs)
        run(replace(self._config, dry_run=True, dump_labels=str(self._labels)))
        self._expected = self._reference_curve(sample.tiny_model)
        first, last = self._expected.losses[0], self._expected.losses[-1]
        return Finding("ok", f"the reference's loss goes from {first:.3f} to {last:.3f} in {_STEPS} steps")

    def train_on(self, engine: str) -> Finding:
        """Check an engine against the reference: in fp32, which shows small faults, and in 16 bits as real runs are."""
        half = sample.half_precision(self._world.device)
        as_real: dict[str, Any] = {half: True, "gradient_checkpointing": True, "auto_fit": True}
        as_real["flash_attn"] = bool(installed_version("flash-attn"))
        if self._world.device.type == "cpu":  # There --auto_fit measures only under a limit.
            as_real["memory_limit"] = psutil.virtual_memory().total / GB
        exact = self._run(engine, self._expected, **self.engines[engine], save_strategy="steps", save_steps=_SAVED_STEP)
        rough = self._run(f"{engine} in {half}", self._expected, **self.engines[engine], **as_real)
        detail = f"the loss is within {exact:.0e} of the reference in fp32, and {rough:.0e} in {half}"
        return Finding("ok", detail, figures={"fp32": exact, half: rough})

    def resume(self, saver: str, resumer: str) -> Finding:
        """Resume engine `saver`'s checkpoint on engine `resumer`, and check the curve against the reference."""
        checkpoint = self._scratch / saver / f"checkpoint-{_SAVED_STEP}"
        flags = self.engines[resumer] | {"resume_from_checkpoint": str(checkpoint)}
        difference = self._run(f"{saver} to {resumer}", self._expected, **flags)
        return Finding("ok", f"the loss is within {difference:.0e} of the reference", figures={"fp32": difference})

    def train_adapter(self, four_bit: bool) -> Finding:
        """Train and merge a LoRA or QLoRA adapter, and check the curve against stock peft's from the same start."""
        name = "qlora" if four_bit else "lora"
        adapter = self._scratch / f"{name}-start"
        expected = self._reference_curve(partial(sample.adapted_model, adapter, four_bit))
        flags: dict[str, Any] = {"lora_weight_path": str(adapter), "merge_lora": True}
        precision = "fp32"
        if four_bit:  # bitsandbytes may multiply in 16 bits, whatever the run's precision.
            precision = sample.half_precision(self._world.device)
            flags |= {"q_lora": True, precision: True}
        difference = self._run(name, expected, **flags)
        detail = f"the loss is within {difference:.0e} of stock peft's in {precision}, and the adapter merges"
        return Finding("ok", detail, figures={precision: difference})

    def _reference_curve(self, build_model: Callable[[], Any]) -> Curve:
        """Train the model in plain torch on rank 0, and return its curve on every rank."""
        return self._world.on_rank_zero(lambda: sample.plain_curve(build_model(), self._labels, self._config))

    def _run(self, folder: str, expected: Curve, **flags: Any) -> float:
        """Train with `flags`, raise if the curve strays from `expected`, and return the largest relative error."""
        config = replace(self._config, output_dir=str(self._scratch / folder), **flags)
        steps = [entry for entry in run(config) if "loss" in entry]
        losses, norms = ([entry[key] for entry in steps] for key in ("loss", "grad_norm"))
        difference = _compare("loss", losses, expected.losses, _LOSS_ROUNDING, config.precision)
        _compare("gradient norm", norms, expected.grad_norms, _NORM_ROUNDING, config.precision)
        return difference


def _compare(what: str, ours: list[float], expected: list[float], rounding: dict[str, float], precision: str) -> float:
    """Return the largest relative difference between two curves, and raise if it is more than rounding."""
    values = np.array(ours, dtype=float)  # A skipped update has None for its norm, which becomes NaN.
    differences = np.abs(values / expected - 1)
    for step, difference in enumerate(differences):
        if not difference <= rounding[precision]:
            raise Disagreement(
                f"in {precision} the {what} at step {step + 1} is {values[step]:.5f}, "
                f"and plain training gives {expected[step]:.5f}"
            )
    return float(differences.max())
