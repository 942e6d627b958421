"""torch.compile for the small functions that a GPU should run as one kernel."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

_MAX_RECOMPILES = 64  # Of one function. A model's widths reach torch's own limit of 8, and it then runs eagerly.


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` compiled with a dynamic first dimension. Widths stay static, or loads are not vectorized."""
    kernel = torch.compile(function, dynamic=False)
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MAX_RECOMPILES)

    def run(*arguments: Any) -> Any:
        tensors = [each for each in tree_leaves(arguments) if torch.is_tensor(each)]
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        # torch compiles anew for each state of autocast, which differs between the check and the two passes.
        with torch.autocast(tensors[0].device.type, torch.bfloat16, enabled=False, cache_enabled=False):
            return kernel(*arguments)

    return run


def compiled_on_gpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function so that it is `compiled` when its first argument is on a GPU."""
    kernel = cache(lambda: compiled(function))  # Importing the compiler takes seconds.

    @wraps(function)
    def run(first: torch.Tensor, *others: Any) -> Any:
        return (kernel() if first.is_cuda else function)(first, *others)

    return run
