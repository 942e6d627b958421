"""The files of a model or an adapter in a folder, whoever wrote them."""

from collections.abc import Callable, Collection
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ..file_names import ADAPTER_FORMATS, MODEL_FORMATS, is_weight_file
from . import files


def listed_shards(index: Path) -> set[str]:
    """Return the names of the shard files that an index lists. A damaged index lists none."""
    weight_map = files.read_json(index).get("weight_map")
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
