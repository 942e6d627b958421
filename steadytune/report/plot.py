"""loss.png."""

from pathlib import Path

from matplotlib.figure import Figure

from ..checkpoint.run_state import History


def loss_figure(history: History) -> Figure:
    figure = Figure(figsize=(8, 5.5), layout="constrained")
    losses, rates = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    for key, label, marker in (("loss", "training", "."), ("eval_loss", "evaluation", "o")):
        if entries := [entry for entry in history.entries if key in entry]:
            steps, values = ([entry[name] for entry in entries] for name in ("step", key))
            losses.plot(steps, values, marker=marker if len(steps) < 200 else None, label=label)
    for index, step in enumerate(history.resumes):
        losses.axvline(step, color="grey", linestyle=":", label=None if index else "resumed")
    # Up to the last resume another plan may have held, so only the log knows those rates.
    known = {entry["step"]: entry["learning_rate"] for entry in history.entries if "learning_rate" in entry}
    since = max(history.resumes, default=0)
    known |= {step + 1: history.plan.rate(step) for step in range(since, history.step, history.step // 1000 + 1)}
    rates.plot(sorted(known), [known[step] for step in sorted(known)], color="tab:green")
    losses.set_ylabel("loss")
    rates.set(xlabel="step", ylabel="learning rate")
    if losses.get_legend_handles_labels()[0]:
        losses.legend()
    return figure


def write_plot(history: History, out: Path) -> None:
    loss_figure(history).savefig(out / "loss.png", dpi=110)
