"""What a branch of a repository on the Hub holds, as far as an upload to it must know."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import HfApi, ModelInfo
from huggingface_hub.errors import RevisionNotFoundError

from ..checkpoint.model_files import weight_names
from ..file_names import is_companion

_MODEL_FOLDERS = ("", "merged/", "base/")  # Those that an upload writes to.
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack")
_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Branch:
    repository: str
    private: bool
    commit: str | None
    # Left in place, these files would be loaded with the new ones, or instead of them.
    read_by_loaders: list[str]
    # The files of the model that an upload would replace, each with its SHA-256 if the Hub tells it.
    weights: dict[str, str | None]


def read_branch(hub: HfApi, repository: str, revision: str | None) -> Branch:
    """Ask the Hub about a branch. One that does not exist yet is described as it will begin: as a copy of main."""
    ask = partial(hub.model_info, repository, files_metadata=True, timeout=_TIMEOUT_SECONDS)
    info = main = ask()
    on_side_branch = revision not in (None, "main")
    if on_side_branch:
        with suppress(RevisionNotFoundError):
            info = ask(revision=revision)
    hashes = _hashes(info)
    loaded, companions = [], []
    for folder in _MODEL_FOLDERS:
        names = [path.removeprefix(folder) for path in hashes if path.startswith(folder)]
        companions += [folder + name for name in names if is_companion(name)]
        with TemporaryDirectory() as cache:
            download = partial(_download, hub, repository, info.sha, cache, folder)
            loaded += [folder + name for name in weight_names(names, download)]
    # A model in a format that the upload leaves in place would still lose its card and its configuration.
    weights = {path: hashes[path] for path in loaded or hashes if path.endswith(_WEIGHT_SUFFIXES)}
    if on_side_branch:  # What main has too is not lost.
        on_main = _hashes(main).items()
        weights = {path: sha256 for path, sha256 in weights.items() if (path, sha256) not in on_main}
    return Branch(repository, bool(info.private), info.sha, loaded + companions, weights)


def _hashes(info: ModelInfo) -> dict[str, str | None]:
    """Each file's SHA-256 by its path. The Hub tells it for large files, as weights are."""
    return {file.rfilename: file.lfs.sha256 if file.lfs else None for file in info.siblings or ()}


def _download(hub: HfApi, repository: str, commit: str | None, cache: str, folder: str, name: str) -> Path:
    return Path(hub.hf_hub_download(repository, folder + name, revision=commit, cache_dir=cache))
