"""The sizes that a memory plan rests on are those of real packs, though it makes none."""

from dataclasses import replace

import numpy as np
import pytest

from steadytune.data.batching.plan import Batcher, RankBalancer, step_examples
from steadytune.data.examples import Example
from steadytune.memory.plan import measure_steps
from steadytune.schedule import new_plan
from tests.support.examples import InMemory, random_examples


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(("packed", "share"), [(False, False), (True, False), (True, True)])
def test_the_shape_is_that_of_the_packs(config, monkeypatch, ranks, packed, share):
    examples = InMemory(random_examples(np.random.default_rng(0), 96))
    examples.groups = None
    batcher = Batcher(examples, RankBalancer.for_model(ranks, int(packed), 32), ranks - 1, share)
    plan = new_plan(replace(config, max_steps=4), 96, ranks, {"global_batch": 24})
    with monkeypatch.context() as patch:
        patch.delattr("steadytune.data.batching.plan.make_pack")
        shape = measure_steps(batcher, plan)

    steps = [step_examples(96, 24, plan.order_seed, step) for step in range(4)]
    for split in shape.splits:
        first_rank = replace(batcher.resized(split.tokens), rank=0)
        packs = [pack for indices in steps for pack in first_rank.batch(indices).packs]
        assert split.micro_batches == len(packs) / 4
        assert split.computed == pytest.approx(
            sum(len(pack.input_ids) for pack in packs) / 4, rel=0.1 if share else 0.02
        )
        assert max(sum(pack.key_lengths) for pack in packs) <= 1.1 * shape.keys_per_token * split.tokens
        assert max(pack.input_ids.max() for pack in packs) <= shape.highest_id
    assert (shape.keys_per_token > 1) == share
    assert shape.splits[-1].micro_batches == 1 if packed else len(shape.splits) == 1


def test_a_repeated_example_has_neither_tokens_nor_keys():
    ids = np.arange(21)
    batcher = Batcher(InMemory([Example(0, ids, ids)] * 3), RankBalancer.for_model(1, 1, 32), 0, share=True)
    sizes = batcher.sizes(np.arange(3), [64])
    assert (sizes.micro_batches, sizes.tokens, sizes.most_keys) == ([1], [20], [20])
