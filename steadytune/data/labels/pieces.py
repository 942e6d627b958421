"""Cuts a long run of tokens into examples."""

import numpy as np

from ..examples import Encoded


def ranges_of(supervised: np.ndarray) -> list[tuple[int, int]]:
    """The runs of True, without the first token, which has nothing to be predicted from."""
    padded = np.concatenate([[False, False], supervised[1:], [False]])
    edges = np.flatnonzero(padded[1:] != padded[:-1]).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def cut_into_pieces(ids: np.ndarray, supervised: np.ndarray, size: int) -> list[Encoded]:
    """Pieces of `size` tokens and a shorter last one, without those that have nothing to learn from."""
    starts = list(range(0, len(ids), size))
    if len(starts) > 1 and starts[-1] == len(ids) - 1:
        starts[-1] -= 1  # The last token, which is EOS, could not be learned alone.
    pieces = []
    for number, (start, following) in enumerate(zip(starts, [*starts[1:], len(ids)], strict=False)):
        end = max(following, start + 2)
        if ranges := ranges_of(supervised[start:end]):
            pieces.append(Encoded(ids[start:end].tolist(), ranges, number))
    return pieces
