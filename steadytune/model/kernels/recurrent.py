"""Keeps a model's recurrent and convolutional layers to the bounds of each example in a pack."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from ..families.recurrent import FUNCTIONS, SEQUENCE_INDEX, WHOLE_LAYER_FUNCTIONS, Library
from ..families.wrappers import language_model
from .attention import Packed
from .replacing import Forwards, functions_of, replaced, undecorated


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
    """The recurrent layers' forwards. A call that brings no pack, as in generation, runs on transformers' functions."""
    return {layer: partial(forward, layer) for layer in recurrent_layers(model)}


def forward(layer: nn.Module, *positional: Any, **named: Any) -> Any:
    functions: dict[str, Any] = {name: _declined for name in WHOLE_LAYER_FUNCTIONS if name in functions_of(layer)}
    packed: Packed | None = named.get("packed")
    if isinstance(named.get(SEQUENCE_INDEX), Packed):
        packed = named.pop(SEQUENCE_INDEX)
    if packed is not None:
        for name, function in _known_functions(layer).items():
            for_packs, library = FUNCTIONS[name]
            functions[name] = partial(for_packs, function if library.name in packed.fused else _plain(function), packed)
    with replaced(layer, functions):
        return type(layer).forward(layer, *positional, **named)


def _declined(*_: Any, **__: Any) -> None:
    """Given None, the layer takes its steps one by one."""


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    """transformers' own arithmetic, whichever libraries are installed."""
    function = undecorated(function)

    def run(first: torch.Tensor, *positional: Any, **named: Any) -> Any:
        with torch.autocast(first.device.type, enabled=False):  # It widens its inputs, which autocast would undo.
            return function(first, *positional, **named)

    return run


@contextmanager
def without_libraries(model: nn.Module) -> Iterator[None]:
    """For the model's own forward in a check, as the kernels round more than the differences that it looks for."""
    with ExitStack() as stack:
        for layer in {type(layer): layer for layer in recurrent_layers(model)}.values():
            plain = {name: _plain(function) for name, function in _known_functions(layer).items()}
            stack.enter_context(replaced(layer, plain))
        yield
