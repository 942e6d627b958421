"""Finds a model's rates of dropout, and of noise in its routers, and turns them off."""

from typing import Any

from torch import nn

from .families.wrappers import language_model


def _rates(model: Any) -> list[tuple[nn.Module, str]]:
    """Return the module and the attribute of each rate that is above zero."""
    return [
        (module, name)
        for module in language_model(model).modules()
        for name, value in vars(module).items()
        if isinstance(value, float) and value
        if isinstance(module, nn.Dropout) or "drop" in name or "jitter" in name
    ]


def has_dropout(model: Any) -> bool:
    return bool(_rates(model))


def disable_dropout(model: Any) -> None:
    """Set every rate to zero. The configuration keeps its values, and so does an export."""
    for module, name in _rates(model):
        setattr(module, name, 0.0)
