"""Keeps a run from harming a model or an input in its output folder. Other files are moved aside as it writes."""

import logging
import os
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from ..checkpoint import files, store
from ..checkpoint.destination import Destination, OutputRecord
from ..checkpoint.foreign.detect import recorded_step
from ..checkpoint.model_files import holds_model, holds_whole_model, weight_files
from ..checkpoint.run_state import RunState
from ..config import Config
from ..errors import UserError
from ..export.prechecks import brings_its_base
from ..file_names import OUTPUT_RECORD, TRAINER_STATE, is_companion
from ..model.architecture import Architecture
from ..model.model_identity import differences

logger = logging.getLogger(__name__)

_FOLDER_INPUTS = ("model_name_or_path", "tokenizer_name", "config_name", "lora_weight_path")
_FILE_INPUTS = ("deepspeed", "template", "data_path", "eval_data_path", "sample_prompts")


def _model_folders(config: Config, architecture: Architecture) -> list[Path]:
    """Where this run will write a model."""
    out = Path(config.output_dir)
    folders = [out]
    if config.merge_lora:
        folders.append(out / "merged")
    if brings_its_base(config, architecture):
        folders.append(out / "base")
    return folders


def check_inputs_are_safe(config: Config, architecture: Architecture) -> None:
    """A rerun needs its inputs where they are, so they can be neither replaced nor moved aside."""
    out = Path(config.output_dir).resolve()
    existing = next(folder for folder in (out, *out.parents) if folder.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise UserError(f"Cannot write to --output_dir {config.output_dir}: {existing} is no folder that allows it.")
    targets = [folder.resolve() for folder in _model_folders(config, architecture)]
    for flag, path in _inputs(config, _FOLDER_INPUTS):
        if path in targets:
            raise UserError(
                f"--{flag} is read from {path}, where this run would write its model. Give another --output_dir."
            )
    for flag, path in _inputs(config, _FILE_INPUTS):
        if path.parent in targets and (is_companion(path.name) or path.name in (TRAINER_STATE, OUTPUT_RECORD)):
            raise UserError(
                f"--{flag} names {path}, and this run would write a file of its own there. Move that file out of "
                "--output_dir, or rename it."
            )


def _inputs(config: Config, flags: tuple[str, ...]) -> Iterator[tuple[str, Path]]:
    for flag in flags:
        value = getattr(config, flag)
        for text in value if isinstance(value, tuple) else [value]:
            if text and os.path.exists(text):  # It may also be a name on the Hub, a prompt, or JSON.
                path = Path(text)
                yield flag, path.resolve()
                yield flag, path.parent.resolve() / path.name  # A link is replaced too.


def judge(config: Config, architecture: Architecture, state: RunState, checkpoint: Path | None) -> OutputRecord:
    """The record that the output folder has under this run, with the run's id. Raises where a model is at stake.

    `state` is the run as it begins, and `checkpoint` is what it resumes from.
    """
    out = Path(config.output_dir)
    if checkpoint is not None and (_is_in(checkpoint, out) or holds_model(out) or store.checkpoints(out)):
        record = _record_to_go_on(out, state, checkpoint)
    else:
        record = _record_to_begin(out, state)
    last_step = max(state.step, state.plan.total_steps)
    if holds_whole_model(out) and last_step < record.model_step:
        raise UserError(
            f"{out} holds this run's model of step {record.model_step}, and this command would replace it with one of "
            f"step {last_step}. Give another --output_dir."
        )
    for folder in _model_folders(config, architecture):
        _check_model_is_ours(folder, record if folder == out else OutputRecord.read(folder), record)
    if holds_model(out) and state.step < record.model_step:
        record.superseded = True
    record.superseded &= holds_model(out)
    return record


def _is_in(checkpoint: Path, out: Path) -> bool:
    return out.resolve() in (checkpoint.resolve().parent, checkpoint.parent.resolve())


def _record_to_begin(out: Path, state: RunState) -> OutputRecord:
    """For a new run, or a branch of one in a folder of its own."""
    found, present = OutputRecord.read(out), RunState.read(out)
    if present and (present.finished or differences(present.identity, state.identity)):
        found = None  # The record is not that of an earlier try at this run.
    if found and found.exporting:  # That try was killed between its first exported file and its last.
        return replace(found, superseded=True, model_step=0)
    if holds_model(out):
        kind = "a model" if holds_whole_model(out) else "a damaged model"
        raise UserError(
            f"{out} holds {kind}, and no checkpoint to resume from. Give another --output_dir, or delete that folder. "
            "To train a model further, name it as --model_name_or_path."
        )
    record = OutputRecord(run_id=secrets.token_hex(8))
    if found and not found.model_step:
        record.files = found.files  # The log and flags of a try that ended before it saved anything.
    return record


def _record_to_go_on(out: Path, state: RunState, checkpoint: Path) -> OutputRecord:
    found, present, inside = OutputRecord.read(out), RunState.read(out), _is_in(checkpoint, out)
    same_run = _owns_its_folder(state, found, present) if inside else _is_same_branch(state, present)
    others = [] if inside else store.checkpoints(out)
    if (holds_model(out) and not same_run) or (others and not _is_same_branch(state, RunState.read(others[0]))):
        raise UserError(f"{out} holds the work of another run than {checkpoint}. Give another --output_dir.")

    if found and (found.run_id == state.run_id or (same_run and state.run_id is None)):
        # A copy of a folder has the same run id, so a checkpoint from there may be of another branch than the model.
        return replace(found, superseded=True) if present and not _is_same_branch(state, present) else found
    if found:  # Another run's, which left no model here.
        return OutputRecord(state.run_id or secrets.token_hex(8))
    model_step = (recorded_step(out) or 0) if holds_model(out) else 0
    return OutputRecord(state.run_id or secrets.token_hex(8), model_step=model_step, inherited=True)


def _owns_its_folder(state: RunState, found: OutputRecord | None, present: RunState | None) -> bool:
    """Whether the run of a checkpoint is the one whose folder it is in."""
    if state.run_id:
        owner = found or present  # The record may have been lost.
        return owner is not None and owner.run_id == state.run_id
    # Release 0.1 and other trainers gave a run no id, so the folder counts as its own unless that is known to be wrong.
    if found:
        return found.inherited
    return present is None or not differences(present.identity, state.identity)


def _is_same_branch(state: RunState, other: RunState | None) -> bool:
    """Whether the two are states of one run, of which one leads to the other."""
    if other is None:
        return False
    if state.run_id is None:  # Only a log can show it.
        return bool(state.log_history) and state.leads_to(other)
    return state.run_id == other.run_id and (state.leads_to(other) or other.leads_to(state))


def _check_model_is_ours(folder: Path, own_record: OutputRecord | None, run: OutputRecord) -> None:
    if not holds_whole_model(folder):
        return  # What is left of a damaged one is moved aside.
    names = [path.name for path in weight_files(folder)]
    recorded = own_record and any(name in own_record.files for name in names)
    if own_record and own_record.run_id == run.run_id and all(own_record.has(folder, name) for name in names):
        return
    if run.inherited and not recorded:
        return  # Nothing shows who wrote it, so it is moved aside.
    raise UserError(
        f"{folder} holds a model that this run did not write, or that was changed since. Move it away, or give "
        "another --output_dir."
    )


def take_over(out: Path, record: OutputRecord, step: int, damaged: Mapping[Path, str]) -> None:
    """Carry out what was decided, once nothing else can refuse the run. It begins after `step`."""
    with files.writing(out):
        record.write(out)
        if record.superseded:
            logger.warning("The run does not go on from the model in %s, which is moved aside at the end.", out)
            if merged := OutputRecord.read(out / "merged"):
                replace(merged, superseded=True).write(out / "merged")
        for folder in damaged:
            logger.warning("%s is kept as %s.", folder.name, store.set_aside(folder, "damaged").name)
        # Left in place, these would be taken for the run's newest when it is next resumed.
        for folder in store.later_than(out, step):
            store.supersede(folder)


def begin_export(config: Config, out: Destination) -> None:
    """A merge of an earlier adapter must not pass for one of the new adapter, so it is moved aside first."""
    out.note(exporting=True)
    merged = out.path / "merged"
    is_input = any(path == merged.resolve() for _, path in _inputs(config, _FOLDER_INPUTS))
    if config.lora and not config.merge_lora and holds_model(merged) and not is_input:
        with files.writing(out.path):
            out.move_aside([merged.name])
