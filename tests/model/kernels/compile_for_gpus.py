"""Compile every Triton kernel for GPUs that are not there, and print what was made, as JSON.

python -m tests.model.kernels.compile_for_gpus DTYPE...
"""

import json
import os
import sys

os.environ.pop("TRITON_INTERPRET", None)  # The tests' package sets it, and Triton reads it on import.

import torch
import triton
from triton.backends.compiler import GPUTarget


class AbsentGpu:
    """What Triton asks of a driver before it compiles."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability  # Triton keeps its compiled kernels by device.

    def get_current_stream(self, device):
        return None

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def launch_each(kernels, dtype):
    """Through the functions that training calls, so with its arguments, at Llama-3-8B's widths."""

    def tensor(*shape, dtype=dtype):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    angles = torch.zeros(16, 128, dtype=dtype)
    outputs = [
        kernels.rms_norm(tensor(16, 4096), tensor(4096), 1e-5, dtype),
        kernels.rms_norm(tensor(16, 4096, dtype=torch.float32), tensor(4096, dtype=torch.float32), 1e-5, dtype),
        kernels.rotary(tensor(16, 32, 128), angles, angles),
        kernels.rotary(tensor(16, 8, 256), angles, angles),
        kernels.swiglu(tensor(16, 14336), tensor(16, 14336)),
        kernels.geglu(tensor(16, 14336), tensor(16, 14336)),
    ]
    sum(output.sum() for output in outputs).backward()
    kernels.cross_entropy_(torch.zeros(2, 128256, dtype=dtype), torch.zeros(2, dtype=torch.int64), torch.ones(2))


def main():
    from steadytune.model.kernels import triton_kernels

    compiled = {name: set() for name, value in vars(triton_kernels).items() if isinstance(value, triton.JITFunction)}
    run = triton.JITFunction.run

    def compile_only(function, *arguments, warmup, **named):
        kernel = run(function, *arguments, warmup=True, **named)
        assert kernel.asm["cubin"].startswith(b"\x7fELF")
        compiled[function.__name__].add(kernel.metadata.target.arch)

    triton.JITFunction.run = compile_only
    for capability in (80, 90):
        triton.runtime.driver.set_active(AbsentGpu(capability))
        for name in sys.argv[1:]:
            launch_each(triton_kernels, getattr(torch, name))
        for column_scales in (None, torch.ones(1, 14336)) if capability >= 89 else ():
            triton_kernels.quantize_rows(torch.zeros(2, 14336, dtype=torch.bfloat16), column_scales)
    print(json.dumps({name: sorted(capabilities) for name, capabilities in compiled.items()}))


if __name__ == "__main__":
    main()
