"""A choice outlives its process: in each checkpoint, and in the note of a sharded run that ran out of memory."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..config import Config
from ..engines.layout import Layout
from .choice import Choice

KEY = "auto_fit"  # In the manifest's "hardware".
_NOTE = ".auto_fit-rank{}.json"  # Several ranks may fail at once.
_DECIDING_FLAGS = (
    "precision",
    "memory_limit",
    "per_device_train_batch_size",
    "gradient_checkpointing",
    "fsdp",
    "flash_attn",
    "share_prefixes",
    "fused_kernels",
)
# These count only where they are not at their default, since the records of earlier releases do not have them.
_DEFAULTS = {
    "tiled_mlp": False,
    "activation_offloading": False,
    "lean_optimizer": False,
    "fp8_base": False,
    "cuda_graphs": True,
    "fits": True,
}


@dataclass(frozen=True)
class FitRecord:
    setting: dict[str, Any]
    choice: Choice
    sharded: bool  # Whether --auto_fit took FSDP2 in place of DDP.
    setbacks: int = 0  # How often the choice has been made smaller.


def setting_of(config: Config, layout: Layout, device: str, parameters: int, longest: int) -> dict[str, Any]:
    """The hardware and flags for which a choice holds. If one of them differs on a resume, it is made anew."""
    setting = {"device": device, "layout": str(layout), "parameters": parameters, "longest": longest}
    names = [*_DECIDING_FLAGS, *(name for name, default in _DEFAULTS.items() if getattr(config, name) != default)]
    return setting | {name: getattr(config, name) for name in names}


def earlier_record(out: Path | None, saved: Mapping[str, Any], setting: dict[str, Any]) -> FitRecord | None:
    """The latest choice for this setting, from the notes in `out` or the checkpoint's `saved` hardware."""
    records = []
    for source in [saved.get(KEY), *(sorted(out.glob(_NOTE.format("*"))) if out else ())]:
        with suppress(OSError, ValueError, KeyError, TypeError):  # An unreadable record costs only a new measurement.
            content: Any = json.loads(source.read_bytes()) if isinstance(source, Path) else source
            if content["setting"] == setting:
                records.append(FitRecord(**content | {"choice": Choice(**content["choice"])}))
    return max(records, key=lambda record: record.setbacks, default=None)


def note_in(hardware: dict[str, Any], record: FitRecord) -> None:
    """Put the record into what each checkpoint saves."""
    hardware[KEY] = asdict(record)


def leave_note(out: Path, rank: int, record: FitRecord) -> None:
    (out / _NOTE.format(rank)).write_text(json.dumps(asdict(record)))


def remove_notes(out: Path) -> None:
    for path in out.glob(_NOTE.format("*")):
        path.unlink(missing_ok=True)
