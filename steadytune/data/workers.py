"""An ordered map over worker processes, which start only if there is enough work to pay for them."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from typing import Any, TypeVar

from ..errors import RunError

Item = TypeVar("Item")
Result = TypeVar("Result")

_WORTH_FORKING = 4
_function: Callable[[Any], Any]


def map_in_order(function: Callable[[Item], Result], items: Iterable[Item], most: int | None) -> Iterator[Result]:
    """Reads only a little ahead of the results, so that memory does not grow with the data."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = min(most or cores, cores)
    items = iter(items)
    first = list(islice(items, max(workers, _WORTH_FORKING)))
    can_fork = "fork" in multiprocessing.get_all_start_methods() and not multiprocessing.current_process().daemon
    if workers == 1 or len(first) < _WORTH_FORKING or not can_fork:
        yield from map(function, chain(first, items))
        return
    # Forked workers inherit the tokenizer. Spawned ones would import torch and run the user's script again.
    # They touch no device and no process group.
    workers = min(workers, len(first))
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (function,))
    pending: deque[Future[Result]] = deque()
    try:
        for item in chain(first, items):
            pending.append(pool.submit(_call, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise RunError(
            "A tokenizing process was killed. If memory ran out, lower --preprocessing_num_workers."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A pool's workers outlive a killed parent, and would hold the cache's lock for ever."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _call(item: Any) -> Any:
    return _function(item)
