"""The checkpoints that a run still has: which is the best, and which may go."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..checkpoint import store
from ..checkpoint.manifest import Damaged, read_manifest
from ..checkpoint.run_state import Evaluation, RunState
from ..errors import UserError


@dataclass
class KeptCheckpoints:
    own: dict[int, Path]  # In the output folder, by step.
    elsewhere: dict[int, Path]  # Of the folder that the run branched from. These are only ever read.
    limit: int | None = None  # --save_total_limit

    @classmethod
    def find(cls, out: Path, state: RunState, inherited: bool, resumed: Path | None = None) -> "KeptCheckpoints":
        """With `inherited`, checkpoints from before runs had an id count too."""
        own = {}
        for step, folder in store.saved_by_steadytune(out).items():
            saved = RunState.read(folder)
            if saved is None or step > state.step:
                continue
            same_data = saved.identity["data"]["fingerprint"] == state.identity["data"]["fingerprint"]
            if saved.run_id == state.run_id or (saved.run_id is None and inherited and same_data):
                own[step] = folder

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
        return cls(own, elsewhere)

    def folder(self, step: int) -> Path | None:
        return self.own.get(step) or self.elsewhere.get(step)

    def best_first(self, state: RunState) -> list[Evaluation]:
        """The evaluations whose weights can still be had."""
        return sorted(each for each in state.evaluations() if self.folder(each.step))

    def path_of_best(self, state: RunState) -> str | None:
        best = state.best()
        folder = self.folder(best.step) if best else None
        return str(folder.resolve()) if folder else None

    def prune(self, state: RunState) -> None:
        """As in transformers, the best checkpoint counts toward the limit, and both it and the newest always stay."""
        if not self.limit:
            return
        steps = sorted((step for step, folder in self.own.items() if not folder.is_symlink()), reverse=True)
        best = [each.step for each in self.best_first(state)[:1] if each.step in steps]
        spared = {*steps[:1], *best}
        others = [step for step in steps if step not in spared]
        for step in others[max(self.limit - len(spared), 0) :]:
            with suppress(Damaged, UserError):  # One that was damaged, or that a newer release wrote, is left alone.
                read_manifest(self.own[step])
                store.remove(self.own[step])
            del self.own[step]
