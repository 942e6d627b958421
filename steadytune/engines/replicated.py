"""One device, or DDP: every rank holds the fp32 weights, and autocast lowers the arithmetic."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from ..config import Config
from ..data.batching.pack import Pack
from ..distributed.world import World
from ..model.objective import Objective
from ..model.parameters import DTYPES, trained
from ..schedule import Plan
from ..state import Counters, Kind, Slice
from . import base
from .base import Update
from .buckets import GradientBuckets
from .loss_scale import LossScale


class ReplicatedEngine:
    """Also the base of the FSDP2 engine, which places the weights and reduces the gradients in its own way."""

    def __init__(self, objective: Objective, config: Config, plan: Plan, world: World) -> None:
        self.replica = (world.rank, world.size)
        self._objective, self._world, self._max_norm = objective, world, plan.max_grad_norm
        self._dtype = DTYPES[config.precision]
        self._scaler = LossScale() if config.fp16 else None
        self._buckets: GradientBuckets | None = None
        self._place()
        self._parameters = trained(objective.model)
        self._optimizer = base.make_adamw(objective.model, plan)
        base.create_moments(self._optimizer, list(self._parameters.values()))

    def _place(self) -> None:
        """Every rank has loaded the same weights, so none are sent."""
        self._cast(self._objective, self._world.device)
        self._objective.to(self._world.device)
        if self._world.size > 1:
            self._buckets = GradientBuckets(trained(self._objective.model).values(), self._world.size)

    def _cast(self, module: nn.Module, device: torch.device | None) -> None:
        for parameter in module.parameters():
            if parameter.is_floating_point() and type(parameter) is nn.Parameter:
                dtype = torch.float32 if parameter.requires_grad else self._dtype
                # A weight that trains must not stay mapped from its file, which could change under it.
                parameter.data = parameter.data.to(device, dtype, copy=parameter.requires_grad)

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self._world.device.type, self._dtype, self._dtype != torch.float32, cache_enabled=False)

    def _local(self, tensor: torch.Tensor) -> tuple[int, torch.Tensor]:
        """Where this rank's part of a tensor starts, and that part."""
        return 0, tensor

    def keep(self, weights: bool, gradients: bool) -> None:
        """Replicas have nothing to gather, and always reduce once a step."""

    def backward(self, pack: Pack, weight: float, last: bool) -> torch.Tensor:
        factor = weight * self._world.size * (self._scaler.scale if self._scaler else 1)  # Ranks are averaged.
        if self._buckets and last:
            self._buckets.expect_last_backward()
        with self._autocast():
            loss = self._objective(pack.to(self._world.device), factor)
        (loss * factor).backward()
        return loss.detach() * weight

    def send_gradients(self) -> None:
        """Send what the step's passes have not, as after a failure. Until then, other ranks' GPUs may be held up."""
        if self._buckets:
            self._buckets.send_rest()

    def discard(self) -> None:
        """Drop the step's gradient so far, after a failure on any rank. Every rank must call this."""
        if self._buckets:
            self._buckets.finish()  # Other ranks may have sent theirs, and would wait for this one's.
        self._zero_gradients()

    def _zero_gradients(self) -> None:
        if self._buckets:
            self._buckets.zero()
        else:
            self._optimizer.zero_grad()

    def update(self, loss: torch.Tensor, rate: float) -> Update:
        if self._buckets:
            self._buckets.finish()
        gradients = []
        for parameter in self._parameters.values():
            if parameter.grad is None:  # torch would skip it, while DeepSpeed decays it and counts the step.
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(self._local(parameter.grad)[1])
        square = torch.nn.utils.get_total_norm(gradients).square().to(loss.device) / self.replica[1]
        total, square = self._world.sum(torch.stack([loss, square])).tolist()  # The one wait for the device.
        scale = self._scaler.scale if self._scaler else 1.0
        norm = math.sqrt(square) / scale if math.isfinite(total) else math.nan
        if math.isfinite(norm):
            clip = min(self._max_norm / (norm + 1e-6), 1.0) if self._max_norm else 1.0
            if clip != scale:
                torch._foreach_mul_(gradients, clip / scale)
            for group in self._optimizer.param_groups:
                group["lr"] = rate
            self._optimizer.step()
        if self._scaler and math.isfinite(total):
            self._scaler.update(overflow=not math.isfinite(norm))
        self._zero_gradients()
        return Update(total, norm)

    def infer(self, work: Pack | Callable[[], torch.Tensor]) -> torch.Tensor:
        with self._autocast():
            return base.infer(self._objective, lambda: self._objective(work))

    def slices(self, kind: Kind) -> Iterator[Slice]:
        for name, parameter in self._parameters.items():
            start, values = self._local(parameter if kind == "weight" else self._optimizer.state[parameter][kind])
            yield Slice(name, start, values.detach().view(-1))

    def counters(self) -> Counters:
        return Counters(base.adam_step(self._optimizer), asdict(self._scaler) if self._scaler else None)

    def restored(self, counters: Counters) -> None:
        base.set_adam_step(self._optimizer, counters.adam_step)
        if self._scaler and counters.loss_scale:
            self._scaler = LossScale(counters.loss_scale["scale"], counters.loss_scale.get("clean_steps", 0))

    def close(self) -> None:
        self._optimizer.state.clear()
        if self._buckets:
            self._buckets.close()
