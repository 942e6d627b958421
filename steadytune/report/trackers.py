"""TensorBoard, wandb and MLflow. All write under the output folder unless their own settings say otherwise."""

import logging
import os
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, Self

from ..checkpoint.run_state import RunState
from ..config import Config
from ..config.public import public_settings
from ..errors import Stopped, UserError, one_line
from .console import printable

logger = logging.getLogger(__name__)

_Outcome = Literal["finished", "stopped", "failed"]


class _TensorBoard:
    def __init__(self, config: Config, state: RunState) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # purge_step hides what a killed run logged after its last checkpoint.
        folder = config.logging_dir or Path(config.output_dir, "runs")
        self._writer = SummaryWriter(str(folder), purge_step=state.step + 1 if state.step else 0)

    def log_metrics(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def log_text(self, step: int, text: str) -> None:
        # TensorBoard renders Markdown, in which only an indented block is shown as it is.
        self._writer.add_text("samples", "\n".join(f"    {line}" for line in text.split("\n")), step)
        self._writer.flush()

    def close(self, outcome: _Outcome) -> None:
        self._writer.close()


class _Wandb:
    def __init__(self, config: Config, state: RunState) -> None:
        """Start or resume the wandb run, offline if wandb cannot connect."""
        import wandb

        start = partial(
            wandb.init,
            project=os.environ.get("WANDB_PROJECT", "steadytune"),
            id=os.environ.get("WANDB_RUN_ID", state.run_id),
            resume="allow",
            name=config.run_name,
            dir=os.environ.get("WANDB_DIR", config.output_dir),
            config=public_settings(config),
            allow_val_change=True,
        )
        try:
            self._run = start()
        except wandb.Error as error:  # Nobody is logged in, or its server is out of reach.
            self._run = start(mode="offline")
            logger.warning("wandb records this run offline, for `wandb sync` to upload: %s", one_line(error))
        # Given wandb's own step, a point waits for the next one, and steps that a resume repeats are dropped.
        self._run.define_metric("*", step_metric="train/global_step")

    def log_metrics(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({**values, "train/global_step": step})

    def log_text(self, step: int, text: str) -> None:
        self._run.log({"samples": text, "train/global_step": step})

    def close(self, outcome: _Outcome) -> None:
        if outcome == "stopped":
            self._run.mark_preempting()
        self._run.finish(exit_code=0 if outcome == "finished" else 1)


class _Mlflow:
    def __init__(self, config: Config, state: RunState) -> None:
        """Find this run in MLflow or create it, in a SQLite file under OUT unless MLFLOW_TRACKING_URI is set."""
        import mlflow

        out, local = Path(config.output_dir).resolve(), "MLFLOW_TRACKING_URI" not in os.environ
        self._client = client = mlflow.MlflowClient(f"sqlite:///{out / 'mlflow.db'}" if local else None)
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "steadytune")
        existing = client.get_experiment_by_name(name)
        artifacts = (out / "mlruns").as_uri() if local else None
        experiment = existing.experiment_id if existing else client.create_experiment(name, artifacts)
        if earlier := client.search_runs([experiment], f"tags.steadytune_run = '{state.run_id}'"):
            self._run = earlier[0].info.run_id
            client.update_run(self._run, status="RUNNING")
        else:
            tags = {"steadytune_run": state.run_id}
            self._run = client.create_run(experiment, tags=tags, run_name=config.run_name).info.run_id

    def log_metrics(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._client.log_metric(self._run, name, value, step=step)

    def log_text(self, step: int, text: str) -> None:
        self._client.log_text(self._run, text, f"samples/step-{step}.txt")

    def close(self, outcome: _Outcome) -> None:
        status = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}[outcome]
        self._client.set_terminated(self._run, status)


_Tracker = _TensorBoard | _Wandb | _Mlflow
_TRACKERS: dict[str, type[_Tracker]] = {"tensorboard": _TensorBoard, "wandb": _Wandb, "mlflow": _Mlflow}


def tracker_names(config: Config) -> list[str]:
    """Return the trackers that the flags ask for. Raise if one is unknown or not installed."""
    names = [name.lower() for name in config.report_to]
    if not names and config.with_tracking:
        names = ["all"]
    elif not names and config.logging_dir:
        names = ["tensorboard"]
    if "all" in names:
        return [name for name in _TRACKERS if find_spec(name)]
    names = [name for name in dict.fromkeys(names) if name != "none"]
    for name in names:
        if name not in _TRACKERS:
            raise UserError(f"--report_to {name} is not supported. Choose from: {', '.join(_TRACKERS)}, all, none.")
        if not find_spec(name):
            raise UserError(f"--report_to {name} needs that package. Install it with: pip install {name}")
    return names


class Trackers:
    """The run's open trackers. One that fails is dropped with a warning, since OUT has the same numbers and texts."""

    def __init__(self, config: Config, state: RunState, active: bool) -> None:
        """Start the trackers that the flags name, or none unless `active`."""
        self._open: dict[str, _Tracker] = {}
        if not active:
            return
        for name in tracker_names(config):
            try:
                self._open[name] = _TRACKERS[name](config, state)
            except Exception as error:
                logger.warning("%s did not start, and training goes on without it: %s", name, one_line(error))

    def log_entry(self, entry: Mapping[str, float | None]) -> None:
        """Send a log entry's numbers to every tracker, as train/NAME and eval/NAME."""
        values = {
            name.replace("_", "/", 1) if name.startswith("eval_") else f"train/{name}": value
            for name, value in entry.items()
            if name != "step" and value is not None
        }
        self._call_each(lambda tracker: tracker.log_metrics(int(entry["step"] or 0), values))

    def log_text(self, step: int, text: str) -> None:
        """Send the sample answers of `step` to every tracker."""
        self._call_each(lambda tracker: tracker.log_text(step, printable(text)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        """Close every tracker, and mark its run as finished, stopped or failed."""
        outcome: _Outcome = "finished"
        if error is not None:
            outcome = "stopped" if isinstance(error, Stopped) else "failed"
        self._call_each(lambda tracker: tracker.close(outcome))

    def _call_each(self, action: Callable[[_Tracker], None]) -> None:
        """Call `action` on each open tracker, and drop one that raises with a warning."""
        for name, tracker in list(self._open.items()):
            try:
                action(tracker)
            except Exception as error:
                logger.warning("%s failed, and training goes on without it: %s", name, one_line(error))
                del self._open[name]
