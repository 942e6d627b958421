"""DeepSpeed's ZeRO shards, as one tensor for each parameter. `standalone/reshard.py` knows their layout."""

from collections.abc import Mapping

from ...standalone.reshard import Sharded, Unreadable, ZeroFiles
from .adam import adam_step
from .saved import MOMENTS, AdamState, Saved, from_pieces
from .weights import Weights, from_state_dict


def working_weights(zero: ZeroFiles) -> Weights:
    """The copy, often in 16 bits, that the forward pass used. ZeRO-3 saves it for frozen parameters only."""
    if zero.layout.stage != 3:
        return Weights(from_state_dict(zero.engine["module"]))
    frozen = zero.frozen_shares()
    if not frozen:
        raise Unreadable("ZeRO-3 keeps no other copy of the weights")
    return Weights(_as_saved(frozen))


def master_weights(zero: ZeroFiles) -> Weights:
    return Weights(_as_saved(zero.masters()), all_trained=True)


def read_zero_adam(zero: ZeroFiles) -> AdamState:
    states = [state for rank in range(zero.layout.ranks) for state in zero.adam(rank).states]
    step = adam_step(states, zero.adam(0).groups)
    return AdamState({kind: _as_saved(zero.moments(kind)) for kind in MOMENTS}, step)


def _as_saved(tensors: Mapping[str, Sharded]) -> dict[str, Saved]:
    return {name: from_pieces(tensor.shape, tensor.pieces) for name, tensor in tensors.items()}
