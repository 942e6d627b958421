"""What a process sets up before it trains or evaluates: its place among the ranks, its console, its messages."""

import errno
import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from ..config import Config
from ..distributed.watchdog import PEER_FAILED, is_lost_peer
from ..distributed.world import World, join_world
from ..engines.layout import Layout
from ..errors import RunError, UserError, one_line
from ..memory.gauge import is_out_of_memory
from ..report.console import console, quiet_libraries

# These allocate outside torch's allocator, and raise a plain RuntimeError.
_GPU_LIBRARY = re.compile(r"CUDA|CUBLAS|CUDNN|Triton")


@contextmanager
def joined_process(config: Config, builds_engine: bool) -> Iterator[World]:
    """Join the process group and set up the console and plain error messages, for the length of the block."""
    sharded = bool(config.deepspeed or config.fsdp) and builds_engine
    with (
        _old_objects_frozen(),
        quiet_libraries(),
        _plain_errors(),
        join_world(config.use_cpu, config.ddp_timeout, needs_group=sharded) as world,
        console(is_rank_zero=world.is_rank_zero),
    ):
        yield world


def check_backend(layout: Layout, world: World) -> None:
    """Raise for ZeRO-3 on GPUs over gloo, which is known to compute wrong gradients."""
    if not (layout.engine == "zero" and layout.stage == 3 and world.device.type == "cuda" and dist.is_initialized()):
        return
    if "cuda:gloo" in dist.get_backend_config().split(","):
        raise UserError(
            "ZeRO-3 computes wrong gradients on GPUs when the process group uses gloo. Make the group with the nccl "
            "backend, or leave it to steadytune."
        )


@contextmanager
def _old_objects_frozen() -> Iterator[None]:
    """Keep the garbage collector away from the objects that exist already, unless the caller has frozen its own.

    The libraries bring about a million, and every full collection would stop the run to walk them again.
    """
    if gc.get_freeze_count():
        yield
        return
    gc.collect()  # The model of an earlier run in this process may be garbage, and would stay in memory.
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Turn errors of memory and of communication between ranks into a `RunError` with a plain message."""
    try:
        yield
    except dist.DistBackendError as error:
        raise RunError(f"The ranks cannot communicate. Saved checkpoints are intact. ({one_line(error)})") from None
    except (MemoryError, OSError, RuntimeError) as error:
        if is_out_of_memory(error) or getattr(error, "errno", None) == errno.ENOMEM:
            on_gpu = isinstance(error, torch.OutOfMemoryError) or _GPU_LIBRARY.search(str(error))
            raise RunError(
                f"Out of {'GPU' if on_gpu else 'host'} memory. Saved checkpoints are intact. --dry_run suggests flags "
                f"that fit, and a resume may use them. ({one_line(error)[:200]})"
            ) from None
        if is_lost_peer(error):
            raise RunError(PEER_FAILED) from None
        raise
