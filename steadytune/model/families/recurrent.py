"""The functions that transformers' recurrent and convolutional layers call, each with a version for packs.

A family is covered if its layers call nothing else across positions, which the start-up check finds out.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..kernels.attention import Packed
from ..kernels.matmul import compute_dtype
from ..kernels.spans import convolve, recur

DECAY = "A_log"  # The parameter that says how fast a recurrence forgets.
_CHUNK = 64  # For transformers' own recurrences, which pad each row to whole chunks. It does not change the result.


class Library(NamedTuple):
    """Where transformers finds a GPU kernel for a function."""

    name: str
    module: str
    compiles: bool  # Whether Triton compiles and tunes its kernels at their first call.


CONVOLUTION = Library("causal-conv1d", "causal_conv1d", compiles=False)
DELTA_RULE = Library("flash-linear-attention", "fla", compiles=True)
MAMBA = Library("mamba-ssm", "mamba_ssm", compiles=True)


def _convolution(
    function: Any, packed: Packed, /, inputs: torch.Tensor, weight: torch.Tensor, *positional: Any, **named: Any
) -> torch.Tensor:
    """Run transformers' causal convolution over a pack, without mixing examples. LFM2 needs nothing else."""
    reach = (weight.shape[-1] - 1) * named.get("dilation", 1)
    return convolve(lambda rows: function(rows, weight, *positional, **named), inputs, reach, packed)


def _gated_delta_rule(
    function: Any, packed: Packed, /, *heads: torch.Tensor, g: torch.Tensor, beta: torch.Tensor, **named: Any
) -> tuple[torch.Tensor, None]:
    """Run the gated delta rule over a pack, without mixing examples: for Qwen3.5, Qwen3-Next and OLMo hybrid."""
    on_kernel = DELTA_RULE.name in packed.fused
    if on_kernel:
        # Each combination of dtypes takes minutes to compile, so there is one, whatever the projections return.
        heads = tuple(each.to(compute_dtype(each)) for each in heads)  # A 4-bit layer ignores autocast.
        g, beta = g.float(), beta.to(compute_dtype(beta))

    def run(inputs: list[torch.Tensor], state: torch.Tensor | None, cu_seqlens: torch.Tensor | None) -> Any:
        options: dict[str, Any] = {"initial_state": state, "output_final_state": True, "cu_seqlens": cu_seqlens}
        if not on_kernel:
            options["chunk_size"] = math.gcd(inputs[0].shape[1], _CHUNK)
        return function(*inputs, **named | options)

    return recur(run, [*heads, g, beta], packed, takes_offsets=on_kernel), None


def _mamba2(function: Any, packed: Packed, /, *positional: torch.Tensor, **named: Any) -> torch.Tensor:
    """Run Mamba2's scan over a pack, without mixing examples: for Granite 4 H, Nemotron-H and Falcon-H1."""
    hidden, time_steps, decay, b, c = positional

    def run(inputs: list[torch.Tensor], state: torch.Tensor | None, _: torch.Tensor | None) -> Any:
        options: dict[str, Any] = {"initial_states": state, "return_final_states": True}
        if MAMBA.name not in packed.fused:
            options["chunk_size"] = math.gcd(inputs[0].shape[1], _CHUNK)
        return function(*inputs[:2], decay, *inputs[2:], **named | options)

    return recur(run, [hidden, time_steps, b, c], packed, takes_offsets=False)  # mamba-ssm's allow no initial states.


# For each function, its version for packs and its library. That version takes transformers' function, the pack, and
# then the layer's own arguments.
FUNCTIONS: dict[str, tuple[Callable[..., Any], Library]] = {
    "causal_conv1d_fn": (_convolution, CONVOLUTION),
    "torch_chunk_gated_delta_rule": (_gated_delta_rule, DELTA_RULE),
    "mamba2_chunk_scan": (_mamba2, MAMBA),
}

# mamba-ssm's kernels for a whole layer are never taken, packed or not. They read the projections' weights without
# calling those layers, so they would skip an adapter and misread 4-bit weights.
WHOLE_LAYER_FUNCTIONS = ("mamba2_split_conv1d_scan_combined", "mamba_inner_fn")
