"""Holds an adapter to the base that it was trained on, whose hashes its run has recorded."""

import logging
from pathlib import Path

from ..checkpoint.files import read_json
from ..checkpoint.run_state import RunState
from ..config import Config
from ..errors import UserError
from ..file_names import ADAPTER_CONFIG
from ..identity import ModelIdentity
from ..model.identity import holds_language_part, weights_differ

logger = logging.getLogger(__name__)


def check_given_adapter(config: Config, base: ModelIdentity) -> None:
    """Apply `check_adapter_base` to the adapter that the flags name, if they name one."""
    if folder := config.lora_weight_path:
        how = f"as the model, with --lora_weight_path {folder}"
        check_adapter_base(Path(folder), base, config.model_revision, how)


def check_adapter_base(folder: Path, base: ModelIdentity, revision: str | None, how_to_name: str) -> None:
    """Refuse the loaded `base` if it has changed since the adapter in `folder` was trained on it.

    A base of another name or revision is the user's choice, and gets a warning. `how_to_name` ends the sentence "Name
    a base ..." for the command at hand. Nothing is known of the base of another trainer's adapter.
    """
    state = RunState.read(folder)
    if state is None or not _other_weights(state.identity.model, base):
        return
    settings, trained_on = read_json(folder / ADAPTER_CONFIG), state.identity.model.name
    name, stated = _absolute(base.name), _absolute(str(settings.get("base_model_name_or_path")))
    if (folder / "base").is_dir() and name in (stated, _absolute(str(folder / "base"))):
        return  # The export brings a base of its own, which the run has converted or resized.
    same_revision = settings.get("revision") in (None, revision)
    if name in (trained_on, stated) and same_revision:
        raise UserError(
            f"The base of the adapter in {folder} has changed: {base.name} has other weights than the adapter was "
            f"trained on, as when a model is trained further in its folder. Name a copy of the earlier model "
            f"{how_to_name}; `steadytune checkpoint export` writes one from its checkpoint. To use the adapter on the "
            "new weights, copy those to another folder, and name that in the same way."
        )
    logger.warning("The adapter in %s was trained on %s, and %s has other weights.", folder, trained_on, base.name)


def _other_weights(saved: ModelIdentity, current: ModelIdentity) -> bool:
    """The hashes of an image-text model cannot be compared with those of its language part."""
    if holds_language_part(saved.settings, current.settings) or holds_language_part(current.settings, saved.settings):
        return False
    return weights_differ(saved, current)


def _absolute(name: str) -> str:
    """A folder as an absolute path, and a name on the Hub as it is."""
    return str(Path(name).resolve()) if Path(name).exists() else name
