"""The start-up check of CUDA graphs: a graph that was recorded on one pack must give the plain result on another."""

from collections.abc import Callable

import numpy as np
import torch

from ..data.batching.pack import Pack, make_pack, padded
from ..data.examples import Example
from ..model.checks.agreement import agree
from .replay import Pass, Replayer

_SHORTEST = 16  # Tokens. Examples are cut no shorter for the check, whatever the data has.
_SAMPLE = 1 << 16  # Elements of each flat tensor of gradients that are compared.
_LOSS_ROUNDING, _GRADIENT_ROUNDING = 5e-3, 3e-2  # Attention's backward pass adds in no fixed order.


def packs_of_one_shape(size: int, longest: int, vocabulary: int, share: bool) -> tuple[Pack, Pack]:
    """Two packs that are padded to `size` tokens, and differ in their tokens, lengths and labels."""
    count = max(size // max(longest, _SHORTEST) + 2, 4)
    common = size // count // 4 if share else 0  # The tokens that the second example takes from the first.
    draw, packs = np.random.default_rng(0), []
    for room in (size - 1, size - 20):
        lengths = np.diff(np.linspace(0, room + common, count + 1).astype(int))
        # Where prefixes are shared, a pack leaves out each example's last token.
        rows = [draw.integers(vocabulary, size=length + share) for length in lengths]
        rows[1][:common] = rows[0][:common]
        packs.append(make_pack([Example(0, row, row) for row in rows], share))
    return packs[0], packs[1]


def check_replay(
    replayer: Replayer,
    run: Pass,
    infer: Pass,
    gradients: list[torch.Tensor],
    packs: tuple[Pack, Pack],
) -> None:
    """Raises unless padding keeps the loss, and a replay gives the loss and gradients of a plain pass.

    `run` and `infer` take a pack on the device. `gradients` are the tensors that `run` adds to, and are left at zero.
    """
    device = gradients[0].device
    first, second = padded(packs[0], 1.0), padded(packs[1], 0.5)

    def outcome(compute: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        torch._foreach_zero_(gradients)
        torch.manual_seed(0)  # For dropout.
        loss = compute()
        return loss, torch.cat([flat[:: len(flat) // _SAMPLE | 1] for flat in gradients])

    try:
        agree("loss of a padded pack", infer(second.to(device)), 0.5 * infer(packs[1].to(device)), _LOSS_ROUNDING)
        plain = outcome(lambda: run(second.to(device)))
        replayer.record_first(first)
        replayed = outcome(lambda: replayer.replay(second))
        agree("loss of a replay", replayed[0], plain[0], _LOSS_ROUNDING)
        agree("gradients of a replay", replayed[1], plain[1], _GRADIENT_ROUNDING)
    finally:
        torch._foreach_zero_(gradients)
