"""A micro-batch: examples laid end to end without padding, described once for every attention kernel."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ..examples import Example
from ..read.tokens import IGNORED
from .plan import LEAST_SHARE

_FEWEST_SEGMENTS = 8  # That a padded pack has room for. Attention launches its work for the empty ones too.


@dataclass(frozen=True, eq=False)
class Pack:
    """The positions form segments, one for each example that adds any.

    Segment i has `query_lengths[i]` positions. It attends to `key_lengths[i]` keys, which are the prefix that it shares
    with earlier segments and then its own positions, under a causal mask aligned at the bottom right.
    """

    input_ids: torch.Tensor
    position_ids: torch.Tensor
    query_lengths: list[int]
    key_lengths: list[int]
    key_index: torch.Tensor | None  # The position of each segment's keys in turn; None where nothing is shared.
    query_offsets: torch.Tensor  # The running sums of the lengths, in int32, as variable-length kernels take them.
    key_offsets: torch.Tensor
    sources: torch.Tensor  # The position `sources[j]` must predict `targets[j]`, in `counts[j]` examples.
    targets: torch.Tensor
    counts: torch.Tensor
    rows: list[int]
    supervised: list[int]  # Of each example.
    step: int = 0  # The update that it belongs to, which seeds NEFTune's noise.
    padded: bool = False  # See `padded`.
    masks: dict[Any, torch.Tensor] = field(default_factory=dict)  # Made by the first layer, reused by the rest.

    def tensors(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if torch.is_tensor(value)}

    def to(self, device: torch.device) -> "Pack":
        """A copy with masks of its own, which are then freed with it and not at the end of the step."""
        if device.type == "cpu":
            return replace(self, masks={})
        return replace(
            self,
            masks={},
            **{name: value.pin_memory().to(device, non_blocking=True) for name, value in self.tensors().items()},
        )


def needed_tokens(example: Example) -> np.ndarray:
    """The tokens before the last supervised one. Those from there on predict nothing that is learned."""
    supervised = np.flatnonzero(example.labels[1:] != IGNORED)
    return example.input_ids[: supervised[-1] + 1 if len(supervised) else 1]


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """How many leading tokens `second` takes from `first`."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    common = int(differs.argmax()) if differs.any() else length
    return common if common >= LEAST_SHARE * len(second) else 0


def offsets(lengths: Sequence[int]) -> torch.Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def _joined(positions: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Each position and its target token in one integer, so that `np.unique` can count equal predictions."""
    return positions << 32 | targets


def _parted(joined: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return joined >> 32, joined & 0xFFFFFFFF


def make_pack(examples: Sequence[Example], share: bool) -> Pack:
    """With `share`, each example reuses the positions that it has in common with the one before it."""
    ids, positions, paths, predictions = [], [], [], []
    size, previous, path = 0, np.empty(0, np.int64), np.empty(0, np.int64)
    for example in examples:
        tokens = needed_tokens(example) if share else example.input_ids
        common = shared_length(previous, tokens) if share else 0
        fresh = len(tokens) - common
        previous, path = tokens, np.concatenate([path[:common], np.arange(size, size + fresh)])
        size += fresh
        if fresh:
            ids.append(tokens[common:])
            positions.append(np.arange(common, len(tokens)))
            paths.append(path)
        before = np.flatnonzero(example.labels[1:] != IGNORED)
        predictions.append(_joined(path[before], example.labels[before + 1]))
    distinct, counts = np.unique(np.concatenate(predictions), return_counts=True)
    sources, targets = _parted(distinct)
    query_lengths, key_lengths = [len(each) for each in ids], [len(each) for each in paths]
    return Pack(
        input_ids=torch.from_numpy(np.concatenate(ids)),
        position_ids=torch.from_numpy(np.concatenate(positions)),
        query_lengths=query_lengths,
        key_lengths=key_lengths,
        key_index=None if query_lengths == key_lengths else torch.from_numpy(np.concatenate(paths)),
        query_offsets=offsets(query_lengths),
        key_offsets=offsets(key_lengths),
        sources=torch.from_numpy(sources),
        targets=torch.from_numpy(targets),
        counts=torch.from_numpy(counts).float(),
        rows=[example.row for example in examples],
        supervised=[len(each) for each in predictions],
    )


def filler() -> Pack:
    """For a rank with no examples left: it runs every layer, so that collectives match, and weighs nothing."""
    ids = np.zeros(2, np.int64)
    return replace(make_pack([Example(0, ids, ids)], share=False), counts=torch.zeros(1), rows=[], supervised=[0])


def rounded_length(length: int) -> int:
    """Round up to one of eight lengths in each doubling, and at least to a multiple of 128."""
    return _round_up(length, 1 << max(length.bit_length() - 4, 7))


def padded_length(pack: Pack) -> int:
    """The size of `padded(pack)`. A position at which examples fork has several targets, so those may be the more."""
    return rounded_length(max(len(pack.input_ids) + 1, len(pack.targets)))


def padded(pack: Pack, weight: float) -> Pack:
    """The pack in one of a few shapes, with all that differs between packs of a shape inside its tensors.

    The padding is one more segment, with no loss, and empty segments follow. `weight` multiplies the loss. The lists of
    lengths only bound the longest segment, so attention must read the offsets.
    """
    tokens, keys = len(pack.input_ids), sum(pack.key_lengths)
    size = padded_length(pack)
    key_size = size if pack.key_index is None else _round_up(keys + size - tokens, size)
    segments = max(1 << (len(pack.query_lengths) - 1).bit_length(), _FEWEST_SEGMENTS) + 1

    def filled(tensor: torch.Tensor, length: int, value: int = 0) -> torch.Tensor:
        assert len(tensor) <= length  # F.pad would cut it.
        return F.pad(tensor, (0, length - len(tensor)), value=value)

    return replace(
        pack,
        input_ids=filled(pack.input_ids, size),
        position_ids=filled(pack.position_ids, size),
        query_lengths=[size],
        key_lengths=[key_size],
        key_index=None if pack.key_index is None else filled(pack.key_index, key_size),
        query_offsets=filled(pack.query_offsets, segments + 1, size),
        key_offsets=filled(pack.key_offsets, segments + 1, key_size),
        sources=filled(pack.sources, size),
        targets=filled(pack.targets, size),
        counts=filled(pack.counts * weight, size),
        padded=True,
    )


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step
