"""What a run's steps ask of a rank, learned by sizing a few of them at each micro-batch size."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..data.batching.batches import Batcher
from ..data.batching.pack import Pack, make_pack
from ..data.batching.plan import step_examples
from ..data.examples import Example
from ..schedule import Plan
from .choice import Split

_SAMPLED_STEPS, _SAMPLED_EXAMPLES = 8, 1024  # At most, though one step is always sized.
_SPARE = 1.3  # Budgets go this far past the sampled steps, for the longer steps that were not sampled.
_MOST_TOKENS = 1 << 17  # No device gains from a larger micro-batch.


@dataclass(frozen=True)
class StepShape:
    splits: list[Split]
    longest: int
    keys_per_token: float  # Above 1 where examples share prefixes, whose keys are copied for each of them.
    highest_id: int

    def stand_in(self, tokens: int) -> Pack:
        """A micro-batch of about `tokens` that needs as much memory as any real one, and whose gradient is zero.

        Its examples are as long as the longest, are supervised throughout, and share as much as any do.
        """
        draw, examples = np.random.default_rng(0), []
        sharers = math.ceil(self.keys_per_token) - 1
        for start in range(0, tokens, self.longest):
            ids = draw.integers(self.highest_id + 1, size=max(min(self.longest, tokens - start), 2))
            examples.append(ids)
            for _ in range(sharers):
                shared = min(int(len(ids) * (self.keys_per_token - 1) / sharers), len(ids) - 2)
                examples.append(np.append(ids[:shared], draw.integers(self.highest_id + 1, size=2)))
        pack = make_pack([Example(0, ids, ids) for ids in examples], share=sharers > 0)
        return replace(pack, counts=pack.counts * 0, rows=[], supervised=[0] * len(examples))


def measure_steps(batcher: Batcher, plan: Plan) -> StepShape:
    """Size the first steps at each budget. Every rank looks at rank 0's share, so that they all find the same."""
    batcher = replace(batcher, rank=0)
    count = max(min(_SAMPLED_STEPS, _SAMPLED_EXAMPLES // plan.global_batch, plan.total_steps), 1)
    groups = batcher.examples.groups if plan.shuffle_by_row else None
    steps = [step_examples(plan.examples, plan.global_batch, plan.order_seed, step, groups) for step in range(count)]
    longest = int(batcher.examples.lengths.max())
    most = longest * math.ceil(plan.global_batch / batcher.balancer.ranks) if batcher.packs_examples else longest
    candidates = list(budgets(longest, most))
    sizes = np.array([batcher.sizes(indices, candidates) for indices in steps])  # (steps, fields of Sizes, budgets)
    splits, keys_per_token = [], 1.0
    for tokens, (micro_batches, computed, most_tokens, most_keys) in zip(candidates, sizes.T, strict=True):
        splits.append(Split(tokens, float(micro_batches.mean()), float(computed.mean())))
        keys_per_token = max(keys_per_token, int(most_keys.max()) / tokens)
        if micro_batches.max() == 1 and tokens >= _SPARE * most_tokens.max():
            break
    highest_id = max(1, *(int(batcher.examples[index].input_ids.max()) for index in np.concatenate(steps)))
    return StepShape(splits, longest, keys_per_token, highest_id)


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
