"""Remembers which settings were given, since a value that equals the default may have been asked for too."""

from collections.abc import Collection
from dataclasses import InitVar, dataclass, fields
from itertools import takewhile
from operator import attrgetter
from typing import Any, Self

_OFF = (None, False, (), "", "none", "auto")


@dataclass(frozen=True, kw_only=True)
class GivenSettings:
    """The last base of `Config`. A setting is given if the constructor or `dataclasses.replace` named it.

    `replace` calls the constructor with every field: first the caller's changes, and then the others in their order.
    `_given_before` is the first of those others. So it carries the earlier names over, and shows where the changes end.
    """

    __slots__ = ("_named",)  # A slot, so that `vars(config)` holds the settings alone.
    _given_before: InitVar[Collection[str]] = property(attrgetter("_named"))  # noqa: RUF009

    def __new__(cls, **settings: Any) -> Self:
        config = super().__new__(cls)
        changed = takewhile(lambda name: name != "_given_before", settings)
        object.__setattr__(config, "_named", {*changed, *settings.get("_given_before", ())})
        return config

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        """Restore a copied or unpickled object. Python itself would assign to the slot, which is frozen."""
        settings, slots = state
        for name, value in (settings | slots).items():
            object.__setattr__(self, name, value)

    @property
    def given(self) -> dict[str, Any]:
        """The settings that were given, by name. A default of None or () stands for "not given" whoever writes it."""
        given = {}
        for spec in fields(self):
            value = getattr(self, spec.name)
            is_unset = spec.default in (None, ()) and value == spec.default
            if spec.name in self._named and not is_unset:  # type: ignore[attr-defined]
                given[spec.name] = value
        return given

    def asks_for(self, name: str) -> bool:
        """Whether the setting was given, and not merely to turn it off, as in `--fp16 False` or `--template auto`."""
        return self.given.get(name) not in _OFF
