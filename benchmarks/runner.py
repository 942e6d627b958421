"""Starts contenders side by side, and has them take turns at each step."""

import multiprocessing
import statistics
import tempfile
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import cycle
from typing import Any

import torch

from benchmarks.common import rank_environments
from benchmarks.contenders import Job, work

CONTEXT = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
_PRELOADED = ["steadytune.training.run", "trl.trainer.sft_trainer", "deepspeed.compile.backend"]


class Runner:
    """A contender's processes, which wait between steps."""

    def __init__(self, job: Job) -> None:
        # An output folder holds one run.
        job = replace(job, config=replace(job.config, output_dir=tempfile.mkdtemp(dir=job.config.output_dir)))
        self.job, self.seconds, self.losses, self.peak, self.choice = job, [], [], 0, ""
        self._pipes, self._processes = [], []
        for environment in rank_environments(job.ranks, launched=bool(job.config.deepspeed or job.config.fsdp)):
            ours, theirs = CONTEXT.Pipe()
            self._pipes.append(ours)
            self._processes.append(CONTEXT.Process(target=work, args=(job, environment, theirs)))
            self._processes[-1].start()
            theirs.close()  # So that a contender's death ends the wait for it.

    def receive(self) -> list[Any]:
        return [pipe.recv() for pipe in self._pipes]

    def step(self) -> None:
        for pipe in self._pipes:
            pipe.send("go")
        seconds, losses, peaks, choices = zip(*self.receive(), strict=True)
        self.seconds.append(max(seconds))
        self.losses.append(losses[0])
        self.peak, self.choice = max(peaks), choices[0]
        if len(self.seconds) < self.job.turns:
            self.receive()
        else:
            self.close()

    @property
    def within_limit(self) -> bool:
        return self.job.limit is None or self.peak <= self.job.limit * 1e9

    def time_relative_to(self, other: "Runner") -> float:
        """The median over the steps. A contender that took fewer has them repeated. DPO is timed as a whole."""
        if self.job.is_dpo:
            return sum(self.seconds) / sum(other.seconds)
        return statistics.median(own / theirs for own, theirs in zip(cycle(self.seconds), other.seconds))

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()


def take_turns(jobs: list[Job]) -> list[Runner]:
    """The contenders that finish. A setting may fail, as when it needs more memory than there is."""
    CONTEXT.set_forkserver_preload(_PRELOADED)  # Not on import, which would replace the list of the tests' ranks.
    for job in jobs:
        job.check()
    with ExitStack() as stack:
        runners = [stack.enter_context(closing(Runner(job))) for job in jobs]
        for step in range(-1, jobs[0].turns):
            first = step % max(len(runners), 1)
            for runner in runners[first:] + runners[:first]:
                try:
                    if step < 0:
                        runner.receive()  # It has started.
                    elif step < runner.job.turns:
                        runner.step()
                except (EOFError, ConnectionError):
                    print(f"  {runner.job} failed", flush=True)
                    runner.close()
                    runners.remove(runner)
    return runners


def check_losses(runners: list[Runner], precision: str) -> None:
    for runner in runners:
        difference = max(abs(a - b) for a, b in zip(runner.losses, runners[0].losses, strict=False))
        seconds = " ".join(f"{each:.3g}" for each in runner.seconds)
        print(f"  {runner.job}: losses within {difference:.0e}, steps of {seconds} s. {runner.choice}", flush=True)
        if not difference < (2e-3 if precision == "fp32" else 5e-2):
            raise SystemExit(f"The losses disagree: {runner.losses} and {runners[0].losses}")
