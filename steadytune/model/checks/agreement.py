"""What the start-up checks share: tolerances, random inputs, and the ranks' agreement on a result."""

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
    """Raise `Disagreement`, naming `what`, if the tensors' relative difference is above `tolerance` or is NaN."""
    error = float((ours.float() - theirs.float()).norm() / theirs.float().norm().clamp(min=1e-20))
    if not error <= tolerance:
        raise Disagreement(f"the check found a relative difference of {error:.1e} in the {what}")


def tolerance_for(dtype: torch.dtype) -> float:
    """Return the relative difference that two correct computations in this dtype stay within."""
    return 1e-4 if dtype == torch.float32 else 3e-2


def pack_with_shared_prefix() -> Pack:
    """Return a fixed pack of three short examples, of which two share a prefix."""
    first = np.arange(1, 151)
    examples = [first, np.concatenate([first[:70], first[:45]]), first[::-1][:33].copy()]
    return make_pack([Example(0, ids, ids) for ids in examples], share=True)


def problem_on_any_rank(check: Callable[[], None], world: World) -> str | None:
    """Run `check` on every rank, and return the message of the first rank's exception, or None if none raised."""
    problem = None
    try:
        check()
    except Exception as error:  # A missing or mismatched build fails in any way, on import or on the call.
        problem = one_line(error)[:200].rstrip(".") or type(error).__name__
    return next((each for each in world.all_gather(problem) if each), None)


def passes(name: str, check: Callable[[], None], world: World) -> bool:
    """Return whether `check` passes on every rank. If not, warn that `name` is not used, and why."""
    if problem := problem_on_any_rank(check, world):
        logger.warning("Not using %s: %s.", name, problem)
    return not problem


class Trial:
    """A comparison on random tensors, stored in one dtype and computed in the same or, by autocast, in another."""

    def __init__(
        self, device: torch.device, stored: torch.dtype, computed: torch.dtype, tolerance: float | None = None
    ) -> None:
        self.device, self.stored, self._computed = device, stored, computed
        self.generator = torch.Generator(device).manual_seed(0)
        self.tolerance = tolerance or max(tolerance_for(computed), _TF32_ROUNDING)

    def autocast(self) -> torch.autocast:
        """Return autocast to the computing dtype, which is on only if that differs from the stored one."""
        return torch.autocast(self.device.type, self._computed, self.stored != self._computed, cache_enabled=False)

    def noise(self, *shape: int) -> torch.Tensor:
        """Return a standard normal tensor in the stored dtype, which requires a gradient."""
        return torch.randn(shape, generator=self.generator, device=self.device).to(self.stored).requires_grad_()

    def compare(
        self, what: str, ours: Callable[[], Any], plain: Callable[[], Any], inputs: Sequence[torch.Tensor]
    ) -> None:
        """Raise `Disagreement` unless `ours()` and `plain()` give the same output, and gradients for `inputs`."""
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


def with_random_weights(module: nn.Module, trial: Trial) -> Any:
    """Return a copy of the module on the trial's device, with well-scaled random weights. 4-bit weights stay."""
    replacements: dict[int, Any] = {}
    for name, parameter in module.named_parameters():
        if hasattr(parameter, "quant_state"):
            replacements |= {id(each): each for each in (parameter, parameter.quant_state)}
            continue
        noise = torch.randn(parameter.shape, generator=trial.generator, device=trial.device)
        if parameter.dim() > 1:
            values = noise.mul_(parameter.shape[-1] ** -0.5)
        elif name.endswith("bias"):
            values = 0.2 * noise
        elif name.endswith(DECAY):  # A recurrence must forget slowly, or a wrong state would not show.
            values = 0.2 * noise - 5
        else:  # A norm's weight.
            values = 1 + 0.2 * noise
        replacements[id(parameter)] = nn.Parameter(values.to(trial.stored))
    # deepcopy takes what its memo holds for an object as that object's copy, so the weights are never read.
    clone = copy.deepcopy(module, replacements).eval()
    for part in clone.modules():
        part._buffers = {name: each if each is None else each.to(trial.device) for name, each in part._buffers.items()}
    return clone
