"""Keeps a rerun from harming the model that an output folder already holds."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..checkpoint import store
from ..checkpoint.run_state import read_state
from ..checkpoint.store import holds_model
from ..config import Config
from ..errors import UserError
from ..schedule import new_plan
from .start import FIXED_BY_CHECKPOINT, differences, named_start

logger = logging.getLogger(__name__)


def log_if_finished(config: Config, current: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """The log history, if the output folder holds all that this command would make."""
    out = Path(config.output_dir)
    state = read_state(out)
    own = state.get("steadytune", {})
    exported = holds_model(out) and (not config.merge_lora or (own.get("merged") and holds_model(out / "merged")))
    if not (own.get("finished") and exported and named_start(config) in (None, own["named_start"])):
        return None
    if (
        differences(own["identity"], current)
        or own["identity"]["model"]["vocabulary"] != current["model"]["vocabulary"]
    ):
        return None
    plan = new_plan(config, current["data"]["examples"], 1, {name: own["plan"][name] for name in FIXED_BY_CHECKPOINT})
    if plan.total_steps > state["global_step"]:
        return None
    logger.info(
        "The run in %s already finished, at step %d, and is left as it is. To extend it, raise --num_train_epochs or "
        "--max_steps; to train anew, give another --output_dir.",
        out,
        state["global_step"],
    )
    return state["log_history"]


def refuse_to_overwrite(out: Path, start: Path | None, current: Mapping[str, Any]) -> None:
    """`start` is the checkpoint that the run resumes from."""
    if start is not None and start.resolve().parent != out.resolve() and start.parent != out:
        present = [*[out] * holds_model(out), *store.checkpoints(out)]
        owners = [read_state(folder).get("steadytune") for folder in present]
        if present and not any(own and not differences(own["identity"], current) for own in owners):
            raise UserError(f"{out} holds the work of another run than {start}. Give another --output_dir.")
    if start is None and holds_model(out) and read_state(out).get("steadytune", {}).get("finished", True):
        raise UserError(
            f"{out} holds a model, and no checkpoint to resume from. Give another --output_dir, or delete that folder. "
            "To train that model further, name it as --model_name_or_path."
        )
