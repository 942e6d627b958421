"""trainer_state.json: all that a run knows of itself, whole across resumes. Nothing else reads or writes that file."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from ..file_names import TRAINER_STATE
from ..identity import RunIdentity
from ..schedule import Plan
from . import files
from .upgrade import upgrade_run


class Evaluation(NamedTuple):
    loss: float  # First, so that the smallest evaluation is the best one, and among equals the earliest.
    step: int


@dataclass
class StepFigures:
    """A column for each figure, and a row for each step. Steps from before an import or an upgrade have no row."""

    step: list[int] = field(default_factory=list)
    loss: list[float] = field(default_factory=list)
    learning_rate: list[float] = field(default_factory=list)
    grad_norm: list[float | None] = field(default_factory=list)  # None where an fp16 overflow skipped the update.
    tokens: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class BaseRecord:
    """The base model's files, as the run found them."""

    revision: str | None  # --model_revision, as it was given.
    commit: str | None = None  # What that was on the Hub.
    small_files: str | None = None  # A hash of the configuration and the tokenizer in a folder.
    eos_token: str | None = None  # That labelled the data. A checkpoint's tokenizer may have another.


@dataclass
class RunState:
    plan: Plan
    identity: RunIdentity
    run_id: str | None = None  # None in the files of release 0.1, and of other trainers.
    step: int = 0
    log_history: list[dict[str, Any]] = field(default_factory=list)
    figures: StepFigures = field(default_factory=StepFigures)
    seconds: float = 0.0
    first_eval_loss: float | None = None  # Before the first update.
    first_probe_loss: float | None = None  # On the rows that check the export, where it began from trained weights.
    eval_fingerprint: str | None = None  # None if unknown, or if there is no evaluation data.
    comparable_from: int = 0  # Entries of the log before this index were evaluated on other data.
    folder: str | None = None  # The output folder, beside which the paths below may have moved since.
    best_checkpoint: str | None = None
    resumes: list[int] = field(default_factory=list)
    earlier_data: list[str] = field(default_factory=list)  # The data's fingerprints before its labels were corrected.
    named_start: str | None = None  # The last --resume_from_checkpoint.
    # What that flag named before a stop for corrected labels, and what it was to name after. Either command goes on.
    other_starts: list[str] = field(default_factory=list)
    initial_weights: str | None = None  # --init_from_checkpoint, or "" for none. None if unknown.
    base: BaseRecord | None = None  # None if unknown.
    plain_text: bool = False
    system_prompt: str | None = None  # The one that every row has. This and the next are for `steadytune chat`.
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)  # Those of most answers.
    label_flags: dict[str, Any] = field(default_factory=dict)  # So that `steadytune eval` labels rows as the run did.
    settings: dict[str, Any] = field(default_factory=dict)  # Those that decide the result. Empty if unknown.
    timed: bool = False  # Whether the last checkpoint was saved only because --save_minutes had passed.
    finished: bool = False
    exported_step: int | None = None  # Whose weights a finished run exported.
    merged: bool = False  # Whether OUT/merged is of the same weights.
    export_dtype: str = "auto"  # --export_dtype, as it was given.

    @property
    def epoch(self) -> float:
        """Return the epochs done so far, with the fraction of the one under way."""
        return self.plan.position(self.step) / self.plan.steps_per_epoch

    def add_step(self, loss: float, learning_rate: float, grad_norm: float | None, tokens: int) -> None:
        self.step += 1
        self.figures.step.append(self.step)
        self.figures.loss.append(loss)
        self.figures.learning_rate.append(learning_rate)
        self.figures.grad_norm.append(grad_norm)
        self.figures.tokens.append(tokens)

    def series(self, name: str) -> dict[int, float]:
        """Return the figure `name`, such as the loss, by step. For steps that have no figures, the log fills in."""
        values = {entry["step"]: entry[name] for entry in self.log_history if name in entry}
        values |= dict(zip(self.figures.step, getattr(self.figures, name), strict=True))
        return dict(sorted(values.items()))

    def mean_loss(self) -> float:
        """Return the mean training loss of the steps since the log's last training entry."""
        logged = next((entry.get("step", 0) for entry in reversed(self.log_history) if "loss" in entry), 0)
        return fmean(self.figures.loss[-max(self.step - logged, 1) :])

    def log_step(self, metrics: Mapping[str, float]) -> dict[str, Any]:
        """Add the last step to the log, with the loss's own `metrics`, and return that entry."""
        figures = self.figures
        return self._log(
            loss=figures.loss[-1],
            mean_loss=self.mean_loss(),
            learning_rate=figures.learning_rate[-1],
            grad_norm=figures.grad_norm[-1],
            **metrics,
        )

    def log_evaluation(self, loss: float, metrics: Mapping[str, float]) -> dict[str, Any]:
        return self._log(eval_loss=loss, **{f"eval_{name}": value for name, value in metrics.items()})

    def _log(self, **values: float | None) -> dict[str, Any]:
        entry = {"step": self.step, "epoch": self.epoch, **values}
        self.log_history.append(entry)
        return entry

    @property
    def evaluated(self) -> bool:
        """Return whether the log has an evaluation of the current step."""
        latest = self.log_history[max(self.comparable_from, len(self.log_history) - 2) :]
        return any(entry.get("step") == self.step and "eval_loss" in entry for entry in latest)

    def set_eval_data(self, fingerprint: str) -> bool:
        """Record the evaluation data's fingerprint, and return whether it changed, which voids earlier evaluations."""
        changed = self.eval_fingerprint not in (None, fingerprint)
        if changed:
            self.comparable_from, self.first_eval_loss = len(self.log_history), None
        self.eval_fingerprint = fingerprint
        return changed

    def evaluations(self) -> list[Evaluation]:
        """Return the evaluations on the current evaluation data. As in transformers, that of step 0 does not count."""
        evaluations = []
        for entry in self.log_history[self.comparable_from :]:
            loss, step = entry.get("eval_loss"), entry.get("step")
            if isinstance(loss, int | float) and isinstance(step, int) and step > 0:
                evaluations.append(Evaluation(math.inf if math.isnan(loss) else loss, step))
        return evaluations

    def best(self) -> Evaluation | None:
        """Return the evaluation with the lowest loss, if there is any."""
        return min(self.evaluations(), default=None)

    def describe_evaluation(self, step: int) -> str:
        """Return the evaluation loss before training and the last one up to `step`, as text. Empty if there is none."""
        parts = [] if self.first_eval_loss is None else [f"{self.first_eval_loss:.4f} before training"]
        if entry := self._last_evaluation(step):
            parts.append(f"{entry['eval_loss']:.4f} at step {entry['step']}")
        return ", ".join(parts)

    def describe_eval_rewards(self, step: int) -> str:
        """Return DPO's figures of the last evaluation up to `step`, as text. Empty if there are none."""
        entry = self._last_evaluation(step)
        if "eval_rewards/margins" not in entry:
            return ""
        accuracy, margin = entry["eval_rewards/accuracies"], entry["eval_rewards/margins"]
        return f"accuracy {accuracy:.1%} and margin {margin:.3f} on the evaluation pairs"

    def _last_evaluation(self, step: int) -> dict[str, Any]:
        """Return the log's entry of the last of `evaluations` up to `step`, or an empty one."""
        steps = {each.step for each in self.evaluations() if each.step <= step}
        entries = (entry for entry in reversed(self.log_history) if "eval_loss" in entry and entry.get("step") in steps)
        return next(entries, {})

    def out_of_patience(self, patience: int | None) -> bool:
        """Return whether early stopping is due: `patience` evaluations or more have followed the best one."""
        evaluations = self.evaluations()
        if not patience or not evaluations:
            return False
        best = min(evaluations)
        return sum(each.step > best.step for each in evaluations) >= patience

    def leads_to(self, later: "RunState") -> bool:
        """Return whether `later` is this state, or this state trained further."""
        log, losses = self.log_history, self.figures.loss
        same_log = later.log_history[: len(log)] == log and later.figures.loss[: len(losses)] == losses
        return same_log and later.has_trained_on(self.identity.data.fingerprint) and self.step <= later.step

    def has_trained_on(self, fingerprint: str) -> bool:
        """Return whether the run's data has this fingerprint, or had it before its labels were corrected."""
        return fingerprint in (self.identity.data.fingerprint, *self.earlier_data)

    def take_evaluations_from(self, later: "RunState") -> None:
        """Add from `later` the evaluations of this step that the run made after it had saved this state."""
        if later.run_id != self.run_id or not self.leads_to(later):
            return
        since = later.log_history[len(self.log_history) :]
        log = [*self.log_history, *takewhile(lambda entry: entry.get("step") == self.step, since)]
        if len(log) > len(self.log_history) and later.comparable_from < len(log):
            self.log_history = log
            self.comparable_from, self.eval_fingerprint = later.comparable_from, later.eval_fingerprint

    def write(self, folder: Path) -> None:
        """Write trainer_state.json into `folder`, with transformers' fields and ours under "steadytune"."""
        ours = _SCHEMA.dump_python(self)
        best = self.best()
        content = {
            "global_step": ours.pop("step"),
            "max_steps": self.plan.total_steps,
            "epoch": self.epoch,
            "best_metric": best.loss if best else None,
            "best_global_step": best.step if best else None,
            "best_model_checkpoint": ours.pop("best_checkpoint"),
            "log_history": ours.pop("log_history"),
            "steadytune": ours,
        }
        files.write_json(folder / TRAINER_STATE, content)

    @classmethod
    def of_model(cls, folder: Path) -> "RunState | None":
        """Read the state of the run that wrote the model in `folder`, which may be its OUT/merged."""
        folder = folder.resolve()
        return cls.read(folder.parent if folder.name == "merged" else folder)

    @classmethod
    def read(cls, folder: Path) -> "RunState | None":
        """Read trainer_state.json in `folder`. Return None if it is missing, damaged, or another trainer's."""
        content = files.read_json(folder / TRAINER_STATE)
        ours = content.get("steadytune")
        if not isinstance(ours, dict):
            return None
        values = ours | {
            "step": content.get("global_step"),
            "log_history": content.get("log_history"),
            "best_checkpoint": content.get("best_model_checkpoint"),
        }
        try:
            upgrade_run(values)
            state = _SCHEMA.validate_python(values)
        except (AttributeError, KeyError, TypeError, ValueError):  # pydantic's ValidationError is a ValueError.
            return None
        column_lengths = {len(column) for column in vars(state.figures).values()}
        return state if len(column_lengths) == 1 and min(state.plan.examples, state.plan.global_batch) > 0 else None


_SCHEMA = TypeAdapter(RunState)
