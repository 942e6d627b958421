"""trainer_state.json: the log of a run, whole across resumes."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..schedule import Plan
from .files import read_json, write_json

NAME = "trainer_state.json"


def read_state(folder: Path) -> dict[str, Any]:
    return read_json(folder / NAME)


@dataclass
class History:
    plan: Plan
    identity: dict[str, Any]
    step: int = 0
    entries: list[dict[str, Any]] = field(default_factory=list)
    resumes: list[int] = field(default_factory=list)
    named_start: str | None = None  # The last --resume_from_checkpoint.
    plain_text: bool = False
    finished: bool = False
    merged: bool = False  # Whether OUT/merged is of this step.

    def add(self, **values: float | None) -> dict[str, Any]:
        self.entries.append({"step": self.step, "epoch": self.step / self.plan.steps_per_epoch, **values})
        return self.entries[-1]

    def write(self, folder: Path) -> None:
        own = {
            name: getattr(self, name)
            for name in ("finished", "merged", "resumes", "named_start", "plain_text", "identity")
        }
        content = {
            "global_step": self.step,
            "max_steps": self.plan.total_steps,
            "epoch": self.step / self.plan.steps_per_epoch,
            "log_history": self.entries,
            "steadytune": own | {"plan": asdict(self.plan)},
        }
        write_json(folder / NAME, content)
