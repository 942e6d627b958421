"""Whether the disk has room for all that a run will write."""

import math
import shutil
from pathlib import Path

from ..config import Config
from ..errors import UserError
from .start import Start


def check_disk(config: Config, start: Start, evaluates: bool, checkpoint_bytes: int, model_bytes: int) -> None:
    if not (config.check_disk_space and config.output_dir) or config.plans_for_another_machine:
        return
    out = Path(config.output_dir).resolve()
    disk = shutil.disk_usage(next(folder for folder in (out, *out.parents) if folder.exists()))
    at_peak, at_end = _added_checkpoints(config, start, evaluates)
    needed = max(at_peak * checkpoint_bytes, at_end * checkpoint_bytes + model_bytes)
    if disk.total and needed > disk.free:  # Some mounted stores report no size at all.
        fewer = "--save_total_limit, --save_minutes 0"
        if not config.load_best_model_at_end:
            fewer += " or --save_strategy no"
        raise UserError(
            f"The disk of {out} has {disk.free / 1e9:.1f} GB free, and this run needs {needed / 1e9:.1f} GB: up to "
            f"{model_bytes / 1e9:.1f} GB for its model, and up to {at_peak} more checkpoints at a time. Make room, "
            f"keep fewer with {fewer}, or name a 16-bit --export_dtype. If there will be room in time, give "
            "--check_disk_space False."
        )


def _added_checkpoints(config: Config, start: Start, evaluates: bool) -> tuple[int, int]:
    """How many more than now the output folder holds at most, and at the end."""
    plan, step, kept = start.state.plan, start.state.step, start.kept
    if config.save_strategy == "no" or step >= plan.total_steps:
        return 0, 0

    def multiples(interval: int) -> int:
        """Count them among the steps to come, but for the last, which is saved in any case."""
        return (plan.total_steps - 1) // interval - step // interval

    saving = plan.interval(config.save_strategy, config.save_steps)
    at_end = multiples(saving) + 1
    if config.load_best_model_at_end:  # Each evaluation may be the best so far, and is then saved.
        evaluating = plan.interval(*config.eval_schedule)
        at_end += multiples(evaluating) - multiples(math.lcm(saving, evaluating))
    at_peak = at_end
    if config.save_total_limit:
        limit = max(config.save_total_limit, 2 if evaluates else 1)  # The best stays beside the newest.
        at_end = min(at_end, max(limit - len(kept.own.keys() - kept.timed), 0))
        at_peak = min(at_peak, at_end + 1)  # The oldest goes only when the newest is complete.
    if config.saves_by_time and not kept.timed:
        at_peak += 1
    return at_peak, at_end
