"""fp32 values in fewer bytes. What has been decoded encodes to the same again, so a checkpoint loses nothing."""

import math
from dataclasses import dataclass

import torch

from ..state import Encoding, zeros

_QUIET_NAN = 0x7FC00000
# A block whose values are all below this is dropped. It is far below Adam's epsilon, and the smaller codes of such a
# block would be subnormal numbers, which lack the digits to encode back.
_NEGLIGIBLE = 1e-27


class SplitWeight(Encoding):
    """The upper 24 bits of an fp32 number: the nearest bf16 number, which the model computes with, and a remainder."""

    def decode(self, tensors: tuple[torch.Tensor, ...]) -> torch.Tensor:
        rounded, remainder = tensors
        return rounded.float().view(torch.int32).add_(remainder.int(), alpha=256).view(torch.float32)

    def encode(self, values: torch.Tensor, offset: float | torch.Tensor) -> tuple[torch.Tensor, ...]:
        # Adding to a float's bits raises its magnitude, and carries into the exponent. CUDA's NaN would overflow.
        bits = values.view(torch.int32).clamp(max=_QUIET_NAN)
        bits.add_(torch.as_tensor(offset * 256).int()).bitwise_right_shift_(8)
        remainder = bits.to(torch.int8)  # The last byte, as a number from -128 to 127.
        rounded = bits.add_(128).bitwise_right_shift_(8).to(torch.int16).view(torch.bfloat16)
        return rounded, remainder


@dataclass(frozen=True)
class ScaledBlocks(Encoding):
    """A byte for each value, and each block's largest magnitude in fp32.

    A byte stands for a root of the value's share of that magnitude, so that small values keep some precision too.
    """

    dtype: torch.dtype
    square_roots: int
    least_code: int = 0

    def decode(self, tensors: tuple[torch.Tensor, ...]) -> torch.Tensor:
        codes, largest = tensors
        shares = codes.float().div_(torch.iinfo(self.dtype).max)
        for _ in range(self.square_roots):
            shares.mul_(shares.abs() if self.dtype.is_signed else shares)
        return shares.mul_(largest)

    def encode(self, values: torch.Tensor, offset: float | torch.Tensor) -> tuple[torch.Tensor, ...]:
        top, shares = torch.iinfo(self.dtype).max, values.abs()
        largest = shares.amax(dim=1, keepdim=True)
        shares.div_(largest.clamp(min=_NEGLIGIBLE))
        for _ in range(self.square_roots):
            shares.sqrt_()
        codes = shares.mul_(top).add_(offset).clamp_(self.least_code, top)
        if self.dtype.is_signed:
            codes.copysign_(values)
        return codes.to(self.dtype), largest.masked_fill_(largest < _NEGLIGIBLE, 0)  # The cast cuts toward zero.

    def zeros(self, count: int, block: int, device: torch.device) -> tuple[torch.Tensor, ...]:
        blocks = count // block
        return zeros((blocks, block), self.dtype, device), zeros((blocks, 1), torch.float32, device)


def block_size(shape: torch.Size, least: int) -> int:
    """The smallest part of a row that divides it and has `least` elements, or else the row.

    FSDP2 shards between rows, so such blocks are the same on any number of ranks.
    """
    row = math.prod(shape[1:])
    return next((size for size in range(least, row) if row % size == 0), row)
