"""How much more memory this process can take before the system, or its container's limit, ends it."""

import ctypes
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_freed_memory() -> None:
    """Have glibc hand back the freed pages that it keeps for reuse."""
    if _TRIM:
        _TRIM(0)


def available_bytes() -> int:
    """Return the free host memory, within the cgroup limits of Slurm or Kubernetes, which psutil does not see."""
    room = [psutil.virtual_memory().available]
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers == "":  # Version 2.
            root, limit_file, used_keys = _CGROUPS, "memory.max", ("anon", "shmem")
        elif "memory" in controllers.split(","):
            root, limit_file, used_keys = _CGROUPS / "memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (root / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):  # No such file, or "max": this level sets no limit.
                usage = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                used = sum(int(usage.get(key, 0)) for key in used_keys)  # Cached files give way, and do not count.
                room.append(int((folder / limit_file).read_text()) - used)
    return min(room)
