"""The arithmetic by which --auto_fit chooses."""

import random
from dataclasses import replace
from itertools import pairwise

from steadytune.engines.choice import Choice, Costs, budgets, choose, even_splits, keepable, smaller
from steadytune.engines.layout import Layout

GB = 1e9
# Llama-2-7B in bf16 under ZeRO-3 on 8 ranks.
SEVEN_B = Costs(
    blocks=32,
    fixed=20 * GB,
    token=0.55e6,
    block=0,
    block_token=0.18e6,
    logit_token=32000 * 6,
    chunk_tokens=4194,
    weights=13.5 * GB,
    gradients=0,
    overhead=1024,
)
SPLITS = even_splits(16, 1024)


def time_of(costs, choice):
    return costs.time(choice, next(split for split in SPLITS if split.tokens == choice.tokens))


def test_a_roomy_card_recomputes_nothing_and_gathers_once():
    choice = choose(SEVEN_B, SPLITS, 74 * GB)
    assert (choice.recomputed, choice.keep_weights) == (0, True) and choice.tokens >= 4096


def test_with_room_to_spare_the_timings_do_not_matter():
    for overhead in (16, 2048):
        costs = replace(SEVEN_B, gradients=27 * GB, overhead=overhead)
        assert choose(costs, SPLITS, 1000 * GB) == Choice(16 * 1024, 0, keep_weights=True)


def test_the_choice_fits_and_more_room_is_never_slower():
    draw = random.Random(0)
    for _ in range(20):
        costs = replace(
            SEVEN_B,
            block=draw.choice([0, 0.4 * GB]),
            weights=draw.choice([0, 13.5 * GB]),
            gradients=draw.choice([0, 27 * GB]),
            overhead=draw.uniform(16, 2048),
        )
        rooms = sorted(draw.uniform(21, 150) * GB for _ in range(5))
        choices = [choose(costs, SPLITS, room) for room in rooms]
        assert all(costs.memory(choice) <= room for choice, room in zip(choices, rooms, strict=True))
        assert all(time_of(costs, tight) >= time_of(costs, roomy) for tight, roomy in pairwise(choices))
        for choice in choices:
            assert choice.keep_weights == bool(costs.weights) or not choice.keep_gradients


def test_recomputation_that_was_not_asked_for_is_a_last_resort():
    slow_links = replace(SEVEN_B, overhead=8192)
    assert choose(slow_links, SPLITS, 30 * GB).recomputed > 0
    assert choose(slow_links, SPLITS, 30 * GB, recompute=False) == Choice(1024, 0)
    assert 0 < choose(slow_links, SPLITS, 24 * GB, recompute=False).recomputed <= 32


def test_where_nothing_fits_the_smallest_is_chosen():
    assert choose(SEVEN_B, SPLITS, 10 * GB) == Choice(1024, 32)


def test_backing_off_halves_the_micro_batch_then_recomputes_then_gives_up():
    choice = Choice(8192, 3, keep_weights=True, keep_gradients=True)
    assert smaller(choice, 32, divisible=3000) == Choice(1500, 3, keep_weights=True)
    assert smaller(choice, 32, divisible=0) == Choice(8192, 32)
    assert smaller(Choice(8192, 32), 32, divisible=0) is None


def test_budgets_run_from_the_longest_example_to_the_whole_step():
    assert list(budgets(300, 1000)) == [300, 320, 384, 448, 512, 640, 768, 896, 1000]
    assert list(budgets(300, 300)) == [300]
    assert max(budgets(300, 10**12)) == 131072


def test_only_engines_that_sum_in_fp32_leave_gradients_unreduced():
    assert keepable(Layout("torch", 8), "bf16", 100, 10) == (0, 0)
    assert keepable(Layout("zero", 8, 2), "fp32", 100, 10) == (0, 40)
    assert keepable(Layout("zero", 8, 3), "bf16", 100, 10) == (200, 0)
    assert keepable(Layout("fsdp", 8, 3), "bf16", 100, 10) == (200, 40)
