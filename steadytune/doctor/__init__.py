"""`steadytune doctor`'s checks of a machine, in the order in which each needs the one before."""

import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from ..distributed.world import World, join_world
from ..errors import RunError, UserError, one_line
from ..report.console import quiet_libraries
from . import engines, kernels, machine
from .findings import Finding, Report


def examine(parts: Collection[str], output_dir: Path, json_path: Path, use_cpu: bool, timeout: int) -> None:
    """Run the doctor's checks of `parts` and write the report. Every rank calls this, and raises if a check fails."""
    launched = World(rank=int(os.environ.get("RANK", 0)))  # Until the ranks have met, each stands alone.
    report = Report(json_path, launched, machine.about(), timeout, output_dir)
    # Some containers turn TF32 on, whose rounding the checks in fp32 would take for a fault.
    torch.backends.cuda.matmul.allow_tf32 = False
    with quiet_libraries(), _joined(report, use_cpu, timeout) as world:
        report.world = world
        ranks = world.all_gather(machine.describe_rank(world.device))
        report.hosts += [rank["host"] for rank in ranks]
        report.content["ranks"] = ranks
        report.check("Device", partial(machine.check_device, ranks))
        report.check("Libraries", partial(machine.check_libraries, ranks))
        if "links" in parts and not report.check("Links", partial(machine.check_links, world), machine.LINKS_FIX):
            report.finish()  # Each of the other checks would wait for its timeout.
        if "kernels" in parts:
            kernels.check_kernels(report)
        if "folder" in parts or "engines" in parts:
            with machine.scratch(output_dir, world) as scratch:
                check_folder = partial(machine.check_folder, scratch, world)
                usable = report.check("Output folder", check_folder, machine.FOLDER_FIX)
                if "engines" in parts and usable:
                    engines.check_engines(report, scratch)
                elif "engines" in parts:
                    report.add("Engines", Finding("skipped", "they need the output folder"))
        if "speed" in parts:
            report.check("Speed at 7B's shape", partial(kernels.check_speed, world), kernels.SPEED_FIX)
        report.finish()


@contextmanager
def _joined(report: Report, use_cpu: bool, timeout: int) -> Iterator[World]:
    """Join one process group for all the checks. If that fails, report it as the only finding, and raise."""
    with ExitStack() as stack:
        try:
            world = stack.enter_context(join_world(use_cpu, timeout, needs_group=True))
        except UserError as error:  # Its message names the fix.
            report.add("Device and launcher", Finding("failed", str(error)))
            raise
        except (RuntimeError, ValueError) as error:
            fix = (
                "Check that every node can reach MASTER_ADDR at MASTER_PORT, and that all ranks were started. "
                "If a node's host name stands for a loopback address, name its network in GLOO_SOCKET_IFNAME."
            )
            report.add("Rendezvous", Finding("failed", one_line(error), fix))
            raise RunError(f"The ranks could not meet. {fix}") from None
        # A run's ranks wait days for each other's decisions. Here one that hangs must end in a message.
        control = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
        yield replace(world, control=control)
