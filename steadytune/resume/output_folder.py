"""What a run may replace or delete in its output folder: never an input, or another run's model."""

import logging
import os
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from ..checkpoint import files, store
from ..checkpoint.destination import Destination, OutputRecord
from ..checkpoint.files import holds_model, holds_whole_model, weight_files
from ..checkpoint.run_state import RunState
from ..config import Config
from ..errors import UserError
from ..export.prechecks import exports_own_base
from ..file_names import OUTPUT_RECORD, TRAINER_STATE, is_config_or_tokenizer
from ..identity import identity_differences
from ..model.architecture import Architecture

logger = logging.getLogger(__name__)

_FOLDER_INPUTS = ("model_name_or_path", "tokenizer_name", "config_name", "lora_weight_path")
_FILE_INPUTS = ("deepspeed", "template", "data_path", "eval_data_path", "sample_prompts")


def check_inputs_are_safe(config: Config, architecture: Architecture) -> None:
    """Raise if the output folder is not writable, or if the run would write over one of its own inputs."""
    out = Path(config.output_dir).resolve()
    existing = next(folder for folder in (out, *out.parents) if folder.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise UserError(f"Cannot write to --output_dir {config.output_dir}: {existing} is no folder that allows it.")
    targets = [folder.resolve() for folder in _model_folders(config, architecture)]
    for flag, path in _input_paths(config, _FOLDER_INPUTS):
        if path in targets:
            raise UserError(
                f"--{flag} is read from {path}, where this run would write its model. Give another --output_dir."
            )
    for flag, path in _input_paths(config, _FILE_INPUTS):
        if path.parent in targets and (
            is_config_or_tokenizer(path.name) or path.name in (TRAINER_STATE, OUTPUT_RECORD)
        ):
            raise UserError(
                f"--{flag} names {path}, and this run would write a file of its own there. Move that file out of "
                "--output_dir, or rename it."
            )


def _model_folders(config: Config, architecture: Architecture) -> list[Path]:
    """Return the folders into which this run will write a model: OUT, and perhaps OUT/merged and OUT/base."""
    out = Path(config.output_dir)
    folders = [out]
    if config.merge_lora:
        folders.append(out / "merged")
    if exports_own_base(config, architecture):
        folders.append(out / "base")
    return folders


def _input_paths(config: Config, flags: tuple[str, ...]) -> Iterator[tuple[str, Path]]:
    """Yield (flag, absolute path) for each existing file or folder that one of `flags` names."""
    for flag in flags:
        value = getattr(config, flag)
        for text in value if isinstance(value, tuple) else [value]:
            if text and os.path.exists(text):  # It may also be a name on the Hub, a prompt, or JSON.
                path = Path(text)
                yield flag, path.resolve()
                yield flag, path.parent.resolve() / path.name  # A link is replaced too.


def decide_record(config: Config, architecture: Architecture, state: RunState, checkpoint: Path | None) -> OutputRecord:
    """Return the record of what the run may replace in its output folder. Raise if it would harm a model there.

    `state` is the run as it begins, and `checkpoint` is what it resumes from. Nothing is written.
    """
    out = Path(config.output_dir)
    if checkpoint and (_is_inside(checkpoint, out) or holds_model(out) or store.checkpoints(out)):
        record = _record_for_used_folder(out, state, checkpoint)
    else:
        record = _record_for_fresh_start(out, state)
    last_step = max(state.step, state.plan.total_steps)
    if holds_whole_model(out) and last_step < record.model_step:
        raise UserError(
            f"{out} holds this run's model of step {record.model_step}, and this command would replace it with one of "
            f"step {last_step}. Give another --output_dir."
        )
    for folder in _model_folders(config, architecture):
        _check_run_wrote_model(folder, record if folder == out else OutputRecord.read(folder), record)
    goes_back = state.step < record.model_step
    record.superseded = holds_model(out) and (record.superseded or goes_back)
    return record


def _is_inside(checkpoint: Path, out: Path) -> bool:
    """Return whether `checkpoint`, or the target of its link, lies directly in `out`."""
    return out.resolve() in (checkpoint.resolve().parent, checkpoint.parent.resolve())


def _record_for_fresh_start(out: Path, state: RunState) -> OutputRecord:
    """Return the record for a new run, or for one that branches into a new folder. Raise if a model is there."""
    saved_state = RunState.read(out)
    is_other_run = saved_state and (saved_state.finished or identity_differences(saved_state.identity, state.identity))
    earlier_try = None if is_other_run else OutputRecord.read(out)
    if earlier_try and earlier_try.exporting:  # It was killed between its first exported file and its last.
        return replace(earlier_try, superseded=True, model_step=0)
    if holds_model(out):
        kind = "a model" if holds_whole_model(out) else "a damaged model"
        raise UserError(
            f"{out} holds {kind}, and no checkpoint to resume from. Give another --output_dir, or delete that folder. "
            "To train a model further, name it as --model_name_or_path."
        )
    record = OutputRecord(run_id=secrets.token_hex(8))
    if earlier_try and not earlier_try.model_step:
        record.files = earlier_try.files  # The log and flags of a try that ended before it saved anything.
    return record


def _record_for_used_folder(out: Path, state: RunState, checkpoint: Path) -> OutputRecord:
    """Return the record for a run that resumes where a model or checkpoints are. Raise if they are another run's."""
    output_record = OutputRecord.read(out)
    saved_state = RunState.read(out)
    if _is_inside(checkpoint, out):
        owns_folder = _owns_folder(state, output_record, saved_state)
        has_other_checkpoints = False
    else:
        owns_folder = _is_same_branch(state, saved_state)
        checkpoints = store.checkpoints(out)
        has_other_checkpoints = bool(checkpoints) and not _is_same_branch(state, RunState.read(checkpoints[0]))
    if has_other_checkpoints or (holds_model(out) and not owns_folder):
        raise UserError(f"{out} holds the work of another run than {checkpoint}. Give another --output_dir.")

    run_id = state.run_id or secrets.token_hex(8)
    if output_record is None:
        model_step = store.recorded_step(out) if holds_model(out) else None
        return OutputRecord(run_id, model_step=model_step or 0, inherited=True)
    is_own_record = output_record.run_id == state.run_id or (owns_folder and state.run_id is None)
    if not is_own_record:  # The other run has left no model here.
        return OutputRecord(run_id)
    # A copy of a folder has the same run id, so a checkpoint from there may be of another branch than the model.
    if saved_state and not _is_same_branch(state, saved_state):
        output_record.superseded = True
    return output_record


def _owns_folder(state: RunState, output_record: OutputRecord | None, saved_state: RunState | None) -> bool:
    """Return whether the run of `state` is the one that wrote the output folder in which its checkpoint lies."""
    if state.run_id:
        owner = output_record or saved_state  # The record may have been lost.
        return owner is not None and owner.run_id == state.run_id
    # Without an id, as from another trainer, the folder counts as the run's own unless that is known to be wrong.
    if output_record:
        return output_record.inherited
    return saved_state is None or not identity_differences(saved_state.identity, state.identity)


def _is_same_branch(state: RunState, other: RunState | None) -> bool:
    """Return whether the two are states of one run, of which one was trained on into the other."""
    if other is None:
        return False
    if state.run_id is None:  # Only a log can show it.
        return bool(state.log_history) and state.leads_to(other)
    return state.run_id == other.run_id and (state.leads_to(other) or other.leads_to(state))


def _check_run_wrote_model(folder: Path, folder_record: OutputRecord | None, run_record: OutputRecord) -> None:
    """Raise if `folder` has a whole model that this run did not write, or that was changed since."""
    if not holds_whole_model(folder):
        return  # What is left of a damaged one is moved aside.
    record = folder_record or OutputRecord(None)
    names = [path.name for path in weight_files(folder)]
    if record.run_id == run_record.run_id and all(record.is_unchanged(folder, name) for name in names):
        return
    if run_record.inherited and not any(name in record.files for name in names):
        return  # Nothing shows who wrote it, so it is moved aside.
    raise UserError(
        f"{folder} holds a model that this run did not write, or that was changed since. Move it away, or give "
        "another --output_dir."
    )


def take_over(out: Path, record: OutputRecord, step: int, damaged: Mapping[Path, str]) -> None:
    """Write the folder's record, and rename damaged checkpoints and those past `step`, where the run begins."""
    with files.writing(out):
        record.write(out)
        if record.superseded:
            logger.warning("The run does not go on from the model in %s, which is moved aside at the end.", out)
            if merged := OutputRecord.read(out / "merged"):
                replace(merged, superseded=True).write(out / "merged")
        for folder in damaged:
            logger.warning("%s is kept as %s.", folder.name, store.set_aside(folder, "damaged").name)
        # Left in place, these would be taken for the run's newest when it is next resumed.
        later = [folder for saved, folder in store.saved_by_steadytune(out).items() if saved > step]
        later += [folder for folder in store.checkpoints(out) if (store.foreign_step(folder) or 0) > step]
        for folder in later:
            store.supersede(folder)


def begin_export(config: Config, out: Destination) -> None:
    """Record that an export has begun, and move aside an old OUT/merged that this export will not renew."""
    out.note(exporting=True)
    merged = out.path / "merged"
    is_input = any(path == merged.resolve() for _, path in _input_paths(config, _FOLDER_INPUTS))
    if config.lora and not config.merge_lora and holds_model(merged) and not is_input:
        with files.writing(out.path):
            out.move_aside([merged.name])
