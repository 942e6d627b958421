"""Swaps a module's `forward`, or the global functions that it calls, for which transformers has no hook."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

Forwards = dict[nn.Module, Callable[..., Any]]  # For each module, what is to run in place of its own `forward`.


def module_globals(layer: nn.Module) -> dict[str, Any]:
    """Return the globals of the file that defines the layer's class."""
    return vars(sys.modules[type(layer).__module__])


def forward_uses_global(layer: nn.Module, name: str) -> bool:
    return name in inspect.unwrap(type(layer).forward).__code__.co_names


def undecorated(function: Any) -> Callable[..., Any]:
    """Return the function as transformers wrote it, without the decorators that swap in a library's kernel."""
    if isinstance(function, nn.Module):  # The `kernels` package, where it is installed, hides it in a module.
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)


@contextmanager
def globals_replaced(layer: nn.Module, functions: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Replace functions in the globals of the layer's file, until the context ends.

    Enter this in the layer's own forward, so that it holds in a recomputed block too, and for no other model.
    """
    namespace = module_globals(layer)
    own = {name: namespace[name] for name in functions}
    namespace.update(functions)
    try:
        yield
    finally:
        namespace.update(own)


@contextmanager
def forwards_replaced(forwards: Forwards) -> Iterator[None]:
    """Give these modules these forwards, until the context ends."""
    before = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, own in before.items():
            del vars(module)["forward"]
            if own is not None:
                vars(module)["forward"] = own
