"""TensorBoard, wandb and MLflow. All write under the output folder unless their own settings say otherwise."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from ..config import Config
from ..errors import UserError, one_line

logger = logging.getLogger(__name__)


class Tracker(Protocol):
    def numbers(self, step: int, values: Mapping[str, float]) -> None: ...

    def text(self, step: int, text: str) -> None: ...

    def close(self) -> None: ...


class _TensorBoard:
    def __init__(self, config: Config, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # purge_step hides what a killed run logged after its last checkpoint.
        folder = config.logging_dir or Path(config.output_dir, "runs")
        self._writer = SummaryWriter(str(folder), purge_step=step + 1 if step else 0, flush_secs=30)

    def numbers(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def text(self, step: int, text: str) -> None:
        self._writer.add_text("samples", text, step)

    def close(self) -> None:
        self._writer.close()


class _Wandb:
    def __init__(self, config: Config, step: int) -> None:
        import wandb

        folder = os.environ.get("WANDB_DIR", config.output_dir)
        project = os.environ.get("WANDB_PROJECT", "steadytune")
        self._run = wandb.init(project=project, name=config.run_name, dir=folder, config=asdict(config))

    def numbers(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log(dict(values), step=step)

    def text(self, step: int, text: str) -> None:
        self._run.log({"samples": text}, step=step)

    def close(self) -> None:
        self._run.finish()


class _Mlflow:
    def __init__(self, config: Config, step: int) -> None:
        import mlflow

        out, local = Path(config.output_dir).resolve(), "MLFLOW_TRACKING_URI" not in os.environ
        self._client = client = mlflow.MlflowClient(f"sqlite:///{out / 'mlflow.db'}" if local else None)
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "steadytune")
        existing = client.get_experiment_by_name(name)
        artifacts = (out / "mlruns").as_uri() if local else None
        experiment = existing.experiment_id if existing else client.create_experiment(name, artifacts)
        self._run = client.create_run(experiment, run_name=config.run_name).info.run_id

    def numbers(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._client.log_metric(self._run, name, value, step=step)

    def text(self, step: int, text: str) -> None:
        self._client.log_text(self._run, text, f"samples/step-{step}.txt")

    def close(self) -> None:
        self._client.set_terminated(self._run)


_TRACKERS: dict[str, Callable[[Config, int], Tracker]] = {
    "tensorboard": _TensorBoard,
    "wandb": _Wandb,
    "mlflow": _Mlflow,
}


def tracker_names(config: Config) -> list[str]:
    default = "all" if config.with_tracking else "tensorboard" if config.logging_dir else "none"
    names = [name.lower() for name in config.report_to] or [default]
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
    """A tracker that fails is dropped with a warning: it is not worth the run."""

    def __init__(self, config: Config, step: int, active: bool) -> None:
        self._open: dict[str, Tracker] = {}
        for name in tracker_names(config) if active else ():
            try:
                self._open[name] = _TRACKERS[name](config, step)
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
        self._each(lambda tracker: tracker.text(step, text))

    def close(self) -> None:
        self._each(lambda tracker: tracker.close())

    def _each(self, action: Callable[[Tracker], None]) -> None:
        for name, tracker in list(self._open.items()):
            try:
                action(tracker)
            except Exception as error:
                logger.warning("%s failed, and training goes on without it: %s", name, one_line(error))
                del self._open[name]
