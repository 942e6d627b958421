"""Reads and durably writes the files of checkpoints and models, and finds a model's weight files in a folder."""

import errno
import json
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from transformers.modeling_utils import str_to_torch_dtype

from ..errors import RunError, one_line
from ..file_names import ADAPTER_FORMATS, MODEL_FORMATS, is_weight_file
from ..hashing import hash_file, new_hash

_PIECE = 1 << 24  # Bytes.
_CODES = {dtype: code for code, dtype in str_to_torch_dtype.items()}  # As the header spells them.


class Entry(NamedTuple):
    """A tensor's line in the header of a safetensors file."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def header_entries(tensors: Mapping[str, torch.Tensor]) -> list[Entry]:
    return [Entry(name, value.dtype, tuple(value.shape)) for name, value in tensors.items()]


def write_tensors(
    path: Path, entries: list[Entry], tensors: Iterator[torch.Tensor], metadata: Mapping[str, str]
) -> dict[str, Any]:
    """Stream a safetensors file, taking one of `tensors` for each entry. Return its size and checksum."""

    def pieces() -> Iterator[torch.Tensor]:
        """Yield each tensor in flat pieces of its entry's dtype. Raise if its shape is not the entry's."""
        for entry in entries:
            tensor = next(tensors)
            if tuple(tensor.shape) != entry.shape:
                raise RunError(f"{entry.name} has the shape {tuple(tensor.shape)}, and should have {entry.shape}.")
            for piece in tensor.detach().reshape(-1).split(_PIECE // entry.dtype.itemsize):
                yield piece.to(entry.dtype)

    return write_pieces(path, entries, pieces(), metadata)


def write_pieces(
    path: Path, entries: list[Entry], pieces: Iterable[torch.Tensor], metadata: Mapping[str, str]
) -> dict[str, Any]:
    """Stream a safetensors file from flat `pieces`, in the entries' order and dtypes. Return its size and checksum."""
    # safetensors' own writer needs all tensors in memory at once.
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    offset = 0
    for entry in entries:
        span = [offset, offset + entry.size]
        offset += entry.size
        header[entry.name] = {"dtype": _CODES[entry.dtype], "shape": entry.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    data = (piece.cpu().view(torch.uint8).numpy() for piece in pieces)
    return _write(path, chain([len(text).to_bytes(8, "little") + text], data))


def _write(path: Path, pieces: Iterable[Any]) -> dict[str, Any]:
    """Write the byte `pieces` to `path`, flush it to the disk, and return its size and checksum."""
    digest, sent = new_hash(), 0
    with open(path, "wb") as file:
        for piece in pieces:
            digest.update(piece)
            file.write(piece)
            if file.tell() - sent >= _PIECE and hasattr(os, "posix_fadvise"):
                # This starts the write-back, so that the disk works while the rest is copied and fsync waits little.
                # It also frees the pages that have reached the disk, for the next pieces to use.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                sent = file.tell()
        file.flush()
        os.fsync(file.fileno())
        return {"bytes": file.tell(), "xxh3_128": digest.hexdigest()}


def describe(path: Path) -> dict[str, Any]:
    """Return the file's size and checksum, as the manifest records them."""
    return {"bytes": path.stat().st_size, "xxh3_128": hash_file(path)}


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty one if the file is missing, damaged or holds no object."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def write_json(path: Path, content: Any) -> None:
    """Write JSON atomically: readers see the old content or the new, never a part."""
    draft = path.with_name(f".{path.name}.partial")
    try:
        _write(draft, [json.dumps(content, indent=1).encode() + b"\n"])
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some file systems cannot flush a folder, and keep its names safe in their own way.
        if not (error.errno in (errno.EINVAL, errno.ENOTSUP) and path.is_dir()):
            raise
    finally:
        os.close(descriptor)


@contextmanager
def writing(what: object, advice: str = "") -> Iterator[None]:
    """Turn an operating system's error in the block into a `RunError` that says `what` cannot be written."""
    try:
        yield
    except Exception as error:
        # Libraries written in Rust report it as a plain exception with this text.
        if not isinstance(error, OSError) and "(os error " not in str(error):
            raise
        cause = getattr(error, "strerror", None) or one_line(error)
        raise RunError(f"Cannot write {what}: {cause}. {advice}".strip()) from None


def listed_shards(index: Path) -> set[str]:
    """Return the names of the shard files that an index lists. A damaged index lists none."""
    weight_map = read_json(index).get("weight_map")
    return set(map(str, weight_map.values())) if isinstance(weight_map, dict) else set()


def weight_names(
    names: Collection[str], locate: Callable[[str], Path], formats: tuple[str, ...] = MODEL_FORMATS + ADAPTER_FORMATS
) -> list[str]:
    """Return those of a folder's `names` that hold weights in one of `formats`, and their indexes.

    The shards are whatever an index lists: Qwen3.5's are like model.safetensors-00001-of-00002.safetensors.
    `locate` gives the path at which an index can be read.
    """
    by_name = {name for name in names if is_weight_file(name, formats)}
    listed = {shard for name in by_name if name.endswith(".json") for shard in listed_shards(locate(name))}
    return sorted(by_name | listed.intersection(names))


def weight_files(folder: Path, formats: tuple[str, ...] = MODEL_FORMATS + ADAPTER_FORMATS) -> list[Path]:
    """Return the paths of the model's or adapter's weight files in `folder`, with their indexes."""
    if not folder.is_dir():
        return []
    names = [path.name for path in folder.iterdir()]
    return [folder / name for name in weight_names(names, folder.joinpath, formats)]


def holds_model(folder: Path) -> bool:
    """Return whether `folder` has any weight file of a model or an adapter, even a damaged one."""
    return bool(weight_files(folder))


def _is_damaged(path: Path) -> bool:
    """Return whether a weight file or an index is unusable, as after a full disk or a broken copy."""
    if path.suffix == ".json":
        return not listed_shards(path)
    if path.suffix != ".safetensors":
        return False
    try:
        with safe_open(path, "pt"):  # This checks the header against the size, and reads no tensor.
            return False
    except (SafetensorError, OSError):
        return True


def holds_whole_model(folder: Path) -> bool:
    """Return whether the weights open, every shard that an index lists is there, and no shard has lost its index."""
    paths = set(weight_files(folder))
    listed = {folder / name for path in paths if path.suffix == ".json" for name in listed_shards(path)}
    if not paths or any(not path.is_file() or _is_damaged(path) for path in paths | listed):
        return False
    return not any("-of-" in path.name for path in paths - listed)
