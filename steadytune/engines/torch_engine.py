"""What the engines that are built on torch alone have in common: the step, the loss scale and the optimizer."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import nn

from ..config import Config
from ..data.batching.pack import Pack
from ..distributed.world import World
from ..model.objective import Objective
from ..model.parameters import DTYPES, trainable_parameters
from ..schedule import Plan
from ..state import Counters, Kind, Slice
from . import interface
from .interface import Engine, Update, move_and_cast, smallest_loss_scale_error
from .layout import Layout

_WINDOW = 1000  # Steps without an overflow, after which the loss scale doubles.


@dataclass
class LossScale:
    """Dynamic loss scaling for fp16, by DeepSpeed's rule, so that its state moves between engines."""

    scale: float = 2.0**16
    clean_steps: float = 0  # Since the last overflow.

    def update(self, overflow: bool) -> None:
        """Halve the scale after an overflow, and double it after a long enough run of steps without one."""
        if overflow:
            if self.scale <= 1:
                raise smallest_loss_scale_error()
            self.scale, self.clean_steps = self.scale / 2, 0
            return
        if self.clean_steps and self.clean_steps % _WINDOW == 0:
            self.scale *= 2
        self.clean_steps += 1


class TorchEngine(Engine):
    def __init__(self, objective: Objective, config: Config, plan: Plan, world: World, layout: Layout) -> None:
        self._objective, self._config, self._world, self._layout = objective, config, world, layout
        self._max_norm = plan.max_grad_norm
        self._scaler = LossScale() if config.fp16 else None
        optimizer = layout.optimizer(config)
        self._dtype, self._trained_dtype = DTYPES[config.precision], optimizer.weight_dtype(config.precision)
        originals = interface.rounded_by(self._trained_dtype, trainable_parameters(objective.model))
        self._place()
        self._parameters = trainable_parameters(objective.model)
        self._optimizer = optimizer(self._parameters, plan, self._local)
        if config.fused_kernels and world.device.type == "cuda" and not layout.offload_optimizer:
            self._optimizer.compile(world)
        interface.write_weights(self.slices("weight"), originals)

    @abstractmethod
    def _place(self) -> None:
        """Put the model on the device with `_cast`, and set `replica`."""

    @abstractmethod
    def _local(self, tensor: torch.Tensor) -> tuple[int, torch.Tensor]:
        """Return the offset of this rank's shard in the flattened tensor, and that shard."""

    def _autocast(self) -> AbstractContextManager[Any]:
        return nullcontext()  # FSDP2 gathers the weights in the compute dtype.

    def _cast(self, module: nn.Module) -> None:
        """Move the parameters to the device: trained ones in the optimizer's dtype, the rest in the compute dtype."""
        for parameter in module.parameters():
            if parameter.is_floating_point() and type(parameter) is nn.Parameter:
                dtype = self._trained_dtype if parameter.requires_grad else self._dtype
                # A weight that trains must not stay mapped from its file, which could change under it.
                parameter.data = move_and_cast(parameter.data, self._world.device, dtype, copy=parameter.requires_grad)

    def backward(self, pack: Pack, weight: float, last: bool) -> torch.Tensor:
        """Run a micro-batch forward and backward, accumulating its gradient, and return `weight` times its loss."""
        return self._pass(pack.to(self._world.device), self._factor(weight)) * weight

    def _factor(self, weight: float) -> float:
        """Return the loss's multiplier for backward: `weight`, the loss scale, and the ranks, which are averaged."""
        return weight * self._world.size * (self._scaler.scale if self._scaler else 1)

    def _pass(self, pack: Pack, factor: float = 1.0) -> torch.Tensor:
        """Accumulate `factor` times the gradient of a pack that is on the device, and return its loss."""
        with self._autocast():
            loss = self._objective(pack, factor)
        (loss * factor).backward()
        return loss.detach()

    def _gradients(self) -> list[torch.Tensor]:
        """Return the tensors that hold this rank's part of the gradient."""
        gradients = []
        for parameter in self._parameters.values():
            if parameter.grad is None:  # torch would skip it, while DeepSpeed decays it and counts the step.
                parameter.grad = torch.zeros_like(parameter, dtype=torch.float32)
            gradients.append(self._local(parameter.grad)[1])
        return gradients

    def _zero_gradients(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None

    def update(self, loss: torch.Tensor, learning_rate: float) -> Update:
        """Clip the gradient and step the optimizer, unless the loss or gradient is not finite. Return loss and norm."""
        gradients = self._gradients()
        square = torch.nn.utils.get_total_norm(gradients).square().to(loss.device) / self.replica[1]
        total, square = self._world.all_reduce_sum(torch.stack([loss, square])).tolist()  # The one wait for the device.
        scale = self._scaler.scale if self._scaler else 1.0
        norm = math.sqrt(square) / scale if math.isfinite(total) else math.nan
        if math.isfinite(norm):
            clip = min(self._max_norm / (norm + 1e-6), 1.0) if self._max_norm else 1.0
            self._optimizer.step(learning_rate, clip / scale)
        if self._scaler and math.isfinite(total):
            self._scaler.update(overflow=not math.isfinite(norm))
        self._zero_gradients()
        return Update(total, norm)

    def infer(self, work: Pack | Callable[[], torch.Tensor]) -> torch.Tensor:
        with self._autocast():
            return interface.infer(self._objective, lambda: self._objective(work))

    def slices(self, kind: Kind) -> Iterator[Slice]:
        """Yield this rank's shard of each trained parameter's weight or Adam moment, to read or to write."""
        return (self._optimizer.slice(kind, name) for name in self._parameters)

    def counters(self) -> Counters:
        return Counters(self._optimizer.steps, asdict(self._scaler) if self._scaler else None)

    def finish_restore(self, counters: Counters) -> None:
        self._optimizer.steps = counters.adam_step
        if self._scaler and counters.loss_scale:
            self._scaler = LossScale(counters.loss_scale["scale"], counters.loss_scale.get("clean_steps", 0))

    def close(self) -> None:
        self._optimizer.close()
