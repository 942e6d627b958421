"""TensorBoard, wandb and MLflow. All write under the output folder unless their own settings say otherwise."""

import logging
import os
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, Protocol, Self

from ..checkpoint.run_state import RunState
from ..config import Config
from ..config.public import public_settings
from ..errors import Stopped, UserError, one_line
from .console import printable

logger = logging.getLogger(__name__)


Outcome = Literal["finished", "stopped", "failed"]


class Tracker(Protocol):
    def numbers(self, step: int, values: Mapping[str, float]) -> None: ...

    def text(self, step: int, text: str) -> None: ...

    def close(self, outcome: Outcome) -> None: ...


class _TensorBoard:
    def __init__(self, config: Config, state: RunState) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # purge_step hides what a killed run logged after its last checkpoint.
        folder = config.logging_dir or Path(config.output_dir, "runs")
        self._writer = SummaryWriter(str(folder), purge_step=state.step + 1 if state.step else 0)

    def numbers(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def text(self, step: int, text: str) -> None:
        # TensorBoard renders Markdown, in which only an indented block is shown as it is.
        self._writer.add_text("samples", "\n".join(f"    {line}" for line in text.split("\n")), step)
        self._writer.flush()

    def close(self, outcome: Outcome) -> None:
        self._writer.close()


class _Wandb:
    def __init__(self, config: Config, state: RunState) -> None:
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

    def numbers(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({**values, "train/global_step": step})

    def text(self, step: int, text: str) -> None:
        self._run.log({"samples": text, "train/global_step": step})

    def close(self, outcome: Outcome) -> None:
        if outcome == "stopped":
            self._run.mark_preempting()
        self._run.finish(exit_code=0 if outcome == "finished" else 1)


class _Mlflow:
    def __init__(self, config: Config, state: RunState) -> None:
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

    def numbers(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._client.log_metric(self._run, name, value, step=step)

    def text(self, step: int, text: str) -> None:
        self._client.log_text(self._run, text, f"samples/step-{step}.txt")

    def close(self, outcome: Outcome) -> None:
        self._client.set_terminated(
            self._run, {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}[outcome]
        )


_TRACKERS: dict[str, Callable[[Config, RunState], Tracker]] = {
    "tensorboard": _TensorBoard,
    "wandb": _Wandb,
    "mlflow": _Mlflow,
}


def tracker_names(config: Config) -> list[str]:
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
    """A tracker that fails is dropped with a warning. Its numbers are in trainer_state.json, its texts in the log."""

    def __init__(self, config: Config, state: RunState, active: bool) -> None:
        self._open: dict[str, Tracker] = {}
        if not active:
            return
        for name in tracker_names(config):
            try:
                self._open[name] = _TRACKERS[name](config, state)
            except Exception as error:
                logger.warning("%s did not start, and training goes on without it: %s", name, one_line(error))

    def entry(self, entry: Mapping[str, float | None]) -> None:
        values = {
            "eval/loss" if name == "eval_loss" else f"train/{name}": value
            for name, value in entry.items()
            if name != "step" and value is not None
        }
        self._each(lambda tracker: tracker.numbers(int(entry["step"] or 0), values))

    def text(self, step: int, text: str) -> None:
        self._each(lambda tracker: tracker.text(step, printable(text)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        outcome: Outcome = "finished"
        if error is not None:
            outcome = "stopped" if isinstance(error, Stopped) else "failed"
        self._each(lambda tracker: tracker.close(outcome))

    def _each(self, action: Callable[[Tracker], None]) -> None:
        for name, tracker in list(self._open.items()):
            try:
                action(tracker)
            except Exception as error:
                logger.warning("%s failed, and training goes on without it: %s", name, one_line(error))
                del self._open[name]
