"""--push_to_hub: uploads the export and its card in one commit. Checkpoints, logs and the user's files stay here."""

import logging
import re
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from ..checkpoint import files
from ..checkpoint.model_files import is_companion
from ..config import Config
from ..errors import RunError, UserError, one_line
from ..model.assets import asset_names
from .card import CARD

logger = logging.getLogger(__name__)

_MODEL_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_FILES = (_ADAPTER_CONFIG, "adapter_model.safetensors")


def check_upload(config: Config) -> None:
    """What can be known before training, without the network."""
    if not config.push_to_hub:
        if config.hub_model_id or config.hub_token or config.hub_revision or config.hub_private_repo:
            logger.info("Without --push_to_hub, nothing is uploaded and the --hub_* flags have no effect.")
        return
    if not (config.hub_model_id or config.output_dir):  # A dry run needs neither.
        return
    try:
        validate_repo_id(_repository(config))
    except HFValidationError as error:
        raise UserError(f"--push_to_hub needs another --hub_model_id: {one_line(error)}") from None
    if not (config.hub_token or get_token()):
        logger.warning(
            "--push_to_hub finds no token. Run `hf auth login` before this run ends, or the upload will fail."
        )


def upload(config: Config) -> None:
    out, repository = Path(config.output_dir), _repository(config)
    names = _export_names(out)
    if config.merge_lora:
        names += [f"merged/{name}" for name in _export_names(out / "merged")]
    if _ADAPTER_CONFIG in names:
        base = Path(files.read_json(out / _ADAPTER_CONFIG)["base_model_name_or_path"])
        if base == (out / "base").resolve():
            names += [f"base/{name}" for name in _export_names(base)]
        if base.is_absolute():
            logger.warning(
                "The adapter names its base by a path on this machine, %s. Others must load a base first.", base
            )
    logger.info("Uploading %d files to %s.", len(names), repository)
    try:
        address = _commit(config, repository, {name: out / name for name in names})
    except Exception as error:  # The Hub's, the HTTP client's and the storage client's errors share no class.
        raise RunError(
            f"The upload to {repository} failed: {one_line(error)[:400].rstrip('.')}. "
            f"The model is safe in {out}. Rerun the same command to upload it."
        ) from None
    logger.info("Uploaded the model to %s", address)


def _repository(config: Config) -> str:
    return config.hub_model_id or Path(config.output_dir).resolve().name


def _export_names(folder: Path) -> list[str]:
    is_adapter = all((folder / name).is_file() for name in _ADAPTER_FILES)
    names = asset_names(folder, with_config=not is_adapter)
    if is_adapter:
        names += _ADAPTER_FILES
    else:
        names += sorted(path.name for path in folder.iterdir() if _MODEL_WEIGHTS.fullmatch(path.name))
    if (folder / CARD).is_file():
        names.append(CARD)
    return names


def _read_by_loaders(path: str) -> bool:
    """Left in a repository by an earlier upload, such a file would be loaded with the new ones, or in their place."""
    folder, _, name = path.rpartition("/")
    is_weights = name in _ADAPTER_FILES or bool(_MODEL_WEIGHTS.fullmatch(name))
    return folder in ("", "merged", "base") and (is_weights or is_companion(name))


def _commit(config: Config, repository: str, paths: dict[str, Path]) -> str:
    """Returns the repository's address."""
    hub, branch = HfApi(token=config.hub_token), config.hub_revision
    created = hub.create_repo(repository, private=config.hub_private_repo, exist_ok=True)
    if branch not in (None, "main"):
        hub.create_branch(created.repo_id, branch=branch, exist_ok=True)
    try:
        present = hub.list_repo_files(created.repo_id, revision=branch)
    except HfHubHTTPError as error:
        if error.response.status_code != 404:  # A repository with no commit has no list.
            raise
        present = []
    stale = [name for name in present if name not in paths and _read_by_loaders(name)]
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        *(CommitOperationAdd(name, path) for name, path in paths.items()),
        *(CommitOperationDelete(name) for name in stale),
    ]
    hub.create_commit(created.repo_id, operations, revision=branch, commit_message="Upload the fine-tuned model")
    return str(created)
