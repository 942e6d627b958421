"""A micro-batch: examples laid end to end without padding, described once for every attention kernel."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ..examples import Example
from ..read.tokens import IGNORE_INDEX

# Sharing costs a mask, which a prefix below this share of its example, such as a BOS alone, does not repay.
MIN_SHARED_FRACTION = 1 / 16
_MIN_SEGMENTS = 8  # That a padded pack has room for. Attention launches its work for the empty ones too.


@dataclass(frozen=True, eq=False)
class Pack:
    """The positions form segments, one for each example that adds any.

    Segment i has `query_lengths[i]` positions. It attends to `key_lengths[i]` keys, which are the prefix that it shares
    with earlier segments and then its own positions, under a causal mask aligned at the bottom right.
    """

    input_ids: torch.Tensor  # (tokens,)
    position_ids: torch.Tensor  # (tokens,)
    query_lengths: list[int]
    key_lengths: list[int]
    key_index: torch.Tensor | None  # (sum(key_lengths),) each segment's keys in turn. None if nothing is shared.
    query_offsets: torch.Tensor  # (segments + 1,) `cu_seqlens`, as variable-length kernels take them.
    key_offsets: torch.Tensor
    sources: torch.Tensor  # (predictions,) position `sources[j]` must predict `targets[j]` in `counts[j]` examples.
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
        """Return a copy on `device` with no cached masks, so that its own are freed with it and not after the step."""
        if device.type == "cpu":
            return replace(self, masks={})
        tensors = {name: value.pin_memory().to(device, non_blocking=True) for name, value in self.tensors().items()}
        return replace(self, masks={}, **tensors)


@dataclass(frozen=True, eq=False, kw_only=True)
class PairPack(Pack):
    """A pack of whole preference pairs. Each prediction belongs to one answer, so equal ones are not merged."""

    pairs: list[int]  # Their numbers in the data.
    answers: torch.Tensor  # (predictions,) 2 i for the chosen answer of pair i, and 2 i + 1 for its rejected one.
    reference: torch.Tensor  # (pairs, 2) the answers' log-probabilities under the reference model, in float64.
    weights: torch.Tensor  # (pairs,) of each pair's loss: 1, unless the pack is padded.


def needed_tokens(example: Example) -> np.ndarray:
    """Return an example's tokens before its last supervised one. The rest predict nothing that has loss."""
    supervised = np.flatnonzero(example.labels[1:] != IGNORE_INDEX)
    return example.input_ids[: supervised[-1] + 1 if len(supervised) else 1]


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """Return the length of the common prefix, or 0 if it is too small a part of `second` to be worth sharing."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    common = int(differs.argmax()) if differs.any() else length
    return common if common >= MIN_SHARED_FRACTION * len(second) else 0


def offsets(lengths: Sequence[int]) -> torch.Tensor:
    """Return the cumulative lengths from 0, in int32: the `cu_seqlens` of variable-length attention."""
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def make_pack(examples: Sequence[Example], share: bool, merge: bool = True) -> Pack:
    """Pack `examples` into one sequence. With `share`, each reuses the prefix that it has in common with the last.

    Without `merge`, the predictions stay in the order of the examples, and equal ones are not counted as one.

    Here two answers follow the prompt 5 6, which is computed once. An example's last token is only a target.

    >>> first = Example(0, input_ids=np.array([5, 6, 7, 2]), labels=np.array([-100, -100, 7, 2]))
    >>> second = Example(1, input_ids=np.array([5, 6, 8, 2]), labels=np.array([-100, -100, 8, 2]))
    >>> pack = make_pack([first, second], share=True)
    >>> pack.input_ids, pack.position_ids
    (tensor([5, 6, 7, 8]), tensor([0, 1, 2, 2]))
    >>> pack.query_lengths, pack.key_lengths, pack.key_index  # The 8 attends to 5 6 8, and not to the 7.
    ([3, 1], [3, 3], tensor([0, 1, 2, 0, 1, 3]))
    >>> pack.sources, pack.targets  # The 6 must predict both 7 and 8.
    (tensor([1, 1, 2, 3]), tensor([7, 8, 2, 2]))
    """
    ids, positions, key_indices, predictions = [], [], [], []
    size = 0
    previous = places = np.empty(0, np.int64)  # The last example's tokens, and where each of them is in the pack.
    for example in examples:
        tokens = needed_tokens(example) if share else example.input_ids
        shared = shared_length(previous, tokens) if share else 0
        added = len(tokens) - shared
        previous, places = tokens, np.concatenate([places[:shared], np.arange(size, size + added)])
        size += added
        if added:
            ids.append(tokens[shared:])
            positions.append(np.arange(shared, len(tokens)))
            key_indices.append(places)
        predicting = np.flatnonzero(example.labels[1:] != IGNORE_INDEX)
        # A place and its target go in the halves of one integer, so that `np.unique` can count equal predictions.
        predictions.append(places[predicting] << 32 | example.labels[predicting + 1])
    listed = np.concatenate(predictions)
    distinct, counts = np.unique(listed, return_counts=True) if merge else (listed, np.ones_like(listed))
    sources, targets = np.divmod(distinct, 1 << 32)
    query_lengths, key_lengths = [len(each) for each in ids], [len(each) for each in key_indices]
    return Pack(
        input_ids=torch.from_numpy(np.concatenate(ids)),
        position_ids=torch.from_numpy(np.concatenate(positions)),
        query_lengths=query_lengths,
        key_lengths=key_lengths,
        key_index=None if query_lengths == key_lengths else torch.from_numpy(np.concatenate(key_indices)),
        query_offsets=offsets(query_lengths),
        key_offsets=offsets(key_lengths),
        sources=torch.from_numpy(sources),
        targets=torch.from_numpy(targets),
        counts=torch.from_numpy(counts).float(),
        rows=[example.row for example in examples],
        supervised=[len(each) for each in predictions],
    )


def dummy_pack() -> Pack:
    """Return a pack with no loss, for a rank with no examples left. Running it keeps the collectives matched."""
    ids = np.zeros(2, np.int64)
    return replace(make_pack([Example(0, ids, ids)], share=False), counts=torch.zeros(1), rows=[], supervised=[0])


def rounded_length(length: int) -> int:
    """Round `length` up to one of eight sizes in each doubling, and at least to a multiple of 128."""
    return _round_up(length, 1 << max(length.bit_length() - 4, 7))


def padded_length(pack: Pack) -> int:
    """Return the length of `padded(pack)`. Where examples fork, targets may outnumber the tokens."""
    return rounded_length(max(len(pack.input_ids) + 1, len(pack.targets)))


def padded(pack: Pack, weight: float) -> Pack:
    """Pad the pack to one of a few fixed shapes, for CUDA graphs. Packs of a shape differ only inside their tensors.

    The padding is one more segment, with no loss, and empty segments follow. `weight` multiplies the loss. The lists of
    lengths only bound the longest segment, so attention must read the offsets.
    """
    tokens, keys = len(pack.input_ids), sum(pack.key_lengths)
    size = padded_length(pack)
    key_size = size if pack.key_index is None else _round_up(keys + size - tokens, size)
    segments = max(1 << (len(pack.query_lengths) - 1).bit_length(), _MIN_SEGMENTS) + 1

    def pad(tensor: torch.Tensor, length: int, value: int = 0) -> torch.Tensor:
        assert len(tensor) <= length  # F.pad would cut it.
        return F.pad(tensor, (0, length - len(tensor)), value=value)

    if isinstance(pack, PairPack):  # Its loss is not linear in the counts, so the pairs take the weight.
        pairs = _round_up(len(pack.pairs), segments)
        reference = pad(pack.reference.flatten(), 2 * pairs).view(pairs, 2)
        weights, weight = pad(pack.weights * weight, pairs), 1.0
        pack = replace(pack, answers=pad(pack.answers, size), reference=reference, weights=weights)
    return replace(
        pack,
        input_ids=pad(pack.input_ids, size),
        position_ids=pad(pack.position_ids, size),
        query_lengths=[size],
        key_lengths=[key_size],
        key_index=None if pack.key_index is None else pad(pack.key_index, key_size),
        query_offsets=pad(pack.query_offsets, segments + 1, size),
        key_offsets=pad(pack.key_offsets, segments + 1, key_size),
        sources=pad(pack.sources, size),
        targets=pad(pack.targets, size),
        counts=pad(pack.counts * weight, size),
        padded=True,
    )


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step
