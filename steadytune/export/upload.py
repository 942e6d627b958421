"""--push_to_hub: uploads the export and its card. Checkpoints, logs and the user's files stay here."""

import hashlib
import json
import logging
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import HfApi, ModelInfo, get_token
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import validate_repo_id

from ..checkpoint import files, store
from ..checkpoint.destination import OutputRecord
from ..checkpoint.files import holds_model, weight_files, weight_names
from ..config import Config
from ..errors import RunError, UserError, one_line
from ..file_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, WEIGHTS, is_config_or_tokenizer
from ..model.assets.base_files import asset_names
from .card import CARD, is_local_path

logger = logging.getLogger(__name__)

_ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)
# The settings in which transformers and peft note where a model or a tokenizer was loaded from.
_PATH_SETTING = re.compile(r"\w*(name_or_path|_file)")
_MODEL_FOLDERS = ("", "merged/", "base/")  # Those that an upload writes to.
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack")
_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class _Branch:
    repository: str
    private: bool
    commit: str | None
    # Left in place, these files would be loaded with the new ones, or instead of them.
    read_by_loaders: list[str]
    # The files of the model that an upload would replace, each with its SHA-256 if the Hub tells it.
    weights: dict[str, str | None]


def check_upload(config: Config) -> set[str]:
    """Refuse, before training, a repository that the upload would refuse. Nothing is written, here or on the Hub.

    Returns the SHA-256 of the weights there that are this run's. `upload` needs them, since by then a newer model may
    have replaced the files that showed it.
    """
    if not config.push_to_hub:
        flags = (config.hub_model_id, config.hub_token, config.hub_revision, config.hub_private_repo)
        if any(flags) or config.hub_overwrite:
            logger.info("Without --push_to_hub, nothing is uploaded and the --hub_* flags have no effect.")
        return set()
    if not (config.hub_model_id or config.output_dir):  # A dry run needs neither.
        return set()
    try:
        validate_repo_id(_repo_id(config))
    except HFValidationError as error:
        raise UserError(f"--push_to_hub needs another --hub_model_id: {one_line(error)}") from None
    if not (config.hub_token or get_token()):
        logger.warning(
            "--push_to_hub finds no token. Run `hf auth login` before this run ends, or the upload will fail."
        )
        return set()
    hub, repository = HfApi(token=config.hub_token), _repo_id(config)
    try:
        if "/" not in repository:
            repository = f"{hub.whoami()['name']}/{repository}"
        branch = _read_branch(hub, repository, config.hub_revision)
    except RepositoryNotFoundError:
        return set()
    except Exception as error:  # Training needs no Hub, and the upload asks again.
        message = "The Hub gives no answer about %s (%s). The run goes on, and asks again before it uploads."
        logger.warning(message, repository, _error_text(error))
        return set()
    own = _own_weights(Path(config.output_dir), branch) if config.output_dir else set()
    _refuse_public_or_overwrite(config, branch, own)
    if branch.private and config.hub_private_repo is False:
        logger.info("%s is private and stays so: --hub_private_repo False opens no repository.", branch.repository)
    return own


def upload(config: Config, own_weights: Collection[str]) -> None:
    """Upload the export to the Hub, after checking the repository again. `own_weights` come from `check_upload`."""
    out, repository = Path(config.output_dir), _repo_id(config)
    names = _exported_file_names(out)
    if config.merge_lora:
        names += [f"merged/{name}" for name in _exported_file_names(out / "merged")]
    if _has_exported_base(out):
        names += [f"base/{name}" for name in _exported_file_names(out / "base")]
    logger.info("Uploading %d files to %s.", len(names), repository)
    # Noted first, since an upload that fails may have left some of them there.
    own = _record_uploads(
        out, {*own_weights, *(_sha256(out / name) for name in names if name.endswith(".safetensors"))}
    )
    try:
        with TemporaryDirectory() as staging:
            for name in names:
                _stage_file(out / name, Path(staging, name))
            address = _upload_folder(config, Path(staging), own)
    except UserError as refusal:
        raise UserError(f"{refusal} The model is safe in {out}, and the rerun will not train again.") from None
    except Exception as error:  # The Hub's, the HTTP client's and the storage client's errors share no class.
        raise RunError(
            f"The upload to {repository} failed: {_error_text(error)}. "
            f"The model is safe in {out}. Rerun the same command to upload it."
        ) from None
    logger.info("Uploaded the model to %s", address)


def _repo_id(config: Config) -> str:
    return config.hub_model_id or Path(config.output_dir).resolve().name


def _error_text(error: Exception) -> str:
    return one_line(error)[:400].rstrip(".")


