"""Runs a model's recurrent and convolutional layers on packs, so that no state passes between examples."""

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
from .replacing import Forwards, globals_replaced, module_globals, undecorated

_KERNEL_DECORATOR = "use_kernel_func_from_hub_with_fallback"


def recurrent_layers(model: nn.Module) -> list[nn.Module]:
    """Return the language model's recurrent and convolutional layers, which all have a Conv1d child."""
    return [module for module in language_model(model).modules() if _has_convolution(module)]


def _has_convolution(module: nn.Module) -> bool:
    """Return whether the module has a Conv1d child, not counting peft's wrappers around one that trains in full."""
    if hasattr(module, "original_module") or isinstance(module, nn.ModuleDict):
        return False
    return any(isinstance(getattr(child, "original_module", child), nn.Conv1d) for child in module.children())


def libraries_of(layer: nn.Module) -> list[Library]:
    """Return the libraries that have GPU kernels for the layer, installed or not."""
    return list(dict.fromkeys(library for name, (_, library) in FUNCTIONS.items() if name in module_globals(layer)))


def is_installed(library: Library) -> bool:
    return find_spec(library.module) is not None


def forwards(model: nn.Module) -> Forwards:
    """Return a forward that handles packs for each recurrent layer."""
    return {layer: partial(forward, layer) for layer in recurrent_layers(model)}


def forward(layer: nn.Module, *positional: Any, **named: Any) -> Any:
    """Run a recurrent layer, keeping the examples of any pack apart.

    A library's kernel runs only on a pack, and only if it passed its check. All else runs transformers' torch code.
    """
    functions = _torch_functions(layer)
    packed: Packed | None = named.get("packed")
    if packed is not None:
        own = module_globals(layer)
        no_autocast = torch.autocast(packed.pack.input_ids.device.type, enabled=False)  # Autocast would undo upcasts.
        for name in FUNCTIONS.keys() & own.keys():
            for_packs, library = FUNCTIONS[name]
            function = own[name] if library.name in packed.fused else no_autocast(functions[name])
            functions[name] = partial(for_packs, function, packed)
    with globals_replaced(layer, functions):
        return type(layer).forward(layer, *positional, **named)


@contextmanager
def without_libraries(model: nn.Module) -> Iterator[None]:
    """Make the model's recurrent layers run transformers' torch code in this context, and no library's kernel."""
    with ExitStack() as stack:
        for layer in {type(layer): layer for layer in recurrent_layers(model)}.values():
            stack.enter_context(globals_replaced(layer, _torch_functions(layer)))
        yield


def _torch_functions(layer: nn.Module) -> dict[str, Callable[..., Any]]:
    """Return, by name, a plain torch replacement for each function in the layer's file that could call a library."""
    own = module_globals(layer)
    names = [*_functions_bound_to_kernels(type(layer).__module__), *(FUNCTIONS.keys() & own.keys())]
    declined = {name: _decline for name in WHOLE_LAYER_FUNCTIONS if name in own}
    return {name: undecorated(own[name]) for name in names} | declined


@cache
def _functions_bound_to_kernels(module: str) -> list[str]:
    """Return the names of the functions in a modeling file that transformers routes to a library's kernel.

    It binds any library that it can import, and has no switch for that.
    """
    return [name for name, value in vars(sys.modules[module]).items() if _is_bound_to_kernel(value)]


def _is_bound_to_kernel(value: Any) -> bool:
    """Return whether `value` is a function under transformers' decorator that prefers a library's kernel."""
    if isinstance(value, nn.Module):  # The `kernels` package, where it is installed, hides a function in a module.
        value = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    while inspect.isfunction(value):
        if value.__code__.co_qualname.startswith(f"{_KERNEL_DECORATOR}.<locals>"):
            return True
        value = getattr(value, "__wrapped__", None)
    return False


def _decline(*_: Any, **__: Any) -> None:
    """Stand in for a whole-layer kernel. On None, transformers runs the unfused layer."""
