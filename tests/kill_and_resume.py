"""Kill a run at seeded random moments, restart it on a random layout each time, and compare it with an unbroken run.

python -m tests.kill_and_resume --kills 200
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import steadytune
from steadytune.checkpoint import store
from steadytune.cli import train_command
from tests.support.ranks import CONTEXT, rank_environments
from tests.support.runs import ENGINES, arguments, column, saved_history, small_run, write_chats, write_model


def _rank(environment, argv, log):
    os.environ.update(environment)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(train_command(argv))


def _start(config, draw, log):
    ranks, engine = draw.choice([1, 2, 3]), draw.choice(list(ENGINES))
    # The first start sets the global batch, so every layout asks for the same one.
    argv = arguments(replace(config, gradient_accumulation_steps=6 // ranks, **ENGINES[engine]))
    processes = [CONTEXT.Process(target=_rank, args=(each, argv, log)) for each in rank_environments(ranks)]
    for process in processes:
        process.start()
    return processes


def _wait(processes, condition):
    deadline = time.monotonic() + 300
    while not condition() and all(process.exitcode is None for process in processes) and time.monotonic() < deadline:
        time.sleep(0.001)


def kill_and_resume(folder, kills, seed):
    draw, out, log = random.Random(seed), folder / "out", folder / "log.txt"
    # So small a rate keeps rounding differences between layouts from growing over hundreds of steps.
    config = small_run(
        write_model(folder / "model"),
        write_chats(folder / "chats.jsonl", 17),
        out,
        learning_rate=2e-4,
        max_steps=5 * kills,
        save_strategy="steps",
        save_steps=1,
        save_total_limit=2,
        background_save=True,
    )
    report = {"kills": 0, "kills in a save": 0, "failed restarts": 0}

    def newest():
        return max((int(path.name.partition("-")[2]) for path in store.checkpoints(out)), default=0)

    def saving():
        return any(out.glob(".steadytune-checkpoint-*"))

    for _ in range(kills):
        before, processes, moment = newest(), _start(config, draw, log), draw.choice(["start", "step", "save", "save"])
        if moment != "start":
            _wait(processes, lambda before=before: newest() > before)
        if moment == "save":
            _wait(processes, saving)
        time.sleep(draw.random() * {"start": 1.0, "step": 0.15, "save": 0.01}[moment])
        codes = [process.exitcode for process in processes]
        report["failed restarts"] += any(codes) or (moment != "start" and newest() == before)
        report["kills"] += None in codes
        for process in draw.sample(processes, len(processes)):
            if process.exitcode is None:
                os.kill(process.pid, signal.SIGKILL)
        for process in processes:
            process.join()
        report["kills in a save"] += moment != "start" and saving()
    processes = _start(config, draw, log)
    for process in processes:
        process.join(1800)
    report["failed restarts"] += [process.exitcode for process in processes] != [0] * len(processes)
    report["damaged checkpoints"] = len(list(out.glob("*.damaged*")))

    broken = saved_history(out)
    unbroken = steadytune.train(replace(config, output_dir=folder / "unbroken", save_strategy="no", logging_steps=1))
    report["equal steps and rates"] = all(
        column(broken, key) == column(unbroken, key) for key in ("step", "learning_rate")
    )
    report["largest loss difference"] = max(abs(a - b) for a, b in zip(column(broken), column(unbroken), strict=False))
    return report


def passed(report):
    sound = not report["failed restarts"] and not report["damaged checkpoints"] and report["equal steps and rates"]
    return sound and report["kills in a save"] > 0 and report["largest loss difference"] < 1e-4


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        outcome = kill_and_resume(Path(temporary), given.kills, given.seed)
    print(*(f"{name}: {value}" for name, value in outcome.items()), sep="\n")
    sys.exit(not passed(outcome))
