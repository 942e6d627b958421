"""Everything that describes a run. Each field is also a command-line flag of the same name."""

from dataclasses import dataclass, fields

from .data import DataFlags
from .declaration import checked_value
from .export import ExportFlags
from .hardware import HardwareFlags
from .lora import LoraFlags
from .model import ModelFlags
from .optimization import OptimizationFlags
from .run import RunFlags


# A dataclass takes the fields of its last base first, so --help lists the groups from right to left.
@dataclass(frozen=True, kw_only=True)
class Config(ExportFlags, RunFlags, LoraFlags, HardwareFlags, OptimizationFlags, DataFlags, ModelFlags):
    """A run's settings. Paths may be `Path` objects, and a field that holds several values also takes a single one."""

    def __post_init__(self) -> None:
        for spec in fields(self):
            object.__setattr__(self, spec.name, checked_value(spec, getattr(self, spec.name)))
        self._check_model()
        self._check_data()
        self._check_optimization()
        self._check_hardware()
        self._check_lora()
        self._check_run()
