"""Runs one contender with the device to itself. Its process starts early, imports, and waits for its job."""

import cProfile
import json
import os
import pickle
import pstats
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import ROOT
from benchmarks.contenders import Job, import_libraries, peak_memory, train

PROFILED_STEPS = 2
_PROFILE_LINES = 25


class Process:
    """A contender's process. `folder` takes its job, its output and its results."""

    def __init__(self, trainer: str, environment: dict[str, str], folder: Path) -> None:
        folder.mkdir()
        self._folder, self._closed = folder, False
        with (folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", "benchmarks.alone", trainer, str(folder)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=ROOT,
                env=os.environ | environment,
                process_group=0,  # So that its compilers and workers end with it.
            )

    def run(self, job: Job, timed_steps: int, timeout: float) -> dict[str, Any]:
        """Return what `Laps` recorded, with an `error` if the process ended early. Further steps are profiled."""
        job = replace(job, config=replace(job.config, output_dir=str(self._folder / "out")))
        (self._folder / "job").write_bytes(pickle.dumps((job, timed_steps)))
        try:
            self._process.communicate(b"go\n", timeout)
            error = f"exit status {self._process.returncode}" if self._process.returncode else ""
        except subprocess.TimeoutExpired:
            error = f"no end after {timeout:.0f} s"
        self.close()
        return json.loads(self.read("laps") or "{}") | {"error": error}

    def read(self, name: str) -> str:
        path = self._folder / name
        return path.read_text(errors="replace") if path.exists() else ""

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


class Laps:
    """A clock that runs from the end of one step to the end of the next, and ends the process after the last."""

    def __init__(self, folder: Path, timed_steps: int, all_steps: int) -> None:
        self._folder, self._timed_steps, self._all_steps = folder, timed_steps, all_steps
        self._record: dict[str, Any] = {"seconds": [], "losses": [], "peak": 0}
        self._step, self._last = 0, time.perf_counter()
        self._profiler: Any = None

    def _lap(self) -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        before, self._last = self._last, time.perf_counter()
        return self._last - before

    def begin(self) -> None:
        if "start_up" not in self._record:
            self._record["start_up"] = self._lap()

    def end(self) -> None:
        self._step += 1
        self._seconds = self._lap()

    def report(self, loss: float, notes: list[str]) -> None:
        extra_steps, record = self._step - self._timed_steps, self._record
        if extra_steps <= 0:
            record["seconds"].append(self._seconds)
            record["losses"].append(loss)
            record.update(notes=notes, peak=max(record["peak"], peak_memory()))
            draft = self._folder / "draft"  # A timeout must not leave half a file.
            draft.write_text(json.dumps(record))
            draft.replace(self._folder / "laps")
        if self._timed_steps < self._all_steps and extra_steps >= 0:
            self._profile(extra_steps)
        if self._step == self._all_steps:
            os._exit(0)  # Nothing is exported.

    def _profile(self, extra_steps: int) -> None:
        """The first extra step runs under torch's profiler, and the second under cProfile."""
        with (self._folder / "profile").open("a") as file:
            if extra_steps == 0:
                self._profiler = torch.profiler.profile()
                self._profiler.start()
            elif extra_steps == 1:
                self._profiler.stop()
                print(f"A step of {self._seconds * 1e3:.0f} ms under torch's profiler", file=file)
                print(*_kernel_lines(self._profiler), sep="\n", file=file)
                self._profiler = cProfile.Profile()
                self._profiler.enable()
            else:
                self._profiler.disable()
                for order in ("tottime", "cumtime"):
                    pstats.Stats(self._profiler, stream=file).strip_dirs().sort_stats(order).print_stats(_PROFILE_LINES)
        self._lap()


def _kernel_lines(profiler: Any) -> list[str]:
    """The device's total time, and its longest kernels. The raw events are read, as torch's summary takes long."""
    device = torch.autograd.DeviceType.CUDA if torch.cuda.is_available() else torch.autograd.DeviceType.CPU
    times: dict[str, list[float]] = {}
    for event in profiler.profiler.kineto_results.events():
        if event.device_type() == device and not event.is_user_annotation():
            times.setdefault(event.name(), []).append(event.duration_ns() / 1e6)
    total = sum(map(sum, times.values()))
    longest = sorted(times.items(), key=lambda item: -sum(item[1]))[:_PROFILE_LINES]
    lines = [f"{sum(own):9.1f} ms {sum(own) / total:6.1%} {len(own):6} x {name[:200]}" for name, own in longest]
    return [f"{total:9.1f} ms in {sum(map(len, times.values()))} kernels", *lines]


def main() -> None:
    trainer, folder = sys.argv[1], Path(sys.argv[2])
    import_libraries(trainer)
    if sys.stdin.readline():  # Empty if the benchmark has ended.
        job, timed_steps = pickle.loads((folder / "job").read_bytes())
        train(job, Laps(folder, timed_steps, job.config.max_steps))
        sys.exit("It ended before its last step.")


if __name__ == "__main__":
    main()
