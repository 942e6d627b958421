"""The start-up check of the libraries that have GPU kernels for recurrent layers."""

import logging
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import nn

from ...distributed.world import World
from ..kernels import fused, recurrent
from ..kernels.attention import Packed, per_segment
from .agreement import pack_with_shared_prefix, problem_on_any_rank
from .trial import Trial, trials_in, with_random_weights

logger = logging.getLogger(__name__)


def installed_libraries(model: Any, device: torch.device) -> list[str]:
    """The installed libraries that have kernels for the model's recurrent layers on this device."""
    layers = recurrent.recurrent_layers(model) if fused.uses_triton(device) else []
    libraries = list(dict.fromkeys(library for layer in layers for library in recurrent.libraries_of(layer)))
    if missing := [library.name for library in libraries if not recurrent.is_installed(library)]:
        advice = "The recurrent layers lack GPU kernels, and are slower for it: pip install --no-build-isolation %s"
        logger.info(advice, " ".join(missing))
    return [library.name for library in libraries if library.name not in missing]


def sound_libraries(model: Any, names: Sequence[str], world: World, dtype: torch.dtype) -> frozenset[str]:
    """Those of the named libraries that pass on every rank."""
    sound = set()
    for name in names:
        if problem := problem_on_any_rank(partial(check_library, name, model, world.device, dtype), world):
            logger.warning("Not using the fused %s kernel: %s.", name, problem)
        else:
            sound.add(name)
    return frozenset(sound)


def check_library(name: str, model: Any, device: torch.device, dtype: torch.dtype) -> None:
    for layer in {type(layer): layer for layer in recurrent.recurrent_layers(model)}.values():
        for library in recurrent.libraries_of(layer):
            if library.name == name:
                import_module(library.module)  # If this fails, transformers says nothing and runs its own arithmetic.
                for trial in trials_in(device, dtype):
                    _check_recurrent(layer, name, model.config.get_text_config().hidden_size, trial)


def _check_recurrent(original: nn.Module, library: str, width: int, trial: Trial) -> None:
    """A library's kernel against transformers' own arithmetic, on a pack whose examples fork."""
    layer = with_random_weights(original, trial.generator, trial.stored)
    pack = pack_with_shared_prefix().to(trial.device)
    hidden = trial.noise(1, len(pack.input_ids), width)
    ours, plain = (
        partial(recurrent.forward, layer, hidden, packed=Packed(pack, per_segment, frozenset(kernels)))
        for kernels in ([library], [])
    )
    trial.compare(type(layer).__name__, ours, plain, [hidden, *layer.parameters()])
