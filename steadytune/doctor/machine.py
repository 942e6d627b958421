"""What each rank runs on: its device, its driver and its libraries."""

import os
import platform
from collections import Counter
from importlib import metadata
from typing import Any

import psutil
import torch
from packaging.requirements import Requirement

from .. import __version__
from ..distributed.device import nvidia_gpus
from .findings import Finding

_SHOWN = ("torch", "transformers", "deepspeed", "peft", "triton", "flash-attn", "fla-core", "bitsandbytes")
# The report is meant to be posted in public, so it holds no other variables: they may be tokens.
_VARIABLES = ("NCCL_", "GLOO_", "TORCH_NCCL_", "CUDA_", "PYTORCH_", "OMP_", "DS_", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_TF32_VARIABLES = ("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "NVIDIA_TF32_OVERRIDE")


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
    missing = []
    for requirement in _requirements():
        version = versions[requirement.name]
        if version is None:
            missing.append(requirement)
        elif not requirement.specifier.contains(version, prereleases=True):
            return Finding("failed", f"{requirement.name} {version} is not supported", _pip_command([requirement]))
    if missing:
        return Finding("warning", f"missing: {', '.join(each.name for each in missing)}", _pip_command(missing))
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


def _pip_command(requirements: list[Requirement]) -> str:
    return "pip install " + " ".join(f"'{requirement}'" for requirement in requirements)
