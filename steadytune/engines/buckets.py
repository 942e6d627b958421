"""Replicas' gradients: views of a few flat tensors, each averaged over ranks once the backward pass has filled it.

torch's DistributedDataParallel does the same. But it holds a second copy of the gradients while they accumulate unless
they are never freed, and it cannot go on after a backward pass has failed on one rank.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..state import zeros

BUCKET_ELEMENTS = 1 << 24
_ALIGNMENT = 16  # Elements. cuBLAS and compiled kernels are fastest on aligned memory.


class GradientBuckets:
    """Every rank sends every bucket once a step, and in the same order, whichever gradients it has computed."""

    def __init__(self, parameters: Iterable[nn.Parameter], ranks: int) -> None:
        self._ranks = ranks
        self._groups = list(_grouped(reversed(list(parameters))))  # The backward pass reaches the last layers first.
        self.flat = [_new_bucket(group) for group in self._groups]
        self._hooks = []
        self._missing: list[int] = []  # How many gradients each bucket waits for, during a step's last backward pass.
        self._sent: list[Any] = []
        self._to_send = self.flat if ranks > 1 else []
        if ranks == 1:
            return
        for index, group in enumerate(self._groups):
            for parameter in group:
                self._hooks.append(parameter.register_post_accumulate_grad_hook(partial(self._arrived, index)))
        # NCCL allocates its buffers at the first collective, which must not come when activations fill the card.
        dist.all_reduce(self.flat[0])

    def expect_last_backward(self) -> None:
        self._missing = [len(group) for group in self._groups]

    def _arrived(self, index: int, _: torch.Tensor) -> None:
        if not self._missing:
            return
        self._missing[index] -= 1
        while len(self._sent) < len(self._to_send) and not self._missing[len(self._sent)]:
            self._send_next()

    def _send_next(self) -> None:
        bucket = self._to_send[len(self._sent)]
        self._sent.append(dist.all_reduce(bucket.div_(self._ranks), async_op=True))

    def send_rest(self) -> None:
        while len(self._sent) < len(self._to_send):
            self._send_next()

    def finish(self) -> None:
        """Send what is left, and wait for all of it."""
        self.send_rest()
        for work in self._sent:
            work.wait()
        self._missing, self._sent = [], []

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for group in self._groups:
            for parameter in group:
                parameter.grad = None
        self.flat.clear()


def _new_bucket(group: list[nn.Parameter]) -> torch.Tensor:
    sizes = [parameter.numel() + -parameter.numel() % _ALIGNMENT for parameter in group]
    bucket = zeros([sum(sizes)], torch.float32, group[0].device)
    for parameter, part in zip(group, bucket.split(sizes), strict=True):
        parameter.grad_dtype = torch.float32  # Micro-batches add up in fp32, whatever the weight's dtype.
        parameter.grad = part[: parameter.numel()].view_as(parameter)
    return bucket


def _grouped(parameters: Iterable[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    group, size = [], 0
    for parameter in parameters:
        group.append(parameter)
        size += parameter.numel()
        if size >= BUCKET_ELEMENTS:
            yield group
            group, size = [], 0
    if group:
        yield group
