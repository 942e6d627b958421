"""One object for the ranks of a node."""

import gc
import os
import resource
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from steadytune.distributed import shared_memory
from steadytune.distributed.shared_memory import load_once_per_node
from steadytune.distributed.world import World, join_world
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sharing needs Linux's memfd")


def test_a_single_process_keeps_the_very_object_that_it_loaded():
    tensor = torch.ones(3)
    assert load_once_per_node(lambda: tensor, "base", World()) is tensor


def test_a_shared_tensor_is_unmapped_with_its_last_reference():
    def mappings():
        return Path("/proc/self/maps").read_text().count("memfd:steadytune")

    with ExitStack() as stack:
        handle = shared_memory._share([torch.ones(4096)], stack)
        gc.disable()
        stack.callback(gc.enable)
        before = mappings()
        tensor = shared_memory._attach(handle)
        assert mappings() == before + 1
        del tensor
        assert mappings() == before


def _share(path):
    def load():
        written = torch.from_file(str(path), size=4, dtype=torch.uint8)
        written[0] = 9  # In memory, and not in the file.
        table = torch.arange(6.0).view(2, 3)
        return {"by": os.getpid(), "table": table, "column": table[:, 1], "empty": torch.ones(0), "written": written}

    with join_world(use_cpu=True, timeout=60, needs_group=True) as world:
        shared = load_once_per_node(load, "base", world)
        assert shared["by"] == world.broadcast(os.getpid())
        assert shared["written"].tolist() == [9, 2, 3, 4] and shared["empty"].shape == (0,)
        shared["table"][0, 1] = 10 + world.rank
        world.all_gather("written")
        assert shared["column"].tolist() == [10 + world.rank, 4], "a view follows its own rank's writes, and no other's"

        resource.setrlimit(resource.RLIMIT_NOFILE, (128, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        many = load_once_per_node(lambda: [torch.tensor(os.getpid()) for _ in range(200)], "base", world)
        assert many[-1] == shared["by"], "more storages than a process may have open files"

        assert load_once_per_node(load, f"base {world.rank}", world)["by"] == os.getpid()
        if world.rank:  # As in a container of its own, where the loader's process id is another's.
            attach = shared_memory._attach
            shared_memory._attach = lambda handle: attach(handle._replace(path="/proc/self/fd/1"))
        assert load_once_per_node(load, "base", world)["by"] == os.getpid()


def test_ranks_share_views_but_not_writes_and_load_their_own_where_they_must(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes([1, 2, 3, 4]))
    on_ranks(2, _share, tmp_path / "bytes")
