"""AdamW in about 9 bytes a parameter: 8-bit moments and, with --bf16, a bf16 weight with an 8-bit remainder.

The gradient stays fp32, so accumulation and clipping are exact. An update decodes one piece of the state at a time,
takes AdamW's step on it, and encodes it again. On a GPU that is one compiled kernel. What has been decoded encodes to
the same bytes again, so a checkpoint loses nothing.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ..config.hardware import Precision
from ..distributed.world import World
from ..model.checks.agreement import agree, passes
from ..model.kernels.compiling import compiled
from ..schedule import Plan
from ..state import KINDS, Encoding, Kind, Slice
from .optimizer import Cost, Local, Optimizer, takes_weight_decay

PIECE = {"cpu": 1 << 18, "cuda": 1 << 24}  # Elements. A CPU gains from its cache, and a GPU from fewer launches.
_COMPILED_PIECE = 1 << 26
_BLOCK = 128
_SHORTEST_ROW = 16  # With shorter rows, as norms and biases have, a block's scale would save little.
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_BELOW_ONE = 1 - 2**-24  # The last fp32 number before 1.
_CHECKED_BLOCKS = 1000
_CODE_ROUNDING = 0.02  # A compiled kernel rounds its last bit otherwise, which moves a few values by one code.
_QUIET_NAN = 0x7FC00000
# A block whose values are all below this is dropped. It is far below Adam's epsilon, and the smaller codes of such a
# block would be subnormal numbers, which lack the digits to encode back.
_NEGLIGIBLE = 1e-27


class _SplitWeight(Encoding):
    """The upper 24 bits of an fp32 number: the nearest bf16 number, which the model computes with, and a remainder."""

    def decode(self, tensors: tuple[torch.Tensor, ...]) -> torch.Tensor:
        """Return fp32 weights from their bf16 values and int8 remainders."""
        rounded, remainder = tensors
        return rounded.float().view(torch.int32).add_(remainder.int(), alpha=256).view(torch.float32)

    def encode(self, values: torch.Tensor, offset: float | torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Split fp32 weights into bf16 values and int8 remainders."""
        # Adding to a float's bits raises its magnitude, and carries into the exponent. CUDA's NaN would overflow.
        bits = values.view(torch.int32).clamp(max=_QUIET_NAN)
        bits.add_(torch.as_tensor(offset * 256).int()).bitwise_right_shift_(8)
        remainder = bits.to(torch.int8)  # The last byte, as a number from -128 to 127.
        rounded = bits.add_(128).bitwise_right_shift_(8).to(torch.int16).view(torch.bfloat16)
        return rounded, remainder


