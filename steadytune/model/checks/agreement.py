"""How the start-up checks compare a fast path with the plain one."""

import logging
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch

from ...data.batching.pack import Pack, make_pack
from ...data.examples import Example
from ...distributed.world import World
from ...errors import one_line

logger = logging.getLogger(__name__)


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


def passing_kernels(names: Iterable[str], check: Callable[[str], None], world: World) -> frozenset[str]:
    """The named kernels whose check passes on every rank. Each of the others gets a warning."""
    passing = set()
    for name in names:
        if problem := problem_on_any_rank(partial(check, name), world):
            logger.warning("Not using the fused %s kernel: %s.", name, problem)
        else:
            passing.add(name)
    return frozenset(passing)
