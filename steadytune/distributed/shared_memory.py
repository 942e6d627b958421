"""Loads an object once on each node, and has the node's ranks map its tensors from one copy.

One rank loads the object and pickles it, with a reference to a file in place of each tensor's data. That is the file
which the tensor was mapped from, or else a new memfd: a file in memory that has no name, is not bound by the size of
/dev/shm, and goes with its last mapping, however the processes end. Each storage has a memfd of its own, so that it is
freed as soon as all ranks have moved it to their devices. Mappings are copy-on-write: a rank's writes stay its own.
"""

import ctypes
import gc
import io
import logging
import os
import pickle
import re
import resource
import socket
import sys
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from ..errors import one_line
from .host_memory import release_freed_memory
from .world import World

logger = logging.getLogger(__name__)

T = TypeVar("T")

_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC
# An entry of /proc/self/smaps: start, end, offset in the file, path, and the kilobytes that have been written to.
_MAPPING = re.compile(r"^(\w+)-(\w+) \S+ (\w+) \S+ \d+ *([^\n]*)$.*?^Anonymous: +(\d+)", re.MULTILINE | re.DOTALL)


class _Region(NamedTuple):
    """The bytes of a storage, in a file that any rank of the node can open at `path`."""

    path: str
    start: int
    stop: int


class _Handle(NamedTuple):
    """The memfd that describes a shared object."""

    path: str
    name: str  # Unique, since in another container the same path leads to some other process's file.


def load_once_per_node(load: Callable[[], T], key: str, world: World) -> T:
    """Return what `load` gives on the first of this node's ranks that have the same `key`. Every rank calls this.

    A rank that has no other to share with just calls `load`, and so does one for which sharing fails.
    """
    own = (socket.gethostname(), key)
    everyone = world.all_gather(own)
    loader, shares = everyone.index(own), everyone.count(own) > 1 and sys.platform == "linux"
    handle, problem, loaded = None, None, []
    with ExitStack() as open_files:
        with world.fail_together():
            if shares and world.rank == loader:
                loaded.append(load())
                try:
                    handle = _share(loaded, open_files)
                except Exception as error:  # A model's own code may hold anything, and pickle raises many kinds.
                    problem = one_line(error)
        handle = world.all_gather(handle)[loader]
        with world.fail_together():  # The loader's files stay open until every rank has mapped them.
            try:
                loaded = [_attach(handle)] if handle else loaded
            except Exception as error:
                problem = one_line(error)
    if problems := list(filter(None, world.all_gather(problem))):
        logger.warning(
            "The ranks of a node cannot share one copy of %s (%s), so they may need more host memory than planned.",
            key,
            problems[0],
        )
    with world.fail_together():
        result = loaded[0] if loaded else load()
    return result


def _share(loaded: list[Any], open_files: ExitStack) -> _Handle:
    """Move the object out of the list `loaded` and into files, without ever holding two copies of it."""
    pickled = io.BytesIO()
    storages: dict[int, torch.UntypedStorage] = {}
    _Pickler(pickled, storages).dump(loaded[0])
    loaded.clear()
    gc.collect()  # A model has reference cycles.

    # A large model has more storages than the usual soft limit of 1,024 open files.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    open_files.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
    mappings, regions = _unchanged_file_mappings(), {}
    open_once = cache(lambda path: _path_for_other_ranks(open_files.enter_context(open(path, "rb"))))  # noqa: SIM115
    while storages:
        key, storage = storages.popitem()
        address, size = storage.data_ptr(), storage.nbytes()
        if mapping := next((each for each in mappings if address in each.addresses), None):
            start = mapping.offset + address - mapping.addresses.start
            regions[key] = _Region(open_once(mapping.path), start, start + size)
        else:
            content = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
            regions[key] = _Region(_write_memfd("steadytune", content, open_files), 0, size)
            del storage, content
            release_freed_memory()
    name = f"steadytune-{uuid.uuid4().hex}"
    return _Handle(_write_memfd(name, pickle.dumps((regions, pickled.getvalue())), open_files), name)


def _attach(handle: _Handle) -> Any:
    """Unpickle a shared object, with its tensors on copy-on-write mappings of its files."""
    if handle.name not in os.readlink(handle.path):
        raise OSError("they do not see each other's processes")
    regions, pickled = pickle.loads(Path(handle.path).read_bytes())
    map_once = cache(lambda path: torch.UntypedStorage.from_file(path, False, os.path.getsize(path)))
    storages = {key: map_once(path)[start:stop] for key, (path, start, stop) in regions.items()}

    class Unpickler(pickle.Unpickler):
        persistent_load = storages.__getitem__

    try:
        return Unpickler(io.BytesIO(pickled)).load()
    finally:
        storages.clear()  # A class lives until a full garbage collection, and this one would keep every weight mapped.


class _Pickler(pickle.Pickler):
    """Leaves the tensors' data out of the pickle, and collects it in `storages`."""

    def __init__(self, file: io.BytesIO, storages: dict[int, torch.UntypedStorage]) -> None:
        super().__init__(file)
        self._storages = storages

    def reducer_override(self, value: Any) -> Any:
        """Pickle a CPU tensor as a view of its storage, and anything else as usual."""
        if type(value) is not torch.Tensor or not value.is_cpu:  # A parameter pickles its data as a plain tensor.
            return NotImplemented
        view = (value.storage_offset(), value.shape, value.stride())
        return _rebuild_tensor, (value.untyped_storage(), value.dtype, view, vars(value))

    def persistent_id(self, value: Any) -> int | None:
        """Collect a storage, and return the key that takes its place in the pickle. Return None for other values."""
        if not isinstance(value, torch.UntypedStorage):
            return None
        self._storages[id(value)] = value
        return id(value)


def _rebuild_tensor(storage: Any, dtype: torch.dtype, view: tuple[Any, ...], attributes: Any) -> torch.Tensor:
    tensor = torch.empty(0, dtype=dtype).set_(storage, *view)
    vars(tensor).update(attributes)
    return tensor


class _FileMapping(NamedTuple):
    addresses: range
    path: str
    offset: int


def _unchanged_file_mappings() -> list[_FileMapping]:
    """List the parts of this process's memory that are mapped from files, and have not been written to since."""
    entries = _MAPPING.findall(os.fsdecode(Path("/proc/self/smaps").read_bytes()))
    return [
        _FileMapping(range(int(start, 16), int(end, 16)), path, int(offset, 16))
        for start, end, offset, path, written in entries
        if os.path.isfile(path) and not int(written)
    ]


def _write_memfd(name: str, content: Any, open_files: ExitStack) -> str:
    """Write `content` to a new memfd, and return its path. Pythons built for an old glibc lack `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(os.strerror(ctypes.get_errno()))
    file = open_files.enter_context(open(descriptor, "wb"))  # noqa: SIM115
    file.write(content)
    file.flush()
    return _path_for_other_ranks(file)


def _path_for_other_ranks(file: Any) -> str:
    """Return the path under /proc at which other processes can open one of this process's open files."""
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"
