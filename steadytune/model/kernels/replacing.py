"""transformers' layers call functions that stand beside their class, and offer no way to hand them others."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

Forwards = dict[nn.Module, Callable[..., Any]]  # For each module, what is to run in place of its own `forward`.


def functions_of(layer: nn.Module) -> dict[str, Any]:
    """The globals of the file that defines the layer."""
    return vars(sys.modules[type(layer).__module__])


def refers_to(layer: nn.Module, name: str) -> bool:
    """Whether the layer's forward uses that global."""
    return name in inspect.unwrap(type(layer).forward).__code__.co_names


def undecorated(function: Any) -> Callable[..., Any]:
    """The function as transformers wrote it, without the decorators that put a library's kernel in its place."""
    if isinstance(function, nn.Module):  # The `kernels` package, where it is installed, hides it in a module.
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)


@contextmanager
def replaced(layer: nn.Module, functions: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Enter this in the layer's own forward, so that it holds in a recomputed block too, and for no other model."""
    namespace = functions_of(layer)
    own = {name: namespace[name] for name in functions}
    namespace.update(functions)
    try:
        yield
    finally:
        namespace.update(own)


@contextmanager
def forwards_replaced(forwards: Forwards) -> Iterator[None]:
    """Run modules on other forwards for the length of one call or check."""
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
