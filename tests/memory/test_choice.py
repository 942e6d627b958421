"""The arithmetic by which --auto_fit chooses."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest

from steadytune.engines.layout import Layout
from steadytune.memory.choice import Choice, Costs, Split, choose, setting_of, smaller_choice
from steadytune.memory.fitter import Reading, _overhead
from steadytune.memory.gauge import usable
from steadytune.memory.plan import Workload, budgets

GB = 1e9
# Llama-2-7B in bf16 under ZeRO-3 on 8 ranks.
SEVEN_B = Costs(
    layout=Layout("zero", 8, 3),
    blocks=32,
    weights=2 * GB,
    gradients=3 * GB,
    optimizer=10 * GB,
    buffers=5 * GB,
    kept_weights=13.5 * GB,
    kept_gradients=0,
    block=0,
    input_token=8192,
    block_token=0.18e6,
    backward_token=0.09e6,
    tiled_token=0.1e6,
    head_token=32768,
    logit_token=32000 * 6,
    chunk_tokens=4194,
    can_offload=True,
    overhead=1024,
)
SPLITS = Workload.even(16, 1024).splits


def choice_from(costs, room, recompute=True, splits=SPLITS):
    return choose([costs], splits, room, recompute)[1]


def time_of(costs, choice):
    return costs.time(choice, next(split for split in SPLITS if split.tokens == choice.tokens))


def test_a_roomy_card_recomputes_nothing_and_gathers_once():
    choice = choice_from(SEVEN_B, 74 * GB)
    assert (choice.recomputed, choice.keep_weights) == (0, True) and choice.tokens >= 4096


def test_with_room_to_spare_the_timings_do_not_matter():
    for overhead in (16, 2048):
        costs = replace(SEVEN_B, kept_gradients=27 * GB, overhead=overhead)
        assert choice_from(costs, 1000 * GB) == Choice(16 * 1024, 0, keep_weights=True)


def test_the_choice_fits_and_more_room_is_never_slower():
    draw = random.Random(0)
    for _ in range(20):
        costs = replace(
            SEVEN_B,
            block=draw.choice([0, 0.4 * GB]),
            kept_weights=draw.choice([0, 13.5 * GB]),
            kept_gradients=draw.choice([0, 27 * GB]),
            overhead=draw.uniform(16, 2048),
        )
        rooms = sorted(draw.uniform(21, 150) * GB for _ in range(5))
        choices = [choice_from(costs, room) for room in rooms]
        assert all(costs.memory(choice) <= room for choice, room in zip(choices, rooms, strict=True))
        assert all(time_of(costs, tight) >= time_of(costs, roomy) for tight, roomy in pairwise(choices))
        for choice in choices:
            assert choice.keep_weights == bool(costs.kept_weights) or not choice.keep_gradients


def test_recomputation_that_was_not_asked_for_is_a_last_resort():
    slow_links = replace(SEVEN_B, overhead=8192)
    assert choice_from(slow_links, 30 * GB).recomputed > 0
    assert choice_from(slow_links, 30 * GB, recompute=False) == Choice(1024, 0)
    assert 0 < choice_from(slow_links, 24 * GB, recompute=False).recomputed <= 32


def test_long_rows_get_tiles_after_recomputation_and_offload_after_tiles():
    splits, tiled = Workload.even(2, 100_000).splits, Choice(100_000, 32, tiled=True)
    assert not choice_from(SEVEN_B, 74 * GB, splits=splits).tiled
    assert choice_from(SEVEN_B, 60 * GB, splits=splits) == tiled
    assert choice_from(SEVEN_B, 40 * GB, splits=splits) == replace(tiled, offloaded=True)
    assert choice_from(SEVEN_B, 10 * GB, splits=splits) == replace(tiled, offloaded=True), "the smallest there is"
    plain = replace(SEVEN_B, tiled_token=None, can_offload=False)
    assert choice_from(plain, 40 * GB, splits=splits) == Choice(100_000, 32)


def test_sharding_comes_after_recomputation_and_before_tiles():
    replicas = replace(SEVEN_B, layout=Layout("torch", 8), weights=12 * GB, kept_weights=0)
    splits = Workload.even(2, 100_000).splits
    for room, costs, tiled in [(85, replicas, False), (75, SEVEN_B, False), (70, replicas, True), (60, SEVEN_B, True)]:
        chosen, choice = choose([replicas, SEVEN_B], splits, room * GB, True)
        assert (chosen, choice.tiled, choice.offloaded) == (costs, tiled, False)


def test_backing_off_halves_the_micro_batch_then_recomputes_tiles_and_offloads():
    choice = Choice(8192, 3, keep_weights=True, keep_gradients=True)
    assert smaller_choice(choice, SEVEN_B, divisible=3000) == Choice(1500, 3, keep_weights=True)
    tried = []
    while choice := smaller_choice(choice, SEVEN_B, divisible=0):
        tried.append(choice)
    assert tried == [Choice(8192, 32), Choice(8192, 32, tiled=True), Choice(8192, 32, tiled=True, offloaded=True)]


def test_budgets_run_from_the_longest_example_to_the_whole_step():
    assert list(budgets(300, 1000)) == [300, 320, 384, 448, 512, 640, 768, 896, 1000]
    assert list(budgets(300, 300)) == [300]
    assert max(budgets(300, 10**12)) == 131072


# Llama-3.1-8B with LoRA on one H100.
EIGHT_B = replace(
    SEVEN_B,
    layout=Layout("torch", 1),
    weights=16.2 * GB,
    gradients=0.2 * GB,
    optimizer=0.3 * GB,
    buffers=0,
    kept_weights=0,
    block_token=0.13e6,
    overhead=2700,
    most_replayed=2700,
)
DEFAULT_BATCH = [Split(900, 2.1, 1500), Split(2560, 1, 1500)]


def test_a_gpu_takes_the_larger_of_the_hosts_time_and_its_own():
    """So two micro-batches that each keep the card busy are better than one with blocks recomputed."""
    splits = Workload.even(8, 2048).splits
    choice = choice_from(EIGHT_B, 77 * GB, splits=splits)
    assert (choice.recomputed, choice.replayed) == (0, 0) and choice.tokens >= 8192


def test_graphs_are_chosen_only_where_the_host_is_the_limit_and_their_pool_fits():
    assert choice_from(EIGHT_B, 77 * GB, splits=DEFAULT_BATCH) == Choice(2560, 0, replayed=2816)
    assert not choice_from(replace(EIGHT_B, overhead=700, most_replayed=700), 77 * GB, splits=DEFAULT_BATCH).replayed
    for room in range(19, 50):
        choice = choice_from(EIGHT_B, room * GB, splits=DEFAULT_BATCH)
        assert EIGHT_B.memory(choice) <= room * GB
        assert EIGHT_B.parts(choice).get("CUDA graphs", 0) >= choice.replayed * 32 * 8192
    assert not choice_from(EIGHT_B, EIGHT_B.memory(Choice(900, 32)) + 1, splits=DEFAULT_BATCH).replayed


@pytest.mark.parametrize(
    ("tokens", "seconds", "expected"), [(4000, 0.24, 2000), (900, 0.125, 2700), (4000, 0.12, 4000)]
)
def test_a_gpus_probes_read_the_hosts_time_from_the_small_micro_batch(tokens, seconds, expected):
    assert _overhead(EIGHT_B, Reading(50, 0.12, None), Reading(tokens, seconds, None)) == pytest.approx(expected)


def test_state_that_stays_in_place_needs_no_margin_of_its_own():
    assert usable("cuda", 80 * GB) < usable("cuda", 80 * GB, 20 * GB) < usable("cuda", 80 * GB, 73 * GB) == 78 * GB


def test_a_choice_without_auto_fit_is_stored_under_the_name_that_checkpoints_have(config):
    fitted, by_flags = (
        setting_of(replace(config, auto_fit=on), Layout("torch", 1), "cpu", 1, 1) for on in (True, False)
    )
    assert "fits" not in fitted and by_flags == fitted | {"fits": False}
