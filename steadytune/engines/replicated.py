"""One device, or DDP: every rank holds the whole model, and autocast lowers the arithmetic."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from ..data.batching.pack import Pack, padded, padded_length
from ..model.checks.agreement import problem_on_any_rank
from ..model.parameters import make_resident, trained
from .base import Recovery, Update
from .buckets import GradientBuckets
from .replay import Replayer
from .replay_check import check_replay, packs_of_one_shape
from .torch_engine import TorchEngine

_CPU_NORM_PIECE = 1 << 18


class ReplicatedEngine(TorchEngine):
    _replayer: Replayer | None = None
    _replayed_tokens = 0

    def _place(self) -> None:
        """Every rank has loaded the same weights, so none are sent."""
        self.replica = (self._world.rank, self._world.size)
        self._cast(self._objective)
        self._objective.to(self._world.device)
        self._buckets = GradientBuckets(trained(self._objective.model).values(), self._world.size)
        for parameter in self._objective.parameters():
            make_resident(parameter)

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self._world.device.type, self._dtype, self._dtype != torch.float32, cache_enabled=False)

    def _local(self, tensor: torch.Tensor) -> tuple[int, torch.Tensor]:
        return 0, tensor

    def keep(self, weights: bool, gradients: bool) -> None:
        """Replicas have nothing to gather, and always reduce once a step."""

    def start_replaying(self, tokens: int, longest: int) -> str | None:
        """Pad packs to up to `tokens` and replay them, if that passes its check on every rank. Else, return why not.

        `longest` is the longest example's length. The check records the largest shape, which sizes the graphs' pool.
        """
        replayer = Replayer(self._weighted_pass, self._world.device)
        vocabulary = self._objective.inner.config.get_text_config().vocab_size
        packs = packs_of_one_shape(tokens, longest, vocabulary // 2, self._objective.mode.share)
        check = partial(check_replay, replayer, self._weighted_pass, self.infer, self._buckets.flat, packs)
        if problem := problem_on_any_rank(check, self._world):
            return problem
        self._replayer, self._replayed_tokens = replayer, tokens
        return None

    def stop_replaying(self) -> None:
        """Free the graphs and their pool."""
        self._replayer, self._replayed_tokens = None, 0

    def backward(self, pack: Pack, weight: float, last: bool) -> torch.Tensor:
        if self._replayer and padded_length(pack) <= self._replayed_tokens:
            # A graph would keep a Python number for good, so the factor goes into the pack. It sends no bucket.
            factor = self._factor(weight)
            return self._replayer(padded(pack, factor)) * (weight / factor)
        if last:
            self._buckets.expect_last_backward()
        return super().backward(pack, weight, last)

    def _weighted_pass(self, pack: Pack) -> torch.Tensor:
        return self._pass(pack, 1.0)

    def update(self, loss: torch.Tensor, rate: float) -> Update:
        self._buckets.finish()
        return super().update(loss, rate)

    @property
    def recovery(self) -> Recovery:
        return self

    def send_gradients(self) -> None:
        self._buckets.send_rest()

    def discard(self) -> None:
        self._buckets.finish()  # Other ranks may have sent theirs, and would wait for this one's.
        self._zero_gradients()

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
