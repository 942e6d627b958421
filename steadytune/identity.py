"""What makes two runs the same run (their data, model and adapter, but not the hardware), and how two differ.

Checkpoints store these fields by name, so a new field needs a default. model/build.py fills them in.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# Settings of config.json that do not change what a model computes, or that a run may change.
_IGNORED_SETTINGS = (
    "dtype",
    "torch_dtype",
    "use_cache",
    "architectures",
    "auto_map",
    "transformers_version",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
)


@dataclass(frozen=True)
class DataIdentity:
    """Only the fingerprint decides. A resume keeps the day and the max length, and the rest explains a difference."""

    examples: int
    tokens: int
    fingerprint: str
    day: str | None = None
    max_length: int | None = None  # To which examples are cut.
    flags: dict[str, Any] = field(default_factory=dict)  # Those that decide the examples. Empty if unknown.
    sources: list[str] = field(default_factory=list)  # A hash of each file or dataset that was read. Empty if unknown.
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
    first_weights: str | None = ""  # A hash of the adapter that the run began from. "" if unknown.
    experts_left_out: bool = False
    other_ranks: dict[str, int] | None = None  # peft's rank_pattern. None if unknown.


@dataclass(frozen=True)
class RunIdentity:
    data: DataIdentity
    model: ModelIdentity
    adapter: AdapterIdentity | None


@dataclass(frozen=True)
class ContinuedRun:
    """What a run inherits from the run whose weights it loads, and would otherwise choose afresh."""

    settings: dict[str, Any]
    digest: dict[str, Any] | None = None
    adapter: AdapterIdentity | None = None
    by_another_trainer: bool = False  # Which records only the model's settings.
    corrected: bool = False  # The run goes on with corrected labels, whose template may bring tokens that it lacked.

    @classmethod
    def of(cls, identity: RunIdentity) -> "ContinuedRun":
        """Return what a run inherits from the run that has `identity`."""
        return cls(identity.model.settings, identity.model.digest, identity.adapter)


def identity_differences(saved: RunIdentity, current: RunIdentity) -> list[str]:
    """Return a phrase for each difference in data, model or adapter that keeps `current` from resuming `saved`."""
    return [
        *data_differences(saved.data, current.data),
        *_model_differences(saved.model, current.model),
        *adapter_differences(saved.adapter, current.adapter),
    ]


def data_differences(saved: DataIdentity, current: DataIdentity) -> list[str]:
    """Return a phrase that says how the examples differ and why, or none if they are the same."""
    if saved.fingerprint == current.fingerprint:
        return []
    causes = list(changed_flags(saved, current.flags).values())
    if sources_changed(saved, current.sources):
        causes.append("the rows that were read have changed")
    cause = "; ".join(causes) or "the template, the tokenizer and the max length count too"
    return [f"the data differs ({describe_size_change(saved, current)}; {cause})"]


def describe_size_change(saved: DataIdentity, current: DataIdentity) -> str:
    """Return a phrase with both counts of examples and tokens, or that says the difference lies elsewhere."""
    before, now = (f"{each.examples:,} examples of {each.tokens:,} tokens" for each in (saved, current))
    return f"it had {before}, and now has {now}" if before != now else "in its tokens, labels or order"


def changed_flags(saved: DataIdentity, flags: Mapping[str, str]) -> dict[str, str]:
    """Map each of `flags` that the run recorded with another value to a phrase that gives both values."""
    return {
        name: f"--{name} was {value}, and is now {flags[name]}"
        for name, value in saved.flags.items()
        if flags.get(name, value) != value
    }


def sources_changed(saved: DataIdentity, sources: list[str] | None) -> bool:
    """Return whether a data file or dataset was edited, added or removed. False if either side's hashes are unknown."""
    return bool(saved.sources and sources) and saved.sources != sources


def _model_differences(saved: ModelIdentity, current: ModelIdentity) -> list[str]:
    """Return a phrase that says how the settings, vocabulary or weights differ, or none. The vocabulary may grow."""
    old, new = saved.settings, current.settings
    if is_language_part_of(old, new):
        new = new["text_config"]
    details = _changed_settings(old, new)[:3]
    if current.vocabulary < saved.vocabulary:
        details.append(f"its vocabulary had {saved.vocabulary:,} tokens, and has only {current.vocabulary:,}")
    if not details and weights_differ(saved, current):
        other_name = f" from {saved.name}" if saved.name != current.name else ""
        details.append(f"{current.name} has other weights than when the run began{other_name}")
    return [f"the model differs ({'; '.join(details)})"] if details else []


def _changed_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Return a phrase for each setting of config.json, nested ones too, that both have with different values."""
    # transformers adds and drops settings between releases.
    common = sorted(filter(is_compared_setting, old.keys() & new.keys()), key=lambda key: (key != "model_type", key))
    if (old.get("rope_parameters") or {}).get("rope_type") == "linear":  # Which does not compute with this setting.
        common = [key for key in common if key != "max_position_embeddings"]
    changed = []
    for key in common:
        if key.endswith(("_config", "rope_parameters")) and isinstance(old[key], dict) and isinstance(new[key], dict):
            changed += [f"{key}.{change}" for change in _changed_settings(old[key], new[key])]
        elif old[key] != new[key]:
            changed.append(f"{key} was {old[key]}, and is {new[key]}")
    return changed


def is_compared_setting(key: str) -> bool:
    """Return whether this key of config.json must stay the same when a run resumes."""
    return key not in _IGNORED_SETTINGS and not key.startswith(("_", "vocab_size"))


def is_language_part_of(settings: Mapping[str, Any], wrapper_settings: Mapping[str, Any]) -> bool:
    """Return whether `settings` are of the type of language model that an image-text wrapper has inside it."""
    inner = wrapper_settings.get("text_config")
    return isinstance(inner, dict) and "model_type" in settings and settings["model_type"] == inner.get("model_type")


def weights_differ(saved: ModelIdentity, current: ModelIdentity) -> bool:
    """Return whether the hashes show other weights. It compares the full hashes if it can, and else the samples."""
    old, new = saved.digest, current.digest
    if old and new and old["rows"] == new["rows"]:
        return old != new
    return None not in (saved.weights, current.weights) and saved.weights != current.weights


def adapter_differences(old: AdapterIdentity | None, new: AdapterIdentity | None) -> list[str]:
    """Return a phrase for each difference between two runs' LoRA adapters. None stands for a full fine-tune."""
    if old is None and new is None:
        return []
    if old is None or new is None:
        return [f"it trained {'the whole model' if old is None else 'a LoRA adapter'}, and this run does not"]
    changed = [flag for flag in old.flags if old.flags[flag] != new.flags[flag]]
    phrases = [f"--{flag} was {old.flags[flag]}, and is {new.flags[flag]}" for flag in changed]
    if not changed and old.other_ranks not in (None, new.other_ranks):
        phrases.append("its experts had another rank, so give --lora_r only if the run began with it")
    old_tokens = old.tokens
    if new.untrained_tokens is None:
        old_tokens = [token for token in old_tokens if token not in (old.untrained_tokens or ())]
    if new.tokens[: len(old_tokens)] != old_tokens:
        phrases.append("the added tokens differ, and may only grow at the end")
    if old.first_weights != "" and new.first_weights not in (None, old.first_weights):
        phrases.append("it did not begin from the adapter that this command names")
    return phrases
