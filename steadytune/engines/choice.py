"""How a step is cut up and what is kept meanwhile, chosen from costs by plain arithmetic.

A choice changes time and memory, and the result only by rounding. The costs may be measured or estimated.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..config import Config
from ..config.hardware import Precision
from ..model.parameters import DTYPES
from .layout import Layout

_FORWARD_SHARE = 1 / 3  # Of a block's arithmetic. This is what recomputing it adds.
_MOST_TOKENS = 1 << 17  # No device gains from a larger micro-batch.


@dataclass(frozen=True)
class Choice:
    tokens: int  # In a micro-batch. A longer example goes alone.
    recomputed: int  # How many blocks run again in the backward pass.
    keep_weights: bool = False  # Sharded weights are gathered once a step.
    keep_gradients: bool = False  # Gradients are reduced once a step.

    def __str__(self) -> str:
        parts = [f"micro-batches of up to {self.tokens:,} tokens", f"blocks recomputed: {self.recomputed}"]
        if self.keep_weights:
            parts.append("weights gathered once a step")
        if self.keep_gradients:
            parts.append("gradients reduced once a step")
        return "; ".join(parts)


class Split(NamedTuple):
    """What a rank's share of a step comes to, on average, in micro-batches of up to `tokens`."""

    tokens: int
    micro_batches: float
    computed: float  # Tokens. A shared prefix counts once in each micro-batch that has it.


@dataclass(frozen=True, kw_only=True)
class Costs:
    """Memory in bytes on one rank, and time in tokens' worth."""

    blocks: int
    fixed: float  # The peak with no tokens: the training state, buffers, and the process itself.
    token: float  # For each token, with every block recomputed.
    block: float  # For each block that is not recomputed,
    block_token: float  # and for each token in such a block.
    logit_token: float  # For each token, up to the `chunk_tokens` whose logits exist at one time.
    chunk_tokens: int
    weights: float  # Of keeping the weights gathered, or 0 where the engine has no such choice.
    gradients: float  # Of keeping the gradients unreduced, or 0 likewise.
    overhead: float  # The time that a micro-batch takes however small it is.

    def memory(self, choice: Choice) -> float:
        total = self.fixed + self.token * choice.tokens + self.logit_token * min(choice.tokens, self.chunk_tokens)
        total += (self.blocks - choice.recomputed) * (self.block + self.block_token * choice.tokens)
        if choice.keep_weights:
            total += self.weights
        if choice.keep_gradients:
            total += self.gradients
        return total

    def time(self, choice: Choice, split: Split) -> float:
        # The overhead is a few passes over the whole model, taken to cost alike: one to compute with it and, where
        # the engine shards, two to gather its weights and one to reduce its gradients.
        passes, passes_in_overhead = split.micro_batches, 1
        if self.weights:
            passes += 1 if choice.keep_weights else 2 * split.micro_batches
            passes_in_overhead += 2
        if self.gradients:
            passes += 1 if choice.keep_gradients else split.micro_batches
            passes_in_overhead += 1
        recomputing = _FORWARD_SHARE * choice.recomputed / max(self.blocks, 1)
        return split.computed * (1 + recomputing) + self.overhead * passes / passes_in_overhead

    def matching(self, choice: Choice, peak: float) -> "Costs":
        """These costs, with the fixed part moved so that `choice` comes to its measured `peak`."""
        return replace(self, fixed=self.fixed + peak - self.memory(choice))


def choose(costs: Costs, splits: Sequence[Split], room: float, recompute: bool = True) -> Choice:
    """The fastest choice that fits, or else the smallest. Without `recompute`, blocks recompute as a last resort."""
    times = {choice: costs.time(choice, split) for split in splits for choice in _choices(costs, split.tokens)}
    fitting = [choice for choice in times if costs.memory(choice) <= room]
    if not fitting:
        return Choice(min(split.tokens for split in splits), costs.blocks)
    if not recompute:
        fitting = [choice for choice in fitting if not choice.recomputed] or fitting

    def preference(choice: Choice) -> tuple[float, ...]:
        # Ties go against recomputation, which unlike a collective overlaps with nothing. Of two budgets that cut the
        # usual step alike, the larger also takes an unusually long step in fewer pieces.
        return round(times[choice], 6), choice.recomputed, choice.keep_gradients, -choice.tokens

    return min(fitting, key=preference)


def _choices(costs: Costs, tokens: int) -> Iterator[Choice]:
    for recomputed in range(costs.blocks + 1):
        yield Choice(tokens, recomputed)
        if costs.weights:
            yield Choice(tokens, recomputed, keep_weights=True)
        if costs.gradients:  # ZeRO-3 can hold a whole gradient only beside its whole weight.
            yield Choice(tokens, recomputed, keep_weights=bool(costs.weights), keep_gradients=True)


def smaller(choice: Choice, blocks: int, divisible: int) -> Choice | None:
    """What to try after `choice` has run out of memory, if anything is left to try.

    `divisible` is the size of the step's largest micro-batch, or 0 if that holds a single example.
    """
    if divisible:
        return replace(choice, tokens=max(min(choice.tokens, divisible) // 2, 1), keep_gradients=False)
    least = Choice(choice.tokens, blocks)
    return None if least == choice else least


def budgets(longest: int, most: int) -> Iterator[int]:
    """Micro-batch sizes worth trying, from the longest example up to `most` tokens, about a fifth apart."""
    yield longest
    for power in itertools.count():
        for tokens in (4 << power, 5 << power, 6 << power, 7 << power):
            if tokens > longest:
                if most > longest:
                    yield min(tokens, most)
                if tokens >= min(most, _MOST_TOKENS):
                    return


def even_splits(examples: int, length: int) -> list[Split]:
    """For a rank with `examples` examples a step, all of one length."""
    sizes = [count for count in range(1, examples + 1) if count == 1 or count * length <= _MOST_TOKENS]
    return [Split(count * length, math.ceil(examples / count), examples * length) for count in sizes]


def keepable(layout: Layout, precision: Precision, total: int, trained: int) -> tuple[int, int]:
    """`Costs.weights` and `Costs.gradients`, for a model of `total` parameters."""
    weights = total * DTYPES[precision].itemsize if layout.stage == 3 else 0
    # DeepSpeed would sum unreduced gradients in 16 bits, and the result would depend on the micro-batches.
    sums_in_fp32 = layout.engine == "fsdp" or precision == "fp32"
    gradients = 4 * trained if layout.stage >= 2 and sums_in_fp32 else 0
    return weights, gradients


def usable(device_type: str, capacity: float) -> float:
    """The bytes to plan with. A GPU's margin is for its allocator's gaps, and a CPU's for the heap's."""
    if device_type == "cuda":
        return capacity - max(0.08 * capacity, 1e9)
    return capacity - max(0.03 * capacity, 5e7)


def may_shard(config: Config, layout: Layout) -> bool:
    """Whether the engine is ours to choose. 4-bit weights cannot be sharded."""
    return config.fits and layout.ranks > 1 and not (config.deepspeed or config.fsdp or config.q_lora)
