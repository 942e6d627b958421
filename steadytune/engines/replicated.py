"""One device, or DDP: every rank holds the whole model, and computes in mixed precision under autocast.

torch's DistributedDataParallel is not used. It holds a second copy of the gradients while they accumulate unless they
are never freed, and it cannot go on after a backward pass has failed on one rank.
"""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..data.batching.pack import Pack, padded, padded_length
from ..errors import one_line
from ..model.checks.agreement import problem_on_any_rank
from ..model.losses import Dpo
from ..model.parameters import make_resident, trainable_parameters
from .cuda_graphs import Replayer, as_one_pair, packs_of_one_shape
from .interface import StepDropped, T, Update
from .torch_engine import TorchEngine

BUCKET_ELEMENTS = 1 << 24
_ALIGNMENT = 16  # Elements. cuBLAS and compiled kernels are fastest on aligned memory.
_CPU_NORM_PIECE = 1 << 18  # Elements.


class GradientBuckets:
    """Gradients as views of a few flat tensors, each all-reduced once the backward pass has filled it.

    Every rank sends every bucket once a step, and in the same order, whichever gradients it has computed.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], ranks: int) -> None:
        self._ranks = ranks
        self._groups = list(_grouped(reversed(list(parameters))))  # The backward pass reaches the last layers first.
        self.flat = [_new_bucket(group) for group in self._groups]
        self._hooks = []
        self._missing: list[int] = []  # How many gradients each bucket waits for, during a step's last backward pass.
        self._sent: list[Any] = []
        if ranks == 1:
            return
        for index, group in enumerate(self._groups):
            for parameter in group:
                self._hooks.append(parameter.register_post_accumulate_grad_hook(partial(self._arrived, index)))
        # NCCL allocates its buffers at the first collective, which must not come when activations fill the GPU.
        dist.all_reduce(self.flat[0])

    def expect_last_backward(self) -> None:
        """Have the next backward pass all-reduce each bucket as soon as its gradients are complete."""
        self._missing = [len(group) for group in self._groups]

    def _arrived(self, index: int, _: torch.Tensor) -> None:
        """Count one more finished gradient of bucket `index`, and all-reduce the buckets that are now ready."""
        if not self._missing:
            return
        self._missing[index] -= 1
        self.send(complete_only=True)

    def send(self, complete_only: bool = False) -> None:
        """Start the all-reduce of the buckets not yet sent in this step: all, or up to the first incomplete one."""
        if self._ranks == 1:
            return
        for index in range(len(self._sent), len(self.flat)):
            if complete_only and self._missing[index]:
                break
            self._sent.append(dist.all_reduce(self.flat[index].div_(self._ranks), async_op=True))

    def finish(self) -> None:
        """All-reduce the buckets that are left, and wait for all of them."""
        self.send()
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
    """Allocate a flat fp32 tensor, and make the gradient of each parameter in `group` a view of it."""
    sizes = [parameter.numel() + -parameter.numel() % _ALIGNMENT for parameter in group]
    bucket = torch.zeros(sum(sizes), dtype=torch.float32, device=group[0].device)
    for parameter, part in zip(group, bucket.split(sizes), strict=True):
        parameter.grad_dtype = torch.float32  # Micro-batches add up in fp32, whatever the weight's dtype.
        parameter.grad = part[: parameter.numel()].view_as(parameter)
    return bucket


def _grouped(parameters: Iterable[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    """Yield consecutive parameters in groups that each fill one gradient bucket."""
    group, size = [], 0
    for parameter in parameters:
        group.append(parameter)
        size += parameter.numel()
        if size >= BUCKET_ELEMENTS:
            yield group
            group, size = [], 0
    if group:
        yield group


class ReplicatedEngine(TorchEngine):
    _replayer: Replayer | None = None
    _replayed_tokens = 0

    def _place(self) -> None:
        """Cast the whole model, move it to the device and allocate its gradients. No weights need to be sent."""
        self.replica = (self._world.rank, self._world.size)
        self._cast(self._objective)
        self._objective.to(self._world.device)
        self._buckets = GradientBuckets(trainable_parameters(self._objective.model).values(), self._world.size)
        for parameter in self._objective.parameters():
            make_resident(parameter)

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self._world.device.type, self._dtype, self._dtype != torch.float32, cache_enabled=False)

    def _local(self, tensor: torch.Tensor) -> tuple[int, torch.Tensor]:
        """Return offset 0 and the whole tensor, since nothing is sharded."""
        return 0, tensor

    def start_replaying(self, tokens: int, longest: int) -> str | None:
        """Turn on CUDA graphs for packs of up to `tokens` if they pass their check on every rank, or return why not.

        `longest` is the longest example's length. The check records the largest shape, which sizes the graphs' pool.
        """
        replayer = Replayer(self._pass, self._world.device)
        vocabulary = self._objective.inner.config.get_text_config().vocab_size
        packs = packs_of_one_shape(tokens, longest, vocabulary // 2, self._objective.mode.share)
        if isinstance(self._objective.loss, Dpo):
            packs = as_one_pair(packs[0]), as_one_pair(packs[1])
        check = partial(replayer.check, self.infer, self._buckets.flat, packs)
        if problem := problem_on_any_rank(check, self._world):
            return problem
        self._replayer, self._replayed_tokens = replayer, tokens
        return None

    def stop_replaying(self) -> None:
        """Turn CUDA graphs off, and free them and their pool."""
        self._replayer, self._replayed_tokens = None, 0

    def backward(self, pack: Pack, weight: float, last: bool) -> torch.Tensor:
        """Accumulate a micro-batch's gradient and return its weighted loss, through a CUDA graph if it is small."""
        if self._replayer and padded_length(pack) <= self._replayed_tokens:
            # A graph would keep a Python number for good, so the factor goes into the pack. It sends no bucket.
            factor = self._factor(weight)
            return self._replayer(padded(pack, factor)) * (weight / factor)
        if last:
            self._buckets.expect_last_backward()
        return super().backward(pack, weight, last)

    def update(self, loss: torch.Tensor, learning_rate: float) -> Update:
        """Wait for the gradients' all-reduce, and take the optimizer step."""
        self._buckets.finish()
        return super().update(loss, learning_rate)

    def attempt(self, passes: Callable[[], T], recoverable: Callable[[Exception], bool]) -> T:
        """Run a step's passes. On any rank's `recoverable` error, all drop the gradient and raise `StepDropped`."""
        failure = None
        try:
            result = passes()
        except Exception as error:
            if not recoverable(error):
                raise
            failure = one_line(error)[:200]  # The error itself must go, since its traceback holds the activations.
        self._buckets.send()  # Until then, other ranks' GPUs may be held up.
        if not self._world.all_reduce_max(int(failure is not None)):
            return result
        self._buckets.finish()
        self._zero_gradients()
        gc.collect()
        torch.cuda.empty_cache()
        raise StepDropped(next(filter(None, self._world.all_gather(failure))), here=failure is not None)

    def _gradients(self) -> list[torch.Tensor]:
        if self._world.device.type == "cpu":  # torch's norm there sums in one fp32 number, 1% short at 100M elements.
            return [piece for flat in self._buckets.flat for piece in flat.split(_CPU_NORM_PIECE)]
        return self._buckets.flat

    def _zero_gradients(self) -> None:
        torch._foreach_zero_(self._buckets.flat)

    def close(self) -> None:
        super().close()
        self.stop_replaying()
        self._buckets.close()
