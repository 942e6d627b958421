"""Which device a rank trains on, and why a GPU that is there cannot be used."""

import logging
import os
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from ..errors import UserError, one_line

logger = logging.getLogger(__name__)

_OLDEST_DRIVER = {12: 525, 13: 580}  # For each major version of CUDA, on Linux.
_OTHER_BUILD = "(see https://pytorch.org/get-started/locally/)"
_OR_THE_CPU = "To train on the CPU all the same, add --use_cpu."
_PCI_DEVICES, _NVIDIA, _DISPLAY_CONTROLLER = Path("/sys/bus/pci/devices"), "0x10de", "0x03"


class Gpu(NamedTuple):
    name: str
    driver: str


def choose_device(use_cpu: bool) -> torch.device:
    """Return this rank's device, with CUDA started. Raise if the node has a GPU that cannot be used."""
    if use_cpu:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        _refuse_unusable_gpu()
        return torch.device("cpu")
    # Packs come in ever new sizes, which leave gaps between fixed segments. torch reads this as CUDA starts.
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & set(os.environ):
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    device = torch.device("cuda", _gpu_index())
    try:
        _start(device)
    except RuntimeError as error:
        if "no kernel image" in str(error):
            fix = f"This torch was not built for it. Install a build for another version of CUDA {_OTHER_BUILD}."
        else:
            fix = "See with nvidia-smi whether another process holds it, or choose one with CUDA_VISIBLE_DEVICES."
        reason = str(error).partition("\n")[0]  # The other lines are advice on debugging kernels.
        raise UserError(f"GPU {device.index} cannot run a kernel ({reason}). {fix} {_OR_THE_CPU}") from None
    return device


def warn_if_bf16_is_emulated(device: torch.device) -> None:
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        logger.warning(
            "The %s has no bf16 arithmetic, so --bf16 is emulated, and several times slower. Use --fp16 on this GPU.",
            torch.cuda.get_device_name(device),
        )


def nvidia_gpus() -> list[Gpu]:
    """Return the GPUs that nvidia-smi lists, whether or not torch can use them."""
    lines = [line for line in _ask_nvidia_smi().splitlines() if line.startswith("0x")]
    return [Gpu(name.strip(), driver.strip()) for _, name, driver in (line.split(",") for line in lines)]


def _ask_nvidia_smi() -> str:
    """Return nvidia-smi's list of GPUs or its error message, or "" if it cannot be run."""
    # The PCI id, which begins with 0x, tells a GPU's line from a line of an error message.
    command = ["nvidia-smi", "--query-gpu=pci.device_id,name,driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _gpu_index() -> int:
    """Return the index of this rank's GPU, which is usually its local rank. Raise if there is no such GPU."""
    if dist.is_initialized() and torch.cuda.current_device():
        return torch.cuda.current_device()  # The caller has chosen, as Ray Train does.
    count, local_rank = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", 0))
    # With --gpus-per-task=1, Slurm shows each task its own GPU, as number 0. Ranks that a launcher starts inside one
    # task are not tasks: they would all be on that GPU.
    is_slurm_task = os.environ.get("SLURM_LOCALID") == str(local_rank)
    if count == 1 and (is_slurm_task or dist.is_initialized()):
        return 0
    if local_rank >= count:
        raise UserError(f"Local rank {local_rank} has no GPU: this node shows {count}. Start no more ranks than GPUs.")
    return local_rank


def _start(device: torch.device) -> None:
    """Select the GPU and run a first kernel, which fails if the GPU is taken or torch has no code for it."""
    torch.cuda.set_device(device)
    torch.ones(1, device=device).item()


def _refuse_unusable_gpu() -> None:
    """Raise if the node has an NVIDIA GPU that torch cannot use. A run would otherwise fall back to the CPU."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):  # The last is Slurm's word for no GPU.
        return
    if gpus := nvidia_gpus():
        raise UserError(f"This node has a GPU ({gpus[0].name}), but {_cause_and_fix(gpus[0])} {_OR_THE_CPU}")
    answer = _ask_nvidia_smi()
    # A job or a container that was given no GPU still sees the node's bus. There nvidia-smi finds none, or is absent.
    if "version mismatch" in answer or ("failed" in answer.lower() and _pci_bus_has_nvidia_gpu()):
        raise UserError(
            f"This node has an NVIDIA GPU, but its driver does not answer ({' '.join(answer.split())[:200]}). Restart "
            "the node after a driver upgrade. Reinstall the driver after a kernel upgrade, or restart the container. "
            f"{_OR_THE_CPU}"
        )


def _pci_bus_has_nvidia_gpu() -> bool:
    for device in _PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            if vendor == _NVIDIA and kind.startswith(_DISPLAY_CONTROLLER):
                return True
    return False


def _cause_and_fix(gpu: Gpu) -> str:
    """Return a message that says why torch cannot use `gpu`, and how to mend that."""
    if not torch.version.cuda:
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build {_OTHER_BUILD}."
    needed = _OLDEST_DRIVER.get(int(torch.version.cuda.split(".")[0]), 0)
    if int(gpu.driver.split(".")[0]) < needed:
        return (
            f"its driver is {gpu.driver}, and this torch was built for CUDA {torch.version.cuda}, which needs {needed} "
            f"or newer. Update the driver, or install a build of torch for an older CUDA {_OTHER_BUILD}."
        )
    reason = "it finds no device"
    try:
        torch.cuda.init()  # This raises what is_available() gave, once only, as a warning.
    except RuntimeError as error:
        reason = one_line(error)[:300]
    return f"torch cannot start CUDA ({reason}). Check CUDA_VISIBLE_DEVICES, and that a container was given the GPUs."
