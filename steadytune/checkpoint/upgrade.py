"""What earlier releases stored otherwise than today's, and how it is read as today's form. No file is changed.

A value that an earlier release did not record, and that cannot be inferred, stays unknown. identity.py and `RunState`
mark the fields where that can be.
"""

from pathlib import Path
from typing import Any

from safetensors import safe_open

from ..file_names import TRAINER_STATE
from ..model.loading.fingerprint import BaseModelRef
from ..state import is_finite
from .files import read_json

_FIRST_DEFAULT_LENGTH = 2048
# What runs did before these flags existed.
_NEWER_LORA_FLAGS = {"use_rslora": False, "use_dora": False, "lora_modules_to_save": [], "quantize_moe_experts": False}


def upgrade_manifest(manifest: dict[str, Any]) -> None:
    """Add to the content of manifest.json, in place, the fields that earlier releases did not write."""
    upgrade_run(manifest)
    manifest["hardware"].setdefault("optimizer", "adamw")  # Release 0.1 ran every name of --optim as that.


def upgrade_run(run: dict[str, Any]) -> None:
    """Add missing fields, in place, to the `plan` and `identity` that manifest.json and trainer_state.json hold."""
    data = run["identity"]["data"]
    data["flags"] = data.get("flags") or {}
    if "max_length" not in data:
        data["max_length"] = _infer_max_length(run["identity"])
    if data["flags"]:
        data["flags"].setdefault("objective", "sft")
    # Release 0.1 shuffled each example by itself. Release 0.2 marked the runs that it began with "rules": 2.
    run["plan"].setdefault("shuffle_by_row", data.get("rules") == 2)
    if adapter := run["identity"]["adapter"]:
        for flag, value in _NEWER_LORA_FLAGS.items():
            adapter["flags"].setdefault(flag, value)
        if adapter.get("experts_left_out") is None:  # Experts had an adapter only where peft gave them one.
            adapter["experts_left_out"] = "experts" not in adapter["flags"]["lora_target_modules"]


def _infer_max_length(identity: dict[str, Any]) -> int | None:
    """Return the length to which an earlier release cut the run's examples, or None if it cut none."""
    if flags := identity["data"]["flags"]:
        length = flags.get("model_max_length", "")
        return int(length) if length.isdigit() else None
    # The first checkpoints record no flags. Their default was 2,048 tokens, or the model's context if that is less.
    settings = identity["model"]["settings"]
    context = (settings.get("text_config") or settings).get("max_position_embeddings")
    return min(context, _FIRST_DEFAULT_LENGTH) if context and context > 0 else _FIRST_DEFAULT_LENGTH


def upgrade_model_config(config: Any, base: BaseModelRef, label_flags: dict[str, Any]) -> None:
    """Undo, in a checkpoint's text `config`, the RoPE scaling factor that was multiplied into max_position_embeddings.

    Only the checkpoints whose `base` has no tensor names did that.
    """
    rope = getattr(config, "rope_parameters", None) or {}
    was_scaled = base.altered and base.tensor_names is None and rope.get("rope_type") == "linear"
    if was_scaled and (label_flags.get("model_max_length") or 0) <= config.max_position_embeddings:
        config.max_position_embeddings //= int(rope["factor"])


def unchecked_non_finite_tensor(state_file: Path) -> str | None:
    """Return the key of a tensor with NaN or infinity in a state file of release 0.1, which saved without checking."""
    run = read_json(state_file.with_name(TRAINER_STATE)).get("steadytune")
    if isinstance(run, dict) and run.get("run_id"):  # Every later release gives its runs an id.
        return None
    with safe_open(state_file, "pt") as file:
        keys = file.keys()
    for key in keys:
        with safe_open(state_file, "pt") as file:  # Opened for each, so that pages that were read do not stay mapped.
            if not is_finite(file.get_tensor(key)):
                return key
    return None
