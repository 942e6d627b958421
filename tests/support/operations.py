"""Lists the operations that torch runs."""

from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_ONLY_ALLOCATE = ("new_empty", "empty", "empty_like")


class Operation(NamedTuple):
    name: str
    inputs: list
    outputs: list


class Operations(TorchDispatchMode):
    """Those that compute, and not views. It keeps their tensors, so no two of those share an address by chance."""

    def __init__(self):
        super().__init__()
        self.computed, self.allocated = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        inputs, outputs = ([each for each in tree_leaves(own) if torch.is_tensor(each)] for own in (args, result))
        name = function.overloadpacket.__name__
        is_view = function.is_view or name == "_unsafe_view"
        allocates = not is_view and all(each.alias_info is None for each in function._schema.returns)
        if allocates:
            self.allocated += outputs
        if not is_view and name not in _ONLY_ALLOCATE:
            self.computed.append(Operation(name, inputs, outputs))
        return result
