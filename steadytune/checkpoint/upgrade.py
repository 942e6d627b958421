"""Fills in, as a checkpoint is read, the settings that an earlier release had and did not record.

The rest of the package then sees one format, and never asks which release began a run. No file is changed.
"""

from typing import Any

_FIRST_DEFAULT_LENGTH = 2048


def upgrade_run(run: dict[str, Any]) -> None:
    """Complete the `plan` and the `identity`, which manifest.json and trainer_state.json both hold, in place."""
    data = run["identity"]["data"]
    if "max_length" not in data:
        data["max_length"] = _max_length(run["identity"])
    # Release 0.1 shuffled each example by itself. Release 0.2 marked the runs that it began with "rules": 2.
    run["plan"].setdefault("shuffle_by_row", data.get("rules") == 2)


def upgrade_manifest(manifest: dict[str, Any]) -> None:
    """Complete the content of manifest.json, in place."""
    upgrade_run(manifest)
    manifest["hardware"].setdefault("optimizer", "adamw")  # Release 0.1 ran every name of --optim as that.


def _max_length(identity: dict[str, Any]) -> int | None:
    """The length to which a run cut its examples, unless its command gives another."""
    if flags := identity["data"].get("flags"):
        length = flags.get("model_max_length", "")
        return int(length) if length.isdigit() else None
    # The first checkpoints record no flags. Their default was 2,048 tokens, or the model's context if that is less.
    settings = identity["model"]["settings"]
    context = (settings.get("text_config") or settings).get("max_position_embeddings")
    return min(context, _FIRST_DEFAULT_LENGTH) if context and context > 0 else _FIRST_DEFAULT_LENGTH
