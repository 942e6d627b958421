"""Checks what the ranks share: their collectives, and the output folder."""

import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from ..checkpoint import lock
from ..distributed.world import World
from ..errors import UserError
from ..memory.estimate import GB
from ..model.checks.agreement import Disagreement
from .findings import Finding
from .kernels import seconds_for

LINKS_FIX = (
    "Run again with NCCL_DEBUG=INFO. Between nodes, name the network in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME. "
    "Within one, try NCCL_P2P_DISABLE=1, and give a container more shared memory."
)
_TIMED_ELEMENTS = {"cpu": 1 << 22, "cuda": 1 << 26}
FOLDER_FIX = "Give --output_dir a folder with free space that every rank can write to, at the same path on every node."
_TIMED_BYTES = 32 << 20


def check_links(world: World) -> Finding:
    """Check that the collectives between ranks give right results, and measure the all-reduce's bandwidth."""
    if world.size == 1:
        return Finding("skipped", "there is one rank")
    tensor = torch.zeros(_TIMED_ELEMENTS[world.device.type], device=world.device)
    seconds = seconds_for(lambda: dist.all_reduce(tensor), world.device)
    _check_values(world)
    # In a ring each rank sends this much, so the figure is comparable between rank counts. NCCL calls it bus bandwidth.
    rate = 2 * (world.size - 1) / world.size * tensor.nbytes / seconds
    detail = f"{dist.get_backend()} gives the right sums, at {rate / GB:.2f} GB/s"
    return Finding("ok", detail, figures={"bytes_per_second": rate})


def _check_values(world: World) -> None:
    """Raise if all-reduce, broadcast, all-gather or reduce-scatter gives a wrong result on known values."""

    def values(rank: int) -> torch.Tensor:
        """Return a rank's test tensor of small whole numbers, whose sums are exact in any order."""
        return (torch.arange(1024 * world.size, device=world.device) + rank).remainder(251).float()

    own, everyones = values(world.rank), torch.stack([values(rank) for rank in range(world.size)])
    summed, sent, gathered, share = own.clone(), own.clone(), torch.empty_like(everyones), own.new_empty(1024)
    dist.all_reduce(summed)
    dist.broadcast(sent, 0)
    dist.all_gather_into_tensor(gathered.view(-1), own)
    dist.reduce_scatter_tensor(share, own)
    # Compared only now, because a rank that left early would leave the others waiting.
    results = {
        "all-reduce": (summed, everyones.sum(0)),
        "broadcast": (sent, everyones[0]),
        "all-gather": (gathered, everyones),
        "reduce-scatter": (share, everyones.sum(0).chunk(world.size)[world.rank]),
    }
    for name, (result, expected) in results.items():
        if not torch.equal(result, expected):
            raise Disagreement(f"{name} gave wrong values")


@contextmanager
def scratch(output_dir: Path, world: World) -> Iterator[Path]:
    """Yield the path of a temporary folder in `output_dir`, and remove it afterwards. A run may be using the rest."""
    folder = output_dir / world.broadcast(f"steadytune-doctor-{secrets.token_hex(4)}")
    try:
        yield folder
    finally:
        if world.is_rank_zero:
            shutil.rmtree(folder, ignore_errors=True)


def check_folder(folder: Path, world: World) -> Finding:
    """Check that every rank can see and write to `folder`, and measure the write speed and the free space."""
    with lock.claim(folder, world), world.together():
        try:
            rate = _measure_write_speed(folder / f"rank-{world.rank}")
        except OSError as error:
            raise UserError(f"Rank {world.rank} cannot write to {folder.parent}: {error.strerror}.") from None
    slowest, free = min(world.gather(rate)), shutil.disk_usage(folder).free
    detail = f"every rank writes to {folder.parent.resolve()}, at {slowest / GB:.2f} GB/s; {free / GB:,.0f} GB free"
    return Finding("ok", detail, figures={"bytes_per_second": slowest, "free_bytes": free})


def _measure_write_speed(path: Path) -> float:
    content = os.urandom(_TIMED_BYTES)  # Some file systems compress.
    began = time.perf_counter()
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    seconds = time.perf_counter() - began
    path.unlink()
    return len(content) / seconds
