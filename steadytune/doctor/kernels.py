"""Checks the kernels on this device: each against its reference, and their speed in the blocks of a 7B model."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ..data.batching.pack import make_pack
from ..data.examples import Example
from ..distributed.world import World
from ..model.checks.agreement import Disagreement
from ..model.checks.forward import check_kernel, choose_kernel
from ..model.checks.fusion import applicable_kernels, check_fused_kernel, verified_kernels
from ..model.families import PLAIN_MODEL_TYPE
from ..model.kernels import attention, fused
from ..model.kernels.attention import Call, Kernel, Options
from ..model.objective import ForwardMode, Objective
from ..model.parameters import DTYPES
from ..model.transform import replace_forwards
from .engines import half_precision, tiny_model
from .findings import Finding, Report
from .machine import installed_version, seconds_for

# A key head for each head, then grouped heads under a sliding window.
_CALLS = (Call(4, 4, 128, 128, Options(128**-0.5)), Call(4, 2, 64, 64, Options(64**-0.5, window=9)))
_FALLS_BACK = "Runs leave this kernel out, so they are right and slower."
_TRITON_FIX = "Triton needs a C compiler, Python's headers, and the version of triton that torch asks for."
_TORCH_FIX = "Reinstall the torch of requirements.txt."
_FLASH_FIX = "Build flash-attn for this torch: pip install --force-reinstall --no-deps --no-build-isolation flash-attn"
SPEED_FIX = "This needs about 5 GB of GPU memory. See with nvidia-smi whether another process holds it."
_TIMED_BLOCKS, _EXAMPLES = 2, 2
_VOCABULARY = 128  # So small that the embedding and the head take no time.
_SLOW_RANK = 0.8  # Of the fastest rank's speed.


class Shape(NamedTuple):
    hidden: int
    inner: int
    heads: int
    blocks: int
    length: int  # Of an example.

    @property
    def block_flops(self) -> int:
        """Return a block's FLOPs for one token, forward and backward. On average it attends to half its example."""
        weights = 4 * self.hidden**2 + 3 * self.hidden * self.inner
        return 6 * weights + 6 * self.hidden * self.length


SHAPES = {"cuda": Shape(hidden=4096, inner=11008, heads=32, blocks=32, length=2048)}  # A CPU would take minutes.


def check_kernels(report: Report) -> None:
    """Report whether each fused kernel and attention kernel matches its reference on this device."""
    device = report.world.device
    half = half_precision(device)
    triton = fused.uses_triton(device)
    for name in (name for name in fused.KERNELS if name != fused.EXPERTS):  # That one needs a mixture to try.
        model = tiny_model(32000, "gelu_pytorch_tanh" if name == fused.GEGLU else "silu")
        check = partial(check_fused_kernel, name, model, device)
        fix = f"{_FALLS_BACK} {_TRITON_FIX if triton else _TORCH_FIX}"
        label = f"Kernel: {name} ({'Triton' if triton and name != fused.LINEAR else 'torch'})"
        report.check(label, partial(_in_each, ["fp32", half], check), fix)

    def report_attention(name: str, kernel: Kernel, precisions: list[str], fix: str) -> None:
        checks = [partial(check_kernel, kernel, call, device) for call in _CALLS]
        report.check(f"Attention: {name}", partial(_in_each, precisions, *checks), fix)

    report_attention("SDPA", attention.per_segment, ["fp32", half], _TORCH_FIX)
    if device.type != "cuda" or half != "bf16":  # The GPUs that have bf16 are those that have these two kernels.
        report.add("Attention: variable-length kernels", Finding("skipped", "they need a GPU, Ampere or newer"))
        return
    report_attention("torch's varlen", attention.torch_varlen, [half], f"{_FALLS_BACK} {_TORCH_FIX}")
    if installed_version("flash-attn"):
        report_attention("flash-attn", attention.flash, [half], f"{_FALLS_BACK} {_FLASH_FIX}")
    else:
        report.add("Attention: flash-attn", Finding("skipped", "it is not installed"))


