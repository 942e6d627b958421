"""What makes two runs the same run: their data, their model and their adapter. The hardware is no part of it.

Checkpoints store these fields by name. A field with a default may be missing in those of earlier releases.
data/identity.py and model/identity.py fill them in, and say how two differ.
"""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class DataIdentity:
    """Only the fingerprint decides. A resume keeps the day and the max length, and the rest explains a difference."""

    examples: int
    tokens: int
    fingerprint: str
    day: str | None = None
    max_length: int | None = None  # To which examples are cut.
    flags: dict[str, Any] = field(default_factory=dict)
    sources: list[str] = field(default_factory=list)  # A hash of each file or dataset that was read.
    labelled_by: str | None = None  # A hash of steadytune's own files.
    thinking: list[list[Any]] = field(default_factory=list)


@dataclass(frozen=True)
class ModelIdentity:
    name: str
    vocabulary: int
    settings: dict[str, Any]
    # The two hashes of model/loading/fingerprint.py, or None before the weights are loaded.
    weights: str | None
    digest: dict[str, Any] | None = None


@dataclass(frozen=True)
class AdapterIdentity:
    flags: dict[str, Any]
    tokens: list[int]  # Whose rows train.
    # Those of `tokens` that train because they look untrained, or None before the weights are loaded.
    untrained_tokens: list[int] | None = field(default_factory=list)
    first_weights: str | None = ""  # A hash of the adapter that the run began from. "" where it was not recorded.
    experts_left_out: bool = False
    other_ranks: dict[str, int] | None = None
    undecided_layers: list[str] = field(default_factory=list)  # Adapted or not, as the continued run has them.


@dataclass(frozen=True)
class RunIdentity:
    data: DataIdentity
    model: ModelIdentity
    adapter: AdapterIdentity | None


@dataclass(frozen=True)
class Continued:
    """What the run whose weights are taken up has fixed, which a new run would choose afresh."""

    settings: dict[str, Any]
    digest: dict[str, Any] | None = None
    adapter: AdapterIdentity | None = None
    by_another_trainer: bool = False  # Which records only the model's settings.
    corrected: bool = False  # The run goes on with corrected labels, whose template may bring tokens that it lacked.

    @classmethod
    def of(cls, identity: RunIdentity) -> "Continued":
        return cls(identity.model.settings, identity.model.digest, identity.adapter)
