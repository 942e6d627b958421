"""Memory runs out on one rank, and the run still ends with the unbroken run's curve."""

import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import steadytune
from steadytune import RunError
from steadytune.checkpoint.format import read_manifest
from steadytune.cli import train_command
from steadytune.engines import replicated
from steadytune.engines.replicated import ReplicatedEngine
from steadytune.memory.choice import Choice
from steadytune.memory.gauge import is_out_of_memory
from steadytune.model.objective import Objective
from tests.support import oracle
from tests.support.checkpoints import SAVING
from tests.support.fitting import ROOMY, choosing, out_of_memory
from tests.support.ranks import on_ranks
from tests.support.runs import ENGINES, arguments, assert_follows, saved_history, spread, train_each

PASSES = ["forward", "backward"]
TWO_PIECES = Choice(128, 0)  # Of a rank's three examples, on two ranks.


def tokens_saved(config, step):
    return read_manifest(Path(config.output_dir, f"checkpoint-{step}")).hardware["auto_fit"]["choice"]["tokens"]


@pytest.mark.parametrize("limit", [ROOMY, None])
@pytest.mark.parametrize("where", PASSES)
def test_one_process_redoes_the_step_in_smaller_pieces(config, capsys, where, limit):
    config = replace(config, auto_fit=True, memory_limit=limit, **SAVING)
    with out_of_memory(where, step=2):
        history = steadytune.train(config)
    assert_follows(history, oracle.train(config), config)
    assert "Out of memory at step 3, which is redone with less" in capsys.readouterr().err
    assert tokens_saved(config, 6) == tokens_saved(config, 3) <= tokens_saved(config, 2) / 2


@pytest.mark.parametrize("limit", [ROOMY, None])
def test_evaluation_goes_on_with_less_too(config, monkeypatch, limit):
    infer, sizes = ReplicatedEngine.infer, []

    def noting(self, work):
        if not callable(work) and len(work.rows) > 1:
            sizes.append(len(work.input_ids))
        return infer(self, work)

    monkeypatch.setattr(ReplicatedEngine, "infer", noting)
    config = replace(config, per_device_train_batch_size=6, gradient_accumulation_steps=1, max_steps=2, **SAVING)
    config = replace(config, auto_fit=True, memory_limit=limit, eval_data_path=config.data_path, eval_on_start=True)
    with out_of_memory("forward", step=0):
        steadytune.train(replace(config, eval_strategy="steps", eval_steps=2))
    assert sizes[0] > tokens_saved(config, 2) >= sizes[-1]


def test_it_gives_up_when_one_example_with_every_block_recomputed_is_too_much(config, capsys):
    with out_of_memory("backward", step=1, times=100), pytest.raises(RunError, match="even on a single example"):
        steadytune.train(replace(config, memory_limit=ROOMY))
    tried = re.findall(r"redone with less.*recomputed: (.*)\.", capsys.readouterr().err)
    assert tried[-3:] == ["0", "2", "2; MLPs and norms in tiles"]


def test_without_auto_fit_the_run_ends(config):
    with out_of_memory("forward", step=1), pytest.raises(RunError, match="memory"):
        steadytune.train(config)


def _ddp_with_faults(runs):
    dist.init_process_group("gloo")
    replicated.BUCKET_ELEMENTS = 1000  # So that some buckets are on their way when the backward pass fails.
    histories = []
    for config, where, rank in runs:
        with choosing(TWO_PIECES), out_of_memory(where, step=1, rank=rank):
            histories.append(steadytune.train(config))
    return histories


def test_ddp_redoes_the_step_on_every_rank(config, tmp_path):
    run = spread(replace(config, memory_limit=ROOMY, **SAVING), 2)
    runs = [(replace(run, output_dir=tmp_path / where), where, rank) for rank, where in enumerate(PASSES)]
    expected = oracle.train(config)
    for (each, _, _), history in zip(runs, on_ranks(2, _ddp_with_faults, runs)[0], strict=True):
        assert_follows(history, expected, each)
        assert tokens_saved(each, 2) < tokens_saved(each, 1)


def _order_of_collectives(config):
    dist.init_process_group("gloo")
    replicated.BUCKET_ELEMENTS = 1000
    all_reduce, calls = dist.all_reduce, []

    def noting(tensor, *others, group=None, **keywords):
        calls.append(("decision" if group else "training", tensor.numel()))
        return all_reduce(tensor, *others, group=group, **keywords)

    dist.all_reduce = noting
    with choosing(TWO_PIECES), out_of_memory("forward", step=1, rank=1):
        steadytune.train(config)
    return calls


def test_a_rank_that_failed_sends_its_gradients_before_the_ranks_decide(config):
    """NCCL's collectives hold the other ranks' GPUs up, so a rank that asked first would wait for them forever."""
    run = spread(replace(config, memory_limit=ROOMY, max_steps=2), 2)
    whole, failed = on_ranks(2, _order_of_collectives, run)
    assert failed == whole and {group for group, _ in whole} == {"decision", "training"}


def _exit_status(config):
    with open(f"{config.output_dir}-{os.environ['RANK']}.log", "w") as log:
        os.dup2(log.fileno(), 2)
        return train_command(arguments(config))


def _failing_in_a_step(config, where):
    with choosing(TWO_PIECES), out_of_memory(where, step=3, rank=1):
        return _exit_status(config)


def _failing_in_a_probe(config):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    if os.environ["RANK"] == "1":
        Objective.forward = fail
    return _exit_status(config)


def check_rerun(config, run, message):
    logs = [Path(f"{run.output_dir}-{rank}.log").read_text() for rank in range(2)]
    assert message in logs[1] and "Rerun the same command" in logs[1]
    assert "Traceback" not in "".join(logs)
    assert [path.name for path in Path(run.output_dir).glob(".auto_fit*")] == [".auto_fit-rank1.json"]
    train_each(2, [run])
    assert_follows(saved_history(run.output_dir), oracle.train(config), run)
    assert not list(Path(run.output_dir).glob(".auto_fit*"))


DEFAULT_CASES = [("zero3", "backward"), ("fsdp", "forward")]
SHARDED_CASES = [
    pytest.param(engine, where, marks=() if (engine, where) in DEFAULT_CASES else pytest.mark.full)
    for engine in ("zero1", "zero2", "zero3", "offload", "fsdp")
    for where in PASSES
]


@pytest.mark.parametrize(("engine", "where"), SHARDED_CASES)
def test_a_sharded_run_ends_and_the_same_command_goes_on_with_less(config, engine, where):
    run = spread(replace(config, memory_limit=ROOMY, save_strategy="steps", save_steps=2, **ENGINES[engine]), 2)
    assert on_ranks(2, _failing_in_a_step, run, where) == [1, 1]
    check_rerun(config, run, "Out of memory at step 4")
    assert tokens_saved(run, 6) <= TWO_PIECES.tokens / 2


@pytest.mark.full
def test_after_a_failed_probe_on_a_sharded_rank_the_same_command_goes_on_without_probes(config):
    run = spread(replace(config, memory_limit=ROOMY, **SAVING, **ENGINES["fsdp"]), 2)
    assert on_ranks(2, _failing_in_a_probe, run) == [1, 1]
    check_rerun(config, run, "could not measure")
    assert tokens_saved(run, 6) == oracle.examples_of(run).train.lengths.max()


def test_the_cpu_allocators_own_error_is_recognised():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**60, dtype=torch.uint8)  # More than can be addressed, so no memory is touched.
    assert is_out_of_memory(raised.value)
    assert not is_out_of_memory(RuntimeError("shapes cannot be multiplied"))
