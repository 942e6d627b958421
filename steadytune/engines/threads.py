"""Threads for an optimizer that is offloaded to the CPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def optimizer_threads(offloaded: bool) -> Iterator[None]:
    """Lend an offloaded update this rank's share of the node's cores.

    torchrun sets OMP_NUM_THREADS to 1 unless the user has set it, and AdamW would then crawl while the GPUs wait.
    """
    if not offloaded or "TORCHELASTIC_RUN_ID" not in os.environ or torch.get_num_threads() > 1:
        yield
        return
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    torch.set_num_threads(max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1))
    try:
        yield
    finally:
        torch.set_num_threads(1)
