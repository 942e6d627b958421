"""The start-up check of the libraries that have GPU kernels for recurrent layers."""

import copy
import logging
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from ...distributed.world import World
from ..families.recurrent import DELTA_RULE
from ..kernels import fused, recurrent
from ..kernels.attention import Packed, per_segment
from .agreement import Disagreement, Trial, pack_with_shared_prefix, passing_kernels, trials_in, with_random_weights

logger = logging.getLogger(__name__)


def installed_libraries(model: Any, device: torch.device) -> list[str]:
    """The installed libraries that have kernels for the model's recurrent layers on this device."""
    layers = recurrent.recurrent_layers(model) if fused.uses_triton(device) else []
    libraries = list(dict.fromkeys(library for layer in layers for library in recurrent.libraries_of(layer)))
    if missing := [library.name for library in libraries if not recurrent.is_installed(library)]:
        advice = "The recurrent layers lack some GPU kernels, and are slower: pip install --no-build-isolation %s"
        logger.info(advice, " ".join(missing))
    return [library.name for library in libraries if library.name not in missing]


def sound_libraries(model: Any, names: Sequence[str], world: World, dtype: torch.dtype) -> frozenset[str]:
    """Those of the named libraries that pass on every rank."""
    return passing_kernels(names, partial(check_library, model=model, device=world.device, dtype=dtype), world)


def check_library(name: str, model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Hold a library to transformers' own arithmetic, in each kind of layer that it serves.

    The layers have the model's shapes and call the library as training does, so the run reuses what this compiles.
    """
    kinds = {type(layer): layer for layer in recurrent.recurrent_layers(model)}.values()
    (library,) = {library for layer in kinds for library in recurrent.libraries_of(layer) if library.name == name}
    import_module(library.module)  # If this fails, transformers says nothing and runs its own arithmetic.
    if library == DELTA_RULE and _delta_rule_refuses_triton():
        raise Disagreement(
            "this version of it refuses Triton below 3.7.1 on Hopper GPUs. "
            "For several times the speed, run `pip install -U flash-linear-attention`, or install Triton 3.7.1 or later"
        )
    if library.compiles:
        logger.info("Checking %s. The first start compiles its kernels, which takes minutes.", name)
    for layer in kinds:
        if library in recurrent.libraries_of(layer):
            for trial in trials_in(device, dtype):
                _check_recurrent(layer, name, model.config.get_text_config().hidden_size, trial)


def _delta_rule_refuses_triton() -> bool:
    """Tell whether flash-linear-attention would raise in its backward pass, after minutes of compiling.

    This mirrors the condition in its `chunk_bwd_dqkwg`, which the gated delta rule calls up to version 0.6.0, and
    which tilelang replaces where that is installed. transformers has imported these modules, if it uses them.
    """
    if not hasattr(sys.modules.get("fla.ops.gated_delta_rule.chunk"), "chunk_bwd_dqkwg") or find_spec("tilelang"):
        return False
    flags = sys.modules["fla.ops.common.chunk_o"]
    return flags.IS_NVIDIA_HOPPER and flags.TRITON_ABOVE_3_4_0 and not flags.TRITON_ABOVE_3_7_1


def _check_recurrent(original: nn.Module, library: str, width: int, trial: Trial) -> None:
    """A library's kernel against transformers' own arithmetic, on a pack whose examples fork."""
    layer = with_random_weights(_with_plain_children(original), trial.generator, trial.stored)
    pack = pack_with_shared_prefix().to(trial.device)
    hidden = trial.noise(1, len(pack.input_ids), width)
    ours, plain = (
        partial(recurrent.forward, layer, hidden, packed=Packed(pack, per_segment, frozenset(kernels)))
        for kernels in ([library], [])
    )
    trial.compare(type(layer).__name__, ours, plain, [hidden, *layer.parameters()])


def _with_plain_children(layer: nn.Module) -> nn.Module:
    """Return a shallow copy of a layer without peft's wrappers, whose projections are `nn.Linear`s without weights."""
    plain = copy.copy(layer)
    plain._modules = {name: _plain_child(child) for name, child in layer.named_children()}
    return plain


def _plain_child(child: Any) -> nn.Module:
    child = getattr(child, "original_module", child)
    child = getattr(child, "base_layer", child)
    if hasattr(child, "in_features"):
        return nn.Linear(child.in_features, child.out_features, child.bias is not None, device="meta")
    return child
