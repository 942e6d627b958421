"""Runs whose data gives other examples today, because a later version of steadytune has corrected the labels.

Every run is labelled by today's rules. One whose examples have changed stops once, and goes on with the new ones when
--resume_from_checkpoint names its checkpoint. A change that is known to be the user's is refused.
"""

import logging
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from ..checkpoint.destination import OutputRecord
from ..checkpoint.run_state import RunState
from ..config import Config
from ..data.prepare import data_flag_values
from ..errors import UserError
from ..file_names import RUN_CONFIG
from ..hashing import hash_of_package
from ..identity import DataIdentity, changed_flags, describe_size_change, sources_changed
from ..schedule import Plan, new_plan
from .candidates import absolute, names_earlier_start, names_recorded_path

logger = logging.getLogger(__name__)

# Where today's rules refuse rows that an earlier version took, their message advises one of these flags.
_ADVISED_FLAGS = {"columns", "dataset_text_field", "drop_reasoning", "model_max_length", "tags_in_text"}
# These choose the examples too, and only run_config.yaml records them.
_INPUT_FLAGS = (
    *("data_path", "dataset_name", "dataset_config_name", "add_tokens"),
    *("eval_data_path", "dataset_test_split", "max_eval_samples"),
)


def is_from_another_version(data: DataIdentity) -> bool:
    """Return whether another version of steadytune labelled the data, so that the rules may have changed."""
    return data.labelled_by != hash_of_package()


def may_be_corrected(saved: DataIdentity, current: DataIdentity, config: Config) -> bool:
    """Return whether the examples differ from the `saved` ones, and a change of steadytune's rules can be the cause."""
    if saved.fingerprint == current.fingerprint or not is_from_another_version(saved):
        return False
    only_advised_flags = _changed_label_flags(saved, current, config).keys() <= _ADVISED_FLAGS
    return only_advised_flags and not sources_changed(saved, current.sources)


def changed_data_flags(saved: RunState, current: DataIdentity | None, config: Config, out: Path) -> list[str]:
    """Return a phrase for each data flag that is known to differ from that of the `saved` run in the folder `out`."""

    def is_same_word_or_path(before: str, now: str) -> bool:
        return before == now or names_recorded_path(now, absolute(before), saved, config)

    phrases = list(_changed_label_flags(saved.identity.data, current, config).values())
    try:
        run_config = yaml.safe_load((out / RUN_CONFIG).read_text(encoding="utf-8"))
    except (OSError, ValueError, yaml.YAMLError):
        return phrases
    for name in _INPUT_FLAGS if isinstance(run_config, dict) else ():
        before, now = _command_line_words(run_config.get(name)), _command_line_words(getattr(config, name))
        if len(before) != len(now) or not all(map(is_same_word_or_path, before, now)):
            phrases.append(f"--{name} was {' '.join(before)}, and is now {' '.join(now)}")
    return phrases


def _changed_label_flags(saved: DataIdentity, current: DataIdentity | None, config: Config) -> dict[str, str]:
    """Map each labelling flag whose value differs from the `saved` run's to a phrase that gives both values."""
    changed = changed_flags(saved, data_flag_values(config))
    if current is None:
        return changed
    # Where a checkpoint stands in for the base, the data is read under other flags than the command's. A run may have
    # recorded either.
    as_read = changed_flags(saved, current.flags)
    return {name: phrase for name, phrase in changed.items() if name in as_read}


def _command_line_words(value: Any) -> list[str]:
    """Return a flag's value as the words of a command line, or ["not given"]."""
    values = value if isinstance(value, list | tuple) else [value]
    return [str(each) for each in values if each] or ["not given"]


