"""Runs a causal convolution or a recurrence over a pack, so that each position sees its own example and no other.

The arithmetic is the caller's. This file only decides which positions go in, in what order, and from which state.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from ...data.batching.pack import Pack, offsets
from .attention import Packed, gather

# An example forks the state at the last multiple of this in its shared prefix, and reads the remaining few positions
# again. Forks at every position would make many short calls, each of which waits for the one before.
FORK_STEP = 32
# transformers' own recurrences slice each chunk from the whole input, which makes their backward pass quadratic.
_LONGEST_SPAN = 512

# Takes inputs of (rows, positions, ...), each span's initial state or None, and the spans' offsets where they lie
# end to end in one row. Returns the outputs and each span's final state.
Recurrence = Callable[[list[torch.Tensor], torch.Tensor | None, torch.Tensor | None], tuple[torch.Tensor, torch.Tensor]]


class _Span(NamedTuple):
    """Consecutive positions of an example, between the points at which other examples fork from it."""

    positions: np.ndarray
    parent: int | None  # The span whose final state it starts from.
    depth: int


class _Batch(NamedTuple):
    """Spans that go through one call."""

    spans: list[int]
    parents: list[int]
    size: int
    cu_seqlens: torch.Tensor | None


def _paths(pack: Pack) -> Iterator[tuple[np.ndarray, int]]:
    """Yield, for each segment, the pack positions of its whole example and the length of its shared prefix."""
    path, size = np.empty(0, np.int64), 0
    for queries, keys in zip(pack.query_lengths, pack.key_lengths, strict=True):
        path = np.concatenate([path[: keys - queries], np.arange(size, size + queries)])
        size += queries
        yield path, keys - queries


def _to_pack_device(values: np.ndarray | torch.Tensor, pack: Pack) -> torch.Tensor:
    return torch.as_tensor(values).to(pack.input_ids.device, non_blocking=True)


def convolve(
    convolution: Callable[[torch.Tensor], torch.Tensor], inputs: torch.Tensor, reach: int, packed: Packed
) -> torch.Tensor:
    """Apply a causal convolution that looks back `reach` positions to (1, channels, positions), example by example."""
    if len(packed.pack.query_lengths) == 1:
        return convolution(inputs)
    if ("convolution", reach) not in packed.layouts:
        packed.layouts["convolution", reach] = _convolution_layout(packed.pack, reach)
    sources, results = packed.layouts["convolution", reach]
    rows = gather(F.pad(inputs.squeeze(0).t(), (0, 0, 0, 1)), sources)
    return convolution(rows.t()[None]).squeeze(0).t().index_select(0, results).t()[None]


def _convolution_layout(pack: Pack, reach: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the indices that put `reach` positions of context before each segment, and those that drop them again."""
    size = len(pack.input_ids)  # The index of the row of zeros, which is the context where no prefix is shared.
    sources = [np.concatenate([np.full(reach, size), path])[shared:] for path, shared in _paths(pack)]
    results = np.arange(size) + reach * np.repeat(np.arange(1, len(sources) + 1), pack.query_lengths)
    return _to_pack_device(np.concatenate(sources), pack), _to_pack_device(results, pack)


def recur(recurrence: Recurrence, inputs: Sequence[torch.Tensor], packed: Packed, takes_offsets: bool) -> torch.Tensor:
    """Run a recurrence over a pack's inputs of (1, positions, ...), example by example, and a shared prefix once."""
    if ("recurrence", takes_offsets) not in packed.layouts:
        packed.layouts["recurrence", takes_offsets] = _recurrence_layout(packed.pack, takes_offsets)
    batches, sources, results = packed.layouts["recurrence", takes_offsets]
    parts = [gather(each.squeeze(0), sources).split([batch.size for batch in batches]) for each in inputs]
    states: dict[int, torch.Tensor] = {}
    outputs = []
    for batch, *own in zip(batches, *parts, strict=True):
        rows = 1 if takes_offsets else len(batch.spans)  # Without offsets, each span needs a row of its own.
        initial = torch.stack([states[parent] for parent in batch.parents]) if batch.parents else None
        output, final = recurrence([each.unflatten(0, (rows, -1)) for each in own], initial, batch.cu_seqlens)
        states.update(zip(batch.spans, final.unbind(), strict=True))
        outputs.append(output.flatten(0, 1))
    return torch.cat(outputs).index_select(0, results)[None]


def _spans(pack: Pack, longest: int) -> list[_Span]:
    """Cut the pack's examples into spans, at each fork of a shared prefix and at each multiple of `longest`."""
    paths = [(path, shared - shared % FORK_STEP) for path, shared in _paths(pack)]
    forks = {path[start - 1] for path, start in paths if start}
    spans: list[_Span] = []
    ending_at: dict[int, int] = {}
    for path, start in paths:
        steps = range(start + FORK_STEP, len(path), FORK_STEP)
        cuts = [end for end in steps if path[end - 1] in forks or end % longest == 0]
        for begin, end in pairwise([start, *cuts, len(path)]):
            parent = ending_at[path[begin - 1]] if begin else None
            ending_at[path[end - 1]] = len(spans)
            spans.append(_Span(path[begin:end], parent, 0 if parent is None else spans[parent].depth + 1))
    return spans


def _recurrence_layout(pack: Pack, takes_offsets: bool) -> tuple[list[_Batch], torch.Tensor, torch.Tensor]:
    """Return the recurrence's calls in order, the indices that gather their inputs, and those that order the outputs.

    Rows are padded to a multiple of FORK_STEP. That spoils their final state, but a parent has such a length already.
    """
    spans = _spans(pack, len(pack.input_ids) if takes_offsets else _LONGEST_SPAN)
    paddings = [0 if takes_offsets else -len(span.positions) % FORK_STEP for span in spans]
    groups = defaultdict(list)
    for number, span in enumerate(spans):
        groups[span.depth, 0 if takes_offsets else len(span.positions) + paddings[number]].append(number)

    batches, sources, results, offset = [], [], np.empty(len(pack.input_ids), np.int64), 0
    for _, numbers in sorted(groups.items()):
        for number in numbers:
            positions = spans[number].positions
            sources.append(np.pad(positions, (0, paddings[number]), mode="edge"))
            results[positions] = offset + np.arange(len(positions))
            offset += len(sources[-1])
        lengths = [len(each) for each in sources[-len(numbers) :]]
        parents = [parent for number in numbers if (parent := spans[number].parent) is not None]
        cu_seqlens = _to_pack_device(offsets(lengths), pack) if takes_offsets else None
        batches.append(_Batch(numbers, parents, sum(lengths), cu_seqlens))
    return batches, _to_pack_device(np.concatenate(sources), pack), _to_pack_device(results, pack)
