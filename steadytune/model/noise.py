"""NEFTune (Jain et al., 2023): uniform noise on the token embeddings, in training only."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from ..data.batching.pack import Pack

_PRIME = 2**31 - 1


@dataclass(frozen=True)
class Neftune:
    alpha: float
    seed: int

    def add(self, embeddings: torch.Tensor, pack: Pack) -> torch.Tensor:
        """`embeddings` has the shape (1, positions, width), and the pack shares no prefixes."""
        if not pack.rows:  # A filler, which weighs nothing.
            return embeddings
        examples = zip(pack.rows, embeddings[0].split(pack.query_lengths), strict=True)
        return embeddings + torch.cat([self.noise(pack.step, row, example) for row, example in examples])

    def noise(self, step: int, row: int, example: torch.Tensor) -> torch.Tensor:
        """For one example's embeddings. It depends on neither the pack, nor the rank, nor the kind of device.

        torch's generators differ between devices, and drawing every value on the host would hold a GPU up. So the host
        draws two numbers for each position and one for each column, and the device computes (a * c + b) mod p from
        them. Those values are uniform and pairwise independent.
        """
        length, width = example.shape
        draw = np.random.default_rng([self.seed, step, row, length])
        slopes, offsets, columns = (
            torch.from_numpy(draw.integers(_PRIME, size=shape)).to(example.device, non_blocking=True)
            for shape in ((length, 1), (length, 1), (1, width))
        )
        uniform = (slopes * columns).add_(offsets).remainder_(_PRIME).float().div_(_PRIME)
        bound = self.alpha / math.sqrt(length * width)
        return uniform.mul_(2 * bound).sub_(bound).to(example.dtype)