def with_corrected_labels(
    saved: RunState, current: DataIdentity, config: Config, ranks: int, checkpoint: Path
) -> RunState:
    """Return the `saved` state with a plan for the `current` examples. Raise unless the user has agreed to them."""
    flags = changed_data_flags(saved, current, config, checkpoint.parent)
    cause = _explain_difference(saved.identity.data, current, flags, checkpoint)
    _check_updates_are_left(saved, config, ranks, checkpoint, cause)
    plan = _corrected_plan(saved, current.examples, config, ranks)
    effects = _describe_effects(saved, plan, config)
    if not _user_has_agreed(saved, current, config, checkpoint):
        raise UserError(
            f"{cause} To go on from step {saved.step} with today's labels, add --resume_from_checkpoint "
            f"{shlex.quote(str(checkpoint))} to the command. {effects} To start over, give a new --output_dir."
        )
    logger.warning("%s The run goes on with today's labels. %s", cause, effects)
    state = replace(saved, plan=plan, earlier_data=[*saved.earlier_data, saved.identity.data.fingerprint])
    # Both the command that stopped and the one that went on will find the run's later checkpoints.
    state.other_starts = [*saved.other_starts, *filter(None, [saved.named_start, absolute(str(checkpoint))])]
    if state.eval_fingerprint is None:  # Nothing can show that the evaluation data has kept its labels.
        state.comparable_from = len(state.log_history)
    return state


def _explain_difference(saved: DataIdentity, current: DataIdentity, flags: list[str], checkpoint: Path) -> str:
    """Return sentences that say how the data differs from the checkpoint's, and what the cause may be."""
    differs = f"The data differs from that of {checkpoint} ({describe_size_change(saved, current)})."
    corrected = "the labels were corrected since an earlier version of steadytune saved it"
    if flags:
        return f"{differs} Either {corrected}, or the flags are the cause: {'; '.join(flags)}."
    if saved.sources == current.sources:
        return (
            f"{differs} Its rows and flags are the same, so {corrected}, unless you have changed the tokenizer or a "
            "template's file."
        )
    return f"{differs} Either {corrected}, or the data or its flags have changed. The checkpoint does not show which."


def _check_updates_are_left(saved: RunState, config: Config, ranks: int, checkpoint: Path, cause: str) -> None:
    """Raise if the command would only export, and so give the weights a template and tokenizer that they never saw."""
    total = new_plan(config, saved.plan.examples, ranks, saved.plan.fixed_on_resume()).total_steps
    if saved.step >= total or saved.out_of_patience(config.early_stopping_patience):
        limit = "--num_train_epochs or --max_steps" if saved.step >= total else "--early_stopping_patience"
        best = saved.best() if config.load_best_model_at_end else None
        exported = checkpoint.with_name(f"checkpoint-{best.step}") if best else checkpoint
        raise UserError(
            f"{cause} This command has no update left to make. To have the model as it was trained, run: steadytune "
            f"checkpoint export {shlex.quote(str(exported))}\nTo train it further on today's labels, raise {limit}, "
            f"and add --resume_from_checkpoint {shlex.quote(str(checkpoint))} to the command."
        )


def _corrected_plan(saved: RunState, examples: int, config: Config, ranks: int) -> Plan:
    """Return a plan that goes on at the same step and the same share of the same epoch, with the new examples.

    A run at step 6, with 4 updates an epoch, has done 1.5 epochs. With 10 updates an epoch it goes on at update 15 of
    the new order, so its `data_offset` is -9, and 3 epochs end at step 21.
    """
    fixed = saved.plan.fixed_on_resume() | {"shuffle_by_row": True, "data_offset": 0}
    steps_per_epoch = new_plan(config, examples, ranks, fixed).steps_per_epoch
    position = saved.plan.position(saved.step) * steps_per_epoch // saved.plan.steps_per_epoch
    return new_plan(config, examples, ranks, fixed | {"data_offset": saved.step - position})


def _describe_effects(saved: RunState, plan: Plan, config: Config) -> str:
    """Return sentences that tell the user what going on with corrected labels means for the run."""
    text = f"It then ends at step {plan.total_steps:,}, and keeps what it has learned from the earlier labels."
    if plan.position(saved.step) % plan.steps_per_epoch:
        text += " In the epoch under way, some examples may come twice and others not at all."
    if config.eval_fraction or config.validation_split_percentage:
        text += " Rows that are held out now may have been trained on already."
    return text


def _user_has_agreed(saved: RunState, current: DataIdentity, config: Config, checkpoint: Path) -> bool:
    """Return whether this command accepts the `current` examples, or one did that was killed before it saved."""
    record = OutputRecord.read(Path(config.output_dir)) if config.output_dir else None
    if record and record.accepted_data == current.fingerprint:
        return True
    named = config.resume_from_checkpoint
    if not named:
        return False
    # A requeued job still carries the flag from an earlier start, which says nothing of these labels.
    return absolute(named) == str(checkpoint.resolve()) or not names_earlier_start(config, saved)
