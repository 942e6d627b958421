"""Hybrid sharding on two nodes of two ranks: sharded within a node, and replicated across them."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import steadytune
from steadytune.distributed.watchdog import HEAD_START
from steadytune.memory.choice import Choice
from steadytune.training.step import Stepper
from tests.support import oracle
from tests.support.checkpoints import SAVING, on, stopped_at, whole_state
from tests.support.fitting import ROOMY, choosing, counting_collectives
from tests.support.ranks import on_ranks
from tests.support.runs import assert_follows, column, spread

UNITS = 3  # Two blocks, and the rest of the model.


def _on_two_nodes(config, choice):
    os.environ.update(LOCAL_WORLD_SIZE="2", LOCAL_RANK=str(int(os.environ["RANK"]) % 2))
    dist.init_process_group("gloo")
    take, seen = Stepper.train_step, {}

    def watched(self, step, batch):
        if step:
            return take(self, step, batch)
        with counting_collectives() as names:
            result = take(self, step, batch)
        groups = next(self.engine._objective.parameters()).device_mesh.get_all_groups()
        seen.update(
            timeouts={group._get_backend(torch.device("cpu")).options._timeout.total_seconds() for group in groups},
            micro_batches=len(batch.packs),
            all_reduces=sum("allreduce" in name for name in names),
            replica=self.engine.replica,
            held=sum(len(part) for part in self.engine.slices("weight")),
        )
        return result

    Stepper.train_step = watched
    with choosing(choice):
        unbroken = steadytune.train(config)
        folder = Path(f"{config.output_dir}-resumed")
        if dist.get_rank() == 0:
            stopped_at(config, 2, folder)
        dist.barrier()
        return seen, unbroken, steadytune.train(replace(config, output_dir=folder))


@pytest.mark.parametrize(
    ("strategy", "choice"),
    [
        ("hybrid_shard", Choice(1, 1)),
        pytest.param("hybrid_shard", Choice(1, 1, keep_weights=True, keep_gradients=True), marks=pytest.mark.full),
        pytest.param("hybrid_shard_zero2", Choice(1, 0), marks=pytest.mark.full),
    ],
)
def test_two_nodes_of_two_ranks_train_save_and_resume(config, tmp_path, strategy, choice):
    config = replace(config, gradient_accumulation_steps=12, max_steps=4, share_prefixes=False)
    run = spread(replace(config, fsdp=strategy, memory_limit=ROOMY, ddp_timeout=777, **SAVING), 4)
    expected, ranks = oracle.train(config), on_ranks(4, _on_two_nodes, run, choice)
    for rank, (seen, _, _) in enumerate(ranks):
        assert seen["replica"] == (rank // 2, 2)
        assert seen["timeouts"] == {777 + HEAD_START}
        assert seen["held"] == pytest.approx(expected.model.num_parameters() / 2, rel=0.02)
        # The nodes sum each unit's gradient once a step. Three more agree on the loss and on the memory used.
        assert seen["micro_batches"] >= 3 and UNITS <= seen["all_reduces"] <= UNITS + 3

    _, unbroken, resumed = ranks[0]
    assert_follows(unbroken, expected, run)
    assert resumed == unbroken
    states = [whole_state(f"{run.output_dir}{suffix}/checkpoint-4") for suffix in ("", "-resumed")]
    torch.testing.assert_close(*states, atol=0, rtol=0)
    alone = steadytune.train(stopped_at(run, 2, tmp_path / "alone", **on("torch")))
    assert column(alone) == pytest.approx(expected.losses, abs=1e-4)
