"""OUT/loss.png: the losses and the learning rate over the steps."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ..checkpoint.run_state import RunState

_SMOOTHED_OVER = 1 / 25  # Of all steps, on each side.


def loss_figure(state: RunState) -> Figure:
    """Return a figure of the training and evaluation losses, above one of the learning rate."""
    figure = Figure(figsize=(8, 5.5), layout="constrained")
    losses, learning_rates = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    training, schedule = state.series("loss"), state.series("learning_rate")
    if training:
        steps, values = list(training), list(training.values())
        marker = "." if len(steps) < 200 else None
        losses.plot(steps, values, marker=marker, color="tab:blue", alpha=0.3, linewidth=0.8, label="training")
        losses.plot(steps, _moving_average(values), color="tab:blue", label="training, smoothed")
    evaluations = {each.step: each.loss for each in state.evaluations()}
    if state.first_eval_loss is not None:
        evaluations = {0: state.first_eval_loss} | evaluations
    if evaluations:
        losses.plot(list(evaluations), list(evaluations.values()), marker="o", color="tab:orange", label="evaluation")
    for index, step in enumerate(state.resumes):
        losses.axvline(step, color="grey", linestyle=":", label="resumed" if index == 0 else None)
    learning_rates.plot(list(schedule), list(schedule.values()), color="tab:green")
    losses.set_ylabel("loss")
    learning_rates.set(xlabel="step", ylabel="learning rate")
    if losses.get_legend_handles_labels()[0]:
        losses.legend()
    return figure


def _moving_average(values: list[float]) -> np.ndarray:
    """Return the centred moving average of `values`, which does not lag behind them."""
    radius = max(round(_SMOOTHED_OVER * len(values)), 1)
    sums, index = np.cumsum([0.0, *values]), np.arange(len(values))
    first, stop = np.maximum(index - radius, 0), np.minimum(index + radius + 1, len(values))
    return (sums[stop] - sums[first]) / (stop - first)


def write_plot(state: RunState, folder: Path) -> None:
    loss_figure(state).savefig(folder / "loss.png", dpi=110)
