"""How much memory a rank may use, the most that it has used, and whether it has run out."""

import re
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import psutil
import torch

from ..distributed.host_memory import release_freed_memory

# torch's CPU allocator, cuBLAS and CUDA itself each raise a plain RuntimeError.
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED|bad_alloc", re.IGNORECASE)
_POLL_SECONDS = 0.004
_TRIM_EVERY = 1 << 24  # Bytes of growth. Pages that are handed back must be faulted in again, which takes time.


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))


def usable(device_type: str, capacity: float, persistent: float = 0) -> float:
    """Return how many of `capacity` bytes a plan may fill, after a margin for the allocator's fragmentation.

    `persistent` bytes are allocated once and never freed, so on a GPU they leave no gaps.
    """
    if device_type == "cuda":
        return capacity - max(0.08 * (capacity - persistent), 0.025 * capacity, 1e9)
    return capacity - max(0.03 * capacity, 5e7)


def free_gpu_bytes(device: torch.device) -> int:
    """Return the GPU memory that this process could use: what is free, and what torch's allocator has reserved."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def resident_bytes() -> int:
    """Return this process's resident memory, after having glibc hand back its free pages."""
    release_freed_memory()
    return psutil.Process().memory_info().rss


class GpuGauge:
    """Measures a GPU's memory through torch's allocator, and holds that to `limit` bytes."""

    def __init__(self, device: torch.device, limit: float | None) -> None:
        self._device, self._total = device, torch.cuda.get_device_properties(device).total_memory
        self._limit = min(limit or self._total, self._total)
        if self._limit < self._total:  # The allocator would otherwise go on caching freed blocks past the limit.
            torch.cuda.set_per_process_memory_fraction(self._limit / self._total, device)

    def capacity(self) -> float:
        """Return the bytes that this rank may use, those in use included."""
        return min(free_gpu_bytes(self._device), self._limit)

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._device)

    def peak(self) -> int:
        """Return the most bytes that were allocated at once since `reset_peak`."""
        return torch.cuda.max_memory_allocated(self._device)

    def exact(self) -> AbstractContextManager[None]:
        """Do nothing, since a GPU's `peak` never counts memory that is only cached for reuse."""
        return nullcontext()

    def close(self) -> None:
        """Lift the allocator's limit."""
        if self._limit < self._total:
            torch.cuda.set_per_process_memory_fraction(1.0, self._device)


class HostGauge:
    """Watches the process's resident memory from a thread, and keeps freed memory from counting against the limit.

    glibc holds on to freed blocks, and tensors of ever new sizes leave so many gaps that resident memory drifts far
    above what is in use. Near the limit, the thread has glibc hand those pages back.
    """

    def __init__(self, limit: float) -> None:
        self._limit, self._process = limit, psutil.Process()
        self._trim_above = usable("cpu", limit)
        self._peak = self._trimmed_to = resident_bytes()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="memory gauge", daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        """Poll the resident memory for its peak until `close`, and have glibc release free pages near the limit."""
        while not self._closed.wait(_POLL_SECONDS):
            resident = self._process.memory_info().rss
            self._peak = max(self._peak, resident)
            self._trimmed_to = min(self._trimmed_to, resident)
            if resident > max(self._trim_above, self._trimmed_to + _TRIM_EVERY):
                self._trimmed_to = resident_bytes()

    def capacity(self) -> float:
        return self._limit

    def reset_peak(self) -> None:
        self._peak = 0

    def peak(self) -> int:
        return max(self._peak, self._process.memory_info().rss)

    @contextmanager
    def exact(self) -> Iterator[None]:
        """Release freed pages eagerly inside the block, so that `peak` counts only memory that is in use."""
        self._trimmed_to = resident_bytes()
        usual, self._trim_above = self._trim_above, 0
        try:
            yield
        finally:
            self._trim_above = usual

    def close(self) -> None:
        self._closed.set()
        self._thread.join()


Gauge = GpuGauge | HostGauge


def open_gauge(device: torch.device, limit_gb: float | None) -> Gauge | None:
    """Return a gauge of the device's memory, or None on a CPU without a limit, whose free memory is not ours alone."""
    limit = None if limit_gb is None else limit_gb * 1e9
    if device.type == "cuda":
        return GpuGauge(device, limit)
    return None if limit is None else HostGauge(limit)