def _read_branch(hub: HfApi, repository: str, revision: str | None) -> _Branch:
    """Ask the Hub what a branch holds. One that does not exist yet is described as it will begin: as main."""
    model_info = partial(hub.model_info, repository, files_metadata=True, timeout=_TIMEOUT_SECONDS)
    info = main = model_info()
    on_side_branch = revision not in (None, "main")
    if on_side_branch:
        with suppress(RevisionNotFoundError):
            info = model_info(revision=revision)

    def download(cache: str, folder: str, name: str) -> Path:
        return Path(hub.hf_hub_download(repository, folder + name, revision=info.sha, cache_dir=cache))

    hashes = _file_hashes(info)
    model_files, asset_files = [], []
    for folder in _MODEL_FOLDERS:
        names = [path.removeprefix(folder) for path in hashes if path.startswith(folder)]
        asset_files += [folder + name for name in names if is_config_or_tokenizer(name)]
        with TemporaryDirectory() as cache:
            model_files += [folder + name for name in weight_names(names, partial(download, cache, folder))]
    # A model in a format that the upload leaves in place would still lose its card and its configuration.
    weights = {path: hashes[path] for path in model_files or hashes if path.endswith(_WEIGHT_SUFFIXES)}
    if on_side_branch:  # What main has too is not lost.
        on_main = _file_hashes(main).items()
        weights = {path: sha256 for path, sha256 in weights.items() if (path, sha256) not in on_main}
    return _Branch(repository, bool(info.private), info.sha, model_files + asset_files, weights)


def _file_hashes(info: ModelInfo) -> dict[str, str | None]:
    """Return each file's SHA-256 by its path, or None. The Hub tells it for large files, as weights are."""
    return {file.rfilename: file.lfs.sha256 if file.lfs else None for file in info.siblings or ()}


def _refuse_public_or_overwrite(config: Config, branch: _Branch, own_weights: Collection[str]) -> None:
    """Raise if the upload would publish the model, or replace another, and no flag says so."""
    faults = {}
    if not branch.private and config.hub_private_repo is not False:
        faults["is public"] = "--hub_private_repo False to publish the model"
    others = [name for name, sha256 in branch.weights.items() if sha256 not in own_weights]
    if others and not config.hub_overwrite:
        faults[f"holds a model that this run did not upload ({others[0]})"] = "--hub_overwrite to replace that one"
    if faults:
        raise UserError(
            f"The Hub's repository {branch.repository} {', and '.join(faults)}. Give another --hub_model_id, or "
            f"{' and '.join(faults.values())}."
        )


def _own_weights(out: Path, branch: _Branch) -> set[str]:
    """Return the SHA-256 of the weights on `branch` that the run in `out` has uploaded, or that equal its own."""
    record = OutputRecord.read(out)
    run_goes_on = holds_model(out) or store.checkpoints(out)  # Otherwise the record is an earlier run's.
    uploaded = record.uploaded if record and run_goes_on else []
    return {
        sha256
        for name, sha256 in branch.weights.items()
        if sha256 and (sha256 in uploaded or ((out / name).is_file() and _sha256(out / name) == sha256))
    }


def _record_uploads(out: Path, hashes: set[str]) -> set[str]:
    """Add `hashes` to those that the run has uploaded, and return them all."""
    record = OutputRecord.read(out)
    if record is None:
        return hashes
    hashes = hashes.union(record.uploaded)
    with files.writing(out):
        replace(record, uploaded=sorted(hashes)).write(out)
    return hashes


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _has_exported_base(out: Path) -> bool:
    """Return whether `out` holds an adapter for OUT/base, and the run wrote that folder, and not the user."""
    base = files.read_json(out / ADAPTER_CONFIG).get("base_model_name_or_path") or ""
    record, base_record = OutputRecord.read(out), OutputRecord.read(out / "base")
    return bool(Path(base).name == "base" and record and base_record and base_record.run_id == record.run_id)


def _exported_file_names(folder: Path) -> list[str]:
    is_adapter = all((folder / name).is_file() for name in _ADAPTER_FILES)
    names = asset_names(folder, with_config=not is_adapter)
    names += _ADAPTER_FILES if is_adapter else [path.name for path in weight_files(folder, (WEIGHTS,))]
    if (folder / CARD).is_file():
        names.append(CARD)
    return names


def _stage_file(source: Path, target: Path) -> None:
    """Link `target` to `source`, or copy a config with each local path in it cut to ./NAME."""

    def shorten_paths(settings: dict[str, Any]) -> dict[str, Any]:
        for name, value in settings.items():
            if _PATH_SETTING.fullmatch(name) and isinstance(value, str) and is_local_path(value):
                settings[name] = f"./{Path(value).name}"  # No model on the Hub has such a name.
        return settings

    target.parent.mkdir(parents=True, exist_ok=True)
    published = files.read_json(source) if source.name.endswith("config.json") else {}
    shortened = json.loads(json.dumps(published), object_hook=shorten_paths)
    if shortened == published:
        target.symlink_to(source.resolve())
    else:
        files.write_json(target, shortened)


def _upload_folder(config: Config, folder: Path, own_weights: Collection[str]) -> str:
    """Create the repository and branch if need be, commit `folder` to it, and return the repository's URL."""
    hub, revision = HfApi(token=config.hub_token), config.hub_revision
    # create_repo ignores `private` for a repository that exists, so only asking shows who can read it.
    created = hub.create_repo(_repo_id(config), private=config.hub_private_repo is not False, exist_ok=True)
    branch = _read_branch(hub, created.repo_id, revision)
    _refuse_public_or_overwrite(config, branch, own_weights)
    if revision not in (None, "main"):
        hub.create_branch(created.repo_id, branch=revision, revision=branch.commit, exist_ok=True)
    hub.upload_folder(
        repo_id=created.repo_id,
        folder_path=folder,
        revision=revision,
        delete_patterns=branch.read_by_loaders or None,  # Those that it does not replace.
        parent_commit=branch.commit,  # The Hub refuses the commit if another has arrived while the files were sent.
        commit_message="Upload the fine-tuned model",
    )
    return str(created)