def _in_each(precisions: list[str], *checks: Callable[[torch.dtype], None]) -> Finding:
    """Run `checks` in each precision. Return an "ok" finding, or raise with the precision that failed."""
    for precision, check in product(precisions, checks):
        try:
            check(DTYPES[precision])
        except Disagreement as disagreement:
            raise Disagreement(f"wrong results in {precision}: {disagreement}") from None
    return Finding("ok", f"outputs and gradients match the reference in {' and '.join(precisions)}")


def check_speed(world: World) -> Finding:
    """Time a 7B model's blocks on each GPU, and return the slowest rank's figures, as a warning if it lags."""
    if world.device.type not in SHAPES:
        return Finding("skipped", "it needs a GPU")
    shape, precision = SHAPES[world.device.type], half_precision(world.device)
    with world.fail_together():
        own = _measure(shape, world.device, DTYPES[precision])
    ranks = world.all_gather(own)
    speeds = [figures["tokens_per_second"] for figures in ranks]
    slowest = speeds.index(min(speeds))
    figures = ranks[slowest]
    detail = (
        f"{figures['tokens_per_second']:,.0f} tokens/s a rank through {shape.blocks} blocks in {precision}, "
        f"{figures['share_of_matrix_rate']:.0%} of the matmul rate of {figures['matrix_flops'] / 1e12:.3g} TFLOP/s"
    )
    if min(speeds) < _SLOW_RANK * max(speeds):
        fix = "Every step waits for this rank. Look at its GPU's clocks, heat and other processes with nvidia-smi."
        detail = f"rank {slowest} has {min(speeds) / max(speeds):.0%} of the best speed: {detail}"
        return Finding("warning", detail, fix, figures)
    return Finding("ok", detail, figures=figures)


def _measure(shape: Shape, device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """Time a few blocks and a large matmul. Return tokens a second, the matmul's FLOP/s, and the share reached."""
    objective, tokens = _blocks(shape, device, dtype), _EXAMPLES * shape.length
    rows = np.random.default_rng(0).integers(_VOCABULARY, size=(_EXAMPLES, shape.length))
    pack = make_pack([Example(0, row, row) for row in rows], share=False).to(device)

    def forward_and_backward() -> None:
        objective.zero_grad()
        (objective(pack, 1 / tokens) / tokens).backward()

    block_seconds = seconds_for(forward_and_backward, device) / _TIMED_BLOCKS
    left = torch.randn(tokens, shape.hidden, device=device, dtype=dtype)
    right = torch.randn(shape.inner, shape.hidden, device=device, dtype=dtype)
    matrix_flops = 2 * tokens * shape.hidden * shape.inner / seconds_for(lambda: left @ right.t(), device)
    return {
        "tokens_per_second": tokens / (block_seconds * shape.blocks),
        "matrix_flops": matrix_flops,
        "share_of_matrix_rate": tokens * shape.block_flops / block_seconds / matrix_flops,
    }


def _blocks(shape: Shape, device: torch.device, dtype: torch.dtype) -> Objective:
    """Build a random model with a few blocks of `shape`, on the kernels that a run would use on this device."""
    settings = AutoConfig.for_model(
        PLAIN_MODEL_TYPE,
        vocab_size=_VOCABULARY,
        hidden_size=shape.hidden,
        intermediate_size=shape.inner,
        num_attention_heads=shape.heads,
        num_hidden_layers=_TIMED_BLOCKS,
    )
    with device:
        model = AutoModelForCausalLM.from_config(settings, dtype=dtype).train()
    size, alone = settings.head_dim, World(device=device)
    call = Call(shape.heads, shape.heads, size, size, Options(size**-0.5))
    kernel = choose_kernel(bool(installed_version("flash-attn")), [call], alone, dtype)
    kernels = verified_kernels(model, applicable_kernels(model, device), alone, dtype)
    mode = ForwardMode(packed=True, kernel=kernel, fused=kernels)
    replace_forwards(model, mode, device)
    return Objective(model, mode)
