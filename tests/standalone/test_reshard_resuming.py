"""With `reshard.py` copied alone, stock scripts resume on another layout and follow their unbroken run."""

from dataclasses import replace

import pytest

from steadytune.standalone.reshard import reshard
from tests.support.foreign.resuming import (
    SAVE_STEPS,
    SCRIPTS,
    STEPS,
    SUB_GROUPS,
    assert_same_values,
    read_files,
    run_script,
)
from tests.support.foreign.stock_models import snapshot
from tests.support.foreign.writers import in_turn
from tests.support.ranks import on_ranks

# A script that ran on two ranks, then the ranks and the stage that it resumes on.
QUICK_MOVES = [
    ("trainer-zero3", 3, 3),
    ("accelerate-zero2-frozen", 3, 3),
    ("trainer-zero3", 1, 2),
    ("trl-zero3-lora", 1, 2),
]
OTHER_MOVES = [
    *(
        (f"{trainer}-zero{stage}", ranks, new_stage)
        for trainer in ("trainer", "trl", "accelerate")
        for stage, other in ((3, 2), (2, 3))
        for ranks, new_stage in ((1, stage), (3, stage), (2, other))
        if (trainer, stage, ranks) != ("trainer", 3, 3)
    ),
    ("trainer-zero2-bf16", 3, 3),
    ("trainer-zero3", 3, 1),
    ("trainer-zero2", 3, 1),
    ("trainer-zero3-bf16", 3, 2),
    ("trl-zero3-bf16", 1, 3),
    ("accelerate-zero3-bf16", 3, 2),
    ("trainer-zero1-frozen", 3, 3),
    ("trainer-zero1-frozen", 1, 2),
    ("trainer-zero1-fp32-gradients", 3, 1),
    ("trainer-zero1-fp32-gradients", 3, 3),
    ("trl-zero3-lora", 3, 3),
    ("trainer-zero2-lora", 3, 3),
    ("trainer-zero3-lora-bf16", 3, 3),
    ("trainer-zero3-lora-bf16", 1, 2),
    ("trainer-zero3-mixed-dtypes", 3, 3),
    ("trainer-zero3-mixed-dtypes", 1, 2),
    ("trainer-zero2-lora-and-embedding", 3, 3),
    ("accelerate-zero3-lora", 3, 3),
    ("accelerate-zero3-lora", 1, 2),
    ("trainer-zero2-fp16", 3, 2),
    ("trainer-zero2-fp16", 3, 3),
    ("trainer-zero2-round-robin", 3, 2),
    ("trainer-zero2-round-robin", 1, 3),
    ("trainer-zero2-aligned", 3, 2),
    ("trainer-zero2-offload", 3, 3),
    ("trainer-zero3-offload", 1, 3),
    ("trainer-zero3-own-optimizer", 3, 2),
]
MOVES = [
    pytest.param(
        move, id="{0}-to-zero{2}-on-{1}".format(*move), marks=[] if move in QUICK_MOVES else [pytest.mark.full]
    )
    for move in QUICK_MOVES + OTHER_MOVES
]


def resumed_script(name, stage):
    script = SCRIPTS[name]
    if stage == script.stage:
        return script
    # The new config has sub-groups of another size than the checkpoint's config implies.
    return replace(script, stage=stage, options=script.options | SUB_GROUPS)


@pytest.fixture(scope="module")
def resumed(unbroken, copied_to, tmp_path_factory):
    """Gives a move's output folder and result. The first request makes all the moves that can share its ranks."""
    root, done = tmp_path_factory.mktemp("resumed"), {}

    def get(move):
        if move not in done:
            moves = [each for each in (QUICK_MOVES if move in QUICK_MOVES else OTHER_MOVES) if each[1] == move[1]]
            done.update(dict.fromkeys(moves))
            outs, jobs, before = {}, {}, {}
            for each in moves:
                name, _, stage = each
                outs[each] = root / "-".join(map(str, each))
                before[each] = snapshot(unbroken(name).copy_to(outs[each]))
                jobs[each] = (run_script, resumed_script(name, stage), unbroken(name).model_dir, outs[each], copied_to)
            for each, result in on_ranks(move[1], in_turn, jobs, timeout=1800)[0].items():
                assert snapshot(outs[each] / unbroken(each[0]).folder.name) == before[each]
                done[each] = outs[each], result
        assert done[move], "the run failed; the first failure says why"
        return done[move]

    return get


@pytest.mark.parametrize("move", MOVES)
def test_a_resumed_run_makes_only_the_remaining_updates_and_follows_the_unbroken_one(unbroken, resumed, move):
    name, ranks, stage = move
    _, result = resumed(move)
    expected = {step: loss for step, loss in unbroken(name).losses.items() if step > SAVE_STEPS}
    assert list(expected) == [4, 5, 6]
    assert result["layout"] == (ranks, stage)
    assert result["losses"] == pytest.approx(expected, abs=1e-4 if SCRIPTS[name].precision == "fp32" else 0.01)


@pytest.mark.parametrize("move", MOVES)
def test_the_files_are_those_that_deepspeed_writes_on_that_layout(unbroken, resumed, move, tmp_path):
    """The unbroken run's last checkpoint, resharded, against the one that the resumed run saved by itself."""
    name, ranks, stage = move
    last = SCRIPTS[name].checkpoint(STEPS)
    reshard(unbroken(name).out / last, tmp_path / last, ranks, deepspeed=resumed_script(name, stage).config())
    theirs = resumed(move)[0] / last
    assert {path.name for path in (tmp_path / last).glob("r*_state*")} == {
        path.name for path in theirs.glob("r*_state*")
    }
    ignored = ["/ds_config/", "/clip_grad"]  # Each run has its own batch sizes; DeepSpeed's config sets the clipping.
    if "round-robin" in name:
        ignored.append("/param_slice_mappings/")  # DeepSpeed's own are wrong here: they overlook the shuffle.
    if SCRIPTS[name].lora and SCRIPTS[name].precision == "bf16":
        ignored.append("/module/.*lora_")  # An adapter that was in fp32 stays so, and is cast as it loads.
    found, expected = (read_files(folder, ignored) for folder in (tmp_path / last, theirs))
    assert_same_values(found, expected, tolerance=1e-3 if SCRIPTS[name].precision == "fp32" else 0.2)
