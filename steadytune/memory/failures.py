"""Backward passes that may fail on one rank."""

import gc
import re
from collections.abc import Callable
from typing import TypeVar

import torch

from ..distributed.world import World
from ..engines.interface import Engine
from ..errors import one_line

T = TypeVar("T")

# torch's CPU allocator, cuBLAS and CUDA itself each raise a plain RuntimeError.
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED|bad_alloc", re.IGNORECASE)
# So does gloo, when another rank has gone.
_LOST_PEER = re.compile(r"Connection (closed|reset) by (remote )?peer|gloo.*(Broken pipe|Timed out)")


class Dropped(Exception):
    """A rank's passes failed. Every rank has dropped its gradient and raises this, so the run can go on."""

    def __init__(self, cause: str, here: bool) -> None:
        super().__init__(cause)
        self.here = here  # Whether this rank is one of those that failed.


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))


def is_lost_peer(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and bool(_LOST_PEER.search(str(error)))


def attempt(passes: Callable[[], T], engine: Engine, world: World, expected: Callable[[Exception], bool]) -> T:
    """Run a step's backward passes. Under one device or DDP, an `expected` error on any rank becomes `Dropped`.

    Under a sharded engine the error stays as it is, on its own rank: the others are inside a collective.
    """
    if engine.recovery is None:
        return passes()
    failure = None
    try:
        result = passes()
    except Exception as error:
        if not expected(error):
            raise
        failure = one_line(error)[:200]  # The error itself must go, since its traceback holds the activations.
    engine.recovery.send_gradients()
    if not world.all_reduce_max(int(failure is not None)):
        return result
    engine.recovery.discard()
    gc.collect()
    torch.cuda.empty_cache()
    raise Dropped(next(filter(None, world.gather(failure))), here=failure is not None)