@dataclass(frozen=True)
class _ScaledBlocks(Encoding):
    """A byte for each value, and each block's largest magnitude in fp32.

    A byte stands for a root of the value's fraction of that magnitude, so that small values keep some precision too.
    """

    dtype: torch.dtype
    square_roots: int
    least_code: int = 0

    def decode(self, tensors: tuple[torch.Tensor, ...]) -> torch.Tensor:
        """Dequantize 8-bit codes and their blocks' scales into fp32."""
        codes, largest = tensors
        fractions = codes.float().div_(torch.iinfo(self.dtype).max)
        for _ in range(self.square_roots):
            fractions.mul_(fractions.abs() if self.dtype.is_signed else fractions)
        return fractions.mul_(largest)

    def encode(self, values: torch.Tensor, offset: float | torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Quantize (blocks, block size) fp32 values into 8-bit codes and a scale for each block."""
        top, fractions = torch.iinfo(self.dtype).max, values.abs()
        largest = fractions.amax(dim=1, keepdim=True)
        fractions.div_(largest.clamp(min=_NEGLIGIBLE))
        for _ in range(self.square_roots):
            fractions.sqrt_()
        codes = fractions.mul_(top).add_(offset).clamp_(self.least_code, top)
        if self.dtype.is_signed:
            codes.copysign_(values)
        return codes.to(self.dtype), largest.masked_fill_(largest < _NEGLIGIBLE, 0)  # The cast cuts toward zero.

    def zeros(self, count: int, block: int, device: torch.device) -> tuple[torch.Tensor, ...]:
        """Return the codes and the block scales that encode `count` zeros."""
        blocks = count // block
        codes = torch.zeros(blocks, block, dtype=self.dtype, device=device)
        return codes, torch.zeros(blocks, 1, dtype=torch.float32, device=device)


_MOMENTS: dict[Kind, _ScaledBlocks] = {
    "exp_avg": _ScaledBlocks(torch.int8, square_roots=2),
    # The update is divided by its root, so it is never rounded below 2e-10 of its block's largest.
    "exp_avg_sq": _ScaledBlocks(torch.uint8, square_roots=3, least_code=16),
}


def _block_size(shape: torch.Size) -> int:
    """Return the smallest divisor of a parameter's row length that is at least `_BLOCK`, or else that length.

    FSDP2 shards between rows, so such blocks are the same on any number of ranks.
    """
    row = math.prod(shape[1:])
    return next((size for size in range(_BLOCK, row) if row % size == 0), row)


class _Scalars(NamedTuple):
    """One step's hyperparameters. They reach `update` in one tensor, so that it compiles once for all steps."""

    gradient_scale: Any
    kept_weight: Any  # 1 - learning rate * weight decay
    new_mean: Any  # 1 - beta1
    new_square: Any  # 1 - beta2
    step_size: Any
    correction: Any  # The bias correction of the second moment's root.
    epsilon: Any
    offset: Any  # For rounding, as in `Encoding.encode`.


class LeanAdamW(Optimizer):
    name = "lean"

    def __init__(self, parameters: Mapping[str, nn.Parameter], plan: Plan, local: Local) -> None:
        super().__init__(parameters, plan, local)
        self._compiled: Callable[..., None] | None = None
        self._remainders: dict[str, torch.Tensor] = {}
        self._moments: dict[tuple[Kind, str], Slice] = {}
        for name, parameter in parameters.items():
            start, rows = local(parameter)
            if parameter.dtype == torch.bfloat16:
                self._remainders[name] = torch.zeros(rows.numel(), dtype=torch.int8, device=rows.device)
            block = _block_size(parameter.shape)
            for kind, encoding in _MOMENTS.items():
                if block < _SHORTEST_ROW:
                    moment = Slice(name, start, (rows.new_zeros(rows.numel(), dtype=torch.float32),))
                else:
                    moment = Slice(name, start, encoding.zeros(rows.numel(), block, rows.device), encoding)
                self._moments[kind, name] = moment

    @staticmethod
    def weight_dtype(precision: Precision) -> torch.dtype:
        return torch.bfloat16 if precision == "bf16" else torch.float32

    @staticmethod
    def cost(precision: Precision) -> Cost:
        moments = 2 * (1 + 4 / _BLOCK)
        if precision == "bf16":
            return Cost(weight=2, gradient=4, state=1 + moments)
        return Cost(weight=4, gradient=4, state=moments)

    def step(self, learning_rate: float, gradient_scale: float = 1.0) -> None:
        scalars: dict[bool, torch.Tensor] = {}
        for name, parameter in self._parameters.items():
            assert parameter.grad is not None
            start, gradient = self._local(parameter.grad)
            if (decay := takes_weight_decay(parameter)) not in scalars:
                scalars[decay] = self._scalars(learning_rate, gradient_scale, decay).to(gradient.device)
            state = [self.slice(kind, name) for kind in KINDS]
            size = _COMPILED_PIECE if self._compiled else PIECE[gradient.device.type]
            for piece in state[-1].pieces(size):  # A moment's blocks decide where to cut.
                parts = [whole.between(piece.start, piece.stop) for whole in state]
                own = gradient.view(-1)[piece.start - start : piece.stop - start]
                _update_slices(self._compiled or update, parts, own, scalars[decay])
        self.steps += 1

    def _scalars(self, learning_rate: float, gradient_scale: float, decay: bool) -> torch.Tensor:
        """Return the coming step's `_Scalars` as one fp32 tensor."""
        plan, count = self._plan, self.steps + 1
        # Rounding to the nearest would drop every change of less than half a unit, step after step. These offsets fill
        # the range from 0 to 1 evenly, so such changes add up. They depend on the step alone, and not on the layout.
        offset = (self.steps * _GOLDEN_RATIO + 0.5) % 1
        scalars = _Scalars(
            gradient_scale=gradient_scale,
            kept_weight=1 - learning_rate * plan.weight_decay if decay else 1.0,
            new_mean=1 - plan.adam_beta1,
            new_square=1 - plan.adam_beta2,
            step_size=learning_rate / (1 - plan.adam_beta1**count),
            correction=math.sqrt(1 - plan.adam_beta2**count),
            epsilon=plan.adam_epsilon,
            offset=min(offset, _BELOW_ONE),
        )
        return torch.tensor(scalars, dtype=torch.float32)

    def compile(self, world: World) -> None:
        kernel = compiled(update)
        if passes("the compiled update of the lean optimizer", partial(self._check, kernel), world):
            self._compiled = kernel

    def _check(self, kernel: Callable[..., None]) -> None:
        """Raise unless the compiled `kernel` matches `update`, on random state in each encoding that is in use."""
        by_encoding = {}
        for name in self._parameters:
            state = [self.slice(kind, name) for kind in KINDS]
            by_encoding[tuple((part.tensors[0].dtype, part.block) for part in state)] = state
        for state in by_encoding.values():
            first = state[-1].start
            like = [part.between(first, first + _CHECKED_BLOCKS * state[-1].block) for part in state]
            if len(like[0]):
                ours, plain = (self._random_update(function, like) for function in (kernel, update))
                for kind, mine, theirs in zip(KINDS, ours, plain, strict=True):
                    agree(f"change of {kind}", mine, theirs, _CODE_ROUNDING)

    def _random_update(self, function: Callable[..., None], like: list[Slice]) -> list[torch.Tensor]:
        """Apply the update `function` to seeded random state shaped as `like`, and return the change in each part."""
        device = like[0].tensors[0].device
        parts = [replace(part, tensors=tuple(map(torch.empty_like, part.tensors))) for part in like]
        draw = torch.Generator(device).manual_seed(0)
        weight, mean, root, gradient = torch.randn(4, len(like[0]), generator=draw, device=device)
        for part, values in zip(parts, (0.02 * weight, 0.1 * mean, 1e-3 * root.square()), strict=True):
            part.write(values)
        before = [part.read().clone() for part in parts]
        _update_slices(function, parts, gradient.clone(), self._scalars(1e-3, 0.5, decay=True).to(device))
        return [part.read() - old for part, old in zip(parts, before, strict=True)]

    def slice(self, kind: Kind, name: str) -> Slice:
        if kind != "weight":
            return self._moments[kind, name]
        start, rows = self._local(self._parameters[name])
        if name in self._remainders:
            return Slice(name, start, (rows.detach().view(-1), self._remainders[name]), _SplitWeight())
        return Slice(name, start, (rows.detach().view(-1),))

    def close(self) -> None:
        self._remainders.clear()
        self._moments.clear()


def _update_slices(
    function: Callable[..., None], parts: list[Slice], gradient: torch.Tensor, scalars: torch.Tensor
) -> None:
    """Call `update`, or its compiled version, on a weight and its moments, all viewed as (blocks, block size)."""
    shape = parts[-1].tensors[0].shape
    state = [tuple(each.view(shape[0], *[-1] * (len(shape) - 1)).detach() for each in part.tensors) for part in parts]
    gradient = gradient.view(shape).detach()
    function([part.encoding for part in parts], state, gradient, scalars)


def update(
    encodings: list[Encoding], state: list[tuple[torch.Tensor, ...]], gradient: torch.Tensor, scalars: torch.Tensor
) -> None:
    """Take AdamW's step in place. `state` has the tensors of the weight and of the two moments, under `encodings`."""
    scalar = _Scalars(*scalars.unbind())
    weight, mean, square = (encoding.decode(tensors) for encoding, tensors in zip(encodings, state, strict=True))
    gradient = gradient * scalar.gradient_scale
    mean = mean + (gradient - mean) * scalar.new_mean
    square = square + (gradient * gradient - square) * scalar.new_square
    weight = weight * scalar.kept_weight - scalar.step_size * mean / (
        square.sqrt() / scalar.correction + scalar.epsilon
    )
    for encoding, tensors, values in zip(encodings, state, (weight, mean, square), strict=True):
        for tensor, encoded in zip(tensors, encoding.encode(values, scalar.offset), strict=True):
            tensor.copy_(encoded)
