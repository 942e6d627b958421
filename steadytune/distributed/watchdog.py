"""Ends a rank whose peer has failed.

gloo notices a dead peer at once. NCCL does not: the survivors would sit in a collective until its timeout, deaf to
SIGTERM, with their GPUs paid for.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

PEER_FAILED = "Another rank has failed or stopped answering. Saved checkpoints are intact."
_BEAT, _GRACE = 1.0, 10.0  # Seconds. The grace lets a rank that is not stuck end by itself.
_RUNNING, _DONE, _FAILED = range(3)


@contextmanager
def watch_peers(group: Any) -> Iterator[None]:
    """`group` is a gloo group that nothing else uses."""
    leaving, state = threading.Event(), _RUNNING

    def watch() -> None:
        worst = torch.tensor(_RUNNING)
        try:
            while worst == _RUNNING:
                leaving.wait(_BEAT)
                dist.all_reduce(worst.fill_(state), dist.ReduceOp.MAX, group=group)
        except RuntimeError:
            worst.fill_(_FAILED)
        if worst == _FAILED and not leaving.wait(_GRACE):
            print(f"Error on rank {dist.get_rank()}: {PEER_FAILED}", file=sys.stderr, flush=True)
            os._exit(1)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
        state = _DONE
    finally:
        state = state or _FAILED
        leaving.set()
        thread.join(_GRACE)
