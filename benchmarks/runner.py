"""Starts contenders side by side, and has them take turns at each step."""

import multiprocessing
from contextlib import ExitStack, closing
from typing import Any

import torch

from .common import rank_environments
from .contenders import Job, work

CONTEXT = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
CONTEXT.set_forkserver_preload(["steadytune.training.run", "trl.trainer.sft_trainer", "deepspeed.compile.backend"])


class Runner:
    """A contender's processes, which wait between steps."""

    def __init__(self, job: Job) -> None:
        self.job, self.seconds, self.losses, self.peak = job, [], [], 0
        self._pipes, self._processes = [], []
        for environment in rank_environments(job.ranks, launched=bool(job.config.deepspeed)):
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
        seconds, losses, peaks = zip(*self.receive(), strict=True)
        self.seconds.append(max(seconds))
        self.losses.append(losses[0])
        self.peak = max(peaks)
        self.receive() if len(self.seconds) < self.job.config.max_steps else self.close()

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()


def take_turns(jobs: list[Job]) -> list[Runner]:
    """The contenders that finish. A setting may fail, as when it needs more memory than there is."""
    for job in jobs:
        job.check()
    with ExitStack() as stack:
        runners = [stack.enter_context(closing(Runner(job))) for job in jobs]
        for step in range(-1, jobs[0].config.max_steps):
            first = step % max(len(runners), 1)
            for runner in runners[first:] + runners[:first]:
                try:
                    if step < runner.job.config.max_steps:
                        runner.receive() if step < 0 else runner.step()
                except (EOFError, ConnectionError):
                    print(f"  {runner.job} failed", flush=True)
                    runner.close()
                    runners.remove(runner)
    return runners
