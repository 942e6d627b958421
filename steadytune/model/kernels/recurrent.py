"""Keeps a model's recurrent and convolutional layers to the bounds of each example in a pack."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from ..families.recurrent import FUNCTIONS, WHOLE_LAYER_FUNCTIONS, Library
from ..families.wrappers import language_model
from .attention import Packed
from .replacing import Forwards, functions_of, replaced, undecorated

_KERNEL_DECORATOR = "use_kernel_func_from_hub_with_fallback"


def recurrent_layers(model: nn.Module) -> list[nn.Module]:
    """Each such layer begins with a short convolution."""
    return [module for module in language_model(model).modules() if _has_convolution(module)]


def _has_convolution(module: nn.Module) -> bool:
    """Where a convolution trains in full beside an adapter, peft wraps it, with a ModuleDict that holds its copy."""
    if hasattr(module, "original_module") or isinstance(module, nn.ModuleDict):
        return False
    return any(isinstance(getattr(child, "original_module", child), nn.Conv1d) for child in module.children())


def _known_functions(layer: nn.Module) -> dict[str, Any]:
    own = functions_of(layer)
    return {name: own[name] for name in FUNCTIONS if name in own}


def libraries_of(layer: nn.Module) -> list[Library]:
    """Those that have GPU kernels for it."""
    return list(dict.fromkeys(FUNCTIONS[name].library for name in _known_functions(layer)))


def is_installed(library: Library) -> bool:
    return find_spec(library.module) is not None


def forwards(model: nn.Module) -> Forwards:
    """Return the recurrent layers' forwards."""
    return {layer: partial(forward, layer) for layer in recurrent_layers(model)}


def forward(layer: nn.Module, *positional: Any, **named: Any) -> Any:
    """Run a recurrent layer, with a library's kernel only if the call brings a pack that names it as checked.

    Any other call, as in generation, runs transformers' own arithmetic.
    """
    functions = _own_arithmetic(layer)
    packed: Packed | None = named.get("packed")
    if packed is not None:
        for name, function in _known_functions(layer).items():
            for_packs, library = FUNCTIONS[name]
            functions[name] = partial(for_packs, function if library.name in packed.fused else _plain(function), packed)
    with replaced(layer, functions):
        return type(layer).forward(layer, *positional, **named)


@contextmanager
def without_libraries(model: nn.Module) -> Iterator[None]:
    """Run a model that has its own forwards on transformers' own arithmetic, whichever libraries are installed."""
    with ExitStack() as stack:
        for layer in {type(layer): layer for layer in recurrent_layers(model)}.values():
            stack.enter_context(replaced(layer, _own_arithmetic(layer)))
        yield


def _own_arithmetic(layer: nn.Module) -> dict[str, Callable[..., Any]]:
    """Return a replacement for each function beside the layer that could call a library, those for decoding too."""
    own = functions_of(layer)
    names = [*_names_with_kernels(type(layer).__module__), *_known_functions(layer)]
    declined = {name: _declined for name in WHOLE_LAYER_FUNCTIONS if name in own}
    return {name: undecorated(own[name]) for name in names} | declined


@cache
def _names_with_kernels(module: str) -> list[str]:
    """Name the functions of a modeling file that transformers bound to a library's kernel as it imported the file.

    It binds any library that it can import, and has no switch for that.
    """
    return [name for name, value in vars(sys.modules[module]).items() if _prefers_kernel(value)]


def _prefers_kernel(value: Any) -> bool:
    if isinstance(value, nn.Module):  # The `kernels` package, where it is installed, hides a function in a module.
        value = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    while inspect.isfunction(value):
        if value.__code__.co_qualname.startswith(f"{_KERNEL_DECORATOR}.<locals>"):
            return True
        value = getattr(value, "__wrapped__", None)
    return False


def _declined(*_: Any, **__: Any) -> None:
    """Stand in for a whole-layer kernel. On None, transformers runs the unfused layer."""


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return transformers' own arithmetic for a function, with autocast off, which would undo its upcasts."""
    function = undecorated(function)

    def run(first: torch.Tensor, *positional: Any, **named: Any) -> Any:
        with torch.autocast(first.device.type, enabled=False):
            return function(first, *positional, **named)

    return run
