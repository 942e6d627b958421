"""Which examples go into a step, a rank and a pack: seeded property tests."""

from collections import Counter

import numpy as np
import pytest

from steadytune.data.batching.pack import make_pack
from steadytune.data.batching.plan import KEYS_PER_TOKEN, Batcher, RankBalancer, step_examples
from steadytune.data.examples import Example
from tests.support.examples import InMemory, random_examples
from tests.support.rows import chat
from tests.support.tokenizers import trl_template


def predictions(examples):
    return Counter(
        (tuple(ids[:place]), labels[place])
        for _, ids, labels in examples
        for place in range(1, len(ids))
        if labels[place] != -100
    )


def predictions_in(pack):
    """What each supervised position sees and must predict, read from the pack's description alone."""
    keys = np.arange(len(pack.input_ids)) if pack.key_index is None else pack.key_index.numpy()
    contexts = []
    for queries, own in zip(pack.query_lengths, np.split(keys, pack.key_offsets[1:-1].tolist()), strict=True):
        assert own[-queries:].tolist() == list(range(len(contexts), len(contexts) + queries))
        assert pack.position_ids[own].tolist() == list(range(len(own)))
        contexts += [tuple(pack.input_ids[own[: end + 1]].tolist()) for end in range(len(own) - queries, len(own))]
    found = Counter()
    for source, target, count in zip(pack.sources.tolist(), pack.targets.tolist(), pack.counts.tolist(), strict=True):
        found[contexts[source], target] += count
    return +found


@pytest.mark.parametrize(("count", "batch"), [(1, 1), (17, 6), (45, 45), (121, 120)])
def test_each_example_is_seen_once_an_epoch(count, batch):
    steps = -(-count // batch)
    epochs = [
        np.concatenate([step_examples(count, batch, 7, epoch * steps + k) for k in range(steps)]) for epoch in (0, 1)
    ]
    assert [sorted(order) for order in epochs] == [list(range(count))] * 2
    assert count == 1 or epochs[0].tolist() != epochs[1].tolist()


def test_the_order_is_frozen():
    """Checkpoints store only the seed and the step, so this is part of their format."""
    assert step_examples(10, 10, 42, 0).tolist() == [4, 8, 1, 9, 3, 6, 0, 7, 2, 5]
    assert step_examples(10, 4, 42, 4).tolist() == [3, 9, 6, 0]


@pytest.mark.parametrize("seed", range(60))
def test_packs_hold_the_steps_predictions_within_the_budget(seed):
    draw = np.random.default_rng(seed)
    examples = random_examples(draw, draw.integers(1, 40))
    ranks, per_device, share = draw.integers(1, 6), draw.integers(1, 4), bool(seed % 3)
    balancer = RankBalancer(ranks, 40 * per_device, 100)
    batches = [Batcher(examples, balancer, rank, share).batch(np.arange(len(examples))) for rank in range(ranks)]
    packs = [pack for batch in batches for pack in batch.packs]
    assert len({len(batch.packs) for batch in batches}) == 1
    assert sorted(row for pack in packs for row in pack.rows) == list(range(len(examples)))
    assert sum(map(predictions_in, packs), Counter()) == predictions(examples)
    assert sum(pack.counts.sum() for pack in packs) == batches[0].terms
    assert max(len(pack.input_ids) for pack in packs) <= balancer.budget
    assert max(sum(pack.key_lengths) for pack in packs) <= KEYS_PER_TOKEN * balancer.budget


def test_a_common_prefix_is_computed_once():
    prefix = np.arange(100)
    rows = [np.concatenate([prefix, [200 + row, 1, 2, 3]]) for row in range(8)]
    pack = make_pack([Example(row, ids, ids) for row, ids in enumerate(rows)], share=True)
    assert len(pack.input_ids) == 100 + 8 * 3


def test_a_step_that_would_save_little_shares_nothing():
    draw = np.random.default_rng(0)
    rows = [np.concatenate([[1, 2, 3], draw.integers(9, 999, size=length)]) for length in (20, 20, 300)]
    for count, shares in ((2, True), (3, False)):
        examples = InMemory(Example(row, ids, ids) for row, ids in enumerate(rows[:count]))
        (pack,) = Batcher(examples, RankBalancer(1, 512, 1000), 0, True).batch(np.arange(count)).packs
        assert (pack.key_index is not None) == shares


def test_examples_on_one_document_go_to_one_rank():
    draw = np.random.default_rng(0)
    documents = draw.integers(1000, size=(4, 200))
    rows = [np.concatenate([documents[row % 4], draw.integers(1000, size=5)]) for row in range(16)]
    examples = InMemory(Example(row, ids, ids) for row, ids in enumerate(rows))
    for rank in range(4):
        (pack,) = Batcher(examples, RankBalancer(4, 512, 1000), rank, True).batch(np.arange(16)).packs
        assert len(pack.rows) == 4 and len({row % 4 for row in pack.rows}) == 1


def test_a_micro_batch_is_filled_before_another_is_opened():
    lengths = np.array([60, 50, 40, 30, 10, 10])
    assert len(RankBalancer(1, 100, 1000).micro_batches(lengths, np.zeros(6, int), 0)) == 2
    assert len(RankBalancer(1, 0, 1000).micro_batches(lengths, np.zeros(6, int), 0)) == 6


@pytest.mark.parametrize("seed", range(3))
def test_1024_ranks_are_balanced(seed):
    lengths = np.random.default_rng(seed).lognormal(5.5, 0.9, 16 * 1024).clip(2, 2048).astype(int)
    owners = RankBalancer(1024, 4096, 49152).assign_ranks(lengths, np.zeros_like(lengths))
    loads = np.bincount(owners, lengths + lengths**2 / 49152)
    assert loads.max() <= 1.05 * loads.mean()


def test_the_examples_of_a_row_meet_in_a_step_and_share_their_prefix(prepare_rows):
    rows = [chat(*(f"Row {row}, turn {turn}. " * 9 for turn in range(8))) for row in range(6)]
    examples = prepare_rows(rows, template=trl_template("qwen3"), data_weights=(2,)).train
    steps = [step_examples(48, 4, 1, step, examples.groups) for step in range(12)]
    assert sorted(np.concatenate(steps)) == list(range(48))
    for indices in steps:
        assert len(set(examples.rows[indices])) == 1 and len(set(examples.lengths[indices])) == 4
    batch = Batcher(examples, RankBalancer(1, 10_000, 1e9), 0, share=True).batch(steps[0])
    assert sum(len(pack.input_ids) for pack in batch.packs) < 0.6 * batch.tokens


def test_rows_of_one_example_keep_their_order(prepare_rows):
    examples = prepare_rows([chat("q", str(row)) for row in range(5)], data_weights=(2,)).train
    assert step_examples(10, 10, 42, 0, examples.groups).tolist() == step_examples(10, 10, 42, 0).tolist()
