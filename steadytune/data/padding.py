"""Packs padded to a few fixed sizes, as CUDA graphs need them. No example sees the padding, which weighs nothing."""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F

from .pack import Pack, offsets


def _round_up(size: int, steps: int, least: int) -> int:
    """To one of `steps` sizes between two powers of two."""
    step = max((1 << size.bit_length()) // (2 * steps), least)
    return -(-size // step) * step


class Room(NamedTuple):
    """The sizes of a padded pack."""

    tokens: int
    copied_keys: int  # Beyond one for each token. 0 for packs that share nothing.
    targets: int
    segments: int
    longest: int

    @classmethod
    def around(cls, pack: Pack) -> "Room":
        """Close in tokens, which cost most, and loose in the rest, so that like packs fit too."""
        tokens, longest = _round_up(len(pack.input_ids), 8, 128), _round_up(max(pack.key_lengths), 1, 256)
        copied = _round_up(_copied_keys(pack) * 5 // 4, 4, 256)
        targets = _round_up(len(pack.targets) * tokens // len(pack.input_ids) + tokens // 32 + 1, 16, 64)
        segments = _round_up(len(pack.query_lengths) + (tokens + copied) // longest + 1, 2, 8)
        return cls(tokens, copied, targets, segments, longest)

    def joined(self, other: "Room") -> "Room":
        room = Room(*map(max, self, other))
        # More keys to fill take more segments of padding.
        extra = max(self.tokens + self.copied_keys, other.tokens + other.copied_keys) // room.longest + 1
        return room._replace(segments=room.segments + extra)

    def holds(self, pack: Pack) -> bool:
        spare_keys = self.tokens + self.copied_keys - sum(pack.key_lengths)
        return (
            len(pack.input_ids) <= self.tokens
            and _copied_keys(pack) <= self.copied_keys
            and len(pack.targets) <= self.targets
            and max(pack.key_lengths) <= self.longest
            and len(pack.query_lengths) - (-spare_keys // self.longest) <= self.segments
        )

    def pad(self, pack: Pack) -> Pack:
        """Segments of padding cover every spare position and key, since kernels leave the rest uninitialised."""
        size, keys = len(pack.input_ids), sum(pack.key_lengths)
        spare, spare_keys = self.tokens - size, self.tokens + self.copied_keys - keys
        starts = range(0, (self.segments - len(pack.query_lengths)) * self.longest, self.longest)
        query_lengths = pack.query_lengths + [min(max(spare - start, 0), self.longest) for start in starts]
        key_lengths = pack.key_lengths + [min(max(spare_keys - start, 0), self.longest) for start in starts]
        key_index = None
        if self.copied_keys:
            own = torch.arange(size) if pack.key_index is None else pack.key_index
            key_index = torch.cat([own, torch.arange(size, size + spare_keys) % self.tokens])
        idle = self.targets - len(pack.targets)
        return replace(
            pack,
            input_ids=F.pad(pack.input_ids, (0, spare), value=int(pack.input_ids[-1])),
            position_ids=F.pad(pack.position_ids, (0, spare)),
            query_lengths=query_lengths,
            key_lengths=key_lengths,
            key_index=key_index,
            query_offsets=offsets(query_lengths),
            key_offsets=offsets(key_lengths),
            sources=torch.cat([pack.sources, torch.arange(idle) % size]),
            targets=F.pad(pack.targets, (0, idle)),
            counts=F.pad(pack.counts, (0, idle)),
            longest=self.longest,
        )


def _copied_keys(pack: Pack) -> int:
    return sum(pack.key_lengths) - len(pack.input_ids)
