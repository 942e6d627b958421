"""Everything that describes a run. Each field is also a command-line flag of the same name."""

from collections.abc import Collection
from dataclasses import dataclass, fields

from ..errors import UserError
from .data import DataFlags
from .declaration import GivenSettings, checked_value
from .hardware import HardwareFlags
from .model import LoraFlags, ModelFlags
from .optimization import OptimizationFlags
from .run import ExportFlags, RunFlags

# Two ways to say one thing, of which a run takes one.
EXCLUSIVE = (
    ("data_path", "dataset_name"),
    ("eval_data_path", "eval_fraction"),
    ("dataset_test_split", "eval_data_path"),
    ("dataset_test_split", "eval_fraction"),
    ("validation_split_percentage", "eval_fraction"),
    ("template", "chat_template_path"),
    ("bf16", "fp16"),
    ("deepspeed", "fsdp"),
)


# A dataclass takes the fields of its last base first, so --help lists the groups from right to left.
@dataclass(frozen=True, kw_only=True)
class Config(ExportFlags, RunFlags, LoraFlags, HardwareFlags, OptimizationFlags, DataFlags, ModelFlags, GivenSettings):
    """A run's settings. Paths may be `Path` objects, and a field that holds several values also takes a single one."""

    def __post_init__(self, _given_before: Collection[str]) -> None:
        """Convert each value to its field's type, and raise if the settings contradict one another."""
        for spec in fields(self):
            object.__setattr__(self, spec.name, checked_value(spec, getattr(self, spec.name)))
        if not self.model_name_or_path:
            raise UserError("--model_name_or_path is required.")
        for pair in EXCLUSIVE:
            if all(map(self.asks_for, pair)):
                raise UserError("Give --{} or --{}, not both.".format(*pair))
        self._check_data()
        self._check_optimization()
        self._check_lora(self.asks_for)
        self._check_run(self.asks_for)
        self._check_objective()

    def _check_objective(self) -> None:
        """Raise for a flag that does not go with --objective."""
        if self.objective != "dpo":
            if "beta" in self.given:
                raise UserError("Give --objective dpo with --beta.")
        elif not self.beta:
            raise UserError("--beta must be above 0.")
        elif self.train_on == "all":
            raise UserError("--objective dpo compares answers, so --train_on cannot be all.")
        elif self.neftune_noise_alpha:
            raise UserError(
                "Give --objective dpo or --neftune_noise_alpha, not both: the noise would move the rewards."
            )
