"""Each kernel against its reference, by the checks that a run makes as it starts."""

from collections.abc import Callable
from functools import partial

import torch

from ..model.checks.agreement import Disagreement
from ..model.checks.attention import check_kernel
from ..model.checks.fusion import check_fused_kernel
from ..model.kernels import attention, fused
from ..model.kernels.attention import Call, Kernel, Options
from ..model.parameters import DTYPES
from .findings import Finding, Report
from .machine import installed_version
from .sample import half_precision, tiny_model

# A key head for each head, then grouped heads under a sliding window.
_CALLS = (Call(4, 4, 128, 128, Options(128**-0.5)), Call(4, 2, 64, 64, Options(64**-0.5, window=9)))
_FALLS_BACK = "Runs leave this kernel out, so they are right and slower."
_TRITON_FIX = "Triton needs a C compiler, Python's headers, and the version of triton that torch asks for."
_TORCH_FIX = "Reinstall the torch of requirements.txt."
_FLASH_FIX = "Build flash-attn for this torch: pip install --force-reinstall --no-deps --no-build-isolation flash-attn"


def check_kernels(report: Report) -> None:
    device = report.world.device
    half = half_precision(device)
    triton = fused.uses_triton(device)
    for name in (name for name in fused.KERNELS if name != fused.EXPERTS):  # That one needs a mixture to try.
        model = tiny_model(32000, "gelu_pytorch_tanh" if name == fused.GEGLU else "silu")
        check = partial(check_fused_kernel, name, model, device)
        fix = f"{_FALLS_BACK} {_TRITON_FIX if triton else _TORCH_FIX}"
        label = f"Kernel: {name} ({'Triton' if triton and name != fused.LINEAR else 'torch'})"
        report.check(label, partial(_in_each, ["fp32", half], check), fix)

    def check_attention(name: str, kernel: Kernel, precisions: list[str], fix: str) -> None:
        report.check(f"Attention: {name}", partial(_in_each, precisions, partial(_attend, kernel, device)), fix)

    check_attention("SDPA", attention.per_segment, ["fp32", half], _TORCH_FIX)
    if device.type != "cuda" or half != "bf16":  # The GPUs that have bf16 are those that have these two kernels.
        report.add("Attention: variable-length kernels", Finding("skipped", "they need a GPU, Ampere or newer"))
        return
    check_attention("torch's varlen", attention.torch_varlen, [half], f"{_FALLS_BACK} {_TORCH_FIX}")
    if installed_version("flash-attn"):
        check_attention("flash-attn", attention.flash, [half], f"{_FALLS_BACK} {_FLASH_FIX}")
    else:
        report.add("Attention: flash-attn", Finding("skipped", "it is not installed"))


def _attend(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> None:
    for call in _CALLS:
        check_kernel(kernel, call, device, dtype)


def _in_each(precisions: list[str], check: Callable[[torch.dtype], None]) -> Finding:
    for precision in precisions:
        try:
            check(DTYPES[precision])
        except Disagreement as disagreement:
            raise Disagreement(f"wrong results in {precision}: {disagreement}") from None
    return Finding("ok", f"outputs and gradients match the reference in {' and '.join(precisions)}")
