"""A choice outlives its process: in each checkpoint, and in the note of a sharded run that ran out of memory."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ...checkpoint import files
from ...engines.choice import Choice

KEY = "auto_fit"  # In the manifest's "hardware".
_NOTE = ".auto_fit-rank{}.json"  # Several ranks may fail at once.


@dataclass(frozen=True)
class FitRecord:
    setting: dict[str, Any]  # The hardware and flags for which the choice holds.
    choice: Choice
    sharded: bool  # Whether --auto_fit took FSDP2 in place of DDP.
    setbacks: int = 0  # How often the choice has been made smaller.


def earlier_record(out: Path, saved: Mapping[str, Any], setting: dict[str, Any]) -> FitRecord | None:
    """The latest choice for this setting, from the notes in `out` or the checkpoint's `saved` hardware."""
    records = []
    for content in [saved.get(KEY), *map(files.read_json, sorted(out.glob(_NOTE.format("*"))))]:
        if content and content.get("setting") == setting:
            with suppress(KeyError, TypeError):  # A record that cannot be read costs only a new measurement.
                records.append(FitRecord(**content | {"choice": Choice(**content["choice"])}))
    return max(records, key=lambda record: record.setbacks, default=None)


def leave_note(out: Path, rank: int, record: FitRecord) -> None:
    path = out / _NOTE.format(rank)
    with files.writing(path):
        files.write_json(path, asdict(record))


def remove_notes(out: Path) -> None:
    for path in out.glob(_NOTE.format("*")):
        path.unlink(missing_ok=True)
