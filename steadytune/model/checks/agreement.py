"""How the start-up checks compare a fast path with the plain one.

Compares a kernel's outputs and gradients with the plain code's, on random tensors.
"""

import copy
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from ...data.batching.pack import Pack, make_pack
from ...data.examples import Example
from ...distributed.world import World
from ...errors import one_line
from ..families.recurrent import DECAY

logger = logging.getLogger(__name__)

_TF32_ROUNDING = 3e-3  # TF32, if it is on, magnifies the last bits in which two fp32 computations differ.
_GRADIENT_SAMPLE = 1 << 20  # Elements of each weight's gradient. The whole of a 7B MLP's would take gigabytes.


class Disagreement(Exception):
    """The reason why a fast path cannot be used."""


def agree(what: str, ours: torch.Tensor, theirs: torch.Tensor, tolerance: float) -> None:
    error = float((ours.float() - theirs.float()).norm() / theirs.float().norm().clamp(min=1e-20))
    if not error <= tolerance:
        raise Disagreement(f"the check found a relative difference of {error:.1e} in the {what}")


def rounding(dtype: torch.dtype) -> float:
    """The relative difference that two correct computations in this dtype stay within."""
    return 1e-4 if dtype == torch.float32 else 3e-2


def pack_with_shared_prefix() -> Pack:
    first = np.arange(1, 151)
    examples = [first, np.concatenate([first[:70], first[:45]]), first[::-1][:33].copy()]
    return make_pack([Example(0, ids, ids) for ids in examples], share=True)


def problem_on_any_rank(check: Callable[[], None], world: World) -> str | None:
    problem = None
    try:
        check()
    except Exception as error:  # A missing or mismatched build fails in any way, on import or on the call.
        problem = one_line(error)[:200].rstrip(".") or type(error).__name__
    return next((each for each in world.gather(problem) if each), None)


def passes(name: str, check: Callable[[], None], world: World) -> bool:
    """Return whether `check` passes on every rank. If not, warn that `name` is not used, and why."""
    if problem := problem_on_any_rank(check, world):
        logger.warning("Not using %s: %s.", name, problem)
    return not problem


class Trial:
    """Random tensors that are stored in one dtype, and a comparison that computes in another, or in the same."""

    def __init__(
        self, device: torch.device, stored: torch.dtype, computed: torch.dtype, tolerance: float | None = None
    ) -> None:
        self.device, self.stored, self._computed = device, stored, computed
        self.generator = torch.Generator(device).manual_seed(0)
        self.tolerance = tolerance or max(rounding(computed), _TF32_ROUNDING)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self._computed, self.stored != self._computed, cache_enabled=False)

    def noise(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device).to(self.stored).requires_grad_()

    def compare(
        self, what: str, ours: Callable[[], Any], plain: Callable[[], Any], inputs: Sequence[torch.Tensor]
    ) -> None:
        """Their outputs, and their gradients for `inputs`."""
        results, upstream = [], None
        for function in (ours, plain):
            with self.autocast():
                output = function()
            if upstream is None:
                upstream = self.noise(*output.shape).detach()
            first, *others = torch.autograd.grad(output, inputs, upstream.to(output.dtype))
            # The rest as one, since 16 bits leave few digits of a gradient that is a sum over all positions.
            rest = torch.cat([each.flatten()[:_GRADIENT_SAMPLE] for each in others or [first]])
            results.append([output.detach(), first, rest])
        for part, mine, theirs in zip(("output", "input's gradient", "other gradients"), *results, strict=True):
            agree(f"{part} of {what}", mine, theirs, self.tolerance)


def trials_in(device: torch.device, dtype: torch.dtype) -> list[Trial]:
    """One trial for each way to compute in `dtype`: on 16-bit weights, and on fp32 weights under autocast."""
    return [Trial(device, stored, dtype) for stored in dict.fromkeys([dtype, torch.float32])]


def with_random_weights(module: nn.Module, generator: torch.Generator, dtype: torch.dtype) -> Any:
    """A copy on the generator's device, whose layers keep unit noise at about unit size. 4-bit weights stay."""
    replacements: dict[int, Any] = {}
    for name, parameter in module.named_parameters():
        if hasattr(parameter, "quant_state"):
            replacements |= {id(each): each for each in (parameter, parameter.quant_state)}
            continue
        noise = torch.randn(parameter.shape, generator=generator, device=generator.device)
        if parameter.dim() > 1:
            values = noise.mul_(parameter.shape[-1] ** -0.5)
        elif name.endswith("bias"):
            values = 0.2 * noise
        elif name.endswith(DECAY):  # A recurrence must forget slowly, or a wrong state would not show.
            values = 0.2 * noise - 5
        else:  # A norm's weight.
            values = 1 + 0.2 * noise
        replacements[id(parameter)] = nn.Parameter(values.to(dtype))
    # deepcopy takes what its memo holds for an object as that object's copy, so the weights are never read.
    twin = copy.deepcopy(module, replacements).eval()
    for part in twin.modules():
        part._buffers = {
            name: each if each is None else each.to(generator.device) for name, each in part._buffers.items()
        }
    return twin
