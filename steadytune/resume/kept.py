"""The checkpoints that a run still has: which is the best, and which may be deleted."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..checkpoint import store
from ..checkpoint.format import Damaged, read_manifest
from ..checkpoint.run_state import Evaluation, RunState
from ..config import Config
from ..distributed.world import World
from ..errors import UserError


@dataclass
class KeptCheckpoints:
    own: dict[int, Path] = field(default_factory=dict)  # In the output folder, by step.
    elsewhere: dict[int, Path] = field(default_factory=dict)  # Of the folder that the run branched from. Only read.
    timed: set[int] = field(default_factory=set)  # The steps in `own` that only --save_minutes asked for.

    @classmethod
    def find(cls, out: Path, state: RunState, inherited: bool, resumed: Path | None = None) -> "KeptCheckpoints":
        """Collect the run's checkpoints, in `out` and where it branched from. `inherited` adds those with no id."""
        own, timed = {}, set()
        for step, folder in store.saved_by_steadytune(out).items():
            saved = RunState.read(folder)
            if saved is None or step > state.step:
                continue
            same_data = state.has_trained_on(saved.identity.data.fingerprint)
            if saved.run_id == state.run_id or (saved.run_id is None and inherited and same_data):
                own[step] = folder
                if saved.timed:
                    timed.add(step)

        places = [Path(state.best_checkpoint)] if state.best_checkpoint else []
        if resumed is not None:
            places.append(resumed)
            if best := state.best():
                places.append(resumed.parent / f"checkpoint-{best.step}")
        elsewhere = {}
        for folder in places:
            saved = RunState.read(folder) if store.is_ours(folder) else None
            if saved and saved.step not in own and saved.leads_to(state):
                elsewhere[saved.step] = folder
        return cls(own, elsewhere, timed)

    def folder(self, step: int) -> Path | None:
        return self.own.get(step) or self.elsewhere.get(step)

    def best_first(self, state: RunState) -> list[Evaluation]:
        """Return the evaluations that still have a checkpoint, lowest loss first."""
        return sorted(each for each in state.evaluations() if self.folder(each.step))

    def path_of_best(self, state: RunState) -> str | None:
        best = state.best()
        folder = self.folder(best.step) if best else None
        return str(folder.resolve()) if folder else None

    def prune(self, state: RunState, limit: int | None) -> None:
        """Delete outdated timed checkpoints, and the oldest others beyond `limit`, which is --save_total_limit."""
        steps = sorted((step for step, folder in self.own.items() if not folder.is_symlink()), reverse=True)
        best = state.best()
        # A timed checkpoint goes once there is a newer one of any kind, unless it is the best.
        outdated = [step for step in steps[1:] if step in self.timed and not (best and best.step == step)]
        for step in [*outdated, *self._past_limit(state, steps, limit)]:
            with suppress(Damaged, UserError):  # One that was damaged, or that a newer release wrote, is left alone.
                read_manifest(self.own[step])
                store.remove(self.own[step])
            del self.own[step]

    def _past_limit(self, state: RunState, newest_first: list[int], limit: int | None) -> list[int]:
        """Return the steps of the checkpoints beyond `limit`. The best and the newest count toward it, and stay."""
        if not limit:
            return []
        counted = [step for step in newest_first if step not in self.timed]
        best_first = [each.step for each in self.best_first(state) if each.step not in self.timed]
        spared = {*counted[:1], *best_first[:1]}.intersection(counted)
        others = [step for step in counted if step not in spared]
        return others[max(limit - len(spared), 0) :]


def best_checkpoint(config: Config, state: RunState, kept: KeptCheckpoints, world: World) -> Path | None:
    """Return the checkpoint that --load_best_model_at_end exports, or None if the current weights are the best."""
    for evaluation in sorted(state.evaluations()):
        if evaluation.step == state.step:
            return None
        folder = world.broadcast(kept.folder(evaluation.step))  # Only rank 0 knows which ones it has removed.
        problem = store.find_damage(folder, world) if folder else "it was not saved, or has been removed"
        if problem is None:
            return folder
        with world.fail_together():
            if not config.allow_lost_best:
                raise UserError(
                    f"The best evaluation, at step {evaluation.step}, has no good checkpoint: {problem}. Restore "
                    f"checkpoint-{evaluation.step}, or give --allow_lost_best to export the best one that is left."
                )
    return None
