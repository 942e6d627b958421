"""Reads single fields of a row, whatever their letter case and type."""

from contextlib import suppress
from decimal import Decimal
from math import isnan
from typing import Any

from .records import BadRow, parse_json, quoted

Fields = dict[str, Any]
_YES_OR_NO = {"1": True, "1.0": True, "true": True, "yes": True, "0": False, "0.0": False, "false": False, "no": False}
_UNTYPED_PART_KEYS = {"text", "thought", "thoughtsignature", "thought_signature"}


class _Conflict:
    """The value of keys that differ only in case and disagree. It is an error only if the field is used."""


def fold_keys(value: Any, what: str) -> dict[str, Any]:
    """Return an object's fields under lower-case keys, without nulls or pandas' NaN. `what` names it in errors."""
    if not isinstance(value, dict):
        raise BadRow(f"{what} is {describe_type(value)}, not an object")
    fields: dict[str, Any] = {}
    for key, item in value.items():
        if item is None or (isinstance(item, float) and isnan(item)):
            continue
        key = key.strip().lower()
        fields[key] = _Conflict() if key in fields and fields[key] != item else item
    return fields


def describe_type(value: Any) -> str:
    if isinstance(value, _Conflict):
        return "given twice, in different letter cases"
    kinds = {dict: "an object", list: "a list", str: "text", bool: "true or false", int | float: "a number"}
    return next((name for kind, name in kinds.items() if isinstance(value, kind)), f"of type {type(value).__name__}")


def as_text(value: Any, what: str) -> str:
    """Return text as it is, a number as it was written, or a list of text parts joined. Raise `BadRow` otherwise."""
    if value is None:
        raise BadRow(f"{what} is missing or null")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str | int | float | Decimal):
        return str(value)
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        return "".join(_text_part(fold_keys(part, what), what) for part in value)
    raise BadRow(f"{what} is {describe_type(value)}, not text")


def _text_part(part: dict[str, Any], what: str) -> str:
    """Return the text of one content part. Raise `BadRow` for a part of another type, such as an image."""
    kind = str(part.get("type", "text")).lower()
    if kind not in ("text", "input_text", "output_text"):
        raise BadRow(f"{what} has a part of type {quoted(kind)}, and only text can be trained on")
    # Vertex AI's parts have no type. Nor has a list of objects that is the answer itself, and would lose its fields.
    if "type" not in part and (others := sorted(part.keys() - _UNTYPED_PART_KEYS)):
        raise BadRow(f"{what} has a part with {quoted(others[0])}, and only text can be trained on")
    return as_text(part.get("text", part.get("value")), f"a text part of {what}")


def as_list(value: Any, what: str) -> list[Any]:
    """Return a list as it is, or parsed from a table cell's JSON. Null and blank text give an empty list."""
    if isinstance(value, str):
        value = parse_json(value, what) if value.strip() else None
    if value is not None and not isinstance(value, list):
        raise BadRow(f"{what} is {describe_type(value)}, not a list")
    return value or []


def as_object(value: Any, what: str) -> dict[str, Any]:
    """Return `fold_keys` of an object that may be JSON text, as `datasets` stores those whose fields vary."""
    return fold_keys(parse_json(value, what) if isinstance(value, str) and value.startswith("{") else value, what)


def value_at_path(value: Any, path: list[str]) -> Any:
    for key in path:
        if isinstance(value, str):  # A table's cell holds an object as JSON.
            with suppress(BadRow):
                value = parse_json(value)
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        if not isinstance(value, dict):
            return None
        value = fold_keys(value, key).get(key)
    return value


def is_filled(value: Any) -> bool:
    """Return whether the value is not null, empty text or an empty list, which a table's cell spells "[]"."""
    return value not in (None, "", [], "[]")


def as_bool(value: Any) -> bool | None:
    """Return a bool, or the text "true" or "false" in any case, as a bool. Return None for anything else."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.strip().lower())
    return value if isinstance(value, bool) else None


def yes_or_no(value: Any) -> bool | None:
    """Return 0, 1, true, false, "yes" or "no", also as text, as a bool. Return None for anything else."""
    if isinstance(value, str):
        return _YES_OR_NO.get(value.strip().lower())
    return bool(value) if value in (0, 1) else None


def take(fields: Fields, *names: str) -> Any:
    """Remove these synonyms from `fields`, and return the value of whichever is filled, or None.

    What is left in `fields` once a row has been read is what the report lists as unused.
    """
    values = {name: fields.pop(name) for name in names if name in fields}
    if not values:
        return None
    first, *others = [name for name in values if is_filled(values[name])] or values
    for other in others:
        if is_filled(values[other]) and values[other] != values[first]:
            raise BadRow(
                f'"{first}" and "{other}" are both filled, and differ; leave one out, as with --columns unused={other}'
            )
    return values[first]
