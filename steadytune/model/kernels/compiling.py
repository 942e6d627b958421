"""Plain torch functions that a GPU runs as one kernel."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch


def compiled_on_gpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function so that torch.compile runs it, for any shape, when its first argument is on a GPU."""
    compiled = cache(lambda: torch.compile(function, dynamic=True))  # Importing the compiler takes seconds.

    @wraps(function)
    def run(first: torch.Tensor, *others: Any) -> Any:
        if not first.is_cuda:
            return function(first, *others)
        # torch compiles anew for each state of autocast, which differs between the check and the two passes.
        with torch.autocast("cuda", torch.bfloat16, enabled=False, cache_enabled=False):
            return compiled()(first, *others)

    return run
