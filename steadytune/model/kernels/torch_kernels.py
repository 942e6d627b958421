"""The fused kernels on a CPU: `plain_kernels`, saving only their inputs for the backward pass, as Triton's do.

The memory estimate counts on that.
"""

from functools import partial

from torch.utils.checkpoint import checkpoint

from . import plain_kernels

_recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)

rms_norm = partial(_recomputed, plain_kernels.rms_norm)
swiglu = partial(_recomputed, plain_kernels.swiglu)
geglu = partial(_recomputed, plain_kernels.geglu)
rotary = plain_kernels.rotary  # It saves only the angles as it is.
