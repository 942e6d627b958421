"""The progress of a run, as a bar on a terminal or as plain lines, and the summary that it ends with."""

import logging
import math
import shlex
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

from tqdm import tqdm

from ..checkpoint.run_state import RunState

logger = logging.getLogger(__name__)

_MAX_SILENCE = 30.0  # Seconds without a line, at most, where the log entries are further apart.
_CLEARLY_WORSE = 1.02  # Times the best evaluation loss. Less than this is usual between neighbouring evaluations.


class Progress:
    def __init__(self, step: int, total: int, bar: bool) -> None:
        """Start at `step` of `total`, with a progress bar if `bar` is set and stdout is a terminal."""
        self._total = total
        self._recent: deque[tuple[float, int]] = deque(maxlen=20)
        self._printed = -_MAX_SILENCE
        self._bar = None
        if bar and sys.stdout.isatty():
            bar_format = "{percentage:3.0f}%|{bar}| {desc}"
            self._bar = tqdm(total=total, initial=step, file=sys.stdout, bar_format=bar_format, dynamic_ncols=True)

    def advance(self, step: int, figures: str, tokens: int, seconds: float, logged: bool) -> None:
        """Show one more step's `figures`, speed and time left: on the bar, and as a line if `logged` or overdue."""
        self._recent.append((seconds, tokens))
        seconds, tokens = sum(each[0] for each in self._recent), sum(each[1] for each in self._recent)
        left = tqdm.format_interval(seconds / len(self._recent) * (self._total - step))
        speed = f"{tokens / seconds:,.0f} tokens/s"
        text = f"step {step}/{self._total}  {figures}  {speed}  {left} left"
        if self._bar is not None:
            self._bar.set_description_str(text, refresh=False)
            self._bar.update()
        if logged or time.monotonic() - self._printed >= _MAX_SILENCE:
            logger.log(logging.INFO if self._bar is None else logging.DEBUG, text)  # The log file has no bar.
            self._printed = time.monotonic()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class CountProgress:
    """Logs how far some work has come, at most every half minute. `wording` takes the count so far and the total."""

    def __init__(self, wording: str, total: int) -> None:
        self._wording, self._total, self._done = wording, total, 0
        self._printed = time.monotonic()

    def advance(self, count: int) -> None:
        self._done += count
        if time.monotonic() - self._printed > _MAX_SILENCE:
            self._printed = time.monotonic()
            logger.info(self._wording, f"{self._done:,}", f"{self._total:,}")


def describe_rewards(metrics: Mapping[str, float]) -> str:
    """Return the text that follows a loss on the console: DPO's reward margin and accuracy, or nothing."""
    if not metrics:
        return ""
    return f"  margin {metrics['rewards/margins']:.3f}  accuracy {metrics['rewards/accuracies']:.1%}"


def run_summary(
    state: RunState, out: Path, checkpoint_at: Callable[[int], Path | None], exported: dict[str, str]
) -> str:
    """Return the text that a finished run prints: its tokens, time, evaluations and where the model is."""
    figures = state.figures
    work = f"{sum(figures.tokens):,} tokens in {tqdm.format_interval(state.seconds)}"
    if figures.step and figures.step[0] > 1:
        work += f", counted from step {figures.step[0]}"
    lines = {"Trained": work}
    if skipped := figures.grad_norm.count(None):
        lines["Skipped"] = f"{skipped:,} of {len(figures.step):,} updates, whose fp16 gradient overflowed"
    lines |= _evaluation_lines(state, checkpoint_at)
    of_step = "" if state.exported_step == state.step else f", with the weights of step {state.exported_step}"
    lines["Model"] = f"{out}{of_step}. Try it with: steadytune chat {shlex.quote(str(out))}"
    if state.merged:
        lines["Merged"] = f"{out / 'merged'}, the base with the adapter in it, for tools that load a whole model"
    lines |= exported
    return "\n".join([f"Finished at step {state.step}.", *(f"{label:<11} {text}" for label, text in lines.items())])


def _evaluation_lines(state: RunState, checkpoint_at: Callable[[int], Path | None]) -> dict[str, str]:
    """Return the summary's lines on the last and the best evaluation, with advice if the export is worse."""
    evaluations = state.evaluations()
    if not evaluations:
        return {}
    last, best = evaluations[-1], min(evaluations)
    lines = {"Evaluation": f"loss {state.describe_evaluation(last.step)}"}
    if rewards := state.describe_eval_rewards(last.step):
        lines["Rewards"] = rewards
    lines["Best"] = f"step {best.step}, with {best.loss:.4f}"
    if state.exported_step == state.step and math.isfinite(best.loss) and last.loss > _CLEARLY_WORSE * best.loss:
        lines["Best"] += ", which is clearly better than the model that was exported"
        if folder := checkpoint_at(best.step):
            lines[""] = (
                f"Rerun with --load_best_model_at_end, or: steadytune checkpoint export {shlex.quote(str(folder))}"
            )
        else:
            lines[""] = "That step has no checkpoint. A run with --load_best_model_at_end saves and exports its best."
    return lines
