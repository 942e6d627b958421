"""Checks what the ranks run on: their devices and libraries, the links between them, and the output folder."""

import os
import platform
import secrets
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from packaging.requirements import Requirement

from .. import __version__
from ..checkpoint import lock
from ..distributed.device import nvidia_gpus
from ..distributed.world import World
from ..errors import UserError
from ..memory.estimate import GB
from ..model.checks.agreement import Disagreement
from .findings import Finding

_SHOWN = ("torch", "transformers", "deepspeed", "peft", "triton", "flash-attn", "fla-core", "bitsandbytes")
# The report is meant to be posted in public, so it holds no other variables: they may be tokens.
_VARIABLES = ("NCCL_", "GLOO_", "TORCH_NCCL_", "CUDA_", "PYTORCH_", "OMP_", "DS_", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_TF32_VARIABLES = ("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "NVIDIA_TF32_OVERRIDE")
LINKS_FIX = (
    "Run again with NCCL_DEBUG=INFO. Between nodes, name the network in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME. "
    "Within one, try NCCL_P2P_DISABLE=1, and give a container more shared memory."
)
_TIMED_ELEMENTS = {"cpu": 1 << 22, "cuda": 1 << 26}
FOLDER_FIX = "Give --output_dir a folder with free space that every rank can write to, at the same path on every node."
_TIMED_BYTES = 32 << 20
_REPEATS = 5


def about() -> dict[str, Any]:
    """Return the versions and settings that are known even if no GPU can be used, or the ranks cannot meet."""
    versions = {"steadytune": __version__, "python": platform.python_version(), "platform": platform.platform()}
    return versions | {"torch": torch.__version__, "cuda": torch.version.cuda, "environment": _environment()}


def _environment() -> dict[str, str]:
    """Return the environment variables that bear on training, and are safe to publish."""
    return {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES + _TF32_VARIABLES)}


def describe_rank(device: torch.device) -> dict[str, Any]:
    """Return this rank's host, cores, memory, GPU, library versions and environment, for the report."""
    names = dict.fromkeys([*_SHOWN, *(requirement.name for requirement in _requirements())])
    return {
        "host": platform.node(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "host_memory": psutil.virtual_memory().total,
        "gpu": _describe_gpu(device) if device.type == "cuda" else None,
        "libraries": {name: installed_version(name) for name in names},
        "environment": _environment(),
    }


def _describe_gpu(device: torch.device) -> dict[str, Any]:
    properties, shown = torch.cuda.get_device_properties(device), nvidia_gpus()
    return {
        "name": properties.name,
        "uuid": str(properties.uuid),
        "memory": properties.total_memory,
        "native_bf16": torch.cuda.is_bf16_supported(including_emulation=False),
        "driver": shown[0].driver if shown else "unknown",
        "cuda": torch.version.cuda,
    }


def check_device(ranks: list[dict[str, Any]]) -> Finding:
    """Summarize the ranks' devices. It fails if ranks share a GPU or are launched wrongly, and warns of no bf16."""
    hosts = {rank["host"] for rank in ranks}
    spread = f"ranks: {len(ranks)}, nodes: {len(hosts)}"
    interactive = "SLURM_PTY_PORT" in os.environ  # The shell of srun --pty counts every task, and is the only one.
    if len(ranks) == 1 and os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1" and not interactive:
        fix = "Give each task RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or use torchrun."
        return Finding("failed", "srun started several tasks, and each takes itself for the only rank", fix)
    gpus = [rank["gpu"] for rank in ranks if rank["gpu"]]
    if not gpus:
        return Finding("ok", f"CPU with {ranks[0]['cores']} cores, and no GPU in use; {spread}")
    counts = Counter(f"{gpu['name']} ({gpu['memory'] / 2**30:.0f} GB, driver {gpu['driver']})" for gpu in gpus)
    detail = ", ".join(f"{count} x {kind}" for kind, count in counts.items()) + f"; CUDA {gpus[0]['cuda']}; {spread}"
    if len({gpu["uuid"] for gpu in gpus}) < len(ranks):
        return Finding("failed", f"ranks share a GPU, or have none: {detail}", "Start one rank for each GPU.")
    if not all(gpu["native_bf16"] for gpu in gpus):
        return Finding("warning", f"bf16 is only emulated on {detail}", "Train with --fp16 in place of --bf16.")
    return Finding("ok", detail)


def check_libraries(ranks: list[dict[str, Any]]) -> Finding:
    """Check that all ranks have the same library versions, and that those meet the package's requirements."""
    versions = ranks[0]["libraries"]
    for number, rank in enumerate(ranks):
        for name, version in versions.items():
            if (other := rank["libraries"].get(name)) != version:
                detail = f"{name} is {version or 'missing'} on rank 0, and {other or 'missing'} on rank {number}"
                return Finding("failed", detail, "Use the same environment on every node.")
    for requirement in _requirements():
        version = versions[requirement.name]
        if version and not requirement.specifier.contains(version, prereleases=True):
            return Finding("failed", f"{requirement.name} {version} is not supported", f"pip install '{requirement}'")
    if missing := [requirement for requirement in _requirements() if versions[requirement.name] is None]:
        fix = "pip install " + " ".join(f"'{requirement}'" for requirement in missing)
        return Finding("warning", f"missing: {', '.join(each.name for each in missing)}", fix)
    return Finding("ok", ", ".join(f"{name} {versions[name]}" for name in _SHOWN if versions[name]))


def installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _requirements() -> list[Requirement]:
    """Return the package's requirements without the extras, or none for a copy that pip has not installed."""
    if installed_version("steadytune") is None:
        return []
    requirements = [Requirement(line) for line in metadata.requires("steadytune") or []]
    return [each for each in requirements if each.marker is None or each.marker.evaluate({"extra": ""})]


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
    content = os.urandom(_TIMED_BYTES)  # Some file systems compress.
    with lock.claim(folder, world), world.fail_together():
        path, began = folder / f"rank-{world.rank}", time.perf_counter()
        try:
            with path.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            rate = len(content) / (time.perf_counter() - began)
            path.unlink()
        except OSError as error:
            raise UserError(f"Rank {world.rank} cannot write to {folder.parent}: {error.strerror}.") from None
    slowest, free = min(world.all_gather(rate)), shutil.disk_usage(folder).free
    detail = f"every rank writes to {folder.parent.resolve()}, at {slowest / GB:.2f} GB/s; {free / GB:,.0f} GB free"
    return Finding("ok", detail, figures={"bytes_per_second": slowest, "free_bytes": free})


def seconds_for(work: Callable[[], object], device: torch.device) -> float:
    """Return the mean seconds that `work` takes, after a warm-up call that compiles kernels and opens connections."""
    backend = torch.get_device_module(device)
    work()
    backend.synchronize(device)
    began = time.perf_counter()
    for _ in range(_REPEATS):
        work()
    backend.synchronize(device)
    return (time.perf_counter() - began) / _REPEATS
