"""Which device a rank trains on."""

import os

import torch
import torch.distributed as dist

from ..errors import UserError


def choose_device(use_cpu: bool) -> torch.device:
    if use_cpu or not torch.cuda.is_available():
        return torch.device("cpu")
    if dist.is_initialized() and torch.cuda.current_device():
        return torch.device("cuda", torch.cuda.current_device())  # The caller has chosen, as Ray Train does.
    count = torch.cuda.device_count()
    index = 0 if count == 1 and dist.is_initialized() else int(os.environ.get("LOCAL_RANK", 0))
    if index >= count:
        raise UserError(f"Local rank {index} has no GPU: this node shows {count}. Start no more ranks than GPUs.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
